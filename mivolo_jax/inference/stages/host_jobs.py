"""The image processing that runs on the CPU: decoding, detector pre- and postprocessing, cropping.

A job is a function that a `WorkerPool` calls with `context` as its first argument. Each call
processes a list of tasks, each for one image. For an invalid image, a job returns the error instead
of raising it, so that its other images are unaffected. A row of the pool's arrays holds one
person's crops: one for each view (model input), such as "face" and "body".

Worker processes import this module, so it must not import JAX.
"""

import functools
import os
import stat
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.data.loading.shared_memory import ArrayLayout, Arrays
from mivolo_jax.data.loading.workers import JobContext
from mivolo_jax.data.views import Crops, Views
from mivolo_jax.errors import UserError
from mivolo_jax.inference.detectors import yolo_processing
from mivolo_jax.inference.person import PersonBoxes, pair_detections
from mivolo_jax.inference.results import ImageFileReference
from mivolo_jax.vision.boxes import Detections, check_boxes_inside
from mivolo_jax.vision.crops import BoxPair, find_neighbours, has_nonzero_pixels
from mivolo_jax.vision.images import read_image

# Keys of the pool's arrays, in addition to the view names.
DETECTOR_INPUTS_KEY = "detector_inputs"  # The letterboxed images, one per buffer slot.
PRESENT_MASK_KEY = "present"  # bool [rows, views]: whether a row has a usable crop for a view.
# A worker caches up to this many bytes of decoded images between detection and cropping. Images
# that do not fit are decoded twice.
WORKER_CACHE_BYTES = 2**28


class EncodedImage(NamedTuple):
    """An image that is not decoded yet.

    Attributes:
        name: The image's name in error messages.
        path: The image file, or "" if there is only `data` or only `thermal_path`.
        data: The file's contents, if they are in memory.
        frame: The index of the page in a multi-page file.
        thermal_path: The file of the paired thermal image, or "".
        boxes: The user's boxes, which decoding checks against the image's size.
    """

    name: str
    path: str = ""
    data: bytes | None = None
    frame: int | None = None
    thermal_path: str = ""
    boxes: Sequence[BoxPair] = ()

    @property
    def nbytes(self) -> int:
        """The size of `data`, in bytes."""
        return len(self.data or b"")

    @property
    def is_thermal_only(self) -> bool:
        """Whether `thermal_path` is set and `path` is not."""
        return bool(self.thermal_path) and not self.path


class DecodedImage(NamedTuple):
    """The pixels of one input. Each array is RGB uint8 [height, width, 3], or None.

    Attributes:
        visible: The visible-light image of a pair, or an unpaired image.
        thermal: The paired thermal image.
    """

    visible: np.ndarray | None
    thermal: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        """The total size of the arrays, in bytes."""
        return sum(array.nbytes for array in self if array is not None)

    @property
    def is_thermal_only(self) -> bool:
        """Whether `visible` is missing."""
        return self.visible is None

    @property
    def main_image(self) -> Any:
        """The array `visible`, or `thermal` if `visible` is missing."""
        return self.thermal if self.visible is None else self.visible


class ImageInfo(NamedTuple):
    """The metadata that decoding an `EncodedImage` produces.

    Attributes:
        shape: (height, width, 3).
        reload_source: The file, or the contents of a pipe, from which the image can be decoded
            again. None if the image was decoded from its in-memory `data`.
    """

    shape: tuple[int, ...]
    reload_source: ImageFileReference | bytes | None


@dataclass
class HostState:
    """The settings that the jobs read, and the image cache. Each worker process has a copy.

    Attributes:
        views: The model's inputs, or None if nothing is cropped.
        black_is_missing: Whether the model treats an all-black crop as a missing view.
        detector: The detector, if it runs in the workers.
        cache: The images that were decoded for detection and await cropping, by task `cache_key`.
    """

    views: Views | None = None
    black_is_missing: bool = False
    detector: Any = None
    cache: dict[int, DecodedImage] = field(default_factory=dict)


class DetectionTask(NamedTuple):
    """An `image` to run the detector on, and its `cache_key` in `HostState.cache`."""

    image: Any  # `EncodedImage` or `DecodedImage`
    cache_key: int


