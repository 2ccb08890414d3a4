"""Reading an evaluation of release 0.1.0, which has predictions.csv but no samples.npz.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
"""

import csv
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax import metrics
from mivolo_jax.data.labels import get_age_class_edges, parse_age
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.samples import Samples, format_label
from mivolo_jax.files import unescape_cell

PREDICTIONS_FILE_NAME = "predictions.csv"

_CsvRow = Mapping[str, str]


def load_csv_samples(directory: Path) -> tuple[dict[str, Any], dict[str, Samples]]:
    """Rebuild an evaluation's samples from the predictions.csv in `directory`.

    The file has no boxes and no subjects. It lists only each sample's most probable class, so the
    metric `top5` cannot be computed.

    Returns:
        A provenance dict with only the age classes and the version, and the samples by view name.

    Raises:
        UserError: If the file is not in the format that `mivolo eval` writes.
    """
    path = directory / PREDICTIONS_FILE_NAME
    try:
        with path.open(encoding="utf-8", newline="") as file:
            header, *lines = [list(map(unescape_cell, line)) for line in csv.reader(file)]
        rows = [dict(zip(header, line, strict=True)) for line in lines]
        output_names = [name for name in header if f"true_{name}" in header]
        ages = (parse_age(row.get("true_age", "")) for row in rows)
        age_class_edges = get_age_class_edges(age for age in ages if age)
        rows_by_view: dict[str, list[_CsvRow]] = {}
        for row in rows:
            rows_by_view.setdefault(row["view"], []).append(row)
        views = {
            view: _build_samples(view_rows, output_names, age_class_edges)
            for view, view_rows in rows_by_view.items()
        }
        if not (views and output_names):
            raise ValueError("the file has no predictions")
    except (KeyError, ValueError, csv.Error) as error:
        raise UserError(
            f"{path} cannot be read as an evaluation ({error}). Run `mivolo eval` again."
        ) from error
    return {"data": {"age_classes": list(age_class_edges)}, "version": "0.1.0"}, views


def _build_samples(
    rows: Sequence[_CsvRow], output_names: Sequence[str], age_class_edges: Sequence[int]
) -> Samples:
    empty_column = np.full(len(rows), "", object)
    images = np.array([unicodedata.normalize("NFC", row["image"]) for row in rows], object)
    samples = Samples(
        identity={"image": images, "subject": empty_column}, label_texts={"gender": empty_column}
    )
    for output_name in output_names:
        labels = [row[f"true_{output_name}"] for row in rows]
        samples.label_texts[output_name] = np.array(
            [format_label(label, output_name) for label in labels], object
        )
        if f"{output_name}_probability" in rows[0]:
            _add_classification_output(samples, rows, output_name)
        else:
            _add_regression_output(samples, rows, output_name, age_class_edges)
    return samples


def _add_classification_output(samples: Samples, rows: Sequence[_CsvRow], output_name: str) -> None:
    labels = samples.label_texts[output_name]
    predicted_classes = [row[output_name] for row in rows]
    if output_name == "class" and not set(labels) & set(predicted_classes):
        raise ValueError("the true and predicted classes have different names")
    class_names = sorted({*labels, *predicted_classes} - {""})
    index_by_class = {class_name: index for index, class_name in enumerate(class_names)}
    true_indices = np.array([index_by_class.get(label, -1) for label in labels])
    predicted_indices = np.array([index_by_class.get(name, 0) for name in predicted_classes])
    probabilities = _parse_numbers(rows, f"{output_name}_probability")
    samples.classes[output_name] = class_names
    samples.true_values[output_name] = true_indices
    samples.predicted_values[output_name] = predicted_indices
    samples.probabilities[output_name] = probabilities
    valid_mask = (true_indices >= 0) & ~np.isnan(probabilities)
    is_correct = true_indices == predicted_indices
    metric_name = "top1" if output_name == "class" else f"{output_name}_accuracy"
    samples.scores[metric_name] = metrics.to_percent(is_correct, valid_mask)


def _add_regression_output(
    samples: Samples, rows: Sequence[_CsvRow], output_name: str, age_class_edges: Sequence[int]
) -> None:
    if output_name == "age":
        missing_age = (-1, -1)
        age_ranges = [parse_age(label) or missing_age for label in samples.label_texts["age"]]
        true_values = np.array(age_ranges, float)
    else:
        true_values = _parse_numbers(rows, f"true_{output_name}")
    predicted_values = _parse_numbers(rows, output_name)
    samples.true_values[output_name] = true_values
    samples.predicted_values[output_name] = predicted_values
    samples.scores |= metrics.compute_sample_scores(
        {output_name: predicted_values}, {output_name: true_values}, age_class_edges
    )


def _parse_numbers(rows: Sequence[_CsvRow], column: str) -> np.ndarray:
    """Parse `column` as floats [n]. A decimal comma is accepted, and an empty cell is NaN."""
    return np.array([row[column].replace(",", ".") or np.nan for row in rows], float)
