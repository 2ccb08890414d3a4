"""Recognising training images by digest: in a validation set, on resume, and in an evaluation."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.data.digests import compute_digest
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.prepared_format import prepare_dataset
from mivolo_jax.data.training_digests import find_training_overlap
from mivolo_jax.training.distillation.teacher_cache import TeacherTargets
from mivolo_jax.training.inputs.datasets import read_datasets
from mivolo_jax.training.run.image_check import check_training_images
from tests.support import toy_model
from tests.support.files import write_table

RECORDS = list(toy_model.generate_records(20))


@pytest.fixture
def config(monkeypatch, tmp_path):
    """A one-step config for the toy model. It also makes `tmp_path` the working directory."""
    monkeypatch.chdir(tmp_path)
    config = toy_model.register_toy_family(monkeypatch)
    config.update(task="age", steps=1, batch_size=4)
    config.data.update(val_share=0.0, workers=0)
    return config


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write_csv_dataset(directory, records, first_subject_index=0):
    """Write the images of `records` as 0.png, 1.png and so on, and return their data set."""
    rows = [
        f"{index}.png,{20 + index},s{first_subject_index + index}" for index in range(len(records))
    ]
    write_table(directory / "labels.csv", "file,age,subject", *rows)
    for index, record in enumerate(records):
        (directory / f"{index}.png").write_bytes(encode_png(record["image"]))
    return read_dataset("csv", directory)


def test_digest_is_start_of_sha256():
    assert compute_digest(b"a", b"bc") == 0xBA7816BF8F01CFEA


@pytest.mark.parametrize("training_format", ["array", "path"])
@pytest.mark.parametrize("validation_format", ["array", "pillow", "bytes", "path"])
def test_validation_overlap_is_detected_in_any_format(
    config, tmp_path, training_format, validation_format
):
    write_csv_dataset(tmp_path, RECORDS)

    def make_records(indices, image_format):
        converters = {"array": np.asfortranarray, "pillow": Image.fromarray, "bytes": encode_png}
        if image_format == "path":
            return [RECORDS[index] | {"image": f"{index}.png"} for index in indices]
        return [
            RECORDS[index] | {"image": converters[image_format](RECORDS[index]["image"])}
            for index in indices
        ]

    training_records = make_records(range(8), training_format)
    read_datasets(config, training_records, make_records([8, 9], validation_format))
    with pytest.raises(mj.UserError, match=r"shares rows.*training set, (#5/image|5\.png)"):
        read_datasets(config, training_records, make_records([8, 5], validation_format))


def test_different_face_box_in_training_image_is_not_overlap(config):
    first_person, second_person = (
        RECORDS[0] | {"face": box} for box in [(0, 0, 4, 4), (4, 4, 8, 8)]
    )
    read_datasets(config, [first_person], [second_person])
    with pytest.raises(mj.UserError, match="shares rows"):
        read_datasets(config, [first_person], [RECORDS[0]])  # a record without a box overlaps


def test_validation_overlap_is_detected_through_symlink_and_in_prepared_data(config, tmp_path):
    dataset = write_csv_dataset(tmp_path / "data", RECORDS[:2])
    (tmp_path / "link.png").symlink_to(tmp_path / "data/1.png")
    config.data.update(name="csv", path="data")
    with pytest.raises(mj.UserError, match=r"shares rows.*link\.png"):
        read_datasets(config, validation_records=[{"image": "link.png", "age": 3}])
    prepare_dataset({"train": dataset, "val": dataset}, "prepared")
    config.data.update(name="prepared", path="prepared", val_split="val")
    with pytest.raises(mj.UserError, match=r"shares rows.*0\.png"):
        read_datasets(config)


def test_copies_of_in_memory_image_are_held_out_together(config):
    config.data.val_share = 0.25
    training_set, validation_set = read_datasets(config, RECORDS * 3)
    assert (len(training_set), len(validation_set)) == (45, 15)
    # `line` is the record's index in the list, so `line % 20` identifies its image.
    training_images = {record.line % 20 for record in training_set.records}
    validation_images = {record.line % 20 for record in validation_set.records}
    assert training_images.isdisjoint(validation_images)


def test_records_of_several_splits_are_rejected(config):
    records = [RECORDS[0] | {"split": "train"}, RECORDS[1] | {"split": "test"}]
    with pytest.raises(mj.UserError, match="the key 'split' has the values test, train"):
        read_datasets(config, records)
    read_datasets(config, records[:1], records[1:])


def test_run_of_earlier_release_resumes_on_original_hold_out_split(config):
    """Releases before 0.3.0 could hold out every row of a class, which new runs never do."""
    config.task = "classes"
    config.data.val_share = 0.5
    records = [{"image": f"{index}.jpg", "label": f"c{index // 2}"} for index in range(40)]
    training_set, _ = read_datasets(config, records)
    assert len({record.label for record in training_set.records}) == 20
    config.data.val_share = 0.0
    full_dataset, _ = read_datasets(config, records)
    original_set, _ = hold_out_subjects(full_dataset, 0.5)
    assert len({record.label for record in original_set.records}) < 20
    config.data.val_share = 0.5
    resumed_set, _ = read_datasets(config, records, stored_fingerprint=original_set.fingerprint)
    assert resumed_set.records == original_set.records


@pytest.mark.slow
def test_run_resumes_only_on_same_in_memory_images(config):
    mj.train(config, "run", data=RECORDS)
    config.steps = 2
    changed_records = [*RECORDS[:-1], RECORDS[-1] | {"image": RECORDS[0]["image"]}]
    with pytest.raises(mj.UserError, match=r"different images: 1 of the 20 .* #19/image"):
        mj.train(config, "run", data=changed_records)
    pillow_records = [record | {"image": Image.fromarray(record["image"])} for record in RECORDS]
    mj.train(config, "run", data=pillow_records)


@pytest.mark.parametrize("teacher", ["", "teacher"])
def test_resume_allows_few_changed_files_unless_teacher_cache_covers_them(
    config, tmp_path, teacher
):
    config.distill.teacher = teacher
    dataset = write_csv_dataset(tmp_path / "data", RECORDS[:10])
    check_training_images(config, tmp_path, dataset, is_resuming=False).write(tmp_path)
    moved_dataset = write_csv_dataset(tmp_path / "moved", RECORDS[:10])
    assert check_training_images(config, tmp_path, moved_dataset, is_resuming=True) is None
    with pytest.raises(mj.UserError, match=r"10 of the 10 .* new run directory"):
        check_training_images(
            config, tmp_path, write_csv_dataset(tmp_path / "other", RECORDS[10:]), is_resuming=True
        )

    # Only the image at index 9 changes. A cache of 10 records covers it, and one of 9 does not.
    repaired_dataset = write_csv_dataset(tmp_path / "repaired", [*RECORDS[:9], RECORDS[19]])
    if teacher:
        cache_path = tmp_path / "teacher.npz"
        TeacherTargets(source_checksum=0, record_count=9).write_file(cache_path)
        check_training_images(config, tmp_path, repaired_dataset, is_resuming=False)
        assert cache_path.exists()
        TeacherTargets(source_checksum=0, record_count=10).write_file(cache_path)
        with pytest.raises(mj.UserError, match=r"9\.png.*delete .*teacher\.npz"):
            check_training_images(config, tmp_path, repaired_dataset, is_resuming=True)
        check_training_images(config, tmp_path, repaired_dataset, is_resuming=False)
        assert not cache_path.exists()
    # The digests of the 10 current images and of the replaced one are retained.
    assert (
        len(check_training_images(config, tmp_path, repaired_dataset, is_resuming=True).all_images)
        == 11
    )


def list_overlap(model_source, dataset):
    """Return [training images, other images of training subjects] among `dataset`'s images."""
    return [
        [record.image for record in rows] for rows in find_training_overlap(model_source, dataset)
    ]


