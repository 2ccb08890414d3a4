"""Reading a box file (--boxes), which gives the face and body boxes in the input images.

It is a CSV file with the columns of a `csv` data set, or an output file of `mivolo predict`.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mivolo_jax.data import spectra
from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.csv.box_scaling import parse_frame_index, scale_boxes_to_images
from mivolo_jax.data.csv.csv_table import make_line_error, normalize_column_name, parse_number
from mivolo_jax.data.csv.text_files import read_text
from mivolo_jax.data.records import Dataset, DirectoryFetcher, Record
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.io.inputs import (
    Input,
    InputFailure,
    InputOrFailure,
    list_inputs,
    log_skipped_files,
)
from mivolo_jax.inference.person import PersonBoxes
from mivolo_jax.spec import Spec
from mivolo_jax.vision.boxes import as_boxes, pair_faces_with_bodies
from mivolo_jax.vision.directories import walk_directory
from mivolo_jax.vision.images import IMAGE_SUFFIXES, read_header

_ImageKey = tuple[str, str, int | None]  # (image name, thermal image name, frame index)


class _PathResolver:
    """Resolves the image names in a box file against the input files and directories."""

    def __init__(self, sources: Sequence[str], box_file: PathLike) -> None:
        self._box_file = box_file
        self.directories = [source for source in sources if os.path.isdir(source)]
        file_paths = [source for source in sources if source not in self.directories]
        self.files = list_inputs(file_paths, allow_videos=False)
        # Each file is indexed by every trailing part of its path: "c.jpg", "b/c.jpg" and so on.
        self._paths_by_trailing_part: dict[str, list[str]] = {}
        for input_file in self.files:
            parts = Path(input_file.path).absolute().parts
            for start in range(len(parts)):
                trailing_part = csv_layout.get_image_key(os.path.join(*parts[start:]))
                self._paths_by_trailing_part.setdefault(trailing_part, []).append(input_file.path)

    def resolve_name(self, name: str) -> str:
        """Return the input file whose path ends in `name`, or else the file in an input directory.

        If nothing matches, the result is `name` in the first input directory, so that reading it
        reports a missing file. If there is no input directory either, the result is "".
        """
        matches = self._search_files(name) or self._search_directories(name)
        if len(matches) > 1 and len({os.path.realpath(match) for match in matches}) > 1:
            raise UserError(
                f"The name {name} in {self._box_file} is ambiguous: it matches "
                f"{' and '.join(matches)}. Include its directory in the name."
            )
        if matches:
            return matches[0]
        return os.path.join(self.directories[0], name) if self.directories else ""

    def _resolve_against_box_file(self, name: str) -> str:
        """Return the absolute path of `name`, interpreted relative to the box file's directory."""
        return os.path.abspath(os.path.join(os.path.dirname(self._box_file), name))

    def _search_files(self, name: str) -> list[str]:
        if not self.files:
            return []
        matches = self._paths_by_trailing_part.get(csv_layout.get_image_key(name))
        if not matches:
            key = csv_layout.get_image_key(self._resolve_against_box_file(name))
            matches = self._paths_by_trailing_part.get(key, [])
        # Prefer exact matches: on Linux, two Unicode forms (NFC, NFD) of a name are distinct files.
        return [path for path in matches if path.endswith(os.path.basename(name))] or matches

    def _search_directories(self, name: str) -> list[str]:
        candidates = [os.path.join(directory, name) for directory in self.directories]
        if matches := list(filter(os.path.isfile, candidates)):
            return matches
        # The paths in the output of `mivolo predict` already start with the input directory.
        prefixes = tuple(os.path.join(os.path.abspath(path), "") for path in self.directories)
        return [
            path
            for path in (name, self._resolve_against_box_file(name))
            if os.path.abspath(path).startswith(prefixes) and os.path.isfile(path)
        ]


