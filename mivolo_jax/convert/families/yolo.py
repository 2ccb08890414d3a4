"""Converting an Ultralytics YOLOv8 detector: its tensor names, architecture and class names."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from mivolo_jax.convert.families import yolo_settings
from mivolo_jax.convert.weight_files import saved_objects
from mivolo_jax.convert.weight_files.name_mapping import (
    NameTable,
    count_submodules,
    get_tensor_shape,
)
from mivolo_jax.convert.weight_files.tensor_files import StateDict, read_tensor_file
from mivolo_jax.errors import UserError
from mivolo_jax.models.yolo import YoloArchitecture, YOLOv8

# Indices in Ultralytics' sequence of layers. C2f is YOLOv8's block of stacked bottlenecks, and SPPF
# is its spatial pyramid pooling block.
_BACKBONE_CONV_INDICES = (0, 1, 3, 5, 7)
_BACKBONE_C2F_INDICES = (2, 4, 6, 8)
_SPPF_INDEX = 9
_NECK_CONV_INDICES = (16, 19)
_NECK_C2F_INDICES = (12, 15, 18, 21)
_HEAD_INDEX = 22
# Tensors of the head that the Flax model does not need: `dfl` has the constant values 0 to 15 of
# the box distance bins, and `cv4` and `proto` predict landmarks or masks.
_UNUSED_TENSOR_PATTERN = r"model\.22\.(dfl\.conv\.weight|cv4\..*|proto\..*)"
_VERSION_BY_HEAD_INDEX = {"23": "YOLOv10, YOLO11 or later", "24": "YOLOv5"}


def _build_name_table(architecture: YoloArchitecture) -> NameTable:
    table = NameTable(passthrough_pattern=_UNUSED_TENSOR_PATTERN)

    def add_conv_block(layer_index: int, submodule: str = "") -> None:
        torch_name, flax_path = f"model.{layer_index}", f"layer_{layer_index}"
        if submodule:
            torch_name += f".{submodule}"
            flax_path += f"/{submodule.replace('.', '_')}"
        table.add_conv_norm(f"{torch_name}.conv", f"{torch_name}.bn", flax_path)

    for layer_index in (*_BACKBONE_CONV_INDICES, *_NECK_CONV_INDICES):
        add_conv_block(layer_index)
    # `depths` has one entry per backbone stage, then one for all C2f blocks of the neck.
    bottleneck_counts = dict(zip(_BACKBONE_C2F_INDICES, architecture.depths[:4], strict=True))
    bottleneck_counts |= dict.fromkeys(_NECK_C2F_INDICES, architecture.depths[4])
    bottleneck_counts[_SPPF_INDEX] = 0
    for layer_index, bottleneck_count in bottleneck_counts.items():
        add_conv_block(layer_index, "cv1")
        add_conv_block(layer_index, "cv2")
        for index in range(bottleneck_count):
            add_conv_block(layer_index, f"m.{index}.cv1")
            add_conv_block(layer_index, f"m.{index}.cv2")
    for branch in ("cv2", "cv3"):  # the boxes and the class scores
        for level in range(3):  # the three feature map resolutions
            add_conv_block(_HEAD_INDEX, f"{branch}.{level}.0")
            add_conv_block(_HEAD_INDEX, f"{branch}.{level}.1")
            table.add_dense(
                f"model.{_HEAD_INDEX}.{branch}.{level}.2",
                f"layer_{_HEAD_INDEX}/{branch}_{level}_head",
                layout="pointwise",
            )
    return table


def convert_tensors(tensors: StateDict) -> tuple[YoloArchitecture, dict[str, Any]]:
    """Convert a YOLOv8 state dict.

    Args:
        tensors: Arrays under Ultralytics' names, which start with "model.".

    Returns:
        The architecture that the tensor shapes imply, and the float32 variables for `YOLOv8`.
    """

    def count_output_channels(conv_name: str) -> int:
        return get_tensor_shape(tensors, f"model.{conv_name}.weight", rank=4)[0]

    c2f_indices = (*_BACKBONE_C2F_INDICES, _NECK_C2F_INDICES[0])
    widths = tuple(
        count_output_channels(f"{layer_index}.conv") for layer_index in _BACKBONE_CONV_INDICES
    )
    depths = tuple(
        count_submodules(tensors, f"model.{layer_index}.m.") for layer_index in c2f_indices
    )
    box_width = count_output_channels(f"{_HEAD_INDEX}.cv2.0.0.conv")
    class_width = count_output_channels(f"{_HEAD_INDEX}.cv3.0.0.conv")
    class_count = count_output_channels(f"{_HEAD_INDEX}.cv3.0.2")
    architecture = YoloArchitecture(widths, depths, box_width, class_width, class_count)
    abstract_variables = jax.eval_shape(
        lambda images: YOLOv8(architecture).init(jax.random.key(0), images),
        jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.uint8),
    )
    variables, _ = _build_name_table(architecture).to_flax(tensors, abstract_variables)
    return architecture, variables


def read_detector(path: Path) -> tuple[YoloArchitecture, dict[str, Any], list[str]]:
    """Read a YOLOv8 detector.

    Args:
        path: An Ultralytics `.pt` file.

    Returns:
        The architecture, the variables, and the lowercase class names in index order.

    Raises:
        UserError: If the file is not a YOLOv8 detector with axis-aligned boxes and class names,
            or one of its layers has an unsupported setting.
    """
    file = read_tensor_file(path)
    # Restore Ultralytics' common prefix, which `read_tensor_file` strips.
    tensors = {f"model.{name}": tensor for name, tensor in file.tensors.items()}
    # `cv3.0.2` is the class prediction layer of the head, whose index differs between versions.
    head_index = next((name.split(".")[1] for name in tensors if ".cv3.0.2." in name), None)
    if head_index is not None and head_index != str(_HEAD_INDEX):
        version = _VERSION_BY_HEAD_INDEX.get(head_index, "another YOLO version")
        raise UserError(f"{path} is {version}, which is not supported. Use a YOLOv8 file.")
    if len(tensors.get(f"model.{_HEAD_INDEX}.cv4.0.2.bias", ())) == 1:  # one angle per box
        raise UserError(f"{path} is YOLOv8 with oriented boxes, which is not supported.")
    try:
        architecture, variables = convert_tensors(tensors)
    except UserError as error:
        raise UserError(f"{path} is not a YOLOv8 detector: it {error}.") from error
    model_attributes = saved_objects.get_attributes(file.module)
    class_names = saved_objects.to_plain_data(model_attributes.get("names"))
    if isinstance(class_names, dict):
        class_names = [class_names.get(index) for index in range(len(class_names))]
    if not isinstance(class_names, list) or len(class_names) != architecture.class_count:
        raise UserError(
            f"{path} does not name its {architecture.class_count} classes. Use the complete "
            "Ultralytics .pt file, not only its state dict."
        )
    try:
        architecture = yolo_settings.apply_settings(architecture, file)
    except UserError as error:
        raise UserError(f"{path} {error}.") from error
    return architecture, variables, [str(name).lower() for name in class_names]
