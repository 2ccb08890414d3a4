"""`Record`, the labels of one person, and `Dataset`, which every reader returns."""

import collections
import functools
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.data.csv.csv_table import is_missing
from mivolo_jax.data.identifiers import fold_identifier
from mivolo_jax.data.labels import Age
from mivolo_jax.errors import UnreadableImage
from mivolo_jax.files import PathLike, write_csv
from mivolo_jax.vision.boxes import Box
from mivolo_jax.vision.images import as_rgb_array, read_image

# The reasons for skipping a record that are known only after its image is read.
UNREADABLE_IMAGE_REASON = "unreadable image"
NO_CROP_REASON = "box too small or outside the image"
_SUBJECT_COLUMNS = [
    prefix + suffix
    for prefix in ("subject", "person", "identity", "participant", "patient", "individual")
    for suffix in ("", "_id", "id", "_name")
]


@dataclass(slots=True)
class Record:
    """One person in one image. Without a face box or a body box, the full image is the face.

    `mivolo prepare` stores the fields by name, so a renamed field needs a mapping there.

    Attributes:
        image: The image name to pass to `Dataset.fetch`. Can be "" if `thermal` is set.
        age: Inclusive (minimum, maximum) in years, or None.
        gender: 0 for male, 1 for female, or None.
        label: A class name or an identity, or "".
        face: The face box as (x0, y0, x1, y1) in pixels, or None.
        body: The body box, in the same format.
        thermal: The name of the paired thermal image, or "".
        columns: The cells of the annotation file's other columns, as text, by column name.
        people_boxes: The (face, body) boxes of all people in the image, including unlabelled ones.
            Empty if there is only one person.
        person_index: The index of this person in `people_boxes`.
        line: The line number in the annotation file, or the index in a sequence of records.
        arrays: The array values of a record passed in from Python, for a custom loss.
        fractional_age: The age label before rounding, in years, if it is not an integer.
            Otherwise None.
    """

    image: str
    age: Age | None = None
    gender: int | None = None
    label: str = ""
    face: Box | None = None
    body: Box | None = None
    thermal: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    people_boxes: Sequence[tuple[Box | None, Box | None]] = ()
    person_index: int = 0
    line: int = 0
    arrays: dict[str, np.ndarray] | None = None
    fractional_age: float | None = None

    @property
    def files(self) -> list[str]:
        """The non-empty names among `image` and `thermal`, in that order."""
        return [name for name in (self.image, self.thermal) if name]

    @property
    def has_builtin_label(self) -> bool:
        """Whether at least one of `age`, `gender` and `label` is set."""
        return bool(self.age or self.gender is not None or self.label)

    @property
    def subject(self) -> str:
        """The person's identifier from a column such as `subject_id`, or "" if there is none."""
        values = (self.columns.get(name, "") for name in _SUBJECT_COLUMNS)
        return next((value for value in values if not is_missing(value)), "")

    @property
    def subject_key(self) -> str:
        """`subject`, normalized with `fold_identifier` for comparisons."""
        return fold_identifier(self.subject)

    @property
    def other_people_boxes(self) -> list[tuple[Box | None, Box | None]]:
        """The (face, body) boxes of the other people in the image."""
        return [
            boxes for index, boxes in enumerate(self.people_boxes) if index != self.person_index
        ]


class SkippedRow(NamedTuple):
    """A row that cannot be used. The field names are the header of skipped.csv.

    Attributes:
        image: The image name.
        line: The line number in the annotation file, or 0 if the labels come from file names.
        cause: The skip reason, such as "missing image".
    """

    image: str
    line: int
    cause: str


@dataclass(frozen=True)
class DirectoryFetcher:
    """Reads encoded images from the file system.

    Attributes:
        root: The directory that image names are relative to.
    """

    root: str

    def __call__(self, name: str) -> bytes:
        """Return the contents of the file `name`."""
        with open(os.path.join(self.root, name), "rb") as file:
            return file.read()


