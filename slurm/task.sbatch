#!/bin/bash
# Any other command, without a GPU:  sbatch task.sbatch prepare camelyon17 data.root=FOLDER
#SBATCH --job-name=lit-ceq
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --output=lit-ceq-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
set -e

# Set-up: load modules and activate your environment here.

exec lit-ceq "$@"
