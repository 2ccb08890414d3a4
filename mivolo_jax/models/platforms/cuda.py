"""Implementations for NVIDIA GPUs, which are bound by memory bandwidth. Attention is in `cudnn`.

`make bench-compiled` counts the kernels and the memory traffic that XLA generates for them.
`use_custom_vjp` selects faster backward passes that support only first-order reverse mode. In a
backward pass, `g` is the cotangent.

Axes: B batch, H height, W width, N attention heads, C channels, O output channels.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mivolo_jax.models.platforms import reference
from mivolo_jax.models.precision import DType, get_accumulation_dtype


def bfloat16_linear(
    x: Array, kernel: Array, bias: Array | None, residual: bool, use_custom_vjp: bool
) -> Array:
    """Return `x` [..., C] @ `kernel` [C, O] + `bias` [O] as float32, multiplied in bfloat16.

    With `residual`, the matmul writes float32, so that cuBLASLt can add the residual in place.
    """
    if use_custom_vjp:  # adding in place would overwrite an activation that the backward pass reads
        return _linear_with_custom_vjp(x, kernel, bias)
    return _linear_with_custom_jvp(x, kernel, bias, jnp.float32 if residual else jnp.bfloat16)


def _linear(
    x: Array, kernel: Array, bias: Array | None, matmul_dtype: DType = jnp.bfloat16
) -> Array:
    """Write the matmul result in `matmul_dtype`: cuBLASLt fuses only additions in that dtype."""

    def project_rows(rows: Array) -> Array:
        # Without the barrier, XLA merges matmuls that share an input and then copies each result.
        a, b = lax.optimization_barrier((rows.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)))
        return reference.add_bias(jnp.dot(a, b, preferred_element_type=matmul_dtype), bias)

    return reference.apply_to_rows(project_rows, x).astype(jnp.float32)


def _linear_jvp(matmul_dtype: DType, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Autodiff would sum the bias gradient in bfloat16, or multiply by a float32 cotangent.
    _, tangent = jax.jvp(partial(reference.linear, dtype=jnp.bfloat16), primals, tangents)
    return _linear_with_custom_jvp(*primals, matmul_dtype), tangent


_linear_with_custom_jvp = jax.custom_jvp(_linear, nondiff_argnums=(3,))
_linear_with_custom_jvp.defjvp(_linear_jvp)


def _linear_backward(residuals: tuple[Array, Array, Array | None], g: Array) -> tuple[Any, ...]:
    x, kernel, bias = residuals
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    g = g.reshape(-1, g.shape[-1])
    d_x = reference.matmul("TO,CO->TC", g, kernel, jnp.bfloat16).reshape(x.shape)
    # Writing the kernel gradient as float32 avoids both rounding and a separate cast.
    d_kernel = jnp.dot(rows.T, g.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
    d_bias = None if bias is None else g.sum(0).astype(bias.dtype)
    return d_x.astype(x.dtype), d_kernel.astype(kernel.dtype), d_bias


_linear_with_custom_vjp = jax.custom_vjp(lambda *inputs: _linear(*inputs))
_linear_with_custom_vjp.defvjp(lambda *inputs: (_linear(*inputs), inputs), _linear_backward)


def bfloat16_gelu(x: Array, rematerialize: bool) -> Array:
    """Return the tanh GELU of `x` as float32. cuBLASLt fuses it into the preceding matmul.

    The approximation error is far below the rounding error of bfloat16. With `rematerialize`, the
    backward pass recomputes the function.
    """
    gelu: Any = jax.checkpoint(_gelu) if rematerialize else _gelu
    return gelu(x.astype(jnp.bfloat16)).astype(jnp.float32)


@jax.custom_jvp
def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=True)


@_gelu.defjvp
def _gelu_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The derivative needs float32: in bfloat16, its term 1 - tanh² would keep only 1 or 2 digits.
    x = primals[0].astype(jnp.float32)
    _, derivative = jax.jvp(jax.nn.gelu, [x], [jnp.ones_like(x)])
    return _gelu(*primals), derivative.astype(jnp.bfloat16) * tangents[0]


def store_as_bfloat16(x: Array) -> Array:
    """Return `x` as float32, after it has been written to memory in bfloat16."""
    # Without the barrier, XLA removes both casts and writes float32.
    return lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(jnp.float32)


def _to_padded_cells(x: Array) -> Array:
    """Pad `x` [B, H, W, 3] by 3 pixels and to 4 channels. Returns [B, H/2 + 3, W/2 + 3, 16]."""
    return reference.extract_patches(jnp.pad(x, [(0, 0), (3, 3), (3, 3), (0, 1)]), 2)


def to_cell_kernel(kernel: Array) -> Array:
    """Convert `kernel` [7, 7, 3, O] to the equivalent [4, 4, 16, O] for `convolve_cells`."""
    padded = jnp.pad(jnp.moveaxis(kernel, 3, 0), [(0, 0), (0, 1), (0, 1), (0, 1)])
    return jnp.moveaxis(reference.extract_patches(padded, 2), 0, 3)


def convolve_cells(x: Array, kernel: Array, dtype: DType) -> Array:
    """Compute `ops.convolve` at stride 2 for `x` [B, H, W, 3] and `kernel` [7, 7, 3, O].

    Space-to-depth on 2x2 cells of pixels gives 16 channels, which fill the tensor cores.
    """
    cells = _to_padded_cells(x.astype(dtype))
    y = reference.conv2d(cells, to_cell_kernel(kernel.astype(dtype)), padding=(0, 0))
    return y.astype(get_accumulation_dtype(dtype))


def mix_windows(weights: Array, values: Array, dtype: DType, use_custom_vjp: bool) -> Array:
    """Compute `ops.mix_windows` with `weights` transposed to [P, Q, B, H/2, W/2, N].

    P and Q are the 9 output and input positions of a 3x3 outlook attention window, and N is the
    head. With P and Q as the last axes, XLA launches a strided kernel for each of the 81 weights.
    """
    weight_planes = jnp.moveaxis(weights.astype(dtype), (-2, -1), (0, 1))
    mix_planes = _mix_planes_with_custom_vjp if use_custom_vjp else _mix_planes
    return mix_planes(lax.optimization_barrier(weight_planes), values)


def _mix_planes(weight_planes: Array, values: Array) -> Array:
    def get_weight(p: int, q: int) -> Array:
        return weight_planes[p, q, ..., None].astype(values.dtype)

    return reference.mix_window_positions(get_weight, values)


def _mix_planes_backward(residuals: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    weight_planes, values = residuals
    dtype = weight_planes.dtype
    unfolded = [jnp.stack(reference.unfold_windows(x.astype(dtype)), -2) for x in (values, g)]
    windows, cotangents = (x.astype(g.dtype) for x in lax.optimization_barrier(unfolded))
    d_weights = (cotangents[..., :, None, :] * windows[..., None, :, :]).sum(-1)
    d_weight_planes = jnp.moveaxis(d_weights.astype(dtype), (-2, -1), (0, 1))
    return d_weight_planes, _mix_planes(weight_planes.swapaxes(0, 1), g)


_mix_planes_with_custom_vjp = jax.custom_vjp(_mix_planes)
_mix_planes_with_custom_vjp.defvjp(
    lambda *inputs: (_mix_planes(*inputs), inputs), _mix_planes_backward
)
