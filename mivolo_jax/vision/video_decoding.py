"""Decodes video files, animated images and cameras into timestamped frames.

As in FFmpeg, `pts` and `dts` are the presentation and decoding timestamps, in units of `time_base`.
"""

import functools
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.files import PathLike
from mivolo_jax.vision.image_files import MAX_PIXELS
from mivolo_jax.vision.images import read_animation
from mivolo_jax.vision.video_frames import FrameConverter

# These formats store their duration, which reveals truncation. For others, FFmpeg estimates it.
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi", "asf", "flv", "mxf")
# Playlist formats are excluded, because they make FFmpeg open other files or URLs.
_ALLOWED_FORMATS = (*_FORMATS_WITH_DURATION, "mpegts", "mpeg", "mpegvideo", "dv", "ogg")
_DURATION_TOLERANCE_SECONDS = 0.05
# Frames per second, for a stream with an unknown rate. The lower rate widens the tolerance of the
# duration check.
_DEFAULT_FRAME_RATE = 30
_DURATION_CHECK_FRAME_RATE = 10
_AVI_UNKNOWN_FRAME_COUNT = 2**30  # the placeholder that FFmpeg writes if its output is a pipe


class DecodedFrame(NamedTuple):
    """A frame whose conversion to RGB is deferred, because it can cost more than decoding.

    Attributes:
        time: The seconds since the first frame.
        to_rgb: Returns the frame as upright RGB uint8 [height, width, 3].
    """

    time: float
    to_rgb: Callable[[], np.ndarray]


DecodedFrames = Generator[DecodedFrame, None, None]


class _CorruptVideoError(Exception):
    """A corruption that FFmpeg does not report as an error."""


def decode_camera(source_name: str, camera_index: int) -> DecodedFrames:
    """Yield the frames of the camera `camera_index`. `source_name` is for error messages."""
    capture = cv2.VideoCapture(camera_index)
    try:
        _, bgr_image = capture.read()
        start_time = time.monotonic()
        if bgr_image is None:
            raise UserError(f"{source_name} cannot be opened as a camera.")
        while bgr_image is not None:
            to_rgb = functools.partial(cv2.cvtColor, bgr_image, cv2.COLOR_BGR2RGB)
            yield DecodedFrame(time.monotonic() - start_time, to_rgb)
            _, bgr_image = capture.read()
    finally:
        capture.release()


def decode_animation(path: str) -> DecodedFrames:
    """Yield the frames of the animated image file `path`."""
    frame_time = 0.0
    for image, duration in read_animation(path):
        yield DecodedFrame(frame_time, image.copy)
        frame_time += duration


def open_container(path: PathLike) -> Any:
    """Open the local video file `path` as a PyAV container."""
    options = {"format_whitelist": ",".join(_ALLOWED_FORMATS), "protocol_whitelist": "file"}
    absolute_path = str(Path(path).resolve())  # FFmpeg could parse a relative path as a URL
    return import_optional("av", "video").open(absolute_path, options=options)


def decode_video_file(path: str) -> DecodedFrames:
    """Yield the frames of the video file `path`.

    Raises:
        UserError: If the file cannot be opened, or when decoding reaches corrupt or missing data.
    """
    av = import_optional("av", "video")
    frame_count = 0
    try:
        with open_container(path) as container:
            stream = _select_video_stream(container, path)
            converter = FrameConverter(path, stream)
            for frame_time, frame in _assign_times(_decode_stream(container, stream), stream):
                yield DecodedFrame(frame_time, functools.partial(converter.convert_frame, frame))
                frame_count += 1
    except (av.FFmpegError, _CorruptVideoError) as error:
        cause = getattr(error, "strerror", None) or error
        if frame_count == 0:
            raise UserError(f"{path} cannot be opened as a video: {cause}.") from error
        raise UserError(f"{path} is corrupt after {frame_count} frames: {cause}.") from error
    if frame_count == 0:
        raise UserError(f"{path} is corrupt: the video stream has no frames.")


