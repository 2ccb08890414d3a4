"""Measuring the time for which a stage of a pipeline, such as decoding, is busy."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator


class BusyTimer:
    """Sums the time during which at least one job of a stage is running. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The number of running jobs, by (device index, device count).
        self._running_job_counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._last_update_time = 0.0
        self._busy_seconds = 0.0

    def start_job(self, device_index: int = 0, device_count: int = 1) -> None:
        """Record the start of a job that occupies device `device_index` of `device_count`.

        With the defaults, the job occupies the whole stage.
        """
        self._change_job_count((device_index, device_count), 1)

    def finish_job(self, device_index: int = 0, device_count: int = 1) -> None:
        """Record the end of a job. Pass the same arguments as to `start_job`."""
        self._change_job_count((device_index, device_count), -1)

    @contextlib.contextmanager
    def measure_job(self, device_index: int = 0, device_count: int = 1) -> Iterator[None]:
        """Record the `with` block as one job. The arguments are those of `start_job`."""
        self.start_job(device_index, device_count)
        try:
            yield
        finally:
            self.finish_job(device_index, device_count)

    def get_busy_seconds(self) -> float:
        """Return the total so far. A second on one of n devices counts as 1 / n seconds."""
        with self._lock:
            self._add_elapsed_time()
            return self._busy_seconds

    def _change_job_count(self, device_key: tuple[int, int], increment: int) -> None:
        with self._lock:
            self._add_elapsed_time()
            self._running_job_counts[device_key] += increment

    def _add_elapsed_time(self) -> None:
        """Add the busy time since the last update to the total. The caller must hold the lock."""
        now = time.perf_counter()
        busy_fraction = sum(
            1 / device_count
            for (_, device_count), job_count in self._running_job_counts.items()
            if job_count
        )
        self._busy_seconds += min(busy_fraction, 1) * (now - self._last_update_time)
        self._last_update_time = now
