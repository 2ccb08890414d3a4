"""Reading the model and preprocessing settings that a weights file declares, under timm's names.

A setting can be in several sections of `TensorFile.settings`: at the top level, in the training
arguments ("args"), in the model arguments, or in timm's `pretrained_cfg`. "Data config" is timm's
term for the preprocessing settings.

Error messages start with a verb ("has mean=..."): the caller prepends the file's path.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from mivolo_jax.convert.settings.allow_list import format_ignore_advice, format_setting
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.errors import UserError

# For each key of timm's data config, the names under which training scripts store it.
_DATA_CONFIG_ALIASES = {
    "mean": ("mean", "image_mean", "img_mean", "norm_mean"),
    "std": ("std", "image_std", "img_std", "norm_std"),
    "crop_pct": ("crop_pct", "eval_crop_ratio"),
    "crop_mode": ("crop_mode",),
    "interpolation": ("interpolation",),
}
_CROP_SIZE_NAMES = ("val_crop_size", "crop_size")
_RESIZE_NAMES = ("val_resize_size", "resize_size", "resize")
_SIZE_NAMES = (*_CROP_SIZE_NAMES, "input_size", "img_size", "image_size")
_CLASS_LIST_NAMES = ("label_names", "labels", "class_names", "classes")
# Without training arguments, timm's checkpoint saver stores one of these lowercase class names
# instead of a model name.
_TIMM_CLASS_NAMES = ("resnet", "visiontransformer", "beit", "volo", "vgg")


def is_timm_checkpoint(file: TensorFile) -> bool:
    """Return whether timm's train.py wrote `file`, in which case its argument names are known."""
    return {"arch", "version"} <= file.settings.keys() and "model" in file.settings.get("args", {})


def get_script_settings(file: TensorFile) -> dict[str, Any]:
    """Return the top-level settings of `file`, overridden by its training arguments."""
    sections = (file.settings, file.settings.get("args", {}))
    return {
        name: value
        for section in sections
        for name, value in section.items()
        if value not in (None, "")
    }


def _get_tagged_model_name(file: TensorFile) -> str:
    """Return the timm model name with any pretrained tag, such as "resnet50.a1_in1k", or ""."""
    name = str(file.settings.get("architecture") or file.settings.get("arch") or "")
    return "" if name in _TIMM_CLASS_NAMES else re.sub(r"^(hf[-_]hub:)?timm/", "", name)


def get_model_name(file: TensorFile) -> str:
    """Return the timm model name in `file` without its pretrained tag, as in "resnet50", or ""."""
    return _get_tagged_model_name(file).partition(".")[0]


def get_model_arguments(file: TensorFile) -> dict[str, Any]:
    """Return the keyword arguments with which timm built the model in `file`."""
    settings = get_script_settings(file)
    pooling = settings.get("gp", settings.get("global_pool"))  # timm's train.py calls it --gp
    if isinstance(pooling, bool):  # the Masked Autoencoder (MAE) scripts store a flag
        pooling = "avg" if pooling else "token"
    arguments = {"global_pool": pooling}
    for section_name in ("model_args", "model_kwargs"):
        arguments = arguments | (settings.get(section_name) or {})
    return {name: value for name, value in arguments.items() if value is not None}


def get_head_count(file: TensorFile) -> int | None:
    """Return the number of attention heads in the transformer blocks, if `file` specifies it."""
    timm_head_count = get_model_arguments(file).get("num_heads")
    if isinstance(timm_head_count, list):  # VOLO has one count per stage
        timm_head_count = timm_head_count[-1]
    return file.settings.get("num_attention_heads") or timm_head_count


@functools.cache
def read_timm_defaults() -> dict[str, dict[str, Any]]:
    """Return the data config that timm registers for each supported model, by model name."""
    groups = json.loads((resources.files(__package__) / "timm_defaults.json").read_text())
    return {name: group["config"] for group in groups for name in group["models"].split()}


