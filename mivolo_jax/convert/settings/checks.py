"""Checking the settings of a weights file against the allow-lists of its model family.

Settings are stored in sections, such as config.json, the model arguments or the training arguments.
Error messages start with a verb ("is a variant with ..."): the caller prepends the file's path.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mivolo_jax.convert.settings import declared_settings, known_settings
from mivolo_jax.convert.settings.allow_list import AllowList, format_ignore_advice, format_setting
from mivolo_jax.convert.weight_files import saved_objects
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY, TensorFile
from mivolo_jax.errors import UserError

# The values of timm's `global_pool` that average a feature map.
AVERAGE_POOLINGS = ("avg", "fast", "fastavg")
_BATCH_NORM_EPSILON = 1e-5
_CHANNEL_COUNTS = (3, 6)  # MiVOLO concatenates two RGB images, the face and the body
# The keys whose values are themselves dicts of settings.
_NESTED_SECTIONS = (
    "args",
    "model_args",
    "model_kwargs",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
)
# The config keys that `mivolo export` adds. `auto_map` names the exported Python files, which
# compute the same predictions as this library, so it can be ignored.
_EXPORT_ALLOW_LIST = known_settings.AGE_SETTINGS | AllowList(
    unchecked_names="mivolo_jax_* auto_map"
)
# Activation and pooling classes that can replace a supported layer without changing the tensors.
_INTERCHANGEABLE_LAYER_CLASSES = re.compile(
    r"\w*(ELU|eLU)\w*|SiLU\w*|(Hard)?([Ss]wish|[Mm]ish)\w*|Softplus|Hardtanh|BlurPool2d"
)
# timm's anti-aliased ResNets have the same tensors as the standard ones.
_ANTIALIASED_MODEL_NAME = re.compile(r"resnet(blur|aa)\d")


@dataclass(frozen=True)
class SupportedSettings:
    """The settings with which a PyTorch model computes the same function as one Flax model.

    Attributes:
        activations: The class names of the activation layers. The first is timm's `act_layer`.
        poolings: The equivalent values of timm's `global_pool`.
        timm_arguments: The other arguments of the timm constructor.
        transformers_config: The keys of the transformers config class.
        layer_norm_epsilon: The epsilon of the LayerNorms, or None if the model has none.
    """

    activations: tuple[str, ...]
    poolings: tuple[str, ...]
    timm_arguments: AllowList
    transformers_config: AllowList = dataclasses.field(default_factory=AllowList)
    layer_norm_epsilon: float | None = None


def check_settings(file: TensorFile, supported_settings: SupportedSettings) -> None:
    """Reject any setting that the loader does not apply and that could change the predictions.

    In a section that timm or transformers defines, an unknown name is an error. Other training
    scripts use arbitrary names, so in their checkpoints only the common names are checked.

    Args:
        file: The weights file.
        supported_settings: The valid settings for the architecture that the tensors imply.

    Raises:
        UserError: If a setting is unknown or has an unsupported value.
    """
    model_allow_list = known_settings.TIMM_MODEL_ARGUMENTS | supported_settings.timm_arguments
    model_allow_list |= AllowList(
        {
            "act_layer": [supported_settings.activations[0].lower()],
            "global_pool": [*supported_settings.poolings, ""],
            "in_chans": _CHANNEL_COUNTS,
        }
    )
    model_arguments = declared_settings.get_model_arguments(file)
    model_allow_list.check_settings(model_arguments, "its model arguments")
    pretrained_config = declared_settings.get_pretrained_config(file)
    known_settings.TIMM_PRETRAINED_CONFIG.check_settings(pretrained_config, "its pretrained_cfg")
    _check_config(file, supported_settings)
    _check_script_settings(file, supported_settings, model_allow_list)
    _check_layers(file, supported_settings)


def _check_config(file: TensorFile, supported_settings: SupportedSettings) -> None:
    """Check the config.json and the preprocessor_config.json of `file`."""
    is_export = SPEC_KEY in file.config
    extra_allow_list = _EXPORT_ALLOW_LIST if is_export else known_settings.AGE_SETTINGS
    processor_allow_list = known_settings.IMAGE_PROCESSOR | extra_allow_list
    processor_allow_list.check_settings(file.processor, "its image processor")
    if "architecture" in file.config:  # only timm writes this key
        allow_list = known_settings.TIMM_CONFIG
    elif file.config.get("model_type") not in (None, "mivolo"):
        allow_list = known_settings.TRANSFORMERS_CONFIG | supported_settings.transformers_config
    else:  # a custom config class, whose keys are unknown
        supported_settings.transformers_config.check_values(file.config, "its config")
        return
    (allow_list | extra_allow_list).check_settings(file.config, "its config")


def _check_script_settings(
    file: TensorFile, supported_settings: SupportedSettings, model_allow_list: AllowList
) -> None:
    """Check the settings that a training script stored, under the names that scripts often use."""
    activation_values = [supported_settings.activations[0].lower()]
    pooling_alias = "mean" if "avg" in supported_settings.poolings else "cls"
    supported_values = {
        **model_allow_list.supported_values,
        **dict.fromkeys(("activation", "act", "act_fn", "hidden_act"), activation_values),
        **dict.fromkeys(("chans", "in_channels", "num_channels"), _CHANNEL_COUNTS),
        **dict.fromkeys(("input_img_mode", "color_mode", "channel_order"), ("rgb",)),
        **dict.fromkeys(("grayscale", "bgr", "bn_tf", "replace_stride_with_dilation"), (False,)),
        **dict.fromkeys(
            ("pool", "pooling", "pool_type"), (*supported_settings.poolings, pooling_alias)
        ),
        "normalize": [True],
        "bn_eps": [_BATCH_NORM_EPSILON],
    }
    del supported_values["global_pool"]  # already checked with the model arguments
    if supported_settings.layer_norm_epsilon:
        supported_values["layer_norm_eps"] = [supported_settings.layer_norm_epsilon]
    script_allow_list = AllowList(supported_values)
    settings = declared_settings.get_script_settings(file)
    script_allow_list.check_values(settings, "its settings")
    for name in ("model", "model_name", "arch", "backbone"):
        if isinstance(settings.get(name), str) and _ANTIALIASED_MODEL_NAME.search(settings[name]):
            raise UserError(f"has {format_setting(name, settings[name])}, which is not supported")
    if declared_settings.is_timm_checkpoint(file):
        allow_list = known_settings.TIMM_TRAINING_ARGUMENTS | known_settings.AGE_SETTINGS
        arguments = file.settings["args"]
        enabled_arguments = {name: value for name, value in arguments.items() if value is not False}
        (allow_list | script_allow_list).check_settings(enabled_arguments, "its training arguments")


def _check_layers(file: TensorFile, supported_settings: SupportedSettings) -> None:
    """Check the layers of `file.module`, since a user can replace them after building the model."""
    supported_values_by_class: dict[str, dict[str, list[Any]]] = {
        "Conv2d": {"dilation": [1], "padding_mode": ["zeros"]},
        "BatchNorm2d": {"eps": [_BATCH_NORM_EPSILON]},
        "LayerNorm": {"eps": [supported_settings.layer_norm_epsilon]},
        "GELU": {"approximate": ["none"]},
    }
    for name, module in saved_objects.iterate_modules(file.module):
        class_name = saved_objects.get_class_name(module)
        is_supported = class_name.removesuffix("Activation") in supported_settings.activations
        if _INTERCHANGEABLE_LAYER_CLASSES.fullmatch(class_name) and not is_supported:
            raise UserError(
                f"is a variant with {class_name} as its layer {name}, which is not supported; its "
                f"activations must be {' or '.join(supported_settings.activations)}"
            )
        if supported_values := supported_values_by_class.get(class_name):
            settings = saved_objects.get_layer_settings(module)
            AllowList(supported_values).check_values(settings, f"its layer {name}")


def validate_input_size(file: TensorFile, expected_size: int, patch_size: int = 1) -> int:
    """Return the declared input size of a model that accepts only one size, after validating it.

    Args:
        file: The weights file.
        expected_size: The size in pixels that the tensors imply. It is also the default.
        patch_size: The declared size may exceed `expected_size` by less than this many pixels.

    Raises:
        UserError: If `file` declares a size that does not match its tensors.
    """
    size, setting_text = declared_settings.get_input_size(
        file, expected_size, accepts_any_size=False
    )
    if not 0 <= size - expected_size < patch_size:
        setting_name = setting_text.partition("=")[0]
        raise UserError(
            f"has {setting_text}, but its tensors are for inputs of {expected_size} pixels. To use "
            f"that size, {format_ignore_advice([setting_name])}"
        )
    return size


def remove_settings(file: TensorFile, names: Collection[str]) -> TensorFile:
    """Return a copy of `file` without the settings `names`. Raise `UserError` if one is absent."""
    removed_names = set()

    def remove_from_section(section: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
        removed_names.update(section.keys() & names)
        new_section = {name: value for name, value in section.items() if name not in names}
        for name in _NESTED_SECTIONS:
            if depth < 2 and isinstance(new_section.get(name), dict):
                new_section[name] = remove_from_section(new_section[name], depth + 1)
        return new_section

    new_file = dataclasses.replace(
        file,
        settings=remove_from_section(file.settings),
        config=remove_from_section(file.config),
        processor=remove_from_section(file.processor),
    )
    if missing_names := sorted(set(names) - removed_names):
        raise UserError(
            f"has no setting named {', '.join(missing_names)}. Remove it from ignore_settings in "
            "Python, or from --ignore-settings on the command line"
        )
    return new_file
