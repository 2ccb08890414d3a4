"""The Matplotlib plots of the evaluation and comparison reports.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
The *cumulative score* CS@l is the percentage of age errors of at most l years.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mivolo_jax import metrics, plots
from mivolo_jax.decode import get_class_names
from mivolo_jax.evaluation.groups import group_rows_by_value
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.scoring import Evaluation, ViewResult

_PlotFunction = Callable[[Any], None]  # draws on the Matplotlib axes that it is passed

_MAX_SCATTER_POINTS = 5000
_MAX_PLOTTED_CLASSES = 20
_MAX_TICK_LABEL_LENGTH = 16
_MAX_CS_THRESHOLD_YEARS = 20
_AGE_BIN_WIDTH_YEARS = 5


def render_view_plots(evaluation: Evaluation, view: str) -> bytes | None:
    """Return a PNG of the predictions against the labels in `view` of `evaluation`.

    Returns None if the view has no samples, or no output that can be plotted.
    """
    result = evaluation.views[view]
    if not result.records:
        return None
    classes = get_class_names(evaluation.spec)
    plot_functions = []
    for name in result.predicted_values:
        if name in result.probabilities:
            plot_functions += _make_classification_plot_functions(result, name, classes[name])
        else:
            plot_functions += _make_regression_plot_functions(result, name)
            if name == "age":
                plot_functions += _make_age_class_plot_functions(result, evaluation.age_class_edges)
    return _render_png(plot_functions)


def render_label_plots(evaluations: Sequence[Samples]) -> bytes | None:
    """Return a PNG of the label distribution of every output in `evaluations`.

    The evaluations must have the same samples. Returns None if there are no labels.
    """
    samples_by_output = {
        name: samples for samples in evaluations for name in samples.predicted_values
    }
    plot_functions: list[_PlotFunction] = []
    for name, samples in samples_by_output.items():
        class_labels = samples.label_texts[name]
        if name in samples.regression_outputs:
            values = samples.get_exact_labels(name)
            genders = samples.label_texts["gender"]
            if not np.isnan(values).all():
                plot_functions.append(
                    partial(_plot_label_histogram, values=values, output_name=name, genders=genders)
                )
            class_labels = class_labels[np.isnan(values)]  # age ranges are counted as classes
        if any(class_labels):
            plot_functions.append(
                partial(_plot_label_counts, labels=class_labels, output_name=name)
            )
    return _render_png(plot_functions)


def render_age_comparison_plots(evaluations: Mapping[str, Samples]) -> bytes | None:
    """Return a PNG of the error by age and the cumulative score, with one series per evaluation.

    The keys of `evaluations` label the legend. Returns None if no sample has an exact age.
    """
    series = {}
    for legend_label, samples in evaluations.items():
        if "age_mae" not in samples.scores:
            continue
        valid_mask = ~np.isnan(samples.scores["age_mae"])
        if valid_mask.any():
            true_ages = samples.get_exact_labels("age")[valid_mask]
            series[legend_label] = true_ages, samples.predicted_values["age"][valid_mask]
    if not series:
        return None
    return _render_png(
        [
            partial(_plot_each_series, plot_series=plot_error_by_age, series=series),
            partial(_plot_each_series, plot_series=_plot_cumulative_score, series=series),
        ]
    )


def _render_png(plot_functions: Sequence[_PlotFunction]) -> bytes | None:
    if not plot_functions:
        return None
    figure, all_axes = plots.make_panels(len(plot_functions))
    for plot_function, axes in zip(plot_functions, all_axes, strict=True):
        plot_function(axes)
    return plots.to_png(figure)


def _make_classification_plot_functions(
    result: ViewResult, output_name: str, class_names: Sequence[str]
) -> list[_PlotFunction]:
    has_label = result.true_values[output_name] >= 0
    valid_mask = has_label & ~np.isnan(result.probabilities[output_name])
    if not valid_mask.any() or len(class_names) > _MAX_PLOTTED_CLASSES:
        return []
    true_classes = result.true_values[output_name][valid_mask]
    predicted_classes = result.predicted_values[output_name][valid_mask]
    plot_functions: list[_PlotFunction] = [
        lambda axes: _plot_confusion_matrix(
            axes, true_classes, predicted_classes, class_names, output_name
        )
    ]
    if len(class_names) == 2:
        probabilities = result.probabilities[output_name][valid_mask]
        class_1_probabilities = np.where(predicted_classes == 1, probabilities, 1 - probabilities)
        plot_functions.append(
            lambda axes: _plot_probability_histograms(
                axes, true_classes, class_1_probabilities, class_names
            )
        )
    return plot_functions


def _make_regression_plot_functions(result: ViewResult, output_name: str) -> list[_PlotFunction]:
    true_values = result.get_exact_labels(output_name)
    predicted_values = result.predicted_values[output_name]
    valid_mask = ~np.isnan(true_values - predicted_values)
    if not valid_mask.any():
        return []
    true_values, predicted_values = true_values[valid_mask], predicted_values[valid_mask]
    plot_functions: list[_PlotFunction] = []
    if output_name == "age":
        plot_functions.append(lambda axes: plot_error_by_age(axes, true_values, predicted_values))
        plot_functions.append(
            lambda axes: _plot_cumulative_score(axes, true_values, predicted_values)
        )
    plot_functions.append(
        lambda axes: _plot_scatter(axes, true_values, predicted_values, output_name)
    )
    return plot_functions


def _make_age_class_plot_functions(
    result: ViewResult, class_edges: Sequence[int]
) -> list[_PlotFunction]:
    if not 0 < len(class_edges) <= _MAX_PLOTTED_CLASSES:
        return []
    class_names = [f"{start}-{end - 1}" for start, end in itertools.pairwise(class_edges)]
    class_names.append(f"{class_edges[-1]}+")
    valid_mask = ~np.isnan(result.scores["age_accuracy"])
    true_classes = metrics.to_age_classes(result.true_values["age"][valid_mask, 0], class_edges)
    predicted_classes = metrics.to_age_classes(
        result.predicted_values["age"][valid_mask], class_edges
    )
    return [
        lambda axes: _plot_confusion_matrix(
            axes, true_classes, predicted_classes, class_names, "age class"
        )
    ]


def plot_error_by_age(
    axes: Any, true_ages: np.ndarray, predicted_ages: np.ndarray, label: str = ""
) -> None:
    """Plot the mean absolute error for each year of true age, as in the MiVOLO paper's Figure 8.

    Args:
        axes: The Matplotlib axes to draw on.
        true_ages: The true ages [n], in years.
        predicted_ages: The predicted ages [n], in years.
        label: The series' name in the legend.
    """
    ages, age_indices = np.unique(np.round(true_ages), return_inverse=True)
    error_sums = np.bincount(age_indices, weights=np.abs(predicted_ages - true_ages))
    mean_errors = error_sums / np.bincount(age_indices)
    axes.plot(ages, mean_errors, ".", label=label)
    axes.set(title="Error by age", xlabel="true age", ylabel="MAE, years")
    axes.set_ylim(0, max(axes.get_ylim()[1], mean_errors.max() * 1.05))


def _plot_cumulative_score(
    axes: Any, true_ages: np.ndarray, predicted_ages: np.ndarray, label: str = ""
) -> None:
    errors = np.abs(predicted_ages - true_ages)
    thresholds = range(_MAX_CS_THRESHOLD_YEARS + 1)
    percentages = [
        metrics.compute_cumulative_score(errors, threshold).mean() for threshold in thresholds
    ]
    axes.plot(percentages, marker=".", label=label)
    axes.set(
        title="Cumulative score",
        xlabel="error threshold l, years",
        ylabel="CS@l, %",
        ylim=(0, 102),
        xticks=thresholds[::5],
    )


def _plot_each_series(
    axes: Any, plot_series: Callable, series: Mapping[str, tuple[np.ndarray, ...]]
) -> None:
    for legend_label, (true_ages, predicted_ages) in series.items():
        plot_series(axes, true_ages, predicted_ages, legend_label)
    axes.legend()


def _plot_scatter(
    axes: Any, true_values: np.ndarray, predicted_values: np.ndarray, output_name: str
) -> None:
    stride = math.ceil(len(true_values) / _MAX_SCATTER_POINTS)
    axes.plot(true_values[::stride], predicted_values[::stride], ".", alpha=0.35, markersize=4)
    axes.axline((true_values.mean(), true_values.mean()), slope=1, color="black", linewidth=0.8)
    axes.set(
        title=f"Predicted against true {plots.escape_label(output_name)}",
        xlabel="true",
        ylabel="predicted",
    )


def _plot_confusion_matrix(
    axes: Any,
    true_classes: np.ndarray,
    predicted_classes: np.ndarray,
    class_names: Sequence[str],
    output_name: str,
) -> None:
    class_count = len(class_names)
    counts = np.zeros((class_count, class_count), int)
    np.add.at(counts, (true_classes.astype(int), predicted_classes), 1)
    row_fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if row_fractions[row, column] > 0.55 else "black"
        axes.text(column, row, count or "", ha="center", va="center", color=color, fontsize=8)
    tick_labels = [_format_tick_label(name) for name in class_names]
    axes.set_xticks(range(class_count), tick_labels, rotation=45 if class_count > 4 else 0)
    axes.set_yticks(range(class_count), tick_labels)
    title = f"Confusion matrix: {plots.escape_label(output_name)}"
    axes.set(title=title, xlabel="predicted", ylabel="true")
    axes.grid(False)


def _plot_probability_histograms(
    axes: Any,
    true_classes: np.ndarray,
    class_1_probabilities: np.ndarray,
    class_names: Sequence[str],
) -> None:
    """Plot the probabilities of class 1 for each true class, as in the BEFiT paper's Figure 5."""
    bins = np.linspace(0, 1, 21)
    for class_index, name in enumerate(class_names):
        axes.hist(
            class_1_probabilities[true_classes == class_index],
            bins,
            alpha=0.6,
            label=plots.escape_label(name),
        )
    axes.set(
        title="Scores by true class",
        xlabel=f"probability of {plots.escape_label(class_names[1])}",
        ylabel="samples",
    )
    axes.legend()


