"""The layers that the models share.

Axes: B is the batch, H and W the grid, T and S tokens, N attention heads, and C and O the input and
output channels. The accumulation dtype is the compute dtype, promoted to at least float32.
"""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mivolo_jax.models import ops
from mivolo_jax.models.attention_maps import compute_attention_weights, record_attention_weights
from mivolo_jax.models.folding import get_folded_weights
from mivolo_jax.models.precision import DType, get_accumulation_dtype

DEFAULT_INIT = nn.initializers.normal(0.02)
_CONV_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default


@struct.dataclass
class Output:
    """The result of a model's forward pass.

    Attributes:
        logits: The head's outputs, [B, outputs]. The shape is [B, 0] if the model has no head.
        embedding: The head's input, [B, C].
    """

    logits: Array
    embedding: Array


class Dense(nn.Module):
    """A dense layer whose result is in the accumulation dtype.

    Attributes:
        features: The number of output channels, O.
        use_bias: Whether to add a learned bias.
        dtype: The compute dtype.
        kernel_init: The initializer of the kernel.
        feeds_residual: Whether the caller adds the result directly to a residual connection. On a
            GPU, `ops.linear` then fuses the addition.
    """

    features: int
    use_bias: bool = True
    dtype: DType = jnp.float32
    kernel_init: Any = DEFAULT_INIT
    feeds_residual: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Map `x` [..., C] to [..., O]."""
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        bias = None
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return ops.linear(x, kernel, bias, self.dtype, self.feeds_residual)


def make_head(output_count: int, dtype: DType, name: str) -> Dense:
    """Return the output layer `name`, which computes `output_count` logits.

    The layer runs in the accumulation dtype of `dtype`, because bfloat16 values near 70 are 0.5
    apart, which is too coarse for an age.
    """
    return Dense(
        output_count,
        dtype=get_accumulation_dtype(dtype),
        kernel_init=nn.initializers.normal(1e-3),
        name=name,
    )


def classify(embedding: Array, outputs: int, dtype: DType) -> Output:
    """Apply a dense layer named "head". Call this inside an `nn.compact` method.

    Args:
        embedding: The backbone's features, [B, C].
        outputs: The number of logits. If it is 0, no layer is created.
        dtype: The model's compute dtype. The head runs in at least float32.

    Returns:
        The logits [B, outputs], and `embedding`.
    """
    if not outputs:
        return Output(embedding[:, :0], embedding)
    return Output(make_head(outputs, dtype, "head")(embedding), embedding)


def prepend_tokens(tokens: Array, x: Array) -> Array:
    """Prepend `tokens` [1, S, C] to every sample of `x` [B, T, C]. Returns [B, S + T, C]."""
    zeros = jnp.zeros_like(x[:, :1])  # adding these zeros keeps the sharding of the batch
    return jnp.concatenate([zeros + tokens.astype(x.dtype), x], 1)


class LayerNorm(nn.Module):
    """PyTorch's layer norm. Flax's has a different default epsilon and a one-pass variance.

    Attributes:
        epsilon: Added to the variance.
        axis_count: The number of trailing axes to normalize over.
    """

    epsilon: float = 1e-5
    axis_count: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Return `x` normalized, with the same shape."""
        shape = x.shape[-self.axis_count :]
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        return ops.layer_norm(x, scale, bias, self.epsilon)


