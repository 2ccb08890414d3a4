"""The supported timm arguments and transformers config keys of a BEiT, ViT or DINOv2 file.

An `AllowList` takes a dict of the supported values of each checked setting, and a string of glob
patterns for the settings that may have any value.
"""

from mivolo_jax.convert.settings import checks, declared_settings
from mivolo_jax.convert.settings.allow_list import AllowList
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.spec import BeitArchitecture

_TIMM_ARGUMENTS = AllowList(
    {
        "qkv_bias": [True],
        "proj_bias": [True],
        "class_token": [True],
        "final_norm": [True],
        "pos_embed": ["learn"],
        **dict.fromkeys(("qk_norm", "pre_norm", "scale_attn_norm", "scale_mlp_norm"), (False,)),
        **dict.fromkeys(("swiglu_mlp", "scale_mlp", "dynamic_img_pad", "use_naflex"), (False,)),
        # No value is accepted: even torch.nn.LayerNorm has a different epsilon from timm's default.
        "norm_layer": [],
    },
    """
    patch_size embed_dim depth mlp_ratio init_values no_embed_class reg_tokens dynamic_img_size
    use_abs_pos_emb use_rel_pos_bias use_shared_rel_pos_bias fc_norm use_fc_norm weight_init
    fix_init head_init_scale attn_backend
    """,
)
# The settings from `use_mask_token` onward affect only pretraining, segmentation or feature maps.
_TRANSFORMERS_CONFIG = AllowList(
    {"qkv_bias": [True], "use_swiglu_ffn": [False]},
    """
    hidden_act hidden_size intermediate_size mlp_ratio layer_norm_eps image_size patch_size
    num_channels num_register_tokens layerscale_value layer_scale_init_value interpolate_*
    use_mask_token vocab_size encoder_stride pooler_* pool_scales use_auxiliary_head auxiliary_*
    semantic_loss_ignore_index segmentation_indices add_fpn reshape_hidden_states apply_layernorm
    """,
)


def get_timm_pooling(architecture: BeitArchitecture) -> str:
    """Return the value of timm's `global_pool` for `architecture`."""
    return "avg" if architecture.pooling == "mean" else "token"


def check_settings(file: TensorFile, architecture: BeitArchitecture, origin: str) -> None:
    """Raise `UserError` if a setting of `file` is unsupported or contradicts its tensors.

    Args:
        file: The weights file.
        architecture: The architecture that the tensors imply.
        origin: The naming scheme of the tensors: "timm" (timm's BEiT), "timm_vit", or a
            transformers model type such as "beit".
    """
    pooling = get_timm_pooling(architecture)
    supported_timm_values = {"num_heads": [architecture.heads]}
    if pooling == "avg":
        supported_timm_values["pool_include_prefix"] = [False]
    # The loader infers average pooling from a final norm named "fc_norm". That is correct only if
    # timm's `fc_norm` argument has its default value, which is true exactly for average pooling.
    default_pooling = "avg" if origin == "timm" else "token"
    declared_pooling = (
        declared_settings.get_model_arguments(file).get("global_pool") or default_pooling
    )
    supported_timm_values |= {
        name: [declared_pooling == "avg"] for name in ("fc_norm", "use_fc_norm")
    }

    # transformers ignores tensors that have no layer in its config, so the two must agree.
    supported_config_values = {
        "num_hidden_layers": [architecture.layers],
        "num_attention_heads": [architecture.heads],
    }
    if origin == "beit":
        supported_config_values |= {
            "use_mean_pooling": [architecture.pooling == "mean"],
            "use_absolute_position_embeddings": [architecture.absolute_positions],
            "use_relative_position_bias": [architecture.relative_bias == "layer"],
            "use_shared_relative_position_bias": [architecture.relative_bias == "shared"],
        }
    supported_settings = checks.SupportedSettings(
        activations=("GELU",),
        poolings=(pooling,),
        timm_arguments=_TIMM_ARGUMENTS | AllowList(supported_timm_values, "pool_include_prefix"),
        transformers_config=_TRANSFORMERS_CONFIG | AllowList(supported_config_values),
        layer_norm_epsilon=architecture.epsilon,
    )
    checks.check_settings(file, supported_settings)
