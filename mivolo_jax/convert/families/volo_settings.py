"""The supported timm arguments and MiVOLO config keys of a VOLO or MiVOLO weights file."""

from mivolo_jax.convert.settings.allow_list import AllowList
from mivolo_jax.convert.settings.checks import SupportedSettings
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.spec import GENDERS, VoloArchitecture


def get_supported_settings(architecture: VoloArchitecture) -> SupportedSettings:
    """Return the settings with which timm builds the VOLO `architecture`."""
    outlooker_head_count, transformer_head_count = architecture.heads
    head_counts_by_stage = [outlooker_head_count] + [transformer_head_count] * len(
        architecture.stages
    )
    timm_arguments = AllowList(
        {
            "num_heads": [head_counts_by_stage, transformer_head_count],
            "qkv_bias": [False],
            "norm_layer": [],  # must be unset
        },
        unchecked_names=(
            "layers patch_size stem_hidden_dim embed_dims downsamples outlook_attention mlp_ratio "
            "post_layers use_aux_head use_mix_token pooling_scale"
        ),
    )
    return SupportedSettings(
        activations=("GELU", "ReLU"),
        poolings=("token",),
        timm_arguments=timm_arguments,
        layer_norm_epsilon=1e-5,
    )


def check_age_settings(file: TensorFile, architecture: VoloArchitecture) -> None:
    """Check the config keys in `file` that the original MiVOLO defines.

    Raises:
        UserError: If a key contradicts `architecture`, or disables the face or the body input.
    """
    supported_values: dict[str, list[int]] = {
        "with_persons_model": [architecture.two_views],
        "no_gender": [architecture.outputs == 1],
        "only_age": [architecture.outputs == 1],
        "num_classes": [architecture.outputs],
    }
    allow_list = AllowList(supported_values)
    if architecture.outputs == 3:  # two gender logits and the age
        allow_list |= AllowList({"num_classes_gender": [len(GENDERS)]})
    if architecture.two_views:  # a face input and a body input
        input_flags = dict.fromkeys(("use_persons", "use_person_crops", "use_face_crops"), (True,))
        allow_list |= AllowList(input_flags | {"disable_faces": (False,)})
    allow_list.check_values(file.settings, "its settings")