def _plot_label_histogram(
    axes: Any, values: np.ndarray, output_name: str, genders: np.ndarray
) -> None:
    """Plot regression labels. Ages are split by gender (the MiVOLO paper's Figures 2 and 3)."""
    valid_mask = ~np.isnan(values)
    values, genders = values[valid_mask], genders[valid_mask]
    if output_name == "age":
        rows_by_gender = group_rows_by_value(genders)
        first_bin = values.min() // _AGE_BIN_WIDTH_YEARS
        last_bin = values.max() // _AGE_BIN_WIDTH_YEARS
        bin_edges = _AGE_BIN_WIDTH_YEARS * np.arange(first_bin, last_bin + 2)
        ages_by_gender = [values[rows] for rows in rows_by_gender.values()]
        axes.hist(ages_by_gender, bin_edges, label=list(rows_by_gender))
        if any(genders):
            axes.legend()
    else:
        axes.hist(values.astype(float), bins=20)
    title = f"Labels: {plots.escape_label(output_name)}"
    axes.set(title=title, xlabel="true value", ylabel="samples")


def _plot_label_counts(axes: Any, labels: np.ndarray, output_name: str) -> None:
    rows_by_label = group_rows_by_value(labels[labels != ""])
    counts = {label: len(rows) for label, rows in rows_by_label.items()}
    title = f"Labels: {plots.escape_label(output_name)}"
    if len(counts) > _MAX_PLOTTED_CLASSES:
        title += f", the {_MAX_PLOTTED_CLASSES} most frequent of {len(counts):,}"
        counts = dict(collections.Counter(counts).most_common(_MAX_PLOTTED_CLASSES))
    axes.barh(range(len(counts)), list(counts.values()))
    axes.set_yticks(range(len(counts)), [_format_tick_label(label) for label in counts], fontsize=8)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="samples")


def _format_tick_label(text: str) -> str:
    return plots.escape_label(text[:_MAX_TICK_LABEL_LENGTH])
