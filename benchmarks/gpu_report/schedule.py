"""The report's jobs, and the marker files through which they coordinate with their supervisor."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

# A name is TYPE.WORKLOAD[.BATCH_SIZE]. A "benchmark" job compares with PyTorch, and a "tune" job
# selects the fastest kernels. Jobs start in this order: the most important first, and each "tune"
# job before the jobs that use its selection.
JOBS = (
    *("tune.mivolo224", "benchmark.mivolo224.512", "benchmark.mivolo224.32"),
    *("tune.mivolo224-train", "benchmark.mivolo224-train", "check"),
    *("tune.mivolo384", "benchmark.mivolo384.256", "profile.mivolo224", "benchmark.mivolo224.1"),
    *("predict.mivolo224", "profile.mivolo224-train", "train.mivolo224-train"),
    *("tune.beit", "benchmark.beit.256", "tune.beit-train", "benchmark.beit-train"),
)
POLL_SECONDS = 0.05


def get_marker_path(shared_directory: Path, job: str, state: str) -> Path:
    """Return the file that marks `job` as in `state`: "finished", "requesting" or "exclusive"."""
    return shared_directory / f"{job}.{state}"


def wait_for_state(shared_directory: Path, job: str, state: str) -> None:
    """Block until `job` is in `state`."""
    while not get_marker_path(shared_directory, job, state).exists():
        time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def run_exclusively(shared_directory: Path, job: str) -> Iterator[None]:
    """Have the supervisor suspend every job but `job` for the duration of the block.

    A lock would not be enough: other jobs' compilers use the GPU too, to autotune.
    """
    get_marker_path(shared_directory, job, "requesting").touch()
    wait_for_state(shared_directory, job, "exclusive")
    try:
        yield
    finally:
        get_marker_path(shared_directory, job, "exclusive").unlink()
