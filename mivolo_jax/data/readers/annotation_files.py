"""Finding the annotation files of a split and reading their rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.csv.csv_layout import ParsedRow, PathResolver
from mivolo_jax.data.csv.text_files import WORKBOOK_HINT, WORKBOOK_SUFFIXES
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.grouping import OTHER_SPLIT_REASON
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.readers.row_splits import RowSplits, find_row_splits
from mivolo_jax.data.readers.splits import SplitRequest, SplitSelection
from mivolo_jax.errors import UserError

_ANNOTATIONS_OPTION = (
    "annotations (--annotations on the command line, config.data.annotations in training)"
)


def find_annotation_files(
    request: ReadRequest, pattern: str, subdirectories: Sequence[str] = ("annotations",)
) -> list[Path]:
    """Find the annotation files of all splits.

    Args:
        request: If its `annotations` is a file, that file is the result. If it is a directory,
            only that directory is searched.
        pattern: A case-insensitive regular expression for the file name.
        subdirectories: Searched in addition to `request.root` if `annotations` is None.

    Returns:
        At least one file, sorted by name within each directory.
    """
    if request.annotations is None:
        directories = [request.root, *(request.root / name for name in subdirectories)]
    elif request.annotations.is_file():
        return [request.annotations]
    else:
        directories = [request.annotations]
    files = [
        path
        for directory in directories
        if directory.is_dir()
        for path in sorted(directory.iterdir())
        if re.fullmatch(pattern, path.name, re.IGNORECASE)
    ]
    if not files:
        for path in sorted(directories[0].glob("[!.~]*")):
            if path.suffix.lower() in WORKBOOK_SUFFIXES:
                raise UserError(
                    f"{directories[0]} has the workbook {path.name}, but no annotation file of "
                    f"this layout (a name that matches {pattern}). {WORKBOOK_HINT}."
                )
        raise UserError(
            f"{directories[0]} has no annotation file of this layout (a name that matches "
            f"{pattern}). Set {_ANNOTATIONS_OPTION} to the file or its directory."
        )
    return files


def select_split_files(
    files: list[Path], request: SplitRequest
) -> tuple[list[Path], SplitSelection]:
    """Select the annotation files whose names contain the requested split.

    Args:
        files: The result of `find_annotation_files`. A single file is always selected, because
            it can have a split column.
        request: The split to select.

    Returns:
        The selected files and the selection. There are several files only for `ALL_SPLITS`, or
        if they are numbered parts, such as test1.csv and test2.csv.

    Raises:
        UserError: There are several files, and their names do not identify the split.
    """
    file_splits = [
        splits.get_file_split(file) for file in files if splits.get_split_roles(file.stem)
    ]
    split_names = tuple(dict.fromkeys(file_splits))
    available_splits = split_names if len(files) > 1 else ()
    if request.normalized_name == splits.ALL_SPLITS:
        return files, SplitSelection(available_names=available_splits)

    for split in request.candidate_names or split_names:
        matches = [file for file in files if splits.matches_split(file.stem, split)]
        # Numbered parts of one split have the same path once their numbers are replaced.
        unnumbered_paths = {(file.parent, re.sub(r"\d+", "0", file.name)) for file in matches}
        if len(unnumbered_paths) > 1:
            raise _make_ambiguity_error(matches, f"have the split {split!r} in their names")
        if matches:
            return matches, SplitSelection(split, available_splits)

    if len(files) > 1:
        split = request.candidate_names[0] if request.candidate_names else "train"
        raise _make_ambiguity_error(files, f"exist, and none has the split {split!r} in its name")
    return files, SplitSelection()


def read_annotation_files(
    request: ReadRequest,
    files: list[Path],
    image_root: Path,
    resolve_path: PathResolver,
    gender_codes: GenderCodes | None,
) -> ReadResult:
    """Read the requested split from annotation files in the `csv` layout.

    The split is selected by file name, and then within each file as `find_row_splits` describes.

    Args:
        request: The data set's location and split.
        files: The result of `find_annotation_files`.
        image_root: The directory that image names are relative to.
        resolve_path: Maps an image name to its path.
        gender_codes: The meaning of numeric genders, or None to leave the age and gender columns
            unparsed.

    Returns:
        All rows of the selected files. Rows outside the split have a skip reason.
    """
    files, selection = select_split_files(files, request.split)
    is_selected_by_file_name = bool(selection.name)
    all_rows: list[ParsedRow] = []
    file_by_image: dict[str, Path] = {}
    for file in files:
        rows = csv_layout.read_rows(file, resolve_path, gender_codes).rows
        for record, _ in rows:
            if record.image and file_by_image.setdefault(record.image, file) != file:
                both_files = [file_by_image[record.image], file]
                raise _make_ambiguity_error(both_files, f"both list {record.image}")
        if row_splits := find_row_splits(
            rows, file, request.split, is_selected_by_file_name, image_root, resolve_path
        ):
            rows, row_selection = _mark_rows_outside_split(rows, row_splits, file, request)
            selection = selection.merge(row_selection)
        all_rows += rows
    return ReadResult(all_rows, image_root, tuple(files), selection)


def _mark_rows_outside_split(
    rows: list[ParsedRow], row_splits: RowSplits, file: Path, request: ReadRequest
) -> tuple[list[ParsedRow], SplitSelection]:
    """Give a skip reason to each of the `rows` of `file` that is not in the requested split."""
    split_names, source_name = row_splits
    # Passing a file that holds one split is an explicit choice of that split.
    if len(set(split_names)) == 1 and file == request.annotations and not request.split.name:
        return rows, SplitSelection()

    selected_names, selection = splits.select_split(request.split, split_names, source_name)
    marked_rows = []
    for (record, skip_reason), split_name in zip(rows, split_names, strict=True):
        if split_name not in selected_names:
            # An unlabelled box needs no split, because it is only erased from other people's crops.
            is_unlabelled_person = (record.face or record.body) and not record.has_builtin_label
            skip_reason = OTHER_SPLIT_REASON if split_name or is_unlabelled_person else "no split"
        marked_rows.append((record, skip_reason))
    return marked_rows, selection


def _make_ambiguity_error(files: Sequence[Path], problem: str) -> UserError:
    return UserError(
        f"Several annotation files {problem}: {', '.join(map(str, files))}. Set "
        f"{_ANNOTATIONS_OPTION} to one of them, or choose a split that only one file name contains."
    )
