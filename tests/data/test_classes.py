"""Class labels: missing-value markers, the held-out split, and matching to model outputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data.class_matching import match_class_names
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.user_records import as_dataset
from mivolo_jax.data.records import Dataset, DirectoryFetcher, Record, collect_class_names
from mivolo_jax.data.traits import get_trait_value, infer_classes
from mivolo_jax.errors import UserError
from tests.support.files import touch_files, write_table


def read_classes_and_targets(directory, cells, missing_values=None):
    """Read `cells` as a column. Return its classes, and the target value of each labelled row."""
    touch_files(directory, *(f"{index}.jpg" for index in range(len(cells))))
    rows = [f"{index}.jpg,{cell}" for index, cell in enumerate(cells)]
    write_table(directory / "labels.csv", "file,trait", *rows)
    dataset = read_dataset("csv", directory, traits=["trait"], missing_values=missing_values)
    classes = infer_classes(dataset.records, "trait", dataset.missing_values)
    return classes, [get_trait_value(record, "trait", classes) for record in dataset.records]


@pytest.mark.parametrize(
    ("cells", "missing_values", "expected"),
    [
        (["none", "sun", "", "N/A", "nan"], None, (("none", "sun"), [0, 1])),
        (["Sun", "None", "Reading"], None, (("none", "reading", "sun"), [2, 0, 1])),
        (["NA", "EU", "AS"], None, (("as", "eu", "na"), [2, 1, 0])),
        (["yes", "No", "NA", "none"], None, (("no", "yes"), [1, 0])),
        (["1", "0", "None"], None, (("0", "1"), [1, 0])),
        (["61.5", "NA", "none", "unknown", "70"], None, ((), [61.5, 70])),
        (["red", "NA", "none"], ["NA"], (("none", "red"), [1, 0])),
        (["red", "dark", "none"], ["None"], (("dark", "red"), [1, 0])),
        (["yes", "no", "unknown"], [], (("no", "unknown", "yes"), [2, 0, 1])),
    ],
)
def test_word_such_as_none_is_class_or_missing_value(tmp_path, cells, missing_values, expected):
    assert read_classes_and_targets(tmp_path, cells, missing_values) == expected


@pytest.mark.parametrize("word", ["NA", "None", "NULL", "unknown"])
def test_error_for_ambiguous_word_names_column_and_word(tmp_path, word):
    with pytest.raises(UserError, match=f"'trait', '{word}' could be.*--missing-values"):
        read_classes_and_targets(tmp_path, ["red", "dark", word])


def test_unsupported_missing_value_is_rejected(tmp_path):
    with pytest.raises(UserError, match="missing_values contains 'red'"):
        read_classes_and_targets(tmp_path, ["red", "dark", "fair"], ["red"])


def test_word_na_is_missing_value_if_model_has_no_such_class():
    record = Record("a.jpg", columns={"hat": "NA"})
    assert get_trait_value(record, "hat", classes=("cap", "helmet")) == -1


def test_python_record_labels_none_and_na_are_classes():
    labels = ["none", "NA", "sun", None, np.nan, -1, ""]
    items = [{"image": f"{index}.jpg", "label": label} for index, label in enumerate(labels)]
    assert as_dataset(items, GenderCodes(), "data").classes == ("NA", "none", "sun")


def make_dataset(labels, subjects=None, name="csv"):
    """Return a data set with one image per label. `subjects` identifies the person in each."""
    records = [
        Record(
            f"{index}.jpg", label=label, columns={"subject": subjects[index] if subjects else ""}
        )
        for index, label in enumerate(labels)
    ]
    return Dataset(name, records, DirectoryFetcher(""), classes=collect_class_names(records))


@given(
    label_subject_pairs=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 14)), max_size=40),
    fraction=st.floats(0.05, 0.5),
)
def test_hold_out_keeps_every_class_and_separates_subjects(label_subject_pairs, fraction):
    # Add two subjects of one class, so that one subject can always be held out.
    label_subject_pairs += [(0, 15), (0, 16)]
    dataset = make_dataset(
        labels=[f"class{label}" for label, _ in label_subject_pairs],
        subjects=[f"subject{subject}" for _, subject in label_subject_pairs],
    )
    training, held_out = hold_out_subjects(dataset, fraction, ["label"])
    assert collect_class_names(training.records) == dataset.classes
    assert len(training) + len(held_out) == len(dataset) > len(training)
    assert {record.subject for record in training.records}.isdisjoint(
        record.subject for record in held_out.records
    )


@pytest.mark.parametrize("subjects", [None, list("ABCDE") * 40])
def test_hold_out_by_image_if_subjects_are_predicted_classes(subjects):
    dataset = make_dataset(list("abcde") * 40, subjects)
    _, held_out = hold_out_subjects(dataset, 0.2, ["label"], label_is_subject=True)
    assert len(collect_class_names(held_out.records)) == 5
    assert len(held_out) == 40  # 20% of 200 images


def test_hold_out_with_one_image_per_class_is_rejected():
    with pytest.raises(UserError, match="only example of a class"):
        hold_out_subjects(make_dataset("abcde"), 0.2, ["label"])


@given(
    st.integers(2, 120),
    st.sampled_from([0, 1]),
    st.sampled_from(["{}", "{:03}", "{}.0"]),
    st.booleans(),
)
def test_numeric_classes_are_output_indices(
    class_count, first_number, name_template, has_placeholder_names
):
    names = [name_template.format(first_number + index) for index in range(class_count)]
    model_classes = (
        [f"LABEL_{index}" for index in range(class_count)] if has_placeholder_names else ()
    )
    indices = match_class_names(make_dataset(names), model_classes, class_count)
    assert [indices[name] for name in names] == list(range(class_count))


def test_numeric_classes_match_named_outputs_by_name():
    assert match_class_names(make_dataset(["2", "10"]), ("10", "2"), output_count=2) == {
        "10": 0,
        "2": 1,
    }


def test_subset_of_numeric_classes_requires_class_zero():
    assert match_class_names(make_dataset(["0", "10", "2"]), (), output_count=12) == {
        "0": 0,
        "10": 10,
        "2": 2,
    }
    with pytest.raises(UserError, match="do not match"):
        match_class_names(make_dataset(["1", "10", "2"]), (), output_count=12)


@pytest.mark.parametrize("names", [["c2", "c10"], ["ant", "Zebra"], ["5", "10"]])
def test_ambiguous_class_order_is_rejected_except_in_tfds_dataset(names):
    # Lexicographic order and natural order differ for each pair of names.
    with pytest.raises(UserError, match=r"order .* is ambiguous"):
        match_class_names(make_dataset(names), (), output_count=2)
    dataset = make_dataset(names, name="tfds:pets")
    assert list(match_class_names(dataset, (), output_count=2)) == list(dataset.classes)


def test_class_names_match_in_any_unicode_form():
    indices = match_class_names(make_dataset(["Rene\u0301"]), ("Ann", "Ren\u00e9"), output_count=2)
    assert indices["Rene\u0301"] == 1
