"""Reading a CSV file of crowd votes.

A *task* is one image to be labelled. A *control task* is one whose true age is known.
"""

from typing import NamedTuple

from mivolo_jax.data.column_aliases import VOTE_FILE_ALIASES
from mivolo_jax.data.csv.csv_layout import get_image_key, parse_image_name
from mivolo_jax.data.csv.csv_table import CsvTable, parse_number
from mivolo_jax.data.identifiers import fold_identifier
from mivolo_jax.data.labels import GenderCodes, GenderParser, parse_age
from mivolo_jax.files import PathLike, unescape_cell


class Vote(NamedTuple):
    """One voter's estimate for one image.

    Attributes:
        task: The image name, as written in the task's first row.
        voter: The voter's name, normalized by `fold_identifier`.
        age: The estimated age in years, or None.
        gender: The estimated gender: 0 for male, 1 for female, or None.
        true_age: The true age in years for a control task, which measures the voters' accuracy.
            None for a task that is to be labelled.
    """

    task: str
    voter: str
    age: float | None
    gender: int | None
    true_age: float | None


def read_votes(path: PathLike, gender_codes: GenderCodes = GenderCodes()) -> list[Vote]:
    """Read a file with one row per vote.

    Args:
        path: A CSV file with the columns task, voter, age, true_age and optionally gender. A task
            is a control task if any of its rows has a true_age.
        gender_codes: The meaning of numeric genders.

    Returns:
        The votes in file order. Every vote on a control task has its `true_age`.

    Raises:
        UserError: If a task has two true ages, or a voter has two votes on a non-control task.
    """
    table = CsvTable(path, ["img_name", "voter", "age", "true_age"], VOTE_FILE_ALIASES)
    parse_gender = GenderParser(gender_codes)
    votes = []
    task_by_key: dict[str, str] = {}
    true_ages: dict[str, float] = {}
    task_voter_pairs: set[tuple[str, str]] = set()
    # A repeated vote is valid on a control task. These errors are raised after the loop, because a
    # later row may give the task a true age.
    duplicate_vote_errors: dict[str, Exception] = {}
    for row in table:
        task = parse_image_name(row["img_name"])
        task = task_by_key.setdefault(get_image_key(task), task)  # as written in its first row
        voter = fold_identifier(unescape_cell(row["voter"]))
        age = table.parse_cell(row, "age", _parse_fractional_age)
        true_age = table.parse_cell(row, "true_age", _parse_fractional_age)
        gender = table.parse_cell(row, "gender", parse_gender)
        if not (task and voter):
            raise table.make_error(f"task is {task!r} and voter is {voter!r}; both are required")
        if true_age is not None and true_ages.setdefault(task, true_age) != true_age:
            raise table.make_error(f"{task} has two true ages, {true_ages[task]} and {true_age}")
        if (task, voter) in task_voter_pairs and task not in duplicate_vote_errors:
            message = f"{voter} has voted on {task} before. Remove one of the rows"
            duplicate_vote_errors[task] = table.make_error(message)
        task_voter_pairs.add((task, voter))
        votes.append(Vote(task, voter, age, gender, true_age))
    for task, error in duplicate_vote_errors.items():
        if task not in true_ages:
            raise error
    parse_gender.check_ambiguous_codes(path)
    return [vote._replace(true_age=true_ages.get(vote.task)) for vote in votes]


def _parse_fractional_age(text: str) -> float | None:
    """Validate `text` like `parse_age`, but return the years without rounding."""
    return None if parse_age(text) is None else parse_number(text)
