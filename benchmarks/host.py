"""Benchmark the decoding and cropping in `mivolo predict --boxes`, with a stub for the model.

The batch sizes are those of a GPU, so the result is the maximum rate at which this machine's cores
can supply a GPU with crops. Requires Linux.
"""

import collections
import contextlib
import functools
import io
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cv2
import numpy as np
import torch

import mivolo_jax as mj
from benchmarks import host_baselines
from benchmarks.images import write_labelled_images
from benchmarks.workloads import MAIN_WORKLOAD, SPECS
from mivolo_jax import cli
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference import runner
from mivolo_jax.models.layers import Output
from mivolo_jax.runtime import get_core_ids

# The names of the three implementations in the table.
_COMMAND_NAME = "`mivolo predict --boxes`"
_OPENCV_NAME = "OpenCV only"
_DATA_LOADER_NAME = "PyTorch `DataLoader`"

# The time of a short run is subtracted from that of a long run, to exclude start-up. The short run
# has enough images to start the workers and to use every batch buffer.
_SHORT_RUN_IMAGE_COUNT = 1024
_IMAGES_PER_CORE = 1536
_DATA_LOADER_BATCH_SIZE = 32  # Larger batches are slower.


class _Timing(NamedTuple):
    """Wall time, this process's CPU time, and the CPU time of its exited child processes."""

    wall_seconds: float
    main_cpu_seconds: float
    child_cpu_seconds: float


def _measure_timing(call: Callable[[], object]) -> np.ndarray:
    """Run `call`, and return the fields of `_Timing` as an array."""

    def read_clocks() -> np.ndarray:
        child_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        child_seconds = child_usage.ru_utime + child_usage.ru_stime
        return np.array([time.perf_counter(), time.process_time(), child_seconds])

    start_times = read_clocks()
    call()
    return read_clocks() - start_times


def _set_cpu_affinity(core_ids: Sequence[int]) -> None:
    """Restrict every thread of this process, and each later child, to `core_ids`."""
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread_id), core_ids)


@contextlib.contextmanager
def _stub_model(
    on_chunk: Callable[[list[Any]], object] = lambda chunk: None,
) -> Iterator[None]:
    """Use a GPU's batch sizes, and replace the forward pass with one that returns zeros.

    `on_chunk` receives the input of each forward pass: a batch of faces and a batch of bodies.
    """
    batch_sizes = runner.list_batch_sizes(host_baselines.CROP_SIZE, "gpu")

    def run_on_device(self: Any, chunk: list[Any], device: Any) -> Output:
        on_chunk(chunk)
        row_count = len(chunk[0])
        logits = np.zeros((row_count, 3), np.float32)
        embedding = np.zeros((row_count, 384), np.float32)
        return Output(logits, embedding)

    with (
        mock.patch.object(runner, "list_batch_sizes", lambda *_: batch_sizes),
        mock.patch.object(runner.Runner, "_run_on_device", run_on_device),
    ):
        yield


