"""The report of `mivolo report`: evaluations of the same samples, with paired differences.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
The evaluations are labelled with the letters A, B, C and so on.
"""

import dataclasses
import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.groups import group_rows_by_value
from mivolo_jax.evaluation.intervals import Bootstrap
from mivolo_jax.evaluation.pairing import load_paired_evaluations
from mivolo_jax.evaluation.report.html import collect_metric_names, render_template
from mivolo_jax.evaluation.report.largest_errors import find_largest_errors
from mivolo_jax.evaluation.report.plots import render_age_comparison_plots, render_label_plots
from mivolo_jax.evaluation.report.threshold_plots import render_threshold_plots
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.files import write_atomically, write_json, write_text

# Normalized column names have no spaces, so this name cannot collide with a user's column.
_AGE_GROUP_COLUMN = "true age"


def write_comparison(
    evaluation_directories: Sequence[Path], output_directory: Path, shared_samples: bool = False
) -> dict[str, Any]:
    """Compare stored evaluations, and write report.html and report.json.

    Args:
        evaluation_directories: Output directories of `mivolo eval`, which the report labels A, B, C
            and so on. Each view's baseline is the first evaluation that has that view.
        output_directory: The directory to write to. It must not contain an evaluation.
        shared_samples: Whether to compare the samples that the evaluations share, even if their
            boxes differ, instead of requiring identical samples.

    Returns:
        The contents of report.json.

    Raises:
        UserError: If `output_directory` cannot be used, or the evaluations cannot be paired.
    """
    check_output_directory(output_directory)
    paired_evaluations = load_paired_evaluations(evaluation_directories, shared_samples)
    evaluation_by_letter = dict(zip(generate_letter_labels(), paired_evaluations, strict=False))
    # Both are keyed by view name, then by evaluation letter.
    samples_by_view: dict[str, dict[str, Samples]] = {}
    unpaired_counts: dict[str, dict[str, int]] = {}
    for letter, evaluation in evaluation_by_letter.items():
        for view, samples in evaluation.views.items():
            samples_by_view.setdefault(view, {})[letter] = samples
        for view, count in evaluation.unpaired_counts.items():
            unpaired_counts.setdefault(view, {})[letter] = count
    summary: dict[str, Any] = {
        "evaluations": {
            letter: {"folder": str(evaluation.directory), **evaluation.provenance}
            for letter, evaluation in evaluation_by_letter.items()
        },
        "unpaired": unpaired_counts,
        "views": {
            view: _compare_view(samples_by_letter)
            for view, samples_by_letter in samples_by_view.items()
        },
    }
    for letter, evaluation in evaluation_by_letter.items():
        if age_threshold := evaluation.age_threshold:
            # The error rates of an age check by challenge age: the minimum estimate that passes.
            for view, samples in evaluation.views.items():
                summary["views"][view].setdefault("threshold", {})[letter] = {
                    **dataclasses.asdict(age_threshold),
                    "by_challenge": age_threshold.summarize_by_challenge(samples),
                }
    sections = {
        view: _build_view_section(samples_by_letter, summary["views"][view])
        for view, samples_by_letter in samples_by_view.items()
    }
    html = render_template("comparison.html", **summary, sections=sections)
    write_comparison_files(output_directory, html, summary)
    return summary


def write_comparison_files(output_directory: Path, html: str, summary: Mapping[str, Any]) -> None:
    """Write `html` as report.html and `summary` as report.json to `output_directory`."""
    # Write both temporary files before renaming either over an existing output.
    with (
        write_atomically(output_directory / "report.html") as html_path,
        write_atomically(output_directory / "report.json") as json_path,
    ):
        write_text(html_path, html)
        write_json(json_path, summary)


def check_output_directory(output_directory: Path) -> None:
    """Raise `UserError` if `output_directory` is a file or contains an evaluation."""
    if output_directory.is_file():
        raise UserError(f"The output path {output_directory} is a file. Pass a directory.")
    if (output_directory / "metrics.json").exists():
        raise UserError(
            f"The output directory {output_directory} contains an evaluation, whose report.html "
            "would be overwritten. Choose another directory."
        )


def generate_letter_labels() -> Iterator[str]:
    """Yield labels for compared evaluations or runs: A to Z, then AA, AB and so on."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_uppercase, repeat=length):
            yield "".join(letters)


def _compare_view(samples_by_letter: Mapping[str, Samples]) -> dict[str, Any]:
    """Return one view's entry in report.json: its metrics, overall and for each group."""
    letters = list(samples_by_letter)
    evaluations = list(samples_by_letter.values())
    # All evaluations have the same samples, so use the first evaluation that recorded subjects.
    subjects = next(
        (samples.subjects for samples in evaluations if any(samples.subjects)),
        evaluations[0].subjects,
    )
    bootstrap = Bootstrap(evaluations, subjects)

    def compare_rows(rows: np.ndarray) -> dict[str, Any]:
        result = bootstrap.compute_resampled_metrics(rows)
        metrics_by_letter = {
            letter: result.summarize_metrics(index) for index, letter in enumerate(letters)
        }
        differences = {
            f"{letters[index]} - {letters[0]}": result.summarize_difference(index, baseline_index=0)
            for index in range(1, len(letters))
        }
        # In report.json, "figures" is the key of the metrics.
        return {"figures": metrics_by_letter, "differences": differences}

    groups = {}
    for grouping_name, group_names in _collect_group_columns(evaluations).items():
        groups[grouping_name] = {
            group_name: compare_rows(rows)
            for group_name, rows in group_rows_by_value(group_names).items()
        }
    input_counts = {
        letter: samples.count_input_types() for letter, samples in samples_by_letter.items()
    }
    return {**compare_rows(np.arange(len(subjects))), "inputs": input_counts, "groups": groups}


def _collect_group_columns(evaluations: Sequence[Samples]) -> dict[str, np.ndarray]:
    """Return each sample's group, by grouping name: true age, then each `--group-by` option."""
    columns = {}
    for samples in evaluations:
        if "age" in samples.regression_outputs and any(samples.label_texts["age"]):
            age_groups = [_get_age_group(label) for label in samples.label_texts["age"]]
            columns[_AGE_GROUP_COLUMN] = np.array(age_groups, object)
            break
    for samples in evaluations:
        columns |= samples.groups
    return columns


def _get_age_group(label: str) -> str:
    """Return the decade of an exact age, such as "20-29", or any other `label` unchanged."""
    if not label.isdigit():
        return label
    start = int(label) // 10 * 10
    return f"{start}-{start + 9}"


def _build_view_section(
    samples_by_letter: Mapping[str, Samples], comparison: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the plots and tables of one view, as variables for comparison.html."""
    threshold_summaries = comparison.get("threshold")
    return {
        "threshold_plots": threshold_summaries and render_threshold_plots(threshold_summaries),
        "metric_names": collect_metric_names(comparison["figures"].values()),
        "age_plots": render_age_comparison_plots(samples_by_letter),
        "label_plots": render_label_plots(list(samples_by_letter.values())),
        "largest_errors": {
            letter: find_largest_errors(samples) for letter, samples in samples_by_letter.items()
        },
    }
