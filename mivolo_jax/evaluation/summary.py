"""Building the contents of an evaluation's metrics.json and predictions.csv.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
A *sample* is one labelled person, scored in one view.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mivolo_jax.data.records import Record, count_skip_reasons
from mivolo_jax.data.traits import get_column_text
from mivolo_jax.decode import get_class_names
from mivolo_jax.evaluation.groups import Grouping, group_rows_by_value
from mivolo_jax.evaluation.intervals import Bootstrap
from mivolo_jax.evaluation.samples import ANNOTATED_BOXES_COLUMN, Samples, format_boxes
from mivolo_jax.evaluation.scoring import Evaluation, ViewResult
from mivolo_jax.evaluation.thresholds import AgeThreshold

_IDENTITY_COLUMNS = ("image", "line", "view")


def summarize_views(
    evaluation: Evaluation,
    samples_by_view: Mapping[str, Samples],
    age_threshold: AgeThreshold | None,
) -> dict[str, Any]:
    """Compute each view's metrics and their 95% confidence intervals.

    Args:
        evaluation: The result of `run.evaluate`. Only its skipped records are read.
        samples_by_view: The scored samples, by view name.
        age_threshold: The age check for which the samples have error rates, or None. It accepts a
            predicted age of at least `challenge`, as a test for a true age of at least `threshold`.

    Returns:
        A summary for each view name. It has the keys of `BootstrapResult.summarize_metrics`, and:

        - `groups`: the metrics of each group, as `groups[grouping name][group name]`.
        - `inputs`: the number of samples of each input type, such as "detected boxes".
        - `skipped`: the number of skipped records for each reason.
        - `threshold`, only with `age_threshold`: its `threshold` and `challenge` ages, and the
          error rates for each true age (`by_age`) and for each challenge age (`by_challenge`).
    """
    summary = {}
    for view, samples in samples_by_view.items():
        bootstrap = Bootstrap([samples], samples.subjects)
        group_summaries = {}
        for grouping_name, group_names in samples.groups.items():
            group_summaries[grouping_name] = {
                group_name: bootstrap.compute_resampled_metrics(rows).summarize_metrics(index=0)
                for group_name, rows in group_rows_by_value(group_names).items()
            }
        skipped_records = [*evaluation.dataset.skipped, *evaluation.views[view].skipped]
        summary[view] = {
            **bootstrap.compute_resampled_metrics(np.arange(len(samples))).summarize_metrics(
                index=0
            ),
            "groups": group_summaries,
            "inputs": samples.count_input_types(),
            "skipped": count_skip_reasons(skipped_records),
        }
        if age_threshold:
            summary[view]["threshold"] = {
                **dataclasses.asdict(age_threshold),
                "by_age": age_threshold.summarize_by_age(samples),
                "by_challenge": age_threshold.summarize_by_challenge(samples),
            }
    return summary


def generate_prediction_rows(
    evaluation: Evaluation, groupings: Sequence[Grouping] = ()
) -> Iterator[list[Any]]:
    """Yield the header of predictions.csv, then one row per view and sample.

    Args:
        evaluation: The result of `run.evaluate`.
        groupings: The `--group-by` options. The columns that they use are added to each row.
    """
    class_names_by_output = get_class_names(evaluation.spec)
    first_result = next(iter(evaluation.views.values()))
    record_columns = _select_record_columns(evaluation, groupings)
    yield [
        *_IDENTITY_COLUMNS,
        *_get_output_columns(first_result, class_names_by_output),
        *record_columns,
    ]
    for view, result in evaluation.views.items():
        output_columns = _get_output_columns(result, class_names_by_output).values()
        for record, *output_cells in zip(result.records, *output_columns, strict=True):
            record_cells = [get_cell(record) for get_cell in record_columns.values()]
            yield [record.files[0], record.line, view, *output_cells, *record_cells]


def _get_output_columns(
    result: ViewResult, class_names_by_output: Mapping[str, Sequence[str]]
) -> dict[str, Iterator[Any]]:
    """Return the CSV columns of the predictions and labels: an iterator of cells per title."""
    columns: dict[str, Iterator[Any]] = {}
    for output_name, predicted_values in result.predicted_values.items():
        if output_name in result.probabilities:
            probabilities = result.probabilities[output_name]
            get_class_name = partial(_to_class_name, class_names_by_output[output_name])
            columns[output_name] = map(get_class_name, predicted_values, probabilities)
            columns[f"{output_name}_probability"] = map(_to_csv_number, probabilities)
        else:
            columns[output_name] = map(_to_csv_number, predicted_values)
        if output_name in result.predicted_intervals:
            lower_bounds, upper_bounds = result.predicted_intervals[output_name].T
            columns[f"{output_name}_low"] = map(_to_csv_number, lower_bounds)
            columns[f"{output_name}_high"] = map(_to_csv_number, upper_bounds)
        get_label = partial(get_column_text, column=output_name)
        columns[f"true_{output_name}"] = map(get_label, result.records)
    return columns


def _select_record_columns(
    evaluation: Evaluation, groupings: Sequence[Grouping]
) -> dict[str, Callable[[Record], Any]]:
    """Select the last columns of predictions.csv, whose cells are read from the records.

    Returns:
        For each column title, a function that takes a record and returns its cell.
    """
    results = list(evaluation.views.values())
    records = [record for result in results for record in result.records]
    columns: dict[str, Callable[[Record], Any]] = {}
    column_names = [column.column for grouping in groupings for column in grouping.columns]
    for name in column_names:
        if name in results[0].predicted_values:
            continue  # the labels of an output are already in the column `true_NAME`
        # The prefix keeps a user's column such as "view" distinct from the built-in one.
        title = f"true_{name}" if name in _IDENTITY_COLUMNS else name
        columns[title] = partial(get_column_text, column=name)
    if any(record.subject for record in records):
        columns.setdefault("subject", lambda record: record.subject)
    if any(record.fractional_age for record in records):
        columns["unrounded_age"] = lambda record: (
            record.fractional_age or get_column_text(record, "age")
        )
    if any(ANNOTATED_BOXES_COLUMN in record.columns for record in records):  # a detector was used
        columns["boxes"] = format_boxes
    return columns


def _to_class_name(class_names: Sequence[str], class_index: int, probability: float) -> str:
    return "" if np.isnan(probability) else class_names[class_index]


def _to_csv_number(value: float) -> float | str:
    return "" if np.isnan(value) else round(float(value), 4)
