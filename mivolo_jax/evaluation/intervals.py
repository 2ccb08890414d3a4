"""Confidence intervals of metrics, and of paired differences between evaluations.

A *sample* is one scored person in one image. A *subject* is a person who may have several samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mivolo_jax import metrics
from mivolo_jax.evaluation.scoring import Arrays, Predictions

# Differences below this tolerance are set to zero. Otherwise, a rounding error with the same sign
# in every resample would give two equal metrics an interval that excludes zero.
_DIFFERENCE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class BootstrapResult:
    """The metrics of one or more evaluations on the same bootstrap resamples.

    Attributes:
        sample_count: The number of samples.
        subject_count: The number of resampled subjects, or None if individual samples were.
        estimates: For each evaluation, a dict from metric name to values [1 + resample count]. The
            first value is that of the original samples, and each other is that of one resample.
        rate_summaries: For each evaluation, the result of `summarize_rates`.
    """

    sample_count: int
    subject_count: int | None
    estimates: Sequence[Arrays]
    rate_summaries: Sequence[dict[str, Any]]

    def summarize_metrics(self, index: int) -> dict[str, Any]:
        """Return the metrics of evaluation `index`, in the format of metrics.json.

        The keys are `count`, `subjects`, each metric that is not NaN, and `intervals`, which maps
        each such metric to its 95% interval [low, high]. For error rates at an age threshold, the
        intervals and `rate_counts` come from `summarize_rates`.
        """
        summary = self._summarize_estimates(self.estimates[index])
        rate_summary = self.rate_summaries[index]
        intervals = summary["intervals"] | rate_summary.get("intervals", {})
        return summary | rate_summary | {"intervals": intervals}

    def summarize_difference(self, index: int, baseline_index: int) -> dict[str, Any]:
        """Return the metrics of evaluation `index` minus those of evaluation `baseline_index`.

        The subtraction is per resample, so the intervals are paired. The keys are those of
        `summarize_metrics`, for the metrics that both evaluations have.
        """
        baseline_estimates = self.estimates[baseline_index]
        differences = {}
        for name, values in self.estimates[index].items():
            if name in baseline_estimates:
                difference = values - baseline_estimates[name]
                differences[name] = np.where(abs(difference) < _DIFFERENCE_TOLERANCE, 0, difference)
        return self._summarize_estimates(differences)

    def _summarize_estimates(self, estimates: Mapping[str, np.ndarray]) -> dict[str, Any]:
        valid_estimates = {
            name: values for name, values in estimates.items() if not np.isnan(values[0])
        }
        return {
            "count": self.sample_count,
            "subjects": self.subject_count,
            **{name: float(values[0]) for name, values in valid_estimates.items()},
            "intervals": {
                name: metrics.compute_percentile_interval(values)
                for name, values in valid_estimates.items()
            },
        }


class Bootstrap:
    """A cluster bootstrap, which resamples all the samples of a subject together.

    Args:
        evaluations: Predictions for the same n samples, in the same order.
        subjects: Each sample's subject name [n]. A sample with "" forms a cluster of one.
    """

    def __init__(self, evaluations: Sequence[Predictions], subjects: np.ndarray) -> None:
        self._evaluations = evaluations
        self._has_subject = subjects != ""
        self._subject_ids = compute_subject_ids(subjects)
        # Every metric is a function of the means of these per-sample terms.
        terms: list[np.ndarray] = []
        for predictions in evaluations:
            terms.extend(predictions.scores.values())
            for name in predictions.regression_outputs:
                labels = predictions.get_exact_labels(name)
                terms.extend(metrics.compute_moments(predictions.predicted_values[name], labels))
        self._terms = np.stack(terms)

    def compute_resampled_metrics(self, sample_indices: np.ndarray) -> BootstrapResult:
        """Return every evaluation's metrics on bootstrap resamples of `sample_indices`."""
        if not len(sample_indices):
            empty_results: list[Any] = [{} for _ in self._evaluations]
            return BootstrapResult(0, None, empty_results, empty_results)
        subject_ids, cluster_indices = np.unique(
            self._subject_ids[sample_indices], return_inverse=True
        )
        # Resampling a single subject would give an interval of zero width.
        if len(subject_ids) > 1 and self._has_subject[sample_indices].any():
            subject_count = len(subject_ids)
        else:
            subject_count = None
            cluster_indices = np.arange(len(sample_indices))

        # The means are consumed in the order in which `__init__` appended the terms.
        means = iter(
            metrics.compute_bootstrap_means(self._terms[:, sample_indices], cluster_indices)
        )
        all_estimates = []
        for predictions in self._evaluations:
            estimates = {name: next(means) for name in predictions.scores}
            for name in predictions.regression_outputs:
                mean_moments = [next(means) for _ in range(metrics.MOMENT_COUNT)]
                estimates |= metrics.derive_dispersion_metrics(name, mean_moments)
            all_estimates.append(estimates)
        rate_summaries = [
            summarize_rates(predictions.scores, cluster_indices, sample_indices)
            for predictions in self._evaluations
        ]
        return BootstrapResult(len(sample_indices), subject_count, all_estimates, rate_summaries)


def summarize_rates(
    scores: Arrays, cluster_ids: np.ndarray, sample_indices: np.ndarray
) -> dict[str, Any]:
    """Summarize the rates at which ages are predicted on the wrong side of an age threshold.

    Args:
        scores: Per-sample scores by metric name. Only `metrics.ERROR_RATE_NAMES` are read.
        cluster_ids: An integer for each of `sample_indices`, equal for the samples of one subject.
        sample_indices: The indices of the samples to summarize.

    Returns:
        A dict with each rate in percent under its name, and two more dicts keyed by that name:
        `intervals` has the Wilson intervals, and `rate_counts` has the numerators (`errors`) and
        denominators (`samples`). A rate without samples is omitted. With no rate, the dict is {}.
    """
    summary: dict[str, Any] = {}
    intervals, counts = {}, {}
    for name in metrics.ERROR_RATE_NAMES:
        if name not in scores:
            continue
        valid_mask = ~np.isnan(scores[name][sample_indices])
        is_error = scores[name][sample_indices][valid_mask] > 0
        if len(is_error):
            summary[name] = float(100 * is_error.mean())
            intervals[name] = metrics.compute_wilson_interval(is_error, cluster_ids[valid_mask])
            counts[name] = {"errors": int(is_error.sum()), "samples": len(is_error)}
    if not summary:
        return {}
    return summary | {"intervals": intervals, "rate_counts": counts}


def compute_subject_ids(subjects: np.ndarray) -> np.ndarray:
    """Return an integer id [n] per sample that is unchanged if the subjects are renamed.

    Args:
        subjects: Each sample's subject name [n], or "" if it has none.

    Returns:
        For each sample, the index of the first sample that has the same subject. A sample without
        a subject gets its own index.
    """
    first_indices: dict[str, int] = {}
    subject_ids = np.arange(len(subjects))
    for index, subject in enumerate(subjects):
        if subject:
            subject_ids[index] = first_indices.setdefault(subject, index)
    return subject_ids
