#!/usr/bin/env bash
# CoreWeave's SUNK, where each Slurm node is a pod. Quarantine has to name the machine below it,
# which the pod must leave in a file; docs/deployment/clusters.md shows how.
#
#   sbatch --nodes=9 sunk.sbatch /mnt/data/run -n 64 --processes 8 -- train_gpt_cuda ...
#
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
export STINT_NODE_FILE=${STINT_NODE_FILE:-/run/stint/node-name}
exec "$SLURM_SUBMIT_DIR/train.sbatch" "$@"
