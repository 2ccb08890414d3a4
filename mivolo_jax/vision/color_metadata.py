"""Selects the conversion to sRGB that an image's ICC profile or other colour metadata requires.

CICP (ITU-T H.273) identifies a colour space by integer code points, instead of by an ICC profile.
The `ValueError` messages here complete "FILE cannot be read: ", in `translate_decode_errors`.
"""

import functools
import io
import struct
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mivolo_jax.vision import color_spaces
from mivolo_jax.vision.color_spaces import SRGB, ColorSpace

# Maps an image of any 8-bit mode to an sRGB image of mode "RGB". Transparency is dropped.
ColorTransform = Callable[[Image.Image], Image.Image]

_CICP_KEY = "nclx_profile"  # where pillow-heif stores the H.273 code points in `Image.info`
_ICC_COLOR_SPACES = {"RGB": b"RGB ", "L": b"GRAY", "CMYK": b"CMYK"}  # by Pillow mode
_ICC_HEADER_BYTES = 128
_ICC_COLOR_SPACE_FIELD = slice(16, 20)  # within the header
_ICC_TAG_COUNT = struct.Struct(">I")  # follows the header
_ICC_TAG_ENTRY = struct.Struct(">4sII")  # the tag's signature, offset and size
_PNG_SIGNATURE_BYTES = 8
# The sRGB profiles of different vendors round their primaries and curves differently.
_SRGB_TOLERANCE_LEVELS = 2  # out of 255
_SRGB_CHROMATICITY_TOLERANCE = 0.005
_SRGB_PNG_GAMMA_RANGE = (0.44, 0.47)  # encoders write 1 / 2.2 to approximate the sRGB curve
_EXIF_INTEROP_ADOBE_RGB = "R03"  # a value of the InteropIndex tag
_EXIF_COLOR_SPACE_SRGB = 1  # a value of the ColorSpace tag


def find_color_transform(image: Image.Image) -> ColorTransform | None:
    """Return the conversion of `image` to sRGB, or None if it is sRGB or declares no colour space.

    Call this before `image.load()`, which closes the file that PNG and AVIF tags are read from.

    Raises:
        ValueError: If the declared colour space is not supported.
    """
    _read_cicp_into_info(image)
    info = image.info
    if cicp := info.get(_CICP_KEY):
        color_space = color_spaces.parse_cicp(
            cicp["color_primaries"], cicp["transfer_characteristics"]
        )
    elif profile := info.get("icc_profile"):
        return find_icc_transform(profile, image.mode)
    elif "srgb" not in info and ("gamma" in info or "chromaticity" in info):
        color_space = _parse_png_color_space(info)
    else:
        color_space = color_spaces.ADOBE_RGB if _has_exif_adobe_rgb_tag(image) else SRGB
    return _make_color_space_transform(color_space)


def _make_color_space_transform(color_space: ColorSpace) -> ColorTransform | None:
    def convert_image(image: Image.Image) -> Image.Image:
        pixels = np.asarray(image.convert("RGB"))
        return Image.fromarray(color_spaces.convert_to_srgb(pixels, color_space))

    return None if color_space == SRGB else convert_image


def find_icc_transform(profile: bytes, mode: str) -> ColorTransform | None:
    """Return the conversion to sRGB of an image with the ICC `profile` and the Pillow `mode`.

    Returns:
        None if `profile` is equivalent to sRGB. Also None if it is corrupt or its colour space
        does not match `mode`, because image viewers ignore such a profile.
    """
    if mode != "CMYK":
        mode = "RGB" if mode in ("P", "PA") else Image.getmodebase(mode)
    if profile[_ICC_COLOR_SPACE_FIELD] != _ICC_COLOR_SPACES[mode]:
        return None
    return _build_icc_transform(profile, mode)


@functools.lru_cache(32)
def _build_icc_transform(profile: bytes, mode: str) -> ColorTransform | None:
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    if (color_space := _find_icc_hdr_color_space(profile)) is not None:
        return _make_color_space_transform(color_space)

    def convert_image(image: Image.Image) -> Image.Image:
        return transform.apply(image if image.mode == mode else image.convert(mode))

    if mode != "CMYK" and _is_identity(convert_image, mode):
        return None
    return convert_image


