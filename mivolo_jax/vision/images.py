"""Reads, writes and validates images. In memory, every image is RGB uint8 [height, width, 3]."""

import io
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.files import PathLike, write_atomically
from mivolo_jax.vision import image_files, raw_files
from mivolo_jax.vision.image_files import EncodedImage
from mivolo_jax.vision.jpeg import decode_srgb_jpeg
from mivolo_jax.vision.rgb_conversion import decode_to_rgb

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".bmp", ".gif"}
    | {".heic", ".heif", ".hif", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm"}
)
# The metadata comment that identifies the images and videos that this package wrote.
ANNOTATION_COMMENT = "Drawn by mivolo_jax"

_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_DEFAULT_FRAME_DURATION_MS = 100  # browsers substitute this for a duration of 0

ImageSource = EncodedImage | Image.Image


class ImageHeader(NamedTuple):
    """The properties of an image file that are available without decoding it.

    Attributes:
        pixel_count: The number of pixels in one frame.
        frame_count: The number of frames or pages.
        is_animated: Whether the frames are an animation, as opposed to separate pages.
    """

    pixel_count: int
    frame_count: int
    is_animated: bool


def read_image(source: ImageSource, name: str = "", *, frame: int | None = None) -> np.ndarray:
    """Decode an image as a viewer displays it.

    The EXIF orientation is applied, colours are converted to sRGB, HDR is tone-mapped, transparent
    pixels become white, and greyscale data with more than 8 bits is rescaled to 0..255.

    Args:
        source: A path, the bytes of an image file, or a Pillow image.
        name: The name of the image in error messages. The default is the path.
        frame: The index of the page or frame, from 0. Required if the file has several frames.
            Ignored for a Pillow image, whose current frame is used.

    Returns:
        RGB uint8 [height, width, 3]. The array may be read-only.

    Raises:
        UserError: If the image cannot be decoded, is too large, is a camera raw file, or has no
            such frame.
    """
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise UserError(
            f"mj.read_image takes a path, bytes or a Pillow image, not a {type(source).__name__}. "
            "For an open file, pass file.read(). Pass an array to estimator.predict directly."
        )
    name = name or _get_default_name(source)
    with image_files.translate_decode_errors(name):
        if isinstance(source, Image.Image):
            raw_files.check_image_is_not_raw(source)
            return decode_to_rgb(source)
        with image_files.open_seekable_file(source) as file:
            if not frame and (pixels := decode_srgb_jpeg(file)) is not None:
                return pixels
            with image_files.open_with_pixel_limit(file) as image:
                _seek_frame(image, frame, name)
                return decode_to_rgb(image)


