"""The detector interface: any callable from an RGB image to `Detections`."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.vision.boxes import Detections
from mivolo_jax.vision.images import as_rgb_array

Detector = Callable[[np.ndarray], Detections]


def run_detector(detector: Detector, images: Sequence[np.ndarray]) -> list[Detections]:
    """Run `detector` on RGB uint8 `images`, in one call if it has a `detect_batch` method."""
    if hasattr(detector, "detect_batch"):
        results = detector.detect_batch(images)
    else:
        results = [detector(image) for image in images]
    for result in results:
        if not isinstance(result, Detections):
            raise UserError(
                "detector must return mj.Detections(faces, bodies), but it returned a "
                f"{type(result).__name__}."
            )
    return results


class ScoredDetector:
    """The base class of the built-in detectors, which have a score threshold.

    Attributes:
        confidence: Only boxes with a higher score are returned. From 0 to 1.
        path: The weights file.
        runs_on_devices: Whether the detector runs on the JAX devices. True for `YoloDetector`.
    """

    confidence: float
    path: Path
    runs_on_devices = False

    def __call__(self, image: np.ndarray, *, channels: str = "rgb") -> Detections:
        """Detect the faces and bodies in one image.

        Args:
            image: A uint8 array [height, width, 3] or a Pillow image.
            channels: The channel order of an array: "rgb", or "bgr" for an array from OpenCV.

        Returns:
            The boxes, in the pixels of `image`, and their scores.
        """
        return self.detect_batch([as_rgb_array(image, "The image", channels=channels)])[0]

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Return the boxes in each of `images`, RGB uint8 [height, width, 3] of any sizes."""
        raise NotImplementedError

    def with_confidence(self, confidence: float) -> Self:
        """Return a detector with this one's weights and the threshold `confidence`."""
        detector = copy.copy(self)
        detector.confidence = confidence
        return detector

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at confidence {self.confidence}>"
