"""The fused operations, each defined by its default XLA implementation.

`inputs` is a tuple of arrays whose first axis is the batch. `mivolo_jax.models` defines the axis
letters. The residual stream is float32, and every other activation is in `dtype`. An operation at
the start of a residual branch also returns the residual, so that its backward pass receives that
gradient and can add it in the same kernel.

`backward` is the backward pass of an operation's Triton kernel: `KERNEL_BACKWARD` for another
kernel, or the XLA implementation to differentiate. Without it, training does not use the kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mivolo_jax.models import ops
from mivolo_jax.models.fused.choices import XLA
from mivolo_jax.models.fused.dispatch import KERNEL_BACKWARD, Operation
from mivolo_jax.models.platforms import cuda
from mivolo_jax.models.precision import DType, get_accumulation_dtype

_XLA_SPACE_TO_DEPTH = "xla space-to-depth"  # packs 2x2 pixels into channels, then convolves


def _define_operation(**fields: Any) -> Callable[[Callable], Operation]:
    return lambda function: Operation(function.__name__, {XLA: function}, **fields)


def apply_dense(x: Array, weights: Any, dtype: DType, residual: bool = False) -> Array:
    """Apply `ops.linear` with the "kernel" and, if there is one, the "bias" in `weights`."""
    return ops.linear(
        x.astype(get_accumulation_dtype(dtype)),
        weights["kernel"],
        weights.get("bias"),
        dtype,
        residual,
    )


@_define_operation(backward=KERNEL_BACKWARD, returns_residual=True)
def residual_norm(inputs: Any, weights: Any, epsilon: float, dtype: DType) -> tuple[Array, Array]:
    """Map (x [B, ..., C],) to (x, LayerNorm(x))."""
    (x,) = inputs
    return x, ops.layer_norm(x, weights["scale"], weights["bias"], epsilon).astype(dtype)


@_define_operation(returns_residual=True)
def norm_linear(
    inputs: Any, weights: Any, epsilon: float, gelu: bool, dtype: DType
) -> tuple[Array, Array]:
    """Map (x [B, ..., C],) to (x, dense(LayerNorm(x))). `gelu` applies GELU to the latter."""
    x, normalized = residual_norm(inputs, weights["norm"], epsilon=epsilon, dtype=dtype)
    projected = apply_dense(normalized, weights, dtype)
    return x, (ops.gelu(projected, dtype) if gelu else projected).astype(dtype)


@_define_operation(backward=XLA)
def linear_residual(inputs: Any, weights: Any, dtype: DType) -> Array:
    """Map (branch, x, drop_path_scale) to x + drop_path_scale * dense(branch).

    `branch` is [B, ..., K] and `x` is [B, ..., C]. `drop_path_scale` is the stochastic depth
    scale [B], or None for 1.
    """
    branch, x, drop_path_scale = inputs
    update = apply_dense(branch, weights, dtype, residual=drop_path_scale is None)
    return x + (
        update
        if drop_path_scale is None
        else update * lax.broadcast_in_dim(drop_path_scale, x.shape, [0])
    )


@_define_operation(backward=XLA)
def mlp(inputs: Any, weights: Any, epsilon: float, dtype: DType) -> Array:
    """Map (x, drop_path_scale) to x + drop_path_scale * MLP(LayerNorm(x)).

    If `weights` has no "norm", the result is MLP(x).
    """
    x, drop_path_scale = inputs
    if "norm" not in weights:
        hidden = ops.gelu(apply_dense(x, weights["hidden"], dtype), dtype)
        return apply_dense(hidden, weights["out"], dtype, residual=True)
    first_layer = {"norm": weights["norm"], **weights["hidden"]}
    x, hidden = norm_linear((x,), first_layer, epsilon=epsilon, gelu=True, dtype=dtype)
    return linear_residual((hidden, x, drop_path_scale), weights["out"], dtype=dtype)


@_define_operation(backward=KERNEL_BACKWARD)
def attention(inputs: Any, weights: Any, heads: int, dtype: DType) -> Array:
    """Map (qkv [B, T, 3C],) to self-attention [B, T, C], with an optional "bias" [heads, T, T]."""
    (qkv,) = inputs
    batch_size, token_count, packed_width = qkv.shape
    head_dim = packed_width // (3 * heads)
    parts = jnp.split(qkv.astype(get_accumulation_dtype(dtype)), 3, -1)
    q, k, v = (x.reshape(batch_size, token_count, heads, head_dim) for x in parts)
    attended = ops.attend(q, k, v, weights.get("bias"), head_dim**-0.5, dtype)
    return attended.reshape(batch_size, token_count, heads * head_dim).astype(dtype)


@_define_operation(returns_residual=True)
def outlook_projection(inputs: Any, weights: Any, epsilon: float, dtype: DType) -> Any:
    """Map (x [B, H, W, C],) to (x, values [B, H, W, C], logits [B, H/2, W/2, L]).

    H and W must be even.
    """
    x, normalized = residual_norm(inputs, weights["norm"], epsilon=epsilon, dtype=dtype)
    pooled = ops.sum_cells(normalized.astype(get_accumulation_dtype(dtype))) / 4
    values = apply_dense(normalized, weights["values"], dtype)
    return x, values.astype(dtype), apply_dense(pooled, weights["logits"], dtype).astype(dtype)


@_define_operation(backward=KERNEL_BACKWARD)
def outlook_attention(inputs: Any, weights: Any, heads: int, dtype: DType) -> Array:
    """Map (values, logits) to outlook attention's output, in the shape of `values`.

    The last axis of `logits` is ordered (output position, input position, head), then padded. Both
    positions range over the 9 pixels of a 3x3 window.
    """
    values, logits = (x.astype(get_accumulation_dtype(dtype)) for x in inputs)
    logits = logits[..., : 81 * heads].reshape(*logits.shape[:3], 9, 9, heads)
    by_head = values.reshape(*values.shape[:3], heads, values.shape[3] // heads)
    attended = ops.mix_windows(ops.softmax(jnp.moveaxis(logits, -1, 3)), by_head, dtype)
    return attended.reshape(values.shape).astype(dtype)


@_define_operation()
def grid_attention(inputs: Any, weights: Any, dtype: DType) -> Array:
    """Map (face qkv, body qkv), each [B, H, W, 3C], to two-way cross-attention [B, H, W, 2C]."""
    face, body = (jnp.split(x.astype(get_accumulation_dtype(dtype)), 3, -1) for x in inputs)
    directions = []
    for (q, _, _), (_, k, v) in ((face, body), (body, face)):
        row_logits, column_logits = ops.compute_position_logits(
            q, weights["rows"], weights["columns"], dtype
        )
        directions.append(ops.attend_on_grid(q, k, v, row_logits, column_logits, dtype))
    return jnp.concatenate(directions, -1).astype(dtype)


def _apply_bias_and_relu(y: Array, weights: Any, dtype: DType) -> Array:
    if "bias" in weights:
        y = jnp.maximum(y + ops.broadcast_channels(weights["bias"], y), 0)
    return y.astype(dtype)


@_define_operation(backward=XLA)
def convolution(inputs: Any, weights: Any, dtype: DType) -> Array:
    """Convolve (x [B, H, W, C],) at stride 1. If `weights` has a "bias", add it and apply ReLU."""
    y = ops.convolve(inputs[0].astype(get_accumulation_dtype(dtype)), weights["kernel"], 1, dtype)
    return _apply_bias_and_relu(y, weights, dtype)


def _convolve_pixels(
    convolve: Callable, inputs: Any, weights: Any, mean: Any, std: Any, dtype: DType
) -> Array:
    y = convolve(ops.normalize(inputs[0], mean, std, dtype), weights["kernel"], dtype=dtype)
    return _apply_bias_and_relu(y, weights, dtype)


# Like `convolution`, but normalizes (images [B, H, W, 3],) first, and is 7x7 at stride 2.
pixel_convolution = Operation(
    "pixel_convolution",
    {
        XLA: functools.partial(_convolve_pixels, functools.partial(ops.convolve, stride=2)),
        _XLA_SPACE_TO_DEPTH: functools.partial(_convolve_pixels, cuda.convolve_cells),
    },
    backward=_XLA_SPACE_TO_DEPTH,
)


@_define_operation(backward=KERNEL_BACKWARD, returns_statistics=True)
def batch_norm(
    inputs: Any, weights: Any, epsilon: float, axis_name: str | None, dtype: DType
) -> tuple[Array, Array, Array]:
    """Map (x [B, H, W, C],) to (ReLU(BatchNorm(x)), mean, variance).

    No gradient flows through the returned mean and variance.
    """
    x = inputs[0].astype(get_accumulation_dtype(dtype))
    y, *statistics = ops.batch_norm(x, weights["scale"], weights["bias"], epsilon, axis_name, dtype)
    mean, variance = lax.stop_gradient(statistics)
    return jnp.maximum(y, 0).astype(dtype), mean, variance
