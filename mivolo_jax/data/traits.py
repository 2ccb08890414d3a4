"""Using any column of a data set as a regression or classification target (a *trait*)."""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from mivolo_jax.data.csv.csv_table import (
    MISSING_VALUES,
    is_missing,
    normalize_column_name,
    parse_number,
)
from mivolo_jax.data.identifiers import list_unicode_forms
from mivolo_jax.data.labels import format_age
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.spec import GENDERS

MAX_CLASSES = 1000
LABEL_COLUMNS = ("label", "identity", "class")  # the column names that refer to `Record.label`

# These words are missing values in a column of numbers, but can be classes in a column of text.
_AMBIGUOUS_WORDS = frozenset({"none", "na", "null", "unknown"})
# In a column whose other values are exactly one of these pairs, those words are missing values.
_BOOLEAN_PAIRS = ({"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"})


def is_missing_class(text: str) -> bool:
    """Return whether the cell `text` is missing. False for a possible class such as "none"."""
    return is_missing(text) and text.lower() not in _AMBIGUOUS_WORDS


def get_column_text(record: Record, column: str) -> str:
    """Return a value of a record as text.

    Args:
        record: The record.
        column: A key of `record.columns`, "age", "gender", or "label" (also "identity", "class").

    Returns:
        The value, such as "31", "20-29" or "female", or "" if it is missing. A word such as "none"
        is returned unchanged, because only `infer_classes` determines whether it is a class.
    """
    if column == "gender":
        return "" if record.gender is None else GENDERS[record.gender]
    if column == "age":
        return "" if record.age is None else format_age(record.age, separator="-")
    if column in LABEL_COLUMNS:
        return record.label
    text = record.columns.get(column, "")
    return "" if is_missing_class(text) else text


def resolve_column_name(records: Sequence[Record], name: str) -> str:
    """Return the normalized column `name`, or raise if none of `records` has a value in it."""
    column = normalize_column_name(name)
    if not any(get_column_text(record, column) for record in records):
        extra_columns = records[0].columns if records else {}
        available_columns = ", ".join(dict.fromkeys(["age", "gender", "label", *extra_columns]))
        raise UserError(
            f"The data has no values in a column {name!r}. Its columns are: {available_columns}."
        )
    return column


def _starts_with_number(text: str) -> bool:
    return text.lstrip("+-.\N{MINUS SIGN}")[:1].isdigit()


def _collect_distinct_values(
    records: Sequence[Record], column: str, missing_values: Collection[str] | None
) -> tuple[set[str], set[str]]:
    """Return the distinct values of `column` as two sets: ordinary values and ambiguous words.

    Both sets exclude `missing_values`. The second set is empty for a numeric or boolean column,
    where words such as "none" are missing values.
    """
    excluded_values = {"", *(text.lower() for text in missing_values or ())}
    if unsupported_values := excluded_values - _AMBIGUOUS_WORDS - MISSING_VALUES:
        raise UserError(
            f"missing_values contains {min(unsupported_values)!r}. Choose from: none, NA, null, "
            "unknown. Replace any other marker with an empty cell."
        )
    texts = {get_column_text(record, column) for record in records}
    texts = {text for text in texts if text.lower() not in excluded_values}
    if column in LABEL_COLUMNS:
        return texts, set()
    ambiguous_words = {text for text in texts if text.lower() in _AMBIGUOUS_WORDS}
    ordinary_values = texts - ambiguous_words
    is_boolean = {
        text.lower() for text in ordinary_values
    } in _BOOLEAN_PAIRS and missing_values is None
    if is_boolean or _are_mostly_numbers(ordinary_values):
        return ordinary_values, set()
    return ordinary_values, ambiguous_words


def _are_mostly_numbers(values: Collection[str]) -> bool:
    return sum(map(_starts_with_number, values)) > len(values) / 2


