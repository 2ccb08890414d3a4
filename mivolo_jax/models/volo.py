"""VOLO (Yuan et al.): a stem, Outlookers, transformer blocks, class attention and two heads.

Axes: B batch, H height, W width, T tokens, C channels.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.attention_maps import record_attention_weights
from mivolo_jax.models.layers import (
    DEFAULT_INIT,
    ConvNorm,
    Dense,
    LayerNorm,
    Mlp,
    Output,
    PatchEmbedding,
    TransformerBlock,
    make_head,
    prepend_tokens,
)
from mivolo_jax.models.outlooker import Outlooker
from mivolo_jax.models.precision import DType, get_accumulation_dtype
from mivolo_jax.spec import IMAGENET_MEAN, IMAGENET_STD, VoloArchitecture

CLASS_BLOCK_COUNT = 2  # the number of class-attention blocks
STEM_LAYERS = ((7, 2), (3, 1), (3, 1))  # (kernel size, stride) of each convolution


class Stem(nn.Module):
    """Three convolutions and a 4x4 patch embedding. `VOLO` describes the attributes."""

    architecture: VoloArchitecture
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    axis_name: str | None = None
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        """Map `images` [B, H, W, 3] to tokens [B, H/8, W/8, C]. `train` updates "batch_stats"."""
        x = ops.normalize(images, self.mean, self.std, self.dtype)
        width = self.architecture.stem_width
        for i, (kernel_size, stride) in enumerate(STEM_LAYERS):
            conv = ConvNorm(
                width,
                kernel_size,
                stride,
                axis_name=self.axis_name,
                dtype=self.dtype,
                name=f"conv_{i}",
            )
            x = nn.relu(conv(x, train))
        return PatchEmbedding(self.architecture.widths[0], 4, self.dtype, name="projection")(x)


class ClassAttention(nn.Module):
    """Attention from the class token to itself and to the patches.

    There is only one query, which allows a cheaper, equivalent order of operations. The key
    projection is applied to the query, and the value projection to the weighted sum of the tokens,
    instead of both to all T patches. The layer norm's scale and bias are moved in the same way.

    Attributes:
        heads: The number of attention heads, N.
        dtype: The compute dtype.
    """

    heads: int
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(
        self, class_token: Array, standardized_patches: Array, scale: Array, bias: Array
    ) -> Array:
        """Return the update [B, 1, C] for the class token.

        Args:
            class_token: The class token after the layer norm, [B, C].
            standardized_patches: The patches with zero mean and unit variance, [B, T, C].
            scale: The layer norm's scale, [C].
            bias: The layer norm's bias, [C].
        """
        batch_size, channels = class_token.shape
        head_dim = channels // self.heads
        accumulation_dtype = get_accumulation_dtype(self.dtype)

        def make_kernel(name: str) -> Array:
            kernel = self.param(name, DEFAULT_INIT, (channels, channels), jnp.float32)
            return kernel.reshape(channels, self.heads, head_dim)

        k_kernel, v_kernel = make_kernel("k"), make_kernel("v")
        q = Dense(channels, use_bias=False, dtype=self.dtype, name="q")(class_token)
        q = (q * head_dim**-0.5).reshape(batch_size, self.heads, head_dim)
        q = ops.matmul("BND,CND->BNC", q, k_kernel, accumulation_dtype)
        scale, bias = ops.broadcast_channels(scale, q), ops.broadcast_channels(bias, q)
        # Remove `bias` from all tokens. In the keys it would shift all logits equally, which does
        # not affect the softmax. The weights sum to 1, so it is added once to the weighted sum.
        class_token = class_token[:, None] - bias
        patch_logits = ops.matmul("BNC,BTC->BNT", q * scale, standardized_patches, self.dtype)
        class_logit = ops.matmul("BNC,BTC->BNT", q, class_token, accumulation_dtype)
        weights = ops.softmax(jnp.concatenate([class_logit, patch_logits], -1))
        record_attention_weights(self, lambda: weights)
        class_weight, patch_weights = weights[..., :1], weights[..., 1:]
        weighted_sum = ops.matmul("BNT,BTC->BNC", patch_weights, standardized_patches, self.dtype)
        weighted_sum *= scale
        weighted_sum += class_weight * class_token + bias
        y = ops.matmul("BNC,CND->BND", weighted_sum, v_kernel, accumulation_dtype)
        return Dense(channels, dtype=self.dtype, name="out")(ops.reshape_samples(y, 1, channels))


def _normalize_class_token(norm: LayerNorm, x: Array) -> tuple[Array, Array, Array]:
    """Return `norm` of the first token of `x` [B, T, C], and the norm's scale and bias."""
    # Only the first token is used, but recorded activations must include every token.
    is_recording = norm.is_mutable_collection("intermediates")
    class_token = norm(x if is_recording else x[:, :1])[:, 0]
    return class_token, norm.get_variable("params", "scale"), norm.get_variable("params", "bias")