def _select_video_stream(container: Any, path: str) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise UserError(f"{path} has no video stream with a supported codec.")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise UserError(f"{path} exceeds the limit of {MAX_PIXELS:,} pixels per frame.")
    return stream


def _get_format_name(container: Any) -> str:
    return container.format.name.partition(",")[0]


def _assign_times(frames: Iterator[Any], stream: Any) -> Iterator[tuple[float, Any]]:
    """Yield (seconds since the first frame, frame), correcting missing and reset timestamps."""
    frame_interval = 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE)
    # AVI stores no presentation times, and FFmpeg's estimates are out of order with B-frames.
    is_avi = _get_format_name(stream.container) == "avi"
    time_origin = None
    frame_time = 0.0
    for index, frame in enumerate(frames):
        expected_time = frame_time + frame_interval if index > 0 else 0.0
        ticks = frame.dts if is_avi else frame.pts
        if ticks is None:
            frame_time = expected_time
        else:
            timestamp = float(ticks * stream.time_base)
            if time_origin is None or timestamp - time_origin <= frame_time:
                # The first timestamp, or a clock reset: continue from the previous frame.
                time_origin = timestamp - expected_time
            frame_time = timestamp - time_origin
        yield frame_time, frame


def _decode_stream(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the frames of `stream`. Raise `_CorruptVideoError` for corrupt or truncated data."""
    av = import_optional("av", "video")
    end_time = 0.0  # over all streams, since the declared duration includes the audio
    previous_dts = None
    last_interval_seconds = 0.0
    # A video that was cut without re-encoding may start with frames whose reference frames are
    # missing. Those frames are skipped, as in video players, and are not reported as corruption.
    has_reference_frame = False
    for packet in container.demux():
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None:
            packet_end_time = float((timestamp + (packet.duration or 0)) * packet.time_base)
            end_time = max(end_time, packet_end_time)
        if packet.stream.index != stream.index:
            continue
        if packet.is_corrupt:
            raise _CorruptVideoError("a packet is truncated or invalid")
        if packet.dts is not None:
            if previous_dts is not None:
                last_interval_seconds = float((packet.dts - previous_dts) * packet.time_base)
            previous_dts = packet.dts
        has_reference_frame = has_reference_frame or packet.is_keyframe
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if has_reference_frame:
                raise
            continue
        for frame in frames:
            if not frame.is_corrupt:
                has_reference_frame = True
                yield frame
            elif has_reference_frame:
                raise _CorruptVideoError("a frame cannot be decoded")
    _check_duration(container, stream, end_time, last_interval_seconds)


def _check_duration(
    container: Any, stream: Any, end_time: float, last_interval_seconds: float
) -> None:
    """Raise `_CorruptVideoError` if the data ends over two frames before the declared duration.

    Args:
        container: The PyAV container, whose header declares the duration.
        stream: The video stream of `container`.
        end_time: The time at which the last packet ends, in seconds.
        last_interval_seconds: The time between the last two packets of `stream`.
    """
    format_name = _get_format_name(container)
    if format_name not in _FORMATS_WITH_DURATION:
        return
    frame_interval = 1 / float(
        stream.average_rate or stream.guessed_rate or _DURATION_CHECK_FRAME_RATE
    )
    if format_name == "avi":
        if stream.frames == _AVI_UNKNOWN_FRAME_COUNT:
            return
        # FFmpeg scales an AVI's duration to the file size, but not the frame count in its header.
        declared_duration = float(stream.frames * stream.time_base)
        # An AVI file that was converted without re-encoding can declare too high a frame rate, and
        # fill the time between its frames with empty chunks.
        guessed_interval = 1 / float(stream.guessed_rate or _DURATION_CHECK_FRAME_RATE)
        frame_interval = max(guessed_interval, frame_interval, last_interval_seconds)
    else:
        declared_duration = (container.duration or 0) / 1e6  # from microseconds
    if end_time < declared_duration - 2 * frame_interval - _DURATION_TOLERANCE_SECONDS:
        raise _CorruptVideoError(
            f"the data ends at {end_time:.1f} seconds, but the header declares a duration of "
            f"{declared_duration:.1f} seconds"
        )
