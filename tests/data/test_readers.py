"""Parsing annotation files, and reading each data set layout (directory format).

A record's age is an inclusive (minimum, maximum) range. Its gender is 0 (male) or 1 (female).
"""

import collections
import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data import labels
from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.records import count_skip_reasons
from mivolo_jax.errors import UserError
from mivolo_jax.files import escape_cell, unescape_cell
from tests.support.files import touch_files

VALID_CSV = """img_name,age,gender,face_x0,face_y0,face_x1,face_y1
a.jpg,31.4,M,1,2,30,40
b.jpg,-1,F,5,6,70,80
b.jpg,-1,-1,0,0,9,9
"""


def read_csv_text(directory, text):
    """Return the data set that has the annotation file `text` and the images a.jpg and b.jpg."""
    touch_files(directory, "a.jpg", "b.jpg")
    (directory / "labels.csv").write_bytes(text.encode())
    return read_dataset("csv", directory)


def get_record_values(dataset):
    return [
        (record.image, record.age, record.gender, record.face, record.other_people_boxes)
        for record in dataset.records
    ]


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";").replace("31.4", "31,4"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        "My labels, 2026\n\n" + VALID_CSV.replace("\n", "\n,,,,,,\n\n"),
        VALID_CSV.replace("img_name,age,gender,face_x0", "Image,AGE,Sex,Face X0"),
        VALID_CSV.replace("-1", "-1.0").replace(",30,", ",30.7,"),
        VALID_CSV.replace("-1", "nan").replace(",M,", ",male,").replace(",F,", ",Female,"),
        VALID_CSV.replace("-1", "").replace(",M,", ",man,").replace(",F,", ",f,"),
    ],
)
def test_csv_dialects_give_identical_records(tmp_path, text):
    dataset = read_csv_text(tmp_path, text)
    assert get_record_values(dataset) == [
        ("a.jpg", (31, 31), 0, (1, 2, 30, 40), []),
        ("b.jpg", None, 1, (5, 6, 70, 80), [((0, 0, 9, 9), None)]),
    ]
    assert count_skip_reasons(dataset.skipped) == {"no label": 1}


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (",F,", ",2,", "line 3: gender is '2'"),
        ("31.4", "1984", "line 2: age is '1984'"),
        ("31.4", "-5", "line 2: age is '-5'"),
        ("31.4", "31,4", "line 2: 8 cells"),
        (",70,80", ",70", "line 3: 6 cells"),
        (",70,80", ",,80", "line 3: the box .* is incomplete"),
        (",70,80", ",2,80", "line 3: the box .* has a negative width or height"),
        (",70,", ',"1,070",', "line 3: face_x1 is '1,070'"),
        ("a.jpg", '"a.jpg', "not valid CSV"),
        ("face_y1", "height", "face_x0, face_y0, face_x1 look like a box"),
        ("gender", "age", "two columns named 'age'"),
        ("img_name", "x", "no header row .* columns are: x, age, gender"),
        ("a.jpg", "c.jpg", "1 of the 2 images .* are missing"),
    ],
)
def test_error_for_invalid_csv_names_the_file(tmp_path, original, replacement, message):
    with pytest.raises(UserError, match=message) as error_info:
        read_csv_text(tmp_path, VALID_CSV.replace(original, replacement))
    assert "labels.csv" in str(error_info.value)


@given(st.text(st.sampled_from("'=+-@1a. ")))
def test_formula_escaping_round_trips(text):
    cell = escape_cell(text)
    assert unescape_cell(cell) == text
    # These first characters start a spreadsheet formula, so only a negative number may keep one.
    assert cell[:1] not in ("=", "+", "@", "-") or float(cell) <= 0


def test_write_rows_round_trips(tmp_path):
    text = VALID_CSV.replace("31.4", "25;32").replace(",0,0,9,9", ",-1,-1,-1,-1")
    dataset = read_csv_text(tmp_path, text)
    csv_layout.write_rows(tmp_path / "labels.csv", dataset.records)
    assert get_record_values(read_dataset("csv", tmp_path)) == get_record_values(dataset)
    assert (dataset.records[0].age, dataset.skipped[0].cause) == ((25, 32), "no box")


