"""The YOLOv8 detector, which runs batches of one input shape on the local devices.

The network outputs one row per anchor, a candidate box: four coordinates and a score per class.
"""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mivolo_jax.convert.families.yolo import read_detector
from mivolo_jax.errors import UserError
from mivolo_jax.inference.batching import get_call_thread_count, map_concurrently
from mivolo_jax.inference.detectors import yolo_processing
from mivolo_jax.inference.detectors.base import ScoredDetector
from mivolo_jax.inference.detectors.yolo_processing import BODY_CLASSES, FACE_CLASSES, Shape
from mivolo_jax.models import ops
from mivolo_jax.models.yolo import YOLOv8, prepare_variables
from mivolo_jax.runtime import resolve_dtype
from mivolo_jax.vision.boxes import Detections
from mivolo_jax.vision.images import as_rgb_array

_ACCELERATOR_BATCH_SIZE = 8


def get_batch_size(platform: str) -> int:
    """Return the full batch size on `platform`. Only this size and size 1 are compiled."""
    return 1 if platform == "cpu" else _ACCELERATOR_BATCH_SIZE


class YoloDetector(ScoredDetector):
    """A YOLOv8 detector in Flax. It returns the boxes of the face and person classes.

    Args:
        path: An Ultralytics `.pt` file.
        confidence: Only boxes with a higher score are returned. From 0 to 1.
        dtype: The compute dtype, as in `mj.load`.

    Attributes:
        classes: The class names in the weights file.
        module: The Flax module.
        variables: The module's variables, on the first local device.
        input_format: Letterboxes images to the size that the network was trained at.
        devices: The local devices.
        batch_size: The number of images in a full batch.
        thread_count: The number of concurrent `run_network` calls that keeps `devices` busy.
    """

    runs_on_devices = True

    def __init__(self, path: Path, confidence: float = 0.4, dtype: Any = None) -> None:
        architecture, variables, self.classes = read_detector(path)
        if not set(self.classes) & {*FACE_CLASSES, *BODY_CLASSES}:
            raise UserError(
                f"{path} has no face and no person class; it detects "
                f"{', '.join(self.classes[:10])}. Use a detector for faces or people."
            )
        self.path = Path(path)
        self.confidence = confidence
        self.module = YOLOv8(architecture, resolve_dtype(dtype))
        self.input_format = yolo_processing.InputFormat(architecture.image_size)
        self.devices = jax.local_devices()
        first_device = self.devices[0]
        self.batch_size = get_batch_size(first_device.platform)
        self.thread_count = get_call_thread_count(len(self.devices))
        self.variables = jax.device_put(
            prepare_variables(variables, self.module.dtype, first_device.platform), first_device
        )
        self._get_device_variables = functools.cache(
            functools.partial(jax.device_put, self.variables)
        )
        self._compiled_apply = ops.jit_for(
            functools.partial(_compute_anchors_and_scores, self.module), first_device
        )

    @property
    def selector(self) -> yolo_processing.BoxSelector:
        """The `BoxSelector` that converts the results of `run_network` to `Detections`."""
        return yolo_processing.BoxSelector(self.classes, self.confidence)

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Return the boxes in each of `images`, RGB uint8 [height, width, 3] of any sizes."""
        images = [np.asarray(as_rgb_array(image, "The image")) for image in images]
        buffers = np.empty((len(images), self.input_format.buffer_bytes), np.uint8)
        letterboxed_shapes = list(map(self.input_format.write_input, images, buffers))
        indices_by_padded_shape: dict[Shape, list[int]] = {}
        for index, shape in enumerate(letterboxed_shapes):
            padded_shape = self.input_format.get_padded_shape(shape)
            indices_by_padded_shape.setdefault(padded_shape, []).append(index)
        device_image_counts = [0] * len(self.devices)
        batches = [
            batch
            for indices in indices_by_padded_shape.values()
            for batch in self.assign_batches(indices, device_image_counts)
        ]

        def run_batch(batch: tuple[Sequence[int], int]) -> dict[int, Detections]:
            indices, device_index = batch
            inputs = [(buffers[index], letterboxed_shapes[index]) for index in indices]
            all_anchors = self.run_network(inputs, device_index)
            return {
                index: self.selector.select_detections(
                    anchors, letterboxed_shapes[index], images[index].shape
                )
                for index, anchors in zip(indices, all_anchors, strict=True)
            }

        detections_by_index: dict[int, Detections] = {}
        for batch_detections in map_concurrently(run_batch, batches, len(self.devices)):
            detections_by_index |= batch_detections
        return [detections_by_index[index] for index in range(len(images))]

    def assign_batches[T](
        self, images: Sequence[T], device_image_counts: list[int]
    ) -> list[tuple[Sequence[T], int]]:
        """Split images of one padded shape into batches, and assign each to the least used device.

        Args:
            images: One value of any type per image, such as its index.
            device_image_counts: The number of images assigned to each device. Updated in place.

        Returns:
            (images, device index) pairs. If the last batch would be at most half full, it is split
            into batches of one image, which need no padding rows.
        """
        assignments: list[tuple[Sequence[T], int]] = []
        for group in itertools.batched(images, self.batch_size):
            is_mostly_full = 2 * len(group) > self.batch_size
            for batch in itertools.batched(group, self.batch_size if is_mostly_full else 1):
                device_index = device_image_counts.index(min(device_image_counts))
                device_image_counts[device_index] += len(batch)
                assignments.append((batch, device_index))
        return assignments

    def run_network(
        self, inputs: Sequence[tuple[np.ndarray, Shape]], device_index: int
    ) -> list[np.ndarray]:
        """Run one batch. Thread-safe.

        Args:
            inputs: For each image, the buffer that `input_format.write_input` has filled, and
                the letterboxed shape. All have the same padded shape.
            device_index: An index into `devices`.

        Returns:
            For each image, the anchors [n, 4 + classes] whose score exceeds `confidence`.
        """
        row_count = 1 if len(inputs) == 1 else self.batch_size
        _, first_letterboxed_shape = inputs[0]
        padded_shape = self.input_format.get_padded_shape(first_letterboxed_shape)
        pixels = np.empty((row_count, *padded_shape, 3), np.uint8)
        pixels[len(inputs) :] = 0
        image_shapes = np.zeros((row_count, 2), np.int32)
        for row, (buffer, letterboxed_shape) in enumerate(inputs):
            pixels[row] = self.input_format.get_input(buffer, letterboxed_shape)
            image_shapes[row] = letterboxed_shape[:2]
        device = self.devices[device_index]
        arguments = (self._get_device_variables(device), jax.device_put(pixels, device))
        anchors, scores = jax.device_get(self._compiled_apply(*arguments, image_shapes))
        return [anchors[row][scores[row] > self.confidence] for row in range(len(inputs))]


def _compute_anchors_and_scores(
    module: YOLOv8, variables: Any, pixels: jax.Array, image_shapes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the anchors [n, anchors, 4 + classes] and their best class scores [n, anchors]."""
    anchors: Any = module.apply(variables, pixels, image_shapes)
    return anchors, anchors[..., 4:].max(-1)
