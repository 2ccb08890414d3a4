"""A memory-efficient set of paths, which uses about ten bytes per path."""

import collections
import hashlib
import os

from mivolo_jax.checkpoint.paths import is_remote

# The first bytes of a path's digest select a bucket, and the bucket stores the remaining bytes.
_BUCKET_BYTES = 2
_STORED_BYTES = 8


def normalize_path(path: str, base_directory: str = "") -> str:
    """Join `base_directory` and `path`, and remove redundant components, without any disk access.

    A URL is unchanged. If `path` has ".." after a directory name, it is not simplified, because
    that directory could be a symbolic link.
    """
    if is_remote(path):
        return path
    is_absolute = path.startswith("/")
    joined_path = f"{base_directory}/{path}" if base_directory and not is_absolute else path
    has_inner_parent_reference = "/../" in path.lstrip("./")
    return joined_path if has_inner_parent_reference else os.path.normpath(joined_path)


def hash_path(path: str) -> bytes:
    """Return an 80-bit digest of `path` that is the same in every process and on every machine."""
    encoded_path = path.encode("utf-8", "surrogateescape")
    return hashlib.blake2b(encoded_path, digest_size=_BUCKET_BYTES + _STORED_BYTES).digest()


class PathSet:
    """A set that stores a digest of each path. A relative path equals its absolute form.

    Among ten million paths, the probability of any hash collision is below 1e-9.
    """

    def __init__(self) -> None:
        # The root directory is "/.", so that joining a path does not give a leading "//".
        self._working_directory = os.getcwd().rstrip("/") or "/."
        self._buckets: dict[bytes, bytearray] = collections.defaultdict(bytearray)

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values())) // _STORED_BYTES

    def add_if_new(self, path: str) -> bool:
        """Add `path`, and return whether it was absent."""
        digest = hash_path(normalize_path(path, self._working_directory))
        bucket, remainder = self._buckets[digest[:_BUCKET_BYTES]], digest[_BUCKET_BYTES:]
        if remainder in bucket:
            return False
        bucket += remainder
        return True