def test_split_is_selected_by_file_name_or_column(tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    for file_name, image_name in (("latest_train.csv", "a.jpg"), ("x_valid.csv", "b.jpg")):
        (tmp_path / file_name).write_text(f"file,age\n{image_name},3\n")
    assert read_dataset("csv", tmp_path, split="val").records[0].image == "b.jpg"
    with pytest.raises(UserError, match="split 'test'"):
        read_dataset("csv", tmp_path, split="test")

    annotations = tmp_path / "all.csv"
    annotations.write_text("file,age,split\na.jpg,3,Train\nb.jpg,4,test\n")
    training_records = read_dataset("csv", tmp_path, annotations, "train").records
    assert [record.image for record in training_records] == ["a.jpg"]
    assert [record.image for record in read_dataset("csv", annotations).records] == ["b.jpg"]


@pytest.mark.parametrize(
    ("layout", "image_name", "annotation_file", "expected"),
    [
        ("utkface", "39_1_20170116174525125.jpg.chip.jpg", None, ((39, 39), 1, "", None)),
        ("utkface", "part1/53__0_2017.jpg", None, ((53, 53), None, "", None)),
        ("utkface", "61_3_2017.jpg", None, ((61, 61), None, "", None)),
        ("agedb", "0_FirstLast_35_f.jpg", None, ((35, 35), 1, "", None)),
        ("cacd", "14_First_Last_0001.jpg", None, ((14, 14), None, "", None)),
        ("folder", "val/cat/1.JPEG", None, (None, None, "cat", None)),
        (
            "celeba",
            "img_align_celeba/1.jpg",
            ("identity_CelebA.txt", "1.jpg 77"),
            (None, None, "77", None),
        ),
        (
            "imdb",
            "imdb-clean-1024/01/a.jpg",
            (
                "imdb_test_new_1024.csv",
                "filename,age,gender,x_min,y_min,x_max,y_max,head_roll\n01/a.jpg,9,F,1,2,3,4,0.5",
            ),
            ((9, 9), 1, "", (1, 2, 3, 4)),
        ),
        (
            "fairface",
            "val/1.jpg",
            ("fairface_label_val.csv", "file,age,gender\nval/1.jpg,more than 70,Male"),
            ((70, 130), 0, "", None),
        ),
        (
            "adience",
            "faces/u/coarse_tilt_aligned_face.7.a.jpg",
            (
                "fold_0_data.txt",
                "user_id\toriginal_image\tface_id\tage\tgender\nu\ta.jpg\t7\t(38, 48)\tu",
            ),
            ((38, 43), None, "", None),
        ),
    ],
)
def test_layout_gives_expected_record(tmp_path, layout, image_name, annotation_file, expected):
    """`annotation_file` is (name, text) or None. `expected` is (age, gender, label, face box)."""
    touch_files(tmp_path, image_name)
    if annotation_file:
        file_name, text = annotation_file
        (tmp_path / file_name).write_text(text)
    dataset = read_dataset(layout, tmp_path)
    (record,) = dataset.records
    assert (record.age, record.gender, record.label, record.face) == expected
    assert dataset.fetch(record.image) == b""


def test_class_edges_are_inferred_from_age_ranges():
    assert labels.get_age_class_edges([(3, 9), (70, 130), (31, 31)]) == labels.FAIRFACE_EDGES
    assert labels.get_age_class_edges([(25, 32), (0, 2)]) == labels.ADIENCE_EDGES
    assert labels.get_age_class_edges([(18, 29), (30, 49)]) == (0, 18, 30, 50)


def test_hold_out_gives_disjoint_subjects(tmp_path):
    touch_files(tmp_path, *(f"{index}_Person{index % 10}_30_m.jpg" for index in range(50)))
    dataset = read_dataset("agedb", tmp_path)
    training, held_out = hold_out_subjects(dataset, 0.3)
    training_subjects = {record.subject for record in training.records}
    held_out_subjects = {record.subject for record in held_out.records}
    assert (len(training_subjects), len(held_out_subjects)) == (7, 3)
    assert len(training_subjects | held_out_subjects) == 10


def test_agedb_record_counts(sample_directory, tmp_path):
    with open(sample_directory / "data/annotations/agedb/agedb.csv") as file:
        touch_files(tmp_path, *(row["path"] for row in csv.DictReader(file)))
    records = read_dataset("agedb", tmp_path).records
    male_count = sum(record.gender == 0 for record in records)
    assert (len(records), male_count) == (16_488, 9_788)


def test_adience_record_counts(sample_directory, tmp_path):
    annotations = sample_directory / "data/annotations/adience"
    name_template = "faces/{user_id}/coarse_tilt_aligned_face.{face_id}.{original_image}"
    for fold, row_count in ((0, 4_484), (1, 3_730)):
        with open(annotations / f"fold_{fold}_data.txt") as file:
            rows = csv.DictReader(file, delimiter="\t")
            touch_files(tmp_path, *(name_template.format(**row) for row in rows))
        dataset = read_dataset("adience", tmp_path, annotations, f"fold_{fold}")
        assert len(dataset) + len(dataset.skipped) == row_count
    age_counts = collections.Counter(record.age for record in dataset.records if record.age)
    assert len(age_counts) == 8
    # Several raw labels map to one age class. Each term is the count of one of them in fold 1.
    assert (age_counts[8, 12], age_counts[25, 32]) == (599 + 164 + 1, 634 + 115 + 42 + 1)


def test_utkface_splits_and_irregular_file_names(sample_directory, tmp_path):
    annotations = sample_directory / "data/annotations/coral_utk"
    for split, record_count in (("train", 13_147), ("test", 3_287)):
        with open(annotations / f"utk_{split}.csv") as file:
            touch_files(tmp_path, *(row["file"] for row in csv.DictReader(file)))
        records = read_dataset("utkface", tmp_path, annotations, split).records
        ages = [record.age[0] for record in records]
        assert (len(ages), min(ages), max(ages)) == (record_count, 21, 60)
    assert len(read_dataset("utkface", sample_directory / "data/utkface")) == 600


def test_fairface_age_ranges_converted_to_dates_are_restored(sample_directory):
    # A spreadsheet has converted the age ranges "3-9" and "10-19" in this sample to dates.
    records = read_dataset("fairface", sample_directory / "data/fairface").records
    assert (len(records), records[0].age) == (300, (3, 9))
    lower_bounds = sorted({record.age[0] for record in records})
    np.testing.assert_array_equal(lower_bounds, labels.FAIRFACE_EDGES)
