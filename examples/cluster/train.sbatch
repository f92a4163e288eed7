#!/bin/bash
# sbatch --gpus-per-node=8 train.sbatch --input_files corpus/ --output_dir runs/base --model_size base
#
# One task on each node, which starts a worker for each of its GPUs. Before the time limit the run
# saves and exits as after SIGUSR1. The job then queues itself again, and goes on from there.
# Training sees the limit coming by itself; --signal also stops a job that is still preparing.

#SBATCH --job-name=forerun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun forerun train "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
