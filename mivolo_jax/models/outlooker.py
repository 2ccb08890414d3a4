"""Outlook attention and the Outlooker block (Yuan et al., VOLO), for use in any Flax model."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.attention_maps import record_attention_weights
from mivolo_jax.models.layers import Dense, LayerNorm, Mlp
from mivolo_jax.models.precision import DType, get_accumulation_dtype


def _get_output_dtype(x: Array, dtype: DType) -> DType:
    """Preserve a 16-bit dtype of `x`, because a `lax.scan` carry must keep its dtype."""
    return x.dtype if x.dtype in (jnp.bfloat16, jnp.float16) else get_accumulation_dtype(dtype)


def _count_cell_pixels(length: int) -> np.ndarray:
    """Return the unpadded size of each 2-pixel cell along an axis of `length` pixels."""
    return np.minimum(2, length - np.arange(0, length, 2))


class OutlookAttention(nn.Module):
    """Attention within 3x3 windows at stride 2, with weights predicted from each window's center.

    Attributes:
        heads: The number of attention heads, which must divide the number of input channels.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    heads: int
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Apply outlook attention.

        Args:
            x: Features [B, H, W, C], with any H and W.

        Returns:
            [B, H, W, C]. A 16-bit float input keeps its dtype. Otherwise the result is float32, or
            float64 if `dtype` is.

        Raises:
            ValueError: If `heads` does not divide C.
        """
        _, height, width, channels = x.shape
        if channels % self.heads:
            raise ValueError(
                f"The {channels} channels of x cannot be split into {self.heads} heads. "
                f"Set heads to a divisor of {channels}."
            )
        head_dim = channels // self.heads
        output_dtype = _get_output_dtype(x, self.dtype)
        x = x.astype(get_accumulation_dtype(self.dtype))
        x = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)])

        # The 2x2 average excludes the padding of an odd grid.
        pixel_counts = np.outer(_count_cell_pixels(height), _count_cell_pixels(width))
        cell_means = ops.sum_cells(x) / jnp.asarray(pixel_counts[None, :, :, None], x.dtype)
        # Each head has a 9 x 9 matrix of weights between the positions of a window.
        logits = Dense(self.heads * 9 * 9, dtype=self.dtype, name="weights")(cell_means)
        logits *= head_dim**-0.5
        weights = ops.softmax(ops.reshape_samples(logits, *pixel_counts.shape, self.heads, 9, 9))
        record_attention_weights(self, lambda: weights)

        values = Dense(channels, use_bias=False, dtype=self.dtype, name="v")(x)
        values = values.reshape(*x.shape[:3], self.heads, head_dim)
        y = ops.mix_windows(weights, values, self.dtype)
        y = y.reshape(x.shape)[:, :height, :width]
        return Dense(channels, dtype=self.dtype, feeds_residual=True, name="out")(y).astype(
            output_dtype
        )


class Outlooker(nn.Module):
    """A pre-norm block of outlook attention and an MLP, each with a residual connection.

    Attributes:
        heads: The number of attention heads, which must divide the number of input channels.
        mlp_ratio: The number of hidden channels in the MLP per input channel.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    heads: int
    mlp_ratio: int = 3
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Map `x` [B, H, W, C], with any H and W, to [B, H, W, C].

        The output dtype is as in `OutlookAttention`.
        """
        output_dtype = _get_output_dtype(x, self.dtype)
        x = x.astype(get_accumulation_dtype(self.dtype))
        x += OutlookAttention(self.heads, self.dtype, name="attention")(LayerNorm(name="norm1")(x))
        mlp = Mlp(self.mlp_ratio * x.shape[-1], x.shape[-1], self.dtype, name="mlp")
        return (x + mlp(LayerNorm(name="norm2")(x))).astype(output_dtype)
