"""Initializing the JAX processes of one run, and exchanging strings and errors between them.

A host is one JAX process; a machine may run several. A function that all hosts must call (a
*collective*) blocks until each has called it, so all hosts must call them in the same order.
"""

import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator

import jax
from jax._src import distributed  # JAX has no public API for its key-value store

from mivolo_jax import runtime, slurm
from mivolo_jax.errors import UserError
from mivolo_jax.training.distributed.coordinator import connect_to_coordinator

# Long enough for any slow host. JAX's heartbeat detects a dead host much sooner.
_BARRIER_TIMEOUT_MS = 24 * 3600 * 1000
_EXIT_BARRIER_TIMEOUT_MS = 20_000
_call_counter = itertools.count()  # gives each `all_gather_strings` call its own key prefix
# Keys that this host wrote. They are deleted after the next barrier, when all hosts have read them.
_undeleted_keys: list[str] = []


def initialize_distributed(
    enabled: bool = False, coordinator: str = "", processes: int = 0, process: int = -1
) -> None:
    """Connect to the other hosts if requested, and validate the launch.

    All hosts must call this. Connecting is opt-in because JAX's cluster detection queries cloud
    metadata servers. The arguments are the keys of `config.distributed`.

    Args:
        enabled: Whether to connect, using cluster detection for the arguments that are not set.
        coordinator: The `host:port` address of process 0. Setting it implies `enabled`.
        processes: The number of processes, or 0 to detect it.
        process: This process's index, or -1 to detect it.

    Raises:
        UserError: If the launch would leave allocated GPUs idle, or would train several
            independent copies of the run.
    """
    if not jax.distributed.is_initialized():
        if enabled or coordinator:
            connect_to_coordinator(coordinator, processes, process)
        elif slurm.get_task_count() > 1 and processes != 1:
            raise UserError(
                f"srun started {slurm.get_task_count()} tasks, and each would train independently. "
                "Set config.distributed.enabled=True to make them one run, or "
                "config.distributed.processes=1 if each has a separate run directory."
            )
    with propagate_errors():
        is_cpu_fallback = runtime.get_backend() == "cpu" and not runtime.is_cpu_requested()
        gpu_count = 0 if is_cpu_fallback else jax.local_device_count()
        slurm.check_gpu_usage(gpu_count)
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This process is one of {jax.process_count()} hosts of a TPU slice. Set "
            "config.distributed.enabled=True for training, or pass --distributed to `mivolo check`."
        )


def all_gather_strings(value: str) -> list[str]:
    """Return each host's non-empty `value`, ordered by process index. All hosts must call this.

    The strings pass through the coordinator's key-value store, so the call does not wait for
    computations on the devices.
    """
    client = distributed.global_state.client
    if client is None:
        return [value] if value else []
    key_prefix = f"mivolo/{next(_call_counter)}"
    key = f"{key_prefix}/{distributed.global_state.process_id:06}"
    if value:
        client.key_value_set(key, value)
    client.wait_at_barrier("mivolo", _BARRIER_TIMEOUT_MS)
    while _undeleted_keys:
        client.key_value_delete(_undeleted_keys.pop())
    if value:
        _undeleted_keys.append(key)
    return [host_value for _, host_value in sorted(client.key_value_dir_get(key_prefix))]


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise on every host if the block raises `UserError` or `OSError` on any.

    All hosts must enter the block. Without this, an error on one host would leave the others
    blocked at the next collective.
    """
    try:
        yield
    except (UserError, OSError) as error:
        message = f"On {socket.gethostname()}: {error}"
        all_gather_strings(message.encode(errors="replace").decode())  # the store requires UTF-8
        raise
    if error_messages := all_gather_strings(""):
        raise UserError(error_messages[0])


def count_local_processes(key: str = "") -> int:
    """Return the number of processes on this machine that pass the same `key`.

    The count includes this process. All hosts must call this.
    """
    local_value = f"{socket.gethostname()} {key}"
    return all_gather_strings(local_value).count(local_value)


def abort_if_distributed(exit_status: int) -> None:
    """Exit with `exit_status` without cleanup if there are several hosts; otherwise return.

    After a save fails on one host, Orbax's threads on the others keep waiting for it, and a normal
    exit would hold the allocation for minutes.
    """
    client = distributed.global_state.client
    if client is None:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.suppress(RuntimeError):  # the other hosts may be running, or may have exited
        client.wait_at_barrier("mivolo_abort", _EXIT_BARRIER_TIMEOUT_MS)
    if distributed.global_state.process_id == 0:
        time.sleep(1)  # exit last, or the other hosts would report a lost coordinator as the error
    os._exit(exit_status)
