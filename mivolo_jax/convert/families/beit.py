"""The BEiT, ViT and DINOv2 family: inferring a `Spec` from a weights file, and exporting configs.

An `origin` identifies the tensor naming scheme of a file: "timm" (timm's BEiT), "timm_vit", or a
transformers model type. `Family` and `TorchForm` document the fields of `FAMILY`.
"Table names" are the tensor names in the family's `NameTable`, which maps them to Flax paths.

Error messages about a file start with a verb ("is the variant ..."): the caller prepends its path.
"""

import math
import re
from typing import Any

from mivolo_jax.convert.families import beit_names, beit_reference, beit_settings, library_configs
from mivolo_jax.convert.family import Family, JsonFiles, TorchForm
from mivolo_jax.convert.settings import checks, declared_settings
from mivolo_jax.convert.weight_files import processors
from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.name_mapping import count_submodules, get_tensor_shape
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.errors import UserError
from mivolo_jax.models.beit import BEiT
from mivolo_jax.spec import VARIANTS, BeitArchitecture, Preprocessing, Spec

# Both tables are keyed by transformers' model type.
_MODEL_CLASS_PREFIXES = {
    "beit": "Beit",
    "vit": "ViT",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
}
_DEFAULT_PROCESSORS = {
    "beit": "Beit",
    "vit": "ViT",
    "dinov2": "Bit",
    "dinov2_with_registers": "Bit",
}
_PUBLISHED_HEAD_COUNT_BY_WIDTH = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}
# Values are keys of `processors.NORMALIZATIONS`. "half" is a mean and standard deviation of 0.5.
_NORMALIZATION_BY_MODEL_PREFIX = {"beit": "half", "beitv2": "imagenet"}
# timm's other ViTs have the same tensors, but different activations or normalization layers.
_SUPPORTED_TIMM_VITS = re.compile(r"(vit|deit3?)_[a-z]+_patch\d+_(\d+|(reg4_)?dinov2)")


def _infer_spec(file: TensorFile, hints: Hints) -> Spec:
    origin, model_name = beit_names.detect_origin(file), declared_settings.get_model_name(file)
    if origin == "timm_vit" and model_name and not _SUPPORTED_TIMM_VITS.fullmatch(model_name):
        raise UserError(
            f"is the variant {model_name!r} of ViT, which is not supported. Supported variants "
            "have names like vit_base_patch16_224, deit3_base_patch16_224 or "
            "vit_base_patch14_reg4_dinov2"
        )
    architecture = _infer_architecture(file, origin, hints)
    beit_settings.check_settings(file, architecture, origin)
    if file.processor:
        default_processor = _DEFAULT_PROCESSORS.get(origin, "ViT")
        preprocessing = processors.from_transformers(file.processor, default_processor)
    elif origin.startswith("timm"):
        preprocessing = _infer_timm_preprocessing(file, architecture, hints)
    else:
        preprocessing = _infer_transformers_preprocessing(file, architecture, origin, hints)
    return library_configs.build_spec(architecture, preprocessing, file, hints, origin)


def _infer_architecture(file: TensorFile, origin: str, hints: Hints) -> BeitArchitecture:
    tensors = beit_names.to_table_names(file)
    torch_names = beit_names.NAMES_BY_ORIGIN[origin]

    def count_tokens(component: str) -> int:
        name = torch_names[component]
        if name not in tensors:
            return 0
        _, token_count, _ = get_tensor_shape(tensors, name, rank=3)
        return token_count

    width, _, patch_size, _ = get_tensor_shape(tensors, f"{torch_names['patches']}.weight", rank=4)
    first_block = f"{torch_names['block_prefix']}0"
    # The relative position bias has one table per layer, one table for all layers, or no table.
    bias_names = {
        "layer": f"{first_block}.{torch_names['block_bias']}",
        "shared": torch_names["shared_bias"],
    }
    relative_bias = next((mode for mode, name in bias_names.items() if name in tensors), "none")
    if relative_bias == "none":
        _, position_count, _ = get_tensor_shape(tensors, torch_names["positions"], rank=3)
        grid_size = math.isqrt(position_count)
        head_count = (
            declared_settings.get_head_count(file)
            or hints.heads
            or _PUBLISHED_HEAD_COUNT_BY_WIDTH.get(width)
        )
        if not head_count or width % head_count:
            raise UserError(
                f"does not specify a valid number of attention heads for its width of {width}. "
                "Pass heads=N to mj.load, or run `mivolo convert --heads N`"
            )
    else:
        grid_size, head_count = _parse_bias_table(tensors, bias_names[relative_bias], width)

    output_count, embedding_width = 0, width
    head_weight_name = f"{torch_names['head']}.weight"
    if head_weight_name in tensors:
        output_count, embedding_width = get_tensor_shape(tensors, head_weight_name, rank=2)
    mlp_width, _ = get_tensor_shape(tensors, f"{first_block}.{torch_names['fc1']}.weight", rank=2)
    if any(name.startswith(torch_names["mean_pooling_norm"]) for name in tensors):
        pooling = "mean"
    elif embedding_width == 2 * width:  # the class token concatenated with the mean of the patches
        pooling = "both"
    else:
        pooling = "class"
    default_epsilon = 1e-12 if origin in ("beit", "vit") else 1e-6
    is_antialiased = origin in ("timm_vit", "dinov2_with_registers")
    return BeitArchitecture(
        width=width,
        layers=count_submodules(tensors, torch_names["block_prefix"]),
        heads=head_count,
        mlp_width=mlp_width,
        patch=patch_size,
        image_size=grid_size * patch_size,
        outputs=output_count,
        epsilon=float(file.settings.get("layer_norm_eps", default_epsilon)),
        relative_bias=relative_bias,
        absolute_positions=torch_names["positions"] in tensors,
        key_bias=origin not in ("beit", "timm"),
        layer_scale=f"{first_block}.{torch_names['scale1']}" in tensors,
        pooling=pooling,
        registers=count_tokens("registers"),
        class_position=count_tokens("positions") != grid_size**2,
        position_resizing="antialiased" if is_antialiased else "cubic",
    )


