"""Local and remote paths, and the small JSON and NumPy files in a run directory."""

import io
import json
import os
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from etils import epath

from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, write_atomically, write_json

# zipfile raises OSError and RuntimeError for some corrupt headers.
_ARCHIVE_ERRORS = (ValueError, TypeError, EOFError, OSError, RuntimeError, BadZipFile, zlib.error)


def is_remote(path: PathLike) -> bool:
    """Return whether `path` is a URL, such as `gs://bucket/run`."""
    return "://" in os.fspath(path)


def discard_cached_listings(path: PathLike) -> None:
    """Clear the listing cache for `path`, so that writes by other processes become visible.

    gcsfs caches directory listings with no expiry, and also uses them for `exists`. Its
    invalidation of one path leaves the subdirectories cached, so this clears the whole cache.
    """
    epath.backend.fsspec_backend.fs(path).invalidate_cache()


def resolve_path(path: PathLike) -> epath.Path:
    """Return `path` as an absolute path or a URL. Orbax rejects relative paths.

    For a URL, this also calls `discard_cached_listings`.
    """
    if is_remote(path):
        discard_cached_listings(path)
        return epath.Path(path)
    return epath.Path(os.path.abspath(os.path.expanduser(path)))


def write_json_file(path: epath.Path, data: Any) -> None:
    """Atomically write `data` as JSON to the local or remote file `path`."""
    if is_remote(path):  # a write to an object store is already atomic
        path.write_text(json.dumps(data, indent=2))
    else:
        write_json(path, data)


def write_arrays(path: epath.Path, arrays: dict[str, Any]) -> None:
    """Atomically write `arrays`, by name, to the local or remote `.npz` file `path`."""
    if is_remote(path):
        with path.open("wb") as remote_file:
            np.savez(remote_file, **arrays)
    else:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)


def read_arrays(path: epath.Path | Path, hint: str) -> dict[str, np.ndarray]:
    """Return the arrays in a local or remote `.npz` file, without unpickling anything.

    Args:
        path: The `.npz` file to read.
        hint: Advice to append to the error message if the file is not a valid archive.
    """
    content = io.BytesIO(path.read_bytes())
    try:
        with np.load(content, allow_pickle=False) as archive:
            return dict(archive)
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is not a valid .npz file ({error}). {hint}") from error
