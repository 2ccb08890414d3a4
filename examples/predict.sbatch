#!/bin/bash
# Runs `mivolo predict` under Slurm, and requeues the job until it finishes. Each task of each array
# element processes one shard of the inputs. Pass the resource options to sbatch, and the arguments
# of `mivolo predict`, including --output-directory, to this script. See docs/large-jobs.md.
#
#SBATCH --job-name=mivolo-predict
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# Two minutes before the time limit, the tasks get SIGTERM, save their results and exit with
# status 143. A task that had an unreadable input exits with 1, which must not stop other tasks.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" mivolo predict "$@"
status=$?
if [ "$status" -eq 143 ]; then
    # In a job array, requeue only this element, by its array id and index. SLURM_JOB_ID is not
    # enough, because for the last element it equals the id of the whole array.
    array_element_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${array_element_id:-$SLURM_JOB_ID}"
fi
exit "$status"
