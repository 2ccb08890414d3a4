"""The report of `mivolo report` on run directories: config differences and overlaid curves."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mivolo_jax import plots
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.checkpoint.runs import read_best_checkpoint
from mivolo_jax.data.training_digests import RUN_FILE
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.report.comparison import (
    check_output_directory,
    generate_letter_labels,
    write_comparison_files,
)
from mivolo_jax.evaluation.report.html import render_template
from mivolo_jax.files import PathLike
from mivolo_jax.training.run.directory import fill_default_settings, read_run_file
from mivolo_jax.training.run.logs import read_metric_rows


def write_run_comparison(
    run_directories: Sequence[PathLike], output_directory: Path
) -> dict[str, Any]:
    """Compare training runs, and write report.html and report.json.

    Args:
        run_directories: Local or remote run directories, which the report labels A, B, C and so on.
            A run may be unfinished.
        output_directory: The directory to write to. It must not contain an evaluation's files.

    Returns:
        The contents of report.json. `runs` has each run's `directory`, `last_step`, `best`
        checkpoint and `curves`. `config_differences` maps each key that differs to its values.

    Raises:
        UserError: If `output_directory` cannot be used, or a run's files are corrupt.
    """
    check_output_directory(output_directory)
    directory_by_letter = dict(zip(generate_letter_labels(), run_directories, strict=False))
    settings_by_run = {
        letter: _read_settings(directory) for letter, directory in directory_by_letter.items()
    }
    metric_rows = {
        letter: read_metric_rows(directory) for letter, directory in directory_by_letter.items()
    }
    runs = {
        letter: _summarize_run(path, metric_rows[letter])
        for letter, path in directory_by_letter.items()
    }
    summary = {"runs": runs, "config_differences": _find_differences(settings_by_run)}
    # JSON has no NaN or infinity, which a diverged run can log, so they become strings.
    summary = json.loads(json.dumps(summary), parse_constant=str)

    best_checkpoints = [run["best"] for run in runs.values() if run["best"]]
    metric_names = (name for best in best_checkpoints for name in best["metrics"])
    # The runs of release 0.1.0 have an empty fingerprint.
    validation_fingerprints = {best["validation"] for best in best_checkpoints} - {""}
    figure = plots.plot_curves(metric_rows)
    page = render_template(
        "runs.html",
        runs=runs,
        config_differences=summary["config_differences"],
        metric_names=list(dict.fromkeys(metric_names)),
        validation_set_count=len(validation_fingerprints),
        curves=plots.to_png(figure) if figure else None,
    )
    write_comparison_files(output_directory, page, summary)
    return summary


def _read_settings(run_directory: PathLike) -> dict[str, Any]:
    stored_settings = read_run_file(run_directory).get("config")
    if not isinstance(stored_settings, dict):
        raise UserError(
            f"{run_directory} has a {RUN_FILE} that training did not write. Pass the directory "
            "that was the --workdir of `mivolo train`."
        )
    return fill_default_settings(stored_settings)


def _summarize_run(
    run_directory: PathLike, metric_rows: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    best = read_best_checkpoint(resolve_path(run_directory))
    best_summary = None
    if best:
        best_summary = {
            "step": best.step,
            "validation": best.validation_fingerprint,
            "metrics": best.metrics,
        }
    return {
        "directory": os.fspath(run_directory),
        "last_step": max((row["step"] for row in metric_rows), default=0),
        "best": best_summary,
        "curves": plots.collect_curves(metric_rows),
    }


def _find_differences(
    settings_by_run: Mapping[str, Mapping[str, Any]],
) -> dict[str, dict[str, Any]]:
    """Return {key: {run letter: value}} for the keys that differ. A missing value is None."""
    differences = {}
    all_keys = {key for settings in settings_by_run.values() for key in settings}
    for key in sorted(all_keys):
        values = {letter: settings.get(key) for letter, settings in settings_by_run.items()}
        first_value, *other_values = values.values()
        if any(value != first_value for value in other_values):
            differences[key] = values
    return differences
