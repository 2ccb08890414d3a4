"""Training a BEFiT model from encoders, their stored embeddings and a table of labels.

A *trait* is one predicted property, such as age or weight. A *spectrum* is "visible" or "thermal".
A *subject* is one person, who may have several records. BEFiT has one head per trait and spectrum,
and fuses their scores with the weight `alpha`: `alpha * visible + (1 - alpha) * thermal`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mivolo_jax import metrics
from mivolo_jax.befit import heads
from mivolo_jax.befit.assembly import assemble_model
from mivolo_jax.befit.embeddings import Embeddings, compute_encoder_fingerprint, extract_encoder
from mivolo_jax.checkpoint import Weights
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.traits import get_trait_value, infer_classes, resolve_column_name
from mivolo_jax.decode import decode_target
from mivolo_jax.errors import UserError
from mivolo_jax.models.befit import fuse_scores
from mivolo_jax.spec import RESERVED_NAMES, BefitArchitecture, Trait


def train_befit(
    model: Weights,
    embeddings: Mapping[str, Embeddings],
    dataset: Dataset,
    traits: Sequence[str],
    *,
    thermal_encoder: Weights | None = None,
    subject_column: str | None = None,
    validation_fraction: float = 0.2,
    fit_fusion: bool = False,
    recipe: heads.HeadRecipe | None = None,
) -> tuple[Weights, dict[str, Any]]:
    """Train one head per trait and spectrum, and combine the heads with their encoders.

    Args:
        model: An encoder, or a BEFiT model to which the heads are added.
        embeddings: By spectrum, the stored embeddings of the images in `dataset`.
        dataset: The labelled records.
        traits: The names of the columns to predict.
        thermal_encoder: The encoder of the thermal embeddings, if it differs from `model`.
        subject_column: The column that identifies the subject. By default, `Record.subject`, or
            else `Record.label` unless the label is the predicted trait.
        validation_fraction: The fraction of subjects to hold out, at least 0 and below 1. Every
            class keeps a training row.
        fit_fusion: Whether to fit each fusion weight on the held-out rows, in place of
            `recipe.alpha`.
        recipe: The hyperparameters. By default, the BEFiT paper's.

    Returns:
        The model, and a dict of results for each trait name. Its key "alpha" has the fusion weight,
        and the keys "visible", "thermal" and "fused" have the held-out metrics, where they apply.
    """
    _check_arguments(embeddings, traits, validation_fraction, fit_fusion)
    recipe = recipe or heads.HeadRecipe.from_config()
    # The records of a TFDS data set are loaded lazily, so read them once.
    dataset = dataclasses.replace(dataset, records=list(dataset.records))
    spectra = tuple(embeddings)
    encoders = {
        spectrum: _select_encoder(model, thermal_encoder, spectrum, embeddings[spectrum])
        for spectrum in spectra
    }
    record_embeddings = _look_up_embeddings(dataset, embeddings)
    if subject_column:
        subject_column = resolve_column_name(dataset.records, subject_column)

    fitted_heads, metrics_by_trait = [], {}
    for trait_name in traits:
        resolve_column_name(dataset.records, trait_name)
        classes = infer_classes(dataset.records, trait_name, dataset.missing_values)
        trait = Trait(
            trait_name,
            spectra,
            classes,
            alpha=recipe.alpha.get(trait_name, 0.5),
            hidden=recipe.hidden,
        )
        targets = np.array(
            [get_trait_value(record, trait_name, classes) for record in dataset.records], float
        )
        is_held_out = _get_held_out_mask(dataset, trait, subject_column, validation_fraction)
        training_targets, held_out_targets = targets[~is_held_out], targets[is_held_out]
        params_by_spectrum, held_out_scores = {}, {}
        for spectrum, inputs in record_embeddings.items():
            params = heads.fit_head(trait, inputs[~is_held_out], training_targets, recipe)
            params_by_spectrum[spectrum] = params
            held_out_scores[spectrum] = heads.compute_head_scores(
                trait, params, inputs[is_held_out]
            )
        if len(spectra) == 2:
            visible_scores, thermal_scores = held_out_scores["visible"], held_out_scores["thermal"]
            if fit_fusion:
                alpha = heads.fit_alpha(trait, visible_scores, thermal_scores, held_out_targets)
                trait = dataclasses.replace(trait, alpha=alpha)
            fused_scores = fuse_scores(visible_scores, thermal_scores, trait.alpha)
            held_out_scores["fused"] = np.asarray(fused_scores)
        fitted_heads.append((trait, params_by_spectrum))

        trait_metrics: dict[str, Any] = {"alpha": trait.alpha}
        if is_held_out.any():
            for scores_name, scores in held_out_scores.items():
                trait_metrics[scores_name] = _compute_metrics(trait, scores, held_out_targets)
        metrics_by_trait[trait_name] = trait_metrics
    base_model = model if isinstance(model.spec.architecture, BefitArchitecture) else None
    return assemble_model(base_model, encoders, fitted_heads), metrics_by_trait


def _check_arguments(
    embeddings: Mapping[str, Embeddings],
    traits: Sequence[str],
    validation_fraction: float,
    fit_fusion: bool,
) -> None:
    if not embeddings:
        raise UserError(
            "embeddings (--visible, --thermal) is empty. Pass embeddings for one or both spectra."
        )
    if not traits:
        raise UserError("traits (--traits) is empty. Pass at least one column name.")
    if not 0 <= validation_fraction < 1:
        raise UserError(
            f"validation_fraction (--val-share) is {validation_fraction}. It must be at least 0 "
            "and below 1."
        )
    if fit_fusion and not (len(embeddings) == 2 and validation_fraction):
        raise UserError(
            "fit_fusion (--fit-alpha) requires embeddings of both spectra, and a "
            "validation_fraction (--val-share) above 0."
        )
    if reserved_names := set(traits) & set(RESERVED_NAMES):
        raise UserError(f"The trait name {min(reserved_names)!r} is reserved. Rename the column.")


def _select_encoder(
    model: Weights, thermal_encoder: Weights | None, spectrum: str, embeddings: Embeddings
) -> Weights:
    """Return the encoder for `spectrum`, after checking that it computed `embeddings`."""
    source_model = model
    if spectrum == "thermal" and thermal_encoder is not None:
        if spectrum in model.spec.views:
            raise UserError(
                "The model already has a thermal encoder, on which its heads depend. Omit "
                "thermal_encoder (--thermal-model)."
            )
        source_model = thermal_encoder
    # If the model has no input named `spectrum`, its first encoder is used.
    encoder = extract_encoder(
        source_model, spectrum if spectrum in source_model.spec.views else None
    )
    if compute_encoder_fingerprint(encoder) != str(embeddings.encoder):
        raise UserError(
            f"The {spectrum} embeddings come from another encoder. Pass that encoder, or run "
            "`mivolo embed` again with this one."
        )
    return encoder


def _look_up_embeddings(
    dataset: Dataset, embeddings: Mapping[str, Embeddings]
) -> dict[str, np.ndarray]:
    """Return, by spectrum, each record's embedding [records, channels], or NaN if it has none."""
    records = dataset.records
    is_paired = any(record.thermal for record in records)
    if len(embeddings) == 2 and not is_paired:
        raise UserError("Training on two spectra requires a CSV with columns visible and thermal.")
    record_embeddings = {}
    for spectrum, stored_embeddings in embeddings.items():
        if is_paired and spectrum == "thermal":
            image_names = [record.thermal for record in records]
        else:
            image_names = [record.image for record in records]
        record_embeddings[spectrum] = stored_embeddings.look_up_records(dataset, image_names)
    return record_embeddings


def _get_held_out_mask(
    dataset: Dataset, trait: Trait, subject_column: str | None, fraction: float
) -> np.ndarray:
    if not fraction:
        return np.zeros(len(dataset), bool)
    _, held_out_set = hold_out_subjects(
        dataset,
        fraction,
        class_columns=[trait.name] if trait.classes else [],
        subject_column=subject_column,
        label_is_subject=True,
    )
    held_out_ids = {id(record) for record in held_out_set.records}
    return np.array([id(record) in held_out_ids for record in dataset.records])


def _compute_metrics(trait: Trait, scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    predictions = decode_target(trait.target, scores)
    labels = targets
    if trait.name == "age":  # age labels are (minimum, maximum) ranges, with -1 for missing
        labels = np.nan_to_num(np.column_stack([targets, targets]), nan=-1)
    sample_scores = metrics.compute_sample_scores(
        {trait.name: predictions}, {trait.name: labels}, class_edges=()
    )
    trait_metrics = metrics.compute_means(metrics.sum_scores(sample_scores))
    if not trait.classes:
        trait_metrics |= metrics.compute_dispersion_metrics(trait.name, predictions, targets)
    return trait_metrics
