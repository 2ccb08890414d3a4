"""VGG (Simonyan and Zisserman): stages of 3x3 convolutions, then two dense layers.

Axes: B batch, H height, W width, C channels, O output channels.
"""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mivolo_jax.errors import UserError
from mivolo_jax.models import ops
from mivolo_jax.models.layers import Dense, Output, PatchEmbedding, classify
from mivolo_jax.models.pooling import max_pool
from mivolo_jax.models.precision import DType
from mivolo_jax.spec import IMAGENET_MEAN, IMAGENET_STD, Architecture

# The side length of the last feature map, which is the input of the first dense layer.
FINAL_GRID_SIZE = 7


@dataclass(frozen=True)
class VggArchitecture(Architecture):
    """The layer sizes of a VGG network. The defaults are VGG16's.

    Attributes:
        depths: The number of convolutions in each stage. Each stage halves the resolution.
        widths: The number of channels in each stage.
        dense_widths: The number of output channels of the two dense layers.
        image_size: The input size in pixels, which must equal 7 * 2 ** len(depths).
        outputs: The number of logits, or 0 for no head.
    """

    family: ClassVar[str] = "vgg"
    depths: tuple[int, ...] = (2, 2, 3, 3, 3)
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    dense_widths: tuple[int, ...] = (4096, 4096)
    image_size: int = 224
    outputs: int = 1000

    def __post_init__(self) -> None:
        required_size = FINAL_GRID_SIZE * 2 ** len(self.depths)
        if self.image_size != required_size:
            raise UserError(
                f"image_size={self.image_size} is not supported: the dense layers of a VGG with "
                f"{len(self.depths)} stages require {required_size} pixels. "
                f"Set image_size to {required_size}."
            )


class Conv(nn.Module):
    """A 3x3 convolution with a bias.

    Attributes:
        features: The number of output channels, O.
        dtype: The compute dtype.
    """

    features: int
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Map `x` [B, H, W, C] to [B, H, W, O]."""
        shape = (3, 3, x.shape[-1], self.features)
        kernel = self.param("filter", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        y = ops.convolve(x, kernel, 1, self.dtype)
        return y + ops.broadcast_channels(bias, y)


class VGG(nn.Module):
    """A VGG network without batch norm.

    Attributes:
        architecture: The layer sizes.
        mean: The mean of each input channel, on a scale of 0 to 1.
        std: The standard deviation of each input channel, on the same scale.
        dropout: The dropout rate between the two dense layers in training.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    architecture: VggArchitecture
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    dropout: float = 0.0
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, images: Array, *, train: bool = False) -> Output:
        """Run the forward pass.

        Args:
            images: [B, image_size, image_size, 3], as uint8 pixels or float z-scores.
            train: Whether to apply dropout, which needs a "dropout" key.

        Returns:
            The logits, and the second dense layer's activations as the embedding.
        """
        architecture = self.architecture
        x = ops.normalize(images, self.mean, self.std, self.dtype)
        stages = zip(architecture.depths, architecture.widths, strict=True)
        for stage_index, (depth, width) in enumerate(stages):
            for i in range(depth):
                x = nn.relu(Conv(width, self.dtype, name=f"conv_{stage_index}_{i}")(x))
            x = max_pool(x, window_size=2)
        # A dense layer on the flattened feature map is a patch embedding with a single patch.
        dense = PatchEmbedding(
            architecture.dense_widths[0], FINAL_GRID_SIZE, self.dtype, name="dense_0"
        )
        x = nn.relu(dense(x))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        x = nn.relu(Dense(architecture.dense_widths[1], dtype=self.dtype, name="dense_1")(x))
        return classify(x[:, 0, 0], architecture.outputs, self.dtype)
