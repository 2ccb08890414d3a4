"""Parsers for age and gender labels, and the age classes of the benchmarks.

The message of a parser's `ValueError` is a clause such as "which is not a number". The caller
completes it to a sentence such as "labels.csv, line 3: age is 'x', which is not a number". See
`CsvTable.parse_cell`.
"""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mivolo_jax.data.csv.csv_table import MISSING_VALUES, parse_number
from mivolo_jax.errors import UserError

Age = tuple[int, int]  # inclusive (minimum, maximum) in years; both are equal for an exact age
MAX_AGE = 130

# The lower bound of each age class, in years.
FAIRFACE_EDGES = (0, 3, 10, 20, 30, 40, 50, 60, 70)
ADIENCE_EDGES = (0, 4, 7, 14, 24, 36, 46, 57)

# Adience's age classes, each with the non-standard labels that the benchmark maps to it.
_ADIENCE_CLASSES: dict[Age, tuple[int | Age, ...]] = {
    (0, 2): (2, 3),
    (4, 6): (),
    (8, 12): (13, (8, 23), (8, 13)),
    (15, 20): (22,),
    (25, 32): (23, 29, 32, 34, 35, (27, 32)),
    (38, 43): (36, 42, 45, (38, 42), (38, 48)),
    (48, 53): (46, 55, 56),
    (60, 100): (57, 58),
}

# Spreadsheets convert FairFace's "3-9" and "10-19" to dates, in a format that depends on locale.
_AGE_RANGE_BY_DATE = {
    **dict.fromkeys(("03-sep", "3-sep", "sep-03", "09-mar", "9-mar"), (3, 9)),
    **dict.fromkeys(("oct-19", "19-oct"), (10, 19)),
}
_CLOSED_RANGE_PATTERN = re.compile(
    r"[(\[]?(\d+)\s*(?:[-;\N{EN DASH}]|to)\s*(\d+)[)\]]?|[(\[](\d+),\s*(\d+)[)\]]"
)
_OPEN_RANGE_PATTERN = re.compile(r"(?:more than|over|>=?)\s*(\d+)|(\d+)\s*\+")

_GENDER_BY_NAME = {
    **dict.fromkeys(("m", "male", "man", "boy"), 0),
    **dict.fromkeys(("f", "female", "woman", "girl"), 1),
}
_GENDER_CODE_OPTIONS = (
    "male=N and female=N (--male and --female on the command line, config.data.male and "
    "config.data.female in training)"
)


@functools.lru_cache(maxsize=4096)
def parse_age(text: str) -> Age | None:
    """Parse an age label.

    Args:
        text: A number of years, which is rounded, or a range such as "20-29", "(25, 32)" or "70+".

    Returns:
        The age range, or None if `text` is missing or -1. An open range ends at `MAX_AGE`.

    Raises:
        ValueError: `text` is not an age from 0 to `MAX_AGE`.
    """
    text = text.lower()
    if text in _AGE_RANGE_BY_DATE:
        return _AGE_RANGE_BY_DATE[text]
    if match := _CLOSED_RANGE_PATTERN.fullmatch(text) or _OPEN_RANGE_PATTERN.fullmatch(text):
        bounds = [int(group) for group in match.groups() if group]
        min_age, max_age = bounds if len(bounds) == 2 else (bounds[0], MAX_AGE)
    else:
        years = parse_number(text)
        if years is None or years == -1:
            return None
        min_age = max_age = round(years) if years >= 0 else -1  # -0.3 must not round to a valid age
    if not 0 <= min_age <= min(max_age, MAX_AGE):
        raise ValueError(f"which is not an age from 0 to {MAX_AGE}. Write -1 for an unknown age")
    return min_age, max_age


@functools.lru_cache(maxsize=4096)
def parse_fractional_age(text: str) -> float | None:
    """Return the age label `text` without rounding if it is a non-integer number, else None."""
    try:
        years = parse_number(text)
    except ValueError:  # an age range
        return None
    return years if years and not years.is_integer() else None


def format_age(age: Age, separator: str) -> str:
    """Return `age` as one number if it is exact, and otherwise as two, joined by `separator`."""
    min_age, max_age = age
    return str(min_age) if min_age == max_age else f"{min_age}{separator}{max_age}"


def parse_adience_age(text: str) -> Age | None:
    """Return the Adience age class of the label `text`, or None if it is missing."""
    age = parse_age(text)
    if age is None:
        return None
    min_age, max_age = age
    for age_class, aliases in _ADIENCE_CLASSES.items():
        class_min_age, class_max_age = age_class
        is_alias = age in aliases or (min_age == max_age and min_age in aliases)
        if is_alias or (class_min_age <= min_age and max_age <= class_max_age):
            return age_class
    raise ValueError("which is in none of Adience's age classes")


