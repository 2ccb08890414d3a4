"""Running the model on a batch of crops, and converting its output to one value per person.

A batch is a dict of arrays (see `host_jobs.get_row_layout`). Each row holds one person's crops, one
for each view (model input, such as "face"), and a mask of the crops that are usable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mivolo_jax.data.loading.shared_memory import Arrays, allocate_arrays
from mivolo_jax.data.views import Crops, Views
from mivolo_jax.decode import decode_logits, get_class_names
from mivolo_jax.errors import UserError
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.person import TOP_CLASS_COUNT, Person, Predictions, build_person
from mivolo_jax.inference.stages import host_jobs
from mivolo_jax.inference.stages.host_jobs import PRESENT_MASK_KEY
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.stages.run import ModelCall
from mivolo_jax.models import ops
from mivolo_jax.runtime import get_devices
from mivolo_jax.spec import Spec

# If a larger fraction of the rows has a usable crop, running the model on the whole batch is
# cheaper than first copying those rows to a smaller batch.
_MAX_COPIED_ROW_FRACTION = 7 / 8


def create_model_call(
    process_rows: Callable[[Model, Arrays], list[Any]], model: Model, views: Views
) -> ModelCall:
    """Bind `process_rows`, which is `predict_rows` or `embed_rows`, to `model` and its `views`."""
    target_platform = ops.target.value

    def run_model(arrays: Arrays) -> list[Any]:
        # `ops.target` is thread-local, so the stage's thread must enter it again.
        with ops.target(target_platform):
            return process_rows(model, arrays)

    device_count = len(get_devices(model.dtype))
    # `BatchStage` runs two batches concurrently, which together have `model.batch_size` rows.
    batch_size = model.batch_size // 2
    return ModelCall(
        run_model, views, _treats_black_as_missing(model.spec), batch_size, device_count
    )


def predict_crops(model: Model, rows: Sequence[Crops]) -> list[Predictions]:
    """Return the predictions for `rows`, each a dict of one person's crops [size, size, 3]."""
    spec = model.spec
    layout = host_jobs.get_row_layout(spec.views, spec.preprocessing.size, len(rows))
    arrays = allocate_arrays(layout)
    black_is_missing = _treats_black_as_missing(spec)
    for row, crops in enumerate(rows):
        host_jobs.write_row(arrays, row, crops, spec.views, black_is_missing)
    return predict_rows(model, arrays)


def predict_rows(model: Model, arrays: Arrays) -> list[Predictions]:
    """Return the predictions for each row of `arrays`, which `host_jobs.write_row` has filled.

    A row with no usable crop gets an empty dict.
    """
    spec = model.spec
    if spec.task == "embedding":
        raise UserError(
            "This model has no head, so it outputs only embeddings. Call estimator.embed, or run "
            "`mivolo embed`."
        )
    predictions: list[Predictions] = [{} for _ in arrays[PRESENT_MASK_KEY]]
    indices, logits = _run_on_usable_rows(model, arrays, "logits")
    if not len(indices):
        return predictions
    decoded_outputs = decode_logits(spec, logits)
    if spec.calibration:
        present_mask_by_view = dict(
            zip(spec.views, arrays[PRESENT_MASK_KEY][indices].T, strict=True)
        )
        decoded_outputs["age_interval"] = spec.calibration.compute_intervals(
            decoded_outputs["age"], present_mask_by_view
        )
    class_names = get_class_names(spec)
    for name, values in decoded_outputs.items():
        valid_mask = ~np.isnan(values).reshape(len(values), -1).any(1)
        valid_indices = indices[valid_mask].tolist()
        columns = _convert_outputs(name, values[valid_mask], class_names.get(name, ()))
        for key, column in columns.items():
            for index, value in zip(valid_indices, column, strict=True):
                predictions[index][key] = value
    return predictions


def embed_rows(model: Model, arrays: Arrays) -> list[np.ndarray | None]:
    """Return an embedding [width] for each row of `arrays`, or None if it has no usable crop."""
    embeddings: list[np.ndarray | None] = [None] * len(arrays[PRESENT_MASK_KEY])
    indices, usable_embeddings = _run_on_usable_rows(model, arrays, "embedding")
    for index, embedding in zip(indices, usable_embeddings, strict=True):
        embeddings[index] = embedding
    return embeddings


def build_people(item: Item, track_numbers: Sequence[int] = ()) -> list[Person]:
    """Return a `Person` for each entry of `item.boxes`.

    Args:
        item: A processed image, with its `boxes`, any `scores`, and the predictions in `outputs`.
        track_numbers: For a video frame, each person's track number; otherwise empty.
    """
    people = []
    for index, boxes in enumerate(item.boxes or ()):
        scores = item.scores[index] if index < len(item.scores) else (None, None)
        track_number = track_numbers[index] if track_numbers else None
        people.append(build_person(item.outputs[index], boxes, scores, track_number))
    return people


def _treats_black_as_missing(spec: Spec) -> bool:
    """Return whether the model treats an all-black crop as a missing view, as age models do."""
    return spec.task == "age"


def _run_on_usable_rows(
    model: Model, arrays: Arrays, output_name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows with a usable crop, and their "logits" or "embedding"."""
    present_mask = arrays[PRESENT_MASK_KEY]
    indices = np.flatnonzero(present_mask.any(1))
    if not len(indices):
        return indices, np.empty(0)
    copies_rows = len(indices) <= _MAX_COPIED_ROW_FRACTION * len(present_mask)
    inputs: list[np.ndarray | None] = []
    for view, has_any_crop in zip(model.spec.views, present_mask.any(0), strict=True):
        if has_any_crop:
            inputs.append(arrays[view][indices] if copies_rows else arrays[view])
        else:
            inputs.append(None)
    output = getattr(model(*inputs), output_name)
    return indices, output if copies_rows else output[indices]


def _convert_outputs(name: str, values: np.ndarray, class_names: Sequence[str]) -> dict[str, list]:
    """Convert one decoded output to Python values.

    Args:
        name: The output's name, such as "age" or "gender".
        values: [n] for a regression output, [n, 2] for "age_interval", or the probabilities
            [n, len(class_names)].
        class_names: Empty unless `values` are probabilities.

    Returns:
        A list of n values for each key that the output adds to `Predictions`, such as "gender" and
        "gender_probability".
    """
    if not class_names:
        return {name: values.tolist()}
    if name == "class":  # The output of an image classifier.
        top_indices = np.argsort(-values)[:, :TOP_CLASS_COUNT]
        top_probabilities = np.take_along_axis(values, top_indices, 1)
        top_classes = [
            [
                {"label": class_names[index], "probability": probability}
                for index, probability in zip(indices, probabilities, strict=True)
            ]
            for indices, probabilities in zip(
                top_indices.tolist(), top_probabilities.tolist(), strict=True
            )
        ]
        return {"classes": top_classes}
    labels = [class_names[index] for index in values.argmax(1).tolist()]
    return {name: labels, f"{name}_probability": values.max(1).tolist()}
