"""The columns that describe a row's box coordinates: their reference size, unit and rotation.

The *reference size* is the image size that the coordinates refer to. A file declares it with image
size columns or with a unit: it is 100 x 100 for a box in percent, and 1 x 1 for a normalized box.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mivolo_jax.data.csv.csv_table import parse_number
from mivolo_jax.data.records import Record
from mivolo_jax.vision.image_size import ImageSize

Unit = Literal["pixels", "percent", "fraction"]

UNIT_BY_NAME: dict[str, Unit] = {
    **dict.fromkeys(("px", "pixel", "pixels"), "pixels"),
    **dict.fromkeys(("%", "pct", "perc", "percent", "percentage"), "percent"),
    **dict.fromkeys(("norm", "normalized", "normalised", "rel", "relative"), "fraction"),
    **dict.fromkeys(("frac", "fraction"), "fraction"),
}
MAX_PERCENT = 101  # annotation tools let a box extend slightly beyond the image
_REFERENCE_SIDE_BY_UNIT = {"percent": 100, "fraction": 1}

# Words that can surround "width", "height" or "size" in the name of an image size column.
_IMAGE_WORD_PATTERN = (
    "(?:image|img|im|original|orig|source|src|size|frame|photo|picture|page|canvas|file|natural"
    "|raw|full|resized)*"
)
_SIDE_COLUMN_PATTERN = re.compile(
    rf"(?P<prefix>{_IMAGE_WORD_PATTERN})(?P<side>width|height|w|h)(?P<suffix>{_IMAGE_WORD_PATTERN})"
    "(?:px|pixels)?"
)
_SIZE_COLUMN_PATTERN = re.compile(rf"{_IMAGE_WORD_PATTERN}(?:size|resolution|dimensions)")
_SIZE_CELL_PATTERN = re.compile(r"(\d+)\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d+)(?: ?px)?")
_UNIT_COLUMN_PATTERN = re.compile("(?:b?box|coordinate)?units?")
_ROTATION_COLUMN_PATTERN = re.compile("(?:b?box)?rotation|b?boxangle")

# Resizing rounds each side, so the aspect ratios of two sizes of one image differ slightly.
_ROUNDING_TOLERANCE_PIXELS = 1.5


class ReferenceSize(NamedTuple):
    """The image size that box coordinates refer to.

    Attributes:
        width: The x coordinate of the image's right edge.
        height: The y coordinate of its bottom edge.
        columns: The columns that declare the size. Empty for a relative unit.
    """

    width: float
    height: float
    columns: tuple[str, ...] = ()


def get_reference_size_of_unit(unit: Unit | None) -> ReferenceSize | None:
    """Return the reference size of coordinates in `unit`, or None if they are in pixels."""
    side = _REFERENCE_SIDE_BY_UNIT.get(unit or "")
    return ReferenceSize(side, side) if side else None


def strip_separators(column: str) -> str:
    """Return only the letters and digits of `column`, with "pct" for a percent sign."""
    return re.sub(r"[\W_]", "", column.replace("%", "pct"))


class BoxMetadataColumns:
    """The columns of a table that change the meaning of its box coordinates.

    The methods take a row's cells by column name. They raise `ValueError` for an invalid cell, and
    the caller adds the file and line with `make_line_error`.

    Attributes:
        names: The names of the image size, unit and rotation columns.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        """Find the size, unit and rotation columns among the `columns` of `records`."""
        columns = dict.fromkeys(column for record in records for column in record.columns)

        def select_columns(
            name_pattern: re.Pattern[str], is_valid_cell: Callable[[str], Any]
        ) -> list[str]:
            """Return the columns that match `name_pattern` and have at least one valid cell."""
            return [
                column
                for column in columns
                if name_pattern.fullmatch(strip_separators(column))
                and any(is_valid_cell(record.columns.get(column, "")) for record in records)
            ]

        self._width_height_pairs = [
            pair
            for pair in _find_width_height_pairs(columns)
            if not _is_box_size_pair(pair, records)
        ]
        self._size_columns = select_columns(_SIZE_COLUMN_PATTERN, _SIZE_CELL_PATTERN.fullmatch)
        self._unit_columns = select_columns(
            _UNIT_COLUMN_PATTERN, lambda cell: cell.lower() in UNIT_BY_NAME
        )
        self._rotation_columns = select_columns(_ROTATION_COLUMN_PATTERN, lambda cell: cell != "")
        self.names = [
            *(column for pair in self._width_height_pairs for column in pair),
            *self._size_columns,
            *self._unit_columns,
            *self._rotation_columns,
        ]

    def parse_unit(self, row: Mapping[str, str]) -> Unit | None:
        """Return the unit in a column such as `unit`, or None."""
        units = (UNIT_BY_NAME.get(row.get(column, "").lower()) for column in self._unit_columns)
        return next(filter(None, units), None)

    def check_rotation(self, row: Mapping[str, str]) -> None:
        """Raise `ValueError` if `row` declares a rotated box."""
        for column in self._rotation_columns:
            if (_parse_cell(row, column) or 0) % 360:
                raise ValueError(
                    f"{column} is {row[column]}, but rotated boxes are not supported. Write the "
                    "enclosing upright box, or rename the column if it does not describe the box"
                )

    def parse_reference_size(self, row: Mapping[str, str]) -> ReferenceSize | None:
        """Return the image size that `row` declares, or None."""
        reference_sizes = []
        for columns in self._width_height_pairs:
            width, height = (_parse_cell(row, column) or 0 for column in columns)
            reference_sizes.append(ReferenceSize(width, height, columns))
        for column in self._size_columns:
            if match := _SIZE_CELL_PATTERN.fullmatch(row.get(column, "")):
                reference_sizes.append(ReferenceSize(int(match[1]), int(match[2]), (column,)))
        # Annotation tools write 0 or -1 for an unknown size.
        reference_sizes = [size for size in reference_sizes if size.width > 0 and size.height > 0]
        if len({(size.width, size.height) for size in reference_sizes}) > 1:
            sizes_text = " and ".join(map(_format_reference_size, reference_sizes))
            raise ValueError(
                f"the row declares the image sizes {sizes_text}. Keep only the columns that the "
                "boxes refer to"
            )
        return reference_sizes[0] if reference_sizes else None


