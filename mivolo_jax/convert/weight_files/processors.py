"""Converting between `Preprocessing` and the image processor settings of timm and transformers.

`Preprocessing.fit` is the resizing mode, and `Preprocessing.resize` is the side length in pixels
before the centre crop. Error messages start with a verb ("has the crop_mode ..."): the caller
prepends the file's path.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from mivolo_jax.errors import UserError
from mivolo_jax.spec import IMAGENET_MEAN, IMAGENET_STD, PILLOW_FILTERS, Preprocessing

_HALF_PER_CHANNEL = (0.5, 0.5, 0.5)
# The (mean, std) of each value of the `normalization` hint.
NORMALIZATIONS = {
    "imagenet": (IMAGENET_MEAN, IMAGENET_STD),
    "half": (_HALF_PER_CHANNEL, _HALF_PER_CHANNEL),
}
_FIT_BY_TIMM_CROP_MODE = {"center": "crop", "squash": "stretch"}

# The defaults of transformers' processor classes, for keys that a config file omits.
_COMMON_DEFAULTS = {
    "size": 224,
    "crop_size": 224,
    "resample": PILLOW_FILTERS.index("bicubic"),
    "image_mean": _HALF_PER_CHANNEL,
    "image_std": _HALF_PER_CHANNEL,
}
_CLIP_DEFAULTS = {
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": PILLOW_FILTERS.index("bilinear")},
    "Beit": {},
    "DeiT": {"size": 256, "do_center_crop": True},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
}


def _broadcast_to_channels(values: Any) -> tuple[float, ...]:
    """Return one float per RGB channel, repeating a single value."""
    channels = list(values) if isinstance(values, list | tuple) else [values]
    if len(channels) == 1:
        channels *= 3
    return tuple(map(float, channels))


def from_timm(config: Mapping[str, Any], size: int) -> Preprocessing:
    """Convert a complete timm data `config` to the preprocessing for an input of `size` pixels."""
    fit = _FIT_BY_TIMM_CROP_MODE.get(config.get("crop_mode", "center"))
    if fit is None:
        raise UserError(
            f"has the crop_mode {config['crop_mode']!r}, which is not supported. Supported modes: "
            f"{', '.join(_FIT_BY_TIMM_CROP_MODE)}"
        )
    resize_size = math.floor(size / config["crop_pct"])
    mean, std = _broadcast_to_channels(config["mean"]), _broadcast_to_channels(config["std"])
    interpolation = str(config["interpolation"]).lower()
    return Preprocessing(size, fit, resize_size, interpolation, mean, std, round_offset=True)


def to_timm(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the keys of timm's `pretrained_cfg` that describe `preprocessing`."""
    size = preprocessing.size
    return {
        "input_size": [3, size, size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": _compute_crop_fraction(size, preprocessing.resize or size),
        "crop_mode": "center" if preprocessing.fit == "crop" else "squash",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def _compute_crop_fraction(size: int, resize_size: int) -> float:
    """Return a `crop_pct` with few digits for which floor(size / crop_pct) is `resize_size`."""
    if resize_size == size:
        return 1.0
    candidates = (round(size / (resize_size + 0.5), digits) for digits in range(1, 9))
    return next(fraction for fraction in candidates if math.floor(size / fraction) == resize_size)


def _parse_size(size: Any, key: str, default_to_square: bool = True) -> tuple[int, bool]:
    """Parse the value `size` of the processor setting `key`: an integer, a list or a dict.

    Returns:
        The length in pixels, and whether it applies to the shortest edge instead of both edges.
    """
    if isinstance(size, dict):
        lengths = {name: length for name, length in size.items() if length is not None}
        if set(lengths) == {"shortest_edge"}:
            return int(lengths["shortest_edge"]), True
        edges = list(lengths.values()) if set(lengths) == {"height", "width"} else []
    elif isinstance(size, list):
        edges = size
    else:
        return int(size), not default_to_square
    if len(set(edges)) != 1:
        raise UserError(
            f"has an image processor with {key}={size}; only a square or a shortest_edge is "
            "supported"
        )
    return int(edges[0]), False


def from_transformers(settings: Mapping[str, Any], default_processor: str) -> Preprocessing:
    """Convert the settings of a transformers image processor.

    Args:
        settings: The contents of a preprocessor_config.json. `checks.check_settings` validates the
            keys that are not read here.
        default_processor: The processor to assume if `settings` names none, such as "ViT".

    Returns:
        The equivalent preprocessing.

    Raises:
        UserError: If the processor class or one of its settings is not supported.
    """
    class_name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    processor_name = re.sub(
        r"ImageProcessor(Fast|Pil)?$|FeatureExtractor$", "", class_name or default_processor
    )
    if processor_name not in _PROCESSOR_DEFAULTS:
        raise UserError(
            f"has the image processor {class_name}, which is not supported. Supported processors: "
            f"{', '.join(_PROCESSOR_DEFAULTS)}"
        )
    overrides = {key: value for key, value in settings.items() if value is not None}
    config: dict[str, Any] = _COMMON_DEFAULTS | _PROCESSOR_DEFAULTS[processor_name] | overrides
    default_to_square = config.get("default_to_square", True)
    resize_size, is_shortest_edge = _parse_size(config["size"], "size", default_to_square)
    size = resize_size
    if config.get("do_center_crop"):
        size, _ = _parse_size(config["crop_size"], "crop_size")
    if processor_name == "ConvNext":  # this class crops below 384 pixels, and otherwise stretches
        is_shortest_edge = resize_size < 384
        if is_shortest_edge:
            resize_size = int(resize_size / config["crop_pct"])
    elif is_shortest_edge and not config.get("do_center_crop"):
        raise UserError(
            "has an image processor with a shortest_edge and do_center_crop=False, which produces "
            "non-square inputs and is not supported"
        )
    mean, std = _compute_normalization(config)
    return Preprocessing(
        size,
        "crop" if is_shortest_edge else "stretch",
        resize_size if resize_size != size else None,
        PILLOW_FILTERS[config["resample"]],
        mean,
        std,
    )


def _compute_normalization(
    config: Mapping[str, Any],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation of a transformers processor, for pixels in [0, 1]."""
    mean, std = _broadcast_to_channels(0), _broadcast_to_channels(1)
    if config.get("do_normalize", True):
        mean = _broadcast_to_channels(config["image_mean"])
        std = _broadcast_to_channels(config["image_std"])
    rescale_factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    # The Flax models always divide by 255, so any other factor is folded into the mean and std.
    relative_scale = 255 * rescale_factor
    if abs(relative_scale - 1) > 1e-6:
        mean = tuple(value / relative_scale for value in mean)
        std = tuple(value / relative_scale for value in std)
    return mean, std


def to_transformers(preprocessing: Preprocessing, class_name: str) -> dict[str, Any]:
    """Return the preprocessor_config.json for `preprocessing` and the processor `class_name`."""
    size = preprocessing.size
    resize_size = preprocessing.resize or size
    is_cropped = preprocessing.fit == "crop"
    return {
        "image_processor_type": class_name,
        "do_resize": True,
        "size": {"shortest_edge": resize_size}
        if is_cropped
        else {"height": resize_size, "width": resize_size},
        "resample": PILLOW_FILTERS.index(preprocessing.interpolation),
        "do_center_crop": is_cropped or resize_size != size,
        "crop_size": {"height": size, "width": size},
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def are_equal_after_export(first: Preprocessing, second: Preprocessing) -> bool:
    """Return whether `first` and `second` agree in the fields that `to_timm` writes."""

    def get_exported_fields(preprocessing: Preprocessing) -> tuple[Any, ...]:
        return (
            preprocessing.size,
            preprocessing.resize or preprocessing.size,
            preprocessing.fit == "crop",
            preprocessing.interpolation,
            preprocessing.mean,
            preprocessing.std,
        )

    return get_exported_fields(first) == get_exported_fields(second)
