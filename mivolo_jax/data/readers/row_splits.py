"""Finding the split of each row of an annotation file."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mivolo_jax.data.csv.csv_layout import ParsedRow, PathResolver
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.path_splits import find_path_splits
from mivolo_jax.data.readers.splits import SplitRequest
from mivolo_jax.errors import UserError


class RowSplits(NamedTuple):
    """The splits of the rows of an annotation file.

    Attributes:
        names: The split name of each row, or "" for a row without one.
        source_name: Where the names come from, as the subject of a sentence in an error message.
    """

    names: list[str]
    source_name: str


def find_row_splits(
    rows: Sequence[ParsedRow],
    file: Path,
    request: SplitRequest,
    is_selected_by_file_name: bool,
    image_root: Path,
    resolve_path: PathResolver,
) -> RowSplits | None:
    """Find the splits in a column, or else in the file's name, or else in the image paths.

    The file name takes precedence over the paths because train.csv and val.csv often divide the
    images of one train/ directory.

    Args:
        rows: The rows of `file`.
        file: The annotation file.
        request: The requested split.
        is_selected_by_file_name: Whether `request` matched the name of `file`.
        image_root: The data directory.
        resolve_path: Maps an image name to its path.

    Returns:
        The splits, or None if all `rows` are to be used.

    Raises:
        UserError: The file name and the image paths disagree, and `request` names no split.
    """
    if not rows:
        return None
    records = [record for record, _ in rows]
    values_by_column = {
        name: [record.columns[name] for record in records] for name in records[0].columns
    }
    if column := splits.find_split_column(values_by_column, file):
        return RowSplits(values_by_column[column], f"The column {column} of {file}")

    path_split_names = _get_path_splits(rows, image_root, resolve_path)
    path_splits = RowSplits(path_split_names, f"{file}, by its image paths,")
    if len(splits.get_split_roles(file.stem)) == 1:  # a name such as train.csv
        has_mixed_paths = splits.mixes_training_and_other_splits(path_split_names)
        if has_mixed_paths and not _is_one_of_several_split_files(file):
            if not request.name:
                raise _make_contradiction_error(file, path_split_names)
            return path_splits
    elif any(path_split_names) and not is_selected_by_file_name:
        return path_splits
    if splits.declares_split(file.stem) and not is_selected_by_file_name:
        return RowSplits([splits.get_file_split(file)] * len(rows), f"{file}, by its name,")
    return None


def _get_path_splits(
    rows: Sequence[ParsedRow], image_root: Path, resolve_path: PathResolver
) -> list[str]:
    """Return the split that the image path of each of `rows` declares, or ""."""

    @functools.cache
    def get_relative_prefix(directory: str) -> str:
        relative_path = os.path.relpath(directory or ".", image_root)
        return "" if relative_path == "." else f"{relative_path}/"

    relative_paths = []
    for record, _ in rows:
        name = record.image or record.thermal
        if name:
            directory, base_name = os.path.split(resolve_path(name))
            name = get_relative_prefix(directory) + base_name
        relative_paths.append(name)
    class_names = {record.label for record, _ in rows} | {record.subject for record, _ in rows}
    split_by_image = find_path_splits(filter(None, relative_paths), class_names)
    distinct_splits = set(split_by_image.values())
    # A row without an image name gets the split of the other rows, if they all have the same one.
    default_split = distinct_splits.pop() if len(distinct_splits) == 1 else ""
    return [split_by_image.get(name, default_split) for name in relative_paths]


def _is_one_of_several_split_files(file: Path) -> bool:
    """Return whether the directory of `file` has files for training and for another split."""
    siblings = [path for path in file.parent.iterdir() if path.suffix == file.suffix]
    return splits.mixes_training_and_other_splits(path.stem for path in siblings)


def _make_contradiction_error(file: Path, path_split_names: Sequence[str]) -> UserError:
    splits_text = ", ".join(dict.fromkeys(filter(None, path_split_names)))
    return UserError(
        f"The name of {file} declares the split {splits.get_file_split(file)!r}, but its image "
        f"paths declare the splits {splits_text}. Set {splits.SPLIT_OPTION} to the split to "
        f"select by path, or to {splits.ALL_SPLITS!r} for every row."
    )
