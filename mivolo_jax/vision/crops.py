"""Converts an image and boxes to model inputs: clipping, DetachObject, Trim and resizing.

DetachObject and Trim are the MiVOLO paper's preprocessing steps for a body crop. DetachObject
erases (sets to black) all faces and the other people's bodies. Trim removes the erased borders.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from mivolo_jax.spec import Preprocessing
from mivolo_jax.vision.boxes import Box, compute_iou, compute_overlap_mask

_MIN_NONZERO_FRACTION = 0.4  # a body crop with fewer non-zero values after erasing is discarded
_TRIM_THRESHOLDS = (0.99, 0.75, 0.5)  # the erased fraction above which a border line is removed
_MAX_ASPECT_RATIO = 16


@dataclass(frozen=True)
class CropRules:
    """The thresholds for cropping a person and for erasing other people from the body crop.

    Attributes:
        clip_margin: Boxes are clipped to `width - clip_margin` and `height - clip_margin`.
        min_face_size: The minimum side length of a face crop, in pixels.
        min_body_size: The minimum side length of a body crop, in pixels.
        min_erase_iou: Another person's box is erased if its IoU with the body is at least this.
        erase_small_boxes: Whether boxes below the minimum side lengths are also erased.
        edge_snap_fraction: An erased body box is extended to each edge of the crop that is closer
            than this fraction of the crop's side length.
    """

    clip_margin: int
    min_face_size: int
    min_body_size: int
    min_erase_iou: float
    erase_small_boxes: bool
    edge_snap_fraction: float


# The original MiVOLO implementation crops differently in its demo, which uses detections, and in
# its evaluation, which uses annotations and produced the published metrics.
DETECTION_RULES = CropRules(
    clip_margin=1,
    min_face_size=1,
    min_body_size=50,
    min_erase_iou=1e-6,
    erase_small_boxes=True,
    edge_snap_fraction=0.3,
)
ANNOTATION_RULES = CropRules(
    clip_margin=0,
    min_face_size=5,
    min_body_size=100,
    min_erase_iou=1e-4,
    erase_small_boxes=False,
    edge_snap_fraction=0.0,
)
CROP_RULES = {"detections": DETECTION_RULES, "annotations": ANNOTATION_RULES}

BoxPair = tuple[Any, Any]  # (face, body), each x0, y0, x1, y1 in pixels or None


class _ErasedRegion(NamedTuple):
    """A box to erase from a body crop, and the `CropRules.edge_snap_fraction` that applies."""

    box: Box
    edge_snap_fraction: float = 0.0


def crop_person(
    image: np.ndarray,
    person: BoxPair,
    neighbours: Sequence[BoxPair],
    rules: CropRules,
    trim: bool = False,
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Crop one person's face and body at their original resolution.

    Args:
        image: uint8 [height, width, 3]. It is not modified.
        person: The person's boxes. The face is erased from the body crop.
        neighbours: The boxes of other people, which are also erased from the body crop.
        rules: The size and overlap thresholds.
        trim: Whether to remove erased borders from the body crop.

    Returns:
        The face crop, which shares memory with `image`, and the body crop. Each is None if its box
        is missing or too small. The body crop is also None if it is mostly erased.
    """
    max_y, max_x = image.shape[0] - rules.clip_margin, image.shape[1] - rules.clip_margin

    def clip_box(box: Any, min_size: int) -> Box | None:
        if box is None:
            return None
        x0, x1 = (min(max(int(x), 0), max_x) for x in box[::2])
        y0, y1 = (min(max(int(y), 0), max_y) for y in box[1::2])
        return (x0, y0, x1, y1) if min(x1 - x0, y1 - y0) >= min_size else None

    unclipped_face, unclipped_body = person
    face = clip_box(unclipped_face, rules.min_face_size)
    body = clip_box(unclipped_body, rules.min_body_size)
    face_crop = image[face[1] : face[3], face[0] : face[2]] if face else None
    if body is None:
        return face_crop, None

    def find_boxes_to_erase(boxes: list[Any], min_size: int) -> list[Box]:
        if rules.erase_small_boxes:
            min_size = 1
        clipped_boxes = [clipped for box in boxes if (clipped := clip_box(box, min_size))]
        if not clipped_boxes:
            return []
        ious = compute_iou(np.array([body]), np.array(clipped_boxes))[0]
        return [clipped_boxes[index] for index in np.flatnonzero(ious >= rules.min_erase_iou)]

    erased_faces = find_boxes_to_erase([box for box, _ in neighbours], rules.min_face_size)
    erased_bodies = find_boxes_to_erase([box for _, box in neighbours], rules.min_body_size)
    if face:
        erased_faces.append(face)
    regions = [_ErasedRegion(box) for box in erased_faces]
    regions += [_ErasedRegion(box, rules.edge_snap_fraction) for box in erased_bodies]
    return face_crop, _crop_and_erase(image, body, regions, trim)


