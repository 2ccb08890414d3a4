"""Reading and writing the `csv` layout, a superset of the MiVOLO and LAGENDA annotation files."""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mivolo_jax.data.column_aliases import ANNOTATION_FILE_ALIASES, IMAGE_COLUMNS
from mivolo_jax.data.csv.box_columns import find_box_columns
from mivolo_jax.data.csv.box_metadata import BoxMetadataColumns
from mivolo_jax.data.csv.box_scaling import scale_boxes_to_images
from mivolo_jax.data.csv.csv_table import MISSING_VALUES, CsvTable, make_line_error
from mivolo_jax.data.identifiers import list_unicode_forms, normalize_name
from mivolo_jax.data.labels import (
    GenderCodes,
    GenderParser,
    format_age,
    parse_age,
    parse_fractional_age,
)
from mivolo_jax.data.records import Record
from mivolo_jax.files import PathLike, unescape_cell, write_csv
from mivolo_jax.spec import GENDERS
from mivolo_jax.vision.boxes import to_integer_box

PathResolver = Callable[[str], str]  # maps an image name to its path, which may not exist
ParsedRow = tuple[Record, str]  # a record and its skip reason, which is "" if it is usable

_BOX_HEADER = [
    f"{prefix}_{coordinate}"
    for prefix in ("face", "person")
    for coordinate in ("x0", "y0", "x1", "y1")
]
_MISSING_BOX = (-1, -1, -1, -1)
_VIEW_BY_OBJECT_CLASS = {
    **dict.fromkeys(("face", "faces", "human face", "human_face"), "face"),
    **dict.fromkeys(("person", "persons", "people", "body", "human", "pedestrian"), "body"),
}
# Besides `label`, the columns in which detectors and annotation tools write the object class.
_OBJECT_CLASS_COLUMN_PATTERN = re.compile(
    "(?:class|label|category|object|box)?_?(?:name|type)|class|category|object"
)
_SAMPLE_ROW_COUNT = 200


class ParsedTable(NamedTuple):
    """The contents of an annotation file.

    Attributes:
        rows: A (record, skip reason) pair per row. The reason is "" for a usable record.
        has_boxes: Whether the file has box columns.
    """

    rows: list[ParsedRow]
    has_boxes: bool


def parse_image_name(cell: str) -> str:
    """Return the file name in `cell`, unescaped and with forward slashes."""
    return unescape_cell(cell).replace("\\", "/")


def get_image_key(name: str) -> str:
    """Return the image name `name` in NFC form, without redundant components such as "./"."""
    return _normalize_path(normalize_name(name))


def _normalize_path(name: str) -> str:
    # ".." cannot be removed, because the parent of a symbolic link can be anywhere.
    return posixpath.normpath(name) if "/" in name and ".." not in name else name


def read_rows(
    path: PathLike,
    resolve_path: PathResolver,
    gender_codes: GenderCodes | None,
    integer_coordinates: bool = True,
    text: str | None = None,
) -> ParsedTable:
    """Read an annotation file.

    Args:
        path: The file.
        resolve_path: Used to choose the image column if the file has several candidates, and to
            read image sizes.
        gender_codes: The meaning of numeric genders. If None, the age and gender columns are not
            parsed and remain in `Record.columns`.
        integer_coordinates: Whether to truncate box coordinates to integers.
        text: The table as CSV text, if the caller has converted `path` from another format.

    Returns:
        One record per row, in file order, with its boxes in the pixels of its image.
    """
    table = CsvTable(path, [IMAGE_COLUMNS], ANNOTATION_FILE_ALIASES, text)
    # The keys are "face", "body", or "" for box columns whose names specify neither.
    boxes_by_view = find_box_columns(table)
    face_columns = boxes_by_view.get("face", boxes_by_view.get(""))
    body_columns = boxes_by_view.get("body")
    image_column = _select_image_column(table, resolve_path)

    # "" is the name of a column without a header.
    parsed_columns = {"", image_column, "thermal", "label"}
    for box in boxes_by_view.values():
        parsed_columns.update(box.names)
    if gender_codes is not None:
        parsed_columns.update(("age", "gender"))
    extra_columns = [name for name in table.columns if name not in parsed_columns]
    label_is_identity = table.original_names.get("label") == "identity"
    parse_gender = GenderParser(gender_codes or GenderCodes())

    records = []
    for row in table:
        label = "" if row.get("label") == "-1" else unescape_cell(row.get("label", ""))
        record = Record(
            image=_get_file_name(row, image_column),
            label=label,
            thermal=_get_file_name(row, "thermal"),
            columns={name: unescape_cell(row[name]) for name in extra_columns},
            line=table.line_number,
        )
        if label_is_identity:
            record.columns["identity"] = label  # for `Record.subject`
        if gender_codes is not None:
            record.age = table.parse_cell(row, "age", parse_age)
            record.fractional_age = parse_fractional_age(row.get("age", ""))
            record.gender = table.parse_cell(row, "gender", parse_gender)
        if face_columns:
            record.face = face_columns.parse_box(row)
        if body_columns:
            record.body = body_columns.parse_box(row)
        records.append(record)
    parse_gender.check_ambiguous_codes(path)

    unify_image_names(records, resolve_path)
    if boxes_by_view:
        units = (
            face_columns.unit if face_columns else None,
            body_columns.unit if body_columns else None,
        )
        scale_boxes_to_images(records, path, resolve_path, units)
        if integer_coordinates:
            for record in records:
                record.face, record.body = to_integer_box(record.face), to_integer_box(record.body)
    if list(boxes_by_view) == [""]:
        _assign_boxes_by_object_class(records, extra_columns, path)
    has_boxes = bool(boxes_by_view)
    rows = [(record, _get_skip_reason(record, has_boxes)) for record in records]
    return ParsedTable(rows, has_boxes)


