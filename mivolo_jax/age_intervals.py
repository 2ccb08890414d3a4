"""Computes age intervals from a model's stored calibration, in NumPy or in JAX.

A "view" here is a combination of model inputs that are present, such as "face" or "face+body". Each
view is calibrated separately.

The array namespace `xp` is taken from the array arguments, so that this module, which `mivolo
--help` imports, needs neither NumPy nor JAX.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

_VIEW_SEPARATOR = "+"


def join_view_names(names: Iterable[str]) -> str:
    """Join the input names `names` into a `ViewCalibration.view`, such as "face+body"."""
    return _VIEW_SEPARATOR.join(names)


@dataclass(frozen=True)
class ViewCalibration:
    """The interval bounds for one combination of inputs, as functions of the predicted age.

    `lower` and `upper` are interpolated linearly between `ages`, and constant outside that range.
    The field names are keys in checkpoints.

    Attributes:
        view: The inputs that are present, such as "face" or "face+body".
        ages: Predicted ages in years, in strictly ascending order.
        lower: The offset in years from each of `ages` to its lower bound, at most 0.
        upper: The offset in years from each of `ages` to its upper bound, at least 0.
        sample_count: The number of labelled rows that the bounds were fitted to.
    """

    view: str
    ages: tuple[float, ...]
    lower: tuple[float, ...]
    upper: tuple[float, ...]
    sample_count: int

    def compute_intervals(self, ages: Any) -> Any:
        """Return [low, high] in years, [n, 2], for the predicted `ages` [n]."""
        xp = ages.__array_namespace__()
        knot_ages = xp.asarray(self.ages, ages.dtype)
        offsets = xp.asarray([self.lower, self.upper], ages.dtype).T
        # Equivalent to `interp`, but a sum of clipped ramps needs no gather in an exported graph.
        ramps = (ages[:, None] - knot_ages[None, :-1]) / xp.diff(knot_ages)[None]
        ramps = xp.minimum(xp.maximum(ramps, 0), 1)
        offset_changes = (ramps[:, :, None] * xp.diff(offsets, axis=0)[None]).sum(1)
        return xp.maximum(ages[:, None] + offsets[:1] + offset_changes, 0)


@dataclass(frozen=True)
class Calibration:
    """The interval bounds that `mivolo calibrate` stores in a model's `Spec`.

    Attributes:
        coverage: The target fraction of people whose true age is inside their interval.
        views: The bounds for each calibrated combination of inputs.
        weights_checksum: The checksum of the model's variables at the time of calibration.
    """

    coverage: float
    views: tuple[ViewCalibration, ...]
    weights_checksum: int

    def compute_intervals(self, ages: Any, present: Mapping[str, Any]) -> Any:
        """Compute the age interval of each row.

        Args:
            ages: The predicted ages in years, [n].
            present: For each of the model's inputs, whether each row has it, bool [n].

        Returns:
            [low, high] in years, [n, 2]. NaN where the row's inputs were not calibrated.
        """
        xp = ages.__array_namespace__()
        intervals = xp.full((ages.shape[0], 2), math.nan, ages.dtype)
        for calibration in self.views:
            input_names = calibration.view.split(_VIEW_SEPARATOR)
            # Use this calibration only in the rows that have exactly the inputs `input_names`.
            updated_intervals = calibration.compute_intervals(ages)
            for name, is_present in present.items():
                if name in input_names:
                    updated_intervals = xp.where(is_present[:, None], updated_intervals, intervals)
                else:
                    updated_intervals = xp.where(is_present[:, None], intervals, updated_intervals)
            intervals = updated_intervals
        return intervals

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict, with "views" keyed by view name."""
        fields = dataclasses.asdict(self)
        fields_by_view = {}
        for view_fields in fields["views"]:
            view_name = view_fields.pop("view")
            fields_by_view[view_name] = view_fields
        return fields | {"views": fields_by_view}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Parse `data`, the result of `to_json`."""
        views = tuple(
            ViewCalibration(
                view_name,
                tuple(view_fields["ages"]),
                tuple(view_fields["lower"]),
                tuple(view_fields["upper"]),
                view_fields["sample_count"],
            )
            for view_name, view_fields in sorted(data["views"].items())
        )
        return cls(data["coverage"], views, data["weights_checksum"])
