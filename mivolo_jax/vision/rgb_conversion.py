"""Converts a Pillow image of any mode, colour space and orientation to upright sRGB uint8."""

import contextlib
import threading
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from mivolo_jax.vision.color_metadata import ColorTransform, find_color_transform
from mivolo_jax.vision.image_files import check_pixel_count, load_without_memory_map
from mivolo_jax.vision.orientation import UPRIGHT, allocate_upright, get_exif_orientation

_STRIP_PIXEL_COUNT = 2**22  # conversion in strips of this size bounds the temporary memory
_LARGE_IMAGE_PIXEL_COUNT = 2**25
_large_image_lock: contextlib.AbstractContextManager[Any] = threading.Lock()

_TIFF_WHITE_IS_ZERO = 0  # a value of the PhotometricInterpretation tag


def set_large_image_lock(lock: contextlib.AbstractContextManager[Any]) -> None:
    """Serialize the decoding of very large images with `lock`, which worker processes share."""
    global _large_image_lock
    _large_image_lock = lock


def limit_concurrent_decoding(pixel_count: int) -> contextlib.AbstractContextManager[Any]:
    """Return a shared lock if `pixel_count` is large, and otherwise a no-op context manager.

    The lock bounds peak memory, because decoding needs temporary buffers of 4 bytes per pixel.
    """
    is_large = pixel_count > _LARGE_IMAGE_PIXEL_COUNT
    return _large_image_lock if is_large else contextlib.nullcontext()


def decode_to_rgb(image: Image.Image) -> np.ndarray:
    """Decode the current frame of `image` to upright sRGB uint8 [height, width, 3].

    Transparent pixels become white, and greyscale with more than 8 bits is rescaled to 0..255.
    """
    check_pixel_count(image)
    pixel_count = image.width * image.height
    transform = find_color_transform(image)
    with limit_concurrent_decoding(pixel_count):
        load_without_memory_map(image)  # for a TIFF, this applies and removes the orientation tag
        orientation = get_exif_orientation(image)
        if orientation == UPRIGHT and image.mode == "RGB" and pixel_count <= _STRIP_PIXEL_COUNT:
            return convert_to_rgb_array(image, transform)

        if image.mode.startswith(("I", "F")):  # 16-bit or 32-bit greyscale
            image = Image.fromarray(_rescale_to_uint8(image))
        output, output_in_file_order = allocate_upright(image.height, image.width, orientation)
        strip_height = max(_STRIP_PIXEL_COUNT // image.width, 1)
        for top in range(0, image.height, strip_height):
            bottom = min(top + strip_height, image.height)
            strip = image.crop((0, top, image.width, bottom))
            output_in_file_order[top:bottom] = convert_to_rgb_array(strip, transform)
        return output


def convert_to_rgb_array(image: Image.Image, transform: ColorTransform | None) -> np.ndarray:
    """Apply `transform` to the 8-bit `image`, composite onto white, and return read-only RGB."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if transform:
            image = Image.merge("RGBA", (*transform(image).split(), image.getchannel("A")))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    elif transform:
        image = transform(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _rescale_to_uint8(image: Image.Image) -> np.ndarray:
    """Map the 0.1th and 99.9th percentiles to 0 and 255.

    Radiometric thermal images use a small part of their range, and contain dead and hot pixels.
    """
    values = np.array(image, np.float32)
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        values *= -1  # Pillow inverts such images only up to 8 bits
    low, high = np.nanpercentile(values, [0.1, 99.9])
    values -= low
    values *= 255 / ((high - low) or 1)
    np.nan_to_num(values, copy=False)
    return values.clip(0, 255, out=values).round().astype(np.uint8)
