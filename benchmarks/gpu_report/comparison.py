"""Benchmark inference and the train step against `torch.compile` and tuned eager PyTorch.

A job is one of several benchmark processes that share the GPU. Its `arguments` are a workload name
and, for inference, a batch size. `wait_for_tuning` blocks until another job has selected the
workload's GPU kernels.
"""

import functools
from collections.abc import Iterator

import jax
import torch

from benchmarks import baselines, models, timing
from benchmarks.gpu_report.jobs import Job
from benchmarks.gpu_report.workloads import DTYPE, get_workload, limit_sample_count
from mivolo_jax.inference.model import Model

_ROUND_COUNT = 5


def run_comparison(job: Job) -> Iterator[str]:
    """Time the job's workload in both frameworks, and yield the lines of a Markdown table."""
    title, spec, train_batch_size = get_workload(job.arguments[0])
    batch_size = train_batch_size or limit_sample_count(int(job.arguments[1]))
    weights, module = models.make_weights_and_torch_module(spec)
    views, x = models.make_inputs(spec, batch_size)

    if train_batch_size:
        run_compiled, run_eager = (
            baselines.make_train_step(module, x, DTYPE, use_compile)
            for use_compile in (True, False)
        )
    else:
        dtype = getattr(torch, DTYPE)
        run_compiled, run_eager = (
            baselines.make_compiled_runner(module, dtype)(x),
            baselines.make_eager_runner(module, dtype)(x),
        )
    for _ in range(3):  # compiles, then records a CUDA graph
        run_compiled()
    torch.cuda.empty_cache()
    job.wait_for_tuning()
    if train_batch_size:
        run_jax = models.compile_train_step(weights, views, DTYPE, "auto")
    else:
        run_jax = functools.partial(Model(weights, DTYPE), *views)
        run_jax()
    calls = {
        timing.LIBRARY_NAME: run_jax,
        "torch.compile": run_compiled,
        "PyTorch tuned": run_eager,
    }
    job.acquire_exclusive_access()
    results = timing.time_interleaved(title, DTYPE, batch_size, calls, _ROUND_COUNT)

    yield (
        f"{title} {'train step' if train_batch_size else 'inference'} at batch {batch_size} on "
        f"{jax.devices()[0].device_kind}; JAX {jax.__version__}, PyTorch {torch.__version__}.\n"
    )
    yield "| Library | Samples per second | JAX speedup | GiB |\n|---|--:|--:|--:|"
    for result in results:
        memory = (
            f"{result.peak_memory_gib:.1f}" if train_batch_size and result.peak_memory_gib else "-"
        )
        ratio = results[0].samples_per_second / result.samples_per_second
        yield (
            f"| {result.implementation} | {result.samples_per_second:,.0f} "
            f"| {ratio:.2f} | {memory} |"
        )
