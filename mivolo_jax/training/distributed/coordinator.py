"""Connecting this process to JAX's coordinator, under Slurm, Open MPI or a manual launch."""

import importlib.util
import os
import re
from typing import Any

import jax

from mivolo_jax import slurm
from mivolo_jax.errors import UserError

_ADDRESS_VARIABLE = "JAX_COORDINATOR_ADDRESS"
# Matches HOST:PORT, where HOST is a name, an IPv4 address, or an IPv6 address in brackets.
_ADDRESS_PATTERN = re.compile(r"(?:\[[^\[\]\s]+\]|[^:/\[\]\s]+):(?P<port>[0-9]{1,5})")
_MAX_PORT = 2**16 - 1


def connect_to_coordinator(address: str, process_count: int, process_index: int) -> None:
    """Initialize `jax.distributed`. All hosts must call this.

    Args:
        address: The `host:port` of process 0, or "" to detect it.
        process_count: The number of processes, or 0 to detect it.
        process_index: This process's index, or -1 to detect it.

    Raises:
        UserError: If an argument is invalid, or is not set and cannot be detected.
    """
    if address:
        _check_address(address, "config.distributed.coordinator")
    elif address := os.environ.get(_ADDRESS_VARIABLE, ""):
        _check_address(address, _ADDRESS_VARIABLE)
    if 0 < process_count <= process_index:
        raise UserError(
            f"config.distributed.process={process_index} must be less than "
            f"config.distributed.processes={process_count}, since it counts from 0."
        )

    arguments: dict[str, Any] = {}
    if address and process_count and process_index >= 0:
        arguments["cluster_detection_method"] = "deactivate"
    else:
        arguments |= _detect_launcher_arguments(has_address=bool(address))
    if process_count:
        arguments["num_processes"] = process_count
    if process_index >= 0:
        arguments["process_id"] = process_index
    if slurm.is_single_gpu_visible():
        arguments["local_device_ids"] = [0]
    if address.startswith("127."):  # a loopback coordinator must not listen on other interfaces
        arguments["coordinator_bind_address"] = address

    # JAX's preemption service would intercept SIGTERM, and delay the stop until every host has
    # loaded further batches.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(address or None, **arguments)
    except (ValueError, RuntimeError, ImportError) as error:  # mpi4py raises the last two
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"The processes of this run cannot be connected ({cause}). If the cluster is not "
            "detected, set config.distributed.coordinator, config.distributed.processes and "
            "config.distributed.process."
        ) from error


def _check_address(address: str, source_name: str) -> None:
    match = _ADDRESS_PATTERN.fullmatch(address)
    if match is None or not 0 < int(match["port"]) <= _MAX_PORT:
        raise UserError(
            f"{source_name}={address!r} must be HOST:PORT, such as node1:1234: the host of process "
            f"0, and a port from 1 to {_MAX_PORT} that is free on it."
        )


def _detect_launcher_arguments(has_address: bool) -> dict[str, Any]:
    """Return the arguments of `jax.distributed.initialize` that the launcher determines."""
    if slurm.is_started_by_mpirun():
        return _detect_mpirun_arguments(has_address)
    if slurm.is_in_job_step():
        return {"cluster_detection_method": "slurm", "num_processes": slurm.get_task_count()}
    if "SLURM_JOB_ID" in os.environ:
        raise UserError("In a Slurm job, config.distributed.enabled requires launching with srun.")
    return {}


def _detect_mpirun_arguments(has_address: bool) -> dict[str, Any]:
    # JAX's Open MPI detection would require mpi4py even to read these variables.
    if has_address:
        return {
            "cluster_detection_method": "deactivate",
            "num_processes": int(os.environ["OMPI_COMM_WORLD_SIZE"]),
            "process_id": int(os.environ["OMPI_COMM_WORLD_RANK"]),
            "local_device_ids": [int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])],
        }
    has_launcher_address = "OMPI_MCA_orte_hnp_uri" in os.environ  # set by Open MPI 4 and earlier
    if not has_launcher_address and importlib.util.find_spec("mpi4py") is None:
        raise UserError(
            "Open MPI 5 does not provide the address of process 0. Run `pip install mpi4py`, or "
            f"set config.distributed.coordinator or {_ADDRESS_VARIABLE} to HOST:PORT, where HOST "
            "runs rank 0."
        )
    return {"cluster_detection_method": "ompi"}
