"""Adding detected boxes to a labelled data set: `annotate_dataset` and `mivolo annotate`.

The second field of a `Record` is its age range. Detected people are (face box, body box) pairs.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.cli import options
from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.records import (
    UNREADABLE_IMAGE_REASON,
    Dataset,
    DirectoryFetcher,
    Record,
    SkippedRow,
)
from mivolo_jax.inference.annotate import annotate_dataset, detect_dataset_boxes
from mivolo_jax.inference.label_matching import assign_boxes
from tests.support.commands import run_command
from tests.support.files import write_table
from tests.support.random_images import save_random_image

BODY = (100, 100, 200, 400)
FACE = (130, 105, 170, 155)


def detect_one_face(image):
    return mj.Detections([[1, 1, 30, 30]])


def test_labels_are_assigned_to_central_face(tmp_path):
    save_random_image(tmp_path / "a.png", 100, 300)
    faces, bodies = [[0, 0, 60, 60], [140, 40, 160, 60]], [[130, 30, 170, 100]]
    dataset = Dataset("csv", [Record("a.png", (30, 30), gender=1)], DirectoryFetcher(str(tmp_path)))
    (result,) = annotate_dataset(dataset, lambda image: mj.Detections(faces, bodies))
    records = result.records + result.neighbours
    assert [(record.age, record.face, record.body) for record in records] == [
        ((30, 30), (140, 40, 160, 60), (130, 30, 170, 100)),
        (None, (0, 0, 60, 60), None),
    ]


def test_unreadable_image_is_returned_as_skipped_and_dataset_is_unchanged(tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    save_random_image(tmp_path / "b.png")
    records = [Record("a.png", line=2), Record("b.png", line=3)]
    dataset = Dataset("csv", records, DirectoryFetcher(str(tmp_path)))
    unreadable_result, readable_result = annotate_dataset(
        dataset, detect_one_face, allow_unreadable=True
    )
    # Each result is (records, unlabelled neighbours, skipped records).
    assert unreadable_result == ([], [], [SkippedRow("a.png", 2, UNREADABLE_IMAGE_REASON)])
    assert readable_result == ([Record("b.png", face=(1, 1, 30, 30), line=3)], [], [])
    assert dataset.skipped == []
    assert dataset.records == [Record("a.png", line=2), Record("b.png", line=3)]


@pytest.mark.parametrize(
    ("people", "expected_face"),
    [
        ([(FACE, None)], FACE),
        ([((165, 160, 200, 210), None), (FACE, None)], FACE),  # a person in front
        ([((120, 100, 128, 110), None), (FACE, None)], FACE),  # a person in the background
        # The face that is detected together with BODY takes precedence.
        ([(FACE, (0, 100, 180, 250)), ((105, 130, 140, 170), BODY)], (105, 130, 140, 170)),
        ([(FACE, (0, 100, 180, 250)), (None, BODY)], None),  # the person faces away
        ([((130, 300, 170, 350), None)], None),  # in the lower half of the body
        ([((190, 105, 230, 155), None)], None),  # mostly outside the body
        ([], None),
    ],
)
def test_labelled_body_receives_its_face(people, expected_face):
    record, *neighbours = assign_boxes([Record("a", (30, 30), body=BODY)], people, (500, 500))
    assert (record.face, record.body) == (expected_face, BODY)
    other_faces = [face for face, _ in people if face not in (None, expected_face)]
    assert [neighbour.face for neighbour in neighbours] == other_faces


@given(st.permutations(range(4)), st.permutations(range(4)))
def test_overlapping_bodies_receive_their_faces_in_any_order(record_order, face_order):
    bodies = [(40 * index, 0, 40 * index + 120, 300) for index in range(4)]
    faces = [(40 * index + 45, 5, 40 * index + 75, 45) for index in range(4)]
    records = [Record("a", body=bodies[index]) for index in record_order]
    assigned_records = assign_boxes(
        records, [(faces[index], None) for index in face_order], (300, 300)
    )
    assert [record.face for record in assigned_records] == [faces[index] for index in record_order]


def test_record_without_box_does_not_take_face_of_labelled_body():
    records = [Record("a", (9, 9)), Record("a", (30, 30), body=BODY)]
    assigned_records = assign_boxes(records, [(FACE, None), ((0, 0, 9, 9), None)], (260, 300))
    assert [record.face for record in assigned_records] == [(0, 0, 9, 9), FACE]


def test_different_labels_without_boxes_are_not_assigned():
    assigned_records = assign_boxes(
        [Record("a", (9, 9)), Record("a", (30, 30))], [(FACE, None)], (260, 300)
    )
    assert [(record.age, record.face) for record in assigned_records] == [
        ((9, 9), None),
        ((30, 30), None),
        (None, FACE),
    ]


def test_detect_dataset_boxes_matches_annotate_command(tmp_path, monkeypatch):
    def detect_two_faces(image):
        return mj.Detections([FACE, (300, 105, 340, 155)])

    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: detect_two_faces)
    save_random_image(tmp_path / "a.jpg", 400, 400)
    # The boxes refer to an image of half the size.
    labels_path = write_table(
        tmp_path / "labels.csv",
        "file,age,body_x0,body_y0,body_x1,body_y1,width,height,split",
        "a.jpg,17.6,50,50,100,200,200,200,test",
        "a.jpg,40,135,50,185,200,200,200,train",
        "a.jpg,-1,0,0,40,200,200,200,test",  # no age label
        "a.jpg,50,190,190,400,400,200,200,test",  # outside the image
    )
    output_path = tmp_path / "boxes.csv"
    assert run_command("annotate", "--data", labels_path, "--output", output_path) == 0
    assert "a.jpg,5,box outside the image" in (tmp_path / "boxes.skipped.csv").read_text()

    detected_dataset = detect_dataset_boxes(read_dataset("csv", labels_path), detect_two_faces)
    assert SkippedRow("a.jpg", 5, "box outside the image") in detected_dataset.skipped
    expected_neighbour_boxes = {
        (None, (0, 0, 80, 400)),
        ((300, 105, 340, 155), (270, 100, 370, 400)),
    }
    for dataset in (detected_dataset, read_dataset("csv", output_path)):
        (record,) = dataset.records
        assert (record.fractional_age, record.face, record.body) == (17.6, FACE, BODY)
        assert sorted(record.other_people_boxes, key=str) == sorted(
            expected_neighbour_boxes, key=str
        )


def test_record_with_no_detected_face_is_skipped(tmp_path):
    save_random_image(tmp_path / "a.png")
    dataset = Dataset("csv", [Record("a.png", (30, 30), line=2)], DirectoryFetcher(str(tmp_path)))
    detected_dataset = detect_dataset_boxes(
        dataset, lambda image: mj.Detections(bodies=[[0, 0, 9, 9]])
    )
    assert (detected_dataset.records, detected_dataset.skipped) == (
        [],
        [SkippedRow("a.png", 2, "no face detected")],
    )


@pytest.mark.slow
def test_command_adds_boxes_to_fairface(sample_directory, yunet_path, tmp_path):
    output_path = tmp_path / "boxes.csv"
    data_options = ("--dataset", "fairface", "--data", sample_directory / "data/fairface")
    status = run_command(
        "annotate", *data_options, "--detector", yunet_path, "--output", output_path
    )
    assert status == 0
    rows = csv_layout.read_rows(output_path, str, GenderCodes()).rows
    labelled_records = [record for record, skip_reason in rows if record.age and not skip_reason]
    assert len(labelled_records) > 290
    assert labelled_records[0].columns["race"] == "East Asian"


def test_command_preserves_splits_and_lists_truncated_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: detect_one_face)
    for name in ("train/cat/a.jpg", "train/cat/b.jpg", "test/cat/c.jpg"):
        path = save_random_image(tmp_path / "pets" / name, 200, 200)
    (tmp_path / "pets/train/cat/b.jpg").write_bytes(path.read_bytes()[:2000])
    command = ("annotate", "--dataset", "folder", "--data", "pets", "--output", "boxes.csv")
    assert run_command(*command) == 1
    assert "b.jpg cannot be read" in capsys.readouterr().err

    assert run_command(*command, "--allow-missing") == 0
    rows = [line.split(",") for line in (tmp_path / "boxes.csv").read_text().splitlines()[1:]]
    split_by_image = {image: split for image, *_, split in rows}
    assert split_by_image == {"train/cat/a.jpg": "train", "test/cat/c.jpg": "test"}
    assert "b.jpg,0,unreadable image" in (tmp_path / "boxes.skipped.csv").read_text()