@pytest.mark.slow
def test_training_rows_are_detected_by_content_and_inherited(config, tmp_path):
    mj.train(config, "first", data=RECORDS[:4])
    write_csv_dataset(tmp_path / "data", RECORDS[4:8])
    config.model.update(init="first", variant="d1")
    config.data.update(name="csv", path="data")
    model = mj.train(config, "second")
    shutil.rmtree("data")

    # 0.png is from the first run, and 1.png from the second. The second run trained on the subjects
    # s0 to s3, so 2.png (s3) shares a subject, and 3.png (s4) does not.
    test_set = write_csv_dataset(
        tmp_path / "query", [RECORDS[index] for index in (0, 5, 12, 13)], first_subject_index=1
    )
    assert list_overlap("first", test_set) == [["0.png"], []]
    for model_source in ("second", "second/checkpoints/1"):
        assert list_overlap(model_source, test_set) == [["0.png", "1.png"], ["2.png"]]
    model.save("copy")
    # A saved model, the bundled model and a hub model have no run directory that lists their rows.
    for model_source in ("copy", "starter", "owner/name"):
        assert list_overlap(model_source, test_set) == [[], []]


@pytest.mark.slow
def test_run_without_training_rows_file_rereads_data_and_resumes_with_split_all(config, tmp_path):
    dataset = write_csv_dataset(tmp_path / "data", RECORDS)
    config.data.update(name="csv", path="data", val_share=0.25)
    mj.train(config, "run")
    expected = [[record.image for record in read_datasets(config)[0].records], []]
    assert len(expected[0]) == 15
    assert list_overlap("run/best", dataset) == expected
    (tmp_path / "run/training_rows.npz").unlink()  # earlier releases did not write this file
    assert list_overlap("run/best", dataset) == expected

    # The file name test.csv marks its rows as the test split, which only split="all" trains on.
    (tmp_path / "data/labels.csv").rename(tmp_path / "data/test.csv")
    assert list_overlap("run", dataset) == [[], []]
    config.data.split = "all"
    mj.train(config, "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["data.split"] == "all"
    assert list_overlap("run", dataset) == expected
