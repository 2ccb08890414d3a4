"""The reader for TensorFlow Datasets (TFDS) in ArrayRecord files.

It also reads the `prepared` format, which `mivolo prepare` writes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow_datasets as tfds
from etils import epath

from mivolo_jax.data.labels import GenderCodes, GenderParser, parse_age, parse_fractional_age
from mivolo_jax.data.readers import prepared_format
from mivolo_jax.data.readers.splits import SplitRequest, select_split
from mivolo_jax.data.readers.tfds_source import TfdsSplit
from mivolo_jax.data.records import Dataset, Record, collect_class_names
from mivolo_jax.errors import UserError


def read_tfds_dataset(
    name: str, data_directory: str, split_request: SplitRequest, gender_codes: GenderCodes
) -> Dataset:
    """Read one split of the latest version of a TFDS data set.

    Args:
        name: "prepared", "tfds:NAME" or "tfds:NAME/CONFIG".
        data_directory: The TFDS data directory, or the directory of one version.
        split_request: The split to read.
        gender_codes: The meaning of numeric genders.

    Returns:
        The data set. If it has named classes and no ages, its records are read on demand.
    """
    directory = _find_latest_version(data_directory, name.removeprefix("tfds:"))
    info = tfds.builder_from_directory(directory).info
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise UserError(
            f"{directory} is not in the ArrayRecord format. Rebuild it with "
            "`tfds build --file_format=array_record`."
        )
    split_names, selection = select_split(split_request, info.splits, directory)
    if len(split_names) > 1:
        raise UserError(
            f"{directory} can only be read one split at a time. Choose from: "
            f"{', '.join(sorted(split_names))}."
        )
    split = TfdsSplit(str(directory), split_names.pop(), _find_image_key(info, directory))

    labels_path = directory / prepared_format.get_labels_file_name(split.name)
    if labels_path.exists():
        dataset = prepared_format.read_prepared_split(labels_path, split)
    else:
        dataset = _read_generic_split(name, info, split, gender_codes)
    return dataclasses.replace(dataset, available_splits=selection.available_names)


def _find_latest_version(data_directory: str, name: str) -> epath.Path:
    """Return the directory of the highest version of the data set `name`."""
    root = epath.Path(data_directory)
    candidates = [root, root / name, *(root / name).glob("*"), *(root / name).glob("*/*")]
    version_directories = [path for path in candidates if (path / "dataset_info.json").exists()]
    if not version_directories:
        if name == "prepared":
            command = "mivolo prepare"
        else:
            command = f"tfds build {name} --file_format=array_record"
        raise UserError(
            f"{data_directory} contains no TFDS data set named {name}. Build it with `{command}`."
        )
    if len({directory.parent for directory in version_directories}) > 1:
        raise UserError(
            f"{name} has several configurations in {data_directory}. Specify one as "
            f"tfds:{name}/CONFIG."
        )
    return max(version_directories, key=_parse_version)


def _parse_version(directory: epath.Path) -> list[int]:
    return [int(part) for part in directory.name.split(".") if part.isdigit()]


def _find_image_key(info: Any, directory: epath.Path) -> str:
    image_keys = [
        key for key, feature in info.features.items() if isinstance(feature, tfds.features.Image)
    ]
    if not image_keys:
        feature_names = ", ".join(info.features.keys())
        raise UserError(f"{directory} has no image feature. Its features are: {feature_names}.")
    return "image" if "image" in image_keys else image_keys[0]


def _read_generic_split(
    name: str, info: Any, split: TfdsSplit, gender_codes: GenderCodes
) -> Dataset:
    """Read a split whose labels are features of its examples."""
    class_names = _get_class_names(info, "label")
    parse_gender = GenderParser(gender_codes)
    records: Sequence[Record] = _LazyRecords(
        split,
        info.splits[split.name].num_examples,
        class_names,
        _get_class_names(info, "gender"),
        parse_gender,
    )
    # The metadata lists only class names. Ages and identities require reading every example.
    if not class_names or "age" in info.features:
        records = list(records)
        parse_gender.check_ambiguous_codes(split.directory)
        class_names = class_names or collect_class_names(records)
    return Dataset(name, records, split, classes=class_names, split=split.name)


def _get_class_names(info: Any, feature_name: str) -> tuple[str, ...]:
    """Return the names of a `ClassLabel` feature, or () if `feature_name` is not one."""
    if feature_name not in info.features:
        return ()
    return tuple(getattr(info.features[feature_name], "names", ()))


@dataclasses.dataclass(frozen=True)
class _LazyRecords(Sequence[Record]):
    """The records of a split. Each access reads one example, including its image bytes."""

    split: TfdsSplit
    record_count: int
    class_names: tuple[str, ...]
    gender_names: tuple[str, ...]
    parse_gender: GenderParser

    def __len__(self) -> int:
        return self.record_count

    def __getitem__(self, index: Any) -> Any:
        if index >= self.record_count:
            raise IndexError(index)
        example = self.split.read_example(index)
        # TFDS's CelebA stores the identity in a nested feature.
        label = example.get("identity", {}).get("Identity_No", example.get("label", -1))
        if self.class_names and label != -1:
            label = self.class_names[label]
        gender = example.get("gender", -1)
        if self.gender_names and gender >= 0:
            gender = self.gender_names[gender]
        age_text = _convert_to_text(example.get("age", -1))
        gender_text = _convert_to_text(gender)
        try:
            return Record(
                image=str(index),
                age=parse_age(age_text),
                gender=self.parse_gender(gender_text),
                label="" if label == -1 else _convert_to_text(label),
                fractional_age=parse_fractional_age(age_text),
            )
        except ValueError as error:
            raise UserError(
                f"{self.split.directory}, example {index} (age {age_text!r}, gender "
                f"{gender_text!r}), has a label {error}."
            ) from error


def _convert_to_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
