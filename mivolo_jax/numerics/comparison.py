"""The result of `mj.compare`, as a text table, as JSON and as a plot."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mivolo_jax import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# By dtype, the largest relative L2 error at which a layer passes. The most precise dtype is first.
TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "bfloat16": 2e-2}
DEFAULT_MIN_NORM = 1e-300  # prevents division by zero

# The pairs of results that are compared. In these JSON keys, "ours" is JAX, and "float64" is
# PyTorch in float64.
_PAIR_TITLES = {
    "ours_to_pytorch": "JAX against PyTorch",
    "ours_to_float64": "JAX against float64",
    "pytorch_to_float64": "PyTorch against float64",
}


def compute_relative_error(
    actual: np.ndarray, expected: np.ndarray, min_norm: float = DEFAULT_MIN_NORM
) -> float:
    """Return `norm(actual - expected) / max(norm(expected), min_norm)`, using the L2 norm."""
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), min_norm))


@dataclass(frozen=True)
class LayerComparison:
    """The errors of one layer's output, or of one parameter's gradient, in one dtype.

    The attribute names are also keys in `Comparison.to_json`.

    Attributes:
        layer: The PyTorch module's name, "output", or "gradient of " and a parameter's name.
        dtype: The dtype that both frameworks computed in.
        absolute: The largest absolute difference between JAX and PyTorch.
        relative: The relative L2 error of JAX against PyTorch.
        ours_to_float64: The relative L2 error of JAX against PyTorch in float64.
        pytorch_to_float64: The relative L2 error of PyTorch against PyTorch in float64.
    """

    layer: str
    dtype: str
    absolute: float
    relative: float
    ours_to_float64: float
    pytorch_to_float64: float

    @property
    def passed(self) -> bool:
        """Whether the layer passes.

        It passes if `relative` is within tolerance, or if JAX's error against float64 is at most
        twice PyTorch's.
        """
        return (
            self.relative <= TOLERANCES[self.dtype]
            or self.ours_to_float64 <= 2 * self.pytorch_to_float64
        )


@dataclass
class Comparison:
    """The result of `mj.compare`. `str()` formats it as a table.

    The attribute names are also keys in `to_json`.

    Attributes:
        inputs: The number of input samples.
        rows: For each dtype, one entry per layer in network order, then one for the output.
        gradients: One entry per parameter. Empty if gradients were not compared.
        ends: End-to-end errors over all inputs, as `ends[dtype][pair][statistic]`. `pair` is
            "ours_to_pytorch" (JAX against PyTorch) and, except in float64, "ours_to_float64" or
            "pytorch_to_float64". The statistics are `mean_error` and `max_error` of the raw output,
            `mean_years` and `max_years` of the decoded age, and `NAME_flips`, the number of inputs
            whose predicted class differs in the output NAME.
    """

    inputs: int
    rows: list[LayerComparison] = field(default_factory=list)
    gradients: list[LayerComparison] = field(default_factory=list)
    ends: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    @property
    def first_failure(self) -> LayerComparison | None:
        """The first entry that failed, or None.

        Layers are searched from the most to the least precise dtype, and then the gradients.
        """
        return next((row for row in self.rows + self.gradients if not row.passed), None)

    @property
    def passed(self) -> bool:
        """Whether every layer and gradient passed."""
        return self.first_failure is None

    def to_json(self) -> dict[str, Any]:
        """Return `passed`, the layer name of `first_failure`, and the attributes, as a dictionary.

        NaN and infinity, which JSON cannot represent, become None.
        """
        failure = self.first_failure
        return {
            "passed": self.passed,
            "first_failure": failure.layer if failure else None,
            **_replace_non_finite(dataclasses.asdict(self)),
        }

    def __str__(self) -> str:
        name_width = max(len(row.layer) for row in self.rows + self.gradients)
        lines = []
        for dtype, statistics_by_pair in self.ends.items():
            lines += _format_table(dtype, self._select_rows(dtype), name_width)
            for pair, statistics in statistics_by_pair.items():
                text = ", ".join(
                    f"{name.replace('_', ' ')} {value:.3g}" for name, value in statistics.items()
                )
                lines.append(f"  {_PAIR_TITLES[pair]}, over {self.inputs} inputs: {text}")
            lines.append("")
        if self.gradients:
            lines += _format_table("gradients", self.gradients, name_width)
            lines.append("")
        if failure := self.first_failure:
            lines.append(
                f"FAILED. The first layer out of tolerance is {failure.layer}, in {failure.dtype}: "
                f"its relative error is {failure.relative:.1e}, and the tolerance is "
                f"{TOLERANCES[failure.dtype]:.0e}."
            )
        else:
            lines.append("PASSED. Every layer is within tolerance.")
        return "\n".join(lines)

    def plot_errors(self) -> "Figure":
        """Return a Matplotlib figure of the relative error by layer, with one panel per dtype."""
        figure, all_axes = plots.make_panels(len(self.ends))
        for dtype, axes in zip(self.ends, all_axes, strict=True):
            rows = self._select_rows(dtype)
            series = {"ours_to_pytorch": [row.relative for row in rows]}
            if dtype != "float64":
                series["ours_to_float64"] = [row.ours_to_float64 for row in rows]
                series["pytorch_to_float64"] = [row.pytorch_to_float64 for row in rows]
            for pair, errors in series.items():
                axes.semilogy(errors, label=_PAIR_TITLES[pair])
            axes.axhline(TOLERANCES[dtype], color="black", linestyle=":", label="tolerance")
            axes.set(title=dtype, xlabel="layer", ylabel="relative L2 error")
            axes.legend(fontsize=8)
        return figure

    def _select_rows(self, dtype: str) -> list[LayerComparison]:
        return [row for row in self.rows if row.dtype == dtype]


def _format_table(title: str, rows: list[LayerComparison], name_width: int) -> list[str]:
    lines = [f"{title:{name_width}}   absolute   relative    jax-f64  torch-f64"]
    for row in rows:
        errors = (row.absolute, row.relative, row.ours_to_float64, row.pytorch_to_float64)
        cells = [f"{row.layer:{name_width}}", *(f"{error:9.1e}" for error in errors)]
        if not row.passed:
            cells.append("FAIL")
        lines.append("  ".join(cells))
    return lines


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
