"""The plots of the error rates at an age threshold.

An age check accepts a person whose predicted age is at least the *challenge age*. It should accept
exactly those whose true age is at least the *threshold*. See `thresholds.AgeThreshold`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mivolo_jax import metrics, plots

_RATE_TITLES = {
    metrics.FALSE_POSITIVE_RATE: "False positives: under {threshold}, accepted",
    metrics.FALSE_NEGATIVE_RATE: "False negatives: {threshold} or over, rejected",
}


def render_threshold_plots(summaries: Mapping[str, Mapping[str, Any]]) -> bytes:
    """Return a PNG of the false positive and negative rates by challenge age and by true age.

    Args:
        summaries: The `threshold` entry of each evaluation's metrics.json, keyed by legend label.
            All have the same threshold and challenge age. The label "" is omitted from the legend.
    """
    first_summary = next(iter(summaries.values()))
    has_rates_by_age = "by_age" in first_summary  # False in a comparison of evaluations
    figure, panels = plots.make_panels(3 if has_rates_by_age else 2)
    for axes, (rate_name, title) in zip(panels, _RATE_TITLES.items(), strict=False):
        for label, summary in summaries.items():
            points = [
                (rate_summary["challenge"], rate_summary)
                for rate_summary in summary["by_challenge"]
            ]
            _plot_rate(axes, points, rate_name, label)
        axes.axvline(first_summary["challenge"], color="black", linewidth=0.8)
        axes.set(title=title.format_map(first_summary), xlabel="challenge age", ylabel="rate, %")
    if has_rates_by_age:
        _plot_rates_by_age(panels[2], first_summary)
    for axes in panels:
        axes.set_ylim(bottom=0)
        _, legend_labels = axes.get_legend_handles_labels()
        if legend_labels:
            axes.legend()
    return plots.to_png(figure)


def _plot_rates_by_age(axes: Any, summary: Mapping[str, Any]) -> None:
    # An age class, such as "20-29", is plotted at its first year.
    points = [
        (int(age.partition("-")[0]), rate_summary)
        for age, rate_summary in summary["by_age"].items()
    ]
    _plot_rate(axes, points, metrics.FALSE_POSITIVE_RATE, "false positives")
    _plot_rate(axes, points, metrics.FALSE_NEGATIVE_RATE, "false negatives")
    title = f"By true age, at the challenge age {summary['challenge']}"
    axes.set(title=title, xlabel="true age", ylabel="rate, %")


def _plot_rate(
    axes: Any, points: Sequence[tuple[float, Mapping[str, Any]]], rate_name: str, label: str
) -> None:
    """Plot one rate and its interval. Each of `points` is (age, result of `summarize_rates`)."""
    values = [
        (age, rate_summary[rate_name], *rate_summary["intervals"][rate_name])
        for age, rate_summary in points
        if rate_name in rate_summary
    ]
    if values:
        ages, rates, lower_bounds, upper_bounds = zip(*values, strict=True)
        (line,) = axes.plot(ages, rates, marker=".", markersize=4, label=label)
        axes.fill_between(
            ages, lower_bounds, upper_bounds, color=line.get_color(), alpha=0.2, linewidth=0
        )