def make_label_predicate(
    records: Sequence[Record], traits: Sequence[str], missing_values: Collection[str] | None = None
) -> Callable[[Record], bool]:
    """Return a predicate that is True for a record of `records` that has at least one label.

    Args:
        records: The records of a data set.
        traits: The columns that are labels, in addition to age, gender and label.
        missing_values: The words that denote a missing value. See `infer_classes`.
    """

    @functools.cache
    def get_valid_values(column: str) -> set[str]:
        return set.union(*_collect_distinct_values(records, column, missing_values))

    def has_label(record: Record) -> bool:
        if record.has_builtin_label:
            return True
        return any(get_column_text(record, name) in get_valid_values(name) for name in traits)

    return has_label


def _matches_class_style(word: str, other_classes: Collection[str]) -> bool:
    """Return whether the ambiguous `word` is a class, judging by the style of `other_classes`.

    "none" is always a class. "None" is a class among capitalized classes such as "Sun", and "NA"
    is a class among two-letter codes such as "EU".
    """
    if word == "none":
        return True
    if word.lower() == "none":
        return all(word.isupper() == name.isupper() and name[0].isupper() for name in other_classes)
    return word.lower() == "na" and all(
        len(name) == 2 and name.isupper() == word.isupper() for name in other_classes
    )


def is_classification_column(records: Sequence[Record], column: str) -> bool:
    """Return whether `column` holds classes, as opposed to a regression target.

    A column is a regression target if most of its distinct values in `records` are numbers, unless
    it is one of `LABEL_COLUMNS` or its only values are 0 and 1.
    """
    if column in ("age", "gender", *LABEL_COLUMNS):
        return column != "age"
    values, _ = _collect_distinct_values(records, column, missing_values=None)
    return values in ({"0", "1"}, {"0.0", "1.0"}) or not _are_mostly_numbers(values)


def infer_classes(
    records: Sequence[Record], column: str, missing_values: Collection[str] | None = None
) -> tuple[str, ...]:
    """Return the classes of a column.

    Args:
        records: The records.
        column: A normalized column name.
        missing_values: Which of the words "none", "NA", "null" and "unknown" are missing values in
            a column of text. The remaining words are classes. If None, such a word is an error
            unless it matches the style of the other classes, as "NA" does with "EU".

    Returns:
        The lowercase class names in the order of their indices, or () for a regression target.

    Raises:
        UserError: A word is ambiguous, or the number of classes is out of range.
    """
    if not is_classification_column(records, column):
        return ()
    if column == "gender":
        return GENDERS
    ordinary_values, ambiguous_words = _collect_distinct_values(records, column, missing_values)
    for word in sorted(ambiguous_words):
        if missing_values is None and not _matches_class_style(word, ordinary_values):
            raise UserError(
                f"In the column {column!r}, {word!r} could be a class or a missing value. Set "
                "missing_values (--missing-values in `mivolo heads`, config.data.missing_values in "
                f"training) to {word!r} if it is missing, or to '' if it is a class."
            )
    classes = sorted({text.lower() for text in ordinary_values | ambiguous_words})
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"The column {column!r} has {len(classes)} classes; 2 to {MAX_CLASSES} are required."
        )
    return tuple(classes)


def get_trait_value(record: Record, column: str, classes: Sequence[str]) -> float:
    """Return a value of a record as a training target.

    Args:
        record: The record.
        column: A normalized column name.
        classes: The result of `infer_classes`.

    Returns:
        With `classes`, the class index, or -1 if the value is missing. Otherwise the number, or
        NaN if it is missing. An age range gives its midpoint in years.
    """
    text = get_column_text(record, column).lower()
    for form in list_unicode_forms(text):
        if form in classes:
            return classes.index(form)
    if is_missing(text):
        return -1 if classes else np.nan
    if column == "age" and record.age:
        min_age, max_age = record.age
        # An open range such as "70+" ends at `MAX_AGE`, which would bias the midpoint upwards.
        # End it at 100 years instead, or 10 years after its start if that is later.
        max_age = min(max_age, max(min_age + 10, 100))
        return (min_age + max_age) / 2
    try:
        if classes:
            raise ValueError(f"which is none of {', '.join(classes[:10])}")
        return parse_number(text) or 0.0
    except ValueError as error:
        raise UserError(
            f"Line {record.line} ({record.files[0]}): {column} is {text!r}, {error}."
        ) from error
