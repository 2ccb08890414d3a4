"""Reference implementations in standard JAX, which run on every platform and under every transform.

A function with the name of an operation in `ops` has that operation's arguments and result. In a
backward pass, `g` is the cotangent.

Axes: B batch; H, W grid; C, O input and output channels; K kernel side; N attention heads;
D channels per head; T, S query and key tokens; P, Q output and input positions of a 3x3 window.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from mivolo_jax.models.precision import DType, get_accumulation_dtype, get_matmul_precision


def matmul(subscripts: str, a: Array, b: Array, dtype: DType) -> Array:
    """Return `einsum(subscripts, a, b)` in the accumulation dtype, multiplied in `dtype`."""
    precision = get_matmul_precision(dtype)
    product = jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), precision=precision)
    return product.astype(get_accumulation_dtype(dtype))


def linear(x: Array, kernel: Array, bias: Array | None, dtype: DType) -> Array:
    """Return `x` [..., C] @ `kernel` [C, O] + `bias` [O], multiplied in `dtype`."""
    y = apply_to_rows(lambda rows: matmul("...C,CO->...O", rows, kernel, dtype), x)
    return add_bias(y, bias)


def broadcast_channels(vector: Array, like: Array) -> Array:
    """Return `vector` [C] with the dtype and rank of `like` [..., C], to broadcast against it."""
    return lax.broadcast_to_rank(vector.astype(like.dtype), like.ndim)


def add_bias(x: Array, bias: Array | None) -> Array:
    """Return `x` [..., C] + `bias` [C], or `x` if `bias` is None."""
    return x if bias is None else x + broadcast_channels(bias, x)


def gelu(x: Array) -> Array:
    """Return the exact GELU of `x`. `jax.nn.gelu` uses erfc, which takes twice as long on a CPU."""
    return 0.5 * x * (1.0 + lax.erf(x * 0.5**0.5))


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Compute `ops.layer_norm` with a two-pass variance."""
    centered, inverse_std = _center_trailing_axes(x, scale.ndim, epsilon)
    return centered * (inverse_std * broadcast_channels(scale, x)) + broadcast_channels(bias, x)


def _center_trailing_axes(x: Array, axis_count: int, epsilon: float) -> tuple[Array, Array]:
    """Return `x` - mean and 1 / sqrt(variance + `epsilon`), over the last `axis_count` axes."""
    axes = tuple(range(-axis_count, 0))
    centered = x - x.mean(axes, keepdims=True)
    return centered, lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + epsilon)


def _layer_norm_backward(
    epsilon: float, residuals: tuple[Array, Array], g: Array
) -> tuple[Array, Array, Array]:
    x, scale = residuals
    x = lax.optimization_barrier(x)  # forces XLA to recompute instead of storing intermediates
    centered, inverse_std = _center_trailing_axes(x, scale.ndim, epsilon)
    z = centered * inverse_std
    d_z = g * broadcast_channels(scale, g)
    batch_axes = tuple(range(x.ndim - scale.ndim))
    norm_axes = tuple(range(-scale.ndim, 0))
    projection = (d_z * z).mean(norm_axes, keepdims=True)
    d_x = inverse_std * (d_z - d_z.mean(norm_axes, keepdims=True) - z * projection)
    d_scale = (g * z).sum(batch_axes).astype(scale.dtype)
    d_bias = g.sum(batch_axes).astype(scale.dtype)
    return d_x, d_scale, d_bias


layer_norm_with_custom_vjp = jax.custom_vjp(layer_norm, nondiff_argnums=(3,))
layer_norm_with_custom_vjp.defvjp(
    lambda x, scale, bias, epsilon: (layer_norm(x, scale, bias, epsilon), (x, scale)),
    _layer_norm_backward,
)


