"""Tune one model on this GPU, store the tuning table, and summarize the speedup.

The table is a JSON file with the implementation (XLA or a Triton kernel) chosen for each operation
and batch size.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import jax

from mivolo_jax import runtime
from mivolo_jax.errors import UserError
from mivolo_jax.inference import runner
from mivolo_jax.inference.implementation import list_operation_calls, require_kernels
from mivolo_jax.models.fused import table
from mivolo_jax.models.fused.choices import XLA, KernelChoices
from mivolo_jax.spec import Spec
from mivolo_jax.tuning.search import OperationResult, collect_choices, search_implementations
from mivolo_jax.tuning.whole_model import ModelCheck, ModelResult

log = logging.getLogger(__name__)

_MAX_COMPILER_THREADS = 12


@dataclass(frozen=True)
class TuningResult:
    """The outcome of `tune_model`.

    Attributes:
        is_training: Whether the forward and backward pass was tuned, instead of inference.
        operations: The results of each fused operation's candidates.
        baseline: The whole model in XLA, at the largest batch size.
        tuned: The whole model with the fastest candidates, at each batch size. Results compare by
            batch size, so `max(tuned)` corresponds to `baseline`.
        is_faster: Whether `tuned` beats `baseline`. If not, the table selects XLA throughout.
        table_path: The file in which the choices were stored.
        seconds: The duration of tuning.
    """

    is_training: bool
    operations: list[OperationResult]
    baseline: ModelResult
    tuned: list[ModelResult]
    is_faster: bool
    table_path: Path
    seconds: float

    def __str__(self) -> str:
        workload = "Forward and backward pass" if self.is_training else "Inference"
        lines = [
            f"{workload}: batch size, µs in XLA, µs with the chosen implementation, and its name"
        ]
        for operation in self.operations:
            lines.append(operation.key)
            for size, seconds in operation.seconds.items():
                best = operation.get_best_implementation(size)
                times = f"{1e6 * seconds[XLA]:10,.1f}{1e6 * seconds[best]:10,.1f}"
                lines.append(f"{size:6}{times}  {best}")
            lines += [f"  rejected {name}: {reason}" for name, reason in operation.rejected.items()]
        lines.append("")
        for label, result in [("in XLA", self.baseline), *(("tuned", x) for x in self.tuned)]:
            lines.append(
                f"{workload} {label}, batch size {result.batch_size}: "
                f"{result.batch_size / result.seconds:,.0f} samples/s, error {result.error:.1e}"
            )
        speedup = self.baseline.seconds / max(self.tuned).seconds
        lines.append(f"Speedup over XLA at batch size {self.baseline.batch_size}: {speedup:.2f}x")
        if not self.is_faster:
            lines.append("The whole model is not faster, so the table selects XLA throughout.")
        return "\n".join([*lines, f"Stored in {self.table_path} after {self.seconds:.0f} s."])


def get_inference_batch_sizes(spec: Spec) -> list[int]:
    """Return the batch sizes to tune for inference: one sample, 32, and the largest in use."""
    largest = runner.list_batch_sizes(spec.preprocessing.size, jax.default_backend())[-1]
    return sorted({1, min(32, largest), largest})


def tune_model(
    spec: Spec,
    batch_sizes: Sequence[int],
    is_training: bool = False,
    dtype: str | None = None,
    lock_device: Callable[[], AbstractContextManager] = contextlib.nullcontext,
) -> TuningResult:
    """Choose the implementations of a model's operations, and add them to the user's table.

    Args:
        spec: The model. It is tuned with random weights.
        batch_sizes: Samples per device. Other sizes use the choice of the nearest one.
        is_training: Whether to tune the forward and backward pass instead of inference.
        dtype: As for `mj.load`.
        lock_device: Returns a context manager that gives this process exclusive use of the device.
    """
    start_time, compute_dtype = time.perf_counter(), runtime.resolve_dtype(dtype)
    require_kernels(compute_dtype, "Tuning")
    calls = list_operation_calls(spec, compute_dtype, batch_size=1, is_training=is_training)
    if not calls:
        raise UserError(
            f"A {spec.architecture.family} model has no operation to tune. The kernels support "
            "VOLO, MiVOLO, BEiT, ViT and DINOv2."
        )
    executor = ThreadPoolExecutor(min(runtime.get_core_count(), _MAX_COMPILER_THREADS))
    try:
        model_check = ModelCheck(spec, compute_dtype, batch_sizes, is_training, executor)

        @contextlib.contextmanager
        def lock_idle_device() -> Iterator[None]:
            # Compilation runs autotuning on the device, which would distort the timings.
            model_check.wait_for_compilation()
            with lock_device():
                yield

        operations = search_implementations(calls, batch_sizes, executor, lock_idle_device)
        choices = collect_choices(operations)
        log.info("Compiling and checking the whole model with the chosen implementations")
        baseline, tuned = model_check.compare_with_xla(choices, lock_device)
    finally:
        executor.shutdown(cancel_futures=True)
    is_faster = choices.is_fused and max(tuned).seconds < baseline.seconds
    if not is_faster:
        choices = KernelChoices(tuple((key, size, XLA) for key, size, _ in choices.entries))
    with lock_device():  # another process may be adding to the same table
        path = table.store_entries(choices.to_entries())
    return TuningResult(
        is_training, operations, baseline, tuned, is_faster, path, time.perf_counter() - start_time
    )
