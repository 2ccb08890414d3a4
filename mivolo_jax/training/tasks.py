"""Building a `Task`: the example transform, loss and validation scorer of a training run.

The default loss is a sum of terms, one for each model output (a `Target` in `Spec.outputs`).
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from mivolo_jax.data.examples import LabelledTransform, collect_extra_columns, get_class_indices
from mivolo_jax.data.labels import MAX_AGE, Age
from mivolo_jax.data.records import Dataset
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.scoring import Scorer
from mivolo_jax.spec import Spec, Target
from mivolo_jax.training import losses
from mivolo_jax.training.distillation.losses import compute_soft_target_loss, get_teacher_key
from mivolo_jax.vision.augment import Augmentation

DeviceBatch = Mapping[str, Array]
# Maps logits [n, outputs] and a batch to one loss per sample, [n].
Loss = Callable[[Array, DeviceBatch], Array]


@dataclass(frozen=True)
class Task:
    """What a model is trained to do.

    Attributes:
        transform: Converts a record to the arrays of one example.
        loss: Maps logits [n, outputs] and a batch to one loss per sample, [n].
        scorer: Scores the validation set, or None if there is none.
    """

    transform: LabelledTransform
    loss: Loss
    scorer: Scorer | None


def make_task(
    config: ConfigDict,
    spec: Spec,
    training_set: Dataset,
    validation_set: Dataset | None,
    custom_loss: Loss | None = None,
    distilled_outputs: Collection[str] = (),
) -> Task:
    """Return the task that `config` describes.

    Args:
        config: The run's config.
        spec: The model, whose outputs determine the loss terms.
        training_set: Determines the class indices and the per-age loss weights.
        validation_set: The data set to score, or None.
        custom_loss: Replaces `config.loss`. Batches then also include the records' extra columns.
        distilled_outputs: The names of the outputs for which a batch has teacher targets.
    """
    class_indices = {}
    has_only_teacher_classes = "class" in distilled_outputs and not training_set.classes
    if not has_only_teacher_classes:
        class_indices = get_class_indices(spec, training_set)
    if validation_set:
        get_class_indices(spec, validation_set)  # raises for a class that the model lacks
    extra_columns = collect_extra_columns(training_set) if custom_loss else {}
    transform = LabelledTransform(
        spec, Augmentation(**config.augment), class_indices, extra_columns
    )
    if custom_loss:
        loss = _wrap_custom_loss(custom_loss)
    else:
        loss = _make_default_loss(config, spec, training_set, distilled_outputs)
    return Task(transform, loss, Scorer(spec, validation_set) if validation_set else None)


def _wrap_custom_loss(custom_loss: Loss) -> Loss:
    """Return `custom_loss` with a shape check, and with a loss of 0 for samples without a crop."""

    def compute_loss(logits: Array, batch: DeviceBatch) -> Array:
        sample_losses = custom_loss(logits, batch)
        if jnp.shape(sample_losses) != logits.shape[:1]:
            raise UserError(
                "loss(logits, batch) must return one value per sample, shape "
                f"{list(logits.shape[:1])}; got shape {list(jnp.shape(sample_losses))}."
            )
        has_crop = batch["present"].any(1)  # the mask is [n, model inputs]
        return jnp.where(has_crop, sample_losses, 0)

    return compute_loss


def _make_default_loss(
    config: ConfigDict, spec: Spec, training_set: Dataset, distilled_outputs: Collection[str]
) -> Loss:
    """Return the sum of one loss term per output."""
    # `gender_weight` scales every classification term, not only gender, relative to the regression
    # terms. A regression output has the kind "quantity".
    has_regression = any(target.kind == "quantity" for target in spec.outputs)
    classification_weight = config.loss.gender_weight if has_regression else 1.0
    terms = []
    for target, logit_columns in spec.output_slices:
        is_distilled = target.name in distilled_outputs
        if target.classes:
            term = _make_classification_term(config.loss, target, classification_weight)
        elif target.name == "age":
            max_age = spec.age_scale.max_age if spec.age_scale else target.offset + target.scale / 2
            ages = _collect_ages(training_set, is_required=not is_distilled)
            term = _make_age_term(config.loss, target, max_age, ages)
        else:
            term = _make_regression_term(config.loss, target, target.label_key)
        if is_distilled:
            term = _add_distillation_term(config, target, term, classification_weight)
        terms.append((term, logit_columns))

    def compute_loss(logits: Array, batch: DeviceBatch) -> Array:
        term_losses = [term(logits[:, logit_columns], batch) for term, logit_columns in terms]
        return sum(term_losses[1:], start=term_losses[0])

    return compute_loss


def _make_classification_term(loss_config: ConfigDict, target: Target, weight: float) -> Loss:
    def compute_term(logits: Array, batch: DeviceBatch) -> Array:
        labels = batch[target.label_key]
        return weight * losses.compute_cross_entropy(logits, labels, loss_config.label_smoothing)

    return compute_term


def _make_regression_term(loss_config: ConfigDict, target: Target, batch_key: str) -> Loss:
    """Return the term for `batch[batch_key]`. The age loss settings apply to any regression."""

    def compute_term(logits: Array, batch: DeviceBatch) -> Array:
        labels = (batch[batch_key].astype(logits.dtype) - target.offset) / target.scale
        error = logits[:, 0] - jnp.nan_to_num(labels)
        huber_delta = loss_config.huber_years / target.scale
        loss = losses.compute_regression_loss(error, loss_config.age, huber_delta)
        return jnp.where(jnp.isnan(labels), 0, loss)

    return compute_term


def _add_distillation_term(
    config: ConfigDict, target: Target, label_term: Loss, classification_weight: float
) -> Loss:
    """Return the weighted mean of `label_term` and the loss against the teacher's targets."""
    teacher_key = get_teacher_key(target.name)
    teacher_weight = config.distill.share

    def compute_term(logits: Array, batch: DeviceBatch) -> Array:
        if target.classes:
            teacher_loss = classification_weight * compute_soft_target_loss(
                logits, batch[teacher_key], config.distill.temperature
            )
        else:
            teacher_loss = _make_regression_term(config.loss, target, teacher_key)(logits, batch)
        return (1 - teacher_weight) * label_term(logits, batch) + teacher_weight * teacher_loss

    return compute_term


