"""Decodes ordinary JPEG files with simplejpeg, directly into the output array.

Pillow gives the same pixels, since both use libjpeg-turbo, but it decodes into a buffer of four
bytes per pixel that must then be copied. Pillow decodes all other JPEG files.
`cv2.imdecode` is unsuitable: for corrupt data it prints to standard error and returns an image.
"""

import struct
from typing import IO, Any

import numpy as np
from PIL import Image

from mivolo_jax.vision.color_metadata import find_color_transform
from mivolo_jax.vision.image_files import MAX_PIXELS
from mivolo_jax.vision.orientation import UPRIGHT, apply_orientation, get_exif_orientation
from mivolo_jax.vision.rgb_conversion import limit_concurrent_decoding

_START_OF_IMAGE = b"\xff\xd8"
_SEGMENT_MARKERS = range(0xFFC0, 0xFFFF)
_START_OF_SCAN = 0xFFDA
_START_OF_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_APP1, _APP2 = 0xFFE1, 0xFFE2  # the markers of metadata segments
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_ICC_PREFIX = b"ICC_PROFILE\0"  # followed by the fragment's number and the fragment count
_MARKER_BYTES = 2
_SEGMENT_HEADER = struct.Struct(">HH")  # the marker, and the length without the marker
_FRAME_HEADER = struct.Struct(">BHHB")  # bits per sample, height, width and channel count
_PILLOW_MODES = {1: "L", 3: "RGB"}  # by channel count


def decode_srgb_jpeg(file: IO[bytes]) -> np.ndarray | None:
    """Decode `file` if it is a valid 8-bit JPEG that needs no colour conversion.

    Args:
        file: A seekable file at position 0. Its position afterwards is unspecified.

    Returns:
        Upright RGB uint8 [height, width, 3], or None for any other content.
    """
    if file.read(2) != _START_OF_IMAGE:
        return None
    file.seek(0)
    data = file.read()
    try:
        pixel_count, mode, info = _parse_header(data)
    except (ValueError, struct.error):
        return None

    orientation = UPRIGHT
    if info:
        metadata_image = Image.new(mode, (0, 0))  # for Pillow's EXIF and ICC parsers
        metadata_image.info = info
        try:
            orientation = get_exif_orientation(metadata_image)
        except (SyntaxError, struct.error):  # fall back to Pillow, which tolerates corrupt EXIF
            return None
        if find_color_transform(metadata_image):
            return None
    from simplejpeg import decode_jpeg  # imported lazily: inference on arrays does not need it

    with limit_concurrent_decoding(pixel_count):
        try:
            pixels = decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, strict=True)
        except ValueError:  # fall back to Pillow, which tolerates recoverable errors
            return None
        return apply_orientation(pixels, orientation)


def _parse_header(data: bytes) -> tuple[int, str, dict[Any, Any]]:
    """Return the pixel count, Pillow mode and Pillow `info` of the JPEG file `data`.

    Raises:
        ValueError: If the header is malformed, or has an unsupported frame type.
        struct.error: If the header is truncated.
    """
    bit_depth = height = width = channel_count = 0
    info: dict[Any, Any] = {}
    icc_fragments = []
    marker = 0
    end = len(_START_OF_IMAGE)
    while marker != _START_OF_SCAN:
        marker, length = _SEGMENT_HEADER.unpack_from(data, end)
        if marker not in _SEGMENT_MARKERS or length < 2:  # `length` includes its own two bytes
            raise ValueError("a segment header is invalid")
        start = end + _SEGMENT_HEADER.size  # data[start:end] becomes the segment's payload
        end += _MARKER_BYTES + length
        if marker in _START_OF_FRAME_MARKERS:
            bit_depth, height, width, channel_count = _FRAME_HEADER.unpack_from(data, start)
        elif marker == _APP1 and data.startswith(_EXIF_PREFIX, start):
            info["exif"] = info.get("exif", _EXIF_PREFIX) + data[start + len(_EXIF_PREFIX) : end]
        elif marker == _APP1 and data.startswith(_XMP_PREFIX, start):
            info["xmp"] = data[start + len(_XMP_PREFIX) : end]
        elif marker == _APP2 and data.startswith(_ICC_PREFIX, start):
            icc_fragments.append(data[start + len(_ICC_PREFIX) : end])
    pixel_count = height * width
    if bit_depth != 8 or channel_count not in _PILLOW_MODES or not 0 < pixel_count <= MAX_PIXELS:
        raise ValueError("the frame type or size is unsupported")
    if icc_fragments:
        # Sorting orders the fragments by their first byte, which is the fragment's number.
        info["icc_profile"] = b"".join(fragment[2:] for fragment in sorted(icc_fragments))
    return pixel_count, _PILLOW_MODES[channel_count], info
