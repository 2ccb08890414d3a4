"""The options for frame selection and tracking, and their validation."""

import math
import numbers
from dataclasses import dataclass

from mivolo_jax.errors import UserError
from mivolo_jax.inference.detectors.base import Detector, ScoredDetector


@dataclass(frozen=True)
class VideoOptions:
    """The video options of `Estimator.predict` and `mivolo predict`.

    Attributes:
        stride: Process every `stride`-th frame.
        start: The time of the first frame to process, in seconds.
        end: Process only the frames before this time, in seconds. None for no limit.
        min_track: Omit people who appear in fewer processed frames than this.
        follow_confidence: The minimum score of a box that continues an existing track. None for
            half of the detector's confidence.
    """

    stride: int = 1
    start: float = 0.0
    end: float | None = None
    min_track: int = 1
    follow_confidence: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("stride", self.stride), ("min_track", self.min_track)):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise UserError(f"{name} must be a positive integer, not {value!r}.")
        if not _is_in_range(self.start, 0, math.inf):
            raise UserError(f"start must be a non-negative number of seconds, not {self.start!r}.")
        if self.end is not None and (
            not _is_in_range(self.end, self.start, math.inf) or self.end == self.start
        ):
            raise UserError(
                f"end must be a number of seconds greater than start={self.start}, "
                f"not {self.end!r}."
            )
        threshold = self.follow_confidence
        if threshold is not None and (not _is_in_range(threshold, 0, 1) or threshold == 0):
            raise UserError(f"follow_confidence must be between 0 and 1, not {threshold!r}.")

    def check_detector(self, detector: Detector | None) -> None:
        """Raise a `UserError` if `follow_confidence` is set and `detector` cannot apply it."""
        threshold = self.follow_confidence
        if threshold is None:
            return
        if not isinstance(detector, ScoredDetector):
            raise UserError(
                f"follow_confidence={threshold} needs a detector from mj.load_detector, because "
                "it lowers the detector's threshold. Omit it for a custom detector."
            )
        if threshold > detector.confidence:
            raise UserError(
                f"follow_confidence={threshold} exceeds the detector's confidence, "
                f"{detector.confidence}. Lower it, or set it to {detector.confidence} to track no "
                "low-confidence boxes."
            )

    def get_tracking_detector(self, detector: Detector | None) -> Detector | None:
        """Return a built-in `detector` with the lower tracking threshold, or a custom one as is."""
        if not isinstance(detector, ScoredDetector):
            return detector
        if self.follow_confidence is None:
            return detector.with_confidence(detector.confidence / 2)
        return detector.with_confidence(self.follow_confidence)


def _is_in_range(value: object, minimum: float, maximum: float) -> bool:
    return isinstance(value, numbers.Real) and minimum <= float(value) <= maximum