def list_box_file_inputs(
    sources: Sequence[str], box_file: PathLike, require_boxes: bool
) -> list[InputOrFailure]:
    """List the images in `sources` that `box_file` names, with their boxes and thermal images.

    Args:
        sources: Paths of files or directories. Files in a directory that have no row are logged.
        box_file: A CSV, JSON Lines or Parquet file.
        require_boxes: Whether to reject a file that has neither boxes nor thermal images.

    Returns:
        One input per image or page, followed by a failure per file in `sources` that has no row.
    """
    resolver = _PathResolver(sources, box_file)
    inputs = []
    records_by_image = _read_records_by_image(box_file, resolver, require_boxes)
    for (image_name, thermal_name, frame), records in records_by_image.items():
        path = resolver.resolve_name(image_name) if image_name else ""
        thermal_path = ""
        if thermal_name:
            path_next_to_box_file = os.path.join(os.path.dirname(box_file), thermal_name)
            thermal_path = resolver.resolve_name(thermal_name) or path_next_to_box_file
        if image_name and not path:  # The image is not among `sources`.
            continue
        is_page = frame is not None and read_header(path).frame_count > 1
        name = os.path.basename(image_name or thermal_name)
        people = _pair_records(records, box_file)
        inputs.append(Input(path, name, people, thermal_path, frame if is_page else None))

    used_paths = {
        path for input_file in inputs for path in (input_file.path, input_file.thermal_path)
    }
    get_absolute_used_paths = functools.cache(lambda: set(map(os.path.abspath, used_paths)))

    def is_unused(path: str) -> bool:
        return path not in used_paths and os.path.abspath(path) not in get_absolute_used_paths()

    failures = [
        InputFailure(input_file, f"{input_file.path} has no row in {box_file}.")
        for input_file in resolver.files
        if is_unused(input_file.path)
    ]
    for directory in resolver.directories:
        unused_files = [
            Path(path)
            for path, is_image in walk_directory(directory, IMAGE_SUFFIXES)
            if is_image and is_unused(path)
        ]
        log_skipped_files(unused_files, directory, f"no row in {box_file}")
    if not inputs and not failures:
        raise UserError(f"No row in {box_file} names an image.")
    return [*inputs, *failures]


def select_input_spectrum(
    entries: list[InputOrFailure], spec: Spec, spectrum: str | None, box_file: object
) -> list[InputOrFailure]:
    """Select the images that the model takes, from inputs that pair visible and thermal images.

    Args:
        entries: The output of `list_box_file_inputs`.
        spec: The model's spec. A single-spectrum model receives only one image of each pair.
        spectrum: The requested spectrum: "visible", "thermal", or None for the model's.
        box_file: The file's name, for messages.

    Returns:
        The inputs that have an image of that spectrum, followed by the failures. The other inputs
        are logged as skipped.
    """
    inputs = [entry for entry in entries if isinstance(entry, Input)]
    if not any(input_file.thermal_path for input_file in inputs):
        return entries
    # `line` holds the index in `inputs`, which maps each selected record back to its input.
    records = [
        Record(input_file.path, thermal=input_file.thermal_path, line=index)
        for index, input_file in enumerate(inputs)
    ]
    dataset = Dataset("csv", records, DirectoryFetcher(""), sources=(str(box_file),))
    dataset = spectra.select_spectrum(dataset, spec, spectrum)
    if dataset.skipped:
        skipped_files = [Path(row.image) for row in dataset.skipped]
        log_skipped_files(skipped_files, box_file, dataset.skipped[0].cause)
    selected_inputs = [
        dataclasses.replace(inputs[record.line], path=record.image, thermal_path=record.thermal)
        for record in dataset.records
    ]
    failures = [entry for entry in entries if isinstance(entry, InputFailure)]
    return [*selected_inputs, *failures]


