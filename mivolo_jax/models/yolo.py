"""The YOLOv8 detector at any scale. Layers are numbered as in its published architecture.

An image may be padded at the bottom and right. Throughout, `valid_fraction` [B, 2] is each image's
height and width divided by those of the padded input, or None if there is no padding.

The layer names "cv1", "cv2", "cv3" and "m" follow the published weights. In the head, "cv2" is the
box branch and "cv3" is the class branch.

Axes: B batch, H height, W width, C channels, O output channels.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.layers import ConvNorm, Dense
from mivolo_jax.models.precision import DType, get_accumulation_dtype

STRIDES = (8, 16, 32)  # of the three feature maps, in pixels
BIN_COUNT = 16  # the distance from an anchor to a box edge is a distribution over these bins
BATCH_NORM_EPSILON = 1e-3
_PADDING_LOGIT = -1e4  # gives the anchors in the padding a score of 0
# The layers at stride 32. Their feature maps are small, so they use the smaller Winograd tile.
_STRIDE_32_PREFIXES = ("layer_8/", "layer_21/", "layer_22/cv2_2", "layer_22/cv3_2")

# The supported activation functions, by the name of their class in `torch.nn`.
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "SiLU": jax.nn.silu,
    "Identity": lambda x: x,
    "ReLU": jax.nn.relu,
    "ReLU6": jax.nn.relu6,
    "LeakyReLU": jax.nn.leaky_relu,
    "ELU": jax.nn.elu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "Hardswish": jax.nn.hard_swish,
    "Mish": jax.nn.mish,
}


class Activation(NamedTuple):
    """An activation function.

    Attributes:
        name: A key of `ACTIVATIONS`.
        arguments: The function's arguments after its input, such as LeakyReLU's slope.
    """

    name: str = "SiLU"
    arguments: tuple[float, ...] = ()


@dataclass(frozen=True)
class YoloArchitecture:
    """The hyperparameters of a YOLOv8 detector.

    Attributes:
        widths: The number of channels at strides 2, 4, 8, 16 and 32.
        depths: The number of bottlenecks per block at strides 4, 8, 16 and 32, then in the neck.
        box_width: The number of channels in the head's box branches.
        class_width: The number of channels in the head's class branches.
        class_count: The number of object classes.
        activations: The path, such as "layer_9/cv1", and the activation of each Conv block that
            does not use SiLU.
        image_size: The longer side of a letterboxed image in pixels, a multiple of 32.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    box_width: int
    class_width: int
    class_count: int
    activations: tuple[tuple[str, Activation], ...] = ()
    image_size: int = 640


def _mask_padding(x: Array, valid_fraction: Array | None, fill_value: float = 0.0) -> Array:
    """Set the positions of `x` [B, H, W, C] that are in the padding to `fill_value`."""
    if valid_fraction is None:
        return x

    def compute_mask(axis: int) -> Array | np.ndarray:
        length = x.shape[1 + axis]
        centers = (np.arange(length, dtype=np.float32)[None] + 0.5) / length
        return centers < valid_fraction[:, axis : axis + 1]

    row_mask, column_mask = compute_mask(0), compute_mask(1)
    return jnp.where(row_mask[:, :, None, None] & column_mask[:, None, :, None], x, fill_value)


def _apply_conv_block(
    parent: "C2f | SpatialPyramidPooling | DetectionHead | YOLOv8",
    x: Array,
    valid_fraction: Array | None,
    features: int,
    kernel_size: int,
    name: str,
    stride: int = 1,
) -> Array:
    """Apply YOLO's Conv block, as a submodule of `parent`: convolution, batch norm, activation."""
    layer = ConvNorm(
        features, kernel_size, stride, BATCH_NORM_EPSILON, dtype=parent.dtype, name=name
    )
    if kernel_size == 1:  # a 1x1 kernel reads no neighbors, so the padding needs no mask
        y = layer(x)
    else:
        y = ops.store_activation(layer(_mask_padding(x, valid_fraction)), parent.dtype)
    path = name if isinstance(parent, YOLOv8) else f"{parent.name}/{name}"
    activation = dict(parent.architecture.activations).get(path, Activation())
    return ACTIVATIONS[activation.name](y, *activation.arguments)


