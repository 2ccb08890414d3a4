"""Scoring voters on control tasks, and aggregating their votes into labels.

The MiVOLO paper labelled the LAGENDA data set with this method.
A *task* is one image to be labelled. A *control task* is one whose true age is known.
MAE is the mean absolute error in years. CS@k is the percentage of errors of at most k years.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.metrics import compute_cumulative_score, compute_winsorized_mean
from mivolo_jax.votes.vote_file import Vote

MIN_CS3_PERCENT = 20.0  # a voter below this CS@3 is rejected
MIN_GENDER_AGREEMENT = 0.75  # the fraction of a task's votes that must agree
_KERNEL_BANDWIDTH_YEARS = 2


@dataclass(frozen=True)
class VoterScore:
    """A voter's accuracy on the control tasks.

    Attributes:
        errors: The absolute age error of each vote in years, of shape [votes].
    """

    errors: np.ndarray

    @property
    def mae(self) -> float:
        """The mean absolute error in years."""
        return float(self.errors.mean())

    @property
    def cs3(self) -> float:
        """The percentage of errors of at most 3 years."""
        return float(compute_cumulative_score(self.errors, 3).mean())

    @property
    def is_rejected(self) -> bool:
        """Whether the voter is too inaccurate for their votes to be used."""
        return self.cs3 < MIN_CS3_PERCENT


def score_voters(votes: Iterable[Vote]) -> dict[str, VoterScore]:
    """Score the voters on the control tasks.

    Args:
        votes: The votes on all tasks.

    Returns:
        The score of each voter who estimated an age on a control task, by name.

    Raises:
        UserError: If no voter estimated an age on a control task, or every voter is rejected.
    """
    errors_by_voter = collections.defaultdict(list)
    for vote in votes:
        if vote.age is not None and vote.true_age is not None:
            errors_by_voter[vote.voter].append(abs(vote.age - vote.true_age))
    scores = {voter: VoterScore(np.array(errors)) for voter, errors in errors_by_voter.items()}
    if all(score.is_rejected for score in scores.values()):
        raise UserError(
            f"No voter has a CS@3 of at least {MIN_CS3_PERCENT:.0f}% on the control tasks "
            f"({len(scores)} voters have a control task). Check that the true_age column is set "
            "for those tasks."
        )
    return scores


def _compute_mode(ages: np.ndarray, voter_maes: np.ndarray) -> float:
    """Return the most frequent of `ages`. In a tie, return the one closest to the median."""
    values, counts = np.unique(ages, return_counts=True)
    modes = values[counts == counts.max()]
    return modes[np.abs(modes - np.median(ages)).argmin()]


def _compute_density_peak(ages: np.ndarray, voter_maes: np.ndarray) -> float:
    """Return the age, to 0.1 years, at which a Gaussian kernel density of `ages` is highest."""
    grid = np.arange(ages.min(), ages.max() + 0.05, 0.1)
    squared_distances = (grid[:, None] - ages) ** 2
    density = np.exp(-squared_distances / (2 * _KERNEL_BANDWIDTH_YEARS**2)).sum(axis=1)
    return grid[density.argmax()]


def _compute_weighted_mean(ages: np.ndarray, voter_maes: np.ndarray) -> float:
    """Return the mean of `ages` with weights proportional to exp(1 / `voter_maes`)."""
    return ages @ special.softmax(1 / np.maximum(voter_maes, 1e-6))


# Each method maps one task's age votes and their voters' MAEs, both of shape [votes], to an age.
AGGREGATION_METHODS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "mean": lambda ages, _: ages.mean(),
    "median": lambda ages, _: np.median(ages),
    "interquartile_mean": lambda ages, _: stats.trim_mean(ages, 0.25),
    "mode": _compute_mode,
    "maximum_likelihood": _compute_density_peak,
    "winsorized_mean": lambda ages, _: compute_winsorized_mean(ages),
    "truncated_mean": lambda ages, _: stats.trim_mean(ages, 0.3),
    "weighted_mean": _compute_weighted_mean,
}


class VoteAggregator:
    """Aggregates the votes of all voters who are not rejected.

    Attributes:
        voter_scores: The result of `score_voters`.
        accepted_scores: The entries of `voter_scores` that are not rejected.
        votes_by_task: The votes of accepted voters, and of voters with no control task.
    """

    def __init__(self, votes: Sequence[Vote]) -> None:
        """Score the voters and group `votes` by task."""
        self.voter_scores = score_voters(votes)
        self.accepted_scores = {
            voter: score for voter, score in self.voter_scores.items() if not score.is_rejected
        }
        self._error_sums_and_counts = {
            voter: (score.errors.sum(), len(score.errors))
            for voter, score in self.accepted_scores.items()
        }
        # The MAE that is assumed for a voter who has no control task.
        self._default_mae = float(np.mean([score.mae for score in self.accepted_scores.values()]))
        self.votes_by_task: dict[str, list[Vote]] = {}
        for vote in votes:
            is_unscored = vote.voter not in self.voter_scores
            if is_unscored or vote.voter in self.accepted_scores:
                self.votes_by_task.setdefault(vote.task, []).append(vote)

    def _compute_leave_one_out_mae(self, vote: Vote) -> float:
        """Return the voter's MAE without `vote`, so that no vote is weighted by its own error."""
        error_sum, count = self._error_sums_and_counts.get(vote.voter, (0.0, 0))
        if vote.age is not None and vote.true_age is not None:
            error_sum -= abs(vote.age - vote.true_age)
            count -= 1
        return error_sum / count if count > 0 else self._default_mae

    def aggregate_age(self, task: str, method: str) -> float | None:
        """Return the age for `task` in years by `method`, or None if it has no age votes."""
        votes = [vote for vote in self.votes_by_task[task] if vote.age is not None]
        if not votes:
            return None
        ages = np.array([vote.age for vote in votes])
        voter_maes = np.array([self._compute_leave_one_out_mae(vote) for vote in votes])
        return float(AGGREGATION_METHODS[method](ages, voter_maes))

    def aggregate_gender(self, task: str) -> int | None:
        """Return the gender for `task` (0 male, 1 female), or None if too few votes agree."""
        genders = [vote.gender for vote in self.votes_by_task[task] if vote.gender is not None]
        for gender in (0, 1):
            if genders and genders.count(gender) >= MIN_GENDER_AGREEMENT * len(genders):
                return gender
        return None

    def make_records(self, method: str = "weighted_mean") -> list[Record]:
        """Return a labelled record for every task that is not a control task.

        Args:
            method: A key of `AGGREGATION_METHODS`.

        Returns:
            One record per task, with the age rounded and the vote count in the column "votes".
        """
        records = []
        for task, votes in self.votes_by_task.items():
            if votes[0].true_age is not None:  # a control task
                continue
            age = self.aggregate_age(task, method)
            age_range = None if age is None else (round(age), round(age))
            gender = self.aggregate_gender(task)
            records.append(Record(task, age_range, gender, columns={"votes": str(len(votes))}))
        return records

    def compare_methods(self) -> dict[str, dict[str, float]]:
        """Return each method's "mae" and "cs5" on the control tasks (MiVOLO paper, Table 1)."""
        metrics_by_method = {}
        for method in AGGREGATION_METHODS:
            errors = self._compute_control_errors(method)
            metrics_by_method[method] = {
                "mae": float(errors.mean()),
                "cs5": float(compute_cumulative_score(errors, 5).mean()),
            }
        return metrics_by_method

    def _compute_control_errors(self, method: str) -> np.ndarray:
        errors = []
        for task, votes in self.votes_by_task.items():
            true_age = votes[0].true_age
            if true_age is None:
                continue
            age = self.aggregate_age(task, method)
            if age is not None:
                errors.append(abs(age - true_age))
        return np.array(errors)
