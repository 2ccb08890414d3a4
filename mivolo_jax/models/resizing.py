"""Resize position embedding tables for another input resolution."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def resize_grid(grid: Array, height: int, width: int, method: str) -> Array:
    """Resize `grid` to match `torch.nn.functional.interpolate`, which `jax.image.resize` does not.

    Args:
        grid: Values [H, W, C].
        height: The output height.
        width: The output width.
        method: "linear", "cubic", or "antialiased" for cubic with `antialias=True`.

    Returns:
        [height, width, C], in the dtype of `grid`.
    """
    if grid.shape[:2] == (height, width):
        return grid
    row_weights = _compute_interpolation_matrix(grid.shape[0], height, method).astype(grid.dtype)
    column_weights = _compute_interpolation_matrix(grid.shape[1], width, method).astype(grid.dtype)
    return jnp.einsum(
        "YH,XW,HWC->YXC", row_weights, column_weights, grid, precision=lax.Precision.HIGHEST
    )


def _compute_interpolation_matrix(input_size: int, output_size: int, method: str) -> np.ndarray:
    """Return the weights [output_size, input_size] for one axis, with half-pixel centers."""
    positions = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    if method == "antialiased":
        # Downsampling stretches the kernel. At the edges it is truncated and renormalized.
        kernel_scale = max(input_size / output_size, 1)
        weights = _evaluate_cubic_kernel(
            np.abs(positions - np.arange(input_size)) / kernel_scale, a=-0.5
        )
        return weights / weights.sum(1, keepdims=True)
    # The indices of the four input samples around each output position.
    tap_indices = np.floor(positions).astype(int) + np.arange(-1, 3)
    distances = np.abs(positions - tap_indices)
    if method == "cubic":
        tap_weights = _evaluate_cubic_kernel(distances, a=-0.75)
    else:
        tap_weights = np.maximum(1 - distances, 0)
    weights = np.zeros((output_size, input_size))
    clamped_indices = tap_indices.clip(0, input_size - 1)  # replicates the edges
    np.add.at(weights, (np.arange(output_size)[:, None], clamped_indices), tap_weights)
    return weights


def _evaluate_cubic_kernel(x: np.ndarray, a: float) -> np.ndarray:
    """Return the Keys cubic convolution kernel with parameter `a` at the distances `x`."""
    inner_polynomial = ((a + 2) * x - (a + 3)) * x * x + 1
    outer_polynomial = a * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, inner_polynomial, np.where(x < 2, outer_polynomial, 0))