def unify_image_names(records: Iterable[Record], resolve_path: PathResolver) -> None:
    """Replace equivalent names of one image file in `records` with a single name, in place.

    Args:
        records: Records whose names can differ in Unicode form or in components such as "./".
        resolve_path: Used to find the Unicode form that the file system stores.
    """
    first_name_by_key: dict[str, str] = {}

    @functools.cache
    def get_unified_name(name: str) -> str:
        if not name.isascii():
            for form in list_unicode_forms(name):
                if os.path.isfile(path := resolve_path(form)):
                    # Linux can store a different file under each form.
                    return first_name_by_key.setdefault(_normalize_path(path), form)
        return first_name_by_key.setdefault(get_image_key(name), name)

    for record in records:
        record.image = get_unified_name(record.image)
        record.thermal = get_unified_name(record.thermal)


def _get_file_name(row: Mapping[str, str], column: str) -> str:
    cell = row.get(column, "")
    return "" if cell.lower() in MISSING_VALUES else parse_image_name(cell)


def _get_skip_reason(record: Record, table_has_boxes: bool) -> str:
    if not record.files:
        return "no image name"
    if table_has_boxes and not (record.face or record.body):
        return "no box"
    return ""


def _select_image_column(table: CsvTable, resolve_path: PathResolver) -> str:
    """Return the image column of `table` that names the most existing files."""
    candidates = [name for name in IMAGE_COLUMNS if name in table.columns]
    if len(candidates) == 1:
        return candidates[0]
    sample_rows = list(itertools.islice(table, _SAMPLE_ROW_COUNT))
    existing_files_by_column = {}
    for column in candidates:
        paths = [resolve_path(_get_file_name(row, column)) for row in sample_rows]
        existing_files_by_column[column] = [
            os.path.realpath(path) for path in paths if os.path.isfile(path)
        ]

    best_column = max(candidates, key=lambda column: len(existing_files_by_column[column]))
    if best_column == "img_name":
        return best_column
    best_files = existing_files_by_column[best_column]
    for column, files in existing_files_by_column.items():
        if len(files) == len(best_files) and files != best_files:
            raise table.make_error(
                f"the columns {best_column} and {column} name different files. Rename the correct "
                "one to img_name"
            )
    return best_column


def _assign_boxes_by_object_class(
    records: list[Record], extra_columns: list[str], path: PathLike
) -> None:
    """Move the box from `face` to `body` in the `records` whose class is, for example, "person".

    This applies to the output of a detector or an annotation tool, which has one set of box columns
    and a column with values such as "face" and "person".

    Raises:
        UserError: That column also has another class, whose boxes would be read as faces.
    """
    records = [record for record in records if record.face]
    for column in ("label", *filter(_OBJECT_CLASS_COLUMN_PATTERN.fullmatch, extra_columns)):
        object_classes = [record.columns.get(column, record.label).lower() for record in records]
        view_by_class = {
            object_class: _VIEW_BY_OBJECT_CLASS.get(object_class)
            for object_class in set(object_classes)
        }
        if not any(view_by_class.values()):
            continue
        if "body" not in view_by_class.values():
            view_by_class[""] = "face"  # without body boxes, a box without a class is a face
        for record, object_class in zip(records, object_classes, strict=True):
            if not view_by_class[object_class]:
                raise make_line_error(
                    path,
                    record.line,
                    f"the class of the box is {object_class!r}, but other rows have the class "
                    "face or person. Remove the rows of other objects. To use every box as a face "
                    "box, add the prefix face_ to the names of the box columns",
                )
            if view_by_class[object_class] == "body":
                record.face, record.body = None, record.face
        return


def write_rows(path: PathLike, records: Iterable[Record], include_boxes: bool = True) -> None:
    """Write an annotation file that `read_rows` can read.

    Args:
        path: The file to write.
        records: One per row. A missing age, gender or box coordinate is written as -1.
        include_boxes: Whether to write box columns. Without them, each image is read as one face.
    """
    records = list(records)
    optional_fields = [
        name for name in ("label", "thermal") if any(getattr(record, name) for record in records)
    ]
    extra_columns = list(dict.fromkeys(name for record in records for name in record.columns))

    def format_row(record: Record) -> list[Any]:
        age = -1 if record.age is None else format_age(record.age, separator=";")
        gender = -1 if record.gender is None else GENDERS[record.gender][0].upper()
        cells: list[Any] = [record.image, record.fractional_age or age, gender]
        if include_boxes:
            cells += record.face or _MISSING_BOX
            cells += record.body or _MISSING_BOX
        cells += [getattr(record, name) for name in optional_fields]
        cells += [record.columns.get(name, "") for name in extra_columns]
        return cells

    box_header = _BOX_HEADER if include_boxes else []
    # The boxes are already in pixels. Rename the size and unit columns of the original file, so
    # that `read_rows` does not scale the boxes again.
    metadata_column_names = BoxMetadataColumns(records).names if include_boxes else []
    extra_header = [
        f"{name}_as_read" if name in metadata_column_names else name for name in extra_columns
    ]
    header = ["img_name", "age", "gender", *box_header, *optional_fields, *extra_header]
    write_csv(path, header, map(format_row, records))
