"""Bounding boxes as x0, y0, x1, y1 in pixels: overlap, face-body pairing, duplicate removal."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mivolo_jax.errors import UserError

Box = tuple[int, int, int, int]

# A box counts as outside the image if less than this percentage of its area is inside.
MIN_INSIDE_PERCENT = 20

_MIN_AREA = 1e-9  # prevents division by zero for empty boxes
_MIN_PAIRING_SCORE = 1e-4


def as_boxes(boxes: Any, argument_name: str = "boxes") -> np.ndarray:
    """Validate boxes and return them as float64 [n, 4].

    Args:
        boxes: An array-like [n, 4], or None for no boxes.
        argument_name: The name of `boxes` in error messages.

    Raises:
        UserError: If the shape is wrong, a value is not finite, or a box has a negative side.
    """
    message = (
        f"{argument_name} must be a list of finite [x0, y0, x1, y1] with x0 <= x1 and y0 <= y1"
    )
    try:
        array = np.asarray([] if boxes is None else boxes, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{message}.") from error
    if not array.size:
        return np.zeros((0, 4))
    if array.ndim != 2 or array.shape[1] != 4:
        raise UserError(f"{message}, not an array of shape {list(array.shape)}.")
    invalid_mask = ~np.isfinite(array).all(1) | (array[:, :2] > array[:, 2:]).any(1)
    if invalid_mask.any():
        raise UserError(f"{message}, but one box is {array[invalid_mask][0].tolist()}.")
    return array


def to_integer_box(box: Any) -> Any:
    """Return `box` as a tuple of integers, or None if it is None."""
    return None if box is None else tuple(map(int, box))


def is_outside_image(box: Any, width: int, height: int) -> bool:
    """Return whether less than `MIN_INSIDE_PERCENT` of `box` is inside an image of this size."""
    x0, y0, x1, y1 = map(float, box)
    inside_area = max(min(x1, width) - max(x0, 0), 0) * max(min(y1, height) - max(y0, 0), 0)
    return 100 * inside_area < MIN_INSIDE_PERCENT * (x1 - x0) * (y1 - y0)


def format_box(box: Any) -> str:
    """Return `box` as text for a message, such as "(10, 20.5, 40, 80)"."""
    return f"({', '.join(f'{value:g}' for value in box)})"


def check_boxes_inside(boxes: Iterable[Any], image_shape: tuple[int, ...], image_name: str) -> None:
    """Raise `UserError` if one of `boxes` is outside the image, according to `is_outside_image`.

    Args:
        boxes: (x0, y0, x1, y1) in pixels.
        image_shape: (height, width, ...).
        image_name: The name of the image in the error message.
    """
    height, width = image_shape[:2]
    for box in boxes:
        if is_outside_image(box, width, height):
            raise UserError(
                f"{image_name}: over {100 - MIN_INSIDE_PERCENT}% of the box {format_box(box)} is "
                f"outside the image, whose size is {width} x {height}. Give the box in pixels of "
                "this image, or remove its row."
            )


@dataclass
class Detections:
    """A detector's output for one image. The constructor converts each field to a float64 array.

    Attributes:
        faces: Face boxes [face_count, 4] as x0, y0, x1, y1 in pixels. None means no boxes.
        bodies: Body boxes [body_count, 4], in the same format.
        face_scores: The confidence of each face box, [face_count]. The default is 1.
        body_scores: The confidence of each body box, [body_count]. The default is 1.
    """

    faces: Any = None
    bodies: Any = None
    face_scores: Any = None
    body_scores: Any = None

    def __post_init__(self) -> None:
        self.faces = as_boxes(self.faces, "faces")
        self.bodies = as_boxes(self.bodies, "bodies")
        self.face_scores = _as_scores(self.face_scores, len(self.faces), "face_scores")
        self.body_scores = _as_scores(self.body_scores, len(self.bodies), "body_scores")


def _as_scores(scores: Any, box_count: int, argument_name: str) -> np.ndarray:
    if scores is None:
        return np.ones(box_count)
    array = np.asarray(scores, np.float64).reshape(-1)
    if len(array) != box_count:
        raise UserError(
            f"{argument_name} has {len(array)} scores for {box_count} boxes. Pass one per box."
        )
    return array


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _compute_intersection_areas(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    top_left = np.maximum(boxes_a[:, None, :2], boxes_b[:, :2])
    bottom_right = np.minimum(boxes_a[:, None, 2:], boxes_b[:, 2:])
    return (bottom_right - top_left).clip(0).prod(-1)


def compute_iou(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the intersection over union [n, m] of `boxes_a` [n, 4] and `boxes_b` [m, 4]."""
    intersections = _compute_intersection_areas(boxes_a, boxes_b)
    unions = _compute_areas(boxes_a)[:, None] + _compute_areas(boxes_b) - intersections
    return intersections / np.maximum(unions, _MIN_AREA)