def _get_default_name(source: ImageSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The image"


def _seek_frame(image: Image.Image, frame: int | None, source_name: str) -> None:
    frame_indices = image_files.list_frame_indices(image)
    frame_count = len(frame_indices)
    if frame is None:
        if frame_count > 1:
            raise UnreadableImage(
                f"{source_name} contains {frame_count} images, but one is expected. Save the "
                "required image as a separate file, or in Python pass frame=N to mj.read_image."
            )
        frame = 0
    if not 0 <= frame < frame_count:
        raise UnreadableImage(
            f"{source_name} has no frame {frame}: the valid range is 0 to {frame_count - 1}."
        )
    if frame_indices[frame] != image.tell():
        image.seek(frame_indices[frame])


def read_header(source: EncodedImage, name: str = "") -> ImageHeader:
    """Read the header of an image file.

    Args:
        source: A path, or the bytes of an image file.
        name: The name of the image in log messages. The default is the path.

    Returns:
        The header. An unreadable file is reported as one frame with 0 pixels, so that its error is
        raised later by `read_image`.
    """
    try:
        with image_files.open_image(source, name or _get_default_name(source)) as image:
            frame_indices = image_files.list_frame_indices(image)
            if image.format == "TIFF":  # page 0 may be a thumbnail, with a different size
                image.seek(frame_indices[0])
            is_animated = len(frame_indices) > 1 and image.format in _ANIMATION_FORMATS
            return ImageHeader(image.width * image.height, len(frame_indices), is_animated)
    except UnreadableImage as error:
        log.debug("%s", error)
        return ImageHeader(pixel_count=0, frame_count=1, is_animated=False)


def read_animation(path: PathLike) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each frame of `path` as RGB uint8 [height, width, 3], with its duration in seconds."""
    with (
        image_files.translate_decode_errors(os.fspath(path)),
        image_files.open_seekable_file(path) as file,
    ):
        with image_files.pixel_limit_override:
            image = image_files.parse_image_header(file)
            frame_indices = image_files.list_frame_indices(image)
        for index in frame_indices:
            # The override must end before the yield, since the generator may never be resumed.
            with image_files.pixel_limit_override:
                image_files.check_pixel_count(image)
                image.seek(index)
                pixels = decode_to_rgb(image)
            duration_ms = image.info.get("duration") or _DEFAULT_FRAME_DURATION_MS
            yield pixels, duration_ms / 1000


def write_image(path: PathLike, image: np.ndarray) -> None:
    """Atomically write an image, with `ANNOTATION_COMMENT` in its metadata.

    Args:
        path: The output file. The format is PNG for the suffix `.png`, and JPEG otherwise.
        image: RGB uint8 [height, width, 3].
    """
    # Pillow ignores a short write on a full disk, so encode into memory and write the bytes here.
    buffer = io.BytesIO()
    pillow_image = Image.fromarray(image)
    if os.fspath(path).lower().endswith(".png"):
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("comment", ANNOTATION_COMMENT)
        pillow_image.save(buffer, "PNG", pnginfo=metadata)
    else:
        pillow_image.save(buffer, "JPEG", quality=92, comment=ANNOTATION_COMMENT)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def is_annotated_image(path: PathLike) -> bool:
    """Return whether `write_image` wrote the file `path`."""
    try:
        with image_files.open_image(path) as image:
            return image.info.get("comment") in (ANNOTATION_COMMENT, ANNOTATION_COMMENT.encode())
    except UnreadableImage:
        return False


def as_rgb_array(
    pixels: Any, argument_name: str, is_batch: bool = False, channels: str = "rgb"
) -> Any:
    """Validate an image or a batch of images, and return it as an RGB uint8 array.

    Args:
        pixels: A uint8 array or a Pillow image. A batch may also be a list or tuple of these.
        argument_name: The name of `pixels` in error messages.
        is_batch: Whether the expected shape is [n, height, width, 3] instead of [height, width, 3].
        channels: The channel order of arrays, "rgb" or "bgr". It does not apply to Pillow images.

    Returns:
        An array of the expected shape. A JAX array remains a JAX array.

    Raises:
        UserError: For any other type, shape or dtype. Floats are rejected because their range is
            ambiguous.
    """
    check_channel_order(channels)
    check_not_path(pixels, argument_name)
    if pixels is None:
        raise UserError(
            f"{argument_name} is None. Note that cv2.imread returns None for an unreadable file."
        )
    if is_batch and isinstance(pixels, list | tuple):
        pixels = [_convert_pillow_image(image, argument_name, channels) for image in pixels]
        if len({np.shape(image) for image in pixels}) > 1:
            raise UserError(
                f"The images in {argument_name} differ in size. Resize them, or call "
                "Estimator.from_crops, which accepts crops of any size."
            )
    array = _convert_pillow_image(pixels, argument_name, channels)
    if not hasattr(array, "__array_namespace__"):
        array = np.asarray(array)

    expected_shape = "[n, height, width, 3]" if is_batch else "[height, width, 3]"
    requirement = f"{argument_name} must be RGB uint8 {expected_shape}"
    if array.dtype != np.uint8:
        raise UserError(f"{requirement} with values 0..255, not {array.dtype}.")
    image_shape = array.shape[1:] if is_batch else array.shape
    if len(image_shape) != 3 or image_shape[-1] != 3 or 0 in image_shape:
        hint = _get_rank_hint(array.shape, is_batch)
        raise UserError(f"{requirement}, not {list(array.shape)}.{hint}")
    return reorder_channels(array, channels)


def _get_rank_hint(shape: tuple[int, ...], is_batch: bool) -> str:
    """Return advice to append to an error if `shape` has a missing or an extra batch axis."""
    if shape[-1:] != (3,):
        return ""
    if is_batch and len(shape) == 3:
        return " For one image, add an axis with image[None], or call estimator.from_crops."
    if not is_batch and len(shape) == 4:
        return " For several images, call estimator.predict(images)."
    return ""


def _convert_pillow_image(image: Any, argument_name: str, channels: str) -> Any:
    """Convert a Pillow image to an array in the order `channels`. Return other values unchanged."""
    if isinstance(image, Image.Image):
        return reorder_channels(read_image(image, argument_name), channels)
    return image


def check_not_path(pixels: Any, argument_name: str) -> None:
    """Raise `UserError`, naming `argument_name`, if `pixels` is a path or a list of paths."""
    first_item = pixels[0] if isinstance(pixels, list | tuple) and pixels else pixels
    if isinstance(first_item, str | os.PathLike):
        path = os.fspath(first_item)
        raise UserError(
            f"{argument_name} must be pixels, not the path {path!r}. Call "
            f"estimator.predict({path!r}), or read the file with mj.read_image({path!r})."
        )


def check_channel_order(channels: str) -> None:
    """Raise `UserError` unless `channels` is "rgb" or "bgr"."""
    if channels not in ("rgb", "bgr"):
        raise UserError(f'channels must be "rgb" or "bgr", not {channels!r}.')


def reorder_channels(array: Any, channels: str) -> Any:
    """Convert `array` [..., 3] between RGB and the order `channels`, in either direction."""
    check_channel_order(channels)
    return array[..., ::-1].copy() if channels == "bgr" else array
