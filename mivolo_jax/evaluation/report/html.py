"""Rendering the HTML templates, and formatting metrics for display."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from mivolo_jax import metrics

# Regular expression substitutions that turn a metric name into its column title, applied in order.
# CS@k is the percentage of errors of at most k years. PAP is the percentage of errors below 10% of
# the label.
_TITLE_SUBSTITUTIONS = {
    "^age_accuracy$": "age class accuracy, %",
    r"^age_false_(\w+)_rate$": r"false \1s, %",
    "^age_coverage$": "interval coverage, %",
    "^age_interval_width$": "interval width",
    "_mean_error$": " mean error",
    r"_cs(\d+)$": r" CS@\1, %",
    r"^top(\d)$": r"top-\1, %",
    "_accuracy$": " accuracy, %",
    "_mae$": " MAE",
    "_rmse$": " RMSE",
    "_pap$": " PAP, %",
    "_rho$": " \N{GREEK SMALL LETTER RHO}",
    "_deviation$": " error SD",
}


def format_metric_title(metric_name: str) -> str:
    """Return the column title for `metric_name`, such as "Age CS@5, %" for "age_cs5"."""
    title = metric_name
    for pattern, replacement in _TITLE_SUBSTITUTIONS.items():
        title = re.sub(pattern, replacement, title)
    return title[:1].upper() + title[1:]


def format_metric_value(value: float, metric_name: str, is_difference: bool = False) -> str:
    """Format a metric for display.

    Args:
        value: The metric's value.
        metric_name: The metric's key in metrics.json.
        is_difference: Whether `value` is a difference between evaluations, which gets a "+" if it
            is positive.

    Returns:
        The value with 2 decimals. Correlations, and differences that are not in percentage points,
        have 3 decimals.
    """
    is_correlation = metric_name.endswith("_rho")
    is_percentage = format_metric_title(metric_name).endswith("%")
    decimals = 3 if is_correlation or (is_difference and not is_percentage) else 2
    is_signed = is_difference or metric_name.endswith("_mean_error")
    sign = "+" if is_signed and value != 0 else ""
    return f"{value:{sign}.{decimals}f}"


def format_input_types(input_counts: Mapping[str, int]) -> str:
    """Format `input_counts`, the sample count of each input type, such as "detected boxes".

    The counts are shown only if there are several input types.
    """
    if len(input_counts) == 1:
        return next(iter(input_counts))
    return " and ".join(f"{name} ({count:,})" for name, count in input_counts.items())


def collect_metric_names(summaries: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the distinct metric names in `summaries`, in order of first occurrence.

    Each summary is a result of `BootstrapResult.summarize_metrics`.
    """
    return list(dict.fromkeys(name for summary in summaries for name in summary["intervals"]))


def render_template(template_name: str, **variables: Any) -> str:
    """Return the HTML of the template `template_name`, with all `variables` HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True
    )
    environment.globals.update(
        format_metric_title=format_metric_title,
        format_metric_value=format_metric_value,
        format_input_types=format_input_types,
        rate_names=metrics.ERROR_RATE_NAMES,
        resample_count=metrics.BOOTSTRAP_RESAMPLE_COUNT,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["format_count"] = "{:,}".format
    return environment.get_template(template_name).render(variables)