def find_neighbours(
    people: Sequence[BoxPair], person_indices: range | None = None
) -> Iterator[list[BoxPair]]:
    """Yield, for each person, the other `people` with a box that overlaps that person's body.

    `crop_person` gives the same crops with these neighbours as with all people, in less time.

    Args:
        people: The (face, body) boxes of all people in an image.
        person_indices: The people to yield the neighbours of. By default, all of them.
    """
    if person_indices is None:
        person_indices = range(len(people))
    if len(people) == 1:
        yield from ([] for _ in person_indices)
        return
    missing_box = (np.nan,) * 4  # NaN overlaps nothing
    boxes = [[missing_box if box is None else box for box in person] for person in people]
    coordinates = np.array(boxes, float).reshape(-1, 2, 4).T.copy()  # [4, (face, body), person]
    body_coordinates = coordinates[:, 1]
    for person_index in person_indices:
        overlap_mask = compute_overlap_mask(body_coordinates[:, person_index], coordinates).any(0)
        indices = np.flatnonzero(overlap_mask).tolist()
        yield [people[index] for index in indices if index != person_index]


def has_nonzero_pixels(crop: np.ndarray) -> bool:
    """Return whether `crop` [height, width, 3] is not all black, testing its centre row first."""
    return bool(np.count_nonzero(crop[len(crop) // 2]) or crop.max())


def _crop_and_erase(
    image: np.ndarray, body: Box, regions: list[_ErasedRegion], trim: bool
) -> np.ndarray | None:
    """Crop `body` and erase `regions` (DetachObject). Return None if the crop is mostly black."""
    x0, y0, x1, y1 = body
    crop = image[y0:y1, x0:x1].copy()
    erased_mask = np.zeros(crop.shape[:2], np.uint8) if trim and regions else None
    for box, snap_fraction in regions:
        rows = _snap_range_to_edges(box[1] - y0, box[3] - y0, y1 - y0, snap_fraction)
        columns = _snap_range_to_edges(box[0] - x0, box[2] - x0, x1 - x0, snap_fraction)
        crop[rows, columns] = 0
        if erased_mask is not None:
            erased_mask[rows, columns] = 1
    if np.count_nonzero(crop) / crop.size < _MIN_NONZERO_FRACTION:
        return None
    return crop if erased_mask is None else _trim_borders(crop, erased_mask)


def _snap_range_to_edges(start: int, stop: int, length: int, snap_fraction: float) -> slice:
    """Clip a range to 0..`length`, and extend it to each edge within `snap_fraction * length`."""
    start, stop = max(start, 0), min(max(stop, 0), length)
    if start / length < snap_fraction:
        start = 0
    if (length - stop) / length < snap_fraction:
        stop = length
    return slice(start, stop)


def _trim_borders(crop: np.ndarray, erased_mask: np.ndarray) -> np.ndarray:
    """Remove the border rows and columns that are more than half erased (Trim).

    The threshold decreases in steps. Otherwise a wide erased strip of columns would put every row
    above the threshold.
    """
    for threshold in _TRIM_THRESHOLDS:
        for axis in (0, 1):
            erased_fractions = cv2.reduce(erased_mask, 1 - axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F)
            retained_indices = np.flatnonzero(erased_fractions <= threshold)
            if len(retained_indices):
                retained_range = slice(retained_indices[0], retained_indices[-1] + 1)
                window = np.s_[retained_range, :] if axis == 0 else np.s_[:, retained_range]
                crop, erased_mask = crop[window], erased_mask[window]
    return crop


def letterbox(
    image: np.ndarray, size: int, padding_level: int = 0, side_multiple: int = 0
) -> np.ndarray:
    """Resize an image with its aspect ratio preserved, and pad it equally on opposite sides.

    Args:
        image: uint8 [height, width, 3].
        size: The length of the longer side after resizing, in pixels.
        padding_level: The grey level of the padding, from 0 to 255.
        side_multiple: If not 0, each side is padded to a multiple of this instead of to `size`.

    Returns:
        uint8 [size, size, 3], or another height and width if `side_multiple` is set.
    """
    scale = min(size / image.shape[0], size / image.shape[1])
    height = max(1, round(image.shape[0] * scale))
    width = max(1, round(image.shape[1] * scale))
    if (height, width) != image.shape[:2]:
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    side_multiple = side_multiple or size
    vertical_padding, horizontal_padding = -height % side_multiple, -width % side_multiple
    top, left = vertical_padding // 2, horizontal_padding // 2
    bottom, right = vertical_padding - top, horizontal_padding - left
    return cv2.copyMakeBorder(
        image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(padding_level,) * 3
    )


def resize_to_model_input(image: np.ndarray | None, preprocessing: Preprocessing) -> np.ndarray:
    """Resize a crop to a model's input size.

    Args:
        image: uint8 [height, width, 3], or None for a missing crop, which becomes a black image.
        preprocessing: The model's input size and resizing method.

    Returns:
        uint8 [preprocessing.size, preprocessing.size, 3], not normalized.
    """
    size = preprocessing.size
    if image is None:
        return np.zeros((size, size, 3), np.uint8)
    if preprocessing.fit == "letterbox":
        return letterbox(image, size)

    resized_side = preprocessing.resize or size
    if preprocessing.fit == "crop":
        # Only the centre is used, so this bounds the memory for upscaling a very elongated image.
        image = _limit_aspect_ratio(image)
        shorter_side = min(image.shape[:2])
        height, width = (int(resized_side * side / shorter_side) for side in image.shape[:2])
    else:
        height = width = resized_side
    # Models with the fit "crop" or "stretch" were trained with Pillow's resizing, which applies
    # antialiasing. OpenCV's does not.
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    resized_image = Image.fromarray(image).resize((width, height), resample)
    left = _get_centre_crop_offset(width, size, preprocessing.round_offset)
    top = _get_centre_crop_offset(height, size, preprocessing.round_offset)
    return np.asarray(resized_image.crop((left, top, left + size, top + size)))


def _limit_aspect_ratio(image: np.ndarray) -> np.ndarray:
    """Centre-crop the longer side of `image` to `_MAX_ASPECT_RATIO` times the shorter side."""
    max_length = _MAX_ASPECT_RATIO * min(image.shape[:2])
    top, left = (max(side - max_length, 0) // 2 for side in image.shape[:2])
    return image[top : top + max_length, left : left + max_length]


def _get_centre_crop_offset(length: int, size: int, round_offset: bool) -> int:
    """Return the offset that centres `size` pixels in `length` pixels.

    The offset is negative if `length < size`, so that Pillow pads with black. `round_offset` is the
    field of `Preprocessing`, which selects how half a pixel is rounded.
    """
    if length < size:
        padding = size - length
        return -(padding // 2 if round_offset else (padding + 1) // 2)
    return round((length - size) / 2) if round_offset else (length - size) // 2
