"""The VGG family: timm's tensor names, inference of the `Spec` from a file, and export.

`Family` and `TorchForm` document the fields of `FAMILY`. Error messages start with a verb ("is VGG
with ..."): the caller prepends the file's path.
"""

from pathlib import Path
from typing import Any

from mivolo_jax.convert.families import library_configs
from mivolo_jax.convert.family import Family, JsonFiles, TorchForm
from mivolo_jax.convert.settings import checks
from mivolo_jax.convert.settings.allow_list import AllowList
from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.name_mapping import LayerPair, NameTable, get_tensor_shape
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.models.vgg import FINAL_GRID_SIZE, VGG, VggArchitecture
from mivolo_jax.spec import Spec

_SUPPORTED_SETTINGS = checks.SupportedSettings(
    activations=("ReLU",),
    poolings=checks.AVERAGE_POOLINGS,
    timm_arguments=AllowList(
        {"output_stride": [32], "conv_layer": ["conv2d"], "norm_layer": []},
        unchecked_names="mlp_ratio",
    ),
)


def _get_convolution_names(architecture: VggArchitecture) -> dict[str, str]:
    """Return the PyTorch name of each convolution, by Flax path."""
    names = {}
    feature_index = 0
    for stage, depth in enumerate(architecture.depths):
        for index in range(depth):
            names[f"conv_{stage}_{index}"] = f"features.{feature_index}"
            feature_index += 2  # the convolution and its ReLU
        feature_index += 1  # the max pooling
    return names


def _build_name_table(spec: Spec) -> NameTable:
    architecture: Any = spec.architecture
    table = NameTable()
    for flax_path, torch_name in _get_convolution_names(architecture).items():
        table.add_tensor(f"{torch_name}.weight", f"{flax_path}/filter", layout="conv")
        table.add_tensor(f"{torch_name}.bias", f"{flax_path}/bias")
        table.layers.append(LayerPair(flax_path, torch_name, channels_first=True))
    # timm implements the two hidden dense layers as a 7 x 7 and a 1 x 1 convolution.
    for index, layout in enumerate(("conv", "pointwise")):
        torch_name, flax_path = f"pre_logits.fc{index + 1}", f"dense_{index}"
        table.add_dense(torch_name, flax_path, layout=layout)
        table.layers.append(LayerPair(flax_path, torch_name, channels_first=True))
    if architecture.outputs:
        table.add_dense("head.fc", "head")
    return table


def _is_vgg_file(file: TensorFile) -> bool:
    tensors = file.tensors
    has_dense_layers = "pre_logits.fc1.weight" in tensors or "classifier.3.weight" in tensors
    return "features.0.weight" in tensors and has_dense_layers


def _group_convolutions_by_stage(tensors: StateDict) -> list[list[int]]:
    """Return each stage's convolutions, as indices in timm's `features` sequence."""
    conv_indices = {int(name.split(".")[1]) for name in tensors if name.startswith("features.")}
    stages: list[list[int]] = []
    for index in sorted(conv_indices):
        # Within a stage, only a ReLU separates two convolutions, so their indices differ by 2.
        if stages and index == stages[-1][-1] + 2:
            stages[-1].append(index)
        else:
            stages.append([index])
    return stages


def _infer_spec(file: TensorFile, hints: Hints) -> Spec:
    tensors = file.tensors
    if "features.1.running_mean" in tensors:
        raise UserError("is VGG with BatchNorm, which is not supported")
    if "pre_logits.fc1.weight" not in tensors:
        raise UserError(
            "is VGG with torchvision's tensor names, which is not supported. Use timm's copy of "
            "the weights, such as timm/vgg16.tv_in1k"
        )
    checks.check_settings(file, _SUPPORTED_SETTINGS)

    def count_output_channels(layer_name: str, rank: int = 4) -> int:
        return get_tensor_shape(tensors, f"{layer_name}.weight", rank)[0]

    stages = _group_convolutions_by_stage(tensors)
    architecture = VggArchitecture(
        depths=tuple(map(len, stages)),
        widths=tuple(count_output_channels(f"features.{stage[0]}") for stage in stages),
        dense_widths=tuple(count_output_channels(f"pre_logits.fc{number}") for number in (1, 2)),
        image_size=FINAL_GRID_SIZE * 2 ** len(stages),
        outputs=count_output_channels("head.fc", rank=2) if "head.fc.weight" in tensors else 0,
    )
    size = checks.validate_input_size(file, architecture.image_size)
    preprocessing = library_configs.infer_timm_preprocessing(file, size, hints)
    return library_configs.build_spec(architecture, preprocessing, file, hints, origin="timm")


def _build_export(spec: Spec, tensors: StateDict) -> tuple[StateDict, JsonFiles]:
    architecture: Any = spec.architecture
    model_name = f"vgg{sum(architecture.depths) + 3}"  # the name counts the 3 dense layers too
    return tensors, library_configs.build_timm_files(spec, model_name, fixed_input_size=False)


def _build_torch_reference(spec: Spec, directory: Path, tensors: StateDict) -> Any:
    """Instantiate timm's class directly, because timm registers only the published variants."""
    architecture: Any = spec.architecture
    layers: list[int | str] = []
    for depth, width in zip(architecture.depths, architecture.widths, strict=True):
        layers += [width] * depth + ["M"]  # "M" is a max pooling layer
    model_class = import_optional("timm.models.vgg", "torch").VGG
    mlp_ratio = architecture.dense_widths[0] / architecture.dense_widths[1]
    module = model_class(layers, architecture.outputs, mlp_ratio=mlp_ratio)
    return library_configs.load_state_dict(module, tensors)


def _list_stages(architecture: VggArchitecture) -> list[tuple[str]]:
    """Group the Flax paths by depth, for layer-wise learning rate decay."""
    return [(path,) for path in (*_get_convolution_names(architecture), "dense_0", "dense_1")]


FAMILY = Family(
    VggArchitecture,
    lambda architecture: VGG,
    variants={"vgg16": VggArchitecture()},
    stages=_list_stages,
    torch=TorchForm(
        recognise=_is_vgg_file,
        identify=_infer_spec,
        name_table=_build_name_table,
        export=_build_export,
        peer=_build_torch_reference,  # builds the PyTorch reference model
    ),
)
