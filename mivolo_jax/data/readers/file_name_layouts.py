"""Readers for the layouts whose labels are in the image file names.

An optional annotation file in the `csv` layout selects the images and adds boxes. Its ages and
genders are only checked against the file names. A row is a record and its skip reason, which is ""
if the record is usable.
"""

import dataclasses
import os
import re
from pathlib import Path

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.csv.csv_table import is_missing
from mivolo_jax.data.labels import MAX_AGE, ZERO_IS_MALE, GenderParser, parse_age
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.annotation_files import find_annotation_files, read_annotation_files
from mivolo_jax.data.readers.image_files import find_image_root, list_images, select_split_images
from mivolo_jax.data.readers.path_splits import find_path_splits
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.readers.splits import SplitSelection
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError

# A few UTKFace file names have no gender or no race.
_UTKFACE_NAME_PATTERN = r"(?P<age>\d+)_(?:(?P<gender>[01])_(?:(?P<race>\d)_)?|\d*_)"
_AGEDB_NAME_PATTERN = r"\d+_(?P<subject>.+)_(?P<age>\d+)_(?P<gender>[mf])\."
_CACD_NAME_PATTERN = r"(?P<age>\d+)_(?P<subject>.+)_\d+\."


def read_utkface(request: ReadRequest) -> ReadResult:
    """Read `request` as UTKFace, whose file names start with AGE_GENDER_RACE_."""
    # Read only UTKFace/ if it exists: the usual download has a second copy of the images beside it.
    image_root = find_image_root(request.root, "UTKFace")
    result = _read_image_rows(request, image_root, r".*utk.*\.csv")
    return _add_file_name_labels(result, _UTKFACE_NAME_PATTERN, age_offset=21)


def read_agedb(request: ReadRequest) -> ReadResult:
    """Read `request` as AgeDB, whose file names are INDEX_SUBJECT_AGE_GENDER.jpg."""
    # Unless directories or annotation files declare splits, every image is a test image.
    is_test = not request.annotations and request.split.normalized_name == "test"
    implicit_split = "test" if is_test else ""
    result = _read_image_rows(request, request.root, r".*\.csv", implicit_split)
    return _add_file_name_labels(result, _AGEDB_NAME_PATTERN)


def read_cacd(request: ReadRequest) -> ReadResult:
    """Read `request` as CACD, whose file names are AGE_SUBJECT_INDEX.jpg."""
    result = _read_image_rows(request, request.root, r".*\.csv")
    return _add_file_name_labels(result, _CACD_NAME_PATTERN, age_offset=14)


def _read_image_rows(
    request: ReadRequest, image_root: Path, annotation_pattern: str, implicit_split: str = ""
) -> ReadResult:
    """Return unlabelled rows, from the directory listing or from annotation files.

    Annotation files are read if `request` specifies them. If the image paths contain no split
    names, annotation files are also read when `request` or their file names have a split name.

    Args:
        request: The data set's location and split.
        image_root: The directory to list.
        annotation_pattern: A regular expression for the names of the annotation files.
        implicit_split: The split of all images if the data declares none, or "". If set, a split
            name in `request` does not require annotation files.
    """
    image_names, non_image_rows = list_images(image_root)
    split_by_image = find_path_splits(image_names)
    needs_split = request.split.is_explicit and not implicit_split
    if request.annotations or (
        not split_by_image and (needs_split or _has_split_files(request, annotation_pattern))
    ):
        return _read_annotated_rows(request, image_root, image_names, annotation_pattern)

    image_names, selection = select_split_images(
        image_names, split_by_image, image_root, request.split
    )
    rows = [(Record(name), "") for name in image_names] + non_image_rows
    return ReadResult(rows, image_root, (), SplitSelection(implicit_split).merge(selection))


def _has_split_files(request: ReadRequest, annotation_pattern: str) -> bool:
    """Return whether an annotation file's name declares a split. False for `ALL_SPLITS`."""
    if request.split.normalized_name == splits.ALL_SPLITS:
        return False
    try:
        files = find_annotation_files(request, annotation_pattern)
    except UserError:  # there are no annotation files
        return False
    return any(splits.declares_split(file.stem) for file in files)


