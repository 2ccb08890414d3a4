"""A split selects exactly its rows, or raises an error that lists the available splits."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data.readers.datasets import read_dataset, read_splits
from mivolo_jax.data.readers.splits import TRAINING_SPLITS
from mivolo_jax.errors import UserError
from mivolo_jax.training.config import default_config
from mivolo_jax.training.inputs.datasets import read_datasets
from tests.support.commands import run_command
from tests.support.files import touch_files, write_table
from tests.support.random_images import save_random_image

CASE_CONVERSIONS = st.sampled_from([str.lower, str.upper, str.title])
TRAINING_NAMES = st.sampled_from(
    ["train", "training", "train_set", "trainset", "train2017", "seg_train"]
)
EVALUATION_NAMES = st.sampled_from(
    ["test", "testing", "test set", "val", "valid", "validation", "dev"]
)
SPLIT_COLUMNS = st.sampled_from(
    ["split", "set", "subset", "partition", "Data Split", "usage", "part"]
)


def read_image_names(*arguments, **options):
    return [record.image for record in read_dataset(*arguments, **options).records]


@given(SPLIT_COLUMNS, TRAINING_NAMES, EVALUATION_NAMES, CASE_CONVERSIONS)
def test_split_column_accepts_aliases(column, training_name, evaluation_name, convert_case):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = touch_files(Path(temporary_directory), "a.jpg", "b.jpg", "c.jpg")
        write_table(
            directory / "labels.csv",
            f"file,age,{convert_case(column)}",
            f"a.jpg,1,{convert_case(training_name)}",
            f"b.jpg,2,{convert_case(evaluation_name)}",
            "c.jpg,3,",
        )
        assert read_image_names("csv", directory, preferred_splits=TRAINING_SPLITS) == ["a.jpg"]
        assert read_image_names("csv", directory) == ["b.jpg"]
        assert read_image_names("csv", directory, split=evaluation_name) == ["b.jpg"]
        assert len(read_image_names("csv", directory, split="all")) == 3


@given(
    TRAINING_NAMES,
    EVALUATION_NAMES,
    CASE_CONVERSIONS,
    st.sampled_from(["{}/cat/1.jpg", "cat/{}/1.jpg"]),
)
def test_split_directories_accept_aliases(training_name, evaluation_name, convert_case, template):
    training_path = template.format(convert_case(training_name))
    evaluation_path = template.format(convert_case(evaluation_name))
    cases = [(training_path, {"preferred_splits": TRAINING_SPLITS}), (evaluation_path, {})]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = touch_files(Path(temporary_directory), training_path, evaluation_path)
        for expected_path, options in cases:
            dataset = read_dataset("folder", directory, **options)
            (record,) = dataset.records
            assert Path(dataset.fetch.root, record.image) == directory / expected_path
            assert dataset.classes == ("cat",)


@pytest.mark.parametrize(
    ("column", "values", "options"),
    [
        ("split", ("trainval", "test"), {"preferred_splits": TRAINING_SPLITS}),
        ("split", ("train", "train"), {}),
        ("split", ("train", "test"), {"split": "val"}),
        ("usage", ("PublicTest", "PrivateTest"), {}),
        ("partition", ("0", "2"), {}),
        ("is_train", ("1", "0"), {"preferred_splits": TRAINING_SPLITS}),
    ],
)
def test_unmatched_split_column_error_lists_available_splits(tmp_path, column, values, options):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    write_table(
        tmp_path / "x.csv", f"file,age,{column}", f"a.jpg,1,{values[0]}", f"b.jpg,2,{values[1]}"
    )
    with pytest.raises(UserError, match=f"choose from: {', '.join(dict.fromkeys(values))};"):
        read_image_names("csv", tmp_path, **options)
    assert read_image_names("csv", tmp_path, split=values[0])[0] == "a.jpg"


@pytest.mark.parametrize("layout", ["csv", "utkface", "celeba", "synthetic"])
def test_nonexistent_split_raises(tmp_path, layout):
    touch_files(tmp_path, "20_0_0_1.jpg")
    write_table(tmp_path / "utk.csv", "file,age", "20_0_0_1.jpg,20")
    write_table(tmp_path / "identity_CelebA.txt", "20_0_0_1.jpg 7")
    assert read_image_names(layout, tmp_path)
    with pytest.raises(UserError, match="no split 'test'"):
        read_image_names(layout, tmp_path, split="test")


@pytest.mark.parametrize("other_name", ["test - Copy.csv", "test (1).csv", "utk_test.csv"])
def test_only_numbered_annotation_files_are_merged(tmp_path, other_name):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    write_table(tmp_path / "test1.csv", "file,age", "a.jpg,1")
    write_table(tmp_path / "test2.csv", "file,age", "b.jpg,1")
    # A name with both "train" and "test" denotes all the data, so this file is not selected.
    write_table(tmp_path / "train_test.csv", "file,age", "a.jpg,1", "b.jpg,1")
    assert read_image_names("csv", tmp_path) == ["a.jpg", "b.jpg"]
    write_table(tmp_path / "test2.csv", "file,age", "a.jpg,1")
    with pytest.raises(UserError, match=r"both list a\.jpg"):
        read_image_names("csv", tmp_path)
    (tmp_path / "test2.csv").rename(tmp_path / other_name)
    with pytest.raises(UserError, match=r"Several annotation files have the split 'test'"):
        read_image_names("csv", tmp_path)


def test_class_directory_named_train_is_not_a_split(tmp_path):
    touch_files(tmp_path, "train/1.jpg", "bus/1.jpg")
    assert read_dataset("folder", tmp_path).classes == ("bus", "train")


def test_utkface_uses_split_directories(tmp_path):
    touch_files(tmp_path, "train/20_0_0_1.jpg", "test/30_0_0_1.jpg")
    assert read_image_names("utkface", tmp_path) == ["test/30_0_0_1.jpg"]
    assert read_image_names("utkface", tmp_path, split="train") == ["train/20_0_0_1.jpg"]


def test_imdb_uses_annotations_for_resized_images(tmp_path):
    touch_files(tmp_path, "imdb-clean-1024/imdb-clean-1024/00/a.jpg")
    header = "filename,age,gender,x_min,y_min,x_max,y_max"
    write_table(tmp_path / "csvs/imdb_test_new.csv", header, "00/a.jpg,9,F,0,0,900,900")
    write_table(tmp_path / "csvs/imdb_test_new_1024.csv", header, "00/a.jpg,9,F,0,0,300,300")
    records = read_dataset("imdb", tmp_path).records
    assert [record.face for record in records] == [(0, 0, 300, 300)]


def test_boxes_of_other_people_include_rows_from_other_splits(tmp_path):
    touch_files(tmp_path, "a.jpg")
    write_table(
        tmp_path / "x.csv",
        "file,age,x,y,w,h,split",
        "a.jpg,1,0,0,9,9,test",
        "a.jpg,2,5,5,9,9,train",
    )
    (record,) = read_dataset("csv", tmp_path).records
    assert record.other_people_boxes == [((5, 5, 14, 14), None)]


def test_prepare_preserves_splits_and_training_split_is_not_evaluation_default(tmp_path):
    source_directory = tmp_path / "source"
    for index, file_name in enumerate(["x_train.csv", "x_valid.csv", "x_test.csv"]):
        image_path = save_random_image(source_directory / f"{index}.jpg")
        write_table(source_directory / file_name, "file,age", f"{image_path.name},30")
    command = ("prepare", "--data", source_directory)

    assert run_command(*command, "--output", tmp_path / "all_splits") == 0
    datasets = read_splits("prepared", tmp_path / "all_splits", annotations=None, split_names=[])
    image_by_split = {dataset.split: dataset.records[0].image for dataset in datasets}
    assert image_by_split == {"train": "0.jpg", "val": "1.jpg", "test": "2.jpg"}
    assert read_image_names("prepared", tmp_path / "all_splits") == ["2.jpg"]

    assert run_command(*command, "--split", "train", "--output", tmp_path / "train_only") == 0
    with pytest.raises(UserError, match="choose from: train"):
        read_image_names("prepared", tmp_path / "train_only")


def read_training_datasets(directory, task="age", **data_options):
    """Return the training and validation sets that a run on `directory` would use."""
    config = default_config()
    config.task = task
    config.data.update(path=str(directory), **data_options)
    return read_datasets(config)


@pytest.mark.parametrize(
    ("header", "row_template", "task"),
    [
        ("subject,class", "{subject},c{class_index}", "classes"),
        ("subject,identity", "{subject},{class_index}", "age"),
        ("identity,class", "{subject},c{class_index}", "classes"),
        ("identity,other", "{subject},{class_index}", "age"),
        ("Person ID,other", "{subject},{class_index}", "age"),
    ],
)
def test_validation_and_training_subjects_are_disjoint(tmp_path, header, row_template, task):
    rows = []
    for index in range(60):
        age = index % 10  # each of the 10 subjects has a different age
        subject = f"s{age}" if index < 30 else f"S{age}"  # letter case must not matter
        rows.append(
            f"{index}.jpg,{age}," + row_template.format(subject=subject, class_index=index % 2)
        )
        touch_files(tmp_path, f"{index}.jpg")
    write_table(tmp_path / "x.csv", f"file,age,{header}", *rows)
    training, validation = read_training_datasets(tmp_path, task, val_share=0.3)
    training_ages = {record.age for record in training.records}
    validation_ages = {record.age for record in validation.records}
    assert (len(training_ages), len(validation_ages)) == (7, 3)
    assert training_ages.isdisjoint(validation_ages)


def test_identities_used_as_classes_are_in_training_and_validation(tmp_path):
    touch_files(tmp_path, *(f"{index}.jpg" for index in range(60)))
    rows = [f"{index}.jpg,p{index % 3}" for index in range(60)]
    write_table(tmp_path / "x.csv", "file,identity", *rows)
    for dataset in read_training_datasets(tmp_path, "classes", val_share=0.3):
        assert {record.label for record in dataset.records} == {"p0", "p1", "p2"}


def test_validation_set_that_overlaps_training_set_raises(tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    write_table(tmp_path / "train.csv", "file,age", "a.jpg,1", "b.jpg,2")
    write_table(tmp_path / "val.csv", "file,age", "./b.jpg,2", "c.jpg,3")
    with pytest.raises(UserError, match=r"shares rows .*b\.jpg"):
        read_training_datasets(tmp_path, val_split="val")
    write_table(tmp_path / "val.csv", "file,age", "c.jpg,3")
    assert list(map(len, read_training_datasets(tmp_path, val_split="val"))) == [2, 1]


def test_split_column_takes_precedence_over_file_name(tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    # East Asian input methods produce fullwidth Latin letters.
    fullwidth_offset = 0xFEE0  # from an ASCII letter to its fullwidth code point
    fullwidth_valid = "".join(chr(ord(letter) + fullwidth_offset) for letter in "valid")
    write_table(
        tmp_path / "train.csv",
        "file,age,split",
        "a.jpg,1,valid",
        "b.jpg,2,train",
        f"c.jpg,3,{fullwidth_valid}",
    )
    images_by_split = {
        dataset.split: [record.image for record in dataset.records]
        for dataset in read_splits("csv", tmp_path, annotations=None, split_names=[])
    }
    assert images_by_split == {"valid": ["a.jpg", "c.jpg"], "train": ["b.jpg"]}


@pytest.mark.parametrize(
    ("header", "row_template"), [("set,town", "{},Oslo"), ("town,set", "Oslo,{}")]
)
def test_split_column_is_detected_in_any_position(tmp_path, header, row_template):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    rows = ["a.jpg,1," + row_template.format("train"), "b.jpg,2," + row_template.format("test")]
    write_table(tmp_path / "x.csv", f"file,age,{header}", *rows)
    assert read_image_names("csv", tmp_path, preferred_splits=TRAINING_SPLITS) == ["a.jpg"]
