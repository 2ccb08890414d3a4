"""The groups of `--group-by`: the values of a column, numeric bins, and their combinations.

A *grouping* is one `--group-by` option, such as "gender,age/10". It assigns each record to one
*group*, such as "female & 20-29". Columns that are combined in this way are *crossed*.
"""

import bisect
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mivolo_jax.data.csv.csv_table import normalize_column_name
from mivolo_jax.data.labels import Age
from mivolo_jax.data.records import Record
from mivolo_jax.data.traits import get_column_text, get_trait_value, resolve_column_name
from mivolo_jax.errors import UserError

_MISSING_GROUP = "(none)"
_GROUP_SEPARATOR = " & "
_NUMBER_REGEX = r"-?\d+(?:\.\d+)?"
# A comma separates two columns, unless a bin edge follows it.
_COLUMN_SEPARATOR_PATTERN = re.compile(rf",(?!\s*{_NUMBER_REGEX}\s*(?:,|$))")
_BIN_EDGES_PATTERN = re.compile(rf"(.+):\s*({_NUMBER_REGEX}(?:\s*,\s*{_NUMBER_REGEX})*)")
_BIN_WIDTH_PATTERN = re.compile(rf"(.+)/\s*({_NUMBER_REGEX})")
_OPTION_NAME = "group_by (--group-by)"
_SYNTAX_HINT = (
    f"{_OPTION_NAME} takes a column (race), crossed columns (race,gender), bin edges "
    "(age:13,18,25) or a bin width (age/10)."
)


@dataclass(frozen=True)
class GroupColumn:
    """One column of a grouping, whose groups are its distinct values or numeric bins.

    A bin includes its lower edge. Without `edges` or `width`, the values are not binned.

    Attributes:
        column: The normalized column name.
        edges: The bin edges in ascending order, or () if unused.
        width: The width of equal bins, whose edges are its multiples, or 0 if unused.
    """

    column: str
    edges: tuple[float, ...] = ()
    width: float = 0

    @property
    def name(self) -> str:
        """The canonical `--group-by` expression, such as "age:18,25"."""
        if self.edges:
            return f"{self.column}:{','.join(map(_format_number, self.edges))}"
        return f"{self.column}/{_format_number(self.width)}" if self.width else self.column

    def get_group(self, record: Record) -> str:
        """Return the name of the group of `record`, or "" if it has no value in the column."""
        text = get_column_text(record, self.column)
        if not text or not (self.edges or self.width):
            return text
        if self.column == "age" and (age := get_completed_age(record)):
            return self._get_age_group(age)
        start, end = self._find_bin(get_trait_value(record, self.column, ()))
        if start == -math.inf:
            return f"<{_format_number(end)}"
        if end == math.inf:
            return f"{_format_number(start)}+"
        return f"{_format_number(start)} to <{_format_number(end)}"

    def _get_age_group(self, age: Age) -> str:
        min_age, max_age = age
        start, end = self._find_bin(min_age)
        if max_age >= end:
            return f"{format_age(age)} (spans bins)"
        if end == math.inf:
            return f"{int(start)}+"
        return format_age((int(max(start, 0)), int(end) - 1))

    def _find_bin(self, value: float) -> tuple[float, float]:
        if self.width:
            # Round first, because 0.3 / 0.1 is slightly below 3 in floating point.
            index = math.floor(round(value / self.width, 9))
            return index * self.width, (index + 1) * self.width
        index = bisect.bisect_right(self.edges, value)
        bounds = (-math.inf, *self.edges, math.inf)
        return bounds[index], bounds[index + 1]


@dataclass(frozen=True)
class Grouping:
    """One `--group-by` option.

    Attributes:
        columns: One or more columns. Each combination of their groups that occurs is a group.
    """

    columns: tuple[GroupColumn, ...]

    @property
    def name(self) -> str:
        """The key under `groups` in metrics.json, such as "gender,age/10"."""
        return ",".join(column.name for column in self.columns)

    def get_group(self, record: Record) -> str:
        """Return the name of the group of `record`, such as "female & 20-29"."""
        groups = [column.get_group(record) for column in self.columns]
        if len(groups) == 1:
            return groups[0]
        return _GROUP_SEPARATOR.join(map(_format_crossed_group, groups))


