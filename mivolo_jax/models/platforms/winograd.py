"""Winograd's 3x3 convolution (Lavin and Gray), with kernels that are transformed in advance.

A tile of m x m outputs is computed from an input window of n x n, where n = m + 2. That takes n²
multiplications per pair of channels, compared with 9 m² for a direct convolution.

Axes: B batch, H height, W width, C channels, O output channels.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The finite interpolation points for each tile size, chosen for the smallest rounding error.
_INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


@functools.cache
def _compute_transforms(tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the 1D transforms of the kernel [n, 3], input [n, n] and output [m, n]."""

    def make_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        infinity_row = np.eye(term_count)[-1]
        return np.vstack([finite_rows, infinity_row])

    input_transform = np.linalg.inv(make_vandermonde(tile_size + 2)).T
    scale = np.linalg.norm(input_transform, axis=1, keepdims=True)
    return make_vandermonde(3) * scale, input_transform / scale, make_vandermonde(tile_size).T


def _transform_first_axis(matrix: np.ndarray, x: Array) -> Array:
    product = matrix.astype(x.dtype) @ x.reshape(len(x), -1)
    return product.reshape(len(matrix), *x.shape[1:])


@functools.partial(jax.jit, static_argnames="tile_size")
def transform_kernel(kernel: Array, tile_size: int) -> Array:
    """Transform `kernel` [3, 3, C, O] to [(tile_size + 2)², C, O]. `tile_size` is 2 or 4."""
    matrix, _, _ = _compute_transforms(tile_size)
    return _transform_first_axis(np.kron(matrix, matrix), kernel.reshape(9, *kernel.shape[2:]))


def convolve(x: Array, transformed_kernel: Array) -> Array:
    """Convolve `x` [B, H, W, C] at stride 1 with padding 1. Returns [B, H, W, O].

    `transformed_kernel` is a result of `transform_kernel`.
    """
    batch_size, height, width, channels = x.shape
    window_size = math.isqrt(len(transformed_kernel))
    tile_size = window_size - 2
    _, input_transform, output_transform = _compute_transforms(tile_size)
    row_count, column_count = math.ceil(height / tile_size), math.ceil(width / tile_size)
    row_padding = (1, (row_count + 1) * tile_size - 1 - height)
    column_padding = (1, (column_count + 1) * tile_size - 1 - width)
    x = jnp.pad(x, [(0, 0), row_padding, column_padding, (0, 0)])
    x = x.reshape(batch_size, row_count + 1, tile_size, column_count + 1, tile_size, channels)

    # A window extends two pixels into the next tile. Slices are far faster than a gather.
    offsets = [divmod(i, tile_size) for i in range(window_size)]
    x = jnp.stack([x[..., tile : tile + column_count, pixel, :] for tile, pixel in offsets])
    x = _transform_first_axis(input_transform, x)
    x = jnp.stack([x[:, :, tile : tile + row_count, pixel] for tile, pixel in offsets])
    x = _transform_first_axis(input_transform, x)
    products = x.reshape(window_size**2, -1, channels) @ transformed_kernel
    y = _transform_first_axis(np.kron(output_transform, output_transform), products)
    y = y.reshape(tile_size, tile_size, batch_size, row_count, column_count, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch_size, row_count * tile_size, column_count * tile_size, -1)
    return y[:, :height, :width]
