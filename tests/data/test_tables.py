"""Summary and header rows, unsupported file formats, and names in several Unicode forms."""

import gzip
import io
import pickle
import unicodedata
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data.identifiers import fold_identifier, unify_unicode_forms
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.box_files import list_box_file_inputs
from mivolo_jax.votes.vote_file import read_votes
from tests.support.files import touch_files, write_table

COMPOSED_NAME, DECOMPOSED_NAME = "Ren\u00e9", "Rene\u0301"  # the NFC and NFD forms of one name


def write_and_read_dataset(directory, *lines):
    return read_dataset("csv", write_table(directory / "labels.csv", *lines))


@pytest.mark.parametrize(
    "row",
    [
        ",Total,1984,",
        ",TOTAL:,70,2",
        "Grand total,,1984,",
        ",Mean,35.5,",
        ",Total (2 images),,",
        "Total: 2",
        ",a.jpg Average,30,",
        "Summe,-,70,",
        "id,file,age,sex",
    ],
)
def test_summary_row_and_repeated_header_are_ignored(tmp_path, row):
    touch_files(tmp_path, "a.jpg", "total (2).jpg")
    # The data rows also contain the word "total", and must not be ignored.
    rows = ("total,a.jpg,30,M", row, "2,total (2).jpg,40,F", row)
    dataset = write_and_read_dataset(tmp_path, "id,file,age,sex", *rows)
    assert [record.image for record in dataset.records] == ["a.jpg", "total (2).jpg"]
    assert dataset.skipped == []


def test_vote_file_ignores_summary_rows_but_keeps_voter_named_sum(tmp_path):
    """A vote file has crowdsourced age labels. A task is one image to be labelled."""
    rows = ("Sum,17,30,30", "7,Total,1984,30", "Total,,1984,30")
    path = write_table(tmp_path / "votes.csv", "voter,task,age,true_age", *rows)
    assert [(vote.task, vote.voter) for vote in read_votes(path)] == [("17", "sum")]


