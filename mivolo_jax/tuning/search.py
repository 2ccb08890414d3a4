"""Choose each operation's implementation: reject the inaccurate ones, and time the others.

An operation's *candidates* are its XLA implementations and its Triton kernel's launch configs.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from mivolo_jax.errors import UserError
from mivolo_jax.models import ops
from mivolo_jax.models.fused import dispatch
from mivolo_jax.models.fused.choices import XLA, KernelChoices
from mivolo_jax.models.fused.dispatch import OperationCall
from mivolo_jax.tuning import candidates, timing

log = logging.getLogger(__name__)

ERROR_LIMITS = {"bfloat16": 2e-2, "float32": 5e-5}  # upper bounds for `measure_error`
_VERIFICATION_BATCH_SIZE = 3  # odd, so that the last block is partial
_MIN_SPEEDUP = 1.02  # a smaller speedup over the default XLA implementation is measurement noise


@dataclass
class OperationResult:
    """The verification and timing results of one operation.

    Attributes:
        key: The operation's key in a tuning table, the JSON file that stores the choices.
        rejected: The reason for each rejected implementation, by its name.
        seconds: By batch size, the time of each accepted implementation.
    """

    key: str
    rejected: dict[str, str] = field(default_factory=dict)
    seconds: dict[int, dict[str, float]] = field(default_factory=dict)

    def get_best_implementation(self, batch_size: int) -> str:
        """Return the name of the implementation to use at `batch_size`."""
        seconds = self.seconds[batch_size]
        fastest = min(seconds, key=seconds.__getitem__)
        return fastest if seconds[fastest] * _MIN_SPEEDUP < seconds[XLA] else XLA


def collect_choices(results: Sequence[OperationResult]) -> KernelChoices:
    """Return the best implementation of each operation in `results` at each batch size."""
    entries = [
        (result.key, batch_size, result.get_best_implementation(batch_size))
        for result in results
        for batch_size in result.seconds
    ]
    return KernelChoices(tuple(sorted(entries)))


def search_implementations(
    calls: Sequence[OperationCall],
    batch_sizes: Sequence[int],
    executor: Executor,
    lock_device: Callable[[], AbstractContextManager],
) -> list[OperationResult]:
    """Verify and time every implementation of `calls` at each of `batch_sizes`.

    `executor` compiles in parallel. Timing starts when it is idle, inside `lock_device()`. An XLA
    implementation that calls other operations is timed after them, using their best choices.
    """
    searches = [_OperationSearch(call, batch_sizes, executor) for call in calls]
    results: list[OperationResult] = []
    candidate_count = sum(len(search.candidate_names) for search in searches)
    with tqdm(desc="Verifying and timing", total=candidate_count, unit="candidate") as progress:
        while searches:
            finished_keys = {result.key for result in results}
            ready_searches = [search for search in searches if search.nested_keys <= finished_keys]
            for search in searches:
                nested_choices = collect_choices(results) if search in ready_searches else None
                search.submit_candidates(nested_choices, progress)
            for search in searches:
                search.wait_for_compilation()
            with lock_device():
                results += [search.time_candidates() for search in ready_searches]
            searches = [search for search in searches if search not in ready_searches]
    return results


def _get_repeat_count(batch_size: int) -> int:
    """Return how often one timed program runs the operation: more often for smaller batches."""
    return 1 if dispatch.is_interpreting() else min(max(256 // batch_size, 4), 16)


class _OperationSearch:
    """Verifies, compiles and times the candidates of one operation."""

    def __init__(self, call: OperationCall, batch_sizes: Sequence[int], executor: Executor) -> None:
        self._call = candidates.replace_batch_size(call, _VERIFICATION_BATCH_SIZE)
        self._executor, self._result = executor, OperationResult(call.key)
        self._timed_calls = [candidates.replace_batch_size(call, size) for size in batch_sizes]
        self._futures: dict[str, Future[dict[int, Any]]] = {}
        self._reference = executor.submit(self._compute_reference)
        self.candidate_names = [
            *call.operation.xla_implementations,
            *self._call.list_launch_configs(),
        ]
        # "portable" selects the reference implementations, and `own_gradients` enables custom VJPs.
        with ops.target("portable"), ops.own_gradients(call.is_training):
            nested_calls = dispatch.list_calls(
                call.bind_implementation(XLA), call.inputs, call.weights
            )
        self.nested_keys = {nested.key for nested in nested_calls}

    def submit_candidates(self, nested_choices: KernelChoices | None, progress: tqdm) -> None:
        """Submit the kernels, and also the XLA implementations if `nested_choices` is given."""
        for name in self.candidate_names:
            is_blocked = nested_choices is None and name in self._call.operation.xla_implementations
            if name not in self._futures and not is_blocked:
                future = self._executor.submit(
                    self._verify_and_compile, name, nested_choices or KernelChoices()
                )
                future.add_done_callback(lambda _: progress.update())
                self._futures[name] = future

    def wait_for_compilation(self) -> None:
        """Block until every submitted candidate is compiled or rejected."""
        for future in self._futures.values():
            future.result()

    def time_candidates(self) -> OperationResult:
        """Time the accepted candidates."""
        if XLA in self._result.rejected:
            raise UserError(
                f"The XLA implementation of {self._call.key} failed on this device "
                f"({self._result.rejected[XLA]}), so nothing was stored. Run `mivolo check`."
            )
        for call in self._timed_calls:
            operands = candidates.make_operands(call)
            functions = {
                name: functools.partial(future.result()[call.batch_size], *operands)
                for name, future in self._futures.items()
                if call.batch_size in future.result()
            }
            self._result.seconds[call.batch_size] = {
                name: seconds / _get_repeat_count(call.batch_size)
                for name, seconds in timing.measure_seconds(functions).items()
            }
        log.debug("%s", self._result)
        return self._result

    def _compute_reference(self) -> tuple[Any, list[Any]]:
        operands = candidates.make_operands(self._call)
        return operands, candidates.compute_reference(self._call, operands)

    def _verify_and_compile(self, name: str, choices: KernelChoices) -> dict[int, Any]:
        """Return a program to time for each batch size that `name` supports; {} if rejected."""
        operands, expected = self._reference.result()
        error_limit = ERROR_LIMITS[self._call.options["dtype"].dtype.name]
        try:
            actual = candidates.compute_candidate(self._call, name, choices, operands)
            if (error := candidates.measure_error(actual, expected)) > error_limit:
                self._result.rejected[name] = f"relative error {error:.1e}, above {error_limit:.0e}"
                return {}
            return {
                call.batch_size: candidates.compile_timed_program(
                    call, name, choices, _get_repeat_count(call.batch_size)
                )
                for call in self._timed_calls
                if name in call.operation.xla_implementations or name in call.list_launch_configs()
            }
        except Exception as error:  # Triton, XLA and the driver each raise their own types
            message = " ".join(str(error).split())[-300:]
            self._result.rejected[name] = f"{type(error).__name__}: {message}"
            return {}