class C2f(nn.Module):
    """YOLOv8's main block.

    It passes half of the channels through bottlenecks, and concatenates all intermediate results.

    Attributes:
        architecture: The detector's hyperparameters, which include the activations.
        features: The number of output channels, O.
        depth: The number of bottlenecks.
        has_residual: Whether each bottleneck has a residual connection.
        dtype: The compute dtype.
    """

    architecture: YoloArchitecture
    features: int
    depth: int
    has_residual: bool
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, valid_fraction: Array | None) -> Array:
        """Map `x` [B, H, W, C] to [B, H, W, O]."""
        hidden_width = self.features // 2
        y = _apply_conv_block(self, x, valid_fraction, 2 * hidden_width, 1, "cv1")
        branches = jnp.split(y, 2, axis=-1)
        for i in range(self.depth):
            y = _apply_conv_block(self, branches[-1], valid_fraction, hidden_width, 3, f"m_{i}_cv1")
            y = _apply_conv_block(self, y, valid_fraction, hidden_width, 3, f"m_{i}_cv2")
            branches.append(y + branches[-1] if self.has_residual else y)
        y = jnp.concatenate(branches, -1)
        return _apply_conv_block(self, y, valid_fraction, self.features, 1, "cv2")


class SpatialPyramidPooling(nn.Module):
    """SPPF: applies three successive 5x5 max pools, and concatenates their input and results.

    Attributes:
        architecture: The detector's hyperparameters, which include the activations.
        dtype: The compute dtype.
    """

    architecture: YoloArchitecture
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, x: Array, valid_fraction: Array | None) -> Array:
        """Map `x` [B, H, W, C] to [B, H, W, C]."""
        branches = [_apply_conv_block(self, x, valid_fraction, x.shape[-1] // 2, 1, "cv1")]
        for _ in range(3):
            y = _mask_padding(branches[-1], valid_fraction, -jnp.inf)
            y = nn.max_pool(y, (5, 1), padding=[(2, 2), (0, 0)])
            branches.append(nn.max_pool(y, (1, 5), padding=[(0, 0), (2, 2)]))
        y = jnp.concatenate(branches, -1)
        return _apply_conv_block(self, y, valid_fraction, x.shape[-1], 1, "cv2")


class DetectionHead(nn.Module):
    """Predicts a box and class scores at each anchor. `YOLOv8` describes the attributes."""

    architecture: YoloArchitecture
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, feature_maps: list[Array], valid_fraction: Array | None) -> Array:
        """Decode `feature_maps`, one [B, H, W, C] per stride, to the result of `YOLOv8`."""
        architecture = self.architecture
        head_dtype = get_accumulation_dtype(self.dtype)

        def apply_branch(x: Array, name: str, width: int, output_count: int) -> Array:
            for i in range(2):
                x = _apply_conv_block(self, x, valid_fraction, width, 3, f"{name}_{i}")
            y = Dense(output_count, dtype=head_dtype, name=f"{name}_head")(x)
            y = _mask_padding(y, valid_fraction, _PADDING_LOGIT)
            return y.reshape(y.shape[0], -1, output_count)

        predictions = []
        for i, (x, stride) in enumerate(zip(feature_maps, STRIDES, strict=True)):
            logits = apply_branch(x, f"cv3_{i}", architecture.class_width, architecture.class_count)
            scores = nn.sigmoid(logits)
            bin_logits = apply_branch(x, f"cv2_{i}", architecture.box_width, 4 * BIN_COUNT)
            bin_logits = bin_logits.reshape(*scores.shape[:2], 4, BIN_COUNT)
            bin_distances = ops.broadcast_channels(jnp.arange(BIN_COUNT), bin_logits)
            distances = (jax.nn.softmax(bin_logits) * bin_distances).sum(-1)  # in grid cells
            left_top, right_bottom = jnp.split(distances, 2, -1)
            cell_y, cell_x = np.indices(x.shape[1:3])
            cell_xy = np.stack([cell_x.ravel(), cell_y.ravel()], -1)
            anchors = (cell_xy[None] + 0.5).astype(x.dtype)  # the centers of the cells
            centers = (anchors + (right_bottom - left_top) / 2) * stride
            sizes = (left_top + right_bottom) * stride
            predictions.append(jnp.concatenate([centers, sizes, scores], -1))
        return jnp.concatenate(predictions, 1)


class YOLOv8(nn.Module):
    """The detector's backbone, neck and head, without non-maximum suppression.

    Attributes:
        architecture: The hyperparameters.
        dtype: The compute dtype, in which matrices are multiplied.
    """

    architecture: YoloArchitecture
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, images: Array, shapes: Array | None = None) -> Array:
        """Predict a box at each anchor.

        Padding is masked before every convolution and pooling, so it does not change the result.
        A few compiled input sizes therefore serve all image sizes.

        Args:
            images: uint8 RGB [B, H, W, 3], where H and W are multiples of 32.
            shapes: The height and width [B, 2] of each image without its bottom and right padding,
                also multiples of 32. None means that there is no padding.

        Returns:
            [B, anchors, 4 + class_count]: center x, center y, width and height in pixels, then
            a score from 0 to 1 for each class.
        """
        padded_shape = np.array([images.shape[1:3]], np.float32)
        valid_fraction = None if shapes is None else jnp.asarray(shapes, jnp.float32) / padded_shape
        widths, depths = self.architecture.widths, self.architecture.depths
        neck_depth = depths[4]

        def downsample(x: Array, features: int, layer_index: int) -> Array:
            return _apply_conv_block(
                self, x, valid_fraction, features, 3, f"layer_{layer_index}", stride=2
            )

        def upsample(x: Array) -> Array:
            return x.repeat(2, 1).repeat(2, 2)

        def merge_features(x: Array, skip: Array, features: int, layer_index: int) -> Array:
            name = f"layer_{layer_index}"
            block = C2f(
                self.architecture,
                features,
                neck_depth,
                has_residual=False,
                dtype=self.dtype,
                name=name,
            )
            return block(jnp.concatenate([x, skip], -1), valid_fraction)

        x = images.astype(get_accumulation_dtype(self.dtype)) / 255.0
        x = downsample(x, widths[0], layer_index=0)
        backbone_features = []  # at strides 4, 8, 16 and 32
        for i, width in enumerate(widths[1:]):
            name = f"layer_{2 * i + 2}"
            block = C2f(
                self.architecture, width, depths[i], has_residual=True, dtype=self.dtype, name=name
            )
            x = block(downsample(x, width, layer_index=2 * i + 1), valid_fraction)
            backbone_features.append(x)

        # The neck. As in the published architecture, p3, p4 and p5 have strides 8, 16 and 32.
        p5 = SpatialPyramidPooling(self.architecture, self.dtype, name="layer_9")(x, valid_fraction)
        p4 = merge_features(upsample(p5), backbone_features[2], widths[3], layer_index=12)
        p3 = merge_features(upsample(p4), backbone_features[1], widths[2], layer_index=15)
        x = downsample(p3, widths[2], layer_index=16)
        p4 = merge_features(x, p4, widths[3], layer_index=18)
        x = downsample(p4, widths[3], layer_index=19)
        p5 = merge_features(x, p5, widths[4], layer_index=21)
        head = DetectionHead(self.architecture, self.dtype, name="layer_22")
        return head([p3, p4, p5], valid_fraction)


def prepare_variables(variables: dict[str, Any], dtype: DType, platform: str) -> dict[str, Any]:
    """Convert each convolution kernel to the form that is fastest for inference.

    Args:
        variables: The variables of a `YOLOv8`.
        dtype: The compute dtype.
        platform: The `platform` of the JAX device that will run the detector.

    Returns:
        `variables` with each "filter" moved from "params" to the collection "prepared".
    """
    params = flatten_dict(variables["params"])
    filter_paths = [path for path in params if path[-1] == "filter"]
    prepared_kernels = {}
    for path in filter_paths:
        stride = 2 if len(path) == 2 else 1  # only the top-level convolutions downsample
        winograd_tile_size = 2 if "/".join(path).startswith(_STRIDE_32_PREFIXES) else 4
        kernel = params.pop(path)
        prepared_kernels[path] = ops.prepare_kernel(
            kernel, stride, winograd_tile_size, dtype, platform
        )
    return variables | {
        "params": unflatten_dict(params),
        "prepared": unflatten_dict(prepared_kernels),
    }
