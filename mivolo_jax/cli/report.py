"""Compare several evaluations, or several training runs.

Writes report.html and report.json, in which the directories are labelled A, B, and so on. For
evaluations, the report has each metric's difference from the first evaluation, with a confidence
interval. For runs, it has the differences between their configs, and their overlaid curves.

examples:
  mivolo report evals/before evals/after --output comparison
  mivolo report evals/whole evals/detected --shared-samples --output comparison
  mivolo report runs/a runs/b --output comparison
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mivolo_jax.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo report` to `parser`."""
    parser.add_argument(
        "directories",
        nargs="+",
        metavar="DIRECTORY",
        help="output directories of `mivolo eval`, or run directories of `mivolo train`",
    )
    parser.add_argument("--output", required=True, type=Path, help="the output directory")
    parser.add_argument(
        "--shared-samples",
        action="store_true",
        help="compare only the samples that all evaluations have, even if their boxes differ, as "
        "with different detectors (default: the samples and boxes must be identical)",
    )


def run_command(arguments: Namespace) -> None:
    """Run `mivolo report` with the parsed `arguments`, and print the overall differences."""
    from mivolo_jax.evaluation.report.comparison import write_comparison
    from mivolo_jax.evaluation.storage import is_evaluation_directory

    directory_paths = list(map(Path, arguments.directories))
    # An evaluation that was written into a run directory counts as an evaluation.
    for directory, directory_path in zip(arguments.directories, directory_paths, strict=True):
        if not is_evaluation_directory(directory_path) and _is_run_directory(directory):
            _compare_runs(arguments, directory)
            return
    summary = write_comparison(directory_paths, arguments.output, arguments.shared_samples)
    _print_evaluation_comparison(summary)


def _is_run_directory(directory: str) -> bool:
    from mivolo_jax.checkpoint.paths import resolve_path
    from mivolo_jax.data.training_digests import RUN_FILE

    return (resolve_path(directory) / RUN_FILE).exists()


def _compare_runs(arguments: Namespace, run_directory: str) -> None:
    """Compare the directories in `arguments`, of which `run_directory` is known to be a run."""
    from mivolo_jax.training.run.comparison import write_run_comparison

    for directory in arguments.directories:
        if not _is_run_directory(directory):
            raise UserError(
                f"{run_directory} is a training run, but {directory} is not: it has no run.json. "
                "Pass only runs, or only evaluations."
            )
    if arguments.shared_samples:
        raise UserError(
            f"--shared-samples applies to evaluations, but {run_directory} is a training run. "
            "Omit it."
        )
    _print_run_comparison(write_run_comparison(arguments.directories, arguments.output))


def _print_evaluation_comparison(summary: Mapping[str, Any]) -> None:
    from mivolo_jax.evaluation.report.html import format_input_types, format_metric_value

    for label, provenance in summary["evaluations"].items():
        print(f"{label}: {provenance['folder']}")
    # A view is the combination of model inputs that was scored, such as "face" or "both".
    for view, counts in summary["unpaired"].items():
        omitted_counts = ", ".join(f"{count} of {label}" for label, count in counts.items())
        print(f"{view}: omitted samples that are not shared: {omitted_counts}")
    for view, comparison in summary["views"].items():
        for label, inputs in comparison["inputs"].items():
            metrics = comparison["figures"][label]  # report.json's key for the metrics
            sample_count = metrics["count"]
            print(f"{view}, {label}: count {sample_count}, scored on {format_input_types(inputs)}")
        for pair_name, differences in comparison["differences"].items():
            for metric_name, interval in differences["intervals"].items():
                difference, low, high = (
                    format_metric_value(value, metric_name, is_difference=True)
                    for value in (differences[metric_name], *interval)
                )
                print(f"{view}, {pair_name}: {metric_name} {difference} ({low} to {high})")


def _print_run_comparison(summary: Mapping[str, Any]) -> None:
    for label, run_summary in summary["runs"].items():
        print(f"{label}: {run_summary['directory']}, at step {run_summary['last_step']}")
    for key, values in summary["config_differences"].items():
        labelled_values = ", ".join(f"{label} {value!r}" for label, value in values.items())
        print(f"{key}: {labelled_values}")
    if not summary["config_differences"]:
        print("The configs are identical.")