def compute_overlap_mask(box: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Test which of many boxes overlap one box.

    Args:
        box: One box, [4].
        coordinates: The other boxes, [4, ...], with x0, y0, x1, y1 along the first axis.

    Returns:
        A boolean mask [...]. It is False for NaN coordinates.
    """
    x0, y0, x1, y1 = coordinates
    return (x0 < box[2]) & (x1 > box[0]) & (y0 < box[3]) & (y1 > box[1])


def compute_coverage(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the fraction [n, m] of each of `boxes_a` [n, 4] inside each of `boxes_b` [m, 4]."""
    areas = np.maximum(_compute_areas(boxes_a), _MIN_AREA)
    return _compute_intersection_areas(boxes_a, boxes_b) / areas[:, None]


def _compute_pairing_scores(faces: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """Return [face_count, body_count]: the mean of the IoU and the face's fraction in the body."""
    scores = np.zeros((len(faces), len(bodies)))
    if not scores.size:
        return scores
    body_coordinates = bodies.T.copy()
    for face_index, face in enumerate(faces[:, None]):  # `face` is [1, 4]
        # Scoring only the overlapping bodies is much faster in a crowd.
        body_indices = np.flatnonzero(compute_overlap_mask(face[0], body_coordinates))
        overlapping_bodies = bodies[body_indices]
        face_coverage = compute_coverage(face, overlapping_bodies)
        iou = compute_iou(face, overlapping_bodies)
        scores[face_index, body_indices] = (iou + face_coverage)[0] / 2
    return scores


def match_by_score(scores: np.ndarray) -> dict[int, int]:
    """Match rows to columns one-to-one, maximizing the total of `scores` [n, m].

    Returns:
        A mapping from row index to column index. Pairs with a score near 0 are omitted.
    """
    if not scores.size:
        return {}
    from scipy.optimize import linear_sum_assignment  # slow to import, and often not needed

    pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
    return {
        int(row): int(column) for row, column in pairs if scores[row, column] > _MIN_PAIRING_SCORE
    }


def pair_faces_with_bodies(
    faces: np.ndarray, bodies: np.ndarray
) -> list[tuple[int | None, int | None]]:
    """Assign faces to bodies one-to-one, maximizing the total overlap.

    Args:
        faces: Boxes [face_count, 4].
        bodies: Boxes [body_count, 4].

    Returns:
        One (face index, body index) pair per person, with None for a missing box: every face in
        order, followed by the unpaired bodies.
    """
    body_by_face = match_by_score(_compute_pairing_scores(faces, bodies))
    pairs: list[tuple[int | None, int | None]] = [
        (face_index, body_by_face.get(face_index)) for face_index in range(len(faces))
    ]
    unpaired_bodies = sorted(set(range(len(bodies))) - set(body_by_face.values()))
    return pairs + [(None, body_index) for body_index in unpaired_bodies]


def get_paired_boxes(detections: Detections) -> list[tuple[Any, Any]]:
    """Return a (face, body) pair of boxes per person in `detections`, with None for a missing box.

    The order is that of `pair_faces_with_bodies`.
    """
    pairs = []
    for face_index, body_index in pair_faces_with_bodies(detections.faces, detections.bodies):
        face = None if face_index is None else detections.faces[face_index]
        body = None if body_index is None else detections.bodies[body_index]
        pairs.append((face, body))
    return pairs


def apply_non_max_suppression(
    candidates: np.ndarray, score_threshold: float, iou_threshold: float, max_detections: int
) -> np.ndarray:
    """Apply non-maximum suppression to each class separately.

    Args:
        candidates: [n, 4 + class_count]: centre x, centre y, width, height and the class scores.
        score_threshold: A candidate's highest class score must exceed this.
        iou_threshold: Above this IoU with a higher-scoring box of its class, a box is dropped.
        max_detections: The maximum number of rows to return.

    Returns:
        [m, 6]: x0, y0, x1, y1, score and class index, in descending order of score.
    """
    candidates = candidates[candidates[:, 4:].max(1) > score_threshold]
    centres, sizes, class_scores = candidates[:, :2], candidates[:, 2:4], candidates[:, 4:]
    scores, classes = class_scores.max(1), class_scores.argmax(1)
    top_left, bottom_right = centres - sizes / 2, centres + sizes / 2
    rectangles: Any = np.hstack([top_left, sizes])  # x, y, width, height, as OpenCV requires
    keep_mask = np.zeros(len(candidates), bool)
    for class_index in np.unique(classes):
        candidate_indices = np.flatnonzero(classes == class_index)
        retained_positions = cv2.dnn.NMSBoxes(
            rectangles[candidate_indices].tolist(),
            scores[candidate_indices].tolist(),
            score_threshold=0.0,
            nms_threshold=iou_threshold,
        )
        keep_mask[candidate_indices[retained_positions]] = True
    detections = np.column_stack([top_left, bottom_right, scores, classes])[keep_mask]
    order = np.argsort(-scores[keep_mask], kind="stable")
    return detections[order[:max_detections]]
