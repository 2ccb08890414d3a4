"""The scheduling of `make gpu-report`, on small scripts in place of its jobs."""

from benchmarks.gpu_report.supervisor import supervise_jobs
from tests.support.commands import start_python

# "compiling" runs until "crashing" has ended, and "endless" sleeps. The other jobs get exclusive
# access and check that "compiling" is suspended. "crashing" then exits without releasing it.
_JOB_SCRIPT = """
import os, sys, time
from pathlib import Path
from benchmarks.gpu_report import schedule

name, shared_directory = sys.argv[1], Path(sys.argv[2])
if name == "compiling":
    (shared_directory / "pid").write_text(str(os.getpid()))
    (shared_directory / "compiling.started").touch()
    schedule.wait_for_state(shared_directory, "crashing", "finished")
elif name == "endless":
    time.sleep(600)
else:
    schedule.wait_for_state(shared_directory, "compiling", "started")
    status_path = Path("/proc", (shared_directory / "pid").read_text(), "status")
    with schedule.run_exclusively(shared_directory, name):
        assert "stopped" in status_path.read_text()
        if name == "crashing":
            os._exit(3)
"""


def run_jobs(names, shared_directory, timeout_seconds):
    processes = []

    def start_job(name):
        processes.append(start_python("-c", _JOB_SCRIPT, name, shared_directory))
        return processes[-1]

    statuses = supervise_jobs(
        names, start_job, shared_directory, max_running=2, timeout_seconds=timeout_seconds
    )
    for process in processes:
        process.communicate(timeout=60)
    return statuses


def test_other_jobs_are_suspended_during_timing_and_resume_after_crash(tmp_path):
    statuses = run_jobs(["compiling", "timed", "crashing"], tmp_path, 300)
    assert statuses == {"compiling": 0, "timed": 0, "crashing": 3}


def test_jobs_are_killed_at_timeout(tmp_path):
    assert run_jobs(["endless"], tmp_path, 0.5) == {}
