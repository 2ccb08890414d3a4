"""Vote aggregation, on fixed votes and on simulated voters with known error.

A *task* is one image to be labelled. A *control task* is one whose true age is known, on which the
voters' mean absolute error (MAE) is measured.
"""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gaussian_kde

from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.files import write_csv
from mivolo_jax.votes.aggregation import AGGREGATION_METHODS, VoteAggregator
from mivolo_jax.votes.balancing import balance_records
from mivolo_jax.votes.vote_file import Vote, read_votes
from tests.support.commands import run_command


def test_aggregation_methods_give_expected_ages():
    ages = np.array([20, 21, 22, 22, 24, 27, 30, 34, 40, 70], float)
    voter_maes = np.array([0.5] + [1e9] * 9)  # the weights exp(1 / MAE) are e² and nine times 1
    grid = np.linspace(20, 70, 5001)
    density = gaussian_kde(ages, 2 / ages.std(ddof=1))  # a bandwidth of 2 years
    expected = {
        "mean": 31,
        "median": 25.5,
        "interquartile_mean": 26.5,
        "mode": 22,
        "maximum_likelihood": grid[density(grid).argmax()],
        "winsorized_mean": 26.05,
        "truncated_mean": 25.75,
        "weighted_mean": (20 * np.e**2 + ages[1:].sum()) / (np.e**2 + 9),
    }
    actual = {name: method(ages, voter_maes) for name, method in AGGREGATION_METHODS.items()}
    assert actual == pytest.approx(expected, abs=0.051)  # the density peak has steps of 0.1 years


@given(st.lists(st.tuples(st.integers(0, 100), st.floats(0, 30)), min_size=1, max_size=12))
def test_aggregated_age_is_within_range_of_votes(ages_and_maes):
    ages, voter_maes = np.array(ages_and_maes, float).T
    for method in AGGREGATION_METHODS.values():
        assert ages.min() - 1e-6 <= method(ages, voter_maes) <= ages.max() + 1e-6


def write_simulated_votes(path):
    """Write 10 votes on each of 300 tasks, and return the true age of each task.

    The first 100 tasks are control tasks. The voters disagree on the gender of the last task.
    """
    rng = np.random.default_rng(0)
    typical_voters = [f"typical{index}" for index in range(8)]
    # A spreadsheet would evaluate a name that starts with "=", so it must be escaped.
    error_std_by_voter = {"=accurate": 0.6, **dict.fromkeys(typical_voters, 6), "bot": 60}
    dissenting_voters = {"=accurate", "bot", *typical_voters[:3]}
    rows = []
    true_ages = {}
    for index in range(300):
        task = f"{index}.jpg"
        true_age = true_ages[task] = rng.integers(20, 60)
        for voter, error_std in error_std_by_voter.items():
            age = np.clip(round(rng.normal(true_age, error_std)), 0, 120)
            gender = index % 2
            if index == 299:
                gender = 1 if voter in dissenting_voters else 0
            true_age_cell = true_age if index < 100 else ""
            rows.append([task, voter, age, "MF"[gender], true_age_cell])
    write_csv(path, ["Task", "Voter", "Age", "Gender", "True age"], rows)
    return true_ages


def test_votes_command_on_simulated_voters(tmp_path):
    true_ages = write_simulated_votes(tmp_path / "votes.csv")
    (tmp_path / "model.csv").write_text("view,age,true_age\nface,31,30\n")
    options = ("--output", tmp_path, "--predictions", tmp_path / "model.csv")
    assert run_command("votes", tmp_path / "votes.csv", *options) == 0

    summary = json.loads((tmp_path / "summary.json").read_text())
    mae_by_method = {name: metrics["mae"] for name, metrics in summary["methods"].items()}
    assert min(mae_by_method, key=mae_by_method.get) == "weighted_mean"
    assert summary["rejected_voters"] == 1  # "bot"
    assert summary["labels"] == 200
    assert summary["without_gender_consensus"] == 1
    # A normal error with standard deviation 6 has the mean absolute value 6 * sqrt(2 / pi).
    assert summary["human_level"]["median_mae"] == pytest.approx(6 * np.sqrt(2 / np.pi), abs=0.4)

    rows = csv_layout.read_rows(tmp_path / "labels.csv", str, GenderCodes()).rows
    assert np.mean([abs(record.age[0] - true_ages[record.image]) for record, _ in rows]) < 1.2
    assert "'=accurate" in (tmp_path / "voters.csv").read_text()
    assert (tmp_path / "human_error.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("genders", "expected_gender"), [([1, 1, 1, 0], 1), ([1] * 7 + [0] * 3, None)]
)
def test_gender_requires_75_percent_agreement(genders, expected_gender):
    votes = [
        Vote("a", voter=str(index), age=30, gender=gender, true_age=None)
        for index, gender in enumerate(genders)
    ]
    # `VoteAggregator` requires at least one vote on a control task.
    control_vote = Vote("control", voter="0", age=30, gender=0, true_age=30)
    assert VoteAggregator([*votes, control_vote]).aggregate_gender("a") == expected_gender


def test_balance_records_equalizes_genders_per_age_group():
    # Keyed by (age, gender). The age groups with both genders have 8, 3 and 2 of the rarer gender,
    # so the default limit is their median, 3.
    counts = {(22, 0): 9, (23, 1): 8, (31, 0): 5, (34, 1): 3, (47, 0): 2, (47, 1): 2, (80, 1): 4}
    records = [
        Record("x", (age, age), gender)
        for (age, gender), count in counts.items()
        for _ in range(count)
    ]
    sampled_labels = [(record.age[0], record.gender) for record in balance_records(records)]
    assert [sampled_labels.count(label) for label in counts] == [3, 3, 3, 3, 2, 2, 0]


@pytest.mark.parametrize(
    ("csv_rows", "expected_message"),
    [
        ("a.jpg,ann,3,\na.jpg,ann,4,", "line 3: ann has voted"),
        ("a.jpg,ann,3,5\na.jpg,bo,4,6", "true ages"),
        ("a.jpg,ann,3,", "No voter"),
    ],
)
def test_invalid_vote_file_is_rejected(tmp_path, csv_rows, expected_message):
    (tmp_path / "votes.csv").write_text("task,voter,age,true_age\n" + csv_rows)
    with pytest.raises(UserError, match=expected_message):
        VoteAggregator(read_votes(tmp_path / "votes.csv"))


@pytest.mark.parametrize("control_row_index", [0, 2])
def test_repeated_vote_is_accepted_only_on_a_control_task(tmp_path, control_row_index):
    rows = ["a.jpg,v1,30,", "a.jpg,v1,31,"]
    path = tmp_path / "votes.csv"
    path.write_text("\n".join(["task,voter,age,true_age", *rows]))
    with pytest.raises(UserError, match=r"v1 has voted on a\.jpg before"):
        read_votes(path)
    rows.insert(control_row_index, "a.jpg,v2,30,30")
    path.write_text("\n".join(["task,voter,age,true_age", *rows]))
    assert [vote.true_age for vote in read_votes(path)] == [30, 30, 30]
