"""Scaling the boxes of an annotation file to image pixels, and rejecting implausible boxes.

If the file declares an image size or a relative unit, the header of every image is read. Otherwise
only a sample of the images is checked, and a box that is outside its image is omitted later, when
the image is cropped.
"""

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from mivolo_jax.data.csv import box_metadata
from mivolo_jax.data.csv.box_metadata import BoxMetadataColumns, Unit
from mivolo_jax.data.csv.csv_table import make_line_error
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.vision.boxes import format_box, is_outside_image
from mivolo_jax.vision.image_size import ImageSize, read_image_size

log = logging.getLogger(__name__)

BoxUnits = tuple[Unit | None, Unit | None]  # (face box unit, body box unit); None if undeclared
_SizeReader = Callable[[Record], ImageSize | None]
_RecordsWithSizes = list[tuple[Record, ImageSize]]

_SAMPLE_IMAGE_COUNT = 32
# A file is rejected if at least this count and this fraction of the sampled rows have a box outside
# the image.
_MIN_OUTSIDE_COUNT = 3
_MIN_OUTSIDE_FRACTION = 0.2
# Boxes without a unit whose coordinates are all within 0..100 may be in percent. The file is
# rejected if the probability that boxes in pixels are all in that corner of their images is below a
# threshold. Percentages are rarely integers, so integer coordinates have a much lower threshold.
_PROBABILITY_THRESHOLD = 1e-2
_PROBABILITY_THRESHOLD_FOR_INTEGERS = 1e-30


def parse_frame_index(record: Record) -> int | None:
    """Return the page of a multi-page image from the column `frame` of `record`, or None."""
    text = record.columns.get("frame", "").removesuffix(".0")
    return int(text) if text.isdecimal() else None


def scale_boxes_to_images(
    records: Sequence[Record], path: PathLike, resolve_path: Callable[[str], str], units: BoxUnits
) -> None:
    """Convert the boxes of `records` to the pixels of their images, in place.

    Args:
        records: The rows of one file. Their `columns` can declare an image size or a unit.
        path: The file, for messages.
        resolve_path: Maps an image name to its path, which may not exist.
        units: The units that the names or the format of the box columns declare.

    Raises:
        UserError: The boxes do not fit their images, and the file declares no usable size or unit.
    """
    records = [record for record in records if record.files and (record.face or record.body)]

    @functools.cache
    def read_page_size(name: str, frame_index: int | None) -> ImageSize | None:
        image_path = resolve_path(name)
        # Reading the header of a pipe would consume its data.
        return read_image_size(image_path, frame_index) if os.path.isfile(image_path) else None

    def read_record_size(record: Record) -> ImageSize | None:
        return read_page_size(record.files[0], parse_frame_index(record))

    metadata_columns = BoxMetadataColumns(records)
    sampled_records = _sample_records(records, read_record_size)
    _reject_undeclared_percent(records, sampled_records, units, metadata_columns, path)
    scaled_row_count = 0
    for record in records:
        try:
            if _scale_boxes(record, units, metadata_columns, read_record_size):
                scaled_row_count += 1
        except ValueError as error:
            raise make_line_error(path, record.line, str(error)) from error
    if scaled_row_count:
        log.info("%s: scaled the boxes of %s rows to their images", path, f"{scaled_row_count:,}")
    _check_boxes_inside_images(sampled_records, path)