def get_age_class_edges(ages: Iterable[Age]) -> tuple[int, ...]:
    """Return the bin edges that map a predicted age to an age class.

    Args:
        ages: The age labels of a data set. Exact ages are ignored.

    Returns:
        The lower bound of each bin in years, or () if all ages are exact. These are the
        benchmark's edges for FairFace and Adience classes, and otherwise the midpoints between
        adjacent ranges.
    """
    age_ranges = sorted({(min_age, max_age) for min_age, max_age in ages if min_age < max_age})
    if not age_ranges:
        return ()
    if all(map(_is_fairface_class, age_ranges)):
        return FAIRFACE_EDGES
    if all(age in _ADIENCE_CLASSES for age in age_ranges):
        return ADIENCE_EDGES
    midpoint_edges = [
        (previous_max_age + next_min_age) // 2 + 1
        for (_, previous_max_age), (next_min_age, _) in itertools.pairwise(age_ranges)
    ]
    # Ages below the first range and above the last range get separate bins.
    (first_min_age, _), (_, last_max_age) = age_ranges[0], age_ranges[-1]
    return tuple(sorted({0, first_min_age, *midpoint_edges, last_max_age + 1}))


def _is_fairface_class(age: Age) -> bool:
    min_age, max_age = age
    is_oldest_class = min_age == FAIRFACE_EDGES[-1]
    return is_oldest_class or (min_age, max_age + 1) in itertools.pairwise(FAIRFACE_EDGES)


@dataclass(frozen=True)
class GenderCodes:
    """The numbers that encode the genders in a data set.

    If only one gender is specified, as 0 or 1, the other gender gets the remaining number.

    Attributes:
        male: The number for male, or None if unspecified.
        female: The number for female, or None if unspecified.
    """

    male: int | None = None
    female: int | None = None

    def __post_init__(self) -> None:
        if self.is_specified and self.male == self.female:
            raise UserError(f"male and female must be different numbers; both are {self.male}.")

    @property
    def is_specified(self) -> bool:
        """Whether at least one of the numbers is set."""
        return self.male is not None or self.female is not None


ZERO_IS_MALE = GenderCodes(male=0, female=1)


class GenderParser:
    """Parses the cells of one gender column. Call `check_ambiguous_codes` after the last cell."""

    def __init__(self, codes: GenderCodes) -> None:
        """Create a parser that accepts gender names, and the numbers in `codes`."""
        self._gender_by_code: dict[int, int] = {}
        if codes.male is not None:
            self._gender_by_code[codes.male] = 0
        if codes.female is not None:
            self._gender_by_code[codes.female] = 1
        self._has_both_codes = len(self._gender_by_code) == 2
        if len(self._gender_by_code) == 1:
            code, gender = next(iter(self._gender_by_code.items()))
            if code in (0, 1):
                self._gender_by_code[1 - code] = 1 - gender
        self._observed_codes: set[float] = set()
        self._gender_by_text: dict[str, int | None] = {}

    def __call__(self, text: str) -> int | None:
        """Return the gender in `text`: 0 for male, 1 for female, or None if it is unknown."""
        if text not in self._gender_by_text:
            self._gender_by_text[text] = self._parse_gender(text.lower())
        return self._gender_by_text[text]

    def check_ambiguous_codes(self, source_name: object) -> None:
        """Raise a `UserError` that names `source_name` if the only numbers parsed were 1 and -1.

        In that case -1 could be a gender, as it is in CelebA, instead of a missing value.
        """
        if self._observed_codes == {1, -1} and not self._has_both_codes:
            raise UserError(
                f"{source_name} has only the genders 1 and -1, so -1 could be a gender or a "
                f"missing value. Specify both {_GENDER_CODE_OPTIONS}."
            )

    def _parse_gender(self, text: str) -> int | None:
        if text in MISSING_VALUES or text == "u":  # Adience writes "u" for unknown
            return None
        if text in _GENDER_BY_NAME:
            return _GENDER_BY_NAME[text]
        try:
            code: Any = parse_number(text)
        except ValueError:
            raise ValueError("which is not a gender label. Write M, F, or -1 for unknown") from None
        self._observed_codes.add(code)
        if code in self._gender_by_code:
            return self._gender_by_code[code]
        if code == -1:
            return None
        raise ValueError(
            "which is ambiguous because data sets encode genders differently. Write M and F, or "
            f"specify {_GENDER_CODE_OPTIONS}"
        )
