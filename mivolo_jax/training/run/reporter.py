"""Sending a run's metrics to the log files and to the user's callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mivolo_jax.checkpoint.lock import RunLock
from mivolo_jax.training.distributed.interrupts import StopRequest
from mivolo_jax.training.inputs.input_pipeline import InputPipeline
from mivolo_jax.training.run.logs import RunLog

LogCallback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class Reporter:
    """Reports a run's metrics. Every host has an instance, but only host 0 writes files.

    A failed write is recorded in the `stop_request` argument, so the run saves before it fails.

    Attributes:
        run_log: The log files on host 0, and None on the other hosts.
        lock: The run directory's lock on host 0, and None on the other hosts.
        input_pipeline: Collects the data rows that could not be read or cropped, for skipped.csv.
        on_log: The user's callback, or None.
    """

    run_log: RunLog | None
    lock: RunLock | None
    input_pipeline: InputPipeline
    on_log: LogCallback | None

    def report_metrics(
        self, step: int, metrics: dict[str, float], stop_request: StopRequest, *, upload: bool
    ) -> None:
        """Log the `metrics` of `step`, if any, and all hosts' skipped rows.

        All hosts must call this. If `upload` is true, the log files are then copied to a remote run
        directory.
        """
        skipped_rows = self.input_pipeline.gather_skipped_rows()
        if self.run_log is None:
            return
        with stop_request.defer_errors():
            if self.lock:
                self.lock.check_ownership()
            self.run_log.add_skipped_rows(skipped_rows)
            if metrics:
                self.run_log.write_metrics(step, metrics)
            if upload:
                self.run_log.upload_files()
        if metrics and self.on_log:
            self.on_log({"step": step, **metrics})

    def report_first_batch(self, views: Sequence[np.ndarray], stop_request: StopRequest) -> None:
        """Write a preview of `views`, one uint8 array [batch, size, size, 3] per model input."""
        if self.run_log:
            with stop_request.defer_errors():
                self.run_log.write_batch_preview(views)

    def finalize_logs(self, stop_request: StopRequest) -> None:
        """Plot the curves, and copy the log files to a remote run directory."""
        if self.run_log:
            with stop_request.defer_errors():
                self.run_log.plot_curves()
                self.run_log.upload_files()
