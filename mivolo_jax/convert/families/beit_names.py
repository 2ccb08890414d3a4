"""The PyTorch tensor names of BEiT, ViT and DINOv2.

An `origin` identifies a naming scheme: "timm" (timm's BEiT), "timm_vit", or a transformers model
type. A "table name" is a tensor's name in the model's `NameTable`. For transformers, that is the
name that `save_pretrained` writes, without the model type as a prefix.
"""

import re
from typing import Any

import numpy as np

from mivolo_jax.convert.weight_files.name_mapping import LayerPair, NameTable, get_tensor_shape
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.spec import BeitArchitecture, Spec

_BIAS_TABLE = "relative_position_bias_table"
_BEIT_NAMES = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "registers": "embeddings.register_tokens",
    "shared_bias": f"encoder.relative_position_bias.{_BIAS_TABLE}",
    "block_prefix": "encoder.layer.",
    "block_bias": f"attention.attention.relative_position_bias.{_BIAS_TABLE}",
    "attention_output": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "scale1": "lambda_1",
    "scale2": "lambda_2",
    "mean_pooling_norm": "pooler.layernorm",
    "norm": "layernorm",
    "head": "classifier",
}
_TIMM_BLOCK_NAMES = {"fc1": "mlp.fc1", "fc2": "mlp.fc2", "norm1": "norm1", "norm2": "norm2"}
_DINOV2_NAMES = {
    **_BEIT_NAMES,
    **_TIMM_BLOCK_NAMES,
    "scale1": "layer_scale1.lambda1",
    "scale2": "layer_scale2.lambda1",
}
_TIMM_NAMES = {
    **_TIMM_BLOCK_NAMES,
    "patches": "patch_embed.proj",
    "class_token": "cls_token",
    "positions": "pos_embed",
    "registers": "reg_token",
    "shared_bias": f"rel_pos_bias.{_BIAS_TABLE}",
    "block_prefix": "blocks.",
    "block_bias": f"attn.{_BIAS_TABLE}",
    "attention_output": "attn.proj",
    "scale1": "gamma_1",
    "scale2": "gamma_2",
    "mean_pooling_norm": "fc_norm",
    "norm": "norm",
    "head": "head",
}
# For each origin, the PyTorch name of each component. The name of a component inside a transformer
# block is relative to that block.
NAMES_BY_ORIGIN = {
    "beit": _BEIT_NAMES,
    "vit": _BEIT_NAMES,
    "dinov2": _DINOV2_NAMES,
    "dinov2_with_registers": _DINOV2_NAMES,
    "timm": _TIMM_NAMES,
    "timm_vit": _TIMM_NAMES | {"scale1": "ls1.gamma", "scale2": "ls2.gamma"},
}
_PRETRAINING_TENSOR_PATTERN = (
    r"(embeddings\.)?mask_token|lm_head\..*|masked_lm\..*|cls_pt_(layers|norm|lm_head)\..*"
)
_VIT_POOLER_TENSOR_PATTERN = r"pooler\.dense\..*"


def get_origin(spec: Spec) -> str:
    """Return the origin of `spec`. A model that was not converted uses transformers' BEiT names."""
    return spec.origin or "beit"


def to_table_name(name: str, origin: str) -> str:
    """Convert a tensor or module `name` from the scheme `origin` to its `NameTable` name.

    transformers 5 uses different names in memory than in its files. Both are accepted.
    """
    if origin.startswith("timm"):
        return name
    component_names = NAMES_BY_ORIGIN[origin]
    for pattern, replacement in (
        (rf"^{origin}\.", ""),
        (r"^layers\.", "encoder.layer."),
        (r"^shared_position_bias\.", "encoder.relative_position_bias."),
        (r"(?<=\d)\.relative_position_bias\.", ".attention.attention.relative_position_bias."),
        (r"\.q_proj\.", ".attention.query."),
        (r"\.k_proj\.", ".attention.key."),
        (r"\.v_proj\.", ".attention.value."),
        (r"\.o_proj\b", ".output.dense"),
        (r"\.mlp\.fc1\b", "." + component_names["fc1"]),
        (r"\.mlp\.fc2\b", "." + component_names["fc2"]),
    ):
        name = re.sub(pattern, replacement, name)
    return name


def build_name_table(spec: Spec) -> NameTable:
    """Return the mapping between PyTorch names and Flax paths for `spec` and its origin."""
    architecture: Any = spec.architecture
    origin = get_origin(spec)
    component_names = NAMES_BY_ORIGIN[origin]
    table = NameTable(
        passthrough_pattern=f"{_PRETRAINING_TENSOR_PATTERN}|{_VIT_POOLER_TENSOR_PATTERN}"
    )
    table.add_dense(component_names["patches"], "patches", layout="conv")
    table.layers.append(LayerPair("patches", component_names["patches"], channels_first=True))
    table.add_tensor(component_names["class_token"], "class_token")
    if architecture.absolute_positions:
        table.add_tensor(component_names["positions"], "positions")
    if architecture.registers:
        table.add_tensor(component_names["registers"], "registers")
    if architecture.relative_bias == "shared":
        table.add_tensor(component_names["shared_bias"], "relative_bias")
    for index in range(architecture.layers):
        _add_block(table, architecture, origin, index)
    norm_name = component_names["mean_pooling_norm" if architecture.pooling == "mean" else "norm"]
    table.add_norm(norm_name, "norm")
    table.layers.append(LayerPair("norm", norm_name))
    if architecture.outputs:
        table.add_dense(component_names["head"], "head")
    return table


