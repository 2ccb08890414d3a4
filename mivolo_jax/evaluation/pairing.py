"""Loading stored evaluations for a paired comparison, and checking that their samples match.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
A *sample* is one labelled person, scored in one view.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.data.csv.csv_table import is_missing
from mivolo_jax.data.identifiers import normalize_name
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.intervals import compute_subject_ids
from mivolo_jax.evaluation.matching import find_shared_rows
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.storage import load_samples
from mivolo_jax.evaluation.thresholds import AgeThreshold

_SHARED_SAMPLES_HINT = (
    "To compare the samples that they share, even if their boxes differ, pass --shared-samples."
)


@dataclass(frozen=True)
class StoredEvaluation:
    """An evaluation loaded from disk.

    Attributes:
        directory: The output directory of `mivolo eval`.
        provenance: Its model, data and options, from `provenance.build_provenance`.
        views: The samples by view name. Views without samples are omitted.
        unpaired_counts: By view name, the number of samples that were removed from `views` because
            another evaluation does not have them.
    """

    directory: Path
    provenance: dict[str, Any]
    views: dict[str, Samples]
    unpaired_counts: dict[str, int] = field(default_factory=dict)

    @property
    def age_threshold(self) -> AgeThreshold | None:
        """The minimum true (`threshold`) and predicted (`challenge`) age to accept, or None."""
        options = self.provenance.get("options", {})
        if "threshold" not in options:
            return None
        return AgeThreshold(options["threshold"], options["challenge"])


def load_paired_evaluations(
    directories: Sequence[Path], shared_samples: bool = False
) -> list[StoredEvaluation]:
    """Load evaluations and check that they can be compared sample by sample.

    Args:
        directories: Output directories of `mivolo eval`. The first is the baseline.
        shared_samples: Whether to reduce each view to the samples that all evaluations with that
            view have, as `find_shared_rows` matches them. Their boxes may then differ.

    Returns:
        One evaluation per directory. In every view that two of them share, row i is the same sample
        with the same labels. If every evaluation has a single view and the view names differ, the
        views are renamed to one joint name, such as "face / both", so that they are compared.

    Raises:
        UserError: If the samples of a shared view differ, or an evaluation shares no view or no
            metric with the baseline.
    """
    evaluations = []
    for directory in directories:
        provenance, views = load_samples(directory)
        non_empty_views = {view: samples for view, samples in views.items() if len(samples)}
        evaluations.append(StoredEvaluation(directory, provenance, non_empty_views))
    evaluations = _join_single_view_names(evaluations)
    if shared_samples:
        evaluations = _select_shared_samples(evaluations)
    for first, second in itertools.combinations(evaluations, 2):
        _check_same_threshold(first, second)
        _check_same_samples(first, second, shared_samples)
    for evaluation in evaluations[1:]:
        _check_shared_view_and_metric(evaluations[0], evaluation)
    return evaluations


def _join_single_view_names(evaluations: list[StoredEvaluation]) -> list[StoredEvaluation]:
    """Give all views one joint name, if each evaluation has one view and the names differ."""
    names = [view for evaluation in evaluations for view in evaluation.views]
    if len(names) != len(evaluations) or len(set(names)) <= 1:
        return evaluations
    joint_name = " / ".join(names)
    return [
        dataclasses.replace(evaluation, views={joint_name: evaluation.views[name]})
        for evaluation, name in zip(evaluations, names, strict=True)
    ]


def _select_shared_samples(evaluations: list[StoredEvaluation]) -> list[StoredEvaluation]:
    """Return copies of `evaluations` in which each view has only the shared samples."""
    reduced_evaluations = [
        dataclasses.replace(evaluation, views={}, unpaired_counts={}) for evaluation in evaluations
    ]
    view_names = dict.fromkeys(view for evaluation in evaluations for view in evaluation.views)
    for view in view_names:
        samples_by_index = {
            index: evaluation.views[view]
            for index, evaluation in enumerate(evaluations)
            if view in evaluation.views
        }
        shared_rows = find_shared_rows(list(samples_by_index.values()))
        for (index, samples), rows in zip(samples_by_index.items(), shared_rows, strict=True):
            if len(rows):
                reduced_evaluations[index].views[view] = samples.select_rows(rows)
            if len(samples_by_index) > 1:
                reduced_evaluations[index].unpaired_counts[view] = len(samples) - len(rows)
    for evaluation in reduced_evaluations:
        shared_views = set(evaluation.unpaired_counts)  # the views that another evaluation also has
        if shared_views and shared_views.isdisjoint(evaluation.views):
            examples = ", and ".join(map(_describe_first_image, evaluations))
            raise UserError(
                f"The evaluations have no sample in common: for example, {examples}. Samples are "
                "matched by image name and labels, so evaluate all models with the same --data."
            )
    return reduced_evaluations


def _describe_first_image(evaluation: StoredEvaluation) -> str:
    first_view_samples = next(iter(evaluation.views.values()))
    return f"{evaluation.directory} has {first_view_samples.images[0]}"


def _check_same_threshold(first: StoredEvaluation, second: StoredEvaluation) -> None:
    first_threshold, second_threshold = first.age_threshold, second.age_threshold
    if first_threshold and second_threshold and first_threshold != second_threshold:
        first_options, second_options = (
            f"--threshold {age_check.threshold} --challenge {age_check.challenge}"
            for age_check in (first_threshold, second_threshold)
        )
        raise UserError(
            f"The error rates of {first.directory} ({first_options}) and {second.directory} "
            f"({second_options}) are not comparable. Evaluate both with the same values."
        )


def _get_shared_views(first: StoredEvaluation, second: StoredEvaluation) -> list[str]:
    return [view for view in first.views if view in second.views]


def _check_same_samples(
    first: StoredEvaluation, second: StoredEvaluation, allow_different_boxes: bool
) -> None:
    for view in _get_shared_views(first, second):
        first_samples, second_samples = first.views[view], second.views[view]
        mismatch, hint = None, _SHARED_SAMPLES_HINT
        if not allow_different_boxes:
            mismatch = _find_box_mismatch(first_samples, second_samples)
        if not mismatch:
            hint = "Evaluate both with the same annotations and data options."
            mismatch = (
                _find_annotation_mismatch(first_samples, second_samples)
                or _find_subject_mismatch(first_samples, second_samples)
                or _find_score_mask_mismatch(first_samples, second_samples)
                or _find_age_class_mismatch(first, second, view)
            )
        if mismatch:
            raise UserError(
                f"The evaluations {first.directory} and {second.directory} cannot be paired: in "
                f"the view {view!r}, {mismatch}. {hint}"
            )


def _check_shared_view_and_metric(first: StoredEvaluation, second: StoredEvaluation) -> None:
    message_prefix = f"The evaluations {first.directory} and {second.directory}"
    shared_views = _get_shared_views(first, second)
    if not shared_views:
        raise UserError(
            f"{message_prefix} have no view in common: the first has {', '.join(first.views)}, "
            f"and the second has {', '.join(second.views)}. To compare different views, evaluate "
            "each model on a single view (`mivolo eval --views NAME`)."
        )
    first_metrics: set[str] = set()
    second_metrics: set[str] = set()
    for view in shared_views:
        first_metrics.update(_get_score_masks(first.views[view]))
        second_metrics.update(_get_score_masks(second.views[view]))
    if first_metrics.isdisjoint(second_metrics):
        raise UserError(
            f"{message_prefix} have no metric in common: the first has "
            f"{', '.join(sorted(first_metrics))}, and the second has "
            f"{', '.join(sorted(second_metrics))}. Compare models that share an output."
        )


def _get_score_masks(samples: Samples) -> dict[str, np.ndarray]:
    """Map each metric that has a score to the mask [n] of the samples that have that score."""
    masks = {name: ~np.isnan(scores) for name, scores in samples.scores.items()}
    return {name: mask for name, mask in masks.items() if mask.any()}


# Each `_find_*_mismatch` function returns a clause for the error message, or None if there is no
# mismatch. Except for `_find_box_mismatch` and `_find_image_mismatch`, they require that both
# evaluations have the same images in the same order.


def _find_box_mismatch(first: Samples, second: Samples) -> str | None:
    if "boxes" not in first.identity or "boxes" not in second.identity:
        return "the boxes may differ, because release 0.1.0 did not record them"
    return _find_image_mismatch(first, second) or _find_column_mismatch(
        "boxes", first.boxes, second.boxes, first.images
    )


def _find_image_mismatch(first: Samples, second: Samples) -> str | None:
    if np.array_equal(first.images, second.images):
        return None
    first_counts = collections.Counter(first.images)
    second_counts = collections.Counter(second.images)
    mismatched_images = (first_counts - second_counts) + (second_counts - first_counts)
    image = min(mismatched_images)
    return (
        f"they have different samples ({len(first):,} and {len(second):,} in total); the number of "
        f"samples from the image {image} is {first_counts[image]} in the first evaluation and "
        f"{second_counts[image]} in the second"
    )


def _find_annotation_mismatch(first: Samples, second: Samples) -> str | None:
    columns = {}
    for name in first.predicted_values:
        if name in second.predicted_values:
            columns[f"{name} labels"] = first.label_texts[name], second.label_texts[name]
    for name in first.groups:
        if name in second.groups:
            columns[f"values of {name}"] = first.groups[name], second.groups[name]
    for description, (first_values, second_values) in columns.items():
        mismatch = _find_column_mismatch(description, first_values, second_values, first.images)
        if mismatch:
            return mismatch
    return None


def _find_column_mismatch(
    description: str, first_values: np.ndarray, second_values: np.ndarray, images: np.ndarray
) -> str | None:
    mismatched_rows = [
        row
        for row in np.flatnonzero(first_values != second_values)
        if _normalize_value(first_values[row]) != _normalize_value(second_values[row])
    ]
    if not mismatched_rows:
        return None
    row = mismatched_rows[0]
    return (
        f"the {description} differ for {len(mismatched_rows):,} of {len(images):,} samples; "
        f"{images[row]} has {first_values[row] or 'none'} in the first evaluation and "
        f"{second_values[row] or 'none'} in the second"
    )


def _normalize_value(text: str) -> str:
    """Normalize the Unicode in `text`, and return "" for a missing value such as "unknown".

    Release 0.2.0 stored these values without normalizing them.
    """
    return "" if is_missing(text) else normalize_name(text)


def _find_subject_mismatch(first: Samples, second: Samples) -> str | None:
    if not any(first.subjects) or not any(second.subjects):
        return None
    first_ids = compute_subject_ids(first.subjects)
    second_ids = compute_subject_ids(second.subjects)
    mismatched_rows = np.flatnonzero(first_ids != second_ids)
    if not len(mismatched_rows):
        return None
    return (
        f"the subjects differ; {first.images[mismatched_rows[0]]} shares its subject with "
        "different images in the two evaluations"
    )


def _find_score_mask_mismatch(first: Samples, second: Samples) -> str | None:
    second_masks = _get_score_masks(second)
    for name, first_mask in _get_score_masks(first).items():
        if name in second_masks:
            mismatched_rows = np.flatnonzero(first_mask != second_masks[name])
            if len(mismatched_rows):
                image = first.images[mismatched_rows[0]]
                return f"only one of them has a score for {image} in {name}"
    return None


def _find_age_class_mismatch(
    first: StoredEvaluation, second: StoredEvaluation, view: str
) -> str | None:
    first_edges = first.provenance["data"]["age_classes"]
    second_edges = second.provenance["data"]["age_classes"]
    both_score_age_classes = all(
        "age_accuracy" in _get_score_masks(evaluation.views[view]) for evaluation in (first, second)
    )
    if first_edges == second_edges or not both_score_age_classes:
        return None
    return (
        f"the age classes start at {first_edges} in the first evaluation and at {second_edges} in "
        "the second"
    )
