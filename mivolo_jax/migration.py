"""Converts a stored `Spec`, the description of a model, from an earlier format to the current one.

A spec is stored in checkpoints, in a training run's run.json, in PyTorch exports and in pickles.
Only checkpoints have a format version, so an earlier format is recognised by its keys.

Formats 1 and 2 have no `outputs`. They describe the outputs with `age_scale`, `labels` and
`targets`, and format 1 also lacks `targets`, `spectrum` (visible or thermal), and the cropping
options `rules` and `trim`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_REMOVED_KEYS = ("age_scale", "labels", "targets")


def migrate_spec(fields: Mapping[str, Any], logit_count: int) -> dict[str, Any]:
    """Return the fields of a spec in the current format.

    Args:
        fields: The stored fields of any format. `age_scale` and each of `targets` are dicts.
        logit_count: The number of logits of the model's architecture.

    Returns:
        The fields, with `outputs` as a list of dicts, each with the fields of a `Target`. Other
        missing keys are not filled in.
    """
    if "outputs" in fields:
        return dict(fields)
    labels = tuple(fields["labels"])
    if targets := fields.get("targets"):
        outputs = _convert_targets(targets, labels, logit_count)
    elif fields["age_scale"]:
        outputs = _convert_age_scale(fields["age_scale"], logit_count)
    elif labels:
        outputs = [{"name": "class", "kind": "classes", "classes": labels}]
    else:
        outputs = []
    retained_fields = {key: value for key, value in fields.items() if key not in _REMOVED_KEYS}
    return retained_fields | {"outputs": outputs}


def _convert_targets(
    targets: Sequence[Mapping[str, Any]], labels: tuple[str, ...], logit_count: int
) -> list[dict[str, Any]]:
    """Merge the old `labels`, one name per logit, into the old `targets`."""
    if targets[0]["name"] == "class":  # an image classifier
        return [{**targets[0], "has_class_names": bool(labels)}]
    if labels and len(targets) == logit_count:  # each output has a single logit
        return [{**target, "title": label} for target, label in zip(targets, labels, strict=True)]
    return [dict(target) for target in targets]


def _convert_age_scale(age_scale: Mapping[str, float], logit_count: int) -> list[dict[str, Any]]:
    """Return the outputs of a MiVOLO model: age alone for one logit, otherwise gender and age."""
    min_age, max_age = age_scale["min_age"], age_scale["max_age"]
    age_output = {
        "name": "age",
        "scale": max_age - min_age,
        "offset": age_scale["avg_age"],
        "floor": 0.0,  # the minimum predicted age
        "age_range": (min_age, max_age),
    }
    gender_output = {"name": "gender", "kind": "classes", "classes": ("male", "female")}
    return [age_output] if logit_count == 1 else [gender_output, age_output]
