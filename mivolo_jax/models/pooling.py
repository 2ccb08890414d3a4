"""Max pooling over a grid, and mean pooling over tokens.

Axes: B batch, H height, W width, T tokens, C channels.
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from mivolo_jax.models.platforms import reference


def max_pool(x: Array, window_size: int) -> Array:
    """Apply PyTorch's `MaxPool2d` at stride 2.

    Args:
        x: Features [B, H, W, C].
        window_size: 2 for a window without padding, or 3 for one with a padding of 1.

    Returns:
        [B, H/2, W/2, C]. An odd side is rounded down if `window_size` is 2, and up if it is 3.
    """
    padding = (window_size - 1) // 2
    pad_widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    x = jnp.pad(x, pad_widths, constant_values=-jnp.inf)
    for axis in (1, 2):  # the maximum over a window is separable into rows and columns
        end = x.shape[axis] - window_size + 1
        slices = [lax.slice_in_dim(x, i, end + i, stride=2, axis=axis) for i in range(window_size)]
        x = reduce(jnp.maximum, slices)
    return x


def average_tokens(x: Array) -> Array:
    """Return the mean [B, C] of the tokens `x` [B, T, C]."""
    # Without the barrier, XLA on a GPU gives the tokens of every earlier layer a transposed layout.
    return reference.apply_to_rows(lax.optimization_barrier, x).mean(1)
