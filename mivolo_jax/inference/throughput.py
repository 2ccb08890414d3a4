"""A command's progress bar, and the summary line that reports the bottleneck stage."""

import logging
import time
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from mivolo_jax.data.loading.busy_timer import BusyTimer

log = logging.getLogger(__name__)

# These formats always show images per second. tqdm's defaults invert a rate that is below 1.
_COUNTER_FORMAT = "{n_fmt} images [{elapsed}, {rate_noinv_fmt}]"
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"


class _StageTime(NamedTuple):
    name: str
    activity: str
    busy_seconds: float


class ThroughputMeter:
    """Counts images, and measures how long each stage of a pipeline is busy.

    As a context manager, it shows a progress bar on a terminal, and calls `log_summary` unless the
    block raises an exception.

    Args:
        expected_image_count: The total for the progress bar, or None if it is unknown.

    Attributes:
        image_count: The number of images and video frames so far.
        input_timer: Measures listing, reading, decoding and cropping.
        device_timer: Measures the model and the detector, including compilation and transfers.
        output_timer: Measures the code that consumes the results, such as a file writer.
    """

    def __init__(self, expected_image_count: int | None = None) -> None:
        self.image_count = 0
        self.input_timer = BusyTimer()
        self.device_timer = BusyTimer()
        self.output_timer = BusyTimer()
        self._expected_image_count = expected_image_count
        self._start_time = time.perf_counter()
        self._progress_bar: Any = None

    def __enter__(self) -> Self:
        self._progress_bar = tqdm(
            total=self._expected_image_count,
            unit=" images",
            bar_format=_BAR_FORMAT if self._expected_image_count else _COUNTER_FORMAT,
            # With None, tqdm shows the bar only on a terminal.
            disable=True if self._expected_image_count == 1 else None,
        )
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._progress_bar.close()
        if exception_type is None:
            self.log_summary()

    def add_images(self, count: int) -> None:
        """Record that `count` more images are finished."""
        self.image_count += count
        if self._progress_bar is not None:
            self._progress_bar.update(count)

    def log_summary(self) -> None:
        """Log the rate and the busiest stage, if there were at least two images."""
        if self.image_count < 2:
            return
        elapsed_seconds = time.perf_counter() - self._start_time
        stages = [
            _StageTime("input", "reading and cropping", self.input_timer.get_busy_seconds()),
            _StageTime("device", "inference", self.device_timer.get_busy_seconds()),
            _StageTime("output", "writing", self.output_timer.get_busy_seconds()),
        ]
        stages.sort(key=lambda stage: stage.busy_seconds, reverse=True)
        busy_percentages = [
            f"{stage.activity} {stage.busy_seconds / elapsed_seconds:.0%}"
            for stage in stages
            if stage.busy_seconds
        ]
        log.info(
            "Processed %s images in %.1f s (%s images/s). "
            "The %s was the bottleneck (time busy: %s).",
            f"{self.image_count:,}",
            elapsed_seconds,
            f"{self.image_count / elapsed_seconds:,.1f}",
            stages[0].name,
            ", ".join(busy_percentages),
        )
