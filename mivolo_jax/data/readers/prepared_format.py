"""Writing and reading the `prepared` format, which is the output of `mivolo prepare`.

The images are in TensorFlow Datasets (TFDS) ArrayRecord files, and the labels are in JSON files.
"""

import dataclasses
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tqdm import tqdm

from mivolo_jax.data.readers.tfds_source import TfdsSplit
from mivolo_jax.data.records import Dataset, Record, SkippedRow
from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.files import (
    DISK_FULL_ERRNOS,
    PathLike,
    check_path_is_new,
    read_json,
    write_atomically,
)

FORMAT_VERSION = 2  # version 1 has no `fractional_age`
_STORED_FIELDS = [field.name for field in dataclasses.fields(Record) if field.name != "arrays"]
# The fields whose key in the labels file differs from their name in `Record`.
_KEY_BY_FIELD = {"people_boxes": "scene", "person_index": "place"}
_FIELD_BY_KEY = {key: name for name, key in _KEY_BY_FIELD.items()}
_TFDS_NAME = "prepared"
_TFDS_VERSION = "1.0.0"
_EXAMPLES_PER_SHARD = 20_000


def make_tfds_split_name(split: str) -> str:
    """Return `split` as a valid TFDS split name, which has only ASCII word characters.

    "" and "all" become "whole", because TFDS reserves "all".
    """
    if split.lower() in ("", "all"):
        return "whole"
    return re.sub(r"\W", "_", split, flags=re.ASCII)


def get_labels_file_name(split: str) -> str:
    """Return the name of the JSON file that holds the records of `split`."""
    return f"labels_{split}.json"


def prepare_dataset(datasets_by_split: Mapping[str, Dataset], output_directory: PathLike) -> None:
    """Write data sets in the `prepared` format.

    Each image file becomes one TFDS example, with its bytes unchanged.

    Args:
        datasets_by_split: The data sets, by TFDS split name.
        output_directory: The directory to create. It is written atomically.

    Raises:
        UserError: An image cannot be read, or `output_directory` cannot be written.
    """
    check_path_is_new(Path(output_directory))
    try:
        with write_atomically(output_directory) as temporary_path:
            _write_splits(datasets_by_split, temporary_path / _TFDS_NAME / _TFDS_VERSION)
    except (OSError, RuntimeError) as error:
        # ArrayRecord raises RuntimeError, whose text contains the operating system's message.
        system_messages = map(os.strerror, DISK_FULL_ERRNOS)
        disk_full_message = next((text for text in system_messages if text in str(error)), None)
        if disk_full_message is None:
            raise
        raise UserError(
            f"{output_directory} cannot be written: {disk_full_message}. It needs as much space as "
            "the image files. Free some space, or choose an output directory on another disk."
        ) from error


def _write_splits(datasets_by_split: Mapping[str, Dataset], directory: Path) -> None:
    """Write the images and labels of each split to `directory`, one image at a time.

    TFDS's builder is not used: it buffers 1 GB of images, and requires TensorFlow for more.
    """
    directory.mkdir(parents=True)
    features = {
        "id": tfds.features.Scalar(np.int64),
        "name": tfds.features.Text(),
        "image": tfds.features.Image(),
    }
    version = tfds.core.Version(_TFDS_VERSION)
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(_TFDS_NAME, version, str(directory), __name__),
        features=tfds.features.FeaturesDict(features),
        disable_shuffling=True,
    )
    writer = tfds.core.SequentialWriter(info, _EXAMPLES_PER_SHARD, file_format="array_record")
    writer.initialize_splits(list(datasets_by_split))
    for split, dataset in datasets_by_split.items():
        file_names = _list_file_names(dataset)
        with tqdm(file_names, desc=split, unit="image", disable=None) as names:
            writer.add_examples({split: _generate_examples(dataset, names)})
        writer.close_splits([split])
        _write_labels(directory / get_labels_file_name(split), dataset, file_names)


def _generate_examples(dataset: Dataset, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    for index, name in enumerate(names):
        try:
            image = dataset.fetch(name)
        except OSError as error:
            raise UnreadableImage(f"{name} cannot be read: {error}.") from error
        # A file name is not always valid UTF-8. The slice removes the quotes that `ascii` adds.
        escaped_name = ascii(name)[1:-1]
        yield {"id": index, "name": escaped_name, "image": image}


def _list_file_names(dataset: Dataset) -> list[str]:
    return list(dict.fromkeys(name for record in dataset.records for name in record.files))


def _write_labels(path: Path, dataset: Dataset, file_names: list[str]) -> None:
    get_stored_fields = operator.attrgetter(*_STORED_FIELDS)
    labels = {
        "format_version": FORMAT_VERSION,
        "layout": dataset.name,
        "files": file_names,
        "classes": dataset.classes,
        "skipped": dataset.skipped,
        "fields": [_KEY_BY_FIELD.get(name, name) for name in _STORED_FIELDS],
        "records": [get_stored_fields(record) for record in dataset.records],
    }
    path.write_text(json.dumps(labels))


@dataclasses.dataclass(frozen=True)
class _PreparedImageFetcher:
    """Fetches encoded images by their original file names."""

    split: TfdsSplit
    example_indices: dict[str, int]

    def __call__(self, name: str) -> bytes:
        index = self.example_indices[name]
        example = self.split.read_example(index)
        if example["id"] != index:
            raise UserError(
                f"{self.split.directory} is corrupt: example {index} has the id {example['id']}. "
                "Prepare the data set again."
            )
        return example["image"]

    def select_images(self, names: Iterable[str]) -> "_PreparedImageFetcher":
        """Return a fetcher for only `names`, which is cheap to pickle."""
        indices = {name: self.example_indices[name] for name in names}
        return _PreparedImageFetcher(self.split, indices)


def read_prepared_split(labels_path: Any, split: TfdsSplit) -> Dataset:
    """Return the data set whose records are in `labels_path` and whose images are in `split`."""
    labels = read_json(labels_path)
    if labels["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{labels_path} has format version {labels['format_version']}, but this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade mivolo_jax."
        )
    example_indices = {name: index for index, name in enumerate(labels["files"])}
    return Dataset(
        labels["layout"],
        [_decode_record(labels["fields"], values) for values in labels["records"]],
        _PreparedImageFetcher(split, example_indices),
        skipped=[SkippedRow(*row) for row in labels["skipped"]],
        classes=tuple(labels["classes"]),
        split=split.name,
    )


def _decode_record(keys: list[str], values: list[Any]) -> Record:
    field_names = [_FIELD_BY_KEY.get(key, key) for key in keys]
    record = Record(**dict(zip(field_names, values, strict=True)))
    # JSON stores tuples as lists, which are unhashable and would change `Dataset.fingerprint`.
    record.age = _to_tuple(record.age)
    record.face = _to_tuple(record.face)
    record.body = _to_tuple(record.body)
    record.people_boxes = [
        (_to_tuple(face), _to_tuple(body)) for face, body in record.people_boxes
    ] or ()
    return record


def _to_tuple(values: Any) -> Any:
    return None if values is None else tuple(values)
