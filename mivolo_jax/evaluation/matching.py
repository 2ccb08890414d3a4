"""Finding the samples that evaluations with different boxes or different images have in common.

A *sample* is one labelled person in one image. A *row* is a sample's index in its `Samples`.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from mivolo_jax.evaluation.groups import group_rows_by_value
from mivolo_jax.evaluation.samples import Samples, parse_boxes
from mivolo_jax.vision.boxes import compute_iou

# Boxes above this IoU match even if their labels differ, so that the conflict can be reported.
_SAME_PERSON_IOU_THRESHOLD = 0.5


def find_shared_rows(evaluations: Sequence[Samples]) -> list[np.ndarray]:
    """Match the samples of several evaluations.

    Two samples of one image match if their labels are equal and their annotated boxes, where both
    have them, overlap. They also match despite different labels if the boxes' IoU exceeds 0.5, or
    if each is the image's only sample and there are no boxes to compare.

    Boxes from `--detector` are ignored, because they vary by detector.

    Args:
        evaluations: Each evaluation's samples for the same view, such as "face".

    Returns:
        For each evaluation, the rows [n] of the n shared samples. Index i of every array refers
        to the same sample.
    """
    first_evaluation, *other_evaluations = evaluations
    row_maps = [_match_rows(first_evaluation, evaluation) for evaluation in other_evaluations]
    first_rows = [
        row for row in range(len(first_evaluation)) if all(row in row_map for row_map in row_maps)
    ]
    other_rows = [[row_map[row] for row in first_rows] for row_map in row_maps]
    return [np.array(rows, int) for rows in (first_rows, *other_rows)]


def _match_rows(first: Samples, second: Samples) -> dict[int, int]:
    """Map row indices of `first` to those of the matching samples of `second`."""
    label_names = [name for name in first.predicted_values if name in second.predicted_values]
    first_labels = _encode_labels(first, label_names)
    second_labels = _encode_labels(second, label_names)
    second_rows_by_image = group_rows_by_value(second.images)
    matches = {}
    for image, first_rows in group_rows_by_value(first.images).items():
        second_rows = second_rows_by_image.get(image)
        if second_rows is None:
            continue
        ious = _compute_ious(first.annotated_boxes[first_rows], second.annotated_boxes[second_rows])
        has_equal_labels = first_labels[first_rows, None] == second_labels[second_rows]
        # If both evaluations have one sample in this image, and there are no boxes to compare, the
        # two samples are the same person even if their labels differ.
        is_only_pair = np.isnan(ious) & (ious.size == 1)
        is_same_person = (ious > _SAME_PERSON_IOU_THRESHOLD) | is_only_pair
        may_overlap = ious != 0  # also True for NaN
        is_candidate = is_same_person | (has_equal_labels & may_overlap)
        # The assignment prefers pairs with equal labels, and then pairs with a higher IoU.
        label_weights = np.where(has_equal_labels, 2, 1)
        weights = np.where(is_candidate, label_weights + np.nan_to_num(ious), 0)
        assignment = linear_sum_assignment(weights, maximize=True)
        for first_index, second_index in zip(*assignment, strict=True):
            if is_candidate[first_index, second_index]:
                matches[int(first_rows[first_index])] = int(second_rows[second_index])
    return matches


def _encode_labels(samples: Samples, label_names: Sequence[str]) -> np.ndarray:
    """Return one string per sample [n], which is equal for samples with equal labels."""
    columns = [samples.label_texts[name] for name in label_names]
    return np.array(
        [repr([column[row] for column in columns]) for row in range(len(samples))], object
    )


def _compute_ious(first_box_texts: np.ndarray, second_box_texts: np.ndarray) -> np.ndarray:
    """Return the IoUs [n, m] between n and m samples, whose boxes are from `format_boxes`.

    A pair's IoU is that of its two face boxes, else that of its two body boxes, else NaN.
    """
    ious = np.full((len(first_box_texts), len(second_box_texts)), np.nan)
    if any(first_box_texts) and any(second_box_texts):
        first_boxes = np.array([parse_boxes(text) for text in first_box_texts])
        second_boxes = np.array([parse_boxes(text) for text in second_box_texts])
        for box_index in range(2):  # the face, then the body
            box_ious = compute_iou(first_boxes[:, box_index], second_boxes[:, box_index])
            ious = np.where(np.isnan(ious), box_ious, ious)
    return ious
