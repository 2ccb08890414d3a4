"""Rejecting config keys that are unknown, out of range, or without effect."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mivolo_jax.convert.registry import list_variants
from mivolo_jax.errors import UserError
from mivolo_jax.spec import IMPLEMENTATIONS, SPECTRA
from mivolo_jax.training.config import default_config, flatten_config

ARCHITECTURE_PREFIX = "model.architecture."
_ALLOWED_VALUES = {
    "task": ("age_gender", "age", "classes"),
    "parallel": ("data", "fsdp", "pmap"),
    "dtype": ("", "float32", "bfloat16"),
    "implementation": IMPLEMENTATIONS,
    "data.spectrum": ("", *SPECTRA),
    "data.rules": ("annotations", "detections"),  # the cropping rules
    "heads.loss": ("mae", "mse", "huber"),
    "loss.age": ("mse", "mae", "focal_mse", "huber"),
    "optimizer.name": ("adamw", "muon"),
    "optimizer.decay": ("cosine", "linear", "constant"),
}
# The inclusive (minimum, maximum) of each group of keys. A `share` is a fraction, and `head_rate`
# is a learning-rate multiplier. docs/training.md explains each key.
_RANGES = {
    ("batch_size", "accumulate", "log_every", "checkpoint_every"): (1, 10**9),
    ("seed", "steps", "epochs", "optimizer.clip_norm"): (0, 2**31 - 1),
    ("ema", "model.dropout", "model.drop_path", "data.val_share"): (0, 0.999999),
    ("optimizer.warmup_share", "loss.label_smoothing", "loss.range_inset"): (0, 1),
    ("augment.jitter", "augment.erase", "augment.flip", "augment.whole_image"): (0, 1),
    ("augment.face_dropout", "augment.body_dropout", "augment.min_area"): (0, 1),
    ("optimizer.layer_decay",): (0, 1),
    ("heads.alpha.gender", "heads.alpha.age", "heads.alpha.weight"): (0, 1),
    ("heads.epochs", "heads.batch_size"): (1, 10**9),
    ("heads.hidden",): (0, 10**6),
    ("distill.share",): (0, 1),
    ("distill.temperature",): (0.01, 100),
    ("distill.embedding_weight",): (0, 1000),
    ("augment.zoom_in",): (0, 0.9),
    ("augment.zoom_out",): (0, 2),
    ("augment.randaugment",): (0, 30),
    ("data.workers",): (-1, 4096),
    ("data.buffer_gib",): (0.001, 4096),
    ("optimizer.warmup_from", "optimizer.head_rate", "optimizer.weight_decay"): (0, 10**9),
    ("loss.gender_weight",): (0, 10**9),
}
_POSITIVE_KEYS = (
    "optimizer.learning_rate",
    "heads.learning_rate",
    "loss.huber_years",
    "heads.huber_delta",
)


class _Precondition(NamedTuple):
    """A condition on the config without which a key has no effect."""

    is_met: Callable[[ConfigDict], object]
    description: str  # completes the sentence "config.KEY=VALUE has no effect ..."


_REQUIRES_REGRESSION = _Precondition(
    lambda config: config.targets or config.task != "classes", "when task is 'classes'"
)
_REQUIRES_TEACHER = _Precondition(lambda config: config.distill.teacher, "without distill.teacher")
# Checked whenever the key differs from its default.
_PRECONDITIONS = {
    "model.min_age": _Precondition(lambda config: config.model.max_age, "without model.max_age"),
    "model.max_age": _REQUIRES_REGRESSION,
    "model.variant": _Precondition(
        lambda config: not config.model.init, "with model.init, which determines the architecture"
    ),
    "model.new_heads": _Precondition(lambda config: config.model.init, "without model.init"),
    "data.missing_values": _Precondition(lambda config: config.targets, "without targets"),
    "distributed.process": _Precondition(
        lambda config: config.distributed.enabled or config.distributed.coordinator,
        "without distributed.coordinator",
    ),
}
# Checked only for keys that are set on the command line. A config file's value for one of these
# keys can lose its effect through an override of another key, which is not an error.
_OVERRIDE_PRECONDITIONS = {
    "task": _Precondition(lambda config: not config.targets, "while targets is set"),
    "epochs": _Precondition(
        lambda config: not config.steps, "while steps is set; add --config.steps=0"
    ),
    "data.val_share": _Precondition(
        lambda config: not (config.data.val_split or config.data.val_annotations),
        "while data.val_split or data.val_annotations is set",
    ),
    "loss.huber_years": _Precondition(
        lambda config: config.loss.age == "huber", "unless loss.age is huber"
    ),
    "loss.gender_weight": _Precondition(
        lambda config: config.targets or config.task == "age_gender",
        "unless task is 'age_gender' or targets is set",
    ),
    "loss.age": _REQUIRES_REGRESSION,
    "loss.lds": _REQUIRES_REGRESSION,  # label distribution smoothing
    "loss.range_inset": _REQUIRES_REGRESSION,
    "distill.share": _REQUIRES_TEACHER,
    "distill.temperature": _REQUIRES_TEACHER,
    "distill.embedding_weight": _REQUIRES_TEACHER,
    "distill.unlabelled": _REQUIRES_TEACHER,
    "distill.whole_image": _REQUIRES_TEACHER,
}


def list_config_keys() -> list[str]:
    """Return every valid dotted key, including the fields of all variants' architectures."""
    keys = list(flatten_config(default_config()))
    architectures: list[Any] = list(list_variants().values())
    for architecture in architectures:
        keys += [ARCHITECTURE_PREFIX + field.name for field in dataclasses.fields(architecture)]
    return list(dict.fromkeys(keys))


