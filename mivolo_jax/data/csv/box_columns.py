"""Detecting and parsing the bounding box columns of a table.

A column name consists of an optional prefix, a coordinate and an optional unit, as in `face_x0` or
`bbox_width_percent`. Columns with the same prefix and unit form one box. The prefix determines
the *view*, the model input that the box is cropped for: "face" or "body".
"""

import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from mivolo_jax.data.csv.box_metadata import MAX_PERCENT, UNIT_BY_NAME, Unit, strip_separators
from mivolo_jax.data.csv.csv_table import CsvTable, is_missing, parse_number
from mivolo_jax.errors import UserError

BoxFormat = Literal["corners", "corner_and_size", "centre_and_size"]

# Maps a coordinate name, without separators, to its canonical name.
_COORDINATE_ALIASES = {
    **{name: name for name in ("x", "y", "x0", "y0", "x1", "y1", "x2", "y2", "w", "h")},
    "width": "width",
    "height": "height",
    **dict.fromkeys(("xmin", "minx", "left", "xleft", "startx", "xstart"), "left"),
    **dict.fromkeys(("ymin", "miny", "top", "ytop", "starty", "ystart"), "top"),
    **dict.fromkeys(("xmax", "maxx", "right", "xright", "endx", "xend"), "right"),
    **dict.fromkeys(("ymax", "maxy", "bottom", "ybottom", "endy", "yend"), "bottom"),
    **dict.fromkeys(("cx", "xc", "xcenter", "centerx", "xcentre", "centrex"), "cx"),
    **dict.fromkeys(("cy", "yc", "ycenter", "centery", "ycentre", "centrey"), "cy"),
    **{name: name for name in ("dx", "dy", "xtl", "ytl", "xbr", "ybr")},
}
# Without position columns, these describe the image or the person, not a box.
_SIZE_COORDINATES = {"w", "h", "width", "height"}
_CORNER_PAIRS = [("x", "y"), ("x0", "y0"), ("x1", "y1"), ("left", "top")]
_SIZE_PAIRS = [("w", "h"), ("width", "height"), ("dx", "dy")]
_BOX_FORMATS: list[tuple[BoxFormat, tuple[str, ...]]] = [
    ("corners", ("x0", "y0", "x1", "y1")),
    ("corners", ("x1", "y1", "x2", "y2")),
    ("corners", ("left", "top", "right", "bottom")),
    ("corners", ("xtl", "ytl", "xbr", "ybr")),
    *(("corner_and_size", corner + size) for size in _SIZE_PAIRS for corner in _CORNER_PAIRS),
    *(("centre_and_size", ("cx", "cy", *size)) for size in _SIZE_PAIRS),
]
_VIEW_BY_PREFIX = {"": "", "face": "face", "person": "body", "body": "body"}

_BOX_WORD_PATTERN = "boundingbox|bndbox|bbox|box|bb|rect|roi"
_UNIT_PATTERN = "|".join(sorted(UNIT_BY_NAME, key=len, reverse=True))
# "body" is tried first, because "bodytop" would otherwise be split into "bod" and "ytop".
_COORDINATE_COLUMN_PATTERN = re.compile(
    rf"(?P<leading_unit>{_UNIT_PATTERN})?(?P<prefix>body|.*?)(?:{_BOX_WORD_PATTERN})?"
    rf"(?P<coordinate>{'|'.join(_COORDINATE_ALIASES)})"
    rf"(?P<suffix>face|person|body)?(?:(?:in)?(?P<unit>{_UNIT_PATTERN}))?"
)
# A box in one cell (`bbox`) or in numbered columns (`box_0`), whose coordinate order is unknown.
_UNSUPPORTED_COLUMN_PATTERN = re.compile(
    rf"(face|person|body)?({_BOX_WORD_PATTERN}|coords|coordinates|xyxy|xywh)(e?s)?"
    rf"(xyxy|xywh)?({_UNIT_PATTERN})?\d?|facelocations?"
)
# A box as a JSON object in one cell, as Label Studio and VIA export it.
_JSON_BOX_PATTERN = re.compile(
    r"""[\[{](?=.*["'](x|xmin|left)["']\s*:).*["'](width|w|xmax)["']\s*:"""
)
# These columns identify a Label Studio export, whose `x`, `y`, `width` and `height` are in percent.
_LABEL_STUDIO_COLUMNS = {"rotation", "original_width", "original_height"}
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[1-9]\d?\.\d{3}")  # 1.080 is 1080 in many locales
_SAMPLE_ROW_COUNT = 200
_RENAME_HINT = (
    "Name the box columns face_x0, face_y0, face_x1, face_y1 (or person_x0 and so on), and "
    "rename or remove the others"
)


