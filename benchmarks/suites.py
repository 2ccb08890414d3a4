"""Run one benchmark suite, and report its results as a Markdown table and a JSON file.

The command-line option `--parts` selects the suites.
"""

import dataclasses
import itertools
import operator
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import torch

from benchmarks import host, models, pipelines, timing
from benchmarks.timing import ON_GPU, BenchmarkResult
from benchmarks.workloads import MAIN_WORKLOAD, SPECS
from mivolo_jax import plots
from mivolo_jax.files import write_json
from mivolo_jax.runtime import get_core_count

_TABLE_HEADER = (
    "| Workload | Dtype | Batch size | Samples/s | Fraction of matmul FLOP/s | First call, s "
    "| Peak GiB | Baselines: samples/s, speedup of mivolo_jax, peak GiB |\n"
    "|---|---|--:|--:|--:|--:|--:|---|"
)


def _measure_suite(
    suite: str, round_count: int, temporary_directory: Path
) -> Iterator[BenchmarkResult]:
    if suite == "main":
        batch_sizes = (1, 8, 32, 512) if ON_GPU else (1, 8, 32)
        yield from models.benchmark_inference(MAIN_WORKLOAD, batch_sizes, round_count)
        if ON_GPU:
            yield from models.benchmark_inference(MAIN_WORKLOAD, [32], round_count, ["float32"])
    elif suite == "train":
        for workload, gpu_batch_size in ((MAIN_WORKLOAD, 192), ("BEiT-base", 64)):
            batch_size = gpu_batch_size if ON_GPU else 8
            yield from models.benchmark_training(workload, batch_size, round_count)
    elif suite == "others":
        batch_size = 256 if ON_GPU else 8
        for workload in SPECS:
            if workload != MAIN_WORKLOAD:
                yield from models.benchmark_inference(workload, [batch_size], round_count)
    elif suite == "detector":
        yield from models.benchmark_detector(round_count)
    else:  # "input"
        yield from pipelines.benchmark_training_input(temporary_directory, round_count)


def _plot_throughput(results: Sequence[BenchmarkResult], path: Path) -> None:
    """Plot throughput against batch size, as in Figure 6 of the MiVOLO paper."""
    figure, panels = plots.make_panels(len(models.DTYPES))
    for dtype, panel in zip(models.DTYPES, panels, strict=True):
        dtype_results = [
            result
            for result in results
            if (result.workload, result.dtype) == (MAIN_WORKLOAD, dtype)
        ]
        # The panels share a legend, so each plots its lines in the same order.
        for implementation in dict.fromkeys(result.implementation for result in dtype_results):
            points = [
                (result.batch_size, result.samples_per_second)
                for result in dtype_results
                if result.implementation == implementation
            ]
            panel.plot(*zip(*points, strict=True), marker="o", label=implementation)
        batch_sizes = sorted({result.batch_size for result in dtype_results})
        panel.set(
            title=f"{MAIN_WORKLOAD}, {dtype}",
            xlabel="batch size",
            ylabel="pairs per second",
            xscale="log",
            ylim=(0, None),
        )
        panel.set_xticks(batch_sizes, map(str, batch_sizes))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    plots.save_figure(path, figure)


def _format_memory(result: BenchmarkResult) -> str:
    return "-" if result.peak_memory_gib is None else f"{result.peak_memory_gib:.2f}"


def _format_row(
    result: BenchmarkResult,
    baseline_results: Sequence[BenchmarkResult],
    matmul_flops_by_dtype: dict[str, float],
) -> str:
    utilization = "-"
    if result.flops_per_sample:
        flops_per_second = result.samples_per_second * result.flops_per_sample
        utilization = f"{flops_per_second / matmul_flops_by_dtype[result.dtype]:.0%}"
    comparisons = []
    for baseline in baseline_results:
        speedup = result.samples_per_second / baseline.samples_per_second
        comparisons.append(
            f"{baseline.implementation} {baseline.samples_per_second:,.1f}, "
            f"**{speedup:.2f}x**, {_format_memory(baseline)}"
        )
    cells = [
        result.workload,
        result.dtype,
        str(result.batch_size),
        f"{result.samples_per_second:,.1f}",
        utilization,
        f"{result.first_call_seconds:.1f}",
        _format_memory(result),
        "<br>".join(comparisons),
    ]
    return "| " + " | ".join(cells) + " |"


def _generate_table(
    suite: str, round_count: int, temporary_directory: Path, output_directory: Path
) -> Iterator[str]:
    """Yield each line as soon as it is measured, then write the results to `output_directory`."""
    matmul_flops_by_dtype = {
        dtype: timing.measure_matmul_flops_per_second(dtype) for dtype in ("float32", "bfloat16")
    }
    summary = ", ".join(
        f"{dtype} {flops / 1e9:,.0f}" for dtype, flops in matmul_flops_by_dtype.items()
    )
    yield f"Matmul throughput in GFLOP/s: {summary}\n"
    yield _TABLE_HEADER

    results: list[BenchmarkResult] = []
    measurements = _measure_suite(suite, round_count, temporary_directory)
    row_key = operator.attrgetter("workload", "dtype", "batch_size")
    for _, row_results in itertools.groupby(measurements, row_key):
        result, *baseline_results = row_results  # the result of mivolo_jax comes first
        results += [result, *baseline_results]
        yield _format_row(result, baseline_results, matmul_flops_by_dtype)
    write_json(output_directory / f"{suite}.json", list(map(dataclasses.asdict, results)))
    if suite == "main":
        _plot_throughput(results, output_directory / "throughput_by_batch_size.png")


def run_suite(suite: str, round_count: int, output_directory: Path) -> None:
    """Time `suite` for `round_count` rounds, print its table, and write to `output_directory`."""
    torch_has_gpu = torch.cuda.is_available()
    if torch_has_gpu != ON_GPU or jax.default_backend() == "tpu":
        raise SystemExit(
            f"JAX uses the {jax.default_backend()} backend, and torch.cuda.is_available() is "
            f"{torch_has_gpu}. Install builds of JAX and PyTorch that both use the CPU or both use "
            "a CUDA GPU."
        )
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"\n## {suite}: {jax.devices()[0].device_kind}, {get_core_count()} cores; {versions}\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        if suite == "commands":
            lines = pipelines.benchmark_commands(Path(temporary_directory))
        elif suite == "host":
            lines = host.benchmark_host(Path(temporary_directory), round_count)
        else:
            lines = _generate_table(suite, round_count, Path(temporary_directory), output_directory)
        for line in lines:
            print(line, flush=True)
