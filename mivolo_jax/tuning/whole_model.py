"""Verify and time a whole model with the chosen implementations, against the XLA baseline.

`choices` selects the implementation of each fused operation. `views` are the model's input
batches, such as the face crops and the body crops.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check import cases
from mivolo_jax.device_check.numerics import run_reference_on_cpu
from mivolo_jax.device_check.results import GRADIENT_TOLERANCES, OUTPUT_TOLERANCES, compare_trees
from mivolo_jax.errors import UserError
from mivolo_jax.inference.runner import Runner
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.numerics.recording import make_cotangent
from mivolo_jax.spec import Spec
from mivolo_jax.tuning import timing

_MAX_DISTINCT_SAMPLES = 4  # a batch repeats them, so the float32 reference needs only these


class ModelResult(NamedTuple):
    """A model's time per call, and its relative L2 error against the CPU's float32 result."""

    batch_size: int
    seconds: float
    error: float


def _compute_gradients(spec: Spec, dtype: Any, variables: Any, views: list[Any]) -> Any:
    """Return the gradient of a batch mean, which is invariant to repeating the samples."""

    def compute_objective(params: Any) -> jax.Array:
        output: Any = build_module(spec, dtype).apply(
            {**variables, "params": params}, *views, train=True, mutable=["batch_stats"]
        )
        squares = jnp.square(output[0].embedding).mean(0)
        return (squares * make_cotangent(squares.shape).astype(np.float32)).sum()

    # `own_gradients` enables custom VJPs. The target "portable" selects the reference operations.
    with ops.own_gradients(ops.target.value != "portable"):
        return jax.grad(compute_objective)(variables["params"])


class ModelCheck:
    """Verifies and times one model's inference, or its gradient, at several batch sizes.

    The programs that do not depend on the choices start compiling in `executor` immediately.
    """

    def __init__(
        self,
        spec: Spec,
        dtype: Any,
        batch_sizes: Sequence[int],
        is_training: bool,
        executor: Executor,
    ) -> None:
        self._spec, self._dtype, self._is_training = spec, dtype, is_training
        self._batch_sizes, self._executor = batch_sizes, executor
        self._variables = jax.device_put(cases.make_random_weights(spec).variables)
        sample_count = math.gcd(max(batch_sizes), _MAX_DISTINCT_SAMPLES)
        self._samples = list(cases.make_random_views(spec, sample_count).values())
        self._expected = executor.submit(self._compute_reference)
        (self._xla_future,) = self._submit_compilation(KernelChoices(), [max(batch_sizes)])

    def wait_for_compilation(self) -> None:
        """Block until the reference is computed and the model is compiled in XLA."""
        self._expected.result()
        self._xla_future.result()

    def compare_with_xla(
        self, choices: KernelChoices, lock_device: Callable[[], AbstractContextManager]
    ) -> tuple[ModelResult, list[ModelResult]]:
        """Return the result in XLA at the largest batch size, and with `choices` at each size.

        Raises:
            UserError: If `choices` make the model inaccurate.
        """
        functions = [
            future.result() for future in self._submit_compilation(choices, self._batch_sizes)
        ]
        self.wait_for_compilation()
        functions.insert(0, self._xla_future.result())
        sizes = [max(self._batch_sizes), *self._batch_sizes]
        with lock_device():
            errors = [self._measure_error(f(), n) for f, n in zip(functions, sizes, strict=True)]
            seconds = timing.measure_seconds({str(i): f for i, f in enumerate(functions)})
        baseline, *tuned = map(ModelResult, sizes, seconds.values(), errors)
        error_limit = (GRADIENT_TOLERANCES if self._is_training else OUTPUT_TOLERANCES)[
            self._dtype.dtype.name
        ]
        for result in tuned:
            # A deep model's rounding error can exceed the limit in XLA too.
            if math.isinf(result.error) or result.error > max(error_limit, 2 * baseline.error):
                raise UserError(
                    f"With the fastest implementations, the model's relative error at batch size "
                    f"{result.batch_size} is {result.error:.1e}, above both the limit "
                    f"{error_limit:.0e} and twice XLA's {baseline.error:.1e}. Nothing was stored. "
                    "Run `mivolo check`."
                )
        return baseline, tuned

    def _compute_reference(self) -> Any:
        def compute(variables: Any, views: list[Any]) -> Any:
            if self._is_training:
                return _compute_gradients(self._spec, jnp.float32, variables, views)
            return build_module(self._spec, jnp.float32).apply(variables, *views)

        return run_reference_on_cpu(compute, jax.device_get(self._variables), self._samples)

    def _measure_error(self, actual: Any, batch_size: int) -> float:
        expected = self._expected.result()
        if not self._is_training:
            expected = jax.tree.map(lambda x: x[np.arange(batch_size) % len(x)], expected)
        return compare_trees(
            name="", actual=jax.device_get(actual), expected=expected, tolerance=0.0
        ).error

    def _submit_compilation(self, choices: KernelChoices, batch_sizes: Sequence[int]) -> list[Any]:
        runner = Runner(self._spec, self._dtype, choices)
        preparation = self._executor.submit(runner.prepare_variables, self._variables)

        def compile_function(batch_size: int) -> Callable[[], Any]:
            sample_indices = np.arange(batch_size) % len(self._samples[0])
            views = jax.device_put([x[sample_indices] for x in self._samples])
            if self._is_training:
                compute = functools.partial(_compute_gradients, self._spec, self._dtype)
                program = ops.jit_for(bind_kernel_choices(compute, choices), jax.local_devices()[0])
                compiled = program.lower(self._variables, views).compile()
                return functools.partial(compiled, self._variables, views)
            preparation.result()
            runner(self._variables, views)
            return functools.partial(runner, self._variables, views)

        return [self._executor.submit(compile_function, size) for size in batch_sizes]
