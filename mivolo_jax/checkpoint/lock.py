"""A lock that allows one active writer per directory, and expires if that writer is killed.

The kernel releases an `flock` when its owner exits. Buckets have no `flock`, and on some cluster
file systems it applies to one machine only, so the owner also renews a lease: a small file whose
content changes every few seconds. A lease that stops changing has expired.
"""

import contextlib
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from typing import Self

import fsspec

from mivolo_jax.checkpoint.paths import is_remote, resolve_path
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike

log = logging.getLogger(__name__)

RENEWAL_INTERVAL_SECONDS = 4.0
_MISSED_RENEWALS_UNTIL_EXPIRY = 8
_REVOKED_LEASE = "revoked"


class DirectoryLock:
    """An exclusive lock, held from `acquire` until `close`.

    Args:
        directory: The local path or URL in which the lock's files are kept.
        description: The resource that the lock protects, as it appears in error messages.
        hint: Advice to append to the error message if another process holds the lock.
    """

    def __init__(self, directory: PathLike, description: str, hint: str) -> None:
        self._description = description
        self._hint = hint
        self._local_directory = None if is_remote(directory) else resolve_path(directory)
        lease_url = os.path.join(self._local_directory or directory, ".lease")
        self._file_system, self._lease_path = fsspec.url_to_fs(lease_url)
        self._owner_id = f"{socket.gethostname()} process {os.getpid()} {uuid.uuid4().hex}"
        self._closed_event = threading.Event()
        self._is_lease_lost = False

    def acquire(self) -> Self:
        """Acquire the lock and return `self`, or raise `UserError` if another process holds it."""
        with contextlib.ExitStack() as resources:
            has_flock = self._acquire_flock(fcntl.LOCK_EX, resources)
            self._wait_for_previous_owner(has_flock)
            self._write_lease(renewal_count=0)
            if not has_flock:  # of two runs that start simultaneously, the later write wins
                time.sleep(RENEWAL_INTERVAL_SECONDS / 4)
                if not self._owns_lease():
                    raise self._make_conflict_error()
            self._resources = resources.pop_all()
        self._renewal_thread = threading.Thread(target=self._renew_until_closed, daemon=True)
        self._renewal_thread.start()
        return self

    def check_released(self) -> None:
        """Raise `UserError` if a running process holds the lock, and revoke an expired lease.

        This method does not acquire the lock, so several processes can call it concurrently.
        """
        with contextlib.ExitStack() as resources:
            has_flock = self._acquire_flock(fcntl.LOCK_SH, resources)
            had_lease = self._wait_for_previous_owner(has_flock)
            if had_lease:
                self._file_system.pipe_file(self._lease_path, _REVOKED_LEASE.encode())

    def check_ownership(self, refresh: bool = False) -> None:
        """Raise `UserError` if another run acquired the lease while this one was suspended.

        Args:
            refresh: Whether to read the lease now, instead of relying on the last renewal.
        """
        if refresh:
            self._update_ownership()
        if self._is_lease_lost:
            raise UserError(
                f"Another run has acquired the lock on {self._description}, so this run stops."
            )

    def close(self) -> None:
        """Release the lock."""
        self._closed_event.set()
        self._renewal_thread.join()
        with self._resources, contextlib.suppress(OSError):
            if self._owns_lease():
                self._file_system.rm_file(self._lease_path)

    def _acquire_flock(self, operation: int, resources: contextlib.ExitStack) -> bool:
        """Acquire the `flock` and return True, or return False if the file system lacks `flock`."""
        directory = self._local_directory
        if directory is None:
            return False
        os.makedirs(directory, exist_ok=True)
        descriptor = os.open(os.path.join(directory, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._make_conflict_error() from None
        except OSError:  # for example, Lustre mounted without locks
            return False
        return True

    def _wait_for_previous_owner(self, has_flock: bool) -> bool:
        """Wait for any existing lease to expire, and return whether there was one."""
        lease = self._read_lease()
        if not lease or lease == _REVOKED_LEASE:
            return False
        # If the previous owner ran on this machine, acquiring the flock proves that it has exited.
        owner_hostname = lease.split()[0]
        if not (has_flock and owner_hostname == socket.gethostname()):
            self._wait_for_lease_expiry(lease)
        return True

    def _wait_for_lease_expiry(self, initial_lease: str) -> None:
        timeout_seconds = _MISSED_RENEWALS_UNTIL_EXPIRY * RENEWAL_INTERVAL_SECONDS
        log.info(
            "Waiting up to %.0f s for the previous run's lease on %s to expire",
            timeout_seconds,
            self._description,
        )
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 4)
            lease = self._read_lease()
            if lease in (None, _REVOKED_LEASE):
                return
            if lease != initial_lease:
                raise self._make_conflict_error()

    def _renew_until_closed(self) -> None:
        renewal_count = 0
        while not (self._closed_event.wait(RENEWAL_INTERVAL_SECONDS) or self._is_lease_lost):
            renewal_count += 1
            # A failed renewal is retried. If the fault persists, the run's other writes report it.
            with contextlib.suppress(Exception):
                self._update_ownership()
                if not self._is_lease_lost:
                    self._write_lease(renewal_count)

    def _update_ownership(self) -> None:
        # The lease is empty during a renewal, and absent after another owner has released it.
        lease = self._read_lease()
        if lease is None or (lease and not lease.startswith(self._owner_id)):
            self._is_lease_lost = True

    def _read_lease(self) -> str | None:
        self._file_system.invalidate_cache(self._lease_path)
        try:
            return self._file_system.cat_file(self._lease_path).decode(errors="replace").strip()
        except FileNotFoundError:
            return None

    def _write_lease(self, renewal_count: int) -> None:
        content = f"{self._owner_id} {renewal_count}\n"
        self._file_system.pipe_file(self._lease_path, content.encode())

    def _owns_lease(self) -> bool:
        return (self._read_lease() or "").startswith(self._owner_id)

    def _make_conflict_error(self) -> UserError:
        hostname_and_pid = " ".join((self._read_lease() or "").split()[:3])
        return UserError(
            f"Another run is using {self._description} ({hostname_and_pid or 'still starting'}). "
            f"{self._hint}"
        )


class RunLock(DirectoryLock):
    """The lock on a training run's `run_directory`, acquired on construction."""

    def __init__(self, run_directory: PathLike) -> None:
        hint = "Stop it, or choose another run directory."
        super().__init__(run_directory, os.fspath(run_directory), hint)
        self.acquire()
