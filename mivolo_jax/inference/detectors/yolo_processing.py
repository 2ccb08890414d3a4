"""YOLOv8 preprocessing and postprocessing on the host. This module does not import JAX."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from mivolo_jax.vision.boxes import Detections, apply_non_max_suppression
from mivolo_jax.vision.crops import letterbox

FACE_CLASSES = ("face", "faces", "human face")
BODY_CLASSES = ("person", "persons", "people", "body", "human", "pedestrian")

_STRIDE = 32  # The network's input sides are multiples of this.
# The shorter side is padded to one of these fractions of the longer side. With both portrait and
# landscape images, at most five input shapes are compiled.
_PADDED_SIDE_FRACTIONS = (9 / 16, 3 / 4, 1)
_SUPPRESSION_IOU_THRESHOLD = 0.7
_MAX_BOX_COUNT = 300
_LETTERBOX_GREY = 114  # The border colour that YOLOv8 is trained with.

Shape = tuple[int, ...]


class InputFormat:
    """Converts images to the network's inputs, each in a flat buffer that fits any input shape.

    An image is letterboxed (resized, with a grey border up to a multiple of 32 pixels), and then
    padded with zeros to one of a few shapes.

    Args:
        size: The longer side of a letterboxed image in pixels, a multiple of 32.

    Attributes:
        buffer_bytes: The size of a buffer, which is that of the largest input.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._padded_sides = [
            _STRIDE * math.ceil(size * fraction / _STRIDE) for fraction in _PADDED_SIDE_FRACTIONS
        ]
        self.buffer_bytes = size * size * 3

    def get_padded_shape(self, letterboxed_shape: Shape) -> Shape:
        """Return the (height, width) of the input for an image of `letterboxed_shape`."""
        sides = self._padded_sides
        return tuple(sides[bisect.bisect_left(sides, side)] for side in letterboxed_shape[:2])

    def get_input(self, buffer: np.ndarray, letterboxed_shape: Shape) -> np.ndarray:
        """Return the padded image [height, width, 3] in `buffer`, as a view."""
        height, width = self.get_padded_shape(letterboxed_shape)
        return buffer[: height * width * 3].reshape(height, width, 3)

    def write_input(self, image: np.ndarray, buffer: np.ndarray) -> Shape:
        """Letterbox and pad an image.

        Args:
            image: RGB uint8 [height, width, 3].
            buffer: uint8 [buffer_bytes], which receives the network's input.

        Returns:
            The letterboxed shape, which `get_input` needs to read `buffer`.
        """
        letterboxed = letterbox(
            image, self._size, padding_level=_LETTERBOX_GREY, side_multiple=_STRIDE
        )
        height, width = letterboxed.shape[:2]
        pixels = self.get_input(buffer, letterboxed.shape)
        pixels[:height, :width] = letterboxed
        pixels[height:] = 0
        pixels[:height, width:] = 0
        return letterboxed.shape


class BoxSelector(NamedTuple):
    """Converts the network's output to `Detections`.

    Attributes:
        classes: The network's class names.
        confidence: Only boxes with a higher score are returned.
    """

    classes: list[str]
    confidence: float

    def select_detections(
        self, anchors: np.ndarray, letterboxed_shape: Shape, image_shape: Shape
    ) -> Detections:
        """Return the faces and bodies among `anchors` [n, 4 + classes], in the image's pixels."""
        rows = apply_non_max_suppression(
            anchors, self.confidence, _SUPPRESSION_IOU_THRESHOLD, _MAX_BOX_COUNT
        )
        rows = undo_letterbox(rows, letterboxed_shape, image_shape)
        boxes, scores, class_indices = rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
        class_names = np.array(self.classes)[class_indices]
        is_face = np.isin(class_names, FACE_CLASSES)
        is_body = np.isin(class_names, BODY_CLASSES)
        return Detections(boxes[is_face], boxes[is_body], scores[is_face], scores[is_body])


def undo_letterbox(rows: np.ndarray, letterboxed_shape: Shape, image_shape: Shape) -> np.ndarray:
    """Map detections from a letterboxed image to the original image.

    Args:
        rows: [n, 6]: x0, y0, x1, y1 in the pixels of the letterboxed image, score and class.
        letterboxed_shape: (height, width, ...) of the letterboxed image.
        image_shape: (height, width, ...) of the original image.

    Returns:
        [n, 6], with the boxes in the pixels of the original image and clipped to it.
    """
    letterboxed_size = np.array([letterboxed_shape[1], letterboxed_shape[0]])
    image_size = np.array([image_shape[1], image_shape[0]])
    scale = (letterboxed_size / image_size).min()
    # Subtracting 0.1 rounds halves down. If the total border width is odd, letterboxing puts the
    # extra pixel at the bottom or right.
    padding = np.round((letterboxed_size - image_size * scale) / 2 - 0.1)
    boxes = ((rows[:, :4] - np.tile(padding, 2)) / scale).clip(0, np.tile(image_size, 2))
    return np.hstack([boxes, rows[:, 4:]])
