#!/usr/bin/env bash
# Two NVL72 racks of GB200 or GB300. Slurm's segments keep each 16 trays in one rack, and stint
# keeps each tensor group there. One tray is spare. It needs topology/block.
#
#   sbatch gb200.sbatch /shared/run train_gpt_cuda --device cuda --tensor-parallel 4 --data ...
#
#SBATCH --nodes=32
#SBATCH --segment=16
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
exec "$SLURM_SUBMIT_DIR/train.sbatch" "$1" -n $((4 * (SLURM_JOB_NUM_NODES - 1))) --processes 4 \
  --checks full --expect gpus=4,nvlinks=18,ports=4 --tune-checkpoints -- "${@:2}"
