"""Staging directories, which hold an output until it is complete, and removal of abandoned ones.

A process holds an `flock` on a file in its staging directory. The kernel releases the lock if the
process is killed, so an unlocked directory is abandoned.

On some cluster file systems, a lock is visible only on the machine that took it. The directory name
therefore includes a machine ID, and a directory from another machine is deleted only after it has
been unmodified for 24 hours.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_NAME_PATTERN = re.compile(r"\.partial-(?P<machine_id>[0-9a-f]{12})-\w{8}")
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_OTHER_MACHINE_TIMEOUT_SECONDS = 24 * 3600
# Scanning the parent at every write would make writing n files take O(n²) time. After a scan of
# n entries, the next n // _SCANNED_ENTRIES_PER_WRITE writes therefore skip the scan.
_SCANNED_ENTRIES_PER_WRITE = 64
_writes_until_scan: dict[Path, int] = {}  # by parent directory


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it after the block.

    Staging directories that killed processes left in `parent` are deleted first. The new directory
    contains only its lock file, which has the same name as the directory.
    """
    _remove_abandoned_directories_if_due(parent)
    while True:
        directory = Path(tempfile.mkdtemp(prefix=f".partial-{_get_machine_id()}-", dir=parent))
        try:
            lock_descriptor = _acquire_lock(directory, ignore_unsupported=True)
            break
        except (BlockingIOError, FileNotFoundError):
            pass  # another process found the directory before it was locked, and is deleting it
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    try:
        yield directory
    finally:
        _remove_locked_directory(directory, lock_descriptor)


def _remove_abandoned_directories_if_due(parent: Path) -> None:
    remaining_write_count = _writes_until_scan.pop(parent, 0)
    if remaining_write_count:
        _writes_until_scan[parent] = remaining_write_count - 1
        return
    entry_count = _remove_abandoned_directories(parent)
    if entry_count >= _SCANNED_ENTRIES_PER_WRITE:
        _writes_until_scan[parent] = entry_count // _SCANNED_ENTRIES_PER_WRITE


@functools.cache
def _get_machine_id() -> str:
    """Return a hash of the kernel's boot ID, or of the host name if there is no boot ID.

    The boot ID is preferred because containers on one kernel share locks but not host names.
    """
    identity = _BOOT_ID_PATH.read_text() if _BOOT_ID_PATH.exists() else socket.gethostname()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _acquire_lock(directory: Path, ignore_unsupported: bool = False) -> int:
    """Lock the staging `directory`, and return the descriptor that holds the lock.

    Args:
        directory: The staging directory. Its lock file is created if it is missing.
        ignore_unsupported: Whether to succeed if the file system does not support `flock`.

    Raises:
        BlockingIOError: If the lock is held.
        FileNotFoundError: If the directory was deleted.
    """
    lock_path = directory / directory.name
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError) or not ignore_unsupported:
                raise
        # A previous owner deletes the lock file before releasing the lock, so verify that the
        # locked file is still the one at `lock_path`.
        if not os.path.samestat(os.fstat(descriptor), lock_path.stat()):
            raise FileNotFoundError(lock_path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _remove_locked_directory(directory: Path, lock_descriptor: int) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    os.close(lock_descriptor)
    with contextlib.suppress(OSError):
        directory.rmdir()  # NFS keeps a deleted file in its directory until the file is closed


def _remove_abandoned_directories(parent: Path) -> int:
    """Delete abandoned staging directories in `parent`, and return how many entries it had."""
    entry_count = 0
    with contextlib.suppress(PermissionError), os.scandir(parent) as entries:
        for entry in entries:
            entry_count += 1
            match = _NAME_PATTERN.fullmatch(entry.name)
            if match is None or not entry.is_dir(follow_symlinks=False):
                continue
            directory = Path(entry.path)
            with contextlib.suppress(OSError):  # in use, deleted, or owned by another user
                if match["machine_id"] == _get_machine_id() or _is_expired(directory):
                    _remove_locked_directory(directory, _acquire_lock(directory))
    return entry_count


def _is_expired(directory: Path) -> bool:
    deadline = time.time() - _OTHER_MACHINE_TIMEOUT_SECONDS
    paths = itertools.chain([directory], directory.rglob("*"))
    return all(path.lstat().st_mtime < deadline for path in paths)
