"""Prediction on a video: read frames, detect, track, run the model, and drop short tracks.

Each frame passes through the pipeline's stages as an `Item`, whose `context` identifies the frame.
"""

import collections
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.inference.detectors.base import Detector, ScoredDetector
from mivolo_jax.inference.io.inputs import Input, InputFailure
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.model_stage import (
    build_people,
    create_model_call,
    predict_crops,
    predict_rows,
)
from mivolo_jax.inference.outcomes import InputResult, Outcome
from mivolo_jax.inference.pipeline import Cropper
from mivolo_jax.inference.results import ImageFileReference, Result
from mivolo_jax.inference.stages.host_jobs import DecodedImage
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.stages.reading import measure_iteration_time
from mivolo_jax.inference.stages.run import run_stages
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.inference.video.options import VideoOptions
from mivolo_jax.inference.video.tracking import Track, Tracker
from mivolo_jax.vision.video import parse_camera_index, read_frames

log = logging.getLogger(__name__)


class _FramePosition(NamedTuple):
    frame_index: int
    time: float  # In seconds since the first frame.


class _TrackedFrame(NamedTuple):
    """A snapshot of the tracker at one frame, since tracking runs ahead of the model's results."""

    position: _FramePosition
    track_numbers: list[int]  # One per person in the frame.
    active_track_numbers: set[int]  # The tracks that a later frame can continue.


def predict_video(
    model: Model,
    cropper: Cropper,
    video: Input,
    options: VideoOptions,
    keep_images: bool,
    meter: ThroughputMeter,
) -> Iterator[Outcome]:
    """Detect and track the people in a video, and run the model on them.

    Args:
        model: The model to run.
        cropper: Provides the detector and the cropping rules.
        video: A video file, an animation or a camera.
        options: The frame selection and the tracking options.
        keep_images: Whether results store their pixels. For a file, this applies only if
            `options.min_track` is 1. Results for a camera always store them.
        meter: Counts the frames and times the stages.

    Yields:
        One `InputResult` per selected frame. If a frame cannot be read, an `InputFailure` follows
        the results of the frames before it.
    """
    try:
        import_optional("av", "video")
        import_optional("norfair", "video")
    except UserError as error:  # Only this input fails: still images need neither package.
        yield InputFailure(video, f"{video.path}: {error}")
        return
    # `min_track` is the minimum number of frames in a track. Above 1, results are buffered, and
    # their pixels could exhaust the memory.
    keeps_pixels = (keep_images and options.min_track == 1) or not os.path.isfile(video.path)
    is_camera = parse_camera_index(video.path) is not None
    detector = cropper.detector
    tracker = Tracker(detector.confidence if isinstance(detector, ScoredDetector) else -math.inf)

    failures: list[InputFailure] = []
    frames = _read_valid_frames(video, options, failures.append)
    tracking_detector = options.get_tracking_detector(detector)
    # Tracking precedes cropping, so that the model never runs on boxes that the tracker discards.
    if is_camera:  # Waiting for a full batch would add latency.
        items = _run_frames_unbatched(frames, model, cropper, tracking_detector, tracker, meter)
    else:
        detection = cropper.create_detection_stage(tracking_detector, should_pair_boxes=False)
        frames = measure_iteration_time(frames, meter.input_timer)
        frames = run_stages(frames, detection, model_call=None, worker_count=0, meter=meter)
        tracked_frames = (_track_people(frame, tracker, keeps_pixels) for frame in frames)
        model_call = create_model_call(predict_rows, model, cropper.views)
        items = run_stages(
            tracked_frames, detection=None, model_call=model_call, worker_count=0, meter=meter
        )
    results = _build_results(model, items, video, tracker, failures.append)
    for result in _drop_short_tracks(results, options.min_track):
        yield InputResult(video, result)
    yield from failures


def _read_valid_frames(
    video: Input, options: VideoOptions, on_failure: Callable[[InputFailure], None]
) -> Iterator[Item[_FramePosition]]:
    """Yield the frames of `video` until the first read error, which is passed to `on_failure`.

    Raising the error would discard the frames that later stages have buffered.
    """
    try:
        for frame in read_frames(video.path, options.stride, options.start, options.end):
            yield Item(_FramePosition(frame.frame_index, frame.time), DecodedImage(frame.image))
    except UserError as error:
        log.debug("Reading %s failed", video.path, exc_info=True)
        on_failure(InputFailure(video, str(error)))


