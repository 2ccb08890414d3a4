"""Resolve the `implementation` option to the `KernelChoices` for one model on this machine.

A tuning table stores the XLA or Triton implementation that `mivolo tune` chose for each operation.
"""

import functools
import importlib.util
import logging
from typing import Any

import jax
import jax.numpy as jnp

from mivolo_jax import runtime
from mivolo_jax.convert.modules import build_module, get_abstract_inputs, get_abstract_variables
from mivolo_jax.errors import UserError
from mivolo_jax.models import ops
from mivolo_jax.models.fused import dispatch, table
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.spec import IMPLEMENTATIONS, Spec

log = logging.getLogger(__name__)


def get_kernel_unavailable_reason(dtype: Any) -> str | None:
    """Return why this machine cannot run the Triton kernels in `dtype`, or None if it can."""
    name, capability = jnp.dtype(dtype).name, cudnn.get_compute_capability()
    modules, supported_dtype = ["triton", "jax_triton"], "bfloat16"
    if dispatch.is_interpreting():
        modules, supported_dtype = ["triton"], "float32"
    elif not capability:
        return f"the kernels need an NVIDIA GPU, and JAX's platform is {runtime.get_backend()}"
    elif capability < dispatch.MIN_COMPUTE_CAPABILITY:
        return f"the kernels need compute capability 8.0 or later, and this GPU has {capability}"
    if name != supported_dtype:
        return f"the kernels need dtype {supported_dtype} here, not {name}"
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        return f'{missing[0]} is not installed. In your clone, run: pip install ".[cuda]"'
    return None


def require_kernels(dtype: Any, feature_name: str) -> None:
    """Raise a `UserError` that names `feature_name` unless the kernels can run in `dtype`."""
    if reason := get_kernel_unavailable_reason(dtype):
        raise UserError(f"{feature_name} cannot be used: {reason}.")


def check_implementation(implementation: str, dtype: Any) -> None:
    """Raise a `UserError` if `implementation` is unknown, or cannot run here in `dtype`."""
    if implementation not in IMPLEMENTATIONS:
        raise UserError(
            f"implementation is {implementation!r}. Choose from: {', '.join(IMPLEMENTATIONS)}."
        )
    if implementation == "triton":
        require_kernels(dtype, "implementation 'triton'")


def list_operation_calls(
    spec: Spec, dtype: Any, batch_size: int, is_training: bool
) -> list[dispatch.OperationCall]:
    """Return the distinct fused operations of a model's inference, or of its train step."""
    module, variables = build_module(spec, dtype), get_abstract_variables(spec)

    def apply(*arguments: Any) -> Any:
        if not is_training:
            return module.apply(*arguments)
        mutable_collections = [collection for collection in variables if collection != "params"]
        rngs = {"dropout": jax.random.key(0)}
        return module.apply(*arguments, train=True, mutable=mutable_collections, rngs=rngs)

    # Trace with the reference implementations, and with custom VJPs in training.
    with ops.target("portable"), ops.own_gradients(is_training):
        inputs = get_abstract_inputs(spec, batch_size)
        return dispatch.list_calls(bind_kernel_choices(apply, KernelChoices()), variables, *inputs)


def resolve_kernel_choices(
    spec: Spec, dtype: Any, implementation: str, is_training: bool = False
) -> KernelChoices:
    """Return the implementation of each of a model's fused operations.

    Args:
        spec: The model.
        dtype: The dtype of its matmuls.
        implementation: "xla", "triton", or "auto" to use this machine's tuning tables.
        is_training: Whether to add the train step's operations to those of inference.
    """
    check_implementation(implementation, dtype)
    if implementation != "auto" or get_kernel_unavailable_reason(dtype):
        return KernelChoices(forces_kernels=implementation == "triton")
    entries = table.load_entries()
    selected: dict[str, Any] = {}
    for for_training in (False, True) if is_training else (False,):
        keys = [call.key for call in list_operation_calls(spec, dtype, 1, for_training)]
        if set(keys) <= set(entries):  # also if the model has no fused operation
            selected |= {key: entries[key] for key in keys}
        elif for_training == is_training:
            _suggest_tuning(is_training)
    return KernelChoices.from_entries(selected)


@functools.cache
def _suggest_tuning(is_training: bool) -> None:
    option = " --train-batch-size ROWS_PER_GPU" if is_training else ""
    log.info(
        "This GPU has no tuning table for this model, so XLA runs it. `mivolo tune --model "
        "MODEL%s` verifies and selects fused kernels.",
        option,
    )