def _format_crossed_group(group: str) -> str:
    """Format one column's `group` for use in the name of a crossed group."""
    if "&" in group:  # quoting keeps ("a & b", "c") and ("a", "b & c") distinct
        return json.dumps(group, ensure_ascii=False)
    return group or _MISSING_GROUP


def parse_grouping(expression: str, records: Sequence[Record]) -> Grouping:
    """Parse a `--group-by` option.

    Args:
        expression: Comma-separated columns. `COLUMN:EDGE,EDGE` or `COLUMN/WIDTH` bins a numeric
            column. A column whose name equals the whole `expression` takes precedence.
        records: The records to be grouped.

    Raises:
        UserError: If a column has no values, bins are invalid, or a binned column is not numeric.
    """
    literal_name = normalize_column_name(expression)
    if records and literal_name in records[0].columns:
        return Grouping((GroupColumn(resolve_column_name(records, expression)),))
    column_expressions = _COLUMN_SEPARATOR_PATTERN.split(expression)
    return Grouping(
        tuple(_parse_group_column(text.strip(), records) for text in column_expressions)
    )


def _parse_group_column(text: str, records: Sequence[Record]) -> GroupColumn:
    edges: tuple[float, ...] = ()
    name, width = text, 0.0
    if match := _BIN_EDGES_PATTERN.fullmatch(text):
        name, edges = match[1], tuple(map(float, match[2].split(",")))
        if any(low >= high for low, high in itertools.pairwise(edges)):
            raise UserError(f"The bin edges in {_OPTION_NAME} {text!r} must be in ascending order.")
    elif match := _BIN_WIDTH_PATTERN.fullmatch(text):
        name, width = match[1], float(match[2])
        if width <= 0:
            raise UserError(f"The bin width in {_OPTION_NAME} {text!r} must be positive.")
    try:
        group_column = GroupColumn(resolve_column_name(records, name), edges, width)
    except UserError as error:
        raise UserError(f"{error} {_SYNTAX_HINT}") from error
    are_non_negative_integers = all(x >= 0 and x % 1 == 0 for x in (*edges, width))
    if group_column.column == "age" and not are_non_negative_integers:
        raise UserError(f"The age bins in {_OPTION_NAME} {text!r} must be non-negative integers.")
    if edges or width:
        try:
            for record in records:
                group_column.get_group(record)  # raises if the value is not numeric
        except UserError as error:
            raise UserError(
                f"{_OPTION_NAME} {text!r} requires a numeric column. {error}"
            ) from error
    return group_column


def get_completed_age(record: Record) -> Age | None:
    """Return the age range of `record` in completed years: a label of 17.6 gives (17, 17)."""
    if record.fractional_age is None:
        return record.age
    return int(record.fractional_age), int(record.fractional_age)


def format_age(age: Age) -> str:
    """Return an exact `age` as "31", and a range as "20-29"."""
    low, high = age
    return str(low) if low == high else f"{low}-{high}"


def _format_number(value: float) -> str:
    return f"{value:.12g}"


def group_rows_by_value(column: Iterable[str]) -> dict[str, np.ndarray]:
    """Map each distinct value of `column` to its row indices. The key for "" is "(none)".

    Values that start with a number, such as "20-29", come first in numeric order. Other values
    follow in lexicographic order. Crossed groups are ordered by their first column, then the next.
    """
    rows_by_value: dict[str, list[int]] = {}
    for row, value in enumerate(column):
        rows_by_value.setdefault(value or _MISSING_GROUP, []).append(row)
    return {
        value: np.array(rows_by_value[value])
        for value in sorted(rows_by_value, key=_get_natural_sort_key)
    }


def _get_natural_sort_key(value: str) -> list[tuple[float, bool, str]]:
    key = []
    for group in value.split(_GROUP_SEPARATOR):
        match = re.match(rf"<?({_NUMBER_REGEX})", group)
        number = float(match[1]) if match else math.inf
        is_upper_bound = match is not None and group.startswith("<")  # "<60" precedes "60+"
        key.append((number, not is_upper_bound, group))
    return key
