"""Deriving the `Spec` of the model to train from the config, the pretrained model and the labels.

A `Spec` describes a model's architecture, preprocessing and outputs. Each output is a `Target`:
one predicted attribute (a *trait*), such as age or gender, with one or more logits.
"""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mivolo_jax.convert import registry
from mivolo_jax.convert.resizing import resize_spec
from mivolo_jax.data.labels import MAX_AGE
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.traits import get_trait_value, infer_classes, resolve_column_name
from mivolo_jax.errors import UserError
from mivolo_jax.spec import (
    RESERVED_NAMES,
    AgeScale,
    Preprocessing,
    Spec,
    Target,
    make_age_outputs,
    make_class_output,
)
from mivolo_jax.training.config import parse_list
from mivolo_jax.training.distillation.output_matching import list_distillable_outputs

_DEFAULT_MAX_AGE = 100
_CENTRE_CROP_FRACTION = 0.96


def build_spec(
    config: ConfigDict,
    pretrained_spec: Spec | None,
    dataset: Dataset,
    has_custom_loss: bool = False,
    teacher_spec: Spec | None = None,
) -> Spec:
    """Return the spec of the model that a new run trains.

    Args:
        config: The run's config.
        pretrained_spec: The spec of `config.model.init`, or None to use `config.model.variant`.
        dataset: The training set, whose labels determine the classes and regression scales.
        has_custom_loss: Whether the user supplies the loss. If so, gender labels are optional.
        teacher_spec: The teacher's spec, or None. The outputs that the teacher predicts need no
            labels.
    """
    base_spec = _apply_input_settings(config.model, pretrained_spec or _make_variant_spec(config))
    if config.targets:
        spec = _make_spec_from_target_columns(config, base_spec, dataset)
    elif config.task == "classes":
        classes = dataset.classes or _get_teacher_classes(teacher_spec)
        spec = _make_classification_spec(config, base_spec, classes)
    else:
        is_gender_distilled = "gender" in list_distillable_outputs(config, teacher_spec)
        if config.task == "age_gender" and not (has_custom_loss or is_gender_distilled):
            _check_has_gender_labels(dataset)
        spec = _make_age_spec(config, base_spec, dataset)
    _check_architecture_overrides(config.model, spec)
    # `origin` names the PyTorch state dict layout that the weights were converted from.
    return apply_crop_settings(dataclasses.replace(spec, origin=base_spec.origin), config)


def apply_crop_settings(spec: Spec, config: ConfigDict) -> Spec:
    """Return `spec` with the settings of `config` that inference needs to make the same crops.

    They are the input `spectrum` (visible or thermal), the name of the cropping `rules` (minimum
    box sizes, and how other people are erased from a body crop), and whether to `trim` the black
    borders that erasing leaves.
    """
    return dataclasses.replace(
        spec, spectrum=config.data.spectrum, rules=config.data.rules, trim=config.augment.trim
    )


def _get_architecture_overrides(model_config: ConfigDict) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in model_config.architecture.items()
    }


def _make_variant_spec(config: ConfigDict) -> Spec:
    overrides = _get_architecture_overrides(config.model)
    architecture = registry.make_variant(config.model.variant, **overrides)
    return Spec(architecture, Preprocessing(architecture.image_size))


def _check_architecture_overrides(model_config: ConfigDict, spec: Spec) -> None:
    """Raise `UserError` if another setting has replaced a value in `model.architecture`."""
    for name, configured_value in _get_architecture_overrides(model_config).items():
        actual_value = getattr(spec.architecture, name, None)
        if actual_value == configured_value:
            continue
        overriding_settings = "the task, model.image_size or model.two_views"
        if model_config.init:
            overriding_settings = "model.init"
        raise UserError(
            f"config.model.architecture.{name} is {configured_value!r}, which has no effect: "
            f"{overriding_settings} sets it to {actual_value!r}. Remove it (in Python, set "
            "config.model.architecture = {})."
        )


def _check_has_gender_labels(dataset: Dataset) -> None:
    if all(record.gender is None for record in dataset.records):
        raise UserError(
            "config.task is 'age_gender', and the training data has no gender labels. Set "
            "config.task='age'."
        )


def _apply_input_settings(model_config: ConfigDict, spec: Spec) -> Spec:
    """Return `spec` with the configured resolution and inputs (`two_views`: face and body)."""
    if spec.architecture.targets:  # only BEFiT has a separate head per target
        raise UserError(
            f"config.model.init={model_config.init} has BEFiT trait heads, and cannot be trained "
            "end to end. Set it to one of that model's encoders."
        )
    spec = resize_spec(spec, model_config.image_size or spec.preprocessing.size)
    if not model_config.two_views:
        return spec
    architecture: Any = spec.architecture
    if not hasattr(architecture, "two_views"):
        raise UserError(
            f"config.model.two_views=True requires VOLO, and the family is "
            f"{architecture.family!r}. Set it to False."
        )
    return dataclasses.replace(spec, architecture=dataclasses.replace(architecture, two_views=True))


