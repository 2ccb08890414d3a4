"""The YuNet face detector, run by OpenCV."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.detectors.base import ScoredDetector
from mivolo_jax.vision.boxes import Detections, apply_non_max_suppression
from mivolo_jax.vision.images import as_rgb_array

# YuNet detects faces of 10 to 300 pixels, so a large image gets a second, downscaled pass. These
# sizes are those of the image's longer side, in pixels.
_MAX_INPUT_SIZE = 1280
_MAX_SINGLE_PASS_SIZE = 400
_SECOND_PASS_SIZE = 320
_SUPPRESSION_IOU_THRESHOLD = 0.3
_MAX_BOX_COUNT = 5000


class YuNet(ScoredDetector):
    """OpenCV's small face detector. It detects no bodies, and can be pickled for workers.

    Args:
        path: A YuNet `.onnx` file.
        confidence: Only boxes with a higher score are returned. From 0 to 1.
    """

    def __init__(self, path: PathLike, confidence: float = 0.7) -> None:
        self.path = Path(path)
        self.confidence = confidence
        self._onnx_bytes = np.fromfile(path, np.uint8)
        self._create_network()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "confidence": self.confidence, "_onnx_bytes": self._onnx_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_network()

    def _create_network(self) -> None:
        self._lock = threading.Lock()
        previous_log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        try:
            no_config = np.zeros(0, np.uint8)
            self._network = cv2.FaceDetectorYN.create("onnx", self._onnx_bytes, no_config, (32, 32))
            # Run the network once: an ONNX model other than YuNet loads, and fails only when run.
            self._run_network(np.zeros((32, 32, 3), np.uint8), input_size=32)
        except cv2.error as error:
            raise UserError(
                f"{self.path} is not a YuNet model that OpenCV can run. Download it again."
            ) from error
        finally:
            cv2.utils.logging.setLogLevel(previous_log_level)

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Return the faces in each of `images`, RGB uint8 [height, width, 3] of any sizes."""
        return [
            self._detect_faces(np.asarray(as_rgb_array(image, "The image"))) for image in images
        ]

    def _detect_faces(self, image: np.ndarray) -> Detections:
        height, width = image.shape[:2]
        longer_side = max(height, width)
        input_sizes = [min(longer_side, _MAX_INPUT_SIZE)]
        if longer_side > _MAX_SINGLE_PASS_SIZE:
            input_sizes.append(_SECOND_PASS_SIZE)
        candidates = np.vstack([self._run_network(image, size) for size in input_sizes])
        rows = apply_non_max_suppression(
            candidates, self.confidence, _SUPPRESSION_IOU_THRESHOLD, _MAX_BOX_COUNT
        )
        faces = rows[:, :4].clip(0, (width, height, width, height))
        return Detections(faces, face_scores=rows[:, 4])

    def _run_network(self, image: np.ndarray, input_size: int) -> np.ndarray:
        """Run on `image` resized to a longer side of `input_size` pixels.

        Returns:
            [n, 5]: centre x, centre y, width and height in the pixels of `image`, and the score.
        """
        height, width = image.shape[:2]
        sides = np.array([width, height])
        resized_sides = np.maximum(np.round(sides * input_size / sides.max()).astype(int), 1)
        resized_image = cv2.resize(image, resized_sides.tolist(), interpolation=cv2.INTER_AREA)
        rows: Any  # One per face: x0, y0, width, height, landmarks, and finally the score.
        with self._lock:
            self._network.setScoreThreshold(self.confidence)
            self._network.setInputSize(resized_sides.tolist())
            _, rows = self._network.detect(cv2.cvtColor(resized_image, cv2.COLOR_RGB2BGR))
        if rows is None:
            return np.zeros((0, 5))
        top_left = rows[:, :2] * sides / resized_sides
        box_sizes = rows[:, 2:4] * sides / resized_sides
        return np.hstack([top_left + box_sizes / 2, box_sizes, rows[:, -1:]])
