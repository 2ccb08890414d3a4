"""Calibrating a model's age intervals on a labelled data set.

Intervals are fitted separately for each *view*: the combination of model inputs that a row has,
such as "face" or "face+body". A *subject* is one person, who may have several rows.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax import integrity
from mivolo_jax.age_intervals import Calibration, join_view_names
from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.data.training_digests import find_training_overlap
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation import run
from mivolo_jax.evaluation.calibration.conformal import fit_intervals, get_min_subject_count
from mivolo_jax.evaluation.detection import add_detected_boxes
from mivolo_jax.evaluation.scoring import ViewResult
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.model import Model

log = logging.getLogger(__name__)

_MIN_COVERAGE = 0.5


class _CalibrationRows(NamedTuple):
    """The arrays [n] that `fit_intervals` takes for one view."""

    predicted_ages: np.ndarray
    true_ages: np.ndarray
    subjects: np.ndarray


def check_coverage(coverage: float) -> None:
    """Raise `UserError` unless `coverage` is in [0.5, 1)."""
    if not _MIN_COVERAGE <= coverage < 1:
        raise UserError(
            f"coverage is {coverage:g}, but must be at least {_MIN_COVERAGE} and below 1, "
            "such as 0.9."
        )


def calibrate_model(
    model: Model,
    dataset: Dataset,
    coverage: float,
    *,
    detector: Detector | None = None,
    allow_missing: bool = False,
    **options: Any,
) -> Model:
    """Fit age intervals for each view of `model` for which `dataset` has enough subjects.

    Args:
        model: A model that predicts ages. An existing calibration is replaced.
        dataset: Rows with exact ages, which `model` was not trained on.
        coverage: The target fraction of people whose interval contains their true age.
        detector: For uncropped images, the detector that finds the boxes.
        allow_missing: Whether to skip unreadable images instead of raising an error.
        **options: Keyword arguments for `evaluation.run.evaluate`.

    Returns:
        A copy of `model` that has the calibration.

    Raises:
        UserError: If the model predicts no age, a label is an age class, a row is a training row,
            or no view has enough subjects.
    """
    check_coverage(coverage)
    spec = model.spec
    if not any(target.name == "age" and not target.classes for target in spec.outputs):
        output_names = ", ".join(target.name for target in spec.outputs) or "an embedding"
        raise UserError(f"The model predicts {output_names}, but no age in years to calibrate.")
    records_with_age = [record for record in dataset.records if record.age]
    dataset = dataclasses.replace(dataset, records=records_with_age)
    _check_ages_are_exact(dataset)
    _check_not_trained_on(model, dataset)
    _check_subject_count(_count_subjects(dataset.records), coverage)  # before running the model
    if detector is not None:
        dataset = add_detected_boxes(dataset, detector, allow_missing)

    evaluation = run.evaluate(model, dataset, allow_missing=allow_missing, **options)
    rows_by_view = _select_calibration_rows(evaluation.views, spec.views)
    subject_counts = {view: len(set(rows.subjects)) for view, rows in rows_by_view.items()}
    _check_subject_count(max(subject_counts.values()), coverage)
    view_calibrations = []
    for view, rows in sorted(rows_by_view.items()):
        if subject_counts[view] >= get_min_subject_count(coverage):
            view_calibrations.append(
                fit_intervals(view, rows.predicted_ages, rows.true_ages, rows.subjects, coverage)
            )
        else:
            log.warning(
                "The view %s has only %d subjects, so it gets no age intervals.",
                view,
                subject_counts[view],
            )
    calibration = Calibration(
        coverage, tuple(view_calibrations), integrity.compute_checksum(model.variables)
    )
    spec = dataclasses.replace(spec, calibration=calibration)
    return Model(dataclasses.replace(model.weights, spec=spec), model.dtype, model.implementation)


def _check_ages_are_exact(dataset: Dataset) -> None:
    for record in dataset.records:
        if record.age and record.age[0] != record.age[1]:
            raise UserError(
                f"The age of {record.files[0]} is the class {record.age[0]:g} to "
                f"{record.age[1]:g}. Calibration needs exact ages, because the error within a "
                "class is unknown."
            )


def _check_not_trained_on(model: Model, dataset: Dataset) -> None:
    if model.source is None:
        return
    overlap = find_training_overlap(model.source, dataset)
    if records := overlap.same_image_records:
        raise UserError(
            f"{model.source} was trained on {len(records):,} of these rows, such as "
            f"{records[0].files[0]}, so its intervals would be too narrow. Calibrate on other rows."
        )
    if records := overlap.same_subject_records:
        raise UserError(
            f"{model.source} was trained on the subjects of {len(records):,} of these rows, such "
            f"as {records[0].subject!r}, so its intervals would be too narrow. Calibrate on other "
            "subjects. If different people share a subject identifier, make it unique."
        )


def _check_subject_count(subject_count: int, coverage: float) -> None:
    min_count = get_min_subject_count(coverage)
    if subject_count < min_count:
        raise UserError(
            f"Too few rows: coverage {coverage:g} needs usable rows with an age for at least "
            f"{min_count:,} subjects, but there are {subject_count:,}. A row without a subject "
            "counts as one subject."
        )


def _get_row_key(record: Record) -> str:
    return repr((record.files, record.face, record.body))


def _get_subject_key(record: Record) -> str:
    return f"subject {record.subject_key}" if record.subject else f"row {_get_row_key(record)}"


def _count_subjects(records: Sequence[Record]) -> int:
    return len(set(map(_get_subject_key, records)))


def _select_calibration_rows(
    results: Mapping[str, ViewResult], input_names: Sequence[str]
) -> dict[str, _CalibrationRows]:
    """Return, by calibration view, the rows of `results` that have all of that view's inputs."""
    rows_by_view = {}
    for view, result in results.items():
        keep_mask = np.ones(len(result.records), bool)
        if view not in input_names:
            # The evaluation view "both" or "fused" includes rows that lack an input. Exclude them.
            row_keys = list(map(_get_row_key, result.records))
            for name in input_names:
                keep_mask &= np.isin(row_keys, list(map(_get_row_key, results[name].records)))
            view = join_view_names(input_names)
        subjects = np.array(list(map(_get_subject_key, result.records)))
        rows_by_view[view] = _CalibrationRows(
            predicted_ages=result.predicted_values["age"][keep_mask],
            true_ages=result.get_exact_labels("age")[keep_mask],
            subjects=subjects[keep_mask],
        )
    return rows_by_view
