"""Reading a UTF-8 file, and reporting the format of a file that is not text."""

import io
import re

from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
WORKBOOK_HINT = "Save the sheet as CSV UTF-8"

_EXPORT_HINT = "Export the table as a UTF-8 CSV file"
_UNPACK_HINT = "Unpack it, and pass the CSV file"
# Each entry is (pattern for the first bytes, format name, hint). Used only for error messages.
_BINARY_FORMATS = [
    (
        rb"PK\x03\x04.*(\[Content_Types\]\.xml|xl/|docProps/|opendocument\.spreadsheet|\.iwa)",
        "an Excel or other spreadsheet workbook",
        WORKBOOK_HINT,
    ),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook or another Office file", WORKBOOK_HINT),
    (rb"PK\x03\x04.{26}[^\0]*\.npy", "a NumPy archive", _EXPORT_HINT),
    (rb"PK\x03\x04", "a ZIP archive or a workbook", f"{_UNPACK_HINT}, or save it as CSV UTF-8"),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK_HINT),
    (rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar", "an archive", _UNPACK_HINT),
    (rb"PAR1", "a Parquet file", _EXPORT_HINT),
    (rb"ARROW1", "an Arrow or Feather file", _EXPORT_HINT),
    (rb"SQLite format", "an SQLite database", _EXPORT_HINT),
    (rb"MATLAB", "a MATLAB file", _EXPORT_HINT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT_HINT),
    (rb"\x93NUMPY", "a NumPy array", _EXPORT_HINT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT_HINT),
    (rb"\$FL[23]", "an SPSS file", _EXPORT_HINT),
    (rb"<stata_dta>", "a Stata file", _EXPORT_HINT),
    (rb"%PDF", "a PDF document", _EXPORT_HINT),
    (
        rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF|.{4}ftyp",
        "an image or a video",
        "Pass a CSV file",
    ),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text", "Save it as CSV UTF-8"),
    (rb".*\0", "a binary file (it has NUL bytes)", _EXPORT_HINT),
]


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file.

    Args:
        path: The file.

    Returns:
        Its contents, without a byte order mark and with "\\n" for every line ending.

    Raises:
        UserError: The file is not UTF-8 text. The message names its format if that is known.
    """
    with open(path, "rb") as file:
        first_bytes = file.peek()
        if b"\0" in first_bytes:  # NUL is valid UTF-8, so decoding would not fail
            _reject_binary_format(path, first_bytes)
        try:
            return io.TextIOWrapper(file, encoding="utf-8-sig").read()
        except UnicodeDecodeError as error:
            _reject_binary_format(path, first_bytes)
            raise UserError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from error


def _reject_binary_format(path: PathLike, first_bytes: bytes) -> None:
    """Raise a `UserError` if `first_bytes` of the file `path` match one of `_BINARY_FORMATS`."""
    for pattern, format_name, hint in _BINARY_FORMATS:
        if re.match(pattern, first_bytes, re.DOTALL):
            raise UserError(f"{path} is {format_name}, not UTF-8 text. {hint}.")