class SelectionTask(NamedTuple):
    """One image's YOLOv8 output: the arguments of `BoxSelector.select_detections`."""

    anchors: np.ndarray
    letterboxed_shape: tuple[int, ...]
    image_shape: tuple[int, ...]


class CropTask(NamedTuple):
    """A range of one image's person indices, and the rows that their crops are written to.

    Attributes:
        image: The image. None if it has no people, so that the task only removes it from the cache.
        cache_key: The image's key in `HostState.cache`.
        boxes: The boxes of all people in the image.
        person_indices: The indices in `boxes` of the people to crop.
        first_row: The first cropped person's row in the pool's arrays.
    """

    image: EncodedImage | DecodedImage | None
    cache_key: int
    boxes: Sequence[BoxPair]
    person_indices: range
    first_row: int


HostJobContext = JobContext[HostState]
DetectorOutput = Detections | list[PersonBoxes]


def read_if_pipe(source: EncodedImage) -> EncodedImage:
    """Return `source`, with its file read into `data` if it is a pipe, which cannot be reread."""
    if source.data is not None:
        return source
    path = source.path or source.thermal_path
    try:
        mode = os.stat(path).st_mode
        is_pipe = stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
        return source._replace(data=Path(path).read_bytes()) if is_pipe else source
    except (OSError, ValueError):  # `read_image` later reports why the file is unreadable.
        return source


def decode_source(source: EncodedImage) -> tuple[DecodedImage, ImageInfo]:
    """Decode `source`, or raise a `UserError` that names it."""
    path = source.path or source.thermal_path
    data = read_if_pipe(source).data
    reload_source: ImageFileReference | bytes | None = None
    if source.data is None:
        reload_source = ImageFileReference(path, is_video=False) if data is None else data
    main_image = read_image(path if data is None else data, source.name, frame=source.frame)
    boxes = [box for pair in source.boxes for box in pair if box]
    check_boxes_inside(boxes, main_image.shape, source.name)
    info = ImageInfo(main_image.shape, reload_source)
    if source.is_thermal_only:
        return DecodedImage(None, main_image), info
    if not source.thermal_path:
        return DecodedImage(main_image), info
    thermal = read_image(source.thermal_path)
    check_boxes_inside(boxes, thermal.shape, source.thermal_path)
    return DecodedImage(main_image, thermal), info


def copy_current_error(error: UserError) -> UserError:
    """Copy the `error` that is being handled, with its traceback as a note.

    The copy has no traceback object, which cannot be pickled and whose stack frames would keep
    pixels in memory.
    """
    error_copy = UserError(str(error))
    error_copy.add_note(traceback.format_exc())
    return error_copy


def pair_if_requested(detections: Detections, should_pair_boxes: bool) -> DetectorOutput:
    """Return one entry per person if `should_pair_boxes`, and otherwise `detections` unchanged."""
    return pair_detections(detections) if should_pair_boxes else detections


def detect_images(
    context: HostJobContext, tasks: Sequence[DetectionTask], should_pair_boxes: bool
) -> list[tuple[ImageInfo | None, DetectorOutput] | UserError]:
    """Decode the image of each of `tasks`, and run the worker's detector on it."""

    def detect_people(image: np.ndarray) -> DetectorOutput:
        return pair_if_requested(context.state.detector(image), should_pair_boxes)

    return [_decode_and_apply(context, task, detect_people) for task in tasks]


def letterbox_images(
    context: HostJobContext,
    input_format: yolo_processing.InputFormat,
    tasks: Sequence[DetectionTask],
    slots: Sequence[int],
) -> list[tuple[ImageInfo | None, tuple[int, ...]] | UserError]:
    """Write YOLOv8's input for each of `tasks` to the buffer at the matching index in `slots`.

    Returns:
        For each task, its error or an (image metadata, letterboxed shape) pair. The metadata is
        None if the image was already decoded.
    """
    results = []
    for task, slot in zip(tasks, slots, strict=True):
        write_input = functools.partial(
            input_format.write_input, buffer=context.arrays[DETECTOR_INPUTS_KEY][slot]
        )
        results.append(_decode_and_apply(context, task, write_input))
    return results


