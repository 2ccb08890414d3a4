"""Reads frames from video files, animated images and cameras, and writes MP4 files."""

import atexit
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.files import PathLike, write_atomically
from mivolo_jax.vision import video_decoding
from mivolo_jax.vision.images import ANNOTATION_COMMENT, IMAGE_SUFFIXES
from mivolo_jax.vision.video_decoding import DecodedFrame, DecodedFrames

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".wmv", ".asf"}
    | {".mts", ".m2ts", ".m2t", ".ts", ".mpg", ".mpeg", ".mod", ".tod", ".vob", ".dv", ".mxf"}
    | {".flv", ".ogv"}
)
_OUTPUT_TIME_BASE = Fraction(1, 90_000)  # seconds per timestamp unit
_BT709_CODE_POINT = 1  # in ITU-T H.273, for the matrix, the primaries and the transfer function
_TIME_TOLERANCE_SECONDS = 1e-6  # for the floating-point error of frame times


class Frame(NamedTuple):
    """One video frame.

    Attributes:
        image: RGB uint8 [height, width, 3].
        time: The seconds since the first frame of the source.
        frame_index: The index of the frame in the source, from 0.
    """

    image: np.ndarray
    time: float
    frame_index: int = 0


def parse_camera_index(source: str) -> int | None:
    """Return N if `source` is "camera:N", 0 if it is "camera", and otherwise None.

    An existing file with such a name takes precedence over the camera.
    """
    match = re.fullmatch(r"camera(?::(\d+))?", source)
    if match is None or Path(source).exists():
        return None
    return int(match[1] or 0)


def is_video(source: str) -> bool:
    """Return whether `source` names a camera or a video file. For animations, see `read_header`."""
    return Path(source).suffix.lower() in VIDEO_SUFFIXES or parse_camera_index(source) is not None


def _decode_source(source: str) -> DecodedFrames:
    if (camera_index := parse_camera_index(source)) is not None:
        return video_decoding.decode_camera(source, camera_index)
    if Path(source).suffix.lower() in IMAGE_SUFFIXES:
        return video_decoding.decode_animation(source)
    return video_decoding.decode_video_file(source)


def read_frames(
    source: str, stride: int = 1, start: float = 0.0, end: float | None = None
) -> Iterator[Frame]:
    """Yield upright sRGB frames with square pixels.

    Args:
        source: The path of a video or an animated image, "camera" or "camera:N".
        stride: The step between the yielded frames of the time range. 1 yields every frame.
        start: The inclusive start of the range, in seconds. Earlier frames are still decoded,
            because seeking would lose the frame index.
        end: The exclusive end of the range in seconds, or None for the end of the source.

    Raises:
        UserError: If the range has no frame, or when decoding reaches corrupt data.
    """
    frame_count_in_range = 0
    frame_time = 0.0
    with contextlib.closing(_decode_source(source)) as decoded_frames:
        for index, (frame_time, to_rgb) in enumerate(decoded_frames):
            if end is not None and frame_time >= end - _TIME_TOLERANCE_SECONDS:
                break
            if frame_time >= start - _TIME_TOLERANCE_SECONDS:
                if frame_count_in_range % stride == 0:
                    yield Frame(to_rgb(), frame_time, index)
                frame_count_in_range += 1
    if frame_count_in_range == 0:
        next_or_last = "next" if frame_time > start else "last"
        raise UserError(
            f"{source} has no frame in the time range from {start:g} seconds: the {next_or_last} "
            f"frame is at {frame_time:.2f} seconds. Choose another range."
        )


def read_frame(path: str, frame_index: int, file_version: Hashable) -> np.ndarray:
    """Return one frame as RGB uint8 [height, width, 3]. Ascending indices reuse one decoder.

    Args:
        path: A video or an animated image.
        frame_index: The index of the frame, from 0.
        file_version: A cache key that changes when the file does, such as its modification time.
    """
    return _get_frame_reader(path, file_version).read_frame(frame_index)


class _SequentialFrameReader:
    """Keeps a video open between reads, and restarts decoding only for an earlier frame."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._decoder: Iterator[DecodedFrame] | None = None
        self._current_index = -1
        self._current_frame: DecodedFrame

    def read_frame(self, frame_index: int) -> np.ndarray:
        """Return the frame at `frame_index` as RGB uint8 [height, width, 3]."""
        with self._lock:
            decoder = self._decoder
            self._decoder = None  # if decoding raises, the next call restarts
            if decoder is None or frame_index < self._current_index:
                decoder = _decode_source(self._path)
                self._current_index = -1
            while self._current_index < frame_index:
                self._current_frame = next(decoder)
                self._current_index += 1
            self._decoder = decoder
            return self._current_frame.to_rgb()


@functools.lru_cache(4)
def _get_frame_reader(path: str, file_version: Hashable) -> _SequentialFrameReader:
    """Return the cached reader of `path`. `file_version` is only part of the cache key."""
    return _SequentialFrameReader(path)


# Close the cached decoders before interpreter shutdown unloads the modules that they need.
atexit.register(_get_frame_reader.cache_clear)


@contextlib.contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Atomically write an H.264 MP4 file that browsers can play, tagged as BT.709.

    Args:
        path: The output file. It is not created if no frame is written.

    Yields:
        A function that appends a frame. Times are shifted so that the first frame is at 0.

    Raises:
        OSError: If encoding or writing fails.
    """
    av = import_optional("av", "video")
    with contextlib.ExitStack() as stack:
        stream: Any = None
        start_time = 0.0

        def write_frame(frame: Frame) -> None:
            nonlocal stream, start_time
            height, width = frame.image.shape[:2]
            # yuv420p requires an even height and width.
            image = np.pad(frame.image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            if stream is None:
                start_time = frame.time
                temporary_path = stack.enter_context(write_atomically(path))
                stream = stack.enter_context(_open_h264_stream(av, temporary_path, image.shape))
            video_frame = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            video_frame.pts = round((frame.time - start_time) / _OUTPUT_TIME_BASE)
            video_frame.time_base = _OUTPUT_TIME_BASE
            stream.container.mux(stream.encode(video_frame))

        try:
            yield write_frame
            stack.close()  # inside the `try`, because flushing the encoder can also fail
        except av.FFmpegError as error:
            raise OSError(f"{path} cannot be written: {error.strerror}.") from error


@contextlib.contextmanager
def _open_h264_stream(av: Any, path: Path, frame_shape: tuple[int, ...]) -> Iterator[Any]:
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = ANNOTATION_COMMENT
        # "bf" is the maximum number of consecutive B-frames.
        stream = container.add_stream("libx264", options={"preset": "veryfast", "bf": "0"})
        codec = stream.codec_context
        codec.height, codec.width = frame_shape[:2]
        codec.pix_fmt = "yuv420p"
        # Without these tags, a player chooses the YUV matrix by the frame size.
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709_CODE_POINT
        codec.color_range = av.video.reformatter.ColorRange.MPEG  # limited range, 16 to 235
        stream.time_base = codec.time_base = _OUTPUT_TIME_BASE
        yield stream
        container.mux(stream.encode())  # flushes the encoder


def is_annotated_video(path: PathLike) -> bool:
    """Return whether `open_video_writer` wrote the file `path`."""
    av = import_optional("av", "video")
    try:
        with video_decoding.open_container(path) as container:
            return container.metadata.get("comment") == ANNOTATION_COMMENT
    except av.FFmpegError:
        return False