def apply_to_rows(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply `function`, from [..., C] to [..., O], to `x` flattened to a matrix.

    XLA's fast matmul paths need two-dimensional operands. The result has the leading axes of `x`.
    """
    if any(jax.typeof(x).sharding.spec):  # an Explicit mesh cannot merge a sharded axis
        return function(x)
    y = function(x.reshape(-1, x.shape[-1]))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def convolve(x: Array, kernel: Array, stride: int, dtype: DType) -> Array:
    """Compute `ops.convolve` as a direct convolution in `dtype`."""
    padding = kernel.shape[0] // 2
    y = conv2d(x.astype(dtype), kernel.astype(dtype), (padding, padding), stride)
    return y.astype(get_accumulation_dtype(dtype))


def convolve_patches(x: Array, kernel: Array, bias: Array, dtype: DType) -> Array:
    """Compute `ops.project_patches` as a strided convolution, which avoids transposing `x`."""
    y = conv2d(x.astype(dtype), kernel.astype(dtype), padding=(0, 0), stride=len(kernel))
    return add_bias(y.astype(get_accumulation_dtype(dtype)), bias)


def conv2d(x: Array, kernel: Array, padding: tuple[int, int], stride: int = 1) -> Array:
    """Convolve `x` [B, H, W, C] with `kernel` [K, K, C, O] at `stride`, in the dtype of `x`.

    `padding` is the number of zeros (before, after) along both spatial axes.
    """
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [padding, padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_matmul_precision(x.dtype),
    )


def reshape_samples(x: Array, *shape: int) -> Array:
    """Reshape `x` [B, ...] to [B, *shape], preserving the sharding of the batch axis."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x.reshape(x.shape[0], *shape)
    # Under an Explicit mesh, JAX cannot infer the sharding of the result.
    batch_sharding = sharding.update(spec=PartitionSpec(sharding.spec[0]))
    return lax.reshape(x, (x.shape[0], *shape), out_sharding=batch_sharding)


def extract_patches(x: Array, size: int) -> Array:
    """Map `x` [B, H, W, C] to [B, H // size, W // size, size * size * C], dropping remainders."""
    row_count, column_count, channels = x.shape[1] // size, x.shape[2] // size, x.shape[3]
    x = x[:, : row_count * size, : column_count * size]
    x = reshape_samples(x, row_count, size, column_count, size * channels).transpose(0, 1, 3, 2, 4)
    return reshape_samples(x, row_count, column_count, size * size * channels)


def attend(q: Array, k: Array, v: Array, bias: Array | None, scale: float, dtype: DType) -> Array:
    """Compute `ops.attend` with explicit logits [B, N, T, S]."""
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q * scale, k, v))
    logits = matmul("BNTD,BNSD->BNTS", q, k, dtype)
    if bias is not None:
        logits += lax.broadcast_to_rank(bias.astype(logits.dtype), 4)
    weights = jnp.exp(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Normalizing the result instead of the weights saves a pass over [T, S].
    y = matmul("BNTS,BNSD->BNTD", weights, v, dtype) / weights.sum(-1, keepdims=True)
    return y.transpose(0, 2, 1, 3)


def attend_with_one_hot_positions(
    attention: Callable, q: Array, k: Array, v: Array, row_logits: Array, column_logits: Array
) -> Array:
    """Compute `ops.attend_on_grid` without a [HW, HW] bias, as `attention(q, k, v, bias, scale)`.

    `row_logits` and `column_logits` are appended to each query, and one-hot encodings of its row
    and column to each key. Their dot product then includes the two position logits.
    """
    _, height, width, channels = q.shape
    one_hot = np.hstack([np.eye(height).repeat(width, 0), np.tile(np.eye(width), (height, 1))])
    one_hot = one_hot.astype(k.dtype).reshape(1, height, width, height + width)
    q = jnp.concatenate([q * channels**-0.5, row_logits, column_logits], -1)
    k = jnp.concatenate([k, jnp.zeros_like(k[..., :1]) + one_hot], -1)
    q, k, v = (reshape_samples(x, height * width, 1, x.shape[-1]) for x in (q, k, v))
    return reshape_samples(attention(q, k, v, None, 1.0), height, width, channels)


def mix_windows(weights: Array, values: Array) -> Array:
    """Compute `ops.mix_windows` as weighted sums of slices of `values`."""
    return mix_window_positions(lambda p, q: weights[..., p, q : q + 1], values)


def mix_window_positions(get_weight: Callable[[int, int], Array], values: Array) -> Array:
    """Compute `mix_windows` on `values` [B, H, W, N, D] for any memory layout of the weights.

    `get_weight(p, q)` returns the weights [B, H/2, W/2, N, 1] from window position q to p.
    """
    unfolded = unfold_windows(values)
    mixed = []
    for p in range(9):
        terms = [get_weight(p, q) * value for q, value in enumerate(unfolded)]
        mixed.append(sum(terms[1:], terms[0]))
    rows = [_fold_axis(mixed[p], mixed[p + 1], mixed[p + 2], axis=2) for p in (0, 3, 6)]
    return _fold_axis(rows[0], rows[1], rows[2], axis=1)


def unfold_windows(values: Array) -> list[Array]:
    """Unfold `values` [B, H, W, N, D] into 3x3 windows at stride 2 with padding 1.

    Returns one array [B, H/2, W/2, N, D] for each of the nine window positions, in row-major order.
    """
    row_count, column_count = values.shape[1] // 2, values.shape[2] // 2
    padded = jnp.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0)])
    cells = reshape_samples(padded, row_count + 1, 2, column_count + 1, 2, *values.shape[3:])
    return [
        cells[:, i // 2 : i // 2 + row_count, i % 2, j // 2 : j // 2 + column_count, j % 2]
        for i in range(3)
        for j in range(3)
    ]


def _fold_axis(first: Array, middle: Array, last: Array, axis: int) -> Array:
    """Fold three window positions along `axis`. A window's `last` overlaps the next `first`."""
    padding = [(0, 0)] * first.ndim
    padding[axis] = (0, 1)
    next_first = jnp.pad(lax.slice_in_dim(first, 1, None, axis=axis), padding)
    pairs = jnp.stack([middle, last + next_first], axis + 1)
    return lax.collapse(pairs, axis, axis + 2)


def _mix_windows_backward(residuals: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    weights, values = residuals
    windows, cotangents = (jnp.stack(unfold_windows(x), -2) for x in (values, g))
    dtype = get_accumulation_dtype(g.dtype)
    d_weights = matmul("BHWNPD,BHWNQD->BHWNPQ", cotangents, windows, dtype)
    # Fold is the transpose of unfold, so the gradient of `values` is the same operation.
    return d_weights, mix_windows(weights.swapaxes(-1, -2), g)


mix_windows_with_custom_vjp = jax.custom_vjp(mix_windows)
mix_windows_with_custom_vjp.defvjp(
    lambda *inputs: (mix_windows(*inputs), inputs), _mix_windows_backward
)