def _parse_cell(row: Mapping[str, str], column: str) -> float | None:
    text = row.get(column, "")
    try:
        return parse_number(text.removesuffix("px").strip())
    except ValueError as error:
        raise ValueError(
            f"{column} is {text!r}, {error}. Rename the column if it describes neither the image "
            "nor the box"
        ) from error


def _find_width_height_pairs(columns: Iterable[str]) -> list[tuple[str, str]]:
    """Return the (width, height) pairs in `columns`. An unpaired `height` is not an image size."""
    groups: dict[tuple[str, bool], dict[str, str]] = {}
    for column in columns:
        if match := _SIDE_COLUMN_PATTERN.fullmatch(strip_separators(column)):
            is_abbreviated = match["side"] in ("w", "h")
            side_initial = match["side"][0]
            key = (match["prefix"] + match["suffix"], is_abbreviated)
            groups.setdefault(key, {})[side_initial] = column
    return [(group["w"], group["h"]) for group in groups.values() if len(group) == 2]


def _is_box_size_pair(pair: tuple[str, str], records: Sequence[Record]) -> bool:
    """Return whether the columns `pair` hold the box size, not the image size, in most rows."""
    if pair not in (("width", "height"), ("w", "h")):
        return False
    row_matches = []
    for record in records:
        # Boxes at (0, 0) are ignored: such a box can cover the image, so both sizes are equal.
        boxes = [box for box in (record.face, record.body) if box and any(box[:2])]
        if not boxes:
            continue
        try:
            width, height = (_parse_cell(record.columns, column) or 0 for column in pair)
        except ValueError:
            return False  # `parse_reference_size` reports the invalid cell
        size_differences = [
            max(abs(x1 - x0 - width), abs(y1 - y0 - height)) for x0, y0, x1, y1 in boxes
        ]
        row_matches.append(min(size_differences) <= _ROUNDING_TOLERANCE_PIXELS)
    return sum(row_matches) > len(row_matches) / 2


def _format_reference_size(reference_size: ReferenceSize) -> str:
    width, height, columns = reference_size
    return f"{width:g} x {height:g} ({', '.join(columns)})"


def check_aspect_ratio(
    reference_size: ReferenceSize, image_size: ImageSize, image_name: str
) -> None:
    """Raise `ValueError` if `reference_size` and `image_size` have different aspect ratios.

    The image `image_name` could then have been stretched, cropped, padded or rotated since it was
    annotated, so the correct scaling of its boxes is unknown.
    """
    width, height = image_size
    if _is_same_aspect_ratio(reference_size, width, height):
        return
    if _is_same_aspect_ratio(reference_size, height, width):
        hint = (
            "The sides are swapped, so the boxes may ignore the EXIF orientation. Give the boxes "
            "and the size of the image as a viewer displays it"
        )
    else:
        hint = (
            "The aspect ratios differ, so the boxes cannot be scaled. Use the images that were "
            "annotated, or rename the columns if they are not the image size"
        )
    raise ValueError(
        f"the declared width and height are {_format_reference_size(reference_size)}, but the size "
        f"of {image_name} is {width} x {height}. {hint}"
    )


def scale_box(box: Any, reference_size: ReferenceSize, image_size: ImageSize) -> Any:
    """Scale `box`, (x0, y0, x1, y1), from `reference_size` to `image_size` in pixels."""
    width, height = image_size
    x_scale, y_scale = width / reference_size.width, height / reference_size.height
    scales = (x_scale, y_scale, x_scale, y_scale)
    # Without rounding, a coordinate such as 123.9999999 would be truncated to 123.
    return tuple(round(value * scale, 3) for value, scale in zip(box, scales, strict=True))


def _is_same_aspect_ratio(reference_size: ReferenceSize, width: int, height: int) -> bool:
    """Return whether `reference_size` and `width` x `height` are proportional, up to rounding."""
    longest_side = max(reference_size.width, reference_size.height, width, height)
    error_pixels = abs(reference_size.width * height - reference_size.height * width) / longest_side
    return error_pixels <= _ROUNDING_TOLERANCE_PIXELS
