#!/bin/bash
# Trains under Slurm, and requeues the job until the run finishes. Pass the resource options to
# sbatch, and the arguments of `mivolo train` to this script. See docs/clusters.md.
#
#SBATCH --job-name=mivolo
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# Two minutes before the time limit, Slurm sends SIGTERM to the tasks but not to this shell. The tasks
# save a checkpoint and exit with status 143, and the job is requeued. scancel also terminates this
# shell, so a cancelled job is not requeued.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" mivolo train "$@" --config.distributed.enabled
status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