def _collect_ages(training_set: Dataset, is_required: bool) -> list[Age]:
    ages = [record.age for record in training_set.records if record.age]
    if is_required and not ages:
        raise UserError(
            "The training data has no age labels. Set config.task='classes' for classification, or "
            "config.targets to learn other columns."
        )
    return ages


def _make_age_term(
    loss_config: ConfigDict, target: Target, max_age: float, ages: list[Age]
) -> Loss:
    if loss_config.lds and ages:  # label distribution smoothing gives rare ages more weight
        weight_by_year = losses.compute_lds_weights(ages)
    else:
        weight_by_year = np.ones(MAX_AGE + 1, np.float32)

    def compute_term(logits: Array, batch: DeviceBatch) -> Array:
        age_ranges = batch["age"].astype(logits.dtype)  # [n, 2] in years, or -1 if missing
        low, high = ((age_ranges - target.offset) / target.scale).T
        # An open-ended range such as "70 and over" ends at the age scale's maximum.
        high = jnp.clip((max_age - target.offset) / target.scale, low, high)
        error = losses.compute_range_error(logits[:, 0], low, high, loss_config.range_inset)
        middle_year = age_ranges.mean(1).astype(int).clip(0, MAX_AGE)
        weight = jnp.asarray(weight_by_year, logits.dtype)[middle_year]
        huber_delta = loss_config.huber_years / target.scale
        loss = weight * losses.compute_regression_loss(error, loss_config.age, huber_delta)
        has_label = age_ranges[:, 0] >= 0
        return jnp.where(has_label, loss, 0)

    return compute_term
