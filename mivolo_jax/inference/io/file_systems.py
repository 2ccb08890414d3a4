"""Access to local paths and bucket URLs through one interface."""

import os
from typing import IO, Any

from mivolo_jax.checkpoint.paths import is_remote
from mivolo_jax.errors import UserError


def get_file_system(location: str) -> tuple[Any, str]:
    """Return the fsspec file system of a local path or a URL, and the path within it.

    Raises:
        UserError: If the URL's protocol is unknown, or its package is not installed.
    """
    import fsspec  # Slow to import, and most predictions do not need it.

    if not is_remote(location):
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(location))
    try:
        # Other processes write to the same directory, so a cached listing would be stale.
        return fsspec.url_to_fs(location, use_listings_cache=False)
    except (ValueError, ImportError) as error:
        raise UserError(
            f"Cannot access {location}: {error}. Use a local path or a gs:// URL."
        ) from error


def open_binary_file(location: str) -> IO[bytes]:
    """Open the local path or URL `location` for reading."""
    if not is_remote(location):
        return open(location, "rb")
    file_system, path = get_file_system(location)
    return file_system.open(path, "rb")