def get_pretrained_config(file: TensorFile) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` for `file`. For a train.py checkpoint, look it up by name."""
    arguments = file.settings.get("args", {})
    defaults = {}
    # timm versions that predate `model_kwargs` had no pretrained tags, and different defaults.
    if is_timm_checkpoint(file) and "model_kwargs" in arguments:
        defaults = read_timm_defaults().get(_get_tagged_model_name(file), {})
    stored_config = file.settings.get("pretrained_cfg") or {}
    return defaults | stored_config | (arguments.get("pretrained_cfg_overlay") or {})


def get_data_config(file: TensorFile) -> dict[str, Any]:
    """Return the `mean`, `std`, `crop_pct`, `crop_mode` and `interpolation` that `file` sets."""
    settings = get_script_settings(file)
    config = {}
    for section in (get_pretrained_config(file), settings):
        for key, aliases in _DATA_CONFIG_ALIASES.items():
            if name := _find_first_name(section, aliases):
                config[key] = section[name]
    for name in (*_DATA_CONFIG_ALIASES["mean"], *_DATA_CONFIG_ALIASES["std"]):
        value = settings.get(name) or []
        channel_values = value if isinstance(value, list) else [value]
        # A value above 1 is for pixels from 0 to 255, or is a statistic of the labels.
        if any(channel_value > 1 for channel_value in channel_values):
            raise UserError(
                f"has {format_setting(name, settings[name])}, which is not a statistic of pixels "
                "from 0 to 1. If it does not affect the predictions, "
                f"{format_ignore_advice([name])}"
            )
    crop_name = _find_first_name(settings, _CROP_SIZE_NAMES)
    resize_name = _find_first_name(settings, _RESIZE_NAMES)
    if crop_name and resize_name:
        resize_size = _parse_size(resize_name, settings[resize_name])
        crop_size = _parse_size(crop_name, settings[crop_name])
        # timm resizes to floor(crop_size / crop_pct). The 1e-6 keeps a rounding error from making
        # that one pixel less than `resize_size`.
        config["crop_pct"] = crop_size / (resize_size + 1e-6)
        config["crop_mode"] = "squash" if isinstance(settings[resize_name], list) else "center"
    return config


def _find_first_name(settings: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Return the first of `names` that has a value in `settings`, not counting on/off flags."""
    for name in names:
        if settings.get(name) not in (None, "", []) and not isinstance(settings[name], bool):
            return name
    return None


def get_input_size(file: TensorFile, default_size: int, accepts_any_size: bool) -> tuple[int, str]:
    """Find the input size that a file declares.

    Args:
        file: The weights file.
        default_size: The size to return if `file` declares none.
        accepts_any_size: Whether the model runs at any size. If so, the size in `pretrained_cfg` is
            also read. For other models, that size may be outdated after fine-tuning at a new size.

    Returns:
        The size in pixels, and the setting that declares it as "name=value", or "" for the default.

    Raises:
        UserError: If the size is not square.
    """
    settings, pretrained_config = get_script_settings(file), get_pretrained_config(file)
    # In a transformers config, image_size is the size of the position embeddings, not of the input.
    if "hidden_size" in file.config:
        settings.pop("image_size", None)
    sections = [settings, get_model_arguments(file)]
    if accepts_any_size or pretrained_config.get("fixed_input_size") is False:
        sections.insert(1, pretrained_config)
    for section in sections:
        if name := _find_first_name(section, _SIZE_NAMES):
            return _parse_size(name, section[name]), format_setting(name, section[name])
    return default_size, ""


def _parse_size(name: str, value: Any) -> int:
    """Return the side of the square size `value`: an integer, (H, W) or (channels, H, W)."""
    sides = value if isinstance(value, list | tuple) else [value]
    if len(sides) == 3 and sides[0] in (3, 6):  # MiVOLO's two RGB inputs have 6 channels
        sides = sides[1:]
    is_valid = len(sides) <= 2 and all(type(side) is int and side > 0 for side in sides)
    if not is_valid or sides[0] != sides[-1]:
        raise UserError(
            f"has {format_setting(name, value)}, but only a square RGB input is supported"
        )
    return sides[0]


def get_output_settings(file: TensorFile) -> dict[str, Any]:
    """Return the class names and the problem type of `file`, under the keys of a config.json."""
    settings = get_pretrained_config(file) | get_script_settings(file)
    output_settings: dict[str, Any] = {
        name: settings[name]
        for name in ("label_names", "id2label", "problem_type")
        if name in settings
    }
    if settings.get("task") in ("multilabel", "multi_label"):
        output_settings.setdefault("problem_type", "multi_label_classification")
    if isinstance(settings.get("class_to_idx"), dict):
        name_by_index = {index: name for name, index in settings["class_to_idx"].items()}
        output_settings.setdefault("id2label", name_by_index)
    elif isinstance(settings.get("idx_to_class"), dict):
        output_settings.setdefault("id2label", settings["idx_to_class"])
    for name in _CLASS_LIST_NAMES:
        if isinstance(settings.get(name), list):
            output_settings.setdefault("id2label", settings[name])
    return output_settings
