"""Splits that are declared by image paths, or by the name of the only annotation file."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data.readers.datasets import read_dataset, read_splits
from mivolo_jax.data.readers.splits import EVALUATION_SPLITS, TRAINING_SPLITS
from mivolo_jax.errors import UserError
from tests.data.test_splits import (
    CASE_CONVERSIONS,
    EVALUATION_NAMES,
    TRAINING_NAMES,
    read_image_names,
)
from tests.support.files import touch_files, write_table

TRAINING_OPTIONS = {"preferred_splits": TRAINING_SPLITS}
EVALUATION_OPTIONS = {"preferred_splits": EVALUATION_SPLITS}  # the default of `read_dataset`


def write_dataset(directory, *image_names, file_name="metadata.csv"):
    """Create the images and an annotation file without a split column. Return the file."""
    touch_files(directory, *image_names)
    return write_table(directory / file_name, "file,age", *(f"{name},30" for name in image_names))


@given(
    TRAINING_NAMES,
    EVALUATION_NAMES,
    CASE_CONVERSIONS,
    st.sampled_from(["{}/1.jpg", "./{}/1.jpg", "images/{}/a/1.jpg", "ROOT/{}/1.jpg"]),
    st.booleans(),
)
def test_csv_is_split_by_image_directory(
    training_name, evaluation_name, convert_case, path_template, passes_annotation_file
):
    # The prefix checks that the name of the data directory is not taken as a split.
    with tempfile.TemporaryDirectory(prefix="test_") as directory:
        training_path, evaluation_path = [
            path_template.replace("ROOT", directory).format(convert_case(split))
            for split in (training_name, evaluation_name)
        ]
        file = write_dataset(Path(directory), training_path, evaluation_path)
        arguments = ("csv", directory, file if passes_annotation_file else None)
        assert read_image_names(*arguments, **TRAINING_OPTIONS) == [training_path]
        assert read_image_names(*arguments) == [evaluation_path]
        assert read_image_names(*arguments, split="all") == [training_path, evaluation_path]
        assert [len(dataset) for dataset in read_splits(*arguments, [])] == [1, 1]


def test_csv_is_split_by_image_file_name(tmp_path):
    write_dataset(tmp_path, "aligned/train_0001.jpg", "aligned/test_0001.jpg")
    assert read_image_names("csv", tmp_path, **TRAINING_OPTIONS) == ["aligned/train_0001.jpg"]
    assert read_image_names("csv", tmp_path) == ["aligned/test_0001.jpg"]


@pytest.mark.parametrize(("name", "split"), [("images/1.jpg", "images"), ("1.jpg", "other")])
def test_images_beside_test_directory_are_another_split(tmp_path, name, split):
    write_dataset(tmp_path, name, "test/1.jpg")
    with pytest.raises(UserError, match=f"choose from: {split}, test;"):
        read_image_names("csv", tmp_path, **TRAINING_OPTIONS)
    assert read_image_names("csv", tmp_path, split=split) == [name]
    assert read_image_names("csv", tmp_path) == ["test/1.jpg"]


@pytest.mark.parametrize(
    "names",
    [
        ["Val_Kilmer/1.jpg", "Dev_Patel/1.jpg", "Tom_Cruise/1.jpg"],
        ["train_test/1.jpg", "train_test/2.jpg"],
        ["../dev/1.jpg", "../dev/2.jpg"],
        ["test1.jpg", "test2.jpg"],
    ],
)
def test_paths_that_only_resemble_split_names_are_not_splits(tmp_path, names):
    write_dataset(tmp_path / "data", *names)
    assert read_image_names("csv", tmp_path / "data") == names
    assert read_image_names("csv", tmp_path / "data", **TRAINING_OPTIONS) == names


def test_directory_named_after_its_class_is_not_a_split(tmp_path):
    touch_files(tmp_path, "train/1.jpg", "bus/1.jpg")
    write_table(tmp_path / "x.csv", "file,label", "train/1.jpg,train", "bus/1.jpg,bus")
    assert read_dataset("csv", tmp_path, **TRAINING_OPTIONS).classes == ("bus", "train")


def test_split_column_and_file_names_take_precedence_over_directories(tmp_path):
    write_dataset(tmp_path, "train/1.jpg", "test/1.jpg", file_name="train.csv")
    write_dataset(tmp_path, "train/2.jpg", file_name="val.csv")
    assert read_image_names("csv", tmp_path, **TRAINING_OPTIONS) == ["train/1.jpg", "test/1.jpg"]
    assert read_image_names("csv", tmp_path) == ["train/2.jpg"]
    file = write_table(
        tmp_path / "x.csv", "file,age,set", "train/1.jpg,1,test", "test/1.jpg,1,train"
    )
    assert read_image_names("csv", file) == ["train/1.jpg"]


def test_single_training_file_that_lists_test_images_requires_split_name(tmp_path):
    write_dataset(tmp_path, "train/1.jpg", "test/1.jpg", file_name="train.csv")
    with pytest.raises(UserError, match="image paths declare the splits train, test"):
        read_image_names("csv", tmp_path, **TRAINING_OPTIONS)
    assert read_image_names("csv", tmp_path, split="train") == ["train/1.jpg"]
    assert len(read_image_names("csv", tmp_path, split="all")) == 2


@pytest.mark.parametrize(
    ("file_name", "image_name", "split"),
    [
        ("train.csv", "1.jpg", "train"),
        ("annotations/Training Labels.tsv", "1.jpg", "train"),
        ("trainval.csv", "1.jpg", "trainval"),
        ("labels.csv", "train/1.jpg", "train"),
        ("test.csv", "1.jpg", "test"),
        ("labels_valid.csv", "1.jpg", "val"),
        ("labels.csv", "data/test/1.jpg", "test"),
    ],
)
def test_single_split_is_not_default_for_both_training_and_evaluation(
    tmp_path, file_name, image_name, split
):
    file = write_dataset(tmp_path, image_name, file_name=file_name)
    if "train" in split:
        matching_options, opposite_options = TRAINING_OPTIONS, EVALUATION_OPTIONS
    else:
        matching_options, opposite_options = EVALUATION_OPTIONS, TRAINING_OPTIONS
    assert read_image_names("csv", tmp_path, **matching_options) == [image_name]
    with pytest.raises(UserError, match=f"choose from: {split};"):
        read_image_names("csv", tmp_path, **opposite_options)
    for explicit_selection in ({"split": split}, {"split": "all"}, {"annotations": file}):
        assert read_image_names("csv", tmp_path, **opposite_options, **explicit_selection) == [
            image_name
        ]


@pytest.mark.parametrize("split", ["", "test"])
def test_agedb_training_directory_is_not_test_data(tmp_path, split):
    touch_files(tmp_path / "with_splits", "train/0_Ann_30_f.jpg")
    with pytest.raises(UserError, match="choose from: train;"):
        read_image_names("agedb", tmp_path / "with_splits", split=split)
    touch_files(tmp_path / "without_splits", "Val_Kilmer/0_Val_30_m.jpg", "Ann/1_Ann_30_f.jpg")
    assert len(read_image_names("agedb", tmp_path / "without_splits", split=split)) == 2


def test_utkface_uses_split_annotation_files_by_default(tmp_path):
    names = ["30_0_0_1.jpg", "30_0_0_2.jpg"]
    write_dataset(tmp_path, names[0], file_name="utk_train.csv")
    write_dataset(tmp_path, names[1], file_name="utk_test.csv")
    assert read_image_names("utkface", tmp_path, **TRAINING_OPTIONS) == names[:1]
    assert read_image_names("utkface", tmp_path) == names[1:]
    assert read_image_names("utkface", tmp_path, split="all") == names


def test_list_of_base_names_is_split_by_directories_on_disk(tmp_path):
    touch_files(tmp_path, "train/30_0_0_1.jpg", "test/30_0_0_2.jpg")
    file = write_table(tmp_path / "list.csv", "file", "30_0_0_1.jpg", "30_0_0_2.jpg")
    assert read_image_names("utkface", tmp_path, file) == ["test/30_0_0_2.jpg"]


def test_unlabelled_box_without_split_is_kept_as_other_person(tmp_path):
    touch_files(tmp_path, "a.jpg")
    # Lines 3 and 4 have no split. Line 4 has an age, so it is reported as skipped.
    rows = ["a.jpg,1,0,0,9,9,test", "a.jpg,,5,5,9,9,", "a.jpg,2,7,7,9,9,"]
    write_table(tmp_path / "x.csv", "file,age,x,y,w,h,split", *rows)
    dataset = read_dataset("csv", tmp_path)
    assert dataset.records[0].other_people_boxes == [((5, 5, 14, 14), None)]
    assert [(row.line, row.cause) for row in dataset.skipped] == [(4, "no split")]