def _read_records_by_image(
    box_file: PathLike, resolver: _PathResolver, require_boxes: bool
) -> dict[_ImageKey, list[Record]]:
    """Return the valid records of each image, or an empty list if all its rows are skipped."""
    suffix = Path(box_file).suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        json_records = list(_read_json_records(box_file))
        csv_layout.unify_image_names(json_records, resolver.resolve_name)
        # `mivolo predict` writes face and body boxes in pixels, so neither unit is inferred.
        scale_boxes_to_images(json_records, box_file, resolver.resolve_name, ("pixels", "pixels"))
        rows = [(record, "") for record in json_records]  # (record, skip reason) pairs
        has_boxes = any(record.face or record.body for record, _ in rows)
    else:
        text = _convert_parquet_to_csv(box_file) if suffix == ".parquet" else None
        rows, has_boxes = csv_layout.read_rows(
            box_file, resolver.resolve_name, gender_codes=None, integer_coordinates=False, text=text
        )
    if require_boxes and not (has_boxes or any(record.thermal for record, _ in rows)):
        records = [record for record, _ in rows]
        columns = ", ".join(records[0].columns) if records else ""
        raise UserError(
            f"{box_file} has no box columns, such as face_x0, face_y0, face_x1, face_y1. Its "
            f"columns besides the image are: {columns or 'none'}. If each image is one face, pass "
            "--crops (in Python, crops=True)."
        )

    records_by_image: dict[_ImageKey, list[Record]] = {}
    for record, skip_reason in rows:
        if not record.files:
            continue
        frame = parse_frame_index(record)
        records = records_by_image.setdefault((record.image, record.thermal, frame), [])
        if not skip_reason:
            records.append(record)
    return records_by_image


def _convert_parquet_to_csv(path: PathLike) -> str:
    """Return the Parquet file `path` as CSV, so that both formats have the same column rules."""
    import pyarrow as pa  # pyarrow is slow to import.
    from pyarrow import csv, parquet

    buffer = pa.BufferOutputStream()
    with open(path, "rb") as file:
        try:
            csv.write_csv(parquet.ParquetFile(file).read(), buffer)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{path} is not a Parquet table with one value per cell ({error}). Write it again, "
                "with one column per box coordinate."
            ) from error
    return buffer.getvalue().to_pybytes().decode(errors="surrogateescape")


def _read_json_records(path: PathLike) -> Iterator[Record]:
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            json_record = json.loads(line)
            face, body = (
                tuple(as_boxes([json_record[key]], key)[0]) if json_record[key] else None
                for key in ("face_box", "body_box")
            )
            columns = {
                normalize_column_name(key): str(value)
                for key, value in json_record.items()
                if isinstance(value, str | int | float)
            }
            image = json_record["image"]
            if not (image and isinstance(image, str)):
                raise ValueError(f"image is {json.dumps(image)}, not a file name")
            yield Record(image, face=face, body=body, columns=columns, line=line_number)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            problem = f"it has no key {error}" if isinstance(error, KeyError) else str(error)
            raise UserError(
                f"{path}, line {line_number}, is not a record of `mivolo predict`: "
                f"{problem.rstrip('.')}."
            ) from error


def _pair_records(records: Sequence[Record], box_file: PathLike) -> list[PersonBoxes]:
    """Return one entry per person. Rows with only a face or only a body are paired by overlap."""
    people, face_only_people, body_only_people = [], [], []
    for record in records:
        boxes = _parse_boxes(record, box_file)
        if boxes.face_box and not boxes.body_box:
            face_only_people.append(boxes)
        elif boxes.body_box and not boxes.face_box:
            body_only_people.append(boxes)
        else:
            people.append(boxes)
    if not (face_only_people and body_only_people):
        return people + face_only_people + body_only_people
    face_boxes = as_boxes([face.face_box for face in face_only_people])
    body_boxes = as_boxes([body.body_box for body in body_only_people])
    for face_index, body_index in pair_faces_with_bodies(face_boxes, body_boxes):
        face = PersonBoxes() if face_index is None else face_only_people[face_index]
        body = PersonBoxes() if body_index is None else body_only_people[body_index]
        people.append(PersonBoxes(face.face_box, body.body_box, face.face_score, body.body_score))
    return people


def _parse_boxes(record: Record, box_file: PathLike) -> PersonBoxes:
    def parse_score(column: str) -> float | None:
        text = record.columns.get(column, "")
        try:
            return parse_number(text) if text else None
        except ValueError as error:
            message = f"{column} is {text!r}, {error}"
            raise make_line_error(box_file, record.line, message) from error

    return PersonBoxes(
        face_box=list(record.face) if record.face else None,
        body_box=list(record.body) if record.body else None,
        face_score=parse_score("face_score") if record.face else None,
        body_score=parse_score("body_score") if record.body else None,
    )
