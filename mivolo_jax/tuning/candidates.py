"""Build the programs that verify and time a candidate: one implementation of one operation.

A call is an operation together with the shapes of its operands (see `models.fused.dispatch`).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mivolo_jax.device_check.numerics import run_reference_on_cpu
from mivolo_jax.models import ops
from mivolo_jax.models.fused import dispatch
from mivolo_jax.models.fused.choices import XLA, KernelChoices
from mivolo_jax.models.fused.dispatch import OperationCall

_DISTINCT_SAMPLE_COUNT = 3  # larger batches repeat these samples
# XLA autotunes one program at a time on the device, which would serialize the compiler threads.
_NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}


def replace_batch_size(call: OperationCall, batch_size: int) -> OperationCall:
    """Return the same call on `batch_size` samples."""
    inputs = jax.tree.map(lambda x: x.update(shape=(batch_size, *x.shape[1:])), call.inputs)
    return dataclasses.replace(call, inputs=inputs)


def get_operand_types(call: OperationCall) -> tuple[Any, Any, Any]:
    """Return the types of the inputs, the weights and, in training, the outputs' cotangents."""
    if call.is_training:
        with ops.target("portable"):
            return (
                call.inputs,
                call.weights,
                jax.eval_shape(call.bind_implementation(XLA), call.inputs, call.weights),
            )
    # For inference, the weight matrices ("kernel" leaves) are cast to the compute dtype in advance.
    weights = jax.tree.map_with_path(
        lambda path, x: x.update(dtype=call.options["dtype"]) if path[-1].key == "kernel" else x,
        call.weights,
    )
    return call.inputs, weights, None


def make_operands(call: OperationCall, seed: int = 0) -> tuple[Any, Any, Any]:
    """Return random arrays that match `get_operand_types`, scaled to give results of order 1."""
    rng = np.random.default_rng(seed)

    def make_activation(x: Any) -> jax.Array:
        shape = (min(x.shape[0], _DISTINCT_SAMPLE_COUNT), *x.shape[1:])
        if x.dtype == np.uint8:
            samples = rng.integers(0, 256, shape, np.uint8)
        else:
            samples = (rng.standard_normal(shape, np.float32) + 0.25).astype(x.dtype)
        return _repeat_samples(samples, x.shape[0])

    def make_weight(path: Any, x: Any) -> jax.Array:
        name = path[-1].key
        if name == "scale":
            return jax.device_put(rng.uniform(0.6, 1.4, x.shape).astype(x.dtype))
        fan_in = {"kernel": x.size / x.shape[-1], "bias": 4}.get(name, x.shape[-1])
        return jax.device_put(rng.normal(0, fan_in**-0.5, x.shape).astype(x.dtype))

    inputs, weights, cotangents = get_operand_types(call)
    return (
        jax.tree.map(make_activation, inputs),
        jax.tree.map_with_path(make_weight, weights),
        jax.tree.map(make_activation, cotangents),
    )


@functools.partial(jax.jit, static_argnums=1)
def _repeat_samples(samples: Any, batch_size: int) -> jax.Array:
    return samples[np.arange(batch_size) % len(samples)]


def compute_results(
    call: OperationCall, name: str, inputs: Any, weights: Any, cotangents: Any
) -> list[Any]:
    """Return the outputs of the implementation `name` and, with `cotangents`, its gradients."""
    gradients: list[Any] = []
    if cotangents is None:
        outputs = call.bind_implementation(name)(inputs, weights)
    else:
        outputs, pullback = jax.vjp(call.bind_implementation(name), inputs, weights)
        d_inputs, d_weights = pullback(cotangents)
        # Training needs no gradient for the pixels or for the stochastic depth scales [B].
        gradients = [x for x in jax.tree.leaves(d_inputs) if x.ndim > 1 and x.dtype != jax.float0]
        gradients += jax.tree.leaves(d_weights)
    output_arrays = jax.tree.leaves(outputs)
    if call.operation.returns_residual:  # the first output is an input, so it needs no check
        output_arrays = output_arrays[1:]
    return output_arrays + gradients


