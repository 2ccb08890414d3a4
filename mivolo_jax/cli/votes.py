"""Aggregate crowd votes on age and gender into labels, as for the LAGENDA data set.

The CSV has one row per vote, with the columns task, voter, age, gender and true_age. A task is one
person to label. Only control tasks, which measure each voter's accuracy, have a true_age.

example:
  mivolo votes votes.csv --output labels
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from mivolo_jax.cli import options

# The entries of summary.json that are printed as counts.
_COUNT_KEYS = ("labels", "without_gender_consensus", "balanced", "rejected_voters")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo votes` to `parser`."""
    parser.add_argument("votes", metavar="CSV", help="the vote file")
    parser.add_argument("--output", required=True, type=Path, help="the output directory")
    parser.add_argument(
        "--method",
        default="weighted_mean",
        help="the age aggregation method; the command prints the error of every method "
        "(default: weighted_mean)",
    )
    parser.add_argument(
        "--per-cell",
        type=options.parse_positive_integer,
        help="the maximum number of rows per age group and gender in balanced.csv",
    )
    parser.add_argument(
        "--predictions",
        metavar="CSV",
        help="a predictions.csv from `mivolo eval`, whose error is plotted next to the voters'",
    )
    options.add_gender_code_options(parser)


def run_command(arguments: Namespace) -> None:
    """Run `mivolo votes` with the parsed `arguments`."""
    from mivolo_jax.votes.workflow import aggregate_vote_file

    summary = aggregate_vote_file(
        arguments.votes,
        arguments.output,
        method=arguments.method,
        max_count_per_gender=arguments.per_cell,
        predictions_path=arguments.predictions,
        gender_codes=options.get_gender_codes(arguments),
    )
    _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    # CS@5, the cumulative score, is the percentage of age errors of at most 5 years.
    print(f"{'method':20}{'MAE':>7}{'CS@5':>8}")
    for method, metrics in summary["methods"].items():
        print(f"{method:20}{metrics['mae']:7.2f}{metrics['cs5']:8.2f}")
    counts = [f"{key.replace('_', ' ')}: {summary[key]}" for key in _COUNT_KEYS]
    print(", ".join(counts))
    voter_errors = summary["human_level"]
    mean_mae, voter_count = voter_errors["mean_mae"], voter_errors["voters"]
    print(f"human level: mean MAE {mean_mae:.2f} over {voter_count} voters")
