"""Readers for the data set layouts whose labels are in annotation files. See `layouts.py`.

A `ParsedRow` is a record and its skip reason, which is "" if the record is usable.
"""

import functools
import os
import re
from pathlib import Path

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.csv.csv_table import CsvTable
from mivolo_jax.data.csv.text_files import read_text
from mivolo_jax.data.labels import ZERO_IS_MALE, GenderCodes, GenderParser, parse_adience_age
from mivolo_jax.data.readers.annotation_files import (
    find_annotation_files,
    read_annotation_files,
    select_split_files,
)
from mivolo_jax.data.readers.image_files import find_image_root
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.readers.splits import SplitSelection
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError

_CSV_OR_TSV_PATTERN = r"[^.].*\.[ct]sv"  # excludes hidden files
_IMDB_RESIZED_DIRECTORY = "imdb-clean-1024"


def _read_csv_files(
    request: ReadRequest, files: list[Path], image_root: Path, gender_codes: GenderCodes
) -> ReadResult:
    resolve_path = functools.partial(os.path.join, image_root)
    return read_annotation_files(request, files, image_root, resolve_path, gender_codes)


def read_csv(request: ReadRequest) -> ReadResult:
    """Read `request` in the `csv` layout, from any .csv or .tsv files."""
    files = find_annotation_files(request, _CSV_OR_TSV_PATTERN)
    return _read_csv_files(request, files, request.root, request.gender_codes)


def read_lagenda(request: ReadRequest) -> ReadResult:
    """Read `request` as the LAGENDA data set: the `csv` layout, where gender 0 defaults to male."""
    files = find_annotation_files(request, _CSV_OR_TSV_PATTERN)
    gender_codes = request.gender_codes if request.gender_codes.is_specified else ZERO_IS_MALE
    return _read_csv_files(request, files, request.root, gender_codes)


def read_imdb(request: ReadRequest) -> ReadResult:
    """Read `request` as IMDB-Clean.

    Each split has two annotation files, whose boxes differ: imdb_*_new.csv for the original
    images, and imdb_*_new_1024.csv for the resized images in imdb-clean-1024/.
    """
    files = find_annotation_files(
        request, r"imdb_.*\.csv", ("annotations", "csvs", _IMDB_RESIZED_DIRECTORY)
    )
    image_root = find_image_root(
        request.root, _IMDB_RESIZED_DIRECTORY, f"data/{_IMDB_RESIZED_DIRECTORY}", max_depth=2
    )
    if image_root.resolve().name == _IMDB_RESIZED_DIRECTORY and files != [request.annotations]:
        files = [file for file in files if not file.stem.lower().endswith("_new")]
        if not files:
            raise UserError(
                f"The images in {image_root} are resized, but only annotation files for the "
                "original size were found. Add the files imdb_*_new_1024.csv."
            )
    return _read_csv_files(request, files, image_root, request.gender_codes)


def read_fairface(request: ReadRequest) -> ReadResult:
    """Read `request` as FairFace, from the files fairface_label_*.csv."""
    files = find_annotation_files(request, r"fairface_label_.*\.csv")
    return _read_csv_files(request, files, request.root, request.gender_codes)


def read_adience(request: ReadRequest) -> ReadResult:
    """Read `request` as Adience: one fold for a split such as "fold_0", and otherwise all folds."""
    files = find_annotation_files(request, r"fold_\d_data\.txt")
    selection = SplitSelection()
    if request.split.normalized_name == "test":
        selection = SplitSelection("test")  # every fold is test data
    elif request.split.name:
        files, selection = select_split_files(files, request.split)

    parse_gender = GenderParser(request.gender_codes)
    rows = [row for file in files for row in _read_adience_fold(file, parse_gender)]
    return ReadResult(rows, find_image_root(request.root, "faces"), tuple(files), selection)


def _read_adience_fold(file: Path, parse_gender: GenderParser) -> list[ParsedRow]:
    table = CsvTable(file, ["user_id", "original_image", "face_id", "age", "gender"])
    columns = {"fold": re.sub(r"\D", "", file.stem)}
    rows = []
    for row in table:
        face_id = row["face_id"].removesuffix(".0")
        image_name = f"{row['user_id']}/coarse_tilt_aligned_face.{face_id}.{row['original_image']}"
        age = table.parse_cell(row, "age", parse_adience_age)
        gender = table.parse_cell(row, "gender", parse_gender)
        record = Record(image_name, age, gender, columns=columns, line=table.line_number)
        rows.append((record, ""))
    parse_gender.check_ambiguous_codes(file)
    return rows


def read_celeba(request: ReadRequest) -> ReadResult:
    """Read `request` as CelebA, with the identities in identity_CelebA.txt as the labels."""
    file = find_annotation_files(request, r"identity_CelebA\.txt")[0]
    rows = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        cells = re.findall(r"[^\s,;]+", line)
        if len(cells) == 2 and cells[1].isdigit():
            image_name, identity = cells
            rows.append((Record(image_name, label=identity, line=line_number), ""))
        elif cells:
            rows.append((Record(line, line=line_number), "not a file name and an identity"))
    image_root = find_image_root(request.root, "img_align_celeba", max_depth=2)
    return ReadResult(rows, image_root, (file,), SplitSelection())
