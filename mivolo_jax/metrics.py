"""Evaluation metrics, computed as per-sample scores whose mean is the metric.

A score is NaN for a sample to which it does not apply, and means ignore NaN. Each metric therefore
reduces to a sum and a count, which can be added across batches and hosts.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

Scores = dict[str, np.ndarray]
BOOTSTRAP_RESAMPLE_COUNT = 1000
MOMENT_COUNT = 5  # the number of rows that `compute_moments` returns
FALSE_POSITIVE_RATE = "age_false_positive_rate"
FALSE_NEGATIVE_RATE = "age_false_negative_rate"
ERROR_RATE_NAMES = (FALSE_POSITIVE_RATE, FALSE_NEGATIVE_RATE)
_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)  # for a two-sided 95% interval
_ERROR_TOLERANCE_YEARS = 1e-6  # absorbs rounding when an error equals a threshold
_ZERO_VARIANCE_RATIO = 1e-12  # a variance below this fraction of the mean square is rounding error
_MAX_INDICES_PER_CHUNK = 2**22  # bounds the memory use of the bootstrap
_PAP_RELATIVE_ERROR = 0.1  # PAP is the percentage of acceptable predictions
_WINSORIZE_RADIUS_YEARS = 6


def to_percent(condition: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return scores [n]: 100 where `condition` holds, else 0, and NaN outside `valid_mask`."""
    return np.where(valid_mask, 100.0 * condition, np.nan)


def compute_cumulative_score(absolute_errors: np.ndarray, threshold_years: float) -> np.ndarray:
    """Compute the per-sample scores of CS@l, the percentage of errors of at most l years.

    Args:
        absolute_errors: Age errors [n] in years, NaN for samples without a label.
        threshold_years: The threshold l.

    Returns:
        Scores [n] that are 100, 0 or NaN.
    """
    is_within_threshold = absolute_errors <= threshold_years + _ERROR_TOLERANCE_YEARS
    return to_percent(is_within_threshold, ~np.isnan(absolute_errors))


def to_age_classes(years: np.ndarray, class_edges: Sequence[int]) -> np.ndarray:
    """Round `years` and return their class indices. `class_edges` are the class lower bounds."""
    return np.digitize(np.round(years), class_edges) - 1


def _compute_age_scores(
    predicted_ages: np.ndarray,
    age_ranges: np.ndarray,
    class_edges: Sequence[int],
    cs_thresholds: Sequence[int],
) -> Scores:
    """Score exact ages by their error, and age ranges by class accuracy.

    `age_ranges` is `labels["age"]` of `compute_sample_scores`, which describes the other arguments.
    """
    is_missing = (age_ranges[:, 0] < 0) | np.isnan(predicted_ages)
    min_ages, max_ages = np.where(is_missing, np.nan, age_ranges.T.astype(float))
    absolute_errors = np.where(min_ages == max_ages, np.abs(predicted_ages - min_ages), np.nan)
    scores = {"age_mae": absolute_errors}
    for threshold in cs_thresholds:
        scores[f"age_cs{threshold}"] = compute_cumulative_score(absolute_errors, threshold)
    if class_edges:
        predicted_classes = to_age_classes(predicted_ages, class_edges)
        true_classes = to_age_classes(min_ages, class_edges)
        scores["age_accuracy"] = to_percent(predicted_classes == true_classes, min_ages < max_ages)
    return scores


def compute_threshold_scores(
    predicted_ages: np.ndarray, minor_mask: np.ndarray, adult_mask: np.ndarray, challenge_age: float
) -> Scores:
    """Compute the per-sample scores of the error rates of an age check, such as "at least 18".

    A false positive is an accepted minor, and a false negative is a rejected adult.

    Args:
        predicted_ages: Predictions [n] in years, which are not rounded.
        minor_mask: True [n] where the true age is below the legal age.
        adult_mask: True [n] where the true age is at least the legal age.
        challenge_age: The minimum predicted age at which a person is accepted, in years.

    Returns:
        Scores [n] for each of `ERROR_RATE_NAMES`: 100 for an error, 0 if correct, and NaN
        if the rate does not apply to the sample.
    """
    has_prediction = ~np.isnan(predicted_ages)
    return {
        FALSE_POSITIVE_RATE: to_percent(
            predicted_ages >= challenge_age, minor_mask & has_prediction
        ),
        FALSE_NEGATIVE_RATE: to_percent(
            predicted_ages < challenge_age, adult_mask & has_prediction
        ),
    }


def compute_age_interval_scores(intervals: np.ndarray, true_ages: np.ndarray) -> Scores:
    """Compute the per-sample scores of `age_coverage`, in percent, and `age_interval_width`.

    Args:
        intervals: Predicted inclusive bounds [n, 2] in years, NaN for a sample that has none.
        true_ages: Exact labels [n] in years, NaN where missing.
    """
    low, high = intervals.T
    is_covered = (low <= true_ages) & (true_ages <= high)
    return {
        "age_coverage": to_percent(is_covered, ~np.isnan(low + true_ages)),
        "age_interval_width": high - low,
    }