def compute_reference(call: OperationCall, operands: Any) -> list[Any]:
    """Return `compute_results` of the XLA implementation in float32 on the CPU, with autodiff."""
    reference = dataclasses.replace(call, options={**call.options, "dtype": jnp.float32})

    def compute_in_float32(operands: Any) -> list[Any]:
        float32_operands = jax.tree.map(
            lambda x: x if x.dtype == np.uint8 else x.astype("float32"), operands
        )
        return compute_results(reference, XLA, *float32_operands)

    return run_reference_on_cpu(compute_in_float32, jax.device_get(operands))


def _jit_with_kernel_choices(function: Any, call: OperationCall, choices: KernelChoices) -> Any:
    def run_with_choices(*operands: Any) -> Any:
        # `ops.own_gradients` enables the custom VJPs.
        with dispatch.active_choices(choices), ops.own_gradients(call.is_training):
            return function(*operands)

    return ops.jit_for(run_with_choices, jax.local_devices()[0])


def compute_candidate(
    call: OperationCall, name: str, choices: KernelChoices, operands: Any
) -> list[Any]:
    """Return `compute_results` on this device. `choices` applies to nested operations."""
    function = functools.partial(compute_results, call, name)
    program = (
        _jit_with_kernel_choices(function, call, choices).lower(*operands).compile(_NO_AUTOTUNING)
    )
    return jax.device_get(program(*operands))


def measure_error(actual: list[Any], expected: list[Any]) -> float:
    """Return the largest relative error among the arrays, or infinity for a NaN.

    An array's error is the larger of its relative L2 error and max|difference| / max|expected| / 4.
    The latter detects a few wrong elements in a large array.
    """
    errors = []
    for values, reference in zip(actual, expected, strict=True):
        difference = values.astype(np.float32) - reference
        errors.append(np.sqrt(np.square(difference).sum() / np.square(reference).sum()))
        errors.append(np.abs(difference).max() / np.abs(reference).max() / 4)
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def compile_timed_program(
    call: OperationCall, name: str, choices: KernelChoices, repeat_count: int
) -> Any:
    """Compile `repeat_count` consecutive runs, so that one dispatch's overhead does not dominate.

    The program maps (inputs, weights, cotangents) to a scalar.
    """
    run_once = jax.jit(functools.partial(compute_results, call, name))

    def run_repeatedly(inputs: Any, weights: Any, cotangents: Any) -> jax.Array:
        # As in a model, a residual is a temporary that each run may update in place.
        residual_index = None if call.is_training else _find_updated_residual(call)
        inputs, first_elements = list(inputs), []
        if residual_index is not None:
            inputs[residual_index] = lax.optimization_barrier(-inputs[residual_index])
        for _ in range(repeat_count):
            results = run_once(tuple(inputs), weights, cotangents)
            if residual_index is not None:
                inputs[residual_index], results = results[0], []
            # The barrier orders the runs, and keeps XLA from merging them or eliminating work.
            inputs, weights, cotangents, results = lax.optimization_barrier(
                (inputs, weights, cotangents, results)
            )
            first_elements += [x.ravel()[0].astype(jnp.float32) for x in results]
        if residual_index is not None:
            first_elements.append(inputs[residual_index].ravel()[0])
        return jnp.stack(first_elements).sum()

    lowered = _jit_with_kernel_choices(run_repeatedly, call, choices).lower(
        *get_operand_types(call)
    )
    has_xla_work = call.is_training or name in call.operation.xla_implementations
    return lowered.compile(None if has_xla_work else _NO_AUTOTUNING)


def _find_updated_residual(call: OperationCall) -> int | None:
    """Return the index of the float32 input that has the type of the call's one output, if any."""
    output = jax.eval_shape(call.bind_implementation(XLA), call.inputs, call.weights)
    if isinstance(output, tuple) or output.dtype != jnp.float32:
        return None
    input_types = [x if x is None else (x.shape, x.dtype) for x in call.inputs]
    output_type = (output.shape, output.dtype)
    return input_types.index(output_type) if output_type in input_types else None
