"""List files: text files with one input path per line."""

import codecs
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import IO

from mivolo_jax.errors import UserError

_MAX_LINE_LENGTH = 8192  # Twice Linux's limit on the length of a path.
_BYTE_ORDER_MARK = os.fsdecode(codecs.BOM_UTF8)
_QUOTES = "\"'"


def read_path_list(file: IO[bytes], list_name: str) -> Iterator[str]:
    """Lazily yield the paths in a list file, and close it.

    Blank lines are skipped. Spaces and quotes around a path are removed, unless they are part of an
    existing file's name. A path's bytes are preserved in any locale, as in a directory listing.

    Args:
        file: The list file, opened in binary mode.
        list_name: The list's name in error messages.

    Raises:
        UserError: If the file is not text, or has no path.
    """
    is_empty = True
    with io.TextIOWrapper(
        file, encoding=sys.getfilesystemencoding(), errors="surrogateescape"
    ) as text_file:
        lines = iter(functools.partial(text_file.readline, _MAX_LINE_LENGTH), "")
        for line_number, line in enumerate(lines, 1):
            if "\0" in line or len(line) == _MAX_LINE_LENGTH:
                problem = "a NUL byte" if "\0" in line else f"over {_MAX_LINE_LENGTH:,} characters"
                raise UserError(
                    f"{list_name} is not a list of paths: line {line_number} has {problem}. Save "
                    "it as UTF-8 text (not UTF-16) with one path per line; with find, omit -print0."
                )
            if path := _parse_line(line.removeprefix(_BYTE_ORDER_MARK).removesuffix("\n")):
                is_empty = False
                yield path
    if is_empty:
        raise UserError(f"{list_name} is empty. It must have one path per line.")


def _parse_line(line: str) -> str:
    path = line.strip()
    if len(path) > 1 and path[0] == path[-1] and path[0] in _QUOTES:
        path = path[1:-1]
    if path != line and os.path.lexists(line):
        return line
    return os.path.expanduser(path) if path.startswith("~/") else path
