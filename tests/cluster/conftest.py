"""An isolated sandbox for each test module: Linux namespaces with only a loopback interface."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import wait_for_exit
from tests.support.files import REPOSITORY_ROOT

EMULATOR_URL = "http://127.0.0.1:9023"

# Host name resolution requires an address besides 127.0.0.1. The shell keeps running as PID 1 of
# the namespace, so that it reaps the daemons that exit.
_SETUP_SCRIPT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
mount --bind "$1" /etc/hosts
echo ready
while :; do sleep 1000 & wait; done
"""

_SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool_%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/controller.log
SlurmdLogFile={directory}/%n.log
GresTypes=gpu
NodeName=node1 NodeHostname=localhost Port=7001 CPUs=4 Gres=gpu:2
NodeName=node2 NodeHostname=localhost Port=7002 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Sandbox:
    """Runs shell commands inside the namespaces. `directory` is for their files and logs."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "hosts").write_text("127.0.0.1 localhost node1 node2\n")
        namespace_options = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._init_process = subprocess.Popen(
            ["unshare", *namespace_options, "bash", "-c", _SETUP_SCRIPT, "-", directory / "hosts"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (first_line := self._init_process.stdout.readline()) != "ready\n":
            self.close()
            pytest.skip(f"cannot create a network namespace: {first_line}")
        jax_variables = {
            name: value for name, value in os.environ.items() if name.startswith("JAX_")
        }
        self.environment = jax_variables | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "HOME": str(directory),  # so that the user's credentials are not read
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "JAX_PLATFORMS": "cpu",
        }

    def start_command(self, command, **environment_variables):
        """Start `command` with additional `environment_variables`, and return the `Popen`."""
        namespace_directory = f"/proc/{self._init_process.pid}/ns"
        nsenter_options = [
            f"--{namespace}={namespace_directory}/{namespace}" for namespace in ("net", "uts")
        ]
        nsenter_options += [
            f"--mount={namespace_directory}/mnt",
            f"--pid={namespace_directory}/pid_for_children",
            f"--wd={REPOSITORY_ROOT}",
        ]
        return subprocess.Popen(
            ["nsenter", *nsenter_options, "bash", "-c", command],
            env=self.environment
            | {name: str(value) for name, value in environment_variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_command(self, command, expected_status=0, **environment_variables):
        """Run `command`, assert that it exits with `expected_status`, and return its output."""
        return wait_for_exit(self.start_command(command, **environment_variables), expected_status)

    def wait_until(self, condition, timeout_seconds=300):
        """Poll until `condition()` is true. After `timeout_seconds`, fail with the logs."""
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, self._read_log_tails()
            time.sleep(0.3)

    def _read_log_tails(self):
        paths = self.directory.glob("*.log")
        return "\n".join(f"{path.name}: {path.read_text()[-2000:]}" for path in paths)

    def wait_for_job_state(self, job_id, state):
        """Poll until the Slurm job `job_id` is in `state`."""
        self.wait_until(
            lambda: f"JobState={state} " in self.run_command(f"scontrol show job {job_id}")
        )

    def close(self):
        """Kill every process in the sandbox."""
        self._init_process.kill()
        self._init_process.communicate()


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    if missing_programs := [
        name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)
    ]:
        pytest.skip(f"needs {', '.join(missing_programs)}, from util-linux and iproute2")
    if os.geteuid() != 0:
        pytest.skip("needs root, for a network namespace")
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="module")
def config_path(sandbox):
    """The path of a smoke config whose steps take a second longer while the file `slow` exists."""
    path = sandbox.directory / "config.py"
    path.write_text(f"""
import os, runpy, time
from mivolo_jax.training.step_metrics import StepMetrics

record_step = StepMetrics.record_step

def record_step_with_delay(*arguments):
    if os.path.exists("{sandbox.directory / "slow"}"):
        time.sleep(1)
    record_step(*arguments)

def get_config():
    StepMetrics.record_step = record_step_with_delay
    config = runpy.run_path("{REPOSITORY_ROOT / "configs/smoke.py"}")["get_config"]()
    config.update(steps=150, checkpoint_every=50)
    config.data.workers = 1
    return config
""")
    return path


@pytest.fixture(scope="module")
def slurm(sandbox, config_path):
    """The sandbox, with a running Slurm cluster of two nodes that have two dummy GPUs each."""
    program_names = ("slurmctld", "slurmd", "srun")
    if not all(shutil.which(name, path=sandbox.environment["PATH"]) for name in program_names):
        pytest.skip("needs Slurm: Debian's slurmctld, slurmd and slurm-client")
    directory = sandbox.directory
    (directory / "slurm.conf").write_text(_SLURM_CONF.format(directory=directory))
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")
    sandbox.environment |= {
        "SLURM_CONF": str(directory / "slurm.conf"),
        "SBATCH_OUTPUT": str(directory / "job.log"),
        "CONFIG": str(config_path),
        "GPUS": "1",
        "CORES": "2",
    }
    sandbox.run_command(f"cd {directory} && touch gpu0 gpu1 && mkdir state spool_node1 spool_node2")
    sandbox.run_command("slurmctld && slurmd -N node1 && slurmd -N node2")
    node_state_query = "sinfo -h -o %t:%D"  # prints STATE:NODE_COUNT
    sandbox.wait_until(
        lambda: sandbox.run_command(node_state_query) == "idle:2\n", timeout_seconds=60
    )
    return sandbox


@pytest.fixture(scope="module")
def storage_sandbox(sandbox, config_path):
    """The sandbox, with a storage emulator that has the bucket gs://bucket."""
    if not importlib.util.find_spec("gcp_storage_emulator"):
        pytest.skip("needs the cluster-test extra")
    sandbox.environment |= {
        "STORAGE_EMULATOR_HOST": EMULATOR_URL,
        "TENSORSTORE_GCS_HTTP_URL": EMULATOR_URL,
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_ROOT": "127.0.0.1:9",
        "CONFIG": str(config_path),
        "RUN": "gs://bucket/run",
    }
    options = "--host 127.0.0.1 --port 9023 --in-memory --default-bucket bucket"
    sandbox.run_command(
        f"gcp-storage-emulator start {options} > {sandbox.directory}/emulator.log 2>&1 &"
    )
    port_query = "ss --no-header --listening --tcp sport = 9023"
    sandbox.wait_until(lambda: sandbox.run_command(port_query), timeout_seconds=60)
    return sandbox