class ClassBlock(nn.Module):
    """A pre-norm block that updates only the class token.

    Attributes:
        heads: The number of attention heads.
        mlp_width: The number of hidden channels in the MLP.
        dtype: The compute dtype.
    """

    heads: int
    mlp_width: int
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, standardized_patches: Array) -> Array:
        """Return `x` [B, 1 + T, C] with its first token updated.

        `standardized_patches` [B, T, C] are the other tokens with zero mean and unit variance.
        """
        normalized_class_token, scale, bias = _normalize_class_token(LayerNorm(name="norm1"), x)
        attention = ClassAttention(self.heads, self.dtype, name="attention")
        update = attention(normalized_class_token, standardized_patches, scale, bias)
        class_token = x[:, :1] + update
        mlp = Mlp(self.mlp_width, x.shape[-1], self.dtype, name="mlp")
        class_token += mlp(LayerNorm(name="norm2")(class_token))
        return jnp.concatenate([class_token, x[:, 1:]], 1)


class Trunk(nn.Module):
    """All layers after the stem. `VOLO` describes the attributes."""

    architecture: VoloArchitecture
    remat: bool = False
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, dropout: float = 0.0, drop_path: float = 0.0) -> Output:
        """Map the tokens `x` [B, image_size / 8, image_size / 8, C] to logits and an embedding.

        `dropout` and `drop_path` are the rates that `VOLO` describes. Pass 0 for inference.
        """
        architecture = self.architecture
        outlooker_heads, transformer_heads = architecture.heads
        width = architecture.widths[1]
        mlp_width = architecture.mlp_ratio * width
        grid_size = architecture.image_size // 16
        outlooker_class = nn.remat(Outlooker) if self.remat else Outlooker
        block_class = nn.remat(TransformerBlock) if self.remat else TransformerBlock

        for i in range(architecture.outlookers):
            outlooker = outlooker_class(
                outlooker_heads, architecture.mlp_ratio, self.dtype, name=f"outlooker_{i}"
            )
            x = outlooker(x)
        x = PatchEmbedding(width, 2, self.dtype, name="downsample")(x)
        x += self.param("positions", DEFAULT_INIT, (1, grid_size, grid_size, width), jnp.float32)
        x = x.reshape(x.shape[0], grid_size * grid_size, width)
        x = nn.Dropout(dropout, deterministic=False)(x)

        block_count = architecture.outlookers + sum(architecture.stages)
        for i in range(sum(architecture.stages)):
            drop_path_rate = drop_path * (architecture.outlookers + i) / max(block_count - 1, 1)
            block = block_class(
                transformer_heads,
                mlp_width,
                drop_path=drop_path_rate,
                dtype=self.dtype,
                name=f"block_{i}",
            )
            x = block(x)

        # The patch tokens no longer change, so they are standardized once for the three layer norms
        # that follow: one in each class block, and the final one.
        ones = jnp.ones(width, jnp.float32)
        standardized_patches = ops.layer_norm(x, ones, jnp.zeros_like(ones), LayerNorm.epsilon)
        class_token = self.param("class_token", DEFAULT_INIT, (1, 1, width), jnp.float32)
        x = prepend_tokens(class_token, x)
        for i in range(CLASS_BLOCK_COUNT):
            class_block = ClassBlock(
                transformer_heads, mlp_width, self.dtype, name=f"class_block_{i}"
            )
            x = class_block(x, standardized_patches)
        embedding, scale, bias = _normalize_class_token(LayerNorm(name="norm"), x)

        if not architecture.outputs:
            return Output(embedding[:, :0], embedding)
        patches = standardized_patches * ops.broadcast_channels(scale, x)
        patches += ops.broadcast_channels(bias, x)
        logits = make_head(architecture.outputs, self.dtype, "head")(embedding)
        # As in the paper, add half of the auxiliary head's maximum over the patches.
        logits += 0.5 * make_head(architecture.outputs, self.dtype, "aux_head")(patches).max(1)
        return Output(logits, embedding)


class VOLO(nn.Module):
    """The Vision Outlooker, with one input image.

    Attributes:
        architecture: The layer sizes.
        mean: The mean of each input channel, on a scale of 0 to 1.
        std: The standard deviation of each input channel, on the same scale.
        dropout: The dropout rate after the position embeddings in training.
        drop_path: The stochastic depth rate of the last transformer block. It rises linearly with
            depth, and the Outlookers are never dropped.
        remat: Whether to recompute the stem and each block in the backward pass, to save memory.
        axis_name: A `pmap` axis that the batch statistics also span, if any.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    architecture: VoloArchitecture
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    dropout: float = 0.0
    drop_path: float = 0.0
    remat: bool = False
    axis_name: str | None = None
    dtype: DType = jnp.float32

    def setup(self) -> None:
        """Create the stem and the trunk."""
        self.stem = self._make_stem()
        self.trunk = Trunk(self.architecture, self.remat, self.dtype)

    def __call__(self, images: Array, *, train: bool = False) -> Output:
        """Run the forward pass.

        Args:
            images: [B, image_size, image_size, 3], as uint8 pixels or float z-scores.
            train: Whether to use batch statistics, dropout and stochastic depth. If so, apply with
                `mutable=["batch_stats"]` and a "dropout" key.

        Returns:
            The logits, and the normalized class token as the embedding.
        """
        return self._apply_trunk(self.stem(images, train), train)

    @nn.nowrap
    def _make_stem(self) -> Stem:
        # Argument 2 is `train`, counting `self` as argument 0.
        stem_class = nn.remat(Stem, static_argnums=(2,)) if self.remat else Stem
        return stem_class(self.architecture, self.mean, self.std, self.axis_name, self.dtype)

    @nn.nowrap
    def _apply_trunk(self, tokens: Array, train: bool) -> Output:
        if train:
            return self.trunk(tokens, self.dropout, self.drop_path)
        return self.trunk(tokens)