def select_detections(
    context: HostJobContext,
    selector: yolo_processing.BoxSelector,
    tasks: Sequence[SelectionTask],
    should_pair_boxes: bool,
) -> list[DetectorOutput]:
    """Return the boxes that `selector` selects from the anchors of each of `tasks`."""
    return [
        pair_if_requested(selector.select_detections(*task), should_pair_boxes) for task in tasks
    ]


def _decode_and_apply[R](
    context: HostJobContext, task: DetectionTask, function: Callable[[Any], R]
) -> tuple[ImageInfo | None, R] | UserError:
    """Decode the image of `task` if necessary, cache it for cropping, and apply `function`."""
    if isinstance(task.image, DecodedImage):
        return None, function(task.image.visible)
    try:
        pixels, info = decode_source(task.image)
    except UserError as error:
        return copy_current_error(error)
    cache = context.state.cache
    cached_bytes = sum(cached_image.nbytes for cached_image in cache.values())
    if context.state.views and cached_bytes + pixels.nbytes <= WORKER_CACHE_BYTES:
        cache[task.cache_key] = pixels
    return info, function(pixels.visible)


def get_row_layout(view_names: Sequence[str], crop_size: int, row_count: int) -> ArrayLayout:
    """Return the shapes and dtypes of one crop array per view, and of the mask of usable crops."""
    layout: dict[str, Any] = dict.fromkeys(
        view_names, ((row_count, crop_size, crop_size, 3), np.uint8)
    )
    return layout | {PRESENT_MASK_KEY: ((row_count, len(view_names)), bool)}


def write_row(
    arrays: Arrays, row: int, crops: Crops, view_names: Sequence[str], black_is_missing: bool
) -> None:
    """Write one person's `crops` to `row` of `arrays`, with a black image for a missing view."""
    for view_index, view in enumerate(view_names):
        crop = crops.get(view)
        arrays[view][row] = 0 if crop is None else crop
        is_present = crop is not None and (not black_is_missing or has_nonzero_pixels(crop))
        arrays[PRESENT_MASK_KEY][row, view_index] = is_present


def crop_people(
    views: Views, pixels: DecodedImage, boxes: Sequence[BoxPair], person_indices: range
) -> Iterator[Crops]:
    """Yield the resized crops of the people at `person_indices`. `boxes` has all people's boxes."""
    for index, neighbours in zip(
        person_indices, find_neighbours(boxes, person_indices), strict=True
    ):
        unresized_crops = views.cut(pixels.visible, pixels.thermal, boxes[index], neighbours)
        yield views.fit(unresized_crops)  # resizes to the model's input size


def crop_images(
    context: HostJobContext, tasks: Sequence[CropTask]
) -> list[ImageInfo | UserError | None]:
    """Write the crops of `tasks` to the pool's arrays. The rows of a failed task have no crops.

    Returns:
        For each task, its error, or its image's metadata if this job decoded it, or else None.
    """
    results: list[ImageInfo | UserError | None] = []
    for task in tasks:
        if context.is_cancelled():
            break
        try:
            results.append(_crop_image(context, task))
        except UserError as error:
            results.append(copy_current_error(error))
            _write_rows(context, task.first_row, [{}] * len(task.person_indices))
    return results


def _crop_image(context: HostJobContext, task: CropTask) -> ImageInfo | None:
    cache = context.state.cache
    is_last_task_of_image = task.person_indices.stop == len(task.boxes)
    if is_last_task_of_image:
        image = cache.pop(task.cache_key, task.image)
    else:
        image = cache.get(task.cache_key, task.image)
    if image is None:
        return None
    pixels, info = (image, None) if isinstance(image, DecodedImage) else decode_source(image)
    assert context.state.views is not None
    rows = crop_people(context.state.views, pixels, task.boxes, task.person_indices)
    _write_rows(context, task.first_row, rows)
    return info


def _write_rows(context: HostJobContext, first_row: int, rows: Iterable[Crops]) -> None:
    state = context.state
    assert state.views is not None
    for row, crops in enumerate(rows, first_row):
        write_row(context.arrays, row, crops, state.views.names, state.black_is_missing)
