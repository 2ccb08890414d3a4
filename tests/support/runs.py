"""Starts training runs, and reads their progress."""

import socket
import time

from tests.support.commands import run_command, start_python
from tests.support.files import REPOSITORY_ROOT, read_json_lines

SMOKE_CONFIG = REPOSITORY_ROOT / "configs/smoke.py"
QUICK_CONFIG = REPOSITORY_ROOT / "tests/support/quick_config.py"
SHORT_RUN_OPTIONS = ("--config.steps=8", "--config.checkpoint_every=4")
_TIMEOUT_SECONDS = 400


def run_training(run_directory, *options, config=SMOKE_CONFIG):
    """Run `mivolo train` in this process, and return its exit status."""
    return run_command("train", "--config", config, "--workdir", run_directory, *options)


def start_training(run_directory, *options, config=SMOKE_CONFIG, **process_options):
    """Start train.py in a subprocess, and return the `Popen`."""
    return start_python(
        "train.py", "--config", config, "--workdir", run_directory, *options, **process_options
    )


def read_logged_metric(run_directory, name="loss"):
    """Return the values of the metric `name` in the run's metrics.jsonl, in step order."""
    rows = read_json_lines(run_directory / "metrics.jsonl")
    return [row[name] for row in rows if name in row]


def wait_until(condition, process):
    """Poll until `condition()` is true. Fail on a timeout, or if `process` exits first."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def count_logged_rows(run_directory):
    """Return the number of complete rows in the run's metrics.jsonl."""
    path = run_directory / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def make_step_condition(run_directory, step):
    """Return a condition for `wait_until`: that the run, with log_every=1, has logged `step`."""
    return lambda: count_logged_rows(run_directory) >= step


def find_free_port():
    """Return an unused TCP port on the loopback interface."""
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        return temporary_socket.getsockname()[1]


def start_two_hosts(run_directory, *options, **process_options):
    """Start one distributed run in two subprocesses, and return both `Popen`s."""
    options += (
        f"--config.distributed.coordinator=127.0.0.1:{find_free_port()}",
        "--config.distributed.processes=2",
    )
    return [
        start_training(
            run_directory, *options, f"--config.distributed.process={index}", **process_options
        )
        for index in range(2)
    ]
