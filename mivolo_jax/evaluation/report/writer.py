"""Writing the output files of `mivolo eval`.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mivolo_jax.data.records import write_skipped
from mivolo_jax.evaluation.groups import Grouping
from mivolo_jax.evaluation.report.html import collect_metric_names, render_template
from mivolo_jax.evaluation.report.largest_errors import find_largest_errors, render_thumbnail
from mivolo_jax.evaluation.report.plots import render_label_plots, render_view_plots
from mivolo_jax.evaluation.report.published import find_published_results
from mivolo_jax.evaluation.report.threshold_plots import render_threshold_plots
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.scoring import Evaluation
from mivolo_jax.evaluation.storage import SAMPLES_FILE_NAME, save_samples
from mivolo_jax.evaluation.summary import generate_prediction_rows
from mivolo_jax.files import write_atomically, write_csv, write_json, write_text

OUTPUT_FILE_NAMES = (
    "metrics.json",
    "predictions.csv",
    "skipped.csv",
    "report.html",
    SAMPLES_FILE_NAME,
)


def write_report(
    output_directory: Path,
    evaluation: Evaluation,
    samples_by_view: Mapping[str, Samples],
    summary: Mapping[str, Any],
    provenance: Mapping[str, Any],
    groupings: Sequence[Grouping],
    include_thumbnails: bool,
) -> None:
    """Write the files in `OUTPUT_FILE_NAMES`.

    Args:
        output_directory: The directory to write to. Existing output files are replaced.
        evaluation: The result of `run.evaluate`.
        samples_by_view: The scored samples, by view name.
        summary: The contents of metrics.json.
        provenance: The model, data and options, from `provenance.build_provenance`.
        groupings: The `--group-by` options. The columns that they use are added to predictions.csv.
        include_thumbnails: Whether report.html shows the images with the largest errors.
    """
    dataset = evaluation.dataset
    html = render_template(
        "evaluation.html",
        provenance=provenance,
        summary=summary,
        metric_names=collect_metric_names(summary.values()),
        published_results=find_published_results(dataset),
        sections={
            view: _build_view_section(evaluation, view, samples, summary[view], include_thumbnails)
            for view, samples in samples_by_view.items()
        },
    )
    prediction_rows = generate_prediction_rows(evaluation, groupings)
    prediction_header = next(prediction_rows)
    skipped_records = list(dataset.skipped)
    for result in evaluation.views.values():
        skipped_records += result.skipped
    # Remove duplicates, because an unreadable image is skipped once in every view.
    skipped_records = list(dict.fromkeys(skipped_records))

    # Write all temporary files before renaming any over an existing output.
    with contextlib.ExitStack() as stack:
        temporary_paths = {
            name: stack.enter_context(write_atomically(output_directory / name))
            for name in OUTPUT_FILE_NAMES
        }
        write_csv(temporary_paths["predictions.csv"], prediction_header, prediction_rows)
        write_skipped(temporary_paths["skipped.csv"], skipped_records)
        save_samples(temporary_paths[SAMPLES_FILE_NAME], provenance, samples_by_view)
        write_text(temporary_paths["report.html"], html)
        write_json(temporary_paths["metrics.json"], summary)


def _build_view_section(
    evaluation: Evaluation,
    view: str,
    samples: Samples,
    summary: Mapping[str, Any],
    include_thumbnails: bool,
) -> dict[str, Any]:
    """Return the plots and tables of one view, as variables for evaluation.html."""
    largest_errors = find_largest_errors(samples)
    thumbnails = {}
    if include_thumbnails:
        rows = {error.row for errors in largest_errors.values() for error in errors}
        for row in rows:
            thumbnails[row] = render_thumbnail(evaluation.dataset, samples.records[row], view)
    threshold_summary = summary.get("threshold")
    return {
        "threshold_plots": threshold_summary and render_threshold_plots({"": threshold_summary}),
        "prediction_plots": render_view_plots(evaluation, view),
        "label_plots": render_label_plots([samples]),
        "largest_errors": largest_errors,
        "thumbnails": thumbnails,
    }
