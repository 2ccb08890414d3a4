"""Matching a requested split against the split names in a data set.

A request selects exactly one split or raises an error that lists the available ones. The *role* of
a split name is its purpose: "train", "val" or "test". For example, "dev" has the role "val", and
"trainval" has two roles. A name *declares* a split if it has a role.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mivolo_jax.errors import UserError

# Values for `SplitRequest.preferred_names`.
TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "val")
NO_PREFERENCE = ()

ALL_SPLITS = "all"  # the split name that selects every row
SPLIT_OPTION = "split (--split on the command line, config.data.split or val_split in training)"

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# "dev" has a role but is not an alias of "val", because a data set can have both splits.
_ROLES_BY_WORD = {
    **{word: {role} for word, role in _SPLIT_ALIASES.items()},
    **{word: {"val"} for word in ("dev", "devel", "development")},
    **{word: {"train", "val"} for word in ("trainval", "trainvalid", "traindev")},
}
# Words that can accompany a role in the name of a split, as in "test_images".
_GENERIC_WORD_PATTERN = re.compile(r"\d+|set|data|dataset|split|(image|img|photo|face|crop)s?")
_SPLIT_COLUMN_PATTERN = re.compile(
    r"(\w+_)?(split|partition)(_name|_type|_id)?|train_?(or_)?(test|val)"
    r"|(is|in)_?(train|training|test|testing|val|validation)(_\w+)?"
)
# These columns hold the split only if one of their values has a role.
_POSSIBLE_SPLIT_COLUMNS = (
    "set",
    "subset",
    "phase",
    "stage",
    "usage",
    "dataset",
    "data_set",
    "fold",
)
_MAX_SPLIT_COLUMN_VALUES = 8
_MAX_LISTED_SPLITS = 20


@dataclass(frozen=True)
class SplitRequest:
    """The split to read.

    Attributes:
        name: A split name, `ALL_SPLITS`, or "" to use `preferred_names`.
        preferred_names: The split names to try, in order, if `name` is "". If this is empty too,
            the first split in the data is selected.
    """

    name: str
    preferred_names: Sequence[str]

    @property
    def normalized_name(self) -> str:
        """`name`, normalized with `normalize_split_name`."""
        return normalize_split_name(self.name)

    @property
    def is_explicit(self) -> bool:
        """Whether `name` is one specific split, which the data must therefore have."""
        return self.normalized_name not in ("", ALL_SPLITS)

    @property
    def candidate_names(self) -> Sequence[str]:
        """The split names to try, in order."""
        return [self.name] if self.name else self.preferred_names


@dataclass(frozen=True)
class SplitSelection:
    """The result of matching a `SplitRequest` against a data set.

    Attributes:
        name: The selected split's name in the data set, or "" if all rows were read.
        available_names: The names of all splits in the data set.
    """

    name: str = ""
    available_names: tuple[str, ...] = ()

    def merge(self, other: "SplitSelection") -> "SplitSelection":
        """Return the available splits of both selections, and the name of `other` if it has one."""
        existing_names = set(map(normalize_split_name, self.available_names))
        added_names = [
            name
            for name in other.available_names
            if normalize_split_name(name) not in existing_names
        ]
        return SplitSelection(other.name or self.name, (*self.available_names, *added_names))


def _tokenize_name(name: str) -> list[str]:
    """Return the lowercase words and numbers of `name`, without a "set" or "data" suffix."""
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # camel case
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return [re.sub(r"(?<=\w{3})(set|data)$", "", word) for word in words]


def normalize_split_name(name: str) -> str:
    """Return the canonical form of `name`: "train" for "Train", "training" and "train_set"."""
    words = [_SPLIT_ALIASES.get(word, word) for word in _tokenize_name(name)]
    if len(words) == 2 and words[1] in ("set", "data", "split") and words[0] in _ROLES_BY_WORD:
        return words[0]
    sign = "-" if name.startswith("-") else ""  # the splits -1 and 1 are different
    return sign + "_".join(words)


def get_split_roles(name: str) -> set[str]:
    """Return the roles of the words in `name`, such as {"test"} for "utk_Test (2)"."""
    return {role for word in _tokenize_name(name) for role in _ROLES_BY_WORD.get(word, ())}


def get_file_split(file: Path) -> str:
    """Return the shortest split name that selects the annotation file `file`."""
    roles = get_split_roles(file.stem)
    return roles.pop() if len(roles) == 1 else normalize_split_name(file.stem)


def declares_split(name: str) -> bool:
    """Return whether `name` has a role. False for "train_test", which denotes all the data."""
    roles = get_split_roles(name)
    return bool(roles) and not {"train", "test"} <= roles


def is_unambiguous_split_name(name: str) -> bool:
    """Return whether `name` can only be a split: True for "test_images", False for "Val_Kilmer"."""
    return declares_split(name) and all(
        word in _ROLES_BY_WORD or _GENERIC_WORD_PATTERN.fullmatch(word)
        for word in _tokenize_name(name)
    )


def mixes_training_and_other_splits(names: Iterable[str]) -> bool:
    """Return whether one of `names` has the role "train", and another has only other roles."""
    role_sets = [roles for name in set(names) if (roles := get_split_roles(name))]
    has_training_split = any("train" in roles for roles in role_sets)
    has_other_split = any("train" not in roles for roles in role_sets)
    return has_training_split and has_other_split


def matches_split(name: str, split: str) -> bool:
    """Return whether `name` contains `split`. If `split` is a role, it must be the only role."""
    normalized_split = normalize_split_name(split)
    if normalized_split in ("train", "val", "test"):
        return get_split_roles(name) == {normalized_split}
    return f"_{normalized_split}_" in f"_{normalize_split_name(name)}_"


def find_split_column(
    values_by_column: Mapping[str, Iterable[str]], source_name: object
) -> str | None:
    """Find the column that assigns the rows of a table to splits.

    Args:
        values_by_column: The cells of each column.
        source_name: The table's name in error messages.

    Returns:
        The column name, or None if the table has no split column.

    Raises:
        UserError: Several columns qualify and none is named "split".
    """
    if "split" in values_by_column:
        return "split"
    columns = [name for name, values in values_by_column.items() if _is_split_column(name, values)]
    if len(columns) > 1:
        raise UserError(
            f"{source_name} has several columns that could be the split: {', '.join(columns)}. "
            "Rename the correct one to 'split'."
        )
    return columns[0] if columns else None


def _is_split_column(column: str, values: Iterable[str]) -> bool:
    if _SPLIT_COLUMN_PATTERN.fullmatch(column):
        return True
    distinct_values = set(values)
    if len(distinct_values) > _MAX_SPLIT_COLUMN_VALUES:
        return False
    roles = {role for value in distinct_values for role in get_split_roles(value)}
    if roles and column in _POSSIBLE_SPLIT_COLUMNS:
        return True
    has_file_names = any("." in value for value in distinct_values)
    return "train" in roles and len(roles) > 1 and not has_file_names


def select_split(
    request: SplitRequest, names: Iterable[str], source_name: object
) -> tuple[set[str], SplitSelection]:
    """Select the requested split from the split names of a data set.

    Args:
        request: The split to select.
        names: The split names in the data: cells of a column, or directory names.
        source_name: The origin of `names`, for error messages.

    Returns:
        The members of `names` that denote the split, such as {"val", "Validation"}, and the
        selection. For `ALL_SPLITS`, all of `names` and an empty selection.

    Raises:
        UserError: No split matches `request`, or several do.
    """
    distinct_names = list(dict.fromkeys(names))
    aliases_by_split: dict[str, list[str]] = {}
    for name in distinct_names:
        aliases_by_split.setdefault(normalize_split_name(name), []).append(name)
    if request.normalized_name == ALL_SPLITS and ALL_SPLITS not in aliases_by_split:
        return set(distinct_names), SplitSelection()

    aliases_by_split.pop("", None)
    available_names = tuple(aliases[0] for aliases in aliases_by_split.values())
    split = _find_matching_split(request, aliases_by_split)
    if split is None:
        raise _make_no_match_error(request, available_names, source_name)
    aliases = aliases_by_split[split]
    return set(aliases), SplitSelection(aliases[0], available_names)


def _find_matching_split(
    request: SplitRequest, aliases_by_split: Mapping[str, list[str]]
) -> str | None:
    """Return the only key of `aliases_by_split` that matches `request`, or else None."""
    for candidate in request.candidate_names:
        if normalize_split_name(candidate) in aliases_by_split:
            return normalize_split_name(candidate)
        partial_matches = [
            split
            for split, aliases in aliases_by_split.items()
            if matches_split(aliases[0], candidate)
        ]
        if partial_matches:
            return partial_matches[0] if len(partial_matches) == 1 else None

    if request.name or not aliases_by_split:
        return None
    first_split = next(iter(aliases_by_split))
    if not request.preferred_names:
        return first_split
    # If there is only one split, use it, unless evaluation would use training rows or training
    # would use evaluation rows.
    roles = get_split_roles(first_split)
    if len(aliases_by_split) > 1 or {"train", "test"} <= roles:
        return None
    is_training_request = "train" in request.preferred_names
    if roles and ("train" in roles) != is_training_request:
        return None
    return first_split


def _make_no_match_error(
    request: SplitRequest, available_names: Sequence[str], source_name: object
) -> UserError:
    requested_text = " or ".join(map(repr, request.candidate_names))
    choices_text = ", ".join(available_names[:_MAX_LISTED_SPLITS])
    if len(available_names) > _MAX_LISTED_SPLITS:
        choices_text += ", ..."
    return UserError(
        f"{source_name} has no unique match for the split {requested_text}. Set {SPLIT_OPTION}, "
        f"and choose from: {choices_text}; or {ALL_SPLITS!r} for every row."
    )
