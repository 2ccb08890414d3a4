"""Per-sample predictions and scores, shared by `mivolo eval` and validation during training.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
A *sample* is one labelled person, scored in one view.
A *score* is a sample's contribution to a metric, which is the mean of the scores.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mivolo_jax import metrics
from mivolo_jax.data.labels import get_age_class_edges
from mivolo_jax.data.loading.loader import Batch
from mivolo_jax.data.records import UNREADABLE_IMAGE_REASON, Dataset, Record, SkippedRow
from mivolo_jax.decode import decode_logits
from mivolo_jax.inference.batching import prefetch_map
from mivolo_jax.spec import Spec

Arrays = dict[str, np.ndarray]
ForwardFunction = Callable[[list[np.ndarray]], np.ndarray]

PREDICTION_FIELDS = (
    "scores",
    "true_values",
    "predicted_values",
    "probabilities",
    "predicted_intervals",
)


@dataclass
class Predictions:
    """A model's predictions for n samples, with their labels and scores.

    Attributes:
        scores: By metric name, the per-sample scores [n]. NaN excludes a sample from that metric.
        true_values: By output name, the numeric labels. Ages are (minimum, maximum) in years,
            [n, 2], and classes are indices [n]; both are -1 if missing. Other regression labels
            are [n], and NaN if missing.
        predicted_values: By output name, the predicted numbers or most probable class indices [n].
        probabilities: By classification output name, the predicted class's probability [n].
        predicted_intervals: For a calibrated model, the key "age" has the lower and upper bounds
            [n, 2] in years. They are NaN for a sample whose view is not calibrated.
    """

    scores: Arrays = field(default_factory=dict)
    true_values: Arrays = field(default_factory=dict)
    predicted_values: Arrays = field(default_factory=dict)
    probabilities: Arrays = field(default_factory=dict)
    predicted_intervals: Arrays = field(default_factory=dict)

    @property
    def regression_outputs(self) -> list[str]:
        """The names of the outputs that predict a number rather than a class."""
        return [name for name in self.predicted_values if name not in self.probabilities]

    def get_exact_labels(self, output_name: str) -> np.ndarray:
        """Return the labels [n] of the regression output `output_name`.

        A label that is missing, or is a range of ages, is NaN.
        """
        labels = self.true_values[output_name]
        if labels.ndim == 1:
            return labels
        low, high = labels.T
        return np.where((low == high) & (low >= 0), low, np.nan)


@dataclass
class ViewResult(Predictions):
    """The predictions for one view.

    Attributes:
        records: The evaluated records, in the order of the arrays' rows.
        skipped: The records that are unreadable or have no usable crop for this view.
    """

    records: list[Record] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)


@dataclass
class Evaluation:
    """The result of one pass over a data set.

    Attributes:
        spec: The description of the model's inputs and outputs.
        dataset: The evaluated data set.
        age_class_edges: The first year of each age class; empty if no label is a range.
        views: The predictions by view name.
    """

    spec: Spec
    dataset: Dataset
    age_class_edges: tuple[int, ...]
    views: dict[str, ViewResult]


class _ViewLogits(NamedTuple):
    """The model's output for one view of a batch of n records.

    Attributes:
        view: The view's name.
        input_mask: Whether each record has each model input in this view, [n, input count].
        logits: One row for each record that has at least one input.
    """

    view: str
    input_mask: np.ndarray
    logits: np.ndarray


class Scorer:
    """Computes a model's predictions and per-sample scores on a data set.

    Args:
        spec: The description of the model's inputs and outputs.
        dataset: The data set that the batches' indices refer to.
        cs_thresholds: The error thresholds of the cumulative scores, in years. 5 gives `age_cs5`.
    """

    def __init__(self, spec: Spec, dataset: Dataset, cs_thresholds: Sequence[int] = (5,)) -> None:
        self._spec = spec
        self._dataset = dataset
        self._cs_thresholds = cs_thresholds
        ages = (record.age for record in dataset.records if record.age)
        self._age_class_edges = get_age_class_edges(ages) if dataset.has_record_list else ()

    def __call__(
        self,
        batches: Iterable[Batch],
        forward: ForwardFunction,
        views: Mapping[str, tuple[str, ...]],
        concurrent: bool = False,
    ) -> Evaluation:
        """Score every sample of `batches` in every view.

        Args:
            batches: At least one batch of the data set.
            forward: Maps uint8 crops [rows, size, size, 3], one array per model input, to logits
                [rows, outputs]. It is called exactly once per batch, even if `rows` is 0, because
                in multi-host training it is a collective operation.
            views: The model inputs that each view uses, such as `{"both": ("face", "body")}`. The
                inputs that a view does not use are replaced with black images.
            concurrent: Whether to call `forward` for two batches at a time, to overlap device
                transfers with computation. It must be False in multi-host training.

        Returns:
            Each view's predictions, in the order of the batches.
        """
        results = {view: ViewResult() for view in views}
        batch_predictions: dict[str, list[Predictions]] = {view: [] for view in views}

        def run_batch(batch: Batch) -> tuple[Batch, list[_ViewLogits]]:
            return batch, list(self._compute_view_logits(batch, forward, views))

        if concurrent:
            batch_outputs = prefetch_map(run_batch, batches, thread_count=2, prefetch_depth=1)
        else:
            batch_outputs = map(run_batch, batches)
        for batch, view_outputs in batch_outputs:
            records = [self._dataset.records[index] for index in batch.indices]
            for view, input_mask, logits in view_outputs:
                usable_mask = input_mask.any(1)
                results[view].records += itertools.compress(records, usable_mask)
                for row in np.flatnonzero(~usable_mask):
                    if batch.indices[row] in batch.read_errors:
                        reason = UNREADABLE_IMAGE_REASON
                    else:
                        reason = f"no usable crop for the view {view}"
                    record = records[row]
                    results[view].skipped.append(SkippedRow(record.files[0], record.line, reason))
                batch_predictions[view].append(self._score_rows(logits, batch, input_mask))
        for view, result in results.items():
            for field_name in PREDICTION_FIELDS:
                batch_arrays = [
                    getattr(predictions, field_name) for predictions in batch_predictions[view]
                ]
                setattr(result, field_name, _concatenate_arrays(batch_arrays))
        return Evaluation(self._spec, self._dataset, self._age_class_edges, results)

    def _compute_view_logits(
        self, batch: Batch, forward: ForwardFunction, views: Mapping[str, tuple[str, ...]]
    ) -> Iterator[_ViewLogits]:
        """Yield the logits of each of `views`, from a single call of `forward`."""
        input_names = self._spec.views  # the individual model inputs, unlike `views`
        sample_count = len(batch.indices)  # the arrays may have padding rows after these
        present_mask = batch.arrays["present"][:sample_count]
        # One row per (view, sample), with one column per model input.
        input_mask = np.concatenate(
            [present_mask & np.isin(input_names, view_inputs) for view_inputs in views.values()]
        )
        sample_indices = np.tile(np.arange(sample_count), len(views))
        usable_mask = input_mask.any(1)

        # A sample with no body has the same inputs in the views "face" and "both": run it once.
        unique_rows, inverse_indices = np.unique(
            np.column_stack([input_mask, sample_indices])[usable_mask], axis=0, return_inverse=True
        )
        unique_input_mask, unique_sample_indices = unique_rows[:, :-1], unique_rows[:, -1]
        if len(unique_rows) == sample_count and unique_input_mask.all():
            # Every sample runs once with all of its inputs, so the crops need not be copied.
            inputs = [batch.arrays[name][:sample_count] for name in input_names]
        else:
            inputs = [batch.arrays[name][unique_sample_indices] for name in input_names]
            for input_index, crops in enumerate(inputs):
                crops[unique_input_mask[:, input_index] == 0] = 0  # an unused input is black
        logits = forward(inputs)[inverse_indices.ravel()]

        view_masks = np.split(input_mask, len(views))
        view_end_indices = np.cumsum([mask.any(1).sum() for mask in view_masks])
        logits_by_view = np.split(logits, view_end_indices[:-1])
        for view, mask, view_logits in zip(views, view_masks, logits_by_view, strict=True):
            yield _ViewLogits(view, mask, view_logits)

    def _score_rows(self, logits: np.ndarray, batch: Batch, input_mask: np.ndarray) -> Predictions:
        rows = np.flatnonzero(input_mask.any(1))
        decoded_outputs = decode_logits(self._spec, logits)
        labels = {
            target.label_key: batch.arrays[target.label_key][rows] for target in self._spec.outputs
        }
        scores = metrics.compute_sample_scores(
            decoded_outputs, labels, self._age_class_edges, self._cs_thresholds
        )
        true_values = {target.name: labels[target.label_key] for target in self._spec.outputs}
        predictions = Predictions(scores, true_values)
        for name, values in decoded_outputs.items():
            if values.ndim == 2:  # class probabilities
                predictions.predicted_values[name] = values.argmax(1)
                predictions.probabilities[name] = values.max(1)
            else:
                predictions.predicted_values[name] = values
        if calibration := self._spec.calibration:
            present_inputs = dict(zip(self._spec.views, input_mask[rows].T, strict=True))
            intervals = calibration.compute_intervals(decoded_outputs["age"], present_inputs)
            predictions.predicted_intervals["age"] = intervals
            predictions.scores |= metrics.compute_age_interval_scores(
                intervals, predictions.get_exact_labels("age")
            )
        return predictions


def _concatenate_arrays(batch_arrays: Sequence[Arrays]) -> Arrays:
    return {
        key: np.concatenate([arrays[key] for arrays in batch_arrays]) for key in batch_arrays[0]
    }
