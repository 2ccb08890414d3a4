"""Listing the input files of a prediction: images, pages of multi-page files, and videos.

A box file is the user's file of face and body boxes (--boxes). A list file has one path per line.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.person import PersonBoxes
from mivolo_jax.vision.directories import walk_directory
from mivolo_jax.vision.images import IMAGE_SUFFIXES, read_header
from mivolo_jax.vision.video import VIDEO_SUFFIXES, is_video, parse_camera_index

log = logging.getLogger(__name__)

_SINGLE_FRAME_SUFFIXES = (".jpg", ".jpeg", ".bmp", ".pgm", ".ppm")
_MAX_LOGGED_FILE_NAMES = 100


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    """One image, one page of a multi-page file, or one video. Compared and hashed by identity.

    Attributes:
        path: The file or the camera. Empty for an in-memory image, or if there is only a thermal
            image.
        name: The path relative to the input directory, the base name of a directly named file, or
            the line of a list file. "<input N>" for an in-memory image.
        people: The boxes from a box file, or None if the detector should find them.
        thermal_path: The paired thermal image, or "".
        frame: The zero-based page index in a multi-page file; otherwise None.
        is_video: Whether it is a video, an animation or a camera.
        pixels: An in-memory image, RGB uint8 [height, width, 3].
        data: An encoded image that is in memory, which is decoded instead of `path`. For a member
            of a tar archive, `path` is "ARCHIVE/MEMBER" and does not exist on disk.
    """

    path: str
    name: str
    people: Sequence[PersonBoxes] | None = None
    thermal_path: str = ""
    frame: int | None = None
    is_video: bool = False
    pixels: np.ndarray | None = None
    data: bytes | None = None

    @property
    def source(self) -> str:
        """The value of `Result.source` for this input."""
        return self.path or self.thermal_path or self.name

    @property
    def has_scores(self) -> bool:
        """Whether any box in `people` has a detector score."""
        return any(
            person.face_score is not None or person.body_score is not None
            for person in self.people or ()
        )


class InputFailure(NamedTuple):
    """An `input` that cannot be processed, and the error `message`, which names it."""

    input: Input
    message: str


InputOrFailure = Input | InputFailure


def get_input(entry: InputOrFailure) -> Input:
    """Return `entry` if it is an `Input`, or else the input that failed."""
    return entry.input if isinstance(entry, InputFailure) else entry


def check_source_exists(source: str, allow_camera: bool) -> None:
    """Raise a `UserError` unless `source` is an existing path or, if `allow_camera`, a camera."""
    if os.path.exists(source) or (allow_camera and parse_camera_index(source) is not None):
        return
    raise UserError(f"{source} does not exist.")


def list_inputs(sources: Iterable[str], allow_videos: bool) -> list[Input]:
    """List the files in `sources`, and log the files in directories that are skipped.

    Args:
        sources: Paths of files, or of directories, which are searched recursively.
        allow_videos: Whether to include the videos in directories, and to accept "camera:N".

    Returns:
        One input per distinct path.

    Raises:
        UserError: If a source does not exist, or a directory has no supported file.
    """
    inputs = []
    for source in sources:
        if os.path.isdir(source):
            paths = walk_input_directory(source, allow_videos)
            inputs += [make_directory_input(path, source) for path in paths]
        else:
            check_source_exists(source, allow_camera=allow_videos)
            inputs.append(Input(source, os.path.basename(source)))
    return list({input_file.path: input_file for input_file in inputs}.values())


def walk_input_directory(directory: str, allow_videos: bool) -> Iterator[str]:
    """Lazily yield the images in `directory`, and its videos if `allow_videos`. Log other files.

    Raises:
        UserError: If the directory has no such file.
    """
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES if allow_videos else IMAGE_SUFFIXES
    file_types = "image or video" if allow_videos else "image"
    skipped_files: list[str] = []
    skipped_count = match_count = 0
    for path, is_match in walk_directory(directory, suffixes):
        if is_match:
            match_count += 1
            yield path
        else:
            skipped_count += 1
            if skipped_count <= _MAX_LOGGED_FILE_NAMES:
                skipped_files.append(path)
    reason = f"hidden, or no {file_types} suffix"
    log_skipped_files(skipped_files, directory, reason, skipped_count)
    if not match_count:
        message = f"{directory} has no images."
        if any(path.endswith(".tar") for path in skipped_files):
            message += f" To predict on its archives, name them: {Path(directory, '*.tar')}"
        raise UserError(message)


def make_directory_input(path: str, directory: str) -> Input:
    """Return the input for `path`, which `walk_input_directory` found in `directory`."""
    return Input(path, path.removeprefix(_get_path_prefix(directory)))


@functools.lru_cache(maxsize=1)
def _get_path_prefix(directory: str) -> str:
    return os.path.join(Path(directory), "")


def log_skipped_files(
    files: Sequence[PathLike], location: object, reason: str, file_count: int = 0
) -> None:
    """Log a warning that lists skipped files, if there are any.

    Args:
        files: The skipped files. If there are many, the first ones suffice.
        location: The directory or box file that the message names.
        reason: Why they are skipped.
        file_count: The total number of skipped files, or 0 to use `len(files)`.
    """
    file_count = file_count or len(files)
    if not file_count:
        return
    names = ", ".join(map(str, files[:_MAX_LOGGED_FILE_NAMES]))
    if file_count > _MAX_LOGGED_FILE_NAMES:
        names += ", ..."
    count_text = "1 file" if file_count == 1 else f"{file_count:,} files"
    log.warning("Skipped %s in %s (%s): %s", count_text, location, reason, names)


def expand_frames(
    entries: Iterable[InputOrFailure], allow_videos: bool
) -> Iterator[InputOrFailure]:
    """Mark the videos among `entries`, and split multi-page files.

    Args:
        entries: Files or members of archives. An `InputFailure` is yielded unchanged.
        allow_videos: Whether to mark videos and animations with `is_video`. If False, an animation
            is split like a multi-page file. An animation in an archive is always split.

    Yields:
        One input per image, page or video.
    """
    for entry in entries:
        if isinstance(entry, InputFailure) or entry.path.lower().endswith(_SINGLE_FRAME_SUFFIXES):
            yield entry
            continue
        can_be_video = allow_videos and entry.data is None
        if can_be_video and is_video(entry.path):
            yield dataclasses.replace(entry, is_video=True)
            continue
        # Reading the header of a pipe would consume its data.
        if entry.data is None and not os.path.isfile(entry.path):
            yield entry
            continue
        header = read_header(entry.path if entry.data is None else entry.data, entry.path)
        if can_be_video and header.is_animated:
            yield dataclasses.replace(entry, is_video=True)
        elif header.frame_count > 1:
            for frame in range(header.frame_count):
                yield dataclasses.replace(entry, frame=frame)
        else:
            yield entry