def describe_keys(config: ConfigDict) -> str:
    """Return one line per valid key, with its value in `config` and any allowed values."""
    values = flatten_config(config)
    lines = []
    for key in list_config_keys():
        if key not in values:
            lines.append(f"--config.{key} (default: the variant's, if it has this field)")
            continue
        line = f"--config.{key}={values[key]!r}"
        allowed_values = list_variants() if key == "model.variant" else _ALLOWED_VALUES.get(key)
        if allowed_values:
            line += f" (one of: {_format_allowed_values(allowed_values)})"
        lines.append(line)
    return "\n".join(lines)


def _format_allowed_values(allowed_values: Collection[str]) -> str:
    return ", ".join(value for value in allowed_values if value)


def check_key(key: str) -> None:
    """Raise `UserError`, with suggestions, if the dotted `key` is not a valid config key."""
    valid_keys = list_config_keys()
    if key in valid_keys:
        return
    if suggestions := _find_similar_keys(key, valid_keys):
        hint = f"Did you mean {' or '.join(suggestions)}?"
    else:
        hint = "`mivolo train --list-keys` lists the keys, and docs/training.md explains them."
    raise UserError(f"The config key {key} is unknown. {hint}")


def _find_similar_keys(key: str, valid_keys: list[str]) -> list[str]:
    """Return up to 2 of `valid_keys` that resemble `key`.

    The last component is matched first, because the section is often wrong or missing.
    """

    def get_last_component(dotted_key: str) -> str:
        return dotted_key.rpartition(".")[2]

    last_components = set(map(get_last_component, valid_keys))
    matches = difflib.get_close_matches(get_last_component(key), last_components, n=1, cutoff=0.75)
    candidates = [valid_key for valid_key in valid_keys if get_last_component(valid_key) in matches]
    if candidates:
        return difflib.get_close_matches(key, candidates, n=2, cutoff=0.0)
    return difflib.get_close_matches(key, valid_keys, n=2, cutoff=0.6)


def check_config(config: ConfigDict, overridden_keys: Collection[str] = ()) -> None:
    """Raise `UserError` if a key is unknown, missing, out of range, or without effect.

    Args:
        config: The config to check.
        overridden_keys: The dotted keys that were set on the command line.
    """
    values = flatten_config(config)
    defaults = flatten_config(default_config())
    for key in values:
        check_key(key)
    if missing_keys := defaults.keys() - values.keys():
        raise UserError(
            f"The config key {min(missing_keys)} is missing. Start from default_config()."
        )
    for key, allowed_values in _ALLOWED_VALUES.items():
        if values[key] not in allowed_values:
            allowed_text = _format_allowed_values(allowed_values)
            raise UserError(f"config.{key} is {values[key]!r}. Choose from: {allowed_text}.")
    for keys, (minimum, maximum) in _RANGES.items():
        for key in keys:
            if not minimum <= values[key] <= maximum:
                raise UserError(
                    f"config.{key} is {values[key]}. It must be from {minimum} to {maximum}."
                )
    for key in _POSITIVE_KEYS:
        if not 0 < values[key] < math.inf:
            raise UserError(f"config.{key} is {values[key]}. It must be positive and finite.")
    if not (config.steps or config.epochs):
        raise UserError("config.steps and config.epochs are both 0. Set one of them.")

    keys_to_check = [key for key in _PRECONDITIONS if values[key] != defaults[key]]
    keys_to_check += [key for key in overridden_keys if values[key]]
    for key in keys_to_check:
        precondition = _PRECONDITIONS.get(key) or _OVERRIDE_PRECONDITIONS.get(key)
        if precondition and not precondition.is_met(config):
            raise UserError(
                f"config.{key}={values[key]!r} has no effect {precondition.description}."
            )
