"""The ResNet family: its PyTorch tensor names, inference of its `Spec` from a file, and export.

`Spec.origin` is "timm" for the tensor names of timm and torchvision, and "resnet" for those of
transformers. `Family` and `TorchForm` document the fields of `FAMILY`.

Error messages start with a verb ("is the variant ..."): the caller prepends the file's path.
"""

import re
from pathlib import Path
from typing import Any

from mivolo_jax.convert.families import library_configs
from mivolo_jax.convert.family import Family, JsonFiles, TorchForm
from mivolo_jax.convert.settings import checks, declared_settings
from mivolo_jax.convert.settings.allow_list import AllowList
from mivolo_jax.convert.weight_files import processors
from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.name_mapping import (
    LayerPair,
    NameTable,
    count_submodules,
    get_tensor_shape,
)
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.errors import UserError
from mivolo_jax.models.resnet import ResNet, ResNetArchitecture
from mivolo_jax.spec import Spec

# The `NameTable` uses timm's names. These (pattern, replacement) rules convert transformers' names.
_TRANSFORMERS_TO_TIMM = [
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
    (r"^classifier\.1", "fc"),
]
_TIMM_TO_TRANSFORMERS = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d+)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"\.conv(\d)", lambda match: f".layer.{int(match[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda match: f".layer.{int(match[1]) - 1}.normalization"),
    (r"\.downsample\.0", ".shortcut.convolution"),
    (r"\.downsample\.1", ".shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


def _apply_rename_rules(name: str, rules: list[Any]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _to_table_names(file: TensorFile) -> StateDict:
    """Return the tensors of `file` under timm's names, which the `NameTable` uses."""
    return {
        _apply_rename_rules(name, _TRANSFORMERS_TO_TIMM): tensor
        for name, tensor in file.tensors.items()
    }


def _to_file_names(spec: Spec, tensors: StateDict) -> StateDict:
    """Rename `tensors` from timm's names to the names of the library that `spec` came from."""
    if spec.origin != "resnet":
        return tensors
    backbone_prefix = "resnet." if spec.outputs else ""
    renamed_tensors = {}
    for name, tensor in tensors.items():
        prefix = "" if name.startswith("fc.") else backbone_prefix
        renamed_tensors[prefix + _apply_rename_rules(name, _TIMM_TO_TRANSFORMERS)] = tensor
    return renamed_tensors


def _build_name_table(spec: Spec) -> NameTable:
    architecture: Any = spec.architecture
    table = NameTable()
    table.add_conv_norm("conv1", "bn1", "stem")
    table.layers.append(LayerPair("stem", "bn1", channels_first=True))
    convs_per_block = 3 if architecture.inner_widths else 2  # a bottleneck or a basic block
    for stage, depth in enumerate(architecture.depths):
        for block in range(depth):
            torch_name, flax_path = f"layer{stage + 1}.{block}", f"block_{stage}_{block}"
            for index in range(convs_per_block):
                table.add_conv_norm(
                    f"{torch_name}.conv{index + 1}",
                    f"{torch_name}.bn{index + 1}",
                    f"{flax_path}/conv_{index}",
                )
            if architecture.has_projection(stage, block):
                table.add_conv_norm(
                    f"{torch_name}.downsample.0",
                    f"{torch_name}.downsample.1",
                    f"{flax_path}/shortcut",
                )
            table.layers.append(LayerPair(flax_path, torch_name, channels_first=True))
    if architecture.outputs:
        table.add_dense("fc", "head")
    return table


def _is_resnet_file(file: TensorFile) -> bool:
    return {"conv1.weight", "layer1.0.bn1.running_mean"} <= _to_table_names(file).keys()


def _infer_spec(file: TensorFile, hints: Hints) -> Spec:
    tensors = _to_table_names(file)
    model_name = declared_settings.get_model_name(file)
    if model_name and not re.fullmatch(r"(wide_)?resnet\d+(_2)?", model_name):
        raise UserError(
            f"is the variant {model_name!r} of ResNet, which is not supported. Supported variants "
            "have names like resnet50 or wide_resnet50_2"
        )
    origin = "timm" if "conv1.weight" in file.tensors else "resnet"
    stage_numbers = range(1, count_submodules(tensors, "layer") + 1)
    is_bottleneck = "layer1.0.conv3.weight" in tensors

    def get_stage_widths(conv_name: str) -> tuple[int, ...]:
        names = [f"layer{number}.0.{conv_name}.weight" for number in stage_numbers]
        return tuple(get_tensor_shape(tensors, name, rank=4)[0] for name in names)

    if file.processor:
        preprocessing = processors.from_transformers(file.processor, default_processor="ConvNext")
    else:
        size, _ = declared_settings.get_input_size(file, default_size=224, accepts_any_size=True)
        defaults = {"interpolation": "bicubic"} if origin == "resnet" else {}
        preprocessing = library_configs.infer_timm_preprocessing(file, size, hints, **defaults)
    architecture = ResNetArchitecture(
        depths=tuple(count_submodules(tensors, f"layer{number}.") for number in stage_numbers),
        widths=get_stage_widths("conv3" if is_bottleneck else "conv2"),
        inner_widths=get_stage_widths("conv1") if is_bottleneck else (),
        stem_width=get_tensor_shape(tensors, "conv1.weight", rank=4)[0],
        image_size=preprocessing.size,
        outputs=get_tensor_shape(tensors, "fc.weight", rank=2)[0] if "fc.weight" in tensors else 0,
    )
    checks.check_settings(file, _get_supported_settings(architecture))
    return library_configs.build_spec(architecture, preprocessing, file, hints, origin)


def _get_supported_settings(architecture: ResNetArchitecture) -> checks.SupportedSettings:
    timm_arguments = AllowList(
        {
            "output_stride": [32],
            "cardinality": [1],
            "stem_type": [""],
            "replace_stem_pool": [False],
            "avg_down": [False],
            "norm_layer": ["batchnorm2d", "batchnorm"],
            "aa_layer": [],
        },
        unchecked_names="block layers channels base_width stem_width block_reduce_first "
        "down_kernel_size zero_init_last",
    )
    transformers_config = AllowList(
        {
            "model_type": ["resnet"],
            "depths": [architecture.depths],
            "downsample_in_first_stage": [False],
            "downsample_in_bottleneck": [False],
        },
        unchecked_names="hidden_act num_channels embedding_size hidden_sizes layer_type image_size",
    )
    return checks.SupportedSettings(
        activations=("ReLU",),
        poolings=checks.AVERAGE_POOLINGS,
        timm_arguments=timm_arguments,
        transformers_config=transformers_config,
    )


def _build_export(spec: Spec, tensors: StateDict) -> tuple[StateDict, JsonFiles]:
    architecture: Any = spec.architecture
    if spec.origin == "resnet":
        class_name = "ResNetForImageClassification" if architecture.outputs else "ResNetModel"
        config = {
            "model_type": "resnet",
            "architectures": [class_name],
            "layer_type": "bottleneck" if architecture.inner_widths else "basic",
            "depths": architecture.depths,
            "hidden_sizes": architecture.widths,
            "embedding_size": architecture.stem_width,
        }
        return tensors, library_configs.build_transformers_files(spec, config, processor_name="Bit")

    # The model name selects the block type, and the arguments override the depths and widths.
    model_name = "resnet18"
    model_arguments = {"layers": architecture.depths, "channels": architecture.widths}
    if architecture.inner_widths:
        model_name = "resnet50"
        # timm's bottleneck has the output width 4 * channels, and the inner width
        # channels * base_width / 64.
        channels = [width // 4 for width in architecture.widths]
        base_width = 64 * architecture.inner_widths[0] // channels[0]
        model_arguments |= {"channels": channels, "base_width": base_width}
    return tensors, library_configs.build_timm_files(
        spec, model_name, fixed_input_size=False, **model_arguments
    )


def _build_torch_reference(spec: Spec, directory: Path, tensors: StateDict) -> Any:
    return library_configs.load_torch_model(directory, has_head=bool(spec.outputs))


def _list_stages(architecture: ResNetArchitecture) -> list[tuple[str]]:
    """Group the Flax paths by depth, for layer-wise learning rate decay."""
    blocks = [
        (f"block_{stage}_{block}",)
        for stage, depth in enumerate(architecture.depths)
        for block in range(depth)
    ]
    return [("stem",), *blocks]


FAMILY = Family(
    ResNetArchitecture,
    lambda architecture: ResNet,
    variants={"resnet50": ResNetArchitecture()},
    stages=_list_stages,
    torch=TorchForm(
        recognise=_is_resnet_file,
        identify=_infer_spec,
        name_table=_build_name_table,
        export=_build_export,
        peer=_build_torch_reference,  # builds the PyTorch reference model
        table_names=_to_table_names,
        file_names=_to_file_names,
        table_name=lambda spec, name: _apply_rename_rules(name, _TRANSFORMERS_TO_TIMM),
    ),
)