def _parse_bias_table(tensors: StateDict, name: str, width: int) -> tuple[int, int]:
    """Return the grid size and the head count that the relative position bias `name` implies."""
    row_count, head_count = get_tensor_shape(tensors, name, rank=2)
    grid_size = (math.isqrt(max(row_count - 3, 0)) + 1) // 2
    # There is one row per offset between two patches, and 3 rows for the class token.
    if not grid_size or row_count != (2 * grid_size - 1) ** 2 + 3:
        expectation = "(2 * n - 1) ** 2 + 3 rows, for a square grid of n by n patches"
    elif width % head_count:
        expectation = f"one column per attention head, a number that divides the width of {width}"
    else:
        return grid_size, head_count
    raise UserError(f"has {name} of shape {[row_count, head_count]}; expected {expectation}")


def _infer_transformers_preprocessing(
    file: TensorFile, architecture: BeitArchitecture, origin: str, hints: Hints
) -> Preprocessing:
    """Return the published model's preprocessing, overridden by any data settings in `file`."""
    if origin.startswith("dinov2"):
        default_preprocessing = Preprocessing(224, fit="crop", resize=256, interpolation="bicubic")
    else:
        mean, std = processors.NORMALIZATIONS[hints.normalization or "half"]
        default_preprocessing = Preprocessing(
            architecture.image_size, fit="stretch", interpolation="bilinear", mean=mean, std=std
        )
    size, _ = declared_settings.get_input_size(
        file, default_preprocessing.size, accepts_any_size=True
    )
    if data_config := declared_settings.get_data_config(file):
        return processors.from_timm(processors.to_timm(default_preprocessing) | data_config, size)
    return default_preprocessing.with_size(size)


def _infer_timm_preprocessing(
    file: TensorFile, architecture: BeitArchitecture, hints: Hints
) -> Preprocessing:
    """Infer the preprocessing from timm's settings, or raise if the normalization is unknown.

    The normalization has no default: it differs between BEiT and BEiT v2, whose tensors have the
    same names and shapes.
    """
    accepts_any_size = (
        declared_settings.get_model_arguments(file).get("dynamic_img_size")
        or declared_settings.get_pretrained_config(file).get("fixed_input_size") is False
    )
    if accepts_any_size:
        size, _ = declared_settings.get_input_size(
            file, architecture.image_size, accepts_any_size=True
        )
    else:
        size = checks.validate_input_size(file, architecture.image_size, architecture.patch)
    training_arguments = file.settings.get("args", {})
    normalization: str | None
    if "imagenet_default_mean_and_std" in training_arguments:  # from the BEiT authors' scripts
        is_imagenet = training_arguments["imagenet_default_mean_and_std"]
        normalization = "imagenet" if is_imagenet else "half"
    else:
        model_prefix = declared_settings.get_model_name(file).partition("_")[0]
        normalization = _NORMALIZATION_BY_MODEL_PREFIX.get(model_prefix, hints.normalization)
    config: dict[str, Any] = {"crop_pct": 0.9 if size == 224 else 1.0, "interpolation": "bicubic"}
    if normalization:
        config["mean"], config["std"] = processors.NORMALIZATIONS[normalization]
    config |= declared_settings.get_data_config(file)
    if not {"mean", "std"} <= config.keys():
        raise UserError(
            "does not specify its input normalization. Put its config.json in the same directory, "
            "pass normalization=NAME to mj.load, or run `mivolo convert --normalization NAME`. "
            "NAME is half for BEiT and ViT, and imagenet for BEiT v2, DeiT and DINOv2"
        )
    return processors.from_timm(config, size)


