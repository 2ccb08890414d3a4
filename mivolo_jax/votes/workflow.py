"""The workflow of `mivolo votes`: from a vote file to label files and a summary."""

import contextlib
from pathlib import Path
from typing import Any

from mivolo_jax import plots
from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.errors import UserError
from mivolo_jax.files import (
    PathLike,
    check_outputs_differ_from_inputs,
    write_atomically,
    write_csv,
    write_json,
)
from mivolo_jax.votes import voter_errors
from mivolo_jax.votes.aggregation import AGGREGATION_METHODS, VoteAggregator
from mivolo_jax.votes.balancing import balance_records
from mivolo_jax.votes.vote_file import read_votes

_OUTPUT_FILE_NAMES = ("labels.csv", "balanced.csv", "voters.csv", "summary.json", "human_error.png")


def aggregate_vote_file(
    votes_path: PathLike,
    output_directory: PathLike,
    *,
    method: str = "weighted_mean",
    max_count_per_gender: int | None = None,
    predictions_path: PathLike | None = None,
    gender_codes: GenderCodes = GenderCodes(),
) -> dict[str, Any]:
    """Aggregate a vote file into labels, and write them with statistics on the voters.

    Args:
        votes_path: A CSV file with one row per vote, in the format of `read_votes`.
        output_directory: The directory for labels.csv, balanced.csv, voters.csv, summary.json and
            human_error.png.
        method: A key of `AGGREGATION_METHODS`.
        max_count_per_gender: The maximum number of records of each gender in an age group of
            balanced.csv. See `balance_records` for the default.
        predictions_path: An evaluation's predictions.csv, to plot next to the voters' error.
        gender_codes: The meaning of numeric genders.

    Returns:
        The contents of summary.json: the counts "labels", "without_gender_consensus", "balanced"
        and "rejected_voters"; each aggregation method's error under "methods"; and the individual
        voters' error under "human_level".
    """
    if method not in AGGREGATION_METHODS:
        raise UserError(
            f"Unknown method {method!r}. Choose from: {', '.join(AGGREGATION_METHODS)}."
        )
    output_paths = [Path(output_directory) / name for name in _OUTPUT_FILE_NAMES]
    check_outputs_differ_from_inputs(output_paths, [votes_path, predictions_path or ""])

    aggregator = VoteAggregator(read_votes(votes_path, gender_codes))
    model_ages = voter_errors.read_predictions(predictions_path) if predictions_path else None
    figure = voter_errors.plot_voter_errors(aggregator, model_ages)
    records = aggregator.make_records(method)
    balanced_records = balance_records(records, max_count_per_gender)
    # Voters are scored on control tasks: images whose true age is known. `cs3` is the percentage
    # of their errors that are at most 3 years.
    voter_rows = [
        (voter, len(score.errors), score.mae, score.cs3, score.is_rejected)
        for voter, score in aggregator.voter_scores.items()
    ]
    summary = {
        "labels": len(records),
        "without_gender_consensus": sum(record.gender is None for record in records),
        "balanced": len(balanced_records),
        "rejected_voters": len(aggregator.voter_scores) - len(aggregator.accepted_scores),
        "methods": aggregator.compare_methods(),
        "human_level": voter_errors.summarize_voter_errors(aggregator),
    }

    # Write all temporary files before renaming any over an existing output.
    with contextlib.ExitStack() as stack:
        temporary_paths = [stack.enter_context(write_atomically(path)) for path in output_paths]
        labels_path, balanced_path, voters_path, summary_path, figure_path = temporary_paths
        csv_layout.write_rows(labels_path, records, include_boxes=False)
        csv_layout.write_rows(balanced_path, balanced_records, include_boxes=False)
        write_csv(voters_path, ["voter", "controls", "mae", "cs3", "rejected"], voter_rows)
        write_json(summary_path, summary)
        plots.save_figure(figure_path, figure)
    return summary
