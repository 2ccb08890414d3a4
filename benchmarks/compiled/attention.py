"""Mock cuDNN's attention to compile without a GPU, and test which calls it supports."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from benchmarks.compiled.gpus import GpuSpec
from mivolo_jax.models.platforms import cudnn


class AttentionCall(NamedTuple):
    """The signature of one call to cuDNN.

    Attributes:
        query_shape: [batch, tokens, heads, head dimension]. Keys and values have the same shape.
        bias_shape: The shape of the bias, or None if there is none.
        is_backward: Whether the call is the backward pass.
    """

    query_shape: tuple[int, ...]
    bias_shape: tuple[int, ...] | None
    is_backward: bool


def _emit_custom_call(result_template: Any, *operands: Any) -> Any:
    """Emit an opaque call, whose results have the shapes and dtypes of `result_template`."""
    leaves, treedef = jax.tree.flatten(result_template)
    result_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    results = jax.ffi.ffi_call("attention", result_types)(*jax.tree.leaves(operands))
    return treedef.unflatten(results)


@contextlib.contextmanager
def mock_cudnn(gpu: GpuSpec, calls: set[AttentionCall]) -> Iterator[None]:
    """Replace cuDNN on `gpu` with custom calls of the same signature, and add each to `calls`."""

    def record_call(inputs: Any, is_backward: bool) -> None:
        q, _, _, bias = inputs
        calls.add(AttentionCall(q.shape, None if bias is None else bias.shape, is_backward))

    @jax.custom_vjp
    def attend(inputs: Any) -> Any:
        record_call(inputs, is_backward=False)
        q, _, _, _ = inputs
        return _emit_custom_call(q, inputs)

    def forward(inputs: Any) -> Any:
        output = attend(inputs)
        return output, (inputs, output)

    def backward(residuals: Any, cotangent: Any) -> Any:
        inputs, _ = residuals
        record_call(inputs, is_backward=True)
        return (_emit_custom_call(inputs, residuals, cotangent),)

    attend.defvjp(forward, backward)
    with (
        mock.patch.object(jax.nn, "dot_product_attention", lambda *inputs, **_: attend(inputs)),
        mock.patch.object(cudnn, "get_compute_capability", lambda: gpu.compute_capability),
    ):
        yield


def get_compile_error(gpu: GpuSpec, call: AttentionCall) -> str | None:
    """Return the error with which JAX or cuDNN rejects `call` on `gpu`, or None if it compiles."""
    q = jax.ShapeDtypeStruct(call.query_shape, jnp.bfloat16)
    bias = jax.ShapeDtypeStruct(call.bias_shape, jnp.bfloat16) if call.bias_shape else None

    def attend(*inputs: Any) -> Any:
        return jax.nn.dot_product_attention(*inputs, implementation="cudnn")

    try:
        with mock.patch.multiple(
            jax_cudnn,
            check_cudnn_version=lambda: 91901,  # 9.19.1
            check_compute_capability=lambda minimum: float(minimum) <= gpu.compute_capability,
            is_cuda_compute_capability_equal=lambda value: float(value) == gpu.compute_capability,
        ):
            if call.is_backward:
                # Compile only the backward pass, because a forward error would be raised first.
                pullback = jax.eval_shape(lambda *x: jax.vjp(attend, *x)[1], q, q, q, bias)
                gpu.compile(lambda pullback, cotangent: pullback(cotangent), pullback, q)
            else:
                gpu.compile(attend, q, q, q, bias)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        # This error means that cuDNN has a kernel, but no device to load it on.
        if "No valid execution plans built" not in str(error):
            return " ".join(str(error).split())[:200]
    return None
