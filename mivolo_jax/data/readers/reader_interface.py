"""The argument type and the result type of the reader functions in `layouts.LAYOUTS`."""

from dataclasses import dataclass
from pathlib import Path

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.splits import SplitRequest, SplitSelection


@dataclass(frozen=True)
class ReadRequest:
    """The location of a data set and the options for reading it.

    Attributes:
        root: The data directory that the caller specified.
        annotations: The annotation file or its directory, or None to search `root`.
        split: The split to read.
        gender_codes: The meaning of numeric genders in the annotation files.
    """

    root: Path
    annotations: Path | None
    split: SplitRequest
    gender_codes: GenderCodes


@dataclass(frozen=True)
class ReadResult:
    """The rows of a data set and where they were found.

    Attributes:
        rows: (record, skip reason) pairs. The reason is "" for a usable record.
        image_root: The directory that the records' file names are relative to: the request's
            `root`, or a subdirectory of it.
        annotation_files: The files that were read. Empty if the labels come from image paths.
        split: The selected split and the names of all available splits.
    """

    rows: list[ParsedRow]
    image_root: Path
    annotation_files: tuple[Path, ...]
    split: SplitSelection

    @property
    def source_name(self) -> str:
        """The annotation files, or the image directory if there are none, for use in messages."""
        return ", ".join(map(str, self.annotation_files)) or str(self.image_root)
