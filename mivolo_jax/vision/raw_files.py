"""Recognizes camera raw files, of which Pillow would decode only an embedded preview.

The `ValueError` messages here complete "FILE cannot be read: ", in `translate_decode_errors`.
"""

import re
from collections.abc import Mapping
from typing import IO, Any

from PIL import ExifTags, Image, TiffImagePlugin

# Regular expressions for the first bytes of a file, by format name.
_RAW_SIGNATURES = {
    "CR2": rb"II\*\0....CR",
    "CR3": rb"....ftypcrx ",
    "CRW": rb"II....HEAPCCDR",
    "MRW": rb"\0MRM",
    "ORF": rb"IIR[OS]|MMOR",
    "RAF": rb"FUJIFILMCCD-RAW",
    "RW2": rb"IIU\0",
    "X3F": rb"FOVb",
}
# One named group per format, so that `match.lastgroup` is the format name.
_RAW_PATTERN = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), value) for name, value in _RAW_SIGNATURES.items()),
    re.DOTALL,
)
_PREFIX_BYTES = 16  # enough for every signature and for a BigTIFF header
_RAW_PHOTOMETRIC_INTERPRETATIONS = (32803, 34892)  # a colour filter array, and linear raw data
_REDUCED_RESOLUTION_BIT = 1  # in the NewSubfileType tag
_REDUCED_RESOLUTION_TYPE = 2  # in the older SubfileType tag
_EXPORT_HINT = "Export the full image as JPEG, PNG or a plain TIFF"


def is_thumbnail(tags: Mapping[int, Any]) -> bool:
    """Return whether the TIFF directory `tags` describes a reduced copy of another image."""
    if tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION_BIT:
        return True
    return tags.get(ExifTags.Base.SubfileType) == _REDUCED_RESOLUTION_TYPE


def check_file_is_not_raw(file: IO[bytes]) -> None:
    """Raise `ValueError` if the seekable `file` is a camera raw file. Moves the file position."""
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    if match := _RAW_PATTERN.match(prefix):
        raise ValueError(f"the file is a camera raw file ({match.lastgroup}). {_EXPORT_HINT}")
    if len(prefix) == _PREFIX_BYTES and prefix.startswith(tuple(TiffImagePlugin.PREFIXES)):
        is_big_tiff = b"+" in prefix[2:4]  # version 43, in either byte order
        tags = TiffImagePlugin.ImageFileDirectory_v2(prefix if is_big_tiff else prefix[:8])
        file.seek(tags.next)
        tags.load(file)
        _check_tags_are_not_raw(tags)


def check_image_is_not_raw(image: Image.Image) -> None:
    """Raise `ValueError` if `image` is from a raw file, or its current page is a thumbnail."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    _check_tags_are_not_raw(image.tag_v2)
    has_next_page = bool(image.tag_v2.next)
    if image.tell() == 0 and has_next_page and is_thumbnail(image.tag_v2):
        raise ValueError(
            "the current page is a thumbnail. Call image.seek() to select the full image, or pass "
            "the path of the file"
        )


def _check_tags_are_not_raw(tags: Mapping[int, Any]) -> None:
    if ExifTags.Base.DNGVersion in tags:
        raise ValueError(f"the file is a camera raw file (DNG). {_EXPORT_HINT}")
    if tags.get(ExifTags.Base.PhotometricInterpretation) in _RAW_PHOTOMETRIC_INTERPRETATIONS:
        raise ValueError(f"the file contains raw sensor data. {_EXPORT_HINT}")
    if is_thumbnail(tags) and ExifTags.Base.SubIFDs in tags:
        raise ValueError(
            "the first image is a thumbnail and the full image is in a TIFF subdirectory (SubIFD), "
            f"as in NEF, ARW and other camera raw files. {_EXPORT_HINT}"
        )
