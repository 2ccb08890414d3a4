"""Fitting split-conformal age intervals whose width depends on the predicted age.

A *subject* is one person, who may have several rows. The subjects are randomly split into two sets.
The first set is used to estimate the lower and upper quantiles of the error near each predicted
age. The second set determines one factor that scales those bounds to the requested coverage. The
coverage guarantee depends only on that factor, so it holds even if the quantiles are inaccurate.

Every subject has the same total weight, however many rows it has, as in the hierarchical conformal
prediction of Lee, Barber and Willett (2023).
"""

import math

import numpy as np

from mivolo_jax.age_intervals import ViewCalibration

_QUANTILE_SUBJECT_FRACTION = 0.5  # the fraction of the subjects in the first set
_MIN_SUBJECT_COUNT = 100
# The bounds are noisy if fewer subjects than this are expected to fall outside their intervals.
_MIN_UNCOVERED_SUBJECT_COUNT = 20
# The bounds are estimated at evenly spaced predicted ages (knots), and interpolated between them.
_KNOT_SPACING_YEARS = 2.5
# A knot's kernel window contains at least this many subjects, and is then widened by the margin.
_MIN_WINDOW_SUBJECT_COUNT = 40
_WINDOW_MARGIN_YEARS = 3
# The minimum distance between a predicted age and each bound. It also prevents division by zero.
_MIN_OFFSET_YEARS = 0.5
# Candidate fractions of the miscoverage (1 - coverage) to assign to the lower tail. Errors are
# skewed for children and for old people, where unequal tails give a shorter interval.
_LOWER_TAIL_FRACTIONS = np.linspace(0.25, 0.75, 13)


def get_min_subject_count(coverage: float) -> int:
    """Return the number of subjects that `fit_intervals` needs for the fraction `coverage`."""
    return max(_MIN_SUBJECT_COUNT, round(_MIN_UNCOVERED_SUBJECT_COUNT / (1 - coverage)))


def fit_intervals(
    view: str,
    predicted_ages: np.ndarray,
    true_ages: np.ndarray,
    subjects: np.ndarray,
    coverage: float,
) -> ViewCalibration:
    """Fit the age intervals of one view. The result does not depend on the order of the rows.

    Args:
        view: The name of the model inputs that the predictions used, such as "face+body".
        predicted_ages: The predicted ages in years, [n].
        true_ages: The labelled ages in years, [n].
        subjects: Each row's subject, as sortable keys [n]. At least
            `get_min_subject_count(coverage)` must be distinct.
        coverage: The probability that a new subject's interval contains the true age.
    """
    predicted_ages = predicted_ages.astype(np.float64)
    errors = true_ages - predicted_ages
    _, subject_indices, row_counts = np.unique(subjects, return_inverse=True, return_counts=True)
    weights = 1 / row_counts[subject_indices]
    shuffled_positions = np.random.default_rng(0).permutation(len(row_counts))
    quantile_subject_count = int(_QUANTILE_SUBJECT_FRACTION * len(row_counts))
    is_quantile_row = shuffled_positions[subject_indices] < quantile_subject_count

    knot_ages, lower_offsets, upper_offsets = _estimate_bounds(
        predicted_ages[is_quantile_row], errors[is_quantile_row], weights[is_quantile_row], coverage
    )
    # A row's score is the smallest factor for which its interval contains the true age.
    conformal_scores = np.maximum(
        errors / np.interp(predicted_ages, knot_ages, lower_offsets),
        errors / np.interp(predicted_ages, knot_ages, upper_offsets),
    )
    scaling_subject_count = len(row_counts) - quantile_subject_count
    # The finite-sample correction of split-conformal prediction.
    quantile_level = coverage * (scaling_subject_count + 1) / scaling_subject_count
    scale_factor = _compute_quantiles(
        conformal_scores[~is_quantile_row], weights[~is_quantile_row], quantile_level
    )
    return ViewCalibration(
        view,
        tuple(knot_ages.tolist()),
        tuple((scale_factor * lower_offsets).tolist()),
        tuple((scale_factor * upper_offsets).tolist()),
        len(predicted_ages),
    )


def _estimate_bounds(
    predicted_ages: np.ndarray, errors: np.ndarray, weights: np.ndarray, coverage: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ascending knot ages [k], and the error's lower and upper bound [k] at each."""
    min_age, max_age = _compute_quantiles(predicted_ages, weights, np.array([0.005, 0.995]))
    max_age = max(max_age, min_age + 1)
    knot_ages = np.linspace(
        min_age, max_age, math.ceil((max_age - min_age) / _KNOT_SPACING_YEARS) + 1
    )
    window_fraction = min(_MIN_WINDOW_SUBJECT_COUNT / weights.sum(), 1)
    bounds = []
    for knot_age in knot_ages:
        distances = np.abs(predicted_ages - knot_age)
        bandwidth = _compute_quantiles(distances, weights, window_fraction) + _WINDOW_MARGIN_YEARS
        # The Epanechnikov kernel.
        local_weights = weights * np.maximum(1 - (distances / bandwidth) ** 2, 0)
        # Raise the local coverage by one standard error, as a margin for ages with few rows.
        effective_count = local_weights.sum() ** 2 / (local_weights**2 / weights).sum()
        standard_error = math.sqrt(coverage * (1 - coverage) / effective_count)
        uncovered_fraction = max(1 - coverage - standard_error, 0)
        lower_levels = uncovered_fraction * _LOWER_TAIL_FRACTIONS
        levels = np.array([lower_levels, lower_levels + (1 - uncovered_fraction)])
        lower_candidates, upper_candidates = _compute_quantiles(errors, local_weights, levels)
        lower_candidates = np.minimum(lower_candidates, -_MIN_OFFSET_YEARS)
        upper_candidates = np.maximum(upper_candidates, _MIN_OFFSET_YEARS)
        shortest_index = np.argmin(upper_candidates - lower_candidates)
        bounds.append((lower_candidates[shortest_index], upper_candidates[shortest_index]))
    lower_offsets, upper_offsets = np.array(bounds).T
    return knot_ages, lower_offsets, upper_offsets


def _compute_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: float | np.ndarray
) -> np.ndarray:
    """Return the weighted quantiles of `values` at `levels`, without interpolation."""
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")
