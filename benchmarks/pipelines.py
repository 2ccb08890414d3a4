"""Benchmark the training input pipeline and the commands end to end, on synthetic JPEG files."""

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from benchmarks import models
from benchmarks.images import BODY_BOX, FACE_BOX, write_labelled_images
from benchmarks.timing import (
    LIBRARY_NAME,
    ON_GPU,
    BenchmarkResult,
    measure_throughput,
    time_interleaved,
)
from benchmarks.workloads import MAIN_WORKLOAD, SPECS
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.data.examples import LabelledTransform
from mivolo_jax.data.loading import example_jobs, sampler
from mivolo_jax.data.loading.workers import JobContext
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.inference.model import Model
from mivolo_jax.training.config import paper_recipe
from mivolo_jax.vision.augment import Augmentation

_SEED = 0
_WORKLOAD_BY_COMMAND = {"predict": MAIN_WORKLOAD, "eval": MAIN_WORKLOAD, "embed": "BEiT-base"}

# A child inherits its parent's peak RSS, so the command is started by a small launcher process.
_PRINT_PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class _TimmPairDataset(torch.utils.data.Dataset):
    """The baseline input pipeline, which produces a face crop and a body crop per image.

    It decodes, crops and letterboxes as mivolo_jax does, and then applies timm's flip and
    RandAugment. Both pipelines return uint8. timm defers random erasing to the device, so the
    baseline does less work.
    """

    def __init__(self, image_directory: Path) -> None:
        self.paths = sorted(image_directory.glob("*.jpg"))
        self.transform = timm.data.create_transform(
            224,
            is_training=True,
            train_crop_mode="rrc",
            scale=(1, 1),
            ratio=(1, 1),
            color_jitter=None,
            auto_augment="rand-m7-inc1",
            interpolation="bilinear",
            use_prefetcher=True,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        face = image.crop(FACE_BOX)
        image.paste(0, FACE_BOX)
        crops = (
            ImageOps.pad(crop, (224, 224), Image.Resampling.BILINEAR)
            for crop in (face, image.crop(BODY_BOX))
        )
        return torch.cat([torch.as_tensor(self.transform(crop)) for crop in crops])


def benchmark_training_input(
    temporary_directory: Path, round_count: int
) -> Iterator[BenchmarkResult]:
    """Time the input pipeline against PyTorch's `DataLoader`, each on one core.

    Writes the images under `temporary_directory`, and times `round_count` rounds.
    """
    batch_size, batch_count = 32, 8
    image_count = batch_size * batch_count
    image_directory = write_labelled_images(temporary_directory / "input", image_count)
    transform = LabelledTransform(SPECS[MAIN_WORKLOAD], Augmentation(**paper_recipe().augment))
    dataset = read_dataset("csv", image_directory)
    plan = sampler.plan_training_batches(
        len(dataset), batch_size, range(batch_count), _SEED, sampler.HostShard()
    )

    def load_batches() -> None:
        # This bypasses `Loader`, whose prefetching would use a second core.
        for batch_index in range(batch_count):
            rows = plan.batches[batch_index]
            record_indices = [index for index, _ in rows]
            job = example_jobs.Job(rows, *dataset.select_records(record_indices))
            buffers = {
                name: np.empty((batch_size, *x.shape), x.dtype)
                for name, x in transform.make_padding_example().items()
            }
            context = JobContext(state=transform, arrays={}, is_cancelled=lambda: False)
            example_jobs.fill_batch(context, job, buffers)

    torch_dataset = _TimmPairDataset(image_directory)
    torch_loader = torch.utils.data.DataLoader(torch_dataset, batch_size, shuffle=True)
    calls = {LIBRARY_NAME: load_batches, "PyTorch DataLoader": lambda: sum(map(len, torch_loader))}
    torch_thread_count, opencv_thread_count = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    yield from time_interleaved(
        "Training input, one core", "uint8", image_count, calls, round_count
    )
    torch.set_num_threads(torch_thread_count)
    cv2.setNumThreads(opencv_thread_count)


class _CommandUsage(NamedTuple):
    seconds: float
    peak_gib: float  # the peak resident set size


def _measure_command(
    command: str, checkpoint_directory: Path, temporary_directory: Path, image_directory: Path
) -> _CommandUsage:
    """Run `mivolo COMMAND` on `image_directory`. Runs of one command share a compilation cache."""
    if command == "predict":
        inputs = [image_directory, "--boxes", image_directory / "labels.csv"]
        output_path = temporary_directory / "predictions.jsonl"
    elif command == "eval":
        inputs = ["--data", image_directory, "--views", "both"]
        output_path = temporary_directory / "report"
    else:
        inputs = [image_directory]
        output_path = temporary_directory / "embeddings.npz"
    arguments = [command, "--model", checkpoint_directory, *inputs, "--output", output_path]
    launcher = [sys.executable, "-c", _PRINT_PEAK_MEMORY_SCRIPT, sys.executable, "-m", "mivolo_jax"]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(temporary_directory / f"{command}_cache"),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
    }
    start_time = time.perf_counter()
    process = subprocess.run(
        [*launcher, *map(str, arguments)], env=environment, check=True, capture_output=True
    )
    peak_kib = int(process.stdout)
    return _CommandUsage(time.perf_counter() - start_time, peak_kib / 2**20)


def benchmark_commands(temporary_directory: Path) -> Iterator[str]:
    """Time `predict`, `eval` and `embed` in `temporary_directory`, and yield Markdown table lines.

    The steady-state throughput is the difference in image count between a small and a large run,
    divided by the difference in duration. Cold and warm refer to the compilation cache.
    """
    small_image_count = 1000 if ON_GPU else 32
    large_image_count = 10 * small_image_count
    image_directories = {
        count: write_labelled_images(temporary_directory / str(count), count)
        for count in (1, small_image_count, large_image_count)
    }
    yield (
        "| Command | One image, cold cache, s | One image, warm cache, s | Steady state, images/s "
        f"| Fraction of the model's throughput | Peak GiB at {small_image_count} images "
        f"| Peak GiB at {large_image_count} images |\n"
        "|---|--:|--:|--:|--:|--:|--:|"
    )
    for command, workload in _WORKLOAD_BY_COMMAND.items():
        weights, _ = models.make_weights_and_torch_module(SPECS[workload])
        checkpoint_directory = temporary_directory / workload
        if not checkpoint_directory.exists():
            save_checkpoint(checkpoint_directory, weights)
        measure_run = functools.partial(
            _measure_command, command, checkpoint_directory, temporary_directory
        )

        cold_seconds = measure_run(image_directories[1]).seconds
        warm_runs = [measure_run(image_directories[1]) for _ in range(3)]
        warm_seconds = statistics.median(run.seconds for run in warm_runs)
        if ON_GPU:
            measure_run(image_directories[small_image_count])  # compiles the larger batch sizes
        model = Model(weights)
        model_inputs = [
            np.ones((model.batch_size, 224, 224, 3), np.uint8) for _ in weights.spec.views
        ]
        small_run = measure_run(image_directories[small_image_count])
        model_throughput = measure_throughput(
            functools.partial(model, *model_inputs), model.batch_size, round_count=3
        )
        large_run = measure_run(image_directories[large_image_count])
        throughput = (large_image_count - small_image_count) / (
            large_run.seconds - small_run.seconds
        )
        yield (
            f"| `{command}`, {workload} | {cold_seconds:.1f} | {warm_seconds:.1f} "
            f"| {throughput:,.1f} | {throughput / model_throughput:.0%} "
            f"| {small_run.peak_gib:.2f} | {large_run.peak_gib:.2f} |"
        )
