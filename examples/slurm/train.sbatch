#!/usr/bin/env bash
# Runs one launcher on each node, and requeues the job until it has finished. Processes beyond -n
# are spares.
#
#   sbatch --nodes=9 train.sbatch /shared/run -n 64 --processes 8 -- train_gpt --data ...
#
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
set -uo pipefail
export STINT_RUN_DIR=${1:?give the run directory, and then the arguments of stint run}

# When Slurm itself ends the job, this script has to outlast the ranks' save.
is_ended_by_slurm=
trap is_ended_by_slurm=1 TERM

before=$(stint status "$STINT_RUN_DIR" --state 2>/dev/null)
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none stint run "${@:2}"
status=$?

# A lost node's status hides the others', so the run itself is asked, if this launch has touched it.
state=$(stint status "$STINT_RUN_DIR" --state 2>/dev/null)
[[ $state != "$before" ]] || state=
[[ $state != finished* ]] || exit 0
if [[ ($status == 85 || $state == preempted*) && -z $is_ended_by_slurm ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