def _read_annotated_rows(
    request: ReadRequest, image_root: Path, image_names: list[str], annotation_pattern: str
) -> ReadResult:
    """Read the annotation files, matching their entries to `image_names` by base name."""
    names_by_basename: dict[str, list[str]] = {}
    for name in image_names:
        names_by_basename.setdefault(os.path.basename(name), []).append(name)

    def resolve_name(name: str) -> str:
        matches = names_by_basename.get(os.path.basename(name), [name])
        if name in matches:
            return name
        if len(matches) > 1:
            raise UserError(
                f"In {image_root}, {name} could be {matches[0]} or {matches[1]}. Write the path "
                "relative to that directory in the annotation file."
            )
        return matches[0]

    def resolve_path(name: str) -> str:
        return str(image_root / resolve_name(name))

    files = find_annotation_files(request, annotation_pattern)
    result = read_annotation_files(request, files, image_root, resolve_path, gender_codes=None)
    rows = [
        (dataclasses.replace(record, image=resolve_name(record.image)), skip_reason)
        for record, skip_reason in result.rows
    ]
    return dataclasses.replace(result, rows=rows)


def _add_file_name_labels(result: ReadResult, pattern: str, age_offset: int = 0) -> ReadResult:
    """Label the rows of `result` from their file names.

    Args:
        result: Unlabelled rows. Their records are labelled in place.
        pattern: A regular expression for the base name. The groups `age` and `gender` become
            labels, and the other named groups become columns.
        age_offset: The number of years that the published annotation files of Cao et al. subtract
            from every age. An annotated age is accepted with or without this offset.

    Returns:
        `result`, with a skip reason for each row that cannot be labelled.
    """
    name_pattern = re.compile(pattern, re.IGNORECASE)
    parse_gender = GenderParser(ZERO_IS_MALE)
    labelled_record_by_image: dict[str, Record] = {}

    def label_record(record: Record, skip_reason: str) -> str:
        """Set the labels of `record`, and return its skip reason or ""."""
        annotated_labels: dict[str, str] = {
            name: record.columns.pop(name) for name in ("age", "gender") if name in record.columns
        }
        is_unlabelled = annotated_labels and all(map(is_missing, annotated_labels.values()))
        # A box with empty labels is another person, to whom the file name's labels do not apply.
        if skip_reason or (is_unlabelled and (record.face or record.body)):
            return skip_reason
        match = name_pattern.match(os.path.basename(record.image))
        if not match or int(match["age"]) > MAX_AGE:
            return "no labels in the file name"

        first_record = labelled_record_by_image.setdefault(record.image, record)
        if first_record is not record:
            if (first_record.face, first_record.body) == (record.face, record.body):
                return "listed twice"
            raise _make_conflict_error(result, record, "has a second labelled person in the image")

        groups = match.groupdict(default="")
        age = int(groups.pop("age"))
        record.age = (age, age)
        record.gender = parse_gender(groups.pop("gender", ""))
        record.columns = record.columns | groups
        if not _has_consistent_labels(record, annotated_labels, age_offset):
            raise _make_conflict_error(result, record, "has labels that contradict the file name")
        return ""

    rows: list[ParsedRow] = []
    for record, skip_reason in result.rows:
        rows.append((record, label_record(record, skip_reason)))
    return dataclasses.replace(result, rows=rows)


def _has_consistent_labels(
    record: Record, annotated_labels: dict[str, str], age_offset: int
) -> bool:
    """Return whether the age and gender in `annotated_labels`, if any, are those of `record`."""
    try:
        age = parse_age(annotated_labels.get("age", ""))
        gender = GenderParser(ZERO_IS_MALE)(annotated_labels.get("gender", ""))
    except ValueError:
        return False
    if age is not None:
        shifted_age = tuple(years + age_offset for years in age)
        if record.age not in (age, shifted_age):
            return False
    return gender is None or record.gender is None or gender == record.gender


def _make_conflict_error(result: ReadResult, record: Record, problem: str) -> UserError:
    file_names = " or ".join(map(str, result.annotation_files))
    return UserError(
        f"Line {record.line} of {file_names} {problem}: {record.image}. To use the labels in the "
        "annotation file, read it with the layout 'csv' (--dataset on the command line, "
        "config.data.name in training)."
    )
