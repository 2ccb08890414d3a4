"""Opens image files with Pillow: format detection, the pixel limit and error translation."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image

from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.files import PathLike
from mivolo_jax.vision import raw_files

MAX_PIXELS = 220_000_000

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_TIFF_MASK_BIT = 0b100  # in the NewSubfileType tag

# A path, or the contents of a file.
EncodedImage = PathLike | bytes | bytearray | memoryview


class _PixelLimitOverride:
    """Sets Pillow's process-wide pixel limit to `MAX_PIXELS` while any thread is in the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._previous_limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if self._reader_count == 0:
                self._previous_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            self._reader_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                Image.MAX_IMAGE_PIXELS = self._previous_limit


pixel_limit_override = _PixelLimitOverride()


def check_pixel_count(image: Image.Image) -> None:
    """Raise `DecompressionBombError` if `image` has more than `MAX_PIXELS` pixels.

    Pillow only warns at its limit, and raises only above twice the limit.
    """
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextlib.contextmanager
def translate_decode_errors(source_name: str) -> Iterator[None]:
    """Convert exceptions in the block to `UnreadableImage`, with `source_name` in the message."""
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(
            f"{source_name} exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it."
        ) from error
    except Image.UnidentifiedImageError as error:
        supported_formats = ", ".join([*_PILLOW_FORMATS, "HEIC"])
        raise UnreadableImage(
            f"{source_name} is not an image in a supported format ({supported_formats})."
        ) from error
    except Exception as error:  # Pillow's decoders raise arbitrary exceptions for corrupt data
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise UnreadableImage(f"{source_name} cannot be read: {cause}.") from error


@contextlib.contextmanager
def open_image(source: EncodedImage, source_name: str = "The image") -> Iterator[Image.Image]:
    """Yield a Pillow image whose header is parsed but whose pixels are not yet decoded.

    Args:
        source: A path, or the contents of a file.
        source_name: The name of `source` in error messages.

    Raises:
        UnreadableImage: If opening fails, or decoding fails inside the block.
    """
    with (
        translate_decode_errors(source_name),
        open_seekable_file(source) as file,
        open_with_pixel_limit(file) as image,
    ):
        yield image


@contextlib.contextmanager
def open_with_pixel_limit(file: IO[bytes]) -> Iterator[Image.Image]:
    """Yield the undecoded image in `file`, with `MAX_PIXELS` as Pillow's limit in the block."""
    with pixel_limit_override, contextlib.closing(parse_image_header(file)) as image:
        check_pixel_count(image)
        yield image


def open_seekable_file(source: EncodedImage) -> IO[bytes]:
    """Return a seekable binary file for `source`, which is a path or the contents of a file."""
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if os.path.isfile(source):
        return open(source, "rb")
    return io.BytesIO(Path(source).read_bytes())  # a pipe is not seekable


def parse_image_header(file: IO[bytes]) -> Image.Image:
    """Return a Pillow image that decodes the seekable `file` on demand."""
    raw_files.check_file_is_not_raw(file)
    file.seek(0)
    is_iso_media = file.read(8)[4:] == b"ftyp"  # the container format of HEIC
    file.seek(0)
    try:
        # Passing a file object avoids the Pillow bug described in `load_without_memory_map`.
        return Image.open(file, formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        if not is_iso_media:
            raise
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)


def load_without_memory_map(image: Any) -> None:
    """Decode `image`, unless it is decoded already.

    Pillow memory-maps a file whose `filename` is set, and then returns wrong pixels for an
    uncompressed, rotated TIFF. Clearing `filename` during the load prevents that.
    """
    if image.format != "TIFF":
        image.load()
        return
    filename, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = filename


def list_frame_indices(image: Any) -> list[int]:
    """Return the `seek` indices in `image`, without thumbnails, masks and depth maps."""
    # The additional images in an MPO (multi-picture JPEG) file are previews or depth maps.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if frame_count == 1:
        return [0]
    if image.format != "TIFF":
        # An animated PNG may start with a preview for programs that cannot play it.
        has_preview = getattr(image, "default_image", False)
        return list(range(1 if has_preview else 0, frame_count))
    page_indices = []
    for index in range(frame_count):
        image.seek(index)
        is_mask = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_MASK_BIT
        if not (is_mask or raw_files.is_thumbnail(image.tag_v2)):
            page_indices.append(index)
    return page_indices or [0]