def _make_spec(base_spec: Spec, preprocessing: Preprocessing, outputs: tuple[Target, ...]) -> Spec:
    """Return a spec for the backbone of `base_spec`, with a head that has `outputs`."""
    architecture: Any = base_spec.architecture
    logit_count = sum(target.logit_count for target in outputs)
    return Spec(dataclasses.replace(architecture, outputs=logit_count), preprocessing, outputs)


def _to_letterbox(preprocessing: Preprocessing) -> Preprocessing:
    """Return `preprocessing` with the default resizing, which pads a crop to a square."""
    return Preprocessing(preprocessing.size, mean=preprocessing.mean, std=preprocessing.std)


def _get_teacher_classes(teacher_spec: Spec | None) -> tuple[str, ...]:
    if teacher_spec and teacher_spec.task == "classes":
        return teacher_spec.outputs[0].classes
    return ()


def _make_age_spec(config: ConfigDict, base_spec: Spec, dataset: Dataset) -> Spec:
    pretrained_scale = None if config.model.new_heads else base_spec.age_scale
    age_scale = _select_age_scale(config.model, pretrained_scale, dataset)
    outputs = make_age_outputs(age_scale, has_gender=config.task != "age")
    return _make_spec(base_spec, _to_letterbox(base_spec.preprocessing), outputs)


def _make_classification_spec(
    config: ConfigDict, base_spec: Spec, classes: tuple[str, ...]
) -> Spec:
    if len(classes) < 2:
        raise UserError(
            f"config.task='classes' requires at least 2 classes; got {len(classes)}. Provide a "
            "label column, or one subdirectory per class."
        )
    preprocessing = base_spec.preprocessing
    # A model that is trained on random resized crops is evaluated on a centre crop. `fit` is the
    # resizing mode.
    if preprocessing.fit == "letterbox" and config.augment.min_area < 1:
        resize = int(preprocessing.size / _CENTRE_CROP_FRACTION)
        preprocessing = dataclasses.replace(preprocessing, fit="crop", resize=resize)
    return _make_spec(base_spec, preprocessing, (make_class_output(len(classes), classes),))


def _make_spec_from_target_columns(config: ConfigDict, base_spec: Spec, dataset: Dataset) -> Spec:
    """Return a spec with one output for each column in `config.targets`."""
    pretrained_targets = {}
    if not config.model.new_heads:
        pretrained_targets = {target.name: target for target in base_spec.outputs}
    columns = [resolve_column_name(dataset.records, name) for name in parse_list(config.targets)]
    targets = tuple(
        _make_target(name, pretrained_targets.get(name), config.model, dataset)
        for name in dict.fromkeys(columns)
    )
    return _make_spec(base_spec, _to_letterbox(base_spec.preprocessing), targets)


def _make_target(
    name: str, pretrained_target: Target | None, model_config: ConfigDict, dataset: Dataset
) -> Target:
    if name in RESERVED_NAMES:
        raise UserError(f"config.targets contains {name!r}, a reserved name. Rename the column.")
    classes = infer_classes(dataset.records, name, dataset.missing_values)
    has_configured_scale = name == "age" and model_config.max_age
    if pretrained_target and pretrained_target.classes == classes and not has_configured_scale:
        return pretrained_target.without_export_fields()
    if classes:
        return Target(name, "classes", classes)
    if name == "age":
        age_scale = _select_age_scale(model_config, pretrained_scale=None, dataset=dataset)
        # `floor` is the minimum of the predicted value.
        return Target(name, scale=age_scale.span, offset=age_scale.avg_age, floor=0.0)
    # Like ages, the values are scaled to a range of 1, so the loss does not depend on their unit.
    values = [get_trait_value(record, name, classes=()) for record in dataset.records]
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if low == high:
        raise UserError(
            f"The column {name!r} is {low} in every training row. Remove it from config.targets."
        )
    return Target(name, scale=high - low, offset=(low + high) / 2)


def _select_age_scale(
    model_config: ConfigDict, pretrained_scale: AgeScale | None, dataset: Dataset
) -> AgeScale:
    """Return the age range from the config, else the pretrained model, else the labels."""
    if model_config.max_age:
        low, high = model_config.min_age, model_config.max_age
    elif pretrained_scale:
        return pretrained_scale
    else:
        age_ranges = [record.age for record in dataset.records if record.age]
        if not age_ranges:
            age_ranges = [(0, _DEFAULT_MAX_AGE)]
        low = min(lower for lower, _ in age_ranges)
        # An upper bound of MAX_AGE marks an open-ended range, such as "70 and over".
        upper_bounds = [
            upper if upper < MAX_AGE else max(lower, _DEFAULT_MAX_AGE)
            for lower, upper in age_ranges
        ]
        high = max(low + 1, *upper_bounds)
    return AgeScale(float(low), float(high), (low + high) / 2)
