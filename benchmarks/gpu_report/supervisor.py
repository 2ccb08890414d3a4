"""Run the report's jobs as processes: a few compile at once, and one at a time is timed."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.gpu_report.schedule import POLL_SECONDS, get_marker_path

_DRAIN_SECONDS = 0.3  # time for the GPU to finish the work that suspended jobs have queued


def _signal_jobs(processes: Iterable[subprocess.Popen], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)


def supervise_jobs(
    names: Sequence[str],
    start_job: Callable[[str], subprocess.Popen],
    shared_directory: Path,
    max_running: int,
    timeout_seconds: float,
) -> dict[str, int]:
    """Run the jobs `names` in order, and return the exit status of each that ended in time.

    Args:
        names: The job names.
        start_job: Starts a job as the leader of a new process group.
        shared_directory: The directory of the empty marker files that signal each job's state.
        max_running: The maximum number of concurrent jobs, including suspended ones.
        timeout_seconds: The time after which the remaining jobs are killed.
    """
    start_time, queued = time.monotonic(), list(names)
    running: dict[str, subprocess.Popen] = {}
    exit_codes: dict[str, int] = {}
    exclusive_job = None
    try:
        while (queued or running) and (elapsed := time.monotonic() - start_time) < timeout_seconds:
            for name in [name for name, process in running.items() if process.poll() is not None]:
                exit_codes[name] = running.pop(name).returncode
                get_marker_path(shared_directory, name, "finished").touch()
                print(f"{elapsed:5.0f} s: {name} exited with {exit_codes[name]}", file=sys.stderr)
            is_locked = (
                exclusive_job
                and get_marker_path(shared_directory, exclusive_job, "exclusive").exists()
            )
            if not (is_locked and exclusive_job in running):
                _signal_jobs(running.values(), signal.SIGCONT)
                while queued and len(running) < max_running:
                    running[queued[0]] = start_job(queued[0])
                    del queued[0]
                exclusive_job = _grant_exclusive_access(running, shared_directory)
            time.sleep(POLL_SECONDS)
    finally:
        _signal_jobs(running.values(), signal.SIGKILL)
    return exit_codes


def _grant_exclusive_access(
    running: dict[str, subprocess.Popen], shared_directory: Path
) -> str | None:
    """Suspend all jobs but the first that requests exclusive access. Return its name, or None."""
    for name in running:
        if get_marker_path(shared_directory, name, "requesting").exists():
            _signal_jobs([running[other] for other in running if other != name], signal.SIGSTOP)
            time.sleep(_DRAIN_SECONDS)
            get_marker_path(shared_directory, name, "requesting").unlink()
            get_marker_path(shared_directory, name, "exclusive").touch()
            return name
    return None
