"""NumPy arrays and a lock that a process shares with its worker processes."""

import ctypes
import fcntl
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

Arrays = dict[str, np.ndarray]
ArrayLayout = Mapping[str, tuple[tuple[int, ...], Any]]  # (shape, dtype) by array name

_ALIGNMENT_BYTES = 64
_MFD_CLOEXEC = 1  # from sys/mman.h


def allocate_arrays(layout: ArrayLayout) -> Arrays:
    """Return uninitialized arrays with `layout`, in this process's private memory."""
    return {name: np.empty(shape, dtype) for name, (shape, dtype) in layout.items()}


def _compute_aligned_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """Return the smallest multiple of `_ALIGNMENT_BYTES` that exceeds the size of an array."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    return (byte_count // _ALIGNMENT_BYTES + 1) * _ALIGNMENT_BYTES


def compute_layout_bytes(layout: ArrayLayout) -> int:
    """Return the size in bytes of a shared file that holds arrays with `layout`."""
    byte_count = sum(_compute_aligned_bytes(shape, dtype) for shape, dtype in layout.values())
    return byte_count or _ALIGNMENT_BYTES  # an empty file cannot be mapped


def create_shared_file(layout: ArrayLayout) -> IO[bytes]:
    """Return an anonymous file for arrays with `layout`, which is freed even after SIGKILL.

    On Linux the file is a memfd, so it is not limited by the size of /dev/shm (64 MB in Docker).
    """
    file: IO[bytes]
    if sys.platform == "linux":
        # Many Python distributions are built without `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"mivolo_jax", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        file = open(descriptor, "r+b")  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        file.truncate(compute_layout_bytes(layout))
    except OSError:
        file.close()
        raise
    return file


def map_arrays(file_descriptor: int, layout: ArrayLayout) -> Arrays:
    """Return arrays with `layout`, backed by `file_descriptor` from `create_shared_file`."""
    memory = mmap.mmap(file_descriptor, compute_layout_bytes(layout))
    arrays = {}
    offset_bytes = 0
    for name, (shape, dtype) in layout.items():
        arrays[name] = np.ndarray(shape, dtype, memory, offset_bytes)
        offset_bytes += _compute_aligned_bytes(shape, dtype)
    return arrays


class ProcessLock:
    """A lock among the processes that have `file_descriptor` open. It does not exclude threads."""

    def __init__(self, file_descriptor: int) -> None:
        self._file_descriptor = file_descriptor

    def __enter__(self) -> None:
        fcntl.lockf(self._file_descriptor, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        fcntl.lockf(self._file_descriptor, fcntl.LOCK_UN)