def _compute_accuracy(probabilities: np.ndarray, labels: np.ndarray, top_k: int = 1) -> np.ndarray:
    top_classes = np.argsort(-probabilities, axis=-1, kind="stable")[:, :top_k]
    is_correct = (top_classes == labels[:, None]).any(1)
    valid_mask = (labels >= 0) & ~np.isnan(probabilities[:, 0])
    return to_percent(is_correct, valid_mask)


def compute_sample_scores(
    predictions: Mapping[str, np.ndarray],
    labels: Mapping[str, np.ndarray],
    class_edges: Sequence[int],
    cs_thresholds: Sequence[int] = (5,),
) -> Scores:
    """Compute every score that applies to a model's outputs.

    Args:
        predictions: The result of `decode_logits`: values [n] or probabilities [n, class_count].
        labels: The ground truth, by `Target.label_key`. "age" is [n, 2], the minimum and maximum in
            years, and the other labels are [n]. A missing age or class is -1, and a missing value
            of any other regression output is NaN.
        class_edges: The lower bound of each age class in years, or empty for no `age_accuracy`.
        cs_thresholds: The thresholds of the cumulative scores, in years.

    Returns:
        Scores [n] by metric name. `*_mae` has the unit of the label; the others are percentages.
        `*_pap`, the percentage of acceptable predictions, counts relative errors below 10%.
    """
    scores: Scores = {}
    for name, values in predictions.items():
        if name == "age" and values.ndim == 1:
            scores |= _compute_age_scores(values, labels[name], class_edges, cs_thresholds)
        elif name == "class":
            for top_k in (1, 5):
                scores[f"top{top_k}"] = _compute_accuracy(values, labels["label"], top_k)
        elif values.ndim == 2:
            scores[f"{name}_accuracy"] = _compute_accuracy(values, labels[name])
        else:
            absolute_errors = np.abs(values - labels[name])
            is_within_tolerance = absolute_errors < _PAP_RELATIVE_ERROR * labels[name]
            scores[f"{name}_mae"] = absolute_errors
            scores[f"{name}_pap"] = to_percent(is_within_tolerance, ~np.isnan(absolute_errors))
    return scores


def sum_scores(scores: Scores) -> dict[str, np.ndarray]:
    """Reduce each array in `scores` to [sum, count] over its values that are not NaN."""
    return {
        name: np.array([np.nansum(values), np.sum(~np.isnan(values))])
        for name, values in scores.items()
    }


