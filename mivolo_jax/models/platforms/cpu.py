"""Implementations for XLA's CPU backend, where only dense layers are faster in bfloat16.

A function with the name of an operation in `ops` has that operation's arguments and result.
`use_custom_vjp` is the value of `ops.own_gradients`. In a backward pass, `g` is the cotangent.

Axes: C channels, O output channels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from mivolo_jax.models.platforms import reference
from mivolo_jax.models.precision import DType, get_accumulation_dtype

_MAX_CHUNK_PIXELS = 8192  # per matmul of the kernel gradient, so that its operands fit in the cache


def _add_dependency(x: Array, g: Array) -> Array:
    """Return `x` with a data dependency on `g`, so that XLA schedules its consumers after `g`.

    XLA would otherwise run them during the forward pass, and keep their results in memory.
    """
    return x + 0 * g[(0,) * g.ndim].astype(x.dtype)


def rematerialize(function: Callable) -> Callable:
    """Recompute `function` in the backward pass. On a CPU, XLA optimizes `jax.checkpoint` away."""

    def backward(inputs: tuple[Array, ...], g: Array) -> tuple[Array, ...]:
        first_input, *other_inputs = inputs
        _, pullback = jax.vjp(function, _add_dependency(first_input, g), *other_inputs)
        return pullback(g)

    wrapped = jax.custom_vjp(lambda *inputs: function(*inputs))
    wrapped.defvjp(lambda *inputs: (function(*inputs), inputs), backward)
    return wrapped


def matmul(subscripts: str, a: Array, b: Array, dtype: DType) -> Array:
    """Compute `ops.matmul` in the accumulation dtype: casting `a` and `b` would take longer."""
    return reference.matmul(subscripts, a, b, get_accumulation_dtype(dtype))


def attend(q: Array, k: Array, v: Array, bias: Array | None, scale: float, dtype: DType) -> Array:
    """Compute `ops.attend` in the accumulation dtype of `dtype`."""
    return reference.attend(q, k, v, bias, scale, get_accumulation_dtype(dtype))


def bfloat16_linear(x: Array, kernel: Array, bias: Array | None, use_custom_vjp: bool) -> Array:
    """Return `x` [..., C] @ `kernel` [C, O] + `bias` [O] as float32, multiplied in bfloat16."""
    dot = _dot_with_custom_vjp if use_custom_vjp else _dot
    return reference.add_bias(reference.apply_to_rows(lambda rows: dot(rows, kernel), x), bias)


def _dot(a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if a.shape[:-1] == (1,):  # for a single row, XLA would first copy `b` to float32
        return _dot(jnp.pad(a, [(0, 1), (0, 0)]), b).sum(0, keepdims=True)
    # XLA uses bfloat16 instructions only if the result is float32.
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _materialize_transpose(x: Array) -> Array:
    """Return a bfloat16 copy of `x.T`. A matmul with a fused transpose would run in float32."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16).T.reshape(-1)).reshape(x.shape[::-1])


def _dot_backward(residuals: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    # Autodiff would multiply by the float32 cotangent, at half the throughput.
    a, b = residuals
    d_a = _dot(g, _materialize_transpose(b)).astype(a.dtype)
    d_b = _dot(_materialize_transpose(a), g).astype(b.dtype)
    return d_a, d_b


_dot_with_custom_vjp = jax.custom_vjp(_dot)
_dot_with_custom_vjp.defvjp(lambda a, b: (_dot(a, b), (a, b)), _dot_backward)


def convolve(x: Array, kernel: Array, stride: int, dtype: DType, use_custom_vjp: bool) -> Array:
    """Compute `ops.convolve` in the accumulation dtype of `dtype`."""
    size = kernel.shape[0]
    padding = (size // 2, size // 2)
    x = x.astype(get_accumulation_dtype(dtype))
    kernel = kernel.astype(get_accumulation_dtype(dtype))
    if (size, stride) == (7, 2) and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        # Three channels underfill a SIMD register. Space-to-depth on 2x2 cells gives 12 channels,
        # and turns the convolution into a 4x4 one at stride 1.
        kernel = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)])
        kernel = jnp.moveaxis(reference.extract_patches(jnp.moveaxis(kernel, 3, 0), 2), 0, 3)
        x = reference.extract_patches(x, 2)
        stride, padding = 1, (2, 1)
    if use_custom_vjp and stride == 1:
        return _convolve_with_custom_vjp(x, kernel, padding)
    return reference.conv2d(x, kernel, padding, stride)


def _convolve_backward(
    padding: tuple[int, int], residuals: tuple[Array, Array], g: Array
) -> tuple[Array, Array]:
    """Return the gradients of a stride-1 convolution's input and kernel.

    On a CPU, XLA computes the kernel gradient at 20% of matmul throughput. Here it is one matmul,
    of the horizontally shifted inputs with the vertically shifted cotangents.
    """
    x, kernel = residuals
    size = kernel.shape[0]
    batch_size, height, width, features = g.shape

    def compute_kernel_gradient(chunk: tuple[Array, Array]) -> Array:
        x_chunk, g_chunk = chunk
        padded = jnp.pad(x_chunk, [(0, 0), padding, padding, (0, 0)])
        shifted_x = jnp.concatenate([padded[:, :, j : j + width] for j in range(size)], -1)
        shifts = [[(0, 0), (i, size - 1 - i), (0, 0), (0, 0)] for i in range(size)]
        shifted_g = jnp.concatenate([jnp.pad(g_chunk, shift) for shift in shifts], -1)
        return matmul("BHWC,BHWO->CO", shifted_x, shifted_g, g.dtype)

    max_chunk_size = _MAX_CHUNK_PIXELS // (height * width)
    chunk_size = max((n for n in range(1, max_chunk_size + 1) if batch_size % n == 0), default=1)
    x_chunks = _add_dependency(x, g).reshape(-1, chunk_size, *x.shape[1:])
    g_chunks = g.reshape(-1, chunk_size, *g.shape[1:])
    d_kernel = lax.map(compute_kernel_gradient, (x_chunks, g_chunks)).sum(0)
    d_kernel = d_kernel.reshape(size, -1, size, features)
    d_x = reference.conv2d(g, kernel[::-1, ::-1].swapaxes(2, 3), (padding[1], padding[0]))
    return d_x, d_kernel.transpose(2, 0, 1, 3)


_convolve_with_custom_vjp = jax.custom_vjp(
    lambda x, kernel, padding: reference.conv2d(x, kernel, padding), nondiff_argnums=(2,)
)
_convolve_with_custom_vjp.defvjp(
    lambda x, kernel, padding: (reference.conv2d(x, kernel, padding), (x, kernel)),
    _convolve_backward,
)
