#!/bin/bash
# One run per array index, which replaces {task}:  sbatch array.sbatch CONFIG 'seed={task}'
#SBATCH --array=0-2
#SBATCH --job-name=lit-ceq
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --output=lit-ceq-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
set -e

# Set-up: load modules and activate your environment here.

# Two minutes before the limit, the run saves and the job goes back in the queue.
# --wait ends the other tasks if one dies, so that they do not wait for it forever.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
exec lit-ceq requeue --limit "${max_requeues:-20}" -- \
    srun --wait=120 lit-ceq train "${@//\{task\}/$SLURM_ARRAY_TASK_ID}"