def compute_means(totals: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Return the mean of each [sum, count] pair in `totals`, omitting those with count 0."""
    return {name: float(total / count) for name, (total, count) in totals.items() if count}


def compute_moments(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute the per-sample moments. Their means are the input of `derive_dispersion_metrics`.

    Args:
        predictions: Predicted values [n].
        labels: True values [n].

    Returns:
        The rows x, y, x², y² and (x - y)², [MOMENT_COUNT, n], where x is `predictions` and y
        is `labels`, both minus the mean label. A column is NaN if either input is NaN.
    """
    valid_mask = ~np.isnan(predictions - labels)
    # Centering avoids catastrophic cancellation in the variances.
    label_mean = labels[valid_mask].mean(dtype=float) if valid_mask.any() else 0.0
    x = np.where(valid_mask, predictions.astype(float) - label_mean, np.nan)
    y = np.where(valid_mask, labels.astype(float) - label_mean, np.nan)
    return np.stack([x, y, x**2, y**2, (x - y) ** 2])


def derive_dispersion_metrics(name: str, mean_moments: Iterable[np.ndarray]) -> Scores:
    """Derive the mean signed error and the BEFiT paper's regression metrics from moments.

    Args:
        name: The output name, which prefixes the metric names.
        mean_moments: The mean over samples of each row of `compute_moments`. The means may be
            scalars, or arrays of one shape, such as one value per bootstrap resample.

    Returns:
        `NAME_mean_error` (predicted minus true), `NAME_rmse`, `NAME_deviation` (the standard
        deviation of the error) and `NAME_rho` (the Pearson correlation, NaN if the predictions or
        the labels are constant).
    """
    mean_x, mean_y, mean_square_x, mean_square_y, mean_squared_error = mean_moments
    variance_x = mean_square_x - mean_x**2
    variance_y = mean_square_y - mean_y**2
    error_variance = mean_squared_error - (mean_x - mean_y) ** 2
    covariance = (variance_x + variance_y - error_variance) / 2
    has_variance_x = variance_x > _ZERO_VARIANCE_RATIO * mean_square_x
    has_variance_y = variance_y > _ZERO_VARIANCE_RATIO * mean_square_y
    variance_product = np.where(has_variance_x & has_variance_y, variance_x * variance_y, np.nan)
    return {
        f"{name}_mean_error": mean_x - mean_y,
        f"{name}_rmse": np.sqrt(mean_squared_error),
        f"{name}_deviation": np.sqrt(np.maximum(error_variance, 0)),
        f"{name}_rho": (covariance / np.sqrt(variance_product)).clip(-1, 1),
    }


def compute_dispersion_metrics(
    name: str, predictions: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    """Compute the metrics of `derive_dispersion_metrics`, omitting the undefined ones.

    Args:
        name: The output name, which prefixes the metric names.
        predictions: Predicted values [n].
        labels: True values [n], NaN where missing.
    """
    moments = compute_moments(predictions, labels)
    if np.isnan(moments).all():
        return {}
    metrics = derive_dispersion_metrics(name, np.nanmean(moments, 1))
    return {key: float(value) for key, value in metrics.items() if not np.isnan(value)}


def compute_bootstrap_means(
    scores: np.ndarray, cluster_ids: np.ndarray, resample_count: int = BOOTSTRAP_RESAMPLE_COUNT
) -> np.ndarray:
    """Compute mean scores under a cluster bootstrap with a fixed seed.

    All rows of `scores` use the same resamples, so the difference between two rows is a paired
    comparison.

    Args:
        scores: The scores [k, n] of k metrics on n samples.
        cluster_ids: Consecutive integers [n] from 0. Samples with equal ids are drawn together.
        resample_count: The number of resamples.

    Returns:
        Means [k, 1 + resample_count]. Column 0 has the means of the original samples. A mean is NaN
        if its resample has no valid score.
    """
    cluster_count = int(cluster_ids.max()) + 1
    valid_mask = ~np.isnan(scores)
    # k rows of scores followed by k rows of counts, so that one matrix product sums both.
    rows = [*np.where(valid_mask, scores, 0), *valid_mask]
    cluster_totals = np.stack([np.bincount(cluster_ids, row, cluster_count) for row in rows])

    rng = np.random.default_rng(0)
    totals = [cluster_totals.sum(1, keepdims=True)]
    max_resamples_per_chunk = max(1, _MAX_INDICES_PER_CHUNK // cluster_count)
    for start in range(0, resample_count, max_resamples_per_chunk):
        chunk_resample_count = min(max_resamples_per_chunk, resample_count - start)
        indices = rng.integers(cluster_count, size=(chunk_resample_count, cluster_count))
        # A disjoint index range per resample lets one `bincount` call count the whole chunk.
        indices += cluster_count * np.arange(chunk_resample_count)[:, None]
        flat_frequencies = np.bincount(
            indices.ravel(), minlength=chunk_resample_count * cluster_count
        )
        frequencies = flat_frequencies.reshape(chunk_resample_count, cluster_count)
        totals.append(cluster_totals @ frequencies.T.astype(float))
    sums, counts = np.split(np.concatenate(totals, 1), 2)
    return sums / np.where(counts > 0, counts, np.nan)


def compute_percentile_interval(bootstrap_row: np.ndarray) -> list[float]:
    """Return the 95% percentile interval [low, high] of one metric.

    `bootstrap_row` is one row of the result of `compute_bootstrap_means`.
    """
    resampled_means = bootstrap_row[1:]
    return np.percentile(resampled_means[~np.isnan(resampled_means)], [2.5, 97.5]).tolist()


def compute_wilson_interval(is_event: np.ndarray, cluster_ids: np.ndarray) -> list[float]:
    """Compute the 95% Wilson interval of a rate, on the effective sample size of clustered data.

    Unlike a bootstrap interval, it does not collapse to a point if no event was observed.

    Args:
        is_event: Booleans [n], for n of at least 1.
        cluster_ids: Integers [n]. Samples with equal ids may be correlated.

    Returns:
        [low, high] in percent. If all ids differ, the effective sample size is n.
    """
    _, cluster_indices, cluster_sizes = np.unique(
        cluster_ids, return_inverse=True, return_counts=True
    )
    sample_count, rate = len(is_event), is_event.mean()
    cluster_residuals = np.bincount(cluster_indices, is_event) - rate * cluster_sizes
    rate_variance = np.sum(cluster_residuals**2) / sample_count**2
    # The minimum assumes perfect correlation within each cluster. It is also the fallback if
    # `rate_variance` is 0, because the correlation cannot be estimated then.
    min_effective_size = sample_count**2 / np.sum(cluster_sizes**2)
    effective_size = min_effective_size
    if rate_variance > _ZERO_VARIANCE_RATIO / sample_count**2:
        estimated_size = rate * (1 - rate) / rate_variance
        effective_size = np.clip(estimated_size, min_effective_size, sample_count)
    correction = _NORMAL_QUANTILE**2 / effective_size
    center = (rate + correction / 2) / (1 + correction)
    radius = np.sqrt(correction * rate * (1 - rate) + correction**2 / 4) / (1 + correction)
    # Despite rounding errors, the interval must contain `rate` and lie within [0, 1].
    bounds = np.clip([center - radius, center + radius], [0, rate], [rate, 1])
    return (100 * bounds).tolist()


def compute_winsorized_mean(ages: np.ndarray) -> float:
    """Return the mean of `ages` [n], in years, after clipping them to their median ± 6 years."""
    median = np.median(ages)
    clipped_ages = ages.clip(median - _WINSORIZE_RADIUS_YEARS, median + _WINSORIZE_RADIUS_YEARS)
    return float(clipped_ages.mean())