def _build_export(spec: Spec, tensors: StateDict) -> tuple[StateDict, JsonFiles]:
    origin = beit_names.get_origin(spec)
    if origin.startswith("timm"):
        return tensors, _build_timm_files(spec)
    config = _build_transformers_config(spec, origin, tensors)
    files = library_configs.build_transformers_files(spec, config, _DEFAULT_PROCESSORS[origin])
    return tensors, files


def _build_timm_files(spec: Spec) -> JsonFiles:
    architecture: Any = spec.architecture
    model_arguments = {
        "img_size": architecture.image_size,
        "patch_size": architecture.patch,
        "embed_dim": architecture.width,
        "depth": architecture.layers,
        "num_heads": architecture.heads,
        "mlp_ratio": architecture.mlp_width / architecture.width,
        "init_values": 0.1 if architecture.layer_scale else None,
        "global_pool": beit_settings.get_timm_pooling(architecture),
    }
    # `architecture.image_size` is the input size for which the position tables are stored.
    is_stored_size = spec.preprocessing.size == architecture.image_size
    if spec.origin == "timm_vit":
        model_name = "vit_base_patch16_224"
        model_arguments |= {
            "reg_tokens": architecture.registers,
            "no_embed_class": not architecture.class_position,
        }
        if not is_stored_size:
            model_arguments["dynamic_img_size"] = True
    else:
        model_name = f"beit_{'large' if architecture.width == 1024 else 'base'}_patch16_224"
        model_arguments |= {
            "use_abs_pos_emb": architecture.absolute_positions,
            "use_rel_pos_bias": architecture.relative_bias == "layer",
            "use_shared_rel_pos_bias": architecture.relative_bias == "shared",
        }
        if architecture.relative_bias == "none":
            model_arguments["img_size"] = spec.preprocessing.size
    return library_configs.build_timm_files(
        spec, model_name, fixed_input_size=is_stored_size, **model_arguments
    )


def _build_transformers_config(spec: Spec, origin: str, tensors: StateDict) -> dict[str, Any]:
    architecture: Any = spec.architecture
    config: dict[str, Any] = {
        "model_type": origin,
        "hidden_size": architecture.width,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "hidden_act": "gelu",
        "layer_norm_eps": architecture.epsilon,
        "image_size": architecture.image_size,
        "patch_size": architecture.patch,
        "use_mask_token": any(name.endswith("mask_token") for name in tensors),
    }
    if origin.startswith("dinov2"):
        config["mlp_ratio"] = architecture.mlp_width // architecture.width
    else:
        config["intermediate_size"] = architecture.mlp_width
    if architecture.registers:
        config["num_register_tokens"] = architecture.registers
    if origin == "beit":
        config |= {
            "use_absolute_position_embeddings": architecture.absolute_positions,
            "use_relative_position_bias": architecture.relative_bias == "layer",
            "use_shared_relative_position_bias": architecture.relative_bias == "shared",
            "layer_scale_init_value": 0.1 if architecture.layer_scale else 0.0,
            "use_mean_pooling": architecture.pooling == "mean",
        }
    if "lm_head.weight" in tensors:
        class_suffix = "ForMaskedImageModeling"
        config["vocab_size"] = len(tensors["lm_head.weight"])
    else:
        class_suffix = "ForImageClassification" if architecture.outputs else "Model"
    return config | {"architectures": [_MODEL_CLASS_PREFIXES[origin] + class_suffix]}


def _resize_architecture(architecture: BeitArchitecture, size: int) -> BeitArchitecture:
    """Return `architecture` unchanged: the module interpolates its position tables at run time."""
    if size < architecture.patch:
        raise UserError(
            f"image_size must be at least one patch ({architecture.patch} pixels), not {size}."
        )
    return architecture


def _list_stages(architecture: BeitArchitecture) -> list[tuple[str, ...]]:
    """Group the Flax paths by depth, for layer-wise learning rate decay."""
    embeddings = ("patches", "class_token", "positions", "registers", "relative_bias")
    blocks = [(f"block_{index}", f"relative_bias_{index}") for index in range(architecture.layers)]
    return [embeddings, *blocks]


FAMILY = Family(
    BeitArchitecture,
    lambda architecture: BEiT,
    variants={name: variant for name, variant in VARIANTS.items() if variant.family == "beit"},
    stages=_list_stages,
    at_size=_resize_architecture,  # adapts the architecture to another input size
    torch=TorchForm(
        recognise=lambda file: bool(beit_names.detect_origin(file)),
        identify=_infer_spec,
        name_table=beit_names.build_name_table,
        export=_build_export,
        peer=beit_reference.build_module,  # builds the PyTorch reference model
        run_peer=beit_reference.run_module,
        table_names=beit_names.to_table_names,
        file_names=beit_names.to_file_names,
        table_name=lambda spec, name: beit_names.to_table_name(name, beit_names.get_origin(spec)),
    ),
)
