"""The samples with the largest prediction errors, and their thumbnails."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.evaluation.samples import Samples, get_view_files
from mivolo_jax.vision import crops

_MAX_ERRORS_PER_OUTPUT = 10
_THUMBNAIL_SIZE_PIXELS = 96


@dataclass(frozen=True)
class Misprediction:
    """One row of the report's table of largest errors.

    Attributes:
        row: The sample's index in its `Samples`.
        image: The image's file name.
        boxes: The face and body boxes, as text.
        label: The true value or class, as text.
        prediction: The predicted value, or the predicted class and its probability, as text.
    """

    row: int
    image: str
    boxes: str
    label: str
    prediction: str


def find_largest_errors(samples: Samples) -> dict[str, list[Misprediction]]:
    """Return the ten largest errors of each model output in `samples`, largest first.

    Regression errors are ranked by the distance from the label or its range, and classification
    errors by the probability of the wrong class. An output without errors is omitted.
    """
    largest_errors = {}
    for output_name in samples.predicted_values:
        magnitudes = _compute_error_magnitudes(samples, output_name)
        top_rows = np.argsort(-magnitudes, kind="stable")[:_MAX_ERRORS_PER_OUTPUT]
        mispredictions = [
            _build_misprediction(samples, output_name, int(row))
            for row in top_rows
            if magnitudes[row] > 0
        ]
        if mispredictions:
            largest_errors[output_name] = mispredictions
    return largest_errors


def _compute_error_magnitudes(samples: Samples, output_name: str) -> np.ndarray:
    """Return each sample's error [n]. It is 0 or NaN if the label or the prediction is missing."""
    true_values = samples.true_values[output_name]
    predicted_values = samples.predicted_values[output_name]
    if output_name in samples.probabilities:
        is_misclassified = (true_values >= 0) & (true_values != predicted_values)
        return np.where(is_misclassified, samples.probabilities[output_name], 0)
    if true_values.ndim == 1:
        return np.abs(predicted_values - true_values)
    min_ages, max_ages = true_values.T
    distances_from_range = np.abs(predicted_values - predicted_values.clip(min_ages, max_ages))
    return np.where(min_ages >= 0, distances_from_range, 0)


def _build_misprediction(samples: Samples, output_name: str, row: int) -> Misprediction:
    predicted_value = samples.predicted_values[output_name][row]
    if output_name in samples.probabilities:
        class_name = samples.classes[output_name][predicted_value]
        prediction = f"{class_name} ({samples.probabilities[output_name][row]:.1%})"
    else:
        prediction = f"{predicted_value:.2f}"
    return Misprediction(
        row=row,
        image=samples.images[row],
        boxes=samples.boxes[row],
        label=samples.label_texts[output_name][row],
        prediction=prediction,
    )


def render_thumbnail(dataset: Dataset, record: Record, view: str) -> bytes:
    """Return a small square JPEG of one sample.

    Args:
        dataset: The data set to read the image from.
        record: The sample. If it has no usable box, the thumbnail shows the full image.
        view: The name of the scored inputs. "body" selects the body box. Any other name selects the
            face box, or the body box if there is no face box.
    """
    image = dataset.read_image(get_view_files(record, view)[0])
    box = record.body if view == "body" else (record.face or record.body)
    # Pass `box` as the face box, because a face crop has no erased regions.
    crop, _ = crops.crop_person(image, (box, None), (), crops.CROP_RULES["annotations"])
    thumbnail = crops.letterbox(
        image if crop is None else crop, _THUMBNAIL_SIZE_PIXELS, padding_level=255
    )
    buffer = io.BytesIO()
    Image.fromarray(thumbnail).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