class BoxColumns:
    """The four columns of one box.

    Attributes:
        table: The table that has the columns.
        box_format: Whether the values are two corners, or a position and a size.
        names: The column names, in the order of `box_format`, with x before y.
        unit: The unit of the values, or None if the table does not declare one.
    """

    def __init__(self, table: CsvTable, box_format: BoxFormat, names: tuple[str, ...]) -> None:
        self.table = table
        self.box_format = box_format
        self.names = names
        self.unit = _get_unit(_match_coordinate_column(names[0]))
        self._get_cells = operator.itemgetter(*names)
        self._requires_percent_sign = False
        self._is_decimal_point_ambiguous = False

    def detect_number_format(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Detect from the sample `rows` whether the values are in percent.

        If the other values have no decimal point, a value such as "1.080" is marked as ambiguous,
        because its point could be a thousands separator.
        """
        cells = [cell for row in rows for cell in self._get_cells(row)]
        other_cells = [cell for cell in cells if not _THOUSANDS_SEPARATOR_PATTERN.fullmatch(cell)]
        self._is_decimal_point_ambiguous = bool(other_cells) and "." not in "".join(other_cells)
        has_label_studio_columns = _LABEL_STUDIO_COLUMNS.issubset(self.table.columns)
        if self.unit is None and any(cell.endswith("%") for cell in cells):
            self.unit = "percent"
            self._requires_percent_sign = True
        elif self.names == ("x", "y", "width", "height") and has_label_studio_columns:
            self._is_decimal_point_ambiguous = False
            boxes = [self.parse_box(row) for row in itertools.islice(self.table, len(rows))]
            if all(max(box) <= MAX_PERCENT for box in boxes if box):
                self.unit = "percent"

    def parse_box(self, row: Mapping[str, str]) -> Any:
        """Parse the box in the table's current row.

        Args:
            row: The row that was read last.

        Returns:
            (x0, y0, x1, y1) in `unit`, or None if all four cells are missing or -1.
        """
        values = self._parse_values(row)
        if values == [-1] * 4:
            return None
        if self.box_format == "corners":
            x0, y0, x1, y1 = values
        else:
            x0, y0, width, height = values
            if self.box_format == "centre_and_size":
                x0, y0 = x0 - width / 2, y0 - height / 2
            x1, y1 = x0 + width, y0 + height

        if x1 < x0 or y1 < y0:
            if self.box_format == "corners":
                expected_format = "two corners, not a corner and a size"
            else:
                expected_format = "a position and a non-negative size"
            raise self.table.make_error(
                f"the box {self._get_cells(row)} has a negative width or height. The columns "
                f"{', '.join(self.names)} must contain {expected_format}"
            )
        return x0, y0, x1, y1

    def _parse_coordinate(self, text: str) -> float | None:
        if self._requires_percent_sign and not (text.endswith("%") or is_missing(text)):
            raise ValueError("which has no percent sign, unlike other coordinates. Use one unit")
        if self.unit == "percent":
            return parse_number(text.removesuffix("%").strip())
        if (
            self._is_decimal_point_ambiguous
            and self.unit != "fraction"
            and _THOUSANDS_SEPARATOR_PATTERN.fullmatch(text)
        ):
            raise ValueError(
                "where the point could be a decimal or a thousands separator. Remove thousands "
                "separators, or round the coordinates to two decimals"
            )
        return parse_number(text)

    def _parse_values(self, row: Mapping[str, str]) -> list[float]:
        if not self._requires_percent_sign:
            try:
                return list(map(int, self._get_cells(row)))  # the fast path for the common case
            except ValueError:
                pass
        values = [self.table.parse_cell(row, name, self._parse_coordinate) for name in self.names]
        if None in values and any(value not in (None, -1) for value in values):
            raise self.table.make_error(
                f"the box {self._get_cells(row)} is incomplete. Write all four values, or none"
            )
        return [-1 if value is None else value for value in values]


def find_box_columns(table: CsvTable) -> dict[str, BoxColumns]:
    """Find the boxes among the columns of a table.

    Args:
        table: The table.

    Returns:
        The boxes by view: "face", "body", or "" if the column names specify neither.

    Raises:
        UserError: Some columns look like a box, but their format or view is unknown. Ignoring
            them would silently use the full image as the face.
    """
    boxes_by_view: dict[str, BoxColumns] = {}
    column_groups = _group_coordinate_columns(table)
    # The groups in pixels are sorted first, so that a copy of a box in a relative unit is ignored.
    for prefix, relative_unit in sorted(column_groups, key=operator.itemgetter(1)):
        columns = column_groups[prefix, relative_unit]
        view = _VIEW_BY_PREFIX.get(prefix)
        if relative_unit and (view in boxes_by_view or (boxes_by_view and not view)):
            continue
        box = _match_box_format(table, columns)
        has_position = bool(columns.keys() - _SIZE_COORDINATES)
        if box and view is not None and view not in boxes_by_view:
            boxes_by_view[view] = box
        # Two columns with an unknown prefix, such as nose_x and nose_y, are a landmark, not a box.
        elif has_position and (len(columns) >= 3 or view):
            raise _make_unsupported_format_error(table, columns.values())
    if "" in boxes_by_view and "face" in boxes_by_view:
        raise table.make_error(
            f"the box {', '.join(boxes_by_view[''].names)} is ambiguous, because there is also a "
            f"face box. {_RENAME_HINT}"
        )
    if not boxes_by_view:
        _reject_unknown_suffix(table)
    sample_rows = list(itertools.islice(table, _SAMPLE_ROW_COUNT))
    if not boxes_by_view:
        _reject_json_cells(table, sample_rows)
    for box in boxes_by_view.values():
        box.detect_number_format(sample_rows)
    return boxes_by_view


def _make_unsupported_format_error(table: CsvTable, columns: Iterable[str]) -> UserError:
    return table.make_error(
        f"the columns {', '.join(columns)} look like a box in an unsupported format. {_RENAME_HINT}"
    )


def _reject_unknown_suffix(table: CsvTable) -> None:
    """Raise for columns such as `xmin_scaled` or `x (mm)`, whose suffix can change the meaning."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for column in table.columns:
        stem, _, suffix = re.sub(r"[\W_]+", "_", column).strip("_").rpartition("_")
        if match := _match_coordinate_column(stem):
            coordinate = _COORDINATE_ALIASES[match["coordinate"]]
            groups.setdefault((match["prefix"], suffix), {})[coordinate] = column
    for columns in groups.values():
        if _match_box_format(table, columns):
            raise _make_unsupported_format_error(table, columns.values())


def _reject_json_cells(table: CsvTable, rows: Sequence[Mapping[str, str]]) -> None:
    for row in rows:
        for column, cell in row.items():
            if _JSON_BOX_PATTERN.match(cell):
                raise UserError(
                    f"{table.path}: the column {column} has boxes as JSON, which is not supported. "
                    f"Write one row per box. {_RENAME_HINT}."
                )


def _match_coordinate_column(column: str) -> re.Match[str] | None:
    return _COORDINATE_COLUMN_PATTERN.fullmatch(strip_separators(column))


def _get_unit(match: re.Match[str] | None) -> Unit | None:
    return UNIT_BY_NAME.get(match["unit"] or match["leading_unit"]) if match else None


def _group_coordinate_columns(table: CsvTable) -> dict[tuple[str, str], dict[str, str]]:
    """Return the columns as {(prefix, relative unit or ""): {canonical coordinate: column}}."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for column in table.columns:
        if _UNSUPPORTED_COLUMN_PATTERN.fullmatch(strip_separators(column)):
            raise table.make_error(
                f"the column {column} looks like a box in an unsupported format. {_RENAME_HINT}"
            )
        match = _match_coordinate_column(column)
        if not match:
            continue
        prefix = re.sub(_BOX_WORD_PATTERN, "", match["prefix"]) + (match["suffix"] or "")
        coordinate = _COORDINATE_ALIASES[match["coordinate"]]
        unit = _get_unit(match)
        relative_unit = "" if unit in (None, "pixels") else str(unit)
        group = groups.setdefault((prefix, relative_unit), {})
        is_duplicate = coordinate in group and coordinate not in _SIZE_COORDINATES
        if is_duplicate and prefix in _VIEW_BY_PREFIX:
            raise table.make_error(
                f"the columns {group[coordinate]} and {column} are the same coordinate. "
                f"{_RENAME_HINT}"
            )
        # If a table has both `width` and `box_width`, the longer name belongs to the box.
        group[coordinate] = max(column, group.get(coordinate, ""), key=len)
    return groups


def _match_box_format(table: CsvTable, columns: Mapping[str, str]) -> BoxColumns | None:
    """Return the box that `columns` form, using all of their position columns, or None."""
    position_coordinates = columns.keys() - _SIZE_COORDINATES
    candidates = [
        BoxColumns(table, box_format, tuple(columns[name] for name in coordinates))
        for box_format, coordinates in _BOX_FORMATS
        if position_coordinates <= set(coordinates) <= columns.keys()
    ]

    def has_box_word_in_width_column(box: BoxColumns) -> bool:
        _, _, width_column, _ = box.names
        return bool(re.search(_BOX_WORD_PATTERN, width_column))

    # If a table has both `w` and `box_width`, the latter belongs to the box.
    return max(candidates, key=has_box_word_in_width_column, default=None)
