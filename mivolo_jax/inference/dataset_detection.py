"""Running a detector on the images of a data set."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mivolo_jax.data.records import Dataset, DirectoryFetcher
from mivolo_jax.errors import UnreadableImage
from mivolo_jax.inference.detectors.base import Detector, run_detector
from mivolo_jax.inference.stages.detection import DetectionStage
from mivolo_jax.inference.stages.host_jobs import DecodedImage, EncodedImage
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.stages.reading import measure_iteration_time
from mivolo_jax.inference.stages.run import run_stages
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.vision.boxes import Detections
from mivolo_jax.vision.images import as_rgb_array


class DetectedImage(NamedTuple):
    """The `shape` of an image, (height, width, 3), and the `detections` in it."""

    shape: tuple[int, ...]
    detections: Detections


def detect_in_dataset(
    dataset: Dataset,
    image_names: Iterable[str],
    detector: Detector,
    meter: ThroughputMeter | None = None,
) -> Iterator[DetectedImage | UnreadableImage]:
    """Run a detector on images of a data set, with the same pipeline as `mivolo predict`.

    Args:
        dataset: The data set that contains the images.
        image_names: The names that `dataset.fetch` takes. They are read ahead of the results.
        detector: A callable from an RGB image to `Detections`.
        meter: Counts the images and times the stages.

    Yields:
        For each name in order, the result, or the error if the image cannot be read.
    """
    meter = meter or ThroughputMeter()
    items = measure_iteration_time(
        (_create_item(dataset, image_name) for image_name in image_names), meter.input_timer
    )
    stage = DetectionStage(
        detector, functools.partial(run_detector, detector), should_pair_boxes=False
    )
    for item in run_stages(items, stage, model_call=None, worker_count=None, meter=meter):
        item.image = None  # Free the pixels, although the stage may still reference `item`.
        meter.add_images(1)
        if item.error:
            yield UnreadableImage(str(item.error))
        else:
            yield DetectedImage(item.shape, item.detections)


def _create_item(dataset: Dataset, image_name: str) -> Item[None]:
    """Return the pipeline input for an image. A file in a directory is read by a later stage."""
    if isinstance(dataset.fetch, DirectoryFetcher):
        path = os.path.join(dataset.fetch.root, image_name)
        return Item(context=None, image=EncodedImage(image_name, path))
    try:
        image = dataset.fetch(image_name)
    except OSError as error:
        read_error = UnreadableImage(f"{image_name} cannot be read: {error}.")
        return Item(context=None, image=None, error=read_error)
    if isinstance(image, bytes):
        return Item(context=None, image=EncodedImage(image_name, data=image))
    rgb_image = np.asarray(as_rgb_array(image, f"The image {image_name}"))
    return Item(context=None, image=DecodedImage(rgb_image))
