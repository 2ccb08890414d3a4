"""The eight orientations that a file can declare: 90-degree rotations, optionally mirrored."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

_MAX_ANGLE_ERROR_DEGREES = 1.0


class Orientation(NamedTuple):
    """How to display stored pixels: an optional transposition, followed by flips.

    Attributes:
        is_transposed: Whether the stored rows become columns.
        row_step: -1 to reverse the order of the displayed rows, and otherwise 1.
        column_step: -1 to reverse the order of the displayed columns, and otherwise 1.
    """

    is_transposed: bool = False
    row_step: int = 1
    column_step: int = 1


UPRIGHT = Orientation()

# By the value of the EXIF Orientation tag. The value 1 is `UPRIGHT`.
_EXIF_ORIENTATIONS: dict[object, Orientation] = {
    2: Orientation(is_transposed=False, row_step=1, column_step=-1),
    3: Orientation(is_transposed=False, row_step=-1, column_step=-1),
    4: Orientation(is_transposed=False, row_step=-1, column_step=1),
    5: Orientation(is_transposed=True, row_step=1, column_step=1),
    6: Orientation(is_transposed=True, row_step=1, column_step=-1),
    7: Orientation(is_transposed=True, row_step=-1, column_step=-1),
    8: Orientation(is_transposed=True, row_step=-1, column_step=1),
}
_OPENCV_FLIP_CODES = {(-1, 1): 0, (1, -1): 1, (-1, -1): -1}  # by row step and column step


def get_exif_orientation(image: Image.Image) -> Orientation:
    """Return the orientation in the EXIF or XMP metadata of `image`."""
    return _EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation), UPRIGHT)


def parse_display_matrix(matrix: bytes) -> Orientation:
    """Return the orientation that a video's display matrix declares.

    Args:
        matrix: FFmpeg's 3 x 3 int32 matrix, whose rows start with (a, b) and (c, d). It maps the
            stored pixel (x, y) to (a * x + c * y, b * x + d * y). Its scale is ignored, since
            FFmpeg reports the scale as the pixel aspect ratio.

    Raises:
        ValueError: If the matrix shears, or rotates by an angle that is not a multiple of 90.
    """
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    angle_degrees = math.degrees(math.atan2(b, a))
    is_transposed = abs(b) > abs(a)
    if is_transposed:
        a, b, c, d = c, d, a, b
    tolerance = math.tan(math.radians(_MAX_ANGLE_ERROR_DEGREES))
    if abs(b) > tolerance * abs(a) or abs(c) > tolerance * abs(d):
        raise ValueError(
            f"the display matrix shears the frame or rotates it by {angle_degrees:.0f} degrees, "
            "and only multiples of 90 are supported"
        )
    return Orientation(is_transposed, row_step=-1 if d < 0 else 1, column_step=-1 if a < 0 else 1)


def apply_orientation(pixels: np.ndarray, orientation: Orientation) -> np.ndarray:
    """Return `pixels` [height, width, 3] upright and contiguous. The input is not modified."""
    flip_code = _OPENCV_FLIP_CODES.get((orientation.row_step, orientation.column_step))
    if not orientation.is_transposed:
        return np.ascontiguousarray(pixels) if flip_code is None else cv2.flip(pixels, flip_code)
    transposed = cv2.transpose(pixels)
    return transposed if flip_code is None else cv2.flip(transposed, flip_code, dst=transposed)


def allocate_upright(
    height: int, width: int, orientation: Orientation
) -> tuple[np.ndarray, np.ndarray]:
    """Return an uninitialized upright RGB array, and a view of it in the file's pixel order."""
    shape = (width, height) if orientation.is_transposed else (height, width)
    output = np.empty((*shape, 3), np.uint8)
    view = output[:: orientation.row_step, :: orientation.column_step]
    return output, view.swapaxes(0, 1) if orientation.is_transposed else view
