"""The `detector` option of an evaluation: scoring uncropped images on their detected boxes."""

import dataclasses
import os
from typing import Any

from mivolo_jax.data.records import Dataset, Record, count_skip_reasons
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.samples import ANNOTATED_BOXES_COLUMN, format_boxes
from mivolo_jax.inference.annotate import detect_dataset_boxes
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.detectors.loading import load_detector
from mivolo_jax.inference.model import Model


def resolve_detector(
    detector: Any, confidence: float | None, dtype: Any
) -> tuple[Detector | None, dict[str, Any]]:
    """Load or validate the `detector` argument of `mj.evaluate`.

    Args:
        detector: A name or a path that `mj.load_detector` takes, a callable, or None.
        confidence: The minimum detection score, or None for the detector's default. It is valid
            only if `detector` is a name or a path.
        dtype: The compute dtype, as in `mj.load_detector`.

    Returns:
        The detector or None, and the `detector` and `confidence` options for metrics.json.
    """
    if isinstance(detector, str | os.PathLike):
        detector_name = os.fspath(detector)
        detector = load_detector(detector, confidence, dtype)
    elif confidence is not None:
        raise UserError(
            "confidence (--confidence) requires the name or path of a detector (--detector)."
        )
    elif detector is None:
        detector_name = None
    elif callable(detector) and not isinstance(detector, Model):
        detector_name = getattr(detector, "__name__", type(detector).__name__)
    else:
        raise UserError(
            f"detector must be a name, a path or a detector, not a {type(detector).__name__}."
        )
    confidence = getattr(detector, "confidence", None)
    if confidence:
        confidence = float(confidence)  # a NumPy scalar is not a JSON value
    return detector, {"detector": detector_name, "confidence": confidence}


def add_detected_boxes(dataset: Dataset, detector: Detector, allow_missing: bool) -> Dataset:
    """Return `dataset` with the boxes that `mivolo annotate` would add.

    Each record's original boxes are copied to `ANNOTATED_BOXES_COLUMN`, so that its samples can be
    matched between evaluations with different detectors. A record without a detection is skipped.

    Args:
        dataset: The labelled records.
        detector: A callable from an RGB image to `Detections`.
        allow_missing: Whether to skip unreadable images instead of raising an error.

    Raises:
        UserError: If no record has a box after detection.
    """
    records = [_add_annotated_boxes_column(record) for record in dataset.records]
    dataset = dataclasses.replace(dataset, records=records)
    detected_dataset = detect_dataset_boxes(dataset, detector, allow_missing)
    if not len(detected_dataset):
        reasons = ", ".join(count_skip_reasons(detected_dataset.skipped))
        raise UserError(
            f"The detector left no sample to score ({reasons}). Lower confidence (--confidence), "
            "or omit detector (--detector) if the images are already face crops."
        )
    return detected_dataset


def _add_annotated_boxes_column(record: Record) -> Record:
    columns = record.columns | {ANNOTATED_BOXES_COLUMN: format_boxes(record)}
    return dataclasses.replace(record, columns=columns)