def fetch_image(fetch: Callable[[str], Any], name: str) -> np.ndarray:
    """Fetch and decode one image.

    Args:
        fetch: Maps `name` to encoded bytes, or to an image that is already decoded.
        name: The image name.

    Returns:
        An RGB uint8 array of shape [height, width, 3].

    Raises:
        UnreadableImage: The file cannot be read or decoded.
    """
    try:
        image = fetch(name)
        if isinstance(image, bytes):
            return read_image(image, name)
        return np.asarray(as_rgb_array(image, f"The image {name}"))
    except OSError as error:
        raise UnreadableImage(f"{name} cannot be read: {error}.") from error


@dataclass
class Dataset:
    """The records of one split and access to their images, which are decoded on demand.

    Attributes:
        name: The name of the layout (directory format) that was read, such as "csv" or "utkface".
        records: One per person. The records of one image are consecutive.
        fetch: Maps an image name to encoded bytes. A callable that is large when pickled also has
            a method `select_images(names)`, which returns a smaller one for only those images.
        skipped: The rows that were excluded.
        classes: The class names, which are the possible values of `Record.label`.
        sources: The annotation files that were read.
        split: The name of this split, or "" if all rows were read.
        available_splits: The names of all splits that the source has.
        image_digests: The `compute_pixel_digest` of each in-memory image, by name. Such an image
            is named after its index, so its name does not identify its content.
        missing_values: The words, such as "none", that denote a missing value in a text column.
            See `traits.infer_classes`.
    """

    name: str
    records: Sequence[Record]
    fetch: Callable[[str], bytes]
    skipped: list[SkippedRow] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    split: str = ""
    available_splits: tuple[str, ...] = ()
    image_digests: dict[str, int] = field(default_factory=dict)
    missing_values: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.records)

    def read_image(self, name: str) -> np.ndarray:
        """Return the image `name` as an RGB uint8 array of shape [height, width, 3]."""
        return fetch_image(self.fetch, name)

    def select_records(self, indices: Sequence[int]) -> tuple[Any, Callable[[str], bytes]]:
        """Return the data that a worker process needs to load the records at `indices`.

        Args:
            indices: Indices into `records`.

        Returns:
            A container that maps those indices to records, and a `fetch` function for their
            images. Their pickled size does not depend on the size of the data set.
        """
        if not self.has_record_list:
            return self.records, self.fetch
        records = {index: self.records[index] for index in indices}
        if not hasattr(self.fetch, "select_images"):
            return records, self.fetch
        names = [name for record in records.values() for name in record.files]
        return records, self.fetch.select_images(names)

    @property
    def has_record_list(self) -> bool:
        """Whether `records` is a list. If not, it is lazy, and iterating reads every image."""
        return isinstance(self.records, list)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The record count and a checksum of the classes, image names, labels and boxes.

        The checksum does not depend on the data directory, and covers only the classes if
        `records` is lazy. A training run stores the fingerprint and compares it on resume, so
        the way that it is computed must never change.
        """
        checksum = zlib.crc32(repr(self.classes).encode())
        if self.has_record_list:
            for record in self.records:
                labels = (record.age, record.gender, record.label)
                values = (record.image, *labels, record.face, record.body)
                checksum = zlib.crc32(ascii(values).encode(), checksum)
        return f"{len(self)} records, {checksum:08x}"

    def compute_fingerprint(self, columns: Sequence[str]) -> str:
        """Return `fingerprint`, extended with a checksum of the label columns `columns`."""
        if not (columns and self.has_record_list):
            return self.fingerprint
        cells = [[record.columns.get(name) for name in columns] for record in self.records]
        return f"{self.fingerprint}, {zlib.crc32(ascii(cells).encode()):08x}"


def collect_class_names(records: Sequence[Record]) -> tuple[str, ...]:
    """Return the distinct non-empty labels of `records`, sorted."""
    return tuple(sorted({record.label for record in records} - {""}))


def count_skip_reasons(skipped_rows: Sequence[SkippedRow]) -> dict[str, int]:
    """Return the number of `skipped_rows` for each skip reason."""
    return dict(collections.Counter(row.cause for row in skipped_rows))


def write_skipped(path: PathLike, skipped_rows: Sequence[SkippedRow]) -> None:
    """Write `skipped_rows` to the CSV file `path`."""
    write_csv(path, SkippedRow._fields, skipped_rows)
