"""The age errors of individual voters, as in the MiVOLO paper's Figures 9 and 10.

The errors are measured on *control tasks*: images whose true age is known. MAE is the mean absolute
error in years.
"""

from typing import Any

import numpy as np

from mivolo_jax import plots
from mivolo_jax.data.csv.csv_table import CsvTable, parse_number
from mivolo_jax.evaluation.report.plots import plot_error_by_age
from mivolo_jax.files import PathLike
from mivolo_jax.votes.aggregation import VoteAggregator

MIN_CONTROL_TASK_COUNT = 20  # the paper's threshold for including a voter in the statistics


def _get_voter_maes(aggregator: VoteAggregator) -> list[float]:
    """Return the MAEs of the accepted voters with at least `MIN_CONTROL_TASK_COUNT` control tasks.

    If no voter has that many, return the MAEs of all accepted voters.
    """
    scores = list(aggregator.accepted_scores.values())
    reliable_scores = [score for score in scores if len(score.errors) >= MIN_CONTROL_TASK_COUNT]
    return [score.mae for score in reliable_scores or scores]


def summarize_voter_errors(aggregator: VoteAggregator) -> dict[str, float]:
    """Return the number of voters in `aggregator`, and their mean, median and lowest MAE."""
    maes = _get_voter_maes(aggregator)
    return {
        "voters": len(maes),
        "mean_mae": float(np.mean(maes)),
        "median_mae": float(np.median(maes)),
        "best_mae": min(maes),
    }


def read_predictions(path: PathLike) -> np.ndarray:
    """Read a model's age predictions.

    Args:
        path: The predictions.csv of an evaluation. If its `view` column has several values, such as
            "face" and "both", only the rows of the last view are used.

    Returns:
        The (true, predicted) ages in years, of shape [samples, 2].
    """
    table = CsvTable(path, ["view", "age", "true_age"])
    pairs_by_view: dict[str, list[tuple[float, float]]] = {}
    for row in table:
        true_age = table.parse_cell(row, "true_age", parse_number)
        predicted_age = table.parse_cell(row, "age", parse_number)
        if true_age is not None and predicted_age is not None:
            pairs_by_view.setdefault(row["view"], []).append((true_age, predicted_age))
    if not pairs_by_view:
        raise table.make_error("no row has values for both age and true_age")
    last_view = list(pairs_by_view)[-1]
    return np.array(pairs_by_view[last_view])


def plot_voter_errors(aggregator: VoteAggregator, model_ages: np.ndarray | None = None) -> Any:
    """Plot a histogram of the voters' MAEs, and their error by true age.

    Args:
        aggregator: The votes and the voters' scores.
        model_ages: A model's (true, predicted) ages from `read_predictions`, for comparison.

    Returns:
        A Matplotlib figure with two panels.
    """
    figure, (histogram_axes, age_axes) = plots.make_panels(2)
    histogram_axes.hist(_get_voter_maes(aggregator), bins=20)
    histogram_axes.set(
        title="Error across voters", xlabel="MAE on control tasks, years", ylabel="voters"
    )
    age_pairs = np.array(
        [
            (vote.true_age, vote.age)
            for votes in aggregator.votes_by_task.values()
            for vote in votes
            if vote.true_age is not None and vote.age is not None
        ]
    )
    true_ages, voted_ages = age_pairs.T
    plot_error_by_age(age_axes, true_ages, voted_ages, "voters")
    if model_ages is not None:
        true_ages, predicted_ages = model_ages.T
        plot_error_by_age(age_axes, true_ages, predicted_ages, "model")
    age_axes.legend()
    return figure