class PatchEmbedding(nn.Module):
    """A patch embedding: a convolution whose stride equals its kernel size.

    Attributes:
        features: The number of output channels, O.
        patch_size: The side length of a patch.
        dtype: The compute dtype.
    """

    features: int
    patch_size: int
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Map `x` [B, H, W, C] to [B, H // patch_size, W // patch_size, O]."""
        shape = (self.patch_size, self.patch_size, x.shape[-1], self.features)
        kernel = self.param("kernel", _CONV_INIT, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return ops.project_patches(x, kernel, bias, self.dtype)


def _update_running_statistic(variable: nn.Variable, batch_statistic: Array) -> None:
    """Move `variable` towards `batch_statistic`, with PyTorch's default momentum of 0.1."""
    variable.value = 0.9 * variable.value + 0.1 * batch_statistic.astype(variable.value.dtype)


class ConvNorm(nn.Module):
    """A convolution followed by PyTorch's batch norm, which inference folds into the kernel.

    PyTorch stores the unbiased running variance, whereas `nn.BatchNorm` stores the biased one.

    The kernel is the parameter "filter". For inference, the collection "prepared" may hold a
    "filter" that `ops.prepare_kernel` has converted, which is then used instead.

    Attributes:
        features: The number of output channels, O.
        kernel_size: The side length of the kernel, which must be odd.
        stride: The stride along both axes.
        epsilon: Added to the variance.
        axis_name: A `pmap` axis that the batch statistics also span, if any.
        dtype: The compute dtype.
    """

    features: int
    kernel_size: int
    stride: int = 1
    epsilon: float = 1e-5
    axis_name: str | None = None
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        """Map `x` [B, H, W, C] to [B, H / stride, W / stride, O]. `train` updates "batch_stats"."""
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        channel_shape = (self.features,)
        norm_dtype = get_accumulation_dtype(self.dtype)
        is_prepared = self.has_variable("prepared", "filter")
        if is_prepared:
            kernel: Array = self.get_variable("prepared", "filter")
        else:
            kernel = self.param("filter", _CONV_INIT, kernel_shape, jnp.float32).astype(norm_dtype)
        scale = self.param("scale", nn.initializers.ones, channel_shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, channel_shape, jnp.float32)
        scale, bias = scale.astype(norm_dtype), bias.astype(norm_dtype)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channel_shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, channel_shape, jnp.float32)

        def compute_gain_and_shift() -> tuple[Array, Array]:
            """Return the batch norm at inference, as y = x * gain + shift."""
            gain = scale * lax.rsqrt(running_var.value.astype(norm_dtype) + self.epsilon)
            return gain, bias - running_mean.value.astype(norm_dtype) * gain

        def fold_norm_into_kernel() -> dict[str, Array]:
            gain, shift = compute_gain_and_shift()
            return {"kernel": kernel * ops.broadcast_channels(gain, kernel), "bias": shift}

        if not train and not is_prepared:
            return self.convolve(x, get_folded_weights(self, fold_norm_into_kernel))
        y = self.convolve(x, {"kernel": kernel})
        if not train:  # a prepared kernel has another layout, so the norm is applied separately
            gain, shift = compute_gain_and_shift()
            return y * ops.broadcast_channels(gain, y) + ops.broadcast_channels(shift, y)

        y, mean, variance = self.normalize_batch(y, scale, bias)
        if not self.is_initializing():
            device_count = lax.axis_size(self.axis_name) if self.axis_name else 1
            pixel_count = math.prod(y.shape[:-1]) * device_count
            unbiased_variance = variance * (pixel_count / (pixel_count - 1))
            _update_running_statistic(running_mean, mean)
            _update_running_statistic(running_var, unbiased_variance)
        return y

    @nn.nowrap
    def convolve(self, x: Array, weights: dict[str, Array]) -> Array:
        """Convolve `x` with `weights["kernel"]`, and add `weights["bias"]` if it is present."""
        y = ops.convolve(x, weights["kernel"], self.stride, self.dtype)
        return y + ops.broadcast_channels(weights["bias"], y) if "bias" in weights else y

    @nn.nowrap
    def normalize_batch(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        """Return `ops.batch_norm` of `x` with `scale` and `bias`: the output, mean and variance."""
        return ops.batch_norm(x, scale, bias, self.epsilon, self.axis_name, self.dtype)


class Mlp(nn.Module):
    """Two dense layers with a GELU between them.

    Attributes:
        hidden_width: The number of hidden channels.
        features: The number of output channels, O.
        dtype: The compute dtype.
        kernel_init: The initializer of both kernels.
        feeds_residual: Whether the caller adds the result directly to a residual connection. On a
            GPU, `ops.linear` then fuses the addition.
    """

    hidden_width: int
    features: int
    dtype: DType = jnp.float32
    kernel_init: Any = DEFAULT_INIT
    feeds_residual: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Map `x` [..., C] to [..., O]."""
        dense_options = {"dtype": self.dtype, "kernel_init": self.kernel_init}
        x = Dense(self.hidden_width, name="hidden", **dense_options)(x)
        x = ops.gelu(x, self.dtype)
        return Dense(
            self.features, feeds_residual=self.feeds_residual, name="out", **dense_options
        )(x)


class SelfAttention(nn.Module):
    """Multi-head self-attention.

    Attributes:
        heads: The number of heads, N, which must divide C.
        biased_projections: Which of the projections q, k and v have a bias, such as "qv".
        dtype: The compute dtype.
        feeds_residual: Whether the caller adds the result directly to a residual connection. On a
            GPU, `ops.linear` then fuses the addition.
    """

    heads: int
    biased_projections: str = ""
    dtype: DType = jnp.float32
    feeds_residual: bool = True

    @nn.compact
    def __call__(self, x: Array, bias: Array | None = None) -> Array:
        """Map the tokens `x` [B, T, C] to [B, T, C]. `bias` [N, T, T] is added to the logits."""
        batch_size, token_count, channels = x.shape
        head_dim = channels // self.heads

        def project_heads(name: str) -> Array:
            y = Dense(
                channels, use_bias=name in self.biased_projections, dtype=self.dtype, name=name
            )(x)
            return y.reshape(batch_size, token_count, self.heads, head_dim)

        q, k, v = project_heads("q"), project_heads("k"), project_heads("v")
        scale = head_dim**-0.5
        record_attention_weights(self, lambda: compute_attention_weights(q, k, bias, scale))
        y = ops.attend(q, k, v, bias, scale, self.dtype).reshape(x.shape)
        return Dense(channels, dtype=self.dtype, feeds_residual=self.feeds_residual, name="out")(y)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block.

    Attributes:
        heads: The number of attention heads, N.
        mlp_width: The number of hidden channels in the MLP.
        biased_projections: Which of the projections q, k and v have a bias, such as "qv".
        has_layer_scale: Whether each residual branch has a learned per-channel scale.
        epsilon: The epsilon of both layer norms.
        drop_path: The stochastic depth rate. Pass 0 for inference.
        dtype: The compute dtype.
    """

    heads: int
    mlp_width: int
    biased_projections: str = ""
    has_layer_scale: bool = False
    epsilon: float = 1e-5
    drop_path: float = 0.0
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, bias: Array | None = None) -> Array:
        """Map the tokens `x` [B, T, C] to [B, T, C]. `bias` [N, T, T] is added to the logits."""
        # With a layer scale or stochastic depth, a branch is scaled before the residual addition.
        feeds_residual = not (self.has_layer_scale or self.drop_path)
        attention = SelfAttention(
            self.heads,
            self.biased_projections,
            self.dtype,
            feeds_residual=feeds_residual,
            name="attention",
        )
        y = attention(LayerNorm(self.epsilon, name="norm1")(x), bias)
        x += self._scale_branch(y, "scale1")
        mlp = Mlp(
            self.mlp_width, x.shape[-1], self.dtype, feeds_residual=feeds_residual, name="mlp"
        )
        y = mlp(LayerNorm(self.epsilon, name="norm2")(x))
        return x + self._scale_branch(y, "scale2")

    def _scale_branch(self, y: Array, name: str) -> Array:
        """Apply the layer scale `name` and stochastic depth to a residual branch's output `y`."""
        if self.has_layer_scale:
            scale = self.param(name, nn.initializers.constant(0.1), y.shape[-1:], jnp.float32)
            y *= ops.broadcast_channels(scale, y)
        if self.drop_path:
            y = nn.Dropout(self.drop_path, broadcast_dims=(1, 2), deterministic=False)(y)
        return y
