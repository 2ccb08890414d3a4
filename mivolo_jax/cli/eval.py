"""Evaluate a model on a benchmark or on custom labelled data.

Writes metrics.json, predictions.csv, skipped.csv, report.html and samples.npz. `mivolo report`
reads samples.npz. Metrics are reported per view, which is a choice of model inputs: the face only,
the body only, or both.

examples:
  mivolo eval --model starter --dataset fairface --data fairface --group-by race --output report
  mivolo eval --data photos --detector yunet --threshold 18 --challenge 25 --output report
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mivolo_jax.cli import options

# The options that are keyword arguments of `mj.evaluate`.
_EVALUATE_OPTIONS = (
    "dtype",
    "implementation",
    "weights",
    "dataset",
    "annotations",
    "split",
    "allow_missing",
    "male",
    "female",
    "views",
    "detector",
    "confidence",
    "trim",
    "spectrum",
    "batch_size",
    "group_by",
    "cs",
    "threshold",
    "challenge",
    "pictures",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo eval` to `parser`."""
    options.add_model_options(parser)
    options.add_dataset_options(parser)
    parser.add_argument("--output", required=True, type=Path, help="the output directory")
    parser.add_argument(
        "--views",
        type=options.parse_names,
        default=[],
        help="comma-separated views to evaluate, from face,body,both or visible,thermal,fused "
        "(default: all that the model and the data support)",
    )
    parser.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="COLUMNS",
        help="also report the metrics by an annotation column (race), a combination of columns "
        "(race,gender), bin edges (age:13,18,25) or a bin width (age/10); can be repeated",
    )
    parser.add_argument(
        "--threshold",
        type=options.parse_positive_integer,
        metavar="AGE",
        help="report the error rates of an age check: the percentage of people under AGE who are "
        "accepted (false positives), and of people aged AGE or more who are rejected (false "
        "negatives)",
    )
    parser.add_argument(
        "--challenge",
        type=float,
        metavar="AGE",
        help="the minimum estimated age at which a person is accepted (default: --threshold)",
    )
    options.add_detector_options(
        parser, default_description="none; an image without boxes is not cropped"
    )
    parser.add_argument(
        "--cs",
        action="append",
        type=options.parse_positive_integer,
        default=[],
        metavar="YEARS",
        help="report the cumulative score CS@YEARS, the percentage of age errors of at most YEARS; "
        "can be repeated (CS@5 is always reported)",
    )
    parser.add_argument(
        "--batch-size",
        type=options.parse_positive_integer,
        help="the number of samples loaded at a time (default: the model's batch size)",
    )
    parser.add_argument(
        "--pictures",
        action="store_true",
        help="include thumbnails of the samples with the largest errors in report.html",
    )
    options.add_trim_and_spectrum_options(parser)


def run_command(arguments: Namespace) -> None:
    """Run `mivolo eval` with the parsed `arguments`, and print one line of metrics per view."""
    from mivolo_jax.evaluation.workflow import evaluate

    keyword_arguments = {name: getattr(arguments, name) for name in _EVALUATE_OPTIONS}
    summary = evaluate(arguments.model, arguments.data, arguments.output, **keyword_arguments)
    for view, view_summary in summary.items():
        print(f"{view}: {_format_view_summary(view_summary)}")


def _format_view_summary(summary: Mapping[str, Any]) -> str:
    from mivolo_jax.evaluation.report.html import format_input_types

    phrases = [f"count {summary['count']}"]
    phrases += [
        f"{name} {value:.2f}" for name, value in summary.items() if isinstance(value, float)
    ]
    if summary["inputs"]:
        phrases.append(f"scored on {format_input_types(summary['inputs'])}")
    phrases += [f"{count} skipped ({reason})" for reason, count in summary["skipped"].items()]
    return ", ".join(phrases)
