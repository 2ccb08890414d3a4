"""Averaging the train step's metrics, and measuring throughput, between two log lines."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax


class StepMetrics:
    """The metrics of the current window: the steps since the previous log line.

    Args:
        batch_size: The global batch size.
        schedule: The learning rate by step, or None to omit it from the log.
    """

    def __init__(self, batch_size: int, schedule: optax.Schedule | None) -> None:
        self._batch_size = batch_size
        self._schedule = schedule
        self.reset_window()

    def reset_window(self) -> None:
        """Discard the recorded steps, and restart the timers."""
        self._window: list[dict[str, Any]] = []
        self._start_time = time.perf_counter()
        self._input_wait_seconds = 0.0

    @property
    def has_unreported_steps(self) -> bool:
        """Whether the window contains a step."""
        return bool(self._window)

    def measure_input_wait[T](self, batches: Iterator[T]) -> Iterator[T]:
        """Yield from `batches`, summing the time that idle devices spend waiting for them."""
        request_time = time.perf_counter()
        for batch in batches:
            are_devices_idle = not self._window or self._window[-1]["loss"].is_ready()
            if are_devices_idle:
                self._input_wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def record_step(self, metrics: dict[str, jax.Array], max_steps_in_flight: int) -> None:
        """Add a step's `metrics`; block until at most `max_steps_in_flight` steps are running."""
        self._window.append(metrics)
        if len(self._window) > max_steps_in_flight:
            jax.block_until_ready(self._window[-1 - max_steps_in_flight])

    def count_steps_since_divergence(self) -> int | None:
        """Return the number of steps after the first non-finite one, or None if all are finite."""
        non_finite_indices = np.flatnonzero(~np.isfinite(self._fetch_losses_and_norms()).all(1))
        if not len(non_finite_indices):
            return None
        return int(len(self._window) - 1 - non_finite_indices[0])

    def summarize_window(self, step: int) -> dict[str, float]:
        """Return the log row of the window that ends at `step`, and start a new window."""
        loss, gradient_norm = self._fetch_losses_and_norms().mean(0).tolist()
        elapsed_seconds = time.perf_counter() - self._start_time
        row = {
            "loss": loss,
            "gradient_norm": gradient_norm,
            "images_per_second": len(self._window) * self._batch_size / elapsed_seconds,
            "input_wait_seconds": self._input_wait_seconds,
        }
        if self._schedule:
            row["learning_rate"] = float(self._schedule(step - 1))
        self.reset_window()
        return row

    def _fetch_losses_and_norms(self) -> np.ndarray:
        """Return the loss and the gradient norm of each step, [steps, 2]."""
        window = jax.device_get(self._window)
        return np.array([[metrics["loss"], metrics["gradient_norm"]] for metrics in window], float)
