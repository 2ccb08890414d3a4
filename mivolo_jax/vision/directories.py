"""Recursive directory listing that also reports the files that it does not select."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mivolo_jax.files import PathLike
from mivolo_jax.vision.images import IMAGE_SUFFIXES

_SYSTEM_FILE_NAMES = ("__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini")
_MACOS_METADATA_PREFIX = "._"


class DirectoryListing(NamedTuple):
    """The result of `list_directory`.

    Attributes:
        matching_paths: The files that have a requested suffix and are not hidden.
        other_paths: All other files, and the hidden directories, which are not searched.
    """

    matching_paths: list[Path]
    other_paths: list[Path]


def list_directory(
    directory: PathLike, suffixes: Iterable[str] = IMAGE_SUFFIXES
) -> DirectoryListing:
    """List a directory recursively, following symbolic links and visiting each directory once.

    Args:
        directory: The root directory.
        suffixes: The file name suffixes to select, in lower case. File names match in any case.

    Returns:
        The paths, sorted by name within each directory. Metadata files that operating systems
        create, such as `.DS_Store`, are in neither list.

    Raises:
        OSError: If a directory cannot be read.
    """
    listing = DirectoryListing([], [])
    for path, is_match in walk_directory(directory, suffixes):
        paths = listing.matching_paths if is_match else listing.other_paths
        paths.append(Path(path))
    return listing


def walk_directory(directory: PathLike, suffixes: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Lazily yield (path, is_match) for each path that `list_directory` would return."""
    suffixes = tuple(suffixes)
    visited_directories = set()
    entries = os.walk(directory, onerror=_raise_error, followlinks=True)
    for parent, subdirectory_names, file_names in entries:
        real_parent = os.path.realpath(parent)
        if real_parent in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_parent)
        hidden_names = [name for name in subdirectory_names if name.startswith(".")]
        # `os.walk` descends only into the names that remain in this list.
        subdirectory_names[:] = sorted(
            set(subdirectory_names) - {*hidden_names, *_SYSTEM_FILE_NAMES}
        )
        # Normalize `parent`, and omit a leading "./".
        prefix = "" if Path(parent) == Path() else os.fspath(Path(parent))
        for name in sorted(file_names + hidden_names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield os.path.join(prefix, name), True
            elif name not in _SYSTEM_FILE_NAMES and not name.startswith(_MACOS_METADATA_PREFIX):
                yield os.path.join(prefix, name), False


def _raise_error(error: OSError) -> None:
    raise error
