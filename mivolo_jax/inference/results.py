"""`Result`: the people in one image or video frame, and their rendering as an annotated image."""

import io
import os
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from mivolo_jax.errors import UserError
from mivolo_jax.inference.person import Person
from mivolo_jax.inference.video.tracking import Track
from mivolo_jax.spec import Spec
from mivolo_jax.vision.drawing import Annotation, draw_annotations
from mivolo_jax.vision.images import read_image, reorder_channels
from mivolo_jax.vision.video import read_frame

_MAX_NOTEBOOK_SIDE_PIXELS = 960  # A notebook file stores every image that it displays.


class ImageFileReference:
    """A reference to a file, which a `Result` stores instead of pixels to save memory.

    Args:
        path: The image or video file.
        is_video: Whether `path` is a video.
    """

    def __init__(self, path: str, is_video: bool) -> None:
        self._path = os.path.abspath(path)
        self._is_video = is_video
        self._file_signature = self._read_file_signature()

    def read_pixels(self, frame: int | None) -> np.ndarray:
        """Return the video frame or the page with index `frame`, as RGB uint8 [height, width, 3].

        Raises:
            UserError: If the file has changed since this object was created.
        """
        if self._file_signature is None or self._file_signature != self._read_file_signature():
            raise UserError(
                f"{self._path} has changed or been deleted since this result was computed. Call "
                "predict again; with keep_images=True, results hold their pixels."
            )
        if self._is_video:
            return read_frame(self._path, frame or 0, self._file_signature)
        return read_image(self._path, frame=frame)

    def _read_file_signature(self) -> tuple[int, ...] | None:
        """Return values that change when the file is modified, or None if it is missing."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class Result:
    """The people in one image or video frame. A notebook displays it as an annotated image.

    Attributes:
        source: The file's path. For an in-memory image, its index among the inputs: "<input 0>".
        frame: The zero-based index of a video's frame or of a file's page; otherwise None.
        time: In a video, the seconds since its first frame; otherwise None.
        people: One `Person` per person. Empty if there are none.
        tracks: In a video, the `Track` of each of `people`, keyed by `person.track`.
    """

    source: str
    frame: int | None
    time: float | None
    people: list[Person]
    _spec: Spec = field(repr=False)
    _pixels: np.ndarray | bytes | ImageFileReference = field(repr=False)
    tracks: dict[int, Track] = field(default_factory=dict, repr=False)

    @property
    def image(self) -> np.ndarray:
        """The input image, RGB uint8 [height, width, 3]. If not in memory, its file is reread."""
        if isinstance(self._pixels, ImageFileReference):
            return self._pixels.read_pixels(self.frame)
        if isinstance(self._pixels, bytes):
            return read_image(self._pixels, self.source, frame=self.frame)
        return self._pixels

    @property
    def nbytes(self) -> int:
        """The size of the pixels that this result holds in memory, in bytes."""
        return self._pixels.nbytes if isinstance(self._pixels, np.ndarray) else 0

    def draw(self, *, channels: str = "rgb") -> np.ndarray:
        """Draw the boxes and labels on a copy of `image`.

        Args:
            channels: The channel order of the returned array: "rgb", or "bgr" for OpenCV.

        Returns:
            uint8 [height, width, 3], of the same size as `image`.
        """
        return np.array(reorder_channels(draw_result(self, enlarge=False), channels))

    def _repr_png_(self) -> bytes:
        image = Image.fromarray(draw_result(self))
        image.thumbnail((_MAX_NOTEBOOK_SIDE_PIXELS, _MAX_NOTEBOOK_SIDE_PIXELS))
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        return buffer.getvalue()


def load_pixels(result: Result) -> None:
    """Make `result` hold its pixels, so that it no longer depends on its file."""
    result._pixels = result.image


def draw_result(result: Result, enlarge: bool = True) -> np.ndarray:
    """Draw the boxes and labels of `result` on a copy of its image.

    Args:
        result: The result to draw.
        enlarge: Whether to upscale an image that is too small for legible labels.

    Returns:
        A read-only RGB uint8 array [height, width, 3].
    """
    annotations = []
    for index, person in enumerate(result.people):
        track = None if person.track is None else result.tracks[person.track]
        colour_index = track.number if track else index
        boxes = [box for box in (person.face_box, person.body_box) if box]
        annotations.append(Annotation(_format_label(person, track), boxes, colour_index))
    return draw_annotations(result.image, annotations, enlarge)


def _format_label(person: Person, track: Track | None) -> str:
    """Return the label text. With a `track`, it has the track's number, age and gender."""
    track_or_person = track or person
    age, gender = track_or_person.age, track_or_person.gender
    label_parts = []
    if track:
        label_parts.append(f"#{track.number}")
    if gender:
        label_parts.append(gender)
    if age is not None:
        label_parts.append(f"{age:.0f}")
    if person.age_interval:
        low, high = person.age_interval
        label_parts.append(f"({low:.0f}-{high:.0f})")
    for name, value in person.traits.items():
        if name == "classes":
            top_class = value[0]
            first_synonym = top_class["label"].partition(",")[0]
            label_parts.append(f"{first_synonym} {top_class['probability']:.0%}")
        elif not name.endswith("_probability"):
            label_parts.append(
                f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            )
    return " ".join(label_parts) or "?"
