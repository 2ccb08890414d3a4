"""Reading and writing samples.npz, which holds an evaluation's per-sample results.

Each numeric column is an array named `VIEW/FIELD/INDEX`. VIEW names the model inputs that were
scored, such as "face"; FIELD is the key of a field of `Samples`; and INDEX is the column's position
in that field. Everything else is one JSON document in the uint8 array `text`, because NumPy would
have to pickle an array of Python strings. The document's key `about` has the provenance.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.checkpoint.paths import read_arrays
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.migration import PREDICTIONS_FILE_NAME, load_csv_samples
from mivolo_jax.evaluation.samples import TEXT_FIELDS, Samples
from mivolo_jax.evaluation.scoring import PREDICTION_FIELDS, Arrays
from mivolo_jax.files import read_json

SAMPLES_FILE_NAME = "samples.npz"
FORMAT_VERSION = 1
# The key in the file of each field of `Samples` that holds arrays.
_KEY_BY_FIELD_NAME = {
    "scores": "scores",
    "true_values": "truth",
    "predicted_values": "predicted",
    "probabilities": "probability",
    "predicted_intervals": "interval",
    "identity": "identity",
    "label_texts": "labels",
    "groups": "groups",
}
_CORRUPT_FILE_HINT = (
    "It is corrupt, or was not written by `mivolo eval`. Copy it again, or repeat the evaluation."
)


def save_samples(path: Path, provenance: Mapping[str, Any], views: Mapping[str, Samples]) -> None:
    """Write an evaluation's per-sample results.

    Args:
        path: The `.npz` file to write.
        provenance: The result of `provenance.build_provenance`.
        views: The samples by view name.
    """
    arrays: dict[str, Any] = {}
    view_entries = {}
    for view, samples in views.items():
        entry: dict[str, Any] = {"classes": samples.classes}
        for field_name in TEXT_FIELDS:
            key, columns = _KEY_BY_FIELD_NAME[field_name], getattr(samples, field_name)
            entry[key] = {name: values.tolist() for name, values in columns.items()}
        for field_name in PREDICTION_FIELDS:
            key, columns = _KEY_BY_FIELD_NAME[field_name], getattr(samples, field_name)
            entry[key] = list(columns)
            for index, values in enumerate(columns.values()):
                arrays[f"{view}/{key}/{index}"] = values
        view_entries[view] = entry
    document = {"format_version": FORMAT_VERSION, "about": provenance, "views": view_entries}
    np.savez_compressed(path, text=np.frombuffer(json.dumps(document).encode(), np.uint8), **arrays)


def load_samples(directory: Path) -> tuple[dict[str, Any], dict[str, Samples]]:
    """Read the samples.npz of an evaluation, or the predictions.csv of one from release 0.1.0.

    Args:
        directory: An output directory of `mivolo eval`.

    Returns:
        The `provenance` and `views` that were passed to `save_samples`, without the records.

    Raises:
        UserError: If the file is missing or corrupt, or has a newer format version.
    """
    path = directory / SAMPLES_FILE_NAME
    if not path.is_file():
        _check_is_legacy_evaluation(directory)
        return load_csv_samples(directory)
    arrays = read_arrays(path, _CORRUPT_FILE_HINT)
    try:
        document = json.loads(arrays["text"].tobytes())
        version = document["format_version"]
        if version <= FORMAT_VERSION:
            views = {
                view: _deserialize_view(view, entry, arrays)
                for view, entry in document["views"].items()
            }
            return document["about"], views
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} has a missing or invalid entry ({error}). {_CORRUPT_FILE_HINT}"
        ) from error
    raise UserError(
        f"{path} was written by a later release: its format_version is {version}, and this release "
        f"reads up to {FORMAT_VERSION}. Upgrade mivolo_jax."
    )


def is_evaluation_directory(directory: Path) -> bool:
    """Return whether `directory` has the samples.npz or the metrics.json of `mivolo eval`."""
    return any((directory / name).is_file() for name in (SAMPLES_FILE_NAME, "metrics.json"))


def _check_is_legacy_evaluation(directory: Path) -> None:
    """Raise `UserError` unless `directory`, which lacks samples.npz, is from release 0.1.0."""
    if not is_evaluation_directory(directory):
        problem = "does not exist"
        if directory.exists():
            problem = f"is not an evaluation directory: it has no {SAMPLES_FILE_NAME}"
        raise UserError(
            f"{directory} {problem}. Pass the output directory of an evaluation or a training run."
        )
    # Later releases store their version in metrics.json, and always write samples.npz.
    view_entries = read_json(directory / "metrics.json").values()
    has_provenance = any(isinstance(entry, dict) and "version" in entry for entry in view_entries)
    if has_provenance or not (directory / PREDICTIONS_FILE_NAME).is_file():
        raise UserError(
            f"{directory} has no {SAMPLES_FILE_NAME}, and is not a complete evaluation of release "
            "0.1.0. Copy all of its files, or run `mivolo eval` again."
        )


def _deserialize_view(view: str, entry: Mapping[str, Any], arrays: Arrays) -> Samples:
    fields: dict[str, Any] = {}
    for field_name in TEXT_FIELDS:
        key = _KEY_BY_FIELD_NAME[field_name]
        fields[field_name] = {name: np.array(values, object) for name, values in entry[key].items()}
    for field_name in PREDICTION_FIELDS:
        key = _KEY_BY_FIELD_NAME[field_name]
        column_names = entry.get(key, ())  # release 0.2.0 did not store "interval"
        fields[field_name] = {
            name: arrays[f"{view}/{key}/{index}"] for index, name in enumerate(column_names)
        }
    return Samples(**fields, classes=entry["classes"])