def _is_identity(transform: ColorTransform, mode: str) -> bool:
    """Return whether `transform` preserves a grey ramp and a grid of colours in `mode`."""
    greys = np.repeat(np.arange(256)[:, None], 3, axis=1)
    # Near 0, a channel amplifies the rounding errors of the other two, so the grid starts at 40.
    colors = 40 + 40 * np.indices((6, 6, 6)).reshape(3, -1).T
    pixels = np.concatenate([greys, colors])[None].astype(np.uint8)
    test_image = Image.fromarray(pixels).convert(mode)
    error = np.asarray(transform(test_image), int) - np.asarray(test_image.convert("RGB"))
    return bool(np.abs(error).max() <= _SRGB_TOLERANCE_LEVELS)


def _find_icc_hdr_color_space(profile: bytes) -> ColorSpace | None:
    """Return the HDR colour space in the `cicp` tag of `profile`, which `ImageCms` ignores."""
    (tag_count,) = _ICC_TAG_COUNT.unpack_from(profile, _ICC_HEADER_BYTES)
    table_start = _ICC_HEADER_BYTES + _ICC_TAG_COUNT.size
    tag_table = profile[table_start : table_start + tag_count * _ICC_TAG_ENTRY.size]
    for signature, offset, _ in _ICC_TAG_ENTRY.iter_unpack(tag_table):
        if signature == b"cicp":
            primaries, transfer = struct.unpack_from("8xBB", profile, offset)
            if transfer in color_spaces.CICP_HDR_TRANSFERS:
                return color_spaces.parse_cicp(primaries, transfer)
    return None


def _read_cicp_into_info(image: Image.Image) -> None:
    """Add the H.273 code points of a PNG or AVIF file, which Pillow discards, to `image.info`."""
    file = getattr(image, "fp", None)
    if image.format not in ("PNG", "AVIF") or file is None or _CICP_KEY in image.info:
        return
    position = file.tell()
    cicp = _read_png_cicp(file) if image.format == "PNG" else _read_avif_cicp(file)
    file.seek(position)
    if cicp:
        image.info[_CICP_KEY] = cicp


def _read_png_cicp(file: IO[bytes]) -> dict[str, int] | None:
    file.seek(_PNG_SIGNATURE_BYTES)
    while len(chunk_header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", chunk_header)
        if chunk_type == b"IDAT":  # the pixel data, which follows all colour metadata
            break
        if chunk_type == b"cICP":
            primaries, transfer, matrix, is_full_range = file.read(4)
            if not is_full_range:
                raise ValueError(
                    "the cICP chunk declares limited-range RGB. Export the file as sRGB"
                )
            return {
                "color_primaries": primaries,
                "transfer_characteristics": transfer,
                "matrix_coefficients": matrix,
                "full_range_flag": is_full_range,
            }
        file.seek(length + 4, io.SEEK_CUR)  # skip the chunk's data and checksum
    return None


def _read_avif_cicp(file: IO[bytes]) -> dict[str, int] | None:
    from pillow_heif import HeifFile  # parses the container, though it cannot decode AV1

    return HeifFile(file).info.get(_CICP_KEY)


def _parse_png_color_space(info: dict[Any, Any]) -> ColorSpace:
    """Return the colour space of the gAMA and cHRM chunks in `info`, ignoring zero values."""
    color_space = SRGB
    gamma = info.get("gamma")
    min_gamma, max_gamma = _SRGB_PNG_GAMMA_RANGE
    if isinstance(gamma, float) and gamma > 0 and not min_gamma <= gamma <= max_gamma:
        color_space = color_space._replace(transfer=1 / gamma)
    chromaticities = info.get("chromaticity")
    if isinstance(chromaticities, tuple) and all(chromaticities[:2]):  # a non-zero white point
        error = np.abs(np.subtract(chromaticities, SRGB.chromaticities)).max()
        if error > _SRGB_CHROMATICITY_TOLERANCE:
            color_space = color_space._replace(chromaticities=chromaticities)
    return color_space


def _has_exif_adobe_rgb_tag(image: Image.Image) -> bool:
    """Return whether EXIF declares Adobe RGB, as cameras do instead of embedding a profile."""
    if f"{_EXIF_INTEROP_ADOBE_RGB}\0".encode() not in (image.info.get("exif") or b""):
        return False  # fast path: most files need no EXIF parsing
    exif = image.getexif()
    camera_tags = exif.get_ifd(ExifTags.IFD.Exif)
    # An editor that converts to sRGB updates ColorSpace, but may leave a stale InteropIndex.
    is_srgb = camera_tags.get(ExifTags.Base.ColorSpace) == _EXIF_COLOR_SPACE_SRGB
    if is_srgb or ExifTags.IFD.Interop not in camera_tags:
        return False
    interop_index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
    return interop_index == _EXIF_INTEROP_ADOBE_RGB