def _run_predict(model: mj.Model, directory: Path) -> None:
    arguments = [directory, "--boxes", directory / "labels.csv", "--output", f"{directory}.csv"]
    Path(f"{directory}.csv").unlink(missing_ok=True)
    with (
        mock.patch("mivolo_jax.inference.model.load", lambda *_, **__: model),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_status = cli.main(["predict", *map(str, arguments)])
    if exit_status:
        raise RuntimeError(stderr.getvalue())


def _check_crops_match_baseline(model: mj.Model, directory: Path) -> None:
    """Check that the `DataLoader` and the command crop the image in `directory` identically."""
    crops: list[np.ndarray] = []
    with _stub_model(lambda chunk: crops.extend(batch[0].copy() for batch in chunk)):
        _run_predict(model, directory)
    np.testing.assert_array_equal(crops, host_baselines.FaceBodyDataset([directory / "0.jpg"])[0])


def _create_baselines(paths: list[Path], core_count: int) -> dict[str, Callable[[], object]]:
    def run_opencv() -> None:
        with ThreadPoolExecutor(core_count) as executor:
            paths_by_core = [paths[index::core_count] for index in range(core_count)]
            list(executor.map(host_baselines.decode_and_resize, paths_by_core))

    worker_options = {
        "num_workers": core_count,
        "persistent_workers": True,
        "multiprocessing_context": "spawn",
        "worker_init_fn": host_baselines.disable_opencv_threads,
    }
    # On one core, the DataLoader is fastest without a worker process.
    loader = torch.utils.data.DataLoader(
        host_baselines.FaceBodyDataset(paths),
        _DATA_LOADER_BATCH_SIZE,
        **(worker_options if core_count > 1 else {}),
    )
    next(iter(loader))  # starts the workers on the current cores

    def run_data_loader() -> None:
        for _ in loader:
            pass

    return {_OPENCV_NAME: run_opencv, _DATA_LOADER_NAME: run_data_loader}


def benchmark_host(temporary_directory: Path, round_count: int) -> Iterator[str]:
    """Time the command and its baselines on 1, 2 and all cores, and yield Markdown table lines.

    Args:
        temporary_directory: Receives the images.
        round_count: The number of interleaved rounds. The table reports their median.
    """
    core_ids = sorted(get_core_ids())
    core_counts = sorted({1, min(2, len(core_ids)), len(core_ids)})

    @functools.cache
    def get_image_directory(image_count: int) -> Path:
        return write_labelled_images(temporary_directory / str(image_count), image_count)

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    model = mj.Model(make_random_weights(SPECS[MAIN_WORKLOAD]))
    _check_crops_match_baseline(model, get_image_directory(1))

    with _stub_model():  # warms up the file cache and the allocator
        _run_predict(model, get_image_directory(_SHORT_RUN_IMAGE_COUNT))

    baselines_by_core_count = {}
    for core_count in core_counts:
        _set_cpu_affinity(core_ids[:core_count])
        image_count = _IMAGES_PER_CORE * core_count
        image_directory = get_image_directory(_SHORT_RUN_IMAGE_COUNT + image_count)
        paths = list(image_directory.glob("*.jpg"))[:image_count]
        baselines_by_core_count[core_count] = _create_baselines(paths, core_count)

    def time_predict(image_count: int) -> np.ndarray:
        image_directory = get_image_directory(image_count)
        return _measure_timing(lambda: _run_predict(model, image_directory))

    # The timing per image in each round, by (core count, implementation name).
    round_timings = collections.defaultdict(list)
    for _ in range(round_count):
        for core_count in core_counts:
            _set_cpu_affinity(core_ids[:core_count])
            image_count = _IMAGES_PER_CORE * core_count
            with _stub_model():
                short_run_timing = time_predict(_SHORT_RUN_IMAGE_COUNT)
                long_run_timing = time_predict(_SHORT_RUN_IMAGE_COUNT + image_count)
            command_timing = long_run_timing - short_run_timing
            round_timings[core_count, _COMMAND_NAME].append(command_timing / image_count)
            for name, call in baselines_by_core_count[core_count].items():
                round_timings[core_count, name].append(_measure_timing(call) / image_count)
    _set_cpu_affinity(core_ids)
    median_timings = {
        key: _Timing(*np.median(timings, axis=0)) for key, timings in round_timings.items()
    }
    yield from _format_table(median_timings)


def _format_table(timings: dict[tuple[int, str], _Timing]) -> Iterator[str]:
    """Yield Markdown lines for `timings`, per image and by (core count, implementation name)."""
    yield (
        "| Cores | Implementation | Images/s | Speedup over one core "
        f"| Time relative to {_OPENCV_NAME} | CPU ms per image | Main process CPU ms per image |\n"
        "|--:|---|--:|--:|--:|--:|--:|"
    )
    for (core_count, name), timing in timings.items():
        speedup = timings[1, name].wall_seconds / timing.wall_seconds
        relative_time = timing.wall_seconds / timings[core_count, _OPENCV_NAME].wall_seconds
        total_cpu_ms = f"{1e3 * (timing.main_cpu_seconds + timing.child_cpu_seconds):.2f}"
        if name == _DATA_LOADER_NAME and core_count > 1:
            total_cpu_ms = "-"  # unknown, because the workers have not exited yet
        yield (
            f"| {core_count} | {name} | {1 / timing.wall_seconds:,.0f} | {speedup:.2f}x "
            f"| {relative_time:.2f}x | {total_cpu_ms} | {1e3 * timing.main_cpu_seconds:.3f} |"
        )