def _run_frames_unbatched(
    frames: Iterator[Item[_FramePosition]],
    model: Model,
    cropper: Cropper,
    detector: Detector | None,
    tracker: Tracker,
    meter: ThroughputMeter,
) -> Iterator[Item[_TrackedFrame]]:
    """Detect, track and run the model on each of `frames` before reading the next one."""
    while True:
        with meter.input_timer.measure_job():
            frame = next(frames, None)
        if frame is None:
            return
        assert isinstance(frame.image, DecodedImage)
        with meter.device_timer.measure_job():
            (frame.detections,) = cropper.detect_boxes([frame.image.visible], detector)
            item = _track_people(frame, tracker, keeps_pixels=True)
            item.outputs = predict_crops(model, cropper.crop_item(item))
        meter.add_images(1)
        with meter.output_timer.measure_job():
            yield item


def _track_people(
    frame: Item[_FramePosition], tracker: Tracker, keeps_pixels: bool
) -> Item[_TrackedFrame]:
    """Return an item with the image of `frame` and only the boxes that belong to a track."""
    boxes_by_track = tracker.assign_tracks(frame.detections, frame.context.time)
    context = _TrackedFrame(frame.context, list(boxes_by_track), tracker.active_track_numbers)
    item = Item(context, frame.image, keeps_image=keeps_pixels)
    frame.image = None
    item.set_people(boxes_by_track.values())
    return item


def _build_results(
    model: Model,
    items: Iterable[Item[_TrackedFrame]],
    video: Input,
    tracker: Tracker,
    on_failure: Callable[[InputFailure], None],
) -> Iterator[Result]:
    """Add each prediction to its `Track`, and yield one result per frame until a frame fails."""
    file_reference = ImageFileReference(video.path, is_video=True)
    active_tracks: dict[int, Track] = {}
    try:
        for item in items:
            frame = item.context
            frame_index, time = frame.position
            if item.error:
                on_failure(InputFailure(video, f"{video.path}, frame {frame_index}: {item.error}"))
                return
            people = build_people(item, frame.track_numbers)
            tracks = {}
            for person, track_number in zip(people, frame.track_numbers, strict=True):
                if track_number not in active_tracks:
                    active_tracks[track_number] = Track(track_number, first_frame=frame_index)
                tracks[track_number] = active_tracks[track_number]
                tracks[track_number].add_observation(
                    frame_index, person, tracker.is_confident(person)
                )
            for track_number in active_tracks.keys() - frame.active_track_numbers:
                active_tracks.pop(track_number).ended = True
            pixels = (
                item.image.main_image if isinstance(item.image, DecodedImage) else file_reference
            )
            yield Result(video.path, frame_index, time, people, model.spec, pixels, tracks)
    finally:
        for track in active_tracks.values():
            track.ended = True


def _drop_short_tracks(results: Iterable[Result], min_frame_count: int) -> Iterator[Result]:
    """Yield `results` without the people whose track has fewer than `min_frame_count` frames.

    A result is buffered until each of its tracks has reached that length or has ended.
    """

    def is_ready(result: Result) -> bool:
        tracks = result.tracks.values()
        return all(track.ended or track.frames >= min_frame_count for track in tracks)

    def filter_tracks(result: Result) -> Result:
        result.tracks = {
            track_number: track
            for track_number, track in result.tracks.items()
            if track.frames >= min_frame_count
        }
        result.people = [person for person in result.people if person.track in result.tracks]
        return result

    buffered_results: collections.deque[Result] = collections.deque()
    try:
        for result in results:
            buffered_results.append(result)
            while buffered_results and is_ready(buffered_results[0]):
                yield filter_tracks(buffered_results.popleft())
    except KeyboardInterrupt:  # Ctrl-C is the normal way to stop a camera, so flush the buffer.
        yield from map(filter_tracks, buffered_results)
        raise
    yield from map(filter_tracks, buffered_results)
