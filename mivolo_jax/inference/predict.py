"""Prediction and embedding on input files, shared by the commands and `Estimator.predict`.

An entry is an `Input` or the failure to list one. An `Item` is one image's state in the pipeline.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.inference.batching import close_at_exit, get_thread_count, prefetch_map
from mivolo_jax.inference.io.inputs import Input, InputFailure, InputOrFailure, get_input
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.model_stage import (
    build_people,
    create_model_call,
    embed_rows,
    predict_rows,
)
from mivolo_jax.inference.outcomes import InputResult, Outcome
from mivolo_jax.inference.pipeline import Cropper
from mivolo_jax.inference.results import Result, load_pixels
from mivolo_jax.inference.stages.host_jobs import DecodedImage, EncodedImage
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.stages.reading import measure_iteration_time
from mivolo_jax.inference.stages.run import run_stages
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.inference.video.options import VideoOptions
from mivolo_jax.inference.video.pipeline import predict_video
from mivolo_jax.spec import Spec
from mivolo_jax.vision.crops import BoxPair

log = logging.getLogger(__name__)

FULL_IMAGE_BOXES: Sequence[BoxPair] = ((None, None),)  # One person, whose face is the full image.


class InputEmbeddings(NamedTuple):
    """The embeddings of the people in one input.

    Attributes:
        input: The input.
        boxes: One (face, body) pair per person. (None, None) is the full image.
        embeddings: For each entry of `boxes`, an array [width], or None if it has no usable crop.
        shape: The image's (height, width, 3).
    """

    input: Input
    boxes: Sequence[BoxPair]
    embeddings: list[np.ndarray | None]
    shape: tuple[int, ...]


def needs_detector(spec: Spec, inputs_are_crops: bool, has_box_file: bool) -> bool:
    """Return whether still images need a detector. An image classifier takes the full image."""
    return not (inputs_are_crops or has_box_file or spec.task == "classes")


@close_at_exit
def predict_inputs(
    model: Model,
    cropper: Cropper,
    entries: Iterable[InputOrFailure],
    video_options: VideoOptions,
    inputs_are_crops: bool,
    keep_images: bool,
    meter: ThroughputMeter | None = None,
) -> Iterator[Outcome]:
    """Run the detector and the model on each input.

    Args:
        model: The model to run.
        cropper: Provides the detector and the cropping rules.
        entries: The inputs. An `InputFailure` among them is yielded unchanged.
        video_options: The frame selection and the tracking options.
        inputs_are_crops: Whether an image without boxes is a face crop, which needs no detector.
        keep_images: Whether a file's result stores its pixels, instead of rereading the file.
        meter: Counts the images and times the stages.

    Yields:
        In input order, an `InputResult` per image or video frame, and an `InputFailure` per input
        that cannot be read. A corrupt video's failure follows the results of its valid frames.
    """
    meter = meter or ThroughputMeter()
    for is_video, group in itertools.groupby(entries, lambda entry: get_input(entry).is_video):
        if is_video:
            for video in map(get_input, group):
                yield from predict_video(model, cropper, video, video_options, keep_images, meter)
            continue
        items = _run_images(
            predict_rows, model, cropper, group, meter, inputs_are_crops, keep_images
        )
        if keep_images:
            yield from _build_outcomes_with_pixels(items, model.spec)
        else:
            yield from map(_build_outcome, items, itertools.repeat(model.spec))


@close_at_exit
def embed_inputs(
    model: Model,
    cropper: Cropper,
    entries: Iterable[InputOrFailure],
    meter: ThroughputMeter | None = None,
) -> Iterator[InputEmbeddings | InputFailure]:
    """Compute the embedding of each person in still images.

    Args:
        model: The model to run.
        cropper: Provides the detector and the cropping rules. If it has no detector, an image
            without boxes is treated as a face crop.
        entries: The inputs. An `InputFailure` among them is yielded unchanged.
        meter: Counts the images and times the stages.

    Yields:
        One entry per input, in order.
    """
    for item in _run_images(embed_rows, model, cropper, entries, meter or ThroughputMeter()):
        yield _get_failure(item) or InputEmbeddings(
            get_input(item.context), item.boxes or (), item.outputs, item.shape
        )


def _run_images(
    process_rows: Callable[..., list[Any]],
    model: Model,
    cropper: Cropper,
    entries: Iterable[InputOrFailure],
    meter: ThroughputMeter,
    inputs_are_crops: bool = False,
    keep_images: bool = False,
) -> Iterator[Item[InputOrFailure]]:
    """Decode, detect, crop and apply `process_rows`, which is `predict_rows` or `embed_rows`."""
    has_detector = cropper.detector is not None and not inputs_are_crops
    detection = cropper.create_detection_stage() if has_detector else None
    default_boxes = None if has_detector else FULL_IMAGE_BOXES
    items = measure_iteration_time(
        map(_create_item, entries, itertools.repeat(default_boxes)), meter.input_timer
    )
    model_call = create_model_call(process_rows, model, cropper.views)
    return run_stages(items, detection, model_call, cropper.worker_count, meter, keep_images)


def _create_item(
    entry: InputOrFailure, default_boxes: Sequence[BoxPair] | None
) -> Item[InputOrFailure]:
    if isinstance(entry, InputFailure):
        return Item(entry, image=None)
    if entry.pixels is not None:
        # An in-memory image has no file to reread, so keep its pixels. The context is a copy of
        # `entry` without them, so that they are freed with the result.
        context = Input(entry.path, entry.name)
        return Item(context, DecodedImage(entry.pixels), default_boxes, keeps_image=True)
    item: Item[InputOrFailure] = Item(
        entry, image=None, boxes=default_boxes, reload_source=entry.data
    )
    supplied_boxes: Sequence[BoxPair] = ()
    if entry.people is not None:
        item.set_people(entry.people)
        supplied_boxes = item.boxes or ()
    item.image = EncodedImage(
        entry.source, entry.path, entry.data, entry.frame, entry.thermal_path, supplied_boxes
    )
    return item


def _get_failure(item: Item[InputOrFailure]) -> InputFailure | None:
    entry = item.context
    if isinstance(entry, InputFailure):
        return entry
    if item.error is None:
        return None
    log.debug("Reading %s failed", entry.source, exc_info=item.error)
    message = str(item.error)
    return InputFailure(entry, message if entry.source in message else f"{entry.source}: {message}")


def _build_outcome(item: Item[InputOrFailure], spec: Spec) -> Outcome:
    if failure := _get_failure(item):
        return failure
    entry = get_input(item.context)
    pixels: Any = (
        item.image.main_image if isinstance(item.image, DecodedImage) else item.reload_source
    )
    item.image = None  # A stage may still reference `item`, which would keep the pixels in memory.
    result = Result(
        entry.source, entry.frame, time=None, people=build_people(item), _spec=spec, _pixels=pixels
    )
    return InputResult(entry, result)


def _build_outcomes_with_pixels(
    items: Iterable[Item[InputOrFailure]], spec: Spec
) -> Iterator[Outcome]:
    """Build the outcomes, and decode again any image that was released to save memory."""

    def build_outcome(item: Item[InputOrFailure]) -> Outcome:
        outcome = _build_outcome(item, spec)
        if isinstance(outcome, InputResult):
            try:
                load_pixels(outcome.result)
            except UserError as error:
                return InputFailure(outcome.input, str(error))
        return outcome

    thread_count = get_thread_count()
    return prefetch_map(
        build_outcome,
        items,
        thread_count,
        prefetch_depth=thread_count,
        get_byte_count=lambda item: math.prod(item.shape),
    )
