"""Converting a Python sequence of records, as `mj.train` accepts it, to a `Dataset`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.data.column_aliases import USER_RECORD_ALIASES
from mivolo_jax.data.csv.csv_table import normalize_column_name
from mivolo_jax.data.digests import compute_pixel_digest
from mivolo_jax.data.labels import GenderCodes, GenderParser, parse_age, parse_fractional_age
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.grouping import group_by_image
from mivolo_jax.data.records import Dataset, DirectoryFetcher, Record, collect_class_names
from mivolo_jax.data.traits import is_missing_class
from mivolo_jax.errors import UserError
from mivolo_jax.vision.boxes import as_boxes

# The `Dataset.name` of records that are passed from Python. The value is stored in metrics.json.
USER_RECORDS_LAYOUT = "given"


def as_dataset(items: Any, gender_codes: GenderCodes, argument_name: str) -> Dataset:
    """Convert a sequence of records to a data set.

    In-memory images are not retained. They are read from `items` again when needed, so `items`
    can be a lazy sequence that is larger than memory.

    Args:
        items: A `Dataset`, which is returned unchanged, or a sequence. Each item is a `Record`,
            or a mapping, dataclass or named tuple with the keys that `mj.train` documents.
        gender_codes: The meaning of numeric genders.
        argument_name: The caller's name for `items`. It is used in error messages and as the
            split name.

    Returns:
        The data set. An in-memory image is named "#INDEX/image" or "#INDEX/thermal", and has an
        entry in `image_digests`.
    """
    if isinstance(items, Dataset):
        return items
    if isinstance(items, str | os.PathLike | Mapping) or not hasattr(items, "__len__"):
        raise UserError(
            f"{argument_name} must be a sequence of records, such as a list of dicts with an "
            f"'image' key; got {type(items).__name__}. To read files, set config.data."
        )
    if len(items) == 0:
        raise UserError(f"{argument_name} is empty. Pass at least one record.")

    parse_gender = GenderParser(gender_codes)
    rows = []
    image_digests: dict[str, int] = {}
    for index in range(len(items)):
        try:
            item = items[index]
            record = _make_record(item, index, parse_gender)
            image_digests |= _compute_in_memory_digests(item, record, index)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{argument_name}[{index}] is not a usable record: {error}") from error
        rows.append((record, ""))  # an empty skip reason: the record is usable
    parse_gender.check_ambiguous_codes(argument_name)

    records, _ = group_by_image(rows)
    fetch: Callable[[str], Any] = DirectoryFetcher("")
    if image_digests:
        fetch = _SequenceFetcher(items, frozenset(image_digests))
    return Dataset(
        USER_RECORDS_LAYOUT,
        records,
        fetch,
        classes=collect_class_names(records),
        sources=(argument_name,),
        split=argument_name,
        image_digests=image_digests,
    )


def check_single_split(dataset: Dataset) -> None:
    """Raise `UserError` if a key such as `split` marks some records of `dataset` as test data."""
    if not dataset.has_record_list:
        return
    records = dataset.records
    for key in dict.fromkeys(key for record in records for key in record.columns):
        values = {record.columns.get(key, "") for record in records}
        is_split_key = splits.find_split_column({key: values}, source_name=key)
        if is_split_key and splits.mixes_training_and_other_splits(values):
            raise UserError(
                f"{dataset.split} has records of several splits: the key {key!r} has the values "
                f"{', '.join(sorted(values)[:10])}. Pass the records of one split, or remove that "
                "key to use all of them."
            )


def _compute_in_memory_digests(item: Any, record: Record, index: int) -> dict[str, int]:
    """Return the digests of the in-memory images of `item`, by their names in `record`."""

    def get_image(name: str) -> Any:
        _, _, key = name.partition("/")
        return _get_fields(item)[key]

    names = [name for name in record.files if name.startswith(f"#{index}/")]
    return {name: compute_pixel_digest(get_image, name) for name in names}


def _get_fields(item: Any) -> dict[str, Any]:
    """Return the values of a mapping, dataclass or named tuple by canonical column name."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    elif dataclasses.is_dataclass(item):
        # `dataclasses.asdict` would copy the images.
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if not isinstance(item, Mapping):
        raise TypeError(f"it has type {type(item).__name__}, not a mapping with an 'image' key.")
    fields = {}
    for key, value in item.items():
        name = normalize_column_name(str(key))
        fields[USER_RECORD_ALIASES.get(name, name)] = value
    return fields


def _make_record(item: Any, index: int, parse_gender: GenderParser) -> Record:
    if isinstance(item, Record):
        return dataclasses.replace(item, line=item.line or index)
    fields = {name: value for name, value in _get_fields(item).items() if not _is_null(value)}
    if "image" not in fields:
        raise ValueError(f"it has no 'image' key, only {', '.join(fields)}.")

    image_name = _get_image_name(fields.pop("image"), index, "image")
    thermal_name = _get_image_name(fields.pop("thermal", ""), index, "thermal")
    face_box = _parse_box(fields.pop("face", None), "face")
    body_box = _parse_box(fields.pop("body", None), "body")
    age_text = "-".join(map(str, np.ravel(fields.pop("age", ""))))  # (20, 29) becomes "20-29"
    gender_text = str(np.asarray(fields.pop("gender", "")))
    label = str(np.asarray(fields.pop("label", "")))

    columns = {}
    arrays = {}
    for name, value in fields.items():
        array = np.asarray(value)
        if array.ndim == 0:
            columns[name] = str(array)
        elif array.dtype.kind in "biuf":  # boolean, integer or float
            arrays[name] = array
    return Record(
        image=image_name,
        age=_parse_field("age", age_text, parse_age),
        gender=_parse_field("gender", gender_text, parse_gender),
        label="" if is_missing_class(label) else label,
        face=face_box,
        body=body_box,
        thermal=thermal_name,
        columns=columns,
        line=index,
        arrays=arrays or None,
        fractional_age=parse_fractional_age(age_text),
    )


def _is_null(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType"  # NAType is `pandas.NA`


def _get_image_name(image: Any, index: int, key: str) -> str:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return f"#{index}/{key}"


def _parse_box(box: Any, key: str) -> Any:
    return None if box is None else tuple(map(int, as_boxes([box], key)[0]))


def _parse_field[T](name: str, text: str, parser: Callable[[str], T]) -> T:
    try:
        return parser(text)
    except ValueError as error:
        raise ValueError(f"its {name} is {text!r}, {error}.") from error


@dataclasses.dataclass(frozen=True)
class _SequenceFetcher:
    """Fetches "#7/image" from `items[7]`, and any name not in `in_memory_names` from its file."""

    items: Sequence[Any]
    in_memory_names: frozenset[str]

    def __call__(self, name: str) -> Any:
        if name not in self.in_memory_names:
            return Path(name).read_bytes()
        index, _, key = name.removeprefix("#").partition("/")
        return _get_fields(self.items[int(index)])[key]

    def select_images(self, names: Iterable[str]) -> Callable[[str], Any]:
        """Return a fetcher for only `names`, which can be pickled without the sequence."""
        images = {name: self(name) for name in names if name in self.in_memory_names}
        return functools.partial(_fetch_selected_image, images)


def _fetch_selected_image(images: dict[str, Any], name: str) -> Any:
    return images[name] if name in images else Path(name).read_bytes()
