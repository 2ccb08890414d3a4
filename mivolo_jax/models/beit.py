"""The BEiT encoder (Bao et al.). Options in `BeitArchitecture` turn it into ViT or DINOv2.

Axes: B is the batch, T the tokens, C the channels, and N the attention heads.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.layers import (
    DEFAULT_INIT,
    LayerNorm,
    Output,
    PatchEmbedding,
    TransformerBlock,
    classify,
    prepend_tokens,
)
from mivolo_jax.models.pooling import average_tokens
from mivolo_jax.models.precision import DType
from mivolo_jax.models.resizing import resize_grid
from mivolo_jax.spec import BeitArchitecture

# A relative bias table ends with 3 rows for attention that involves the class token: class to
# patch, patch to class, and class to class.
_CLASS_BIAS_ROW_COUNT = 3


def _resize_position_embeddings(
    table: Array, architecture: BeitArchitecture, height: int, width: int
) -> Array:
    """Resize `table` to [1, 1 + `height` * `width`, C], keeping the class token's entry."""
    grid_size = architecture.image_size // architecture.patch
    grid = table[0, -(grid_size**2) :].reshape(grid_size, grid_size, -1)
    grid = resize_grid(grid, height, width, architecture.position_resizing)
    class_entry = table[:, :1] if architecture.class_position else jnp.zeros_like(table[:, :1])
    return jnp.concatenate([class_entry, grid.reshape(1, height * width, -1)], 1)


def _resize_bias_table(table: Array, grid_size: int, height: int, width: int) -> Array:
    """Resize `table` [(2 * `grid_size` - 1)² + 3, N] for a grid of `height` x `width` patches."""
    patch_biases = table[:-_CLASS_BIAS_ROW_COUNT].reshape(2 * grid_size - 1, 2 * grid_size - 1, -1)
    patch_biases = resize_grid(patch_biases, 2 * height - 1, 2 * width - 1, method="linear")
    return jnp.concatenate(
        [patch_biases.reshape(-1, table.shape[-1]), table[-_CLASS_BIAS_ROW_COUNT:]]
    )


def _compute_bias_index(height: int, width: int) -> np.ndarray:
    """Return the bias table row of each (query, key) pair, [T, T]. Token 0 is the class token."""
    y, x = np.divmod(np.arange(height * width), width)
    offset_count = (2 * height - 1) * (2 * width - 1)
    # The offset from each key to each query, shifted to start at 0.
    y_offsets = y[:, None] - y + height - 1
    x_offsets = x[:, None] - x + width - 1
    index = y_offsets * (2 * width - 1) + x_offsets
    index = np.pad(index, [(1, 0), (1, 0)])
    index[0, :] = offset_count  # class to patch
    index[:, 0] = offset_count + 1  # patch to class
    index[0, 0] = offset_count + 2  # class to class
    return index


class BEiT(nn.Module):
    """A vision transformer with relative position biases, absolute position embeddings, or both.

    Attributes:
        architecture: The layer sizes, and the options that distinguish BEiT, ViT and DINOv2.
        mean: The mean of each input channel, on a scale of 0 to 1.
        std: The standard deviation of each input channel, on the same scale.
        dropout: The dropout rate on the input tokens in training.
        drop_path: The stochastic depth rate of the last block. It rises linearly from 0.
        remat: Whether to recompute each block in the backward pass, to save memory.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    architecture: BeitArchitecture
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    dropout: float = 0.0
    drop_path: float = 0.0
    remat: bool = False
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, images: Array, *, train: bool = False) -> Output:
        """Run the forward pass.

        Args:
            images: [B, H, W, 3] of any size, as uint8 pixels or float z-scores.
            train: Whether to apply dropout and stochastic depth, which need a "dropout" key.

        Returns:
            The logits, and the embedding that `architecture.pooling` selects.
        """
        architecture = self.architecture
        channels = architecture.width
        # The position tables are stored for this grid size, and resized to the grid of `images`.
        grid_size = architecture.image_size // architecture.patch
        x = ops.normalize(images, self.mean, self.std, self.dtype)
        x = PatchEmbedding(channels, architecture.patch, self.dtype, name="patches")(x)
        batch_size, height, width, _ = x.shape
        class_token = self.param("class_token", DEFAULT_INIT, (1, 1, channels), jnp.float32)
        x = prepend_tokens(class_token, x.reshape(batch_size, height * width, channels))
        if architecture.absolute_positions:
            position_count = grid_size**2 + 1 if architecture.class_position else grid_size**2
            shape = (1, position_count, channels)
            table = self.param("positions", DEFAULT_INIT, shape, jnp.float32)
            x += _resize_position_embeddings(table, architecture, height, width)
        if architecture.registers:
            shape = (1, architecture.registers, channels)
            registers = self.param("registers", DEFAULT_INIT, shape, jnp.float32)
            x = jnp.concatenate([x[:, :1], prepend_tokens(registers, x[:, 1:])], 1)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)

        def make_relative_bias(name: str) -> Array:
            shape = ((2 * grid_size - 1) ** 2 + _CLASS_BIAS_ROW_COUNT, architecture.heads)
            table = self.param(name, nn.initializers.zeros, shape, jnp.float32)
            table = _resize_bias_table(table, grid_size, height, width)
            return table.T.at[:, _compute_bias_index(height, width)].get(mode="promise_in_bounds")

        bias = None
        if architecture.relative_bias == "shared":
            bias = make_relative_bias("relative_bias")
        block_class = nn.remat(TransformerBlock) if self.remat else TransformerBlock
        for i in range(architecture.layers):
            drop_path_rate = self.drop_path * i / max(architecture.layers - 1, 1)
            block = block_class(
                architecture.heads,
                architecture.mlp_width,
                biased_projections="qkv" if architecture.key_bias else "qv",
                has_layer_scale=architecture.layer_scale,
                epsilon=architecture.epsilon,
                drop_path=drop_path_rate if train else 0.0,
                dtype=self.dtype,
                name=f"block_{i}",
            )
            if architecture.relative_bias == "layer":
                bias = make_relative_bias(f"relative_bias_{i}")
            x = block(x, bias)

        norm = LayerNorm(architecture.epsilon, name="norm")
        first_patch_index = 1 + architecture.registers
        if architecture.pooling == "mean":
            embedding = norm(average_tokens(x[:, first_patch_index:]))
        else:
            x = norm(x)
            embedding = x[:, 0]
            if architecture.pooling == "both":
                patch_mean = average_tokens(x[:, first_patch_index:])
                embedding = jnp.concatenate([embedding, patch_mean], -1)
        return classify(embedding, architecture.outputs, self.dtype)
