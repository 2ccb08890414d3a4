"""Per-sample losses for regression and classification."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mivolo_jax.data.labels import MAX_AGE, Age

_LDS_KERNEL_OFFSETS = np.arange(-2, 3)  # in years
_LDS_SIGMA_YEARS = 2.0


def compute_lds_weights(ages: Iterable[Age]) -> np.ndarray:
    """Return loss weights from label distribution smoothing (LDS; Yang et al. 2021).

    Args:
        ages: Each training sample's (minimum, maximum) age in years.

    Returns:
        A float32 weight for each year, [MAX_AGE + 1], whose mean over `ages` is 1.
    """
    years = np.arange(MAX_AGE + 1)
    age_ranges, sample_counts = np.unique(
        np.array(list(ages)).reshape(-1, 2), axis=0, return_counts=True
    )
    is_year_in_range = (age_ranges[:, :1] <= years) & (years <= age_ranges[:, 1:])
    # A sample with an age range contributes equally to each year in it.
    histogram = sample_counts @ (is_year_in_range / is_year_in_range.sum(1, keepdims=True))
    gaussian_kernel = np.exp(-(_LDS_KERNEL_OFFSETS**2) / (2 * _LDS_SIGMA_YEARS**2))
    density = np.convolve(histogram, gaussian_kernel, "same")
    weights = np.where(density > 0, np.maximum(density, 1e-9) ** -0.5, 0)
    middle_years = age_ranges.sum(1) // 2
    mean_weight = np.average(weights[middle_years], weights=sample_counts)
    return (weights / mean_weight).astype(np.float32)


def compute_range_error(predicted: Array, low: Array, high: Array, inset: float) -> Array:
    """Return the signed distance [n] from `predicted` to the range from `low` to `high`, all [n].

    The range first shrinks towards its centre by the fraction `inset`: at 0 the error is zero
    anywhere in the range, and at 1 only at its centre.
    """
    margin = inset * (high - low) / 2
    return predicted - jnp.clip(jax.lax.stop_gradient(predicted), low + margin, high - margin)


def compute_regression_loss(error: Array, loss_name: str, huber_delta: float) -> Array:
    """Return the elementwise loss of a regression error.

    Args:
        error: Prediction minus target, on the scale of the model's output.
        loss_name: "mse", "mae", "huber" or "focal_mse".
        huber_delta: The error at which "huber" becomes linear, on the same scale.
    """
    if loss_name == "mae":
        return error * jnp.sign(error)  # unlike `abs`, it has zero gradient inside an age range
    if loss_name == "huber":
        return optax.huber_loss(error, delta=huber_delta) / huber_delta
    if loss_name == "focal_mse":
        # Focal-R (Yang et al. 2021), with the authors' beta of 20 for targets scaled to unit width.
        return error**2 * (2 * jax.nn.sigmoid(20 * jnp.abs(error)) - 1)
    return error**2


def compute_cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Return the softmax cross-entropy per sample, [n].

    Args:
        logits: [n, classes].
        labels: Class indices [n]. A missing label is -1, and its loss is 0.
        smoothing: The label smoothing, from 0 to 1.
    """
    one_hot = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    targets = optax.smooth_labels(one_hot, smoothing)
    return jnp.where(labels >= 0, optax.softmax_cross_entropy(logits, targets), 0)
