"""A run's data sets and input pipeline."""

import dataclasses
import json

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.data.examples import LabelledTransform
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError
from mivolo_jax.training import model_spec
from mivolo_jax.training.config.loading import load_config
from mivolo_jax.training.inputs.datasets import read_datasets
from mivolo_jax.vision import crops
from mivolo_jax.vision.augment import Augmentation
from tests.support import toy_model
from tests.support.commands import run_command
from tests.support.files import write_table
from tests.support.random_images import save_random_image
from tests.support.runs import (
    QUICK_CONFIG,
    SHORT_RUN_OPTIONS,
    SMOKE_CONFIG,
    read_logged_metric,
    run_training,
)
from tests.support.small_models import make_volo_spec


def write_face_dataset(directory, header="img_name,age,gender", row_suffix=""):
    """Write 32 images and their labels, and return the options that train on them."""
    names = [save_random_image(directory / f"{index}.jpg", 90, 90).name for index in range(32)]
    rows = [f"{name},{age},M{row_suffix}" for age, name in enumerate(names)]
    write_table(directory / "labels.csv", header, *rows)
    return [
        "--config.data.name=csv",
        f"--config.data.path={directory}",
        "--config.data.val_share=0",  # the fraction held out for validation
    ]


@pytest.mark.slow
def test_truncated_jpeg_stops_run_and_allow_missing_resumes_it(tmp_path, capsys):
    options = [*SHORT_RUN_OPTIONS, *write_face_dataset(tmp_path / "faces")]
    image_path = tmp_path / "faces/7.jpg"
    image_path.write_bytes(image_path.read_bytes()[:900])
    resumed_directory, uninterrupted_directory = tmp_path / "resumed", tmp_path / "uninterrupted"
    assert run_training(resumed_directory, *options, config=QUICK_CONFIG) == 1
    assert "7.jpg cannot be read" in capsys.readouterr().err
    options.append("--config.data.allow_missing")
    for directory in (resumed_directory, uninterrupted_directory):
        assert run_training(directory, *options, config=QUICK_CONFIG) == 0
        # The columns are the image, its line in labels.csv, and the reason.
        assert "7.jpg,9,unreadable image" in (directory / "skipped.csv").read_text()
    assert read_logged_metric(resumed_directory) == read_logged_metric(uninterrupted_directory)


@pytest.mark.parametrize(
    ("box_cells", "expected_message"),
    [
        pytest.param(",500,500,50,50", "The boxes in", id="outside_image"),
        pytest.param(",40,40,3,3", "No sample", id="too_small"),
    ],
)
def test_run_without_usable_sample_fails(tmp_path, capsys, box_cells, expected_message):
    options = write_face_dataset(tmp_path / "faces", "img_name,age,gender,x,y,w,h", box_cells)
    assert run_training(tmp_path / "run", *options) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.slow
def test_row_without_usable_crop_is_listed_as_skipped(tmp_path, monkeypatch):
    config = toy_model.register_toy_family(monkeypatch)
    config.update(task="age", steps=1)
    config.data.val_share = 0
    records = list(toy_model.generate_records(config.batch_size))
    records[3]["face"] = (500, 500, 550, 550)  # outside the 8-pixel image
    mj.train(config, tmp_path, data=records)
    rows = (tmp_path / "skipped.csv").read_text().splitlines()
    assert rows[1:] == ["#3/image,3,box too small or outside the image"]


def test_visible_and_thermal_dataset_uses_configured_spectrum(tmp_path):
    options = write_face_dataset(tmp_path, "visible,age,gender,thermal", ",0.jpg")
    with pytest.raises(UserError, match=r"config\.data\.spectrum"):
        read_datasets(load_config(str(SMOKE_CONFIG), options))
    config = load_config(str(SMOKE_CONFIG), [*options, "--config.data.spectrum=thermal"])
    training_set, _ = read_datasets(config)
    assert {file for record in training_set.records for file in record.files} == {"0.jpg"}
    assert model_spec.build_spec(config, None, training_set).spectrum == "thermal"


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 15), ({"label_is_subject": True}, 12), ({"subject_column": "site"}, 20)],
)
def test_hold_out_groups_by_image_label_or_column(options, expected_count):
    """Holding out 25% of the groups selects 15 of 60 images, 1 of 5 labels, or 1 of 3 sites."""
    records = [
        Record(f"{index}.jpg", label=f"person_{index % 5}", columns={"site": f"site_{index % 3}"})
        for index in range(60)
    ]
    dataset = dataclasses.replace(make_synthetic_dataset(1), records=records)
    _, validation_set = hold_out_subjects(dataset, 0.25, **options)
    assert len(validation_set) == expected_count


def test_whole_image_replaces_face_crop_with_configured_probability():
    dataset = make_synthetic_dataset(1)
    spec = make_volo_spec(two_views=False)
    rng = np.random.default_rng(0)
    transform = LabelledTransform(spec, Augmentation(whole_image=0.3))
    whole_image = crops.resize_to_model_input(dataset.read_image("0.jpg"), spec.preprocessing)
    faces = [transform(dataset.records[0], dataset.read_image, rng)["face"] for _ in range(300)]
    assert np.mean([(face == whole_image).all() for face in faces]) == pytest.approx(0.3, abs=0.08)
    assert len({face.tobytes() for face in faces}) == 2


@pytest.mark.slow
def test_validation_metrics_match_eval_command_including_trim(tmp_path):
    """`trim` removes the black borders of a body crop, such as the erased face at its top here."""
    rows = []
    for index in range(24):
        name = save_random_image(tmp_path / f"{index}.png", 200, 200).name
        split = "train" if index < 16 else "valid"
        rows.append(f"{name},{20 + index},M,0,0,150,60,0,0,150,200,{split}")
    header = "file,age,gender,x0,y0,x1,y1,body_x0,body_y0,body_x1,body_y1,split"
    labels_path = write_table(tmp_path / "labels.csv", header, *rows)
    config = mj.config("smoke")
    config.update(steps=8, checkpoint_every=4)
    config.data.update(name="csv", path=str(tmp_path), val_split="valid")
    assert mj.train(config, tmp_path / "run").spec.trim

    def run_evaluation(*options):
        options += ("--model", tmp_path / "run", "--data", labels_path)
        assert run_command("eval", "--output", tmp_path / "report", *options) == 0
        metrics_by_view = json.loads((tmp_path / "report/metrics.json").read_text())
        metrics = metrics_by_view["both"]  # face and body
        return metrics["count"], metrics["age_mae"]

    validation_mae = read_logged_metric(tmp_path / "run", "val_age_mae")[-1]
    expected = pytest.approx((8, validation_mae), abs=1e-4)
    assert run_evaluation() == expected
    assert run_evaluation("--no-trim") != expected
