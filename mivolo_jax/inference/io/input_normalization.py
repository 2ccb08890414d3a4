"""Converting the `inputs` argument of `Estimator.predict` to `Input` objects."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.inference.io.archives import expand_archives
from mivolo_jax.inference.io.inputs import (
    Input,
    InputFailure,
    InputOrFailure,
    check_source_exists,
    expand_frames,
    list_inputs,
)
from mivolo_jax.vision.images import as_rgb_array, read_image


def normalize_inputs(inputs: Any, channels: str, allow_videos: bool) -> Iterator[InputOrFailure]:
    """Convert `inputs` lazily. A list or tuple is validated immediately, to report errors early.

    Args:
        inputs: A path, a Pillow image, an array, an image file's bytes, or an iterable of these.
        channels: The channel order of arrays, "rgb" or "bgr".
        allow_videos: Whether videos and cameras are accepted.

    Returns:
        An iterator with one entry per image, page or video.
    """
    sources = _to_iterable(inputs)
    if isinstance(sources, list | tuple):
        for index, source in enumerate(sources):
            if _is_path(source):
                check_source_exists(os.path.expanduser(source), allow_camera=allow_videos)
            elif not isinstance(source, bytes | Image.Image):
                _check_array(source, index)
    return _convert_sources(sources, channels, allow_videos)


def normalize_paths(inputs: Any) -> list[str]:
    """Return `inputs`, one path or an iterable of paths, as a list to match with a box file."""
    paths = []
    for index, source in enumerate(_to_iterable(inputs)):
        if not _is_path(source):
            raise UserError(
                f"With boxes=FILE, every input must be a path, but input {index} is a "
                f"{type(source).__name__}. For an in-memory image, call estimator.from_boxes."
            )
        paths.append(os.path.expanduser(source))
    return paths


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _to_iterable(inputs: Any) -> Iterable[Any]:
    """Wrap a single input in a list, and return a collection of inputs unchanged."""
    if _is_path(inputs) or isinstance(inputs, bytes | Mapping | io.IOBase):
        return [inputs]
    # An array is a collection only if it holds paths (rank 1) or a batch of images (rank 4).
    if getattr(inputs, "ndim", 1) not in (1, 4):
        return [inputs]
    return inputs if isinstance(inputs, Iterable) else [inputs]


def _convert_sources(
    sources: Iterable[Any], channels: str, allow_videos: bool
) -> Iterator[InputOrFailure]:
    for index, source in enumerate(sources):
        if not _is_path(source):
            yield _copy_in_memory_image(source, index, channels)
            continue
        path = os.path.expanduser(source)
        try:
            files = list_inputs([path], allow_videos)
        except UserError as error:
            yield InputFailure(Input(path, path), str(error))
        else:
            yield from expand_frames(expand_archives(files), allow_videos)


def _copy_in_memory_image(source: Any, index: int, channels: str) -> InputOrFailure:
    """Return an `Input` with a copy of `source`, because the caller may reuse its buffer."""
    name = f"<input {index}>"
    if isinstance(source, bytes):
        return Input(path="", name=name, data=source)
    if not isinstance(source, Image.Image):
        return Input(path="", name=name, pixels=np.array(_check_array(source, index, channels)))
    try:
        return Input(path="", name=name, pixels=read_image(source, name))
    except UnreadableImage as error:
        return InputFailure(Input(path="", name=name), str(error))


def _check_array(source: Any, index: int, channels: str = "rgb") -> Any:
    """Return `source` as an RGB uint8 array, or raise a `UserError` that names its `index`."""
    if source is not None and not hasattr(source, "__array__"):
        message = (
            f"Input {index} is a {type(source).__name__}, but estimator.predict takes paths, "
            "Pillow images, arrays and bytes, alone or in an iterable."
        )
        if isinstance(source, io.IOBase):
            message += " For an open file, pass file.read()."
        raise UserError(message)
    return as_rgb_array(source, f"Input {index}", channels=channels)
