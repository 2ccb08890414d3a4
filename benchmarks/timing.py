"""Time implementations in interleaved rounds, so that machine load affects all of them equally."""

import ctypes
import gc
import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

from mivolo_jax.runtime import get_core_count

LIBRARY_NAME = "mivolo_jax"  # this library's name in the results
ON_GPU = jax.default_backend() == "gpu"
TimedCall = Callable[[], object]  # a function to time, which blocks until its result is ready

_THREAD_POOL = ThreadPoolExecutor(get_core_count())
_COOLDOWN_SECONDS = 0.03  # lets the previous implementation's threads stop busy-waiting
_MIN_ROUND_SECONDS = 0.2  # short calls are repeated, so that they are not timed on a cold cache


@dataclass
class BenchmarkResult:
    """One implementation's measurements. The field names are the keys of the JSON output.

    Attributes:
        workload: The name of the workload.
        dtype: The name of the compute dtype.
        batch_size: The batch size.
        implementation: The name of the implementation.
        samples_per_second: The median throughput.
        first_call_seconds: The duration of the first call, including compilation.
        peak_memory_gib: The peak memory that one call adds, if it could be measured.
        flops_per_sample: The floating-point operations per sample, if they were counted.
    """

    workload: str
    dtype: str
    batch_size: int
    implementation: str
    samples_per_second: float
    first_call_seconds: float
    peak_memory_gib: float | None = None
    flops_per_sample: float | None = None


def _read_process_memory_gib(field_name: str) -> float:
    """Return the field `field_name` of /proc/self/status, in GiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    line = next(line for line in lines if line.startswith(field_name))
    _, size_kib, _ = line.split()  # such as "VmRSS: 1024 kB"
    return int(size_kib) / 2**20


def _measure_peak_memory_gib(implementation: str, call: TimedCall) -> float | None:
    """Return the peak GiB that `call` adds to the GPU's allocated memory or to the resident set."""
    if ON_GPU and implementation == LIBRARY_NAME:
        # JAX's peak cannot be reset, so it is measurable only if this call exceeds it.
        initial_stats = jax.devices()[0].memory_stats()
        call()
        peak_bytes = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
        if peak_bytes <= initial_stats["peak_bytes_in_use"]:
            return None
        return (peak_bytes - initial_stats["bytes_in_use"]) / 2**30
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**30
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident set size
    initial_gib = _read_process_memory_gib("VmRSS")
    call()
    return _read_process_memory_gib("VmHWM") - initial_gib


def map_in_threads(function: Callable, items: Sequence) -> list:
    """Map `function` over `items` with one thread per core, as `Model` does with a batch."""
    return list(_THREAD_POOL.map(function, items))


def select_fastest(calls: Sequence[TimedCall]) -> TimedCall:
    """Return the fastest of `calls`, by the best of two runs after one warm-up run."""
    if len(calls) == 1:
        return calls[0]

    def measure_best_seconds(call: TimedCall) -> float:
        _, *run_seconds = timeit.repeat(call, number=1, repeat=3)
        return min(run_seconds)

    return min(calls, key=measure_best_seconds)


def _measure_mean_seconds(call: TimedCall) -> float:
    """Repeat `call` for at least `_MIN_ROUND_SECONDS`, and return the seconds per call."""
    start_time = time.perf_counter()
    call_count = 0
    while call_count == 0 or time.perf_counter() - start_time < _MIN_ROUND_SECONDS:
        call()
        call_count += 1
    return (time.perf_counter() - start_time) / call_count


def time_interleaved(
    workload: str,
    dtype: str,
    batch_size: int,
    calls: Mapping[str, TimedCall],
    round_count: int,
    flops_per_sample: float | None = None,
) -> list[BenchmarkResult]:
    """Warm up each call, then time all calls in interleaved rounds.

    Args:
        workload: The name of the workload, for the results.
        dtype: The name of the compute dtype, for the results.
        batch_size: The number of samples that each call processes.
        calls: The functions to time, by implementation name.
        round_count: The number of rounds.
        flops_per_sample: The floating-point operations per sample, for the results.

    Returns:
        One result per call, in the order of `calls`.
    """
    first_call_seconds, peak_gib = {}, {}
    for implementation, call in calls.items():
        start_time = time.perf_counter()
        if ON_GPU:
            peak_gib[implementation] = _measure_peak_memory_gib(implementation, call)
            first_call_seconds[implementation] = time.perf_counter() - start_time
        else:  # the first call's resident set would include the compiler's memory
            call()
            first_call_seconds[implementation] = time.perf_counter() - start_time
            peak_gib[implementation] = _measure_peak_memory_gib(implementation, call)
    round_seconds: dict[str, list[float]] = {implementation: [] for implementation in calls}
    for _ in range(round_count):
        for implementation, call in calls.items():
            time.sleep(_COOLDOWN_SECONDS)
            round_seconds[implementation].append(_measure_mean_seconds(call))
    return [
        BenchmarkResult(
            workload=workload,
            dtype=dtype,
            batch_size=batch_size,
            implementation=implementation,
            samples_per_second=batch_size / statistics.median(round_seconds[implementation]),
            first_call_seconds=first_call_seconds[implementation],
            peak_memory_gib=peak_gib[implementation],
            flops_per_sample=flops_per_sample,
        )
        for implementation in calls
    ]


def measure_throughput(call: TimedCall, batch_size: int, round_count: int) -> float:
    """Time a JAX `call` on `batch_size` samples for `round_count` rounds, and return samples/s."""
    (result,) = time_interleaved(
        workload="",
        dtype="",
        batch_size=batch_size,
        calls={LIBRARY_NAME: call},
        round_count=round_count,
    )
    return result.samples_per_second


def measure_matmul_flops_per_second(dtype: str) -> float:
    """Return the FLOP/s that XLA reaches on one large matmul with operands in `dtype`."""
    matrix_size = 8192 if ON_GPU else 2048
    x = jnp.ones((matrix_size, matrix_size), dtype)
    if dtype == "float32":
        dot_options = {"precision": "highest"}
    else:
        dot_options = {"preferred_element_type": None if ON_GPU else jnp.float32}
    matmul = jax.jit(lambda x: jnp.dot(x, x, **dot_options))
    matmuls_per_second = measure_throughput(
        lambda: matmul(x).block_until_ready(), batch_size=1, round_count=5
    )
    return matmuls_per_second * 2 * matrix_size**3