def make_zip(member_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, "file,age\na.jpg,3\n")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("format_name", "content"),
    [
        ("Excel.*workbook", make_zip("xl/workbook.xml")),
        ("Excel workbook", bytes.fromhex("d0cf11e0a1b11ae1") + bytes(64)),
        ("ZIP archive", make_zip("labels.csv")),
        ("gzip", gzip.compress(b"file,age\n")),
        ("Parquet", b"PAR1\x15\x04\x15\x80\x01"),
        ("pickle", pickle.dumps({"file": "a.jpg"})),
        ("an image", b"\xff\xd8\xff\xe0\0\x10JFIF"),
        ("UTF-16", "file,age\n".encode("utf-16")),
        ("binary file", bytes(100)),
        ("not UTF-8", "file,age\n\u00e9.jpg,3\n".encode("latin-1")),
        ("JSON", b'{"images": []}'),
        ("XML", b"<annotation/>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_for_unsupported_file_names_its_actual_format(tmp_path, format_name, content):
    path = tmp_path / "labels.csv"
    path.write_bytes(content)
    message = rf"labels\.csv is .*{format_name}"
    with pytest.raises(UserError, match=message):
        read_dataset("csv", tmp_path)
    with pytest.raises(UserError, match=message):
        read_votes(path)
    with pytest.raises(UserError, match=message):
        list_box_file_inputs([str(tmp_path)], path, require_boxes=True)


def test_error_message_mentions_workbook_in_data_directory(tmp_path):
    with pytest.raises(UserError, match=r"the workbook Labels\.XLSX"):
        read_dataset("csv", touch_files(tmp_path, "Labels.XLSX", "~$Labels.XLSX"))


@pytest.mark.parametrize(
    ("columns", "cells_template"),
    [("class,note", "{},0"), ("note,name", "0,{}"), ("class,category", "0,{}")],
)
def test_object_class_column_selects_face_or_body_box(tmp_path, columns, cells_template):
    touch_files(tmp_path, "a.jpg")
    header = f"file,age,x0,y0,x1,y1,{columns}"
    face_row, body_row, car_row = (
        f"a.jpg,30,1,2,30,40,{cells_template.format(name)}" for name in ("Face", "person", "car")
    )
    row_without_box = "a.jpg,,,,,,,"
    dataset = write_and_read_dataset(tmp_path, header, face_row, body_row, row_without_box)
    face_record, body_record = dataset.records
    assert (face_record.face, face_record.body) == ((1, 2, 30, 40), None)
    assert (body_record.face, body_record.body) == (None, (1, 2, 30, 40))
    with pytest.raises(UserError, match="line 4: the class of the box is 'car'"):
        write_and_read_dataset(tmp_path, header, face_row, body_row, car_row)


@given(st.text(st.characters(categories=["Lu", "Ll", "Mn", "Zs"], max_codepoint=0x24F)))
def test_folded_identifier_is_independent_of_unicode_form(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD", "NFKC", "NFKD")]
    assert {fold_identifier(form) for form in forms} == {fold_identifier(text)}


def test_voter_and_task_are_compared_independently_of_unicode_form(tmp_path):
    header = "task,voter,age,true_age"
    # The first two voters, and the first two tasks, are equivalent. The second voter also has a
    # no-break space, a fullwidth L and a zero-width space.
    voters = (f"{COMPOSED_NAME} Li", f"{DECOMPOSED_NAME.upper()}\u00a0\uff2ci\u200b", "Rene Li")
    tasks = (f"{DECOMPOSED_NAME}.jpg", f"./{COMPOSED_NAME}.jpg", "Rene.jpg")
    rows = [f"{task},{voter},30," for task, voter in zip(tasks, voters, strict=True)]
    with pytest.raises(UserError, match=r"line 3: .* has voted on"):
        read_votes(write_table(tmp_path / "votes.csv", header, *rows))
    # Duplicate votes are allowed on a control task: one with a true age, which is the last cell.
    votes = read_votes(write_table(tmp_path / "votes.csv", header, rows[0] + "31", *rows[1:]))
    assert votes[0] == votes[1]
    assert (votes[2].voter, votes[2].true_age) == ("rene li", None)


def test_rows_with_equivalent_image_names_are_grouped(tmp_path):
    image_path = touch_files(tmp_path, f"{DECOMPOSED_NAME}.jpg") / f"{DECOMPOSED_NAME}.jpg"
    rows = (f"{COMPOSED_NAME}.jpg,30,1,1,9,9", f"./{DECOMPOSED_NAME}.jpg,40,2,2,8,8")
    first_record, second_record = write_and_read_dataset(
        tmp_path, "file,age,x0,y0,x1,y1", *rows
    ).records
    assert first_record.other_people_boxes == [(second_record.face, None)]
    for source in (tmp_path, image_path):
        (image_input,) = list_box_file_inputs(
            [str(source)], tmp_path / "labels.csv", require_boxes=True
        )
        assert (image_input.path, len(image_input.people)) == (str(image_path), 2)


def test_distinct_files_with_equivalent_names_remain_distinct(tmp_path):
    names = [f"{COMPOSED_NAME}.jpg", f"{DECOMPOSED_NAME}.jpg"]
    if len(list(touch_files(tmp_path, *names).iterdir())) == 1:
        pytest.skip("this file system normalizes names")
    dataset = write_and_read_dataset(tmp_path, "file,age", *(f"{name},30" for name in names))
    assert [record.image for record in dataset.records] == names
    paths = [str(tmp_path / name) for name in names]
    inputs = list_box_file_inputs(paths, tmp_path / "labels.csv", require_boxes=False)
    assert [item.path for item in inputs] == paths


def test_labels_and_columns_are_normalized_to_first_seen_unicode_form():
    records = [
        Record("a.jpg", label=name, columns={"subject": name})
        for name in (DECOMPOSED_NAME, COMPOSED_NAME, "Rene")
    ]
    unify_unicode_forms(records)
    expected = [DECOMPOSED_NAME, DECOMPOSED_NAME, "Rene"]
    assert [record.label for record in records] == expected
    assert [record.columns["subject"] for record in records] == expected
