"""Launches under Slurm and Open MPI, and invalid coordinator settings."""

import os
import sys
from unittest import mock

import jax
import pytest

from mivolo_jax import slurm
from mivolo_jax.errors import UserError
from mivolo_jax.training.distributed import collectives
from tests.support import runs
from tests.support.commands import start_python, wait_for_exit

# The environment variables that Slurm sets in a job, in a step started by srun, and in the
# interactive shell of salloc, whose step ID is the reserved value 4294967290.
ALLOCATION_VARIABLES = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "1"}
JOB_STEP_VARIABLES = ALLOCATION_VARIABLES | {
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_ID": "0",
}
SALLOC_SHELL_VARIABLES = JOB_STEP_VARIABLES | {
    "SLURM_STEP_ID": "4294967290",
    "SLURM_STEP_NUM_TASKS": "1",
}


def make_mpirun_variables(rank, size):
    values = {"SIZE": size, "RANK": rank, "LOCAL_SIZE": size, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.fixture
def mock_initialize(monkeypatch):
    """A mock of `jax.distributed.initialize`, so that no test connects or detects a cluster."""
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # makes its import fail
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("environment", "expected_count"),
    [
        (ALLOCATION_VARIABLES, 1),
        (SALLOC_SHELL_VARIABLES, 1),
        (JOB_STEP_VARIABLES, 4),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_NUM_TASKS": "1"}, 1),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_NUM_TASKS": "2"}, 2),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_NUM_TASKS": "2"} | make_mpirun_variables(0, 8), 1),
    ],
)
def test_task_count_comes_from_srun_step(monkeypatch, environment, expected_count):
    monkeypatch.setattr(os, "environ", environment)
    assert slurm.get_task_count() == expected_count


def test_salloc_shell_is_single_process_and_requires_srun_to_distribute(
    monkeypatch, mock_initialize
):
    monkeypatch.setattr(os, "environ", os.environ | SALLOC_SHELL_VARIABLES)
    collectives.initialize_distributed()
    with pytest.raises(UserError, match="requires launching with srun"):
        collectives.initialize_distributed(enabled=True)
    mock_initialize.assert_not_called()


@pytest.mark.parametrize(
    "address",
    ["node1", "node1:", ":1234", "node1:http", "node1:0", "node1:65536", "::1", "a://b:1"],
)
def test_invalid_coordinator_address_is_rejected(monkeypatch, mock_initialize, address):
    with pytest.raises(UserError, match=f"distributed.coordinator='{address}' must be HOST:PORT"):
        collectives.initialize_distributed(coordinator=address, processes=2, process=0)
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", address)
    with pytest.raises(UserError, match=r"JAX_COORDINATOR_ADDRESS=.* must be HOST:PORT"):
        collectives.initialize_distributed(enabled=True, processes=2, process=0)
    mock_initialize.assert_not_called()


@pytest.mark.parametrize("address", ["localhost:1234", "127.0.0.1:65535", "[::1]:1234"])
def test_valid_coordinator_address_is_passed_to_jax(mock_initialize, address):
    collectives.initialize_distributed(coordinator=address, processes=2, process=1)
    assert mock_initialize.call_args.args == (address,)
    with pytest.raises(UserError, match="process=2 must be less than"):
        collectives.initialize_distributed(coordinator=address, processes=2, process=2)


def test_open_mpi_5_without_address_or_mpi4py_is_rejected(monkeypatch, mock_initialize):
    monkeypatch.setattr(
        os, "environ", os.environ | JOB_STEP_VARIABLES | make_mpirun_variables(1, 2)
    )
    with pytest.raises(UserError, match=r"pip install mpi4py.*config\.distributed\.coordinator"):
        collectives.initialize_distributed(enabled=True)
    os.environ.update(OMPI_MCA_orte_hnp_uri="4096.0;tcp://127.0.0.1:1234")  # as in Open MPI 4
    collectives.initialize_distributed(enabled=True)
    assert mock_initialize.call_args.kwargs == {"cluster_detection_method": "ompi"}


def test_gpu_usage_check_counts_mpirun_ranks(monkeypatch):
    gpus_per_rank = 1
    gpu_variables = {"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NUM_NODES": "2"}
    monkeypatch.setattr(
        os, "environ", ALLOCATION_VARIABLES | gpu_variables | make_mpirun_variables(0, 4)
    )
    slurm.check_gpu_usage(gpus_per_rank)
    os.environ.update(make_mpirun_variables(0, 2))
    with pytest.raises(UserError, match="would use 2"):
        slurm.check_gpu_usage(gpus_per_rank)


@pytest.mark.slow
def test_open_mpi_5_ranks_connect_without_mpi4py(monkeypatch):
    script = """
import sys
sys.modules["mpi4py"] = None
import jax
from mivolo_jax.training.distributed import collectives

collectives.initialize_distributed(coordinator=sys.argv[1])
print(jax.process_index(), collectives.all_gather_strings(f"rank {jax.process_index()}"))
"""
    address = f"127.0.0.1:{runs.find_free_port()}"
    processes = []
    for rank in range(2):
        monkeypatch.setattr(os, "environ", os.environ | make_mpirun_variables(rank, 2))
        processes.append(start_python("-c", script, address))
    for rank, process in enumerate(processes):
        assert f"{rank} ['rank 0', 'rank 1']" in wait_for_exit(process)
