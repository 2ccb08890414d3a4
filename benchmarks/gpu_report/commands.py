"""Short `train` and `predict` runs on JPEG files, to measure the device's idle time.

A job is one of several benchmark processes that share the GPU. Its first argument names a workload.
`wait_for_tuning` blocks until another job has selected that workload's GPU kernels.
"""

import functools
import time
from collections.abc import Iterator

import jax

import mivolo_jax as mj
from benchmarks.gpu_report.jobs import Job
from benchmarks.gpu_report.workloads import ON_GPU, get_workload
from benchmarks.images import write_labelled_images
from mivolo_jax import cli
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.device_check.cases import make_random_views, make_random_weights
from mivolo_jax.training.config import paper_recipe
from mivolo_jax.tuning.timing import measure_seconds

_IMAGE_COUNT = 3072 if ON_GPU else 8
_LOG_INTERVAL = 10 if ON_GPU else 1
_LOG_ROW_COUNT = 7
# The first rows of the training log are not representative: they include compilation, and batches
# that were prefetched while the job waited for exclusive access.
_SKIPPED_ROW_COUNT = 3


def _write_inputs(job: Job, name: str) -> tuple[str, str]:
    """Write a model with random weights and labelled images, and return their paths."""
    model_path = job.shared_directory / f"{name}-model"
    save_checkpoint(model_path, make_random_weights(get_workload(job.arguments[0]).spec))
    image_directory = write_labelled_images(job.shared_directory / f"{name}-images", _IMAGE_COUNT)
    return str(model_path), str(image_directory)


def run_train(job: Job) -> Iterator[str]:
    """Train for a few steps, and yield the throughput and the fraction of time spent waiting."""
    config, log_rows = paper_recipe(), []
    config.model.init, config.data.path = _write_inputs(job, "train")
    config.model.two_views = True
    config.update(steps=_LOG_ROW_COUNT * _LOG_INTERVAL, log_every=_LOG_INTERVAL)
    config.batch_size = get_workload(job.arguments[0]).train_batch_size

    def record_row(row: dict[str, float]) -> None:
        if not log_rows:
            job.acquire_exclusive_access()
        log_rows.append(row)

    job.wait_for_tuning()
    mj.train(config, job.shared_directory / "train-run", on_log=record_row)
    measured_rows = [row for row in log_rows[_SKIPPED_ROW_COUNT:] if "images_per_second" in row]
    samples_per_row = _LOG_INTERVAL * config.batch_size
    seconds = sum(samples_per_row / row["images_per_second"] for row in measured_rows)
    input_wait_seconds = sum(row["input_wait_seconds"] for row in measured_rows)
    yield (
        f"The paper's recipe at batch {config.batch_size}, on 640x480 JPEG files: "
        f"{len(measured_rows) * samples_per_row / seconds:,.0f} pairs/s. The device waited for "
        f"input {input_wait_seconds / seconds:.0%} of the time. The loss went from "
        f"{log_rows[0]['loss']:.3g} to {measured_rows[-1]['loss']:.3g}."
    )


def run_predict(job: Job) -> Iterator[str]:
    """Run `mivolo predict`, and yield its throughput and the fraction of time the GPU is idle."""
    model_path, image_directory = _write_inputs(job, "predict")
    command = ["predict", image_directory, "--boxes", f"{image_directory}/labels.csv"]
    command += ["--model", model_path, "--output", str(job.shared_directory / "predictions.jsonl")]

    def measure_command() -> float:
        start_time = time.perf_counter()
        if status := cli.main(command):
            raise SystemExit(status)
        return time.perf_counter() - start_time

    job.wait_for_tuning()
    measure_command()  # a warm-up run, which compiles the model
    model = mj.load(model_path)
    views = jax.device_put(list(make_random_views(model.spec, model.batch_size).values()))
    run_model = functools.partial(model, *views)
    run_model()
    job.acquire_exclusive_access()
    seconds = measure_command()
    seconds_per_batch = measure_seconds({"model": run_model})["model"]
    busy_seconds = seconds_per_batch * _IMAGE_COUNT / model.batch_size
    yield (
        f"`mivolo predict --boxes` on {_IMAGE_COUNT:,} 640x480 JPEG files, with model loading: "
        f"{_IMAGE_COUNT / seconds:,.0f} images/s. The model alone needs {busy_seconds:.2f} of the "
        f"{seconds:.2f} s, so the device waited {1 - busy_seconds / seconds:.0%} of the time."
    )
