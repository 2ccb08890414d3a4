"""Matplotlib helpers that all reports share. They avoid pyplot, so no global state changes."""

import io
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mivolo_jax.files import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_MARKED_POINTS = 50  # curves with this many points or more have no markers
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10  # in Matplotlib's default cycle


def make_panels(
    panel_count: int, max_columns: int = 3, panel_size: tuple[float, float] = (4.6, 3.4)
) -> tuple["Figure", list[Any]]:
    """Create a figure with a grid of subplots.

    Args:
        panel_count: The number of subplots.
        max_columns: The maximum number of subplots per row.
        panel_size: The width and height of each subplot, in inches.

    Returns:
        The figure, and its `Axes` in row-major order.
    """
    from matplotlib.figure import Figure  # slow to import

    column_count = min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    figure_size = panel_size[0] * column_count, panel_size[1] * row_count
    figure = Figure(figure_size, dpi=110, layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, panels


def collect_curves(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, list[float]]]:
    """Convert `rows`, the parsed lines of a training run's metrics.jsonl, to one curve per metric.

    Returns:
        For each metric name, a dict with the lists "steps" and "values".
    """
    curves: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        for metric_name, value in row.items():
            if metric_name != "step":
                curve = curves.setdefault(metric_name, {"steps": [], "values": []})
                curve["steps"].append(row["step"])
                curve["values"].append(value)
    return curves


def plot_curves(runs: Mapping[str, Iterable[Mapping[str, Any]]]) -> "Figure | None":
    """Plot the logged metrics of training runs, with a panel per metric and a line per run.

    Args:
        runs: The parsed lines of each run's metrics.jsonl, by legend label. The legend is omitted
            if there is only one run.

    Returns:
        The figure, or None if no run has a metric.
    """
    curves_by_run = {label: collect_curves(rows) for label, rows in runs.items()}
    metric_names = list(
        dict.fromkeys(metric_name for curves in curves_by_run.values() for metric_name in curves)
    )
    if not metric_names:
        return None
    figure, panels = make_panels(len(metric_names))
    for metric_name, panel in zip(metric_names, panels, strict=True):
        for run_index, (label, curves) in enumerate(curves_by_run.items()):
            if curve := curves.get(metric_name):
                panel.plot(
                    curve["steps"],
                    curve["values"],
                    label=label,
                    color=f"C{run_index}",  # a run has the same colour in every panel
                    linestyle=_LINE_STYLES[run_index // _COLOR_COUNT % len(_LINE_STYLES)],
                    marker="." if len(curve["steps"]) < _MAX_MARKED_POINTS else "",
                )
        panel.set(title=escape_label(metric_name.replace("_", " ")), xlabel="step")
        if len(runs) > 1:
            panel.legend()
    return figure


def escape_label(text: str) -> str:
    """Escape the dollar signs in `text`, which Matplotlib would parse as math delimiters."""
    return text.replace("$", r"\$")


def to_png(figure: "Figure") -> bytes:
    """Return `figure` encoded as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def save_figure(path: PathLike, figure: "Figure") -> None:
    """Atomically write `figure` in the format of the suffix of `path`, or PNG if it has none."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=temporary_path.suffix[1:] or "png")
