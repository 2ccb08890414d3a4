"""Checking that the image files named in the annotations exist."""

import os
from pathlib import Path

from mivolo_jax.data.readers.image_files import find_stored_file_name
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.records import Record, SkippedRow
from mivolo_jax.errors import UserError

# If all images are missing, the error message suggests subdirectories that contain them.
_MAX_SEARCH_DEPTH = 3
_MAX_SEARCHED_DIRECTORIES = 10_000
_MAX_SUGGESTED_DIRECTORIES = 3


def remove_missing_images(
    records: list[Record], request: ReadRequest, result: ReadResult, allow_missing: bool
) -> tuple[list[Record], list[SkippedRow]]:
    """Skip the records whose image files do not exist.

    Args:
        records: The records to check. Their file names are updated in place to the Unicode form
            that the file system uses.
        request: The request that the records were read with, for error messages.
        result: The result of that request, which has the image directory.
        allow_missing: Whether to skip a record with a missing file, instead of raising.

    Returns:
        The records whose files all exist, and a skipped row for each remaining record.

    Raises:
        UserError: A file is missing and `allow_missing` is False.
    """
    root = str(result.image_root)
    names = {name for record in records for name in record.files}
    stored_names = {name: find_stored_file_name(root, name) for name in names}
    missing_names = {name for name in names if stored_names[name] is None}
    if missing_names and not allow_missing:
        raise _make_missing_images_error(missing_names, len(names), request, result)

    existing_records = []
    skipped_rows = []
    for record in records:
        record.image = stored_names.get(record.image) or record.image
        record.thermal = stored_names.get(record.thermal) or record.thermal
        if missing_names.isdisjoint(record.files):
            existing_records.append(record)
        else:
            skipped_rows.append(SkippedRow(record.image, record.line, "missing image"))
    return existing_records, skipped_rows


def _make_missing_images_error(
    missing_names: set[str], image_count: int, request: ReadRequest, result: ReadResult
) -> UserError:
    example_name = min(missing_names)
    example_path = os.path.join(result.image_root, example_name)
    problem = (
        f"{len(missing_names):,} of the {image_count:,} images named in {result.source_name} "
        f"are missing, such as {example_path}."
    )
    if len(missing_names) < image_count:
        return UserError(
            f"{problem} Check the data directory, or set allow_missing=True to skip them "
            "(--allow-missing on the command line, config.data.allow_missing in training)."
        )

    # Skipping would leave no records, so the only fix is the correct directory.
    data_option = "the data directory (--data on the command line, config.data.path in training)"
    directories = _find_directories_containing(result.image_root, example_name)
    if not directories:
        return UserError(
            f"{problem} Set {data_option} to the directory that the image names are relative to."
        )
    directory_names = " or ".join(map(str, directories[:_MAX_SUGGESTED_DIRECTORIES]))
    hint = f"{example_name} exists in a subdirectory. Set {data_option} to {directory_names}"
    if result.annotation_files:
        annotations = request.annotations or result.annotation_files[0].parent
        hint += f", and annotations (--annotations, config.data.annotations) to {annotations}"
    return UserError(f"{problem} {hint}.")


def _find_directories_containing(root: Path, name: str) -> list[Path]:
    """Return the shallowest subdirectories of `root` in which the relative path `name` exists."""
    directories = [root]
    for _ in range(_MAX_SEARCH_DEPTH):
        subdirectories = []
        for directory in directories:
            subdirectories += _list_subdirectories(directory)
            if len(subdirectories) >= _MAX_SEARCHED_DIRECTORIES:
                break
        directories = subdirectories[:_MAX_SEARCHED_DIRECTORIES]
        matches = [path for path in directories if find_stored_file_name(str(path), name)]
        if matches:
            return matches
    return []


def _list_subdirectories(directory: Path) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            return sorted(Path(entry.path) for entry in entries if entry.is_dir())
    except OSError:  # this error must not hide the one about the missing images
        return []
