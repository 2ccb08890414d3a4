"""Reading this process's Slurm allocation, and checking that the launch uses all its GPUs."""

import os
import re

from mivolo_jax.errors import UserError

_LAUNCH_HINT = (
    "Launch one task per GPU: srun --ntasks-per-node=GPUS --gpus-per-node=GPUS "
    "--cpus-per-task=CORES ..., with config.distributed.enabled=True."
)
# Slurm reserves this step ID and higher ones for the batch script and the `salloc` shell.
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0


def _read_integer_variable(name: str) -> int:
    return int(os.environ.get(name) or 0)


def is_started_by_mpirun() -> bool:
    """Return whether Open MPI's `mpirun` started this process."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def is_in_job_step() -> bool:
    """Return whether this process is a task that `srun` started.

    The result is False for commands run without `srun` in a batch script or an `salloc` shell. It
    is also False for `mpirun` ranks, although they inherit SLURM_STEP_* from Open MPI's daemons.
    """
    if "SLURM_STEP_NODELIST" not in os.environ or is_started_by_mpirun():
        return False
    return 0 <= _read_integer_variable("SLURM_STEP_ID") < _FIRST_RESERVED_STEP_ID


def get_task_count() -> int:
    """Return the number of tasks that `srun` started, or 1 outside a job step."""
    if not is_in_job_step():
        return 1
    # SLURM_NTASKS is only a fallback, because it may count the tasks of the entire allocation.
    step_task_count = _read_integer_variable("SLURM_STEP_NUM_TASKS")
    return step_task_count or _read_integer_variable("SLURM_NTASKS") or 1


def get_local_task_count() -> int:
    """Return the number of tasks that `srun` or `mpirun` started on this node, or otherwise 1."""
    if is_started_by_mpirun():
        return _read_integer_variable("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    encoded_task_counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get(
        "SLURM_TASKS_PER_NODE"
    )
    if not (is_in_job_step() and encoded_task_counts):
        return 1
    task_counts = []
    # Slurm run-length encodes the counts: 4, 4, 2 is "4(x2),2".
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", encoded_task_counts):
        task_counts += [int(task_count)] * int(node_count or 1)
    return task_counts[_read_integer_variable("SLURM_NODEID")]


def is_single_gpu_visible() -> bool:
    """Return whether Slurm exposes one GPU to this task, as device 0 (--gpus-per-task=1)."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    has_one_device = bool(visible_devices) and "," not in visible_devices
    return has_one_device and _read_integer_variable("SLURM_GPUS_ON_NODE") > 0


def check_gpu_usage(gpus_per_task: int) -> None:
    """Raise `UserError` if tasks that each use `gpus_per_task` GPUs leave allocated GPUs idle."""
    allocated_gpu_count = _read_integer_variable("SLURM_GPUS_ON_NODE")
    if not allocated_gpu_count:
        return
    if not gpus_per_task:
        raise UserError(
            f"Slurm allocated {allocated_gpu_count} GPUs on this node, and JAX detects none of "
            'them. In your clone of mivolo_jax, run: pip install ".[cuda]"'
        )
    used_gpu_count = get_local_task_count() * gpus_per_task
    if used_gpu_count < allocated_gpu_count:
        raise UserError(
            f"Slurm allocated {allocated_gpu_count} GPUs on this node, and this launch would use "
            f"{used_gpu_count}, leaving the rest idle. {_LAUNCH_HINT}"
        )
    node_count = _read_integer_variable("SLURM_JOB_NUM_NODES")
    if node_count > 1 and not (is_in_job_step() or is_started_by_mpirun()):
        raise UserError(
            f"Slurm allocated {node_count} nodes, and without srun only this node would be used, "
            f"leaving the other GPUs idle. {_LAUNCH_HINT}"
        )