def _add_block(table: NameTable, architecture: BeitArchitecture, origin: str, index: int) -> None:
    component_names = NAMES_BY_ORIGIN[origin]
    torch_name, flax_path = f"{component_names['block_prefix']}{index}", f"block_{index}"
    if origin.startswith("timm"):
        kernel_paths = [f"{flax_path}/attention/{projection}/kernel" for projection in "qkv"]
        table.add_tensor(f"{torch_name}.attn.qkv.weight", *kernel_paths, layout="linear")
        bias_paths = {
            projection: f"{flax_path}/attention/{projection}/bias" for projection in "qkv"
        }
        if architecture.key_bias:
            table.add_tensor(f"{torch_name}.attn.qkv.bias", *bias_paths.values())
        else:
            table.add_tensor(f"{torch_name}.attn.q_bias", bias_paths["q"])
            table.add_tensor(f"{torch_name}.attn.v_bias", bias_paths["v"])
    else:
        prefix = f"{torch_name}.attention.attention"
        table.add_dense(f"{prefix}.query", f"{flax_path}/attention/q")
        table.add_dense(f"{prefix}.key", f"{flax_path}/attention/k", has_bias=architecture.key_bias)
        table.add_dense(f"{prefix}.value", f"{flax_path}/attention/v")
    attention_output_name = f"{torch_name}.{component_names['attention_output']}"
    table.add_dense(attention_output_name, f"{flax_path}/attention/out")
    table.add_dense(f"{torch_name}.{component_names['fc1']}", f"{flax_path}/mlp/hidden")
    table.add_dense(f"{torch_name}.{component_names['fc2']}", f"{flax_path}/mlp/out")
    for norm, scale in (("norm1", "scale1"), ("norm2", "scale2")):
        table.add_norm(f"{torch_name}.{component_names[norm]}", f"{flax_path}/{norm}")
        if architecture.layer_scale:
            table.add_tensor(f"{torch_name}.{component_names[scale]}", f"{flax_path}/{scale}")
    if architecture.relative_bias == "layer":
        table.add_tensor(f"{torch_name}.{component_names['block_bias']}", f"relative_bias_{index}")
    table.layers += [
        LayerPair(f"{flax_path}/attention", attention_output_name),
        LayerPair(flax_path, torch_name),
    ]


def detect_origin(file: TensorFile) -> str:
    """Return the origin of the tensor names in `file`, or "" for a model of another family."""
    if {"patch_embed.proj.weight", "blocks.0.attn.q_bias"} <= file.tensors.keys():
        return "timm"
    if {"cls_token", "pos_embed", "blocks.0.attn.qkv.bias"} <= file.tensors.keys():
        return "timm_vit"
    if not any("embeddings.patch_embeddings." in name for name in file.tensors):
        return ""
    if "model_type" in file.settings:
        model_type = file.settings["model_type"]
        return model_type if model_type in NAMES_BY_ORIGIN else ""
    if any("register_tokens" in name for name in file.tensors):
        return "dinov2_with_registers"
    if any("layer_scale1" in name for name in file.tensors):
        return "dinov2"
    has_key_bias = any(re.search(r"(key|k_proj)\.bias", name) for name in file.tensors)
    return "vit" if has_key_bias else "beit"


def to_table_names(file: TensorFile) -> StateDict:
    """Return the tensors of `file`, keyed by their `NameTable` names.

    Relative position index buffers are dropped. A BEiT from pretraining (masked image
    modeling) has no pooling LayerNorm, so one is added.
    """
    origin = detect_origin(file)
    component_names = NAMES_BY_ORIGIN[origin]
    is_pretraining_model = "lm_head.weight" in file.tensors
    tensors = {}
    for name, tensor in file.tensors.items():
        if is_pretraining_model and name.startswith(f"{component_names['norm']}."):
            tensors[f"masked_lm.{name}"] = tensor  # this LayerNorm is part of the pretraining head
        elif not name.endswith("relative_position_index"):
            tensors[to_table_name(name, origin)] = tensor
    if is_pretraining_model and f"{component_names['norm']}.weight" not in tensors:
        # These are the initial values, which transformers' BeitModel also uses for such a file.
        _, width = get_tensor_shape(tensors, "lm_head.weight", rank=2)
        tensors[f"{component_names['mean_pooling_norm']}.weight"] = np.ones(width, np.float32)
        tensors[f"{component_names['mean_pooling_norm']}.bias"] = np.zeros(width, np.float32)
    return tensors


def to_file_names(spec: Spec, tensors: StateDict) -> StateDict:
    """Rename `tensors` for a file with the origin of `spec`: the inverse of `to_table_names`."""
    origin = get_origin(spec)
    if origin.startswith("timm"):  # timm has no model class with the pretraining head
        return {
            name: tensor
            for name, tensor in tensors.items()
            if not re.fullmatch(_PRETRAINING_TENSOR_PATTERN, name)
        }
    is_pretraining_model = "lm_head.weight" in tensors
    if not is_pretraining_model and "classifier.weight" not in tensors:
        return tensors
    # In a model with a head, transformers prefixes the backbone's names with the model type.
    renamed_tensors = {}
    for name, tensor in tensors.items():
        if is_pretraining_model and name.startswith("pooler."):
            continue
        if name.startswith(("classifier.", "lm_head.", "masked_lm.")):
            renamed_tensors[name.removeprefix("masked_lm.")] = tensor
        else:
            renamed_tensors[f"{origin}.{name}"] = tensor
    return renamed_tensors
