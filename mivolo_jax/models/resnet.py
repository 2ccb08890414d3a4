"""ResNet (He et al.), version 1.5: a bottleneck downsamples in its 3x3 convolution.

Axes: B batch, H height, W width, C channels, O output channels.
"""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.layers import ConvNorm, Output, classify
from mivolo_jax.models.pooling import max_pool
from mivolo_jax.models.precision import DType
from mivolo_jax.spec import IMAGENET_MEAN, IMAGENET_STD, Architecture


@dataclass(frozen=True)
class ResNetArchitecture(Architecture):
    """The layer sizes of a ResNet. The defaults are ResNet50's.

    Attributes:
        depths: The number of blocks in each stage.
        widths: The number of output channels of each stage.
        inner_widths: The number of channels inside each stage's bottlenecks. If it is empty, the
            blocks are basic blocks of two 3x3 convolutions.
        stem_width: The number of output channels of the first convolution.
        image_size: The default input size, in pixels.
        outputs: The number of logits, or 0 for no head.
    """

    family: ClassVar[str] = "resnet"
    depths: tuple[int, ...] = (3, 4, 6, 3)
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    inner_widths: tuple[int, ...] = (64, 128, 256, 512)
    stem_width: int = 64
    image_size: int = 224
    outputs: int = 1000

    def has_projection(self, stage_index: int, block_index: int) -> bool:
        """Return whether block `block_index` of stage `stage_index` has a shortcut convolution."""
        return block_index == 0 and (stage_index > 0 or self.widths[0] != self.stem_width)


class ResidualBlock(nn.Module):
    """A bottleneck or basic block. From the second stage on, each stage's first block has stride 2.

    Attributes:
        architecture: The layer sizes.
        stage_index: The index of the stage.
        block_index: The index of the block within the stage.
        axis_name: A `pmap` axis that the batch statistics also span, if any.
        dtype: The compute dtype.
    """

    architecture: ResNetArchitecture
    stage_index: int
    block_index: int
    axis_name: str | None = None
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        """Map `x` [B, H, W, C] to [B, H / stride, W / stride, O]. `train` updates "batch_stats"."""
        architecture = self.architecture
        width = architecture.widths[self.stage_index]
        stride = 2 if self.stage_index > 0 and self.block_index == 0 else 1

        def apply_conv_norm(
            name: str, x: Array, features: int, kernel_size: int, stride: int = 1
        ) -> Array:
            layer = ConvNorm(
                features, kernel_size, stride, axis_name=self.axis_name, dtype=self.dtype, name=name
            )
            return layer(x, train)

        if architecture.inner_widths:
            inner_width = architecture.inner_widths[self.stage_index]
            y = nn.relu(apply_conv_norm("conv_0", x, inner_width, 1))
            y = nn.relu(apply_conv_norm("conv_1", y, inner_width, 3, stride))
            y = apply_conv_norm("conv_2", y, width, 1)
        else:
            y = nn.relu(apply_conv_norm("conv_0", x, width, 3, stride))
            y = apply_conv_norm("conv_1", y, width, 3)
        if architecture.has_projection(self.stage_index, self.block_index):
            x = apply_conv_norm("shortcut", x, width, 1, stride)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A residual convolutional network.

    Attributes:
        architecture: The layer sizes.
        mean: The mean of each input channel, on a scale of 0 to 1.
        std: The standard deviation of each input channel, on the same scale.
        remat: Whether to recompute each block in the backward pass, to save memory.
        axis_name: A `pmap` axis that the batch statistics also span, if any.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    architecture: ResNetArchitecture
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    remat: bool = False
    axis_name: str | None = None
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, images: Array, *, train: bool = False) -> Output:
        """Run the forward pass.

        Args:
            images: [B, H, W, 3] of any size, as uint8 pixels or float z-scores.
            train: Whether to use batch statistics. If so, apply with `mutable=["batch_stats"]`.

        Returns:
            The logits, and the spatial mean of the last stage as the embedding.
        """
        architecture = self.architecture
        x = ops.normalize(images, self.mean, self.std, self.dtype)
        stem = ConvNorm(
            architecture.stem_width,
            kernel_size=7,
            stride=2,
            axis_name=self.axis_name,
            dtype=self.dtype,
            name="stem",
        )
        x = max_pool(nn.relu(stem(x, train)), window_size=3)
        # Argument 2 is `train`, counting `self` as argument 0.
        block_class = nn.remat(ResidualBlock, static_argnums=(2,)) if self.remat else ResidualBlock
        for stage_index, depth in enumerate(architecture.depths):
            for i in range(depth):
                block = block_class(
                    architecture,
                    stage_index,
                    i,
                    self.axis_name,
                    self.dtype,
                    name=f"block_{stage_index}_{i}",
                )
                x = block(x, train)
        return classify(x.mean((1, 2)), architecture.outputs, self.dtype)
