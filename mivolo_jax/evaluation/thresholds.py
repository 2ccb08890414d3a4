"""The error rates of an age check, which `AgeThreshold` defines.

A *minor* is a person whose true age is below the threshold, and an *adult* is anyone else. A false
positive is an accepted minor, and a false negative is a rejected adult.
"""

import logging
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mivolo_jax import metrics
from mivolo_jax.data.labels import MAX_AGE
from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.groups import format_age, get_completed_age, group_rows_by_value
from mivolo_jax.evaluation.intervals import compute_subject_ids, summarize_rates
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.scoring import Arrays
from mivolo_jax.spec import Spec

log = logging.getLogger(__name__)

# The challenge ages that `summarize_by_challenge` reports extend at least this many years beyond
# `AgeThreshold.threshold` and `AgeThreshold.challenge`.
_CURVE_YEARS_AFTER_THRESHOLD = 25
_CURVE_YEARS_AFTER_CHALLENGE = 5


@dataclass(frozen=True)
class AgeThreshold:
    """An age check, which accepts a person whose predicted age is at least `challenge`.

    Attributes:
        threshold: The minimum true age, in years, of a person who should be accepted.
        challenge: The minimum predicted age, in years, at which a person is accepted.
    """

    threshold: int
    challenge: float

    def compute_scores(self, records: Sequence[Record], predicted_ages: np.ndarray) -> Arrays:
        """Return both error rates' scores [n] for `records` and their `predicted_ages` [n].

        A score is 100 for an error, 0 if correct, and NaN if the rate does not apply to the record.
        """
        ages = np.array([get_completed_age(record) or (-1, -1) for record in records], int)
        min_ages, max_ages = ages.reshape(-1, 2).T  # -1 for a record without an age
        minor_mask = (min_ages >= 0) & (max_ages < self.threshold)
        adult_mask = min_ages >= self.threshold
        return metrics.compute_threshold_scores(
            predicted_ages, minor_mask, adult_mask, self.challenge
        )

    def check_model_and_dataset(self, spec: Spec, dataset: Dataset) -> None:
        """Check that the error rates can be computed for the model `spec` on `dataset`.

        Raises:
            UserError: If the model predicts no age in years, `dataset` has no age labels, or a
                label is an age class that includes both minors and adults.
        """
        if not any(target.name == "age" and not target.classes for target in spec.outputs):
            raise UserError(
                "threshold (--threshold) requires a model that predicts an age in years. Omit it."
            )
        records = dataset.records if dataset.has_record_list else []  # lazy data sets have no ages
        ages = [age for age in map(get_completed_age, records) if age]
        if not ages:
            raise UserError(
                "threshold (--threshold) requires age labels, and the data has none. Omit it."
            )
        # An age class that spans the threshold is an error rather than skipped, because skipping it
        # would remove the ages at which most errors occur.
        spanning_ages = [(low, high) for low, high in ages if low < self.threshold <= high]
        if spanning_ages:
            low, high = spanning_ages[0]
            suggested_threshold = low if low > 0 else high + 1
            raise UserError(
                f"threshold (--threshold) is {self.threshold}, but {len(spanning_ages):,} of the "
                f"labels are age classes that span it, such as {format_age((low, high))}. Use "
                "exact ages, or a threshold at which a class starts, such as "
                f"{suggested_threshold}."
            )
        minor_count = sum(high < self.threshold for _, high in ages)
        message = "Every age label is %s %d, so %s is undefined"
        if minor_count == 0:
            log.warning(message, "at least", self.threshold, metrics.FALSE_POSITIVE_RATE)
        elif minor_count == len(ages):
            log.warning(message, "under", self.threshold, metrics.FALSE_NEGATIVE_RATE)

    def summarize_by_age(self, samples: Samples) -> dict[str, Any]:
        """Return the result of `summarize_rates` for each true age or age class in `samples`."""
        ages = map(get_completed_age, samples.records)
        subject_ids = compute_subject_ids(samples.subjects)
        rows_by_age = group_rows_by_value(format_age(age) if age else "" for age in ages)
        summaries = {
            age: summarize_rates(samples.scores, subject_ids[rows], rows)
            for age, rows in rows_by_age.items()
        }
        return {age: summary for age, summary in summaries.items() if summary}

    def summarize_by_challenge(self, samples: Samples) -> list[dict[str, Any]]:
        """Return the error rates of `samples` for each challenge age from `threshold` upward."""
        max_challenge = max(
            self.threshold + _CURVE_YEARS_AFTER_THRESHOLD,
            math.ceil(self.challenge) + _CURVE_YEARS_AFTER_CHALLENGE,
        )
        minor_mask = ~np.isnan(samples.scores[metrics.FALSE_POSITIVE_RATE])
        adult_mask = ~np.isnan(samples.scores[metrics.FALSE_NEGATIVE_RATE])
        subject_ids = compute_subject_ids(samples.subjects)
        curve = []
        for challenge in sorted({*range(self.threshold, max_challenge + 1), self.challenge}):
            scores = metrics.compute_threshold_scores(
                samples.predicted_values["age"], minor_mask, adult_mask, challenge
            )
            rates = summarize_rates(scores, subject_ids, np.arange(len(samples)))
            curve.append({"challenge": challenge, **rates})
        return curve


def parse_age_threshold(threshold: Any, challenge: Any) -> AgeThreshold | None:
    """Validate the `threshold` and `challenge` options. Returns None if both are None."""
    if threshold is None:
        if challenge is not None:
            raise UserError(
                "challenge (--challenge) requires threshold (--threshold), the true age from "
                "which a person should be accepted, such as 18."
            )
        return None
    if not _is_valid_age(threshold, minimum=1) or threshold % 1 != 0:
        raise UserError(
            f"threshold (--threshold) must be an integer from 1 to {MAX_AGE}, not {threshold!r}."
        )
    if challenge is None:
        challenge = threshold
    if not _is_valid_age(challenge, minimum=threshold):
        raise UserError(
            f"challenge (--challenge) must be a number from the threshold, {threshold}, to "
            f"{MAX_AGE}, not {challenge!r}."
        )
    is_integer = challenge % 1 == 0  # reports then show 25 rather than 25.0
    return AgeThreshold(int(threshold), int(challenge) if is_integer else float(challenge))


def _is_valid_age(age: Any, minimum: float) -> bool:
    return isinstance(age, numbers.Real) and minimum <= float(age) <= MAX_AGE
