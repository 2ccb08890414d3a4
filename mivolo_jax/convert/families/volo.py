"""The VOLO and MiVOLO family: PyTorch tensor names, inference of the `Spec` from a file, export.

MiVOLO is a VOLO with two inputs ("views"), the face and the body. Each view has a convolutional
stem, and a cross-attention module (the fusion) merges them. The layers after that are the trunk.
The tensor names are those of timm and of the original MiVOLO. `Family` and `TorchForm` document the
fields of `FAMILY`.

Error messages start with a verb ("has no age scale ..."): the caller prepends the file's path.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from mivolo_jax.convert.families import library_configs, volo_settings
from mivolo_jax.convert.family import Family, JsonFiles, TorchForm
from mivolo_jax.convert.settings import checks, declared_settings
from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.name_mapping import (
    LayerPair,
    NameTable,
    count_submodules,
    get_tensor_shape,
)
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.models import pass_through
from mivolo_jax.models.mivolo import MiVOLO
from mivolo_jax.models.resizing import resize_grid
from mivolo_jax.models.volo import CLASS_BLOCK_COUNT, VOLO
from mivolo_jax.spec import (
    GENDERS,
    VARIANTS,
    AgeScale,
    Preprocessing,
    Spec,
    VoloArchitecture,
    make_age_outputs,
)

_PUBLISHED_VARIANTS = {
    name: architecture
    for name, architecture in VARIANTS.items()
    if isinstance(architecture, VoloArchitecture)
}
# The age scale: the settings with which the original MiVOLO converts its age output to years.
_AGE_SCALE_KEYS = ("min_age", "max_age", "avg_age")
# An age model outputs either the age alone, or two gender logits and the age.
_AGE_MODEL_OUTPUT_COUNTS = (1, 3)
_OUTLOOK_WEIGHTS_PER_HEAD = 81  # a 9 x 9 attention matrix for each 3 x 3 window


def build_name_table(spec: Spec) -> NameTable:
    """Return the mapping between PyTorch names and Flax paths for the VOLO or MiVOLO `spec`."""
    architecture: Any = spec.architecture
    table = NameTable()
    if architecture.two_views:
        _add_stem(table, "patch_embed.conv1", "patch_embed.proj1", "stem")
        _add_stem(table, "patch_embed.conv2", "patch_embed.proj2", "body_stem")
        _add_fusion(table)
    else:
        _add_stem(table, "patch_embed.conv", "patch_embed.proj", "stem")

    for index in range(architecture.outlookers):
        torch_name, flax_path = f"network.0.{index}", f"trunk/outlooker_{index}"
        _add_common_block_layers(table, torch_name, flax_path)
        table.add_dense(f"{torch_name}.attn.v", f"{flax_path}/attention/v", has_bias=False)
        table.add_dense(f"{torch_name}.attn.attn", f"{flax_path}/attention/weights")
    table.add_dense("network.1.proj", "trunk/downsample", layout="conv")
    table.layers.append(LayerPair("trunk/downsample", "network.1"))

    table.add_tensor("pos_embed", "trunk/positions")
    block_names = [
        f"network.{stage}.{index}"
        for stage, depth in enumerate(architecture.stages, start=2)
        for index in range(depth)
    ]
    for index, torch_name in enumerate(block_names):
        flax_path = f"trunk/block_{index}"
        _add_common_block_layers(table, torch_name, flax_path)
        kernel_paths = [f"{flax_path}/attention/{projection}/kernel" for projection in "qkv"]
        table.add_tensor(f"{torch_name}.attn.qkv.weight", *kernel_paths, layout="linear")

    table.add_tensor("cls_token", "trunk/class_token")
    for index in range(CLASS_BLOCK_COUNT):
        torch_name, flax_path = f"post_network.{index}", f"trunk/class_block_{index}"
        _add_common_block_layers(table, torch_name, flax_path)
        table.add_dense(f"{torch_name}.attn.q", f"{flax_path}/attention/q", has_bias=False)
        table.add_tensor(
            f"{torch_name}.attn.kv.weight",
            f"{flax_path}/attention/k",
            f"{flax_path}/attention/v",
            layout="linear",
        )
    table.add_norm("norm", "trunk/norm")
    table.layers.append(LayerPair("trunk/norm", "norm"))
    if architecture.outputs:
        table.add_dense("head", "trunk/head")
        table.add_dense("aux_head", "trunk/aux_head")
    return table


def _add_stem(table: NameTable, sequential_name: str, projection_name: str, flax_path: str) -> None:
    for index in range(3):  # the nn.Sequential repeats (convolution, BatchNorm, ReLU) 3 times
        conv_name, norm_name = (
            f"{sequential_name}.{3 * index}",
            f"{sequential_name}.{3 * index + 1}",
        )
        table.add_conv_norm(conv_name, norm_name, f"{flax_path}/conv_{index}")
        table.layers.append(LayerPair(f"{flax_path}/conv_{index}", norm_name, channels_first=True))
    table.add_dense(projection_name, f"{flax_path}/projection", layout="conv")
    table.layers.append(LayerPair(flax_path, projection_name, channels_first=True))


def _add_fusion(table: NameTable) -> None:
    for name, view in (("qkv_f", "face"), ("qkv_p", "body")):
        kernel_paths = [f"fusion/{view}_{projection}/kernel" for projection in "qkv"]
        table.add_tensor(f"patch_embed.map.{name}.weight", *kernel_paths, layout="pointwise")
    # "rows" and "columns" are the embeddings of the row and column offset between two tokens.
    table.add_tensor("patch_embed.map.pos_embed.height_rel", "fusion/rows")
    table.add_tensor("patch_embed.map.pos_embed.width_rel", "fusion/columns")
    table.add_norm("patch_embed.map.norm", "fusion/norm", layout="feature_map")
    table.add_mlp("patch_embed.map.mlp", "fusion/mlp", layout="pointwise")
    table.layers += [
        LayerPair("fusion/norm", "patch_embed.map.norm", channels_first=True),
        LayerPair("fusion", "patch_embed", channels_first=True),
    ]


def _add_common_block_layers(table: NameTable, torch_name: str, flax_path: str) -> None:
    """Map the layers that Outlooker, transformer and class attention blocks all have."""
    for norm in ("norm1", "norm2"):
        table.add_norm(f"{torch_name}.{norm}", f"{flax_path}/{norm}")
    table.add_dense(f"{torch_name}.attn.proj", f"{flax_path}/attention/out")
    table.add_mlp(f"{torch_name}.mlp", f"{flax_path}/mlp")
    table.layers += [
        LayerPair(f"{flax_path}/attention", f"{torch_name}.attn"),
        LayerPair(flax_path, torch_name),
    ]


def find_variant_name(architecture: VoloArchitecture) -> str | None:
    """Return "d1" to "d5" if `architecture` has that variant's depths and widths, else None."""
    fields = ("outlookers", "stages", "widths", "heads", "mlp_ratio", "stem_width")
    for name, variant in _PUBLISHED_VARIANTS.items():
        if all(getattr(variant, field) == getattr(architecture, field) for field in fields):
            return name
    return None


