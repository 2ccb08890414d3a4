"""`Picture`, the public type of an in-memory input, and `Cropper`, which detects and crops people.

Inside the pipeline, each image is represented by an `Item`.
"""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mivolo_jax.data.views import Crops, Views
from mivolo_jax.errors import UserError
from mivolo_jax.inference.detectors.base import Detector, run_detector
from mivolo_jax.inference.person import ScorePair, pair_detections
from mivolo_jax.inference.stages.detection import DetectionStage
from mivolo_jax.inference.stages.host_jobs import DecodedImage, crop_people
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.vision.boxes import Detections
from mivolo_jax.vision.crops import BoxPair
from mivolo_jax.vision.images import as_rgb_array

MISSING_DETECTOR_MESSAGE = (
    'Finding people needs a detector, but detector is None. Call mj.Estimator(model, "yunet") '
    "for faces, or mj.Estimator(model, mj.load_detector()) for faces and bodies. If each image is "
    "one face, call from_crops, or predict with crops=True."
)


@dataclass
class Picture:
    """One input of `Estimator.stream` or `Estimator.embed`.

    Attributes:
        image: uint8 [height, width, 3]. If None, the detector is skipped.
        boxes: One (face, body) pair per person. Each box is [x0, y0, x1, y1] in pixels, or None;
            (None, None) selects the full image. If `boxes` is None, the detector runs, and its
            boxes and scores are stored here.
        thermal: The paired thermal image, uint8 [height, width, 3], for a model that takes one.
        tag: Any value, for the caller's use. The library neither reads nor changes it.
        scores: The detector's (face, body) scores for each entry of `boxes`, if available.
        keep: Whether to retain `image` and `thermal` even in `Estimator.embed`, or in
            `Estimator.stream` with `keep_images=False`. These calls otherwise set them to None.
    """

    image: np.ndarray | None
    boxes: Sequence[BoxPair] | None = None
    thermal: np.ndarray | None = None
    tag: Any = None
    scores: Sequence[ScorePair] = ()
    keep: bool = False

    @property
    def nbytes(self) -> int:
        """The size of `image` and `thermal`, in bytes."""
        return getattr(self.image, "nbytes", 0) + getattr(self.thermal, "nbytes", 0)


def convert_to_item(image_input: Picture, channels: str) -> Item[Picture]:
    """Validate `image_input`, whose channel order is `channels`, and wrap it in an `Item`."""
    pixels = DecodedImage(
        _to_rgb(image_input.image, channels), _to_rgb(image_input.thermal, channels)
    )
    return Item(image_input, pixels, image_input.boxes, image_input.scores)


def copy_boxes_to_input(item: Item[Picture]) -> Picture:
    """Copy the boxes and scores of `item` to the `Picture` that it wraps, and return that."""
    image_input = item.context
    image_input.boxes, image_input.scores = item.boxes, item.scores
    return image_input


class Cropper:
    """Turns images into model inputs, and runs the detector on those that have no boxes.

    Attributes:
        views: The model's inputs and their cropping rules.
        detector: The detector, or None if the caller supplies the boxes of every image.
        worker_count: The number of processes that decode and crop files, or None for the default.
    """

    def __init__(
        self, views: Views, detector: Detector | None, worker_count: int | None = None
    ) -> None:
        self.views = views
        self.detector = detector
        self.worker_count = worker_count
        self._detector_lock = threading.Lock()  # A custom detector need not be thread-safe.

    def get_detector(self, detector: Detector | None = None) -> Detector:
        """Return `detector`, or else `self.detector`. Raise a `UserError` if both are None."""
        if detector is None:
            detector = self.detector
        if detector is None:
            raise UserError(MISSING_DETECTOR_MESSAGE)
        return detector

    def detect_boxes(
        self, images: Sequence[Any], detector: Detector | None = None
    ) -> list[Detections]:
        """Run `detector` (by default `self.detector`) on each of the RGB uint8 `images`."""
        with self._detector_lock:
            return run_detector(self.get_detector(detector), images)

    def create_detection_stage(
        self, detector: Detector | None = None, should_pair_boxes: bool = True
    ) -> DetectionStage:
        """Return a `DetectionStage` for `detector`, which is `self.detector` by default."""
        detector = self.get_detector(detector)
        detect_images = functools.partial(self.detect_boxes, detector=detector)
        return DetectionStage(detector, detect_images, should_pair_boxes)

    def crop_item(self, item: Item) -> list[Crops]:
        """Return the model inputs of each person in the decoded `item`, in the calling thread.

        If `item` has no boxes, the detector runs first, and its boxes are stored in `item`.
        """
        assert isinstance(item.image, DecodedImage)
        if item.needs_detection:
            (detections,) = self.detect_boxes([item.image.visible])
            item.set_people(pair_detections(detections))
        boxes = item.boxes or ()
        return list(crop_people(self.views, item.image, boxes, range(len(boxes))))


def _to_rgb(image: Any, channels: str) -> np.ndarray | None:
    if image is None:
        return None
    return np.asarray(as_rgb_array(image, "The image", channels=channels))