def _scale_boxes(
    record: Record,
    units: BoxUnits,
    metadata_columns: BoxMetadataColumns,
    read_record_size: _SizeReader,
) -> bool:
    """Convert the boxes of `record` to pixels, and return whether they changed."""
    declared_size = row_unit = None
    if metadata_columns.names:
        metadata_columns.check_rotation(record.columns)
        row_unit = metadata_columns.parse_unit(record.columns)
        declared_size = metadata_columns.parse_reference_size(record.columns)
    if declared_size:
        image_size = read_record_size(record)
        if image_size:
            box_metadata.check_aspect_ratio(declared_size, image_size, record.files[0])
        if image_size is None or image_size == (declared_size.width, declared_size.height):
            declared_size = None

    def scale_box(box: Any, unit: Unit | None) -> Any:
        if box is None:
            return None
        _, _, x1, y1 = box
        if unit != "fraction" and 0 < max(x1, y1) < 2:
            raise ValueError(
                f"the box {format_box(box)} appears to be in normalized coordinates. Multiply by "
                "the image's width and height, or end the names of the box columns with _norm"
            )
        reference_size = box_metadata.get_reference_size_of_unit(unit) or declared_size
        if reference_size is None:
            return box
        # The box in an unreadable image becomes empty, so that it is never cropped unscaled.
        return box_metadata.scale_box(box, reference_size, read_record_size(record) or (0, 0))

    face_unit, body_unit = units
    original_boxes = record.face, record.body
    record.face = scale_box(record.face, face_unit or row_unit)
    record.body = scale_box(record.body, body_unit or row_unit)
    return (record.face, record.body) != original_boxes


def _sample_records(records: Sequence[Record], read_record_size: _SizeReader) -> _RecordsWithSizes:
    """Return the records of evenly spaced images with the image sizes, if these are readable."""
    names = list(dict.fromkeys(record.image or record.thermal for record in records))
    stride = max(math.ceil(len(names) / _SAMPLE_IMAGE_COUNT), 1)
    sampled_names = set(names[::stride])
    return [
        (record, size)
        for record in records
        if (record.image or record.thermal) in sampled_names and (size := read_record_size(record))
    ]


def _reject_undeclared_percent(
    records: Sequence[Record],
    sampled_records: _RecordsWithSizes,
    units: BoxUnits,
    metadata_columns: BoxMetadataColumns,
    path: PathLike,
) -> None:
    """Raise if boxes without a unit are all within 0..100, which is implausible for pixels."""
    if any(units) or not sampled_records or metadata_columns.parse_unit(records[0].columns):
        return
    if "face_score" in records[0].columns:  # the output of `mivolo predict`
        return
    boxes = (box for record in records for box in (record.face, record.body) if box)
    if any(max(box) > box_metadata.MAX_PERCENT for box in boxes):
        return
    image_size_by_box = {record.face or record.body or (): size for record, size in sampled_records}
    if max(map(max, image_size_by_box)) < 2:  # `_scale_boxes` reports these as normalized
        return
    # The probability that points at random positions are all in the top left 100 x 100 pixels.
    probability = math.prod(
        min(100 / side, 1) for size in image_size_by_box.values() for side in size
    )
    # Label Studio writes the column `original_width`, and its boxes are in percent.
    if "original_width" in metadata_columns.names:
        threshold = 1.0
    elif any(value % 1 for box in image_size_by_box for value in box):
        threshold = _PROBABILITY_THRESHOLD
    else:
        threshold = _PROBABILITY_THRESHOLD_FOR_INTEGERS
    if probability < threshold:
        record, (width, height) = sampled_records[0]
        raise UserError(
            f"The boxes in {path} appear to be in percent: no coordinate exceeds 100, but the size "
            f"of {record.files[0]} is {width} x {height}. End the names of the box columns with "
            "_percent, or with _px if they are in pixels."
        )


def _check_boxes_inside_images(sampled_records: _RecordsWithSizes, path: PathLike) -> None:
    """Raise if so many sampled boxes are outside their images that the images must be wrong."""
    outside_records = [
        (record, size)
        for record, size in sampled_records
        if is_outside_image(record.face or record.body, *size)
    ]
    min_outside_count = max(_MIN_OUTSIDE_COUNT, _MIN_OUTSIDE_FRACTION * len(sampled_records))
    if len(outside_records) >= min_outside_count:
        record, (width, height) = outside_records[0]
        raise UserError(
            f"The boxes in {path} do not fit these images: {len(outside_records)} of "
            f"{len(sampled_records)} checked rows have a box that is mostly outside its image. For "
            f"example, line {record.line} has the box {format_box(record.face or record.body)}, "
            f"and the size of {record.files[0]} is {width} x {height}. Use the images that were "
            "annotated. If the images were only resized, add their original size in the columns "
            "image_width and image_height. If they are cropped faces, remove the box columns."
        )
