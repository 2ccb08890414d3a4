"""The settings of an Ultralytics file, which are attributes of its pickled layers.

Ultralytics runs those layers, and does not rebuild them from the YAML description in the file. The
image size is the only training argument that affects prediction. Class and attribute names such as
C2f, SPPF and `cv4` are those of Ultralytics.

Error messages start with a verb ("is a variant with ..."): the caller prepends the file's path.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from mivolo_jax.convert.settings.allow_list import AllowList, format_setting
from mivolo_jax.convert.weight_files import saved_objects
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.errors import UserError
from mivolo_jax.models import yolo
from mivolo_jax.models.yolo import Activation, YoloArchitecture

_MAX_IMAGE_SIZE = 4096
_BACKBONE_LAYER_COUNT = 10
# The class of each top-level layer before the head.
_LAYER_CLASSES = (
    *("Conv", "Conv", "C2f", "Conv", "C2f", "Conv", "C2f", "Conv", "C2f", "SPPF"),
    *("Upsample", "Concat", "C2f", "Upsample", "Concat", "C2f"),
    *("Conv", "Concat", "C2f", "Conv", "Concat", "C2f"),
)
_HEAD_INDEX = len(_LAYER_CLASSES)
_HEAD_CLASSES = ("Detect", "Pose", "Segment")
_CONTAINER_CLASSES = ("Sequential", "ModuleList")
# The input layer indices of each layer that has several inputs. -1 is the preceding layer.
_INPUTS_BY_LAYER = {11: [-1, 6], 14: [-1, 4], 17: [-1, 12], 20: [-1, 9], 22: [15, 18, 21]}
# The head's branches for landmarks and masks, which do not affect the boxes.
_UNUSED_BRANCHES = ("cv4", "proto")
# Layer metadata: `i` (index), `f` (inputs), `type`, `np` (parameter count) and `c` (hidden width).
_METADATA_ALLOW_LIST = AllowList(unchecked_names="training inplace i f type np c")
_ALLOW_LIST_BY_CLASS = {
    "Conv": AllowList(),
    "C2f": AllowList(),
    "SPPF": AllowList({"n": [3], "add": [False]}),  # 3 poolings and no residual connection
    "Concat": AllowList({"d": [1]}),  # along the channel axis
    "Upsample": AllowList(
        {"mode": ["nearest"], "scale_factor": [2], "size": []},
        unchecked_names="name align_corners recompute_scale_factor",
    ),
    "MaxPool2d": AllowList(
        {"kernel_size": [5], "stride": [1], "padding": [2], "dilation": [1]},
        unchecked_names="return_indices ceil_mode",
    ),
    "BatchNorm2d": AllowList(
        {"eps": [yolo.BATCH_NORM_EPSILON], "track_running_stats": [True]},
        unchecked_names="num_features momentum affine",
    ),
    "DFL": AllowList({"c1": [yolo.BIN_COUNT]}),  # decodes a box distance from its bins
}
# The head's other attributes are caches, export options, or sizes that the tensors imply.
_HEAD_ALLOW_LIST = AllowList({"stride": [yolo.STRIDES], "end2end": [False]}, unchecked_names="*")
# The name of the numeric argument of each activation class that has one.
_ACTIVATION_ARGUMENTS = {"LeakyReLU": "negative_slope", "ELU": "alpha"}


def apply_settings(architecture: YoloArchitecture, file: TensorFile) -> YoloArchitecture:
    """Apply the activations and the image size of a file, and check its other settings.

    Args:
        architecture: The architecture that the file's tensors imply.
        file: A file with a pickled Ultralytics model.

    Returns:
        `architecture` with the file's settings.

    Raises:
        UserError: If a layer or one of its settings is not supported.
    """
    layers = saved_objects.get_attributes(file.module).get("_modules", {}).get("model")
    activations = []
    for name, layer in saved_objects.iterate_modules(layers):
        index_text, *submodule_path = name.split(".")
        if not name or (submodule_path and submodule_path[0] in _UNUSED_BRANCHES):
            continue
        location = f"its layer model.{name}"
        if submodule_path and submodule_path[-1] == "act":
            activation = _parse_activation(layer, location)
            flax_path = f"layer_{index_text}/{'_'.join(submodule_path[:-1])}".removesuffix("/")
            if activation != Activation():  # the architecture lists only non-default activations
                activations.append((flax_path, activation))
        else:
            _check_layer(layer, index_text, submodule_path, location)
    bin_values = file.tensors.get(f"{_HEAD_INDEX}.dfl.conv.weight")
    expected_bin_values = np.arange(yolo.BIN_COUNT)
    if bin_values is not None and not np.array_equal(bin_values.reshape(-1), expected_bin_values):
        raise UserError("has a dfl.conv.weight that is not the constant 0 to 15")
    image_size = _parse_image_size(file.settings.get("args", {}).get("imgsz"))
    return dataclasses.replace(
        architecture,
        activations=tuple(activations),
        image_size=image_size or architecture.image_size,
    )


def _parse_activation(layer: Any, location: str) -> Activation:
    class_name = saved_objects.get_class_name(layer)
    if class_name not in yolo.ACTIVATIONS:
        raise UserError(
            f"has the activation {class_name} as {location}, which is not supported. Supported "
            f"activations: {', '.join(yolo.ACTIVATIONS)}"
        )
    settings = saved_objects.get_layer_settings(layer)
    AllowList({"approximate": ["none"]}).check_values(settings, location)
    if class_name not in _ACTIVATION_ARGUMENTS:
        return Activation(class_name)
    argument_name = _ACTIVATION_ARGUMENTS[class_name]
    value = settings.get(argument_name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise UserError(
            f"has {format_setting(argument_name, value)} in {location}; expected a number"
        )
    return Activation(class_name, (float(value),))


def _check_layer(layer: Any, index_text: str, submodule_path: list[str], location: str) -> None:
    """Check the submodule at `submodule_path` of the top-level layer `index_text`."""
    class_name = saved_objects.get_class_name(layer)
    settings = saved_objects.get_layer_settings(layer)
    if not index_text.isdecimal() or int(index_text) > _HEAD_INDEX:
        raise UserError(f"has {class_name} as {location}, which YOLOv8 does not have")
    layer_index = int(index_text)
    if not submodule_path:
        is_head = layer_index == _HEAD_INDEX
        expected_classes = _HEAD_CLASSES if is_head else (_LAYER_CLASSES[layer_index],)
        if class_name not in expected_classes:
            raise UserError(
                f"is a variant with {class_name} as {location}, which is not supported; expected "
                f"{' or '.join(expected_classes)}"
            )
        input_indices = _INPUTS_BY_LAYER.get(layer_index, -1)
        AllowList({"f": [input_indices]}).check_values(settings, location)

    if class_name == "Conv2d":
        # Only the top-level Conv blocks downsample.
        stride = 2 if submodule_path == ["conv"] else 1
        kernel_size = settings.get("kernel_size")
        supported_values: dict[str, list[Any]] = {
            "stride": [stride],
            "padding": [0 if kernel_size == [1, 1] else 1],
            "dilation": [1],
            "padding_mode": ["zeros"],
        }
        allow_list = AllowList(
            supported_values,
            unchecked_names="*_channels kernel_size groups transposed output_padding",
        )
    elif class_name == "Bottleneck":  # `add` enables the residual connection
        allow_list = AllowList({"add": [layer_index < _BACKBONE_LAYER_COUNT]})
    elif class_name in _HEAD_CLASSES:
        allow_list = _HEAD_ALLOW_LIST
    elif class_name in (*_ALLOW_LIST_BY_CLASS, *_CONTAINER_CLASSES):
        allow_list = _ALLOW_LIST_BY_CLASS.get(class_name, AllowList())
    else:
        raise UserError(f"is a variant with {class_name} as {location}, which is not supported")
    allow_list.check_values(settings, location)
    if unknown_names := (allow_list | _METADATA_ALLOW_LIST).find_unknown_names(settings):
        name = unknown_names[0]
        raise UserError(
            f"is a variant with {format_setting(name, settings[name])} in {location}, which is not "
            "supported"
        )


def _parse_image_size(value: Any) -> int | None:
    """Return the training argument `imgsz`, rounded up to a multiple of the largest stride."""
    if value is None:
        return None
    sides = value if isinstance(value, list) else [value]
    if not sides or not all(type(side) is int and 0 < side <= _MAX_IMAGE_SIZE for side in sides):
        raise UserError(
            f"has {format_setting('imgsz', value)}; expected 1 to {_MAX_IMAGE_SIZE} pixels"
        )
    return math.ceil(max(sides) / yolo.STRIDES[-1]) * yolo.STRIDES[-1]
