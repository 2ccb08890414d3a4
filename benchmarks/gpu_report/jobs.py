"""Run one job and print its section of the GPU benchmark report.

A job is one process of the report, named TYPE[.WORKLOAD[.BATCH_SIZE]], such as "tune.mivolo224".
Tuning selects the fastest kernels for a workload.

Usage: `python -m benchmarks.gpu_report.jobs NAME SHARED_DIRECTORY`
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report import schedule


class Job(NamedTuple):
    """The context that is passed to a job's function.

    Attributes:
        name: The entry in `schedule.JOBS`.
        shared_directory: A temporary directory that all jobs share.
        resources: Contexts that stay open until the job's process exits.
    """

    name: str
    shared_directory: Path
    resources: contextlib.ExitStack

    @property
    def arguments(self) -> list[str]:
        """The dot-separated parts of `name` after the job type."""
        return self.name.split(".")[1:]

    def wait_for_tuning(self) -> None:
        """Block until this job's workload is tuned."""
        schedule.wait_for_state(self.shared_directory, f"tune.{self.arguments[0]}", "finished")

    def acquire_exclusive_access(self) -> None:
        """Block until all other jobs are suspended. They resume when this one exits."""
        self.resources.enter_context(schedule.run_exclusively(self.shared_directory, self.name))


def run_check(job: Job) -> Iterator[str]:
    """Run `mivolo check`, and yield its report."""
    from benchmarks.gpu_report.workloads import ON_GPU
    from mivolo_jax.device_check.run import check_devices

    report = check_devices(quick=not ON_GPU)
    yield f"The throughput was measured while other jobs ran.\n\n```\n{report}\n```"
    if not report.passed:
        raise SystemExit("mivolo check failed.")


def run_tuning(job: Job) -> Iterator[str]:
    """Run `mivolo tune` on the job's workload, and yield its report."""
    from benchmarks.gpu_report.workloads import get_workload
    from mivolo_jax.tuning.run import get_inference_batch_sizes, tune_model

    log = logging.getLogger("mivolo_jax.tuning")  # the job's log keeps every candidate's time
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.DEBUG)
    _, spec, train_batch_size = get_workload(job.arguments[0])
    tuning = tune_model(
        spec,
        [train_batch_size] if train_batch_size else get_inference_batch_sizes(spec),
        is_training=bool(train_batch_size),
        lock_device=functools.partial(schedule.run_exclusively, job.shared_directory, job.name),
    )
    yield f"```\n{tuning}\n```"


def get_job_function(job_type: str) -> Callable[[Job], Iterator[str]]:
    """Return the function for `job_type`. Imports are lazy, since PyTorch is slow to load."""
    if job_type == "benchmark":
        from benchmarks.gpu_report.comparison import run_comparison

        return run_comparison
    if job_type == "profile":
        from benchmarks.gpu_report.profile import run_profile

        return run_profile
    if job_type in ("train", "predict"):
        from benchmarks.gpu_report.commands import run_predict, run_train

        return run_train if job_type == "train" else run_predict
    return run_check if job_type == "check" else run_tuning


def main() -> None:
    name, shared_directory = sys.argv[1], Path(sys.argv[2])
    with contextlib.ExitStack() as resources:
        for line in get_job_function(name.split(".")[0])(Job(name, shared_directory, resources)):
            print(line, flush=True)
        os._exit(0)  # frees the device's memory before the other jobs resume


if __name__ == "__main__":
    main()