def _is_volo_file(file: TensorFile) -> bool:
    return any(name.startswith("post_network.") for name in file.tensors)


def _infer_architecture(file: TensorFile, hints: Hints) -> VoloArchitecture:
    tensors = file.tensors
    has_two_views = any(name.startswith("patch_embed.conv1.") for name in tensors)
    projection_name = "patch_embed.proj1.weight" if has_two_views else "patch_embed.proj.weight"
    outlooker_width, stem_width, _, _ = get_tensor_shape(tensors, projection_name, rank=4)
    _, grid_size, _, transformer_width = get_tensor_shape(tensors, "pos_embed", rank=4)
    widths = (outlooker_width, transformer_width)

    # The transformer's head count cannot be inferred from the tensor shapes.
    published_head_count = next(
        (variant.heads[1] for variant in _PUBLISHED_VARIANTS.values() if variant.widths == widths),
        None,
    )
    transformer_head_count = (
        declared_settings.get_head_count(file) or hints.heads or published_head_count
    )
    if not transformer_head_count:
        raise UserError(
            f"has the widths {widths}, which match no published variant, so the number of "
            "attention heads in its transformer is unknown. Pass heads=N to mj.load, or run "
            "`mivolo convert --heads N`"
        )
    outlook_weight_count, _ = get_tensor_shape(tensors, "network.0.0.attn.attn.weight", rank=2)
    outlooker_head_count = max(outlook_weight_count // _OUTLOOK_WEIGHTS_PER_HEAD, 1)
    mlp_width, _ = get_tensor_shape(tensors, "network.0.0.mlp.fc1.weight", rank=2)
    # Stage 0 contains the Outlookers, and stage 1 is the downsampling layer.
    transformer_stages = range(2, count_submodules(tensors, "network."))
    has_head = any("head." in name for name in tensors)
    return VoloArchitecture(
        outlookers=count_submodules(tensors, "network.0."),
        stages=tuple(
            count_submodules(tensors, f"network.{stage}.") for stage in transformer_stages
        ),
        widths=widths,
        heads=(outlooker_head_count, transformer_head_count),
        mlp_ratio=mlp_width // outlooker_width,
        stem_width=stem_width,
        image_size=16 * grid_size,  # the transformer has one token per 16 x 16 pixels
        outputs=get_tensor_shape(tensors, "head.weight", rank=2)[0] if has_head else 0,
        two_views=has_two_views,
    )


def _parse_age_scale(settings: Mapping[str, Any]) -> AgeScale:
    missing_keys = [
        key for key in _AGE_SCALE_KEYS if not isinstance(settings.get(key), int | float)
    ]
    if missing_keys:
        raise UserError(
            f"has no age scale ({', '.join(missing_keys)}), which is required to convert its "
            "output to years. Pass age_scale=(MIN, MAX, AVG) to mj.load, or run `mivolo convert "
            "--age-scale MIN MAX AVG`. If the outputs are classes, pass classifier=True or "
            "--classifier instead"
        )
    return AgeScale(*(float(settings[key]) for key in _AGE_SCALE_KEYS))


def infer_spec(file: TensorFile, hints: Hints) -> Spec:
    """Infer the spec of a VOLO or MiVOLO model from its tensor shapes and settings.

    Args:
        file: The weights file.
        hints: The settings that the user supplies because the file may not store them.

    Returns:
        The spec of an age model, a classifier, or a backbone with no head.

    Raises:
        UserError: If the variant is not supported, or a required hint is missing.
    """
    architecture = _infer_architecture(file, hints)
    checks.check_settings(file, volo_settings.get_supported_settings(architecture))
    checks.validate_input_size(file, architecture.image_size)
    is_timm_model = "pretrained_cfg" in file.settings
    is_age_model = (
        any(key in file.settings for key in _AGE_SCALE_KEYS)
        or architecture.two_views
        or (architecture.outputs in _AGE_MODEL_OUTPUT_COUNTS and not is_timm_model)
    )
    if is_age_model and not hints.classifier:
        return _build_age_spec(architecture, file, hints)
    preprocessing = library_configs.infer_timm_preprocessing(
        file,
        architecture.image_size,
        hints,
        crop_pct=_get_published_crop_fraction(architecture),
        interpolation="bicubic",
    )
    return library_configs.build_spec(architecture, preprocessing, file, hints)


def _build_age_spec(architecture: VoloArchitecture, file: TensorFile, hints: Hints) -> Spec:
    if architecture.outputs not in _AGE_MODEL_OUTPUT_COUNTS:
        raise UserError(f"has {architecture.outputs} outputs; expected 1 or 3 for an age model")
    volo_settings.check_age_settings(file, architecture)
    gender_by_index = file.settings.get("gender_id2label") or dict(enumerate(GENDERS))
    genders = tuple(str(gender_by_index[index]).lower() for index in sorted(gender_by_index))
    if genders != GENDERS:
        raise UserError(f"has gender_id2label={gender_by_index}; expected male then female")
    # Age models always letterbox, so only the normalization comes from timm's settings.
    size = architecture.image_size
    timm_preprocessing = library_configs.infer_timm_preprocessing(file, size, hints)
    preprocessing = Preprocessing(size, mean=timm_preprocessing.mean, std=timm_preprocessing.std)
    has_gender = architecture.outputs == 3
    outputs = make_age_outputs(_parse_age_scale(file.settings), has_gender)
    return Spec(architecture, preprocessing, outputs)


def _get_published_crop_fraction(architecture: VoloArchitecture) -> float:
    """Return the `crop_pct` of timm's pretrained weights for this variant and resolution."""
    size = architecture.image_size
    if (find_variant_name(architecture), size) in (("d1", 384), ("d2", 384), ("d3", 448)):
        return 1.0
    return 1.15 if size in (448, 512) else 0.96


def _build_export(spec: Spec, tensors: StateDict) -> tuple[StateDict, JsonFiles]:
    """Export an age model in the hub format of MiVOLO v2, and any other model in timm's."""
    architecture: Any = spec.architecture
    variant_name = find_variant_name(architecture) or "custom"
    if not spec.age_scale:
        # timm reads the input size from the config, so the name ends in 224 for every size.
        return tensors, library_configs.build_timm_files(spec, f"volo_{variant_name}_224")
    config = library_configs.build_age_settings(spec) | {
        "model_type": "mivolo",
        "model_name": f"mivolo_{variant_name}_{architecture.image_size}",
        "input_size": architecture.image_size,
        "in_chans": 3 * len(spec.views),
        "num_classes": architecture.outputs,
        "only_age": architecture.outputs == 1,
        "gender_id2label": dict(enumerate(GENDERS)),
    }
    prefixed_tensors = {f"mivolo.model.{name}": tensor for name, tensor in tensors.items()}
    return prefixed_tensors, {"config.json": config}


def _build_torch_reference(spec: Spec, directory: Path, tensors: StateDict) -> Any:
    torch_mivolo = import_optional("mivolo_jax.convert.torch_mivolo", "torch")
    return library_configs.load_state_dict(torch_mivolo.build(spec.architecture), tensors)


def _resize_variable(path: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate a variable whose shape depends on the input size.

    These are the position embedding, and the fusion's LayerNorm and row and column embeddings.
    """
    array = jnp.asarray(value)
    if path.endswith(("/rows", "/columns")):
        return np.asarray(resize_grid(array[:, None], shape[0], 1, "linear")[:, 0])
    method = "cubic" if path.endswith("/positions") else "linear"
    grid = resize_grid(array.reshape(array.shape[-3:]), shape[-3], shape[-2], method)
    return np.asarray(grid).reshape(shape)


def _list_stages(architecture: VoloArchitecture) -> list[tuple[str, ...]]:
    """Group the Flax paths by depth, for layer-wise learning rate decay."""
    return [
        ("stem", "body_stem", "fusion"),
        *((f"trunk/outlooker_{index}",) for index in range(architecture.outlookers)),
        ("trunk/downsample", "trunk/positions"),
        *((f"trunk/block_{index}",) for index in range(sum(architecture.stages))),
        ("trunk/class_token", "trunk/class_block_*"),
    ]


FAMILY = Family(
    VoloArchitecture,
    lambda architecture: MiVOLO if architecture.two_views else VOLO,
    heads=lambda architecture: ("trunk/head", "trunk/aux_head"),
    variants=_PUBLISHED_VARIANTS,
    stages=_list_stages,
    resize=_resize_variable,
    stand_ins={"body_stem": "stem"},  # fine-tuning a VOLO as MiVOLO copies its stem for the body
    # After that copy, initialize the fusion so that the face-only predictions are preserved.
    connect=pass_through.initialize_pass_through,
    torch=TorchForm(
        recognise=_is_volo_file,
        identify=infer_spec,
        name_table=build_name_table,
        export=_build_export,
        peer=_build_torch_reference,  # builds the PyTorch reference model
    ),
)
