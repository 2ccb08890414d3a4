"""Input selection: box files, multi-page files, skipped files, and visible and thermal pairs."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.cli import options
from mivolo_jax.inference.batching import prefetch_map
from tests.support.commands import run_command
from tests.support.files import write_table
from tests.support.random_images import make_random_image, save_random_image
from tests.support.small_models import make_volo_spec, save_random_checkpoint


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_predict(capsys, *arguments, expected_status=0):
    """Run `mivolo predict`, and return its records and its standard error."""
    assert run_command("predict", *arguments) == expected_status
    stdout, stderr = capsys.readouterr()
    return [json.loads(line) for line in stdout.splitlines()], stderr


def detect_two_people(image):
    return mj.Detections([[5.5, 6.25, 40, 50], [120, 6, 160, 50]], [[0, 0, 90.5, 190]])


@pytest.mark.parametrize("output_name", ["output.csv", "output.jsonl"])
def test_predict_output_is_valid_box_file(
    tmp_path, tiny_model_directory, monkeypatch, capsys, output_name
):
    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: detect_two_people)
    for name in ("a.jpg", "nested/a.jpg"):
        save_random_image(tmp_path / "images" / name, 200, 200)
    arguments = ("images", "--model", tiny_model_directory)
    run_predict(capsys, *arguments, "--output", output_name)
    expected, _ = run_predict(capsys, *arguments)
    assert len(expected) == 4
    actual, _ = run_predict(capsys, *arguments, "--boxes", output_name)
    assert actual == expected


def test_box_file_without_box_columns_requires_crops(
    tmp_path, tiny_model, tiny_model_directory, capsys
):
    for name in ("a.jpg", "b.jpg"):
        save_random_image(tmp_path / "faces" / name)
    box_file = write_table(tmp_path / "labels.csv", "file,age", "a.jpg,3")
    arguments = ("faces", "--model", tiny_model_directory, "--boxes", box_file)
    _, stderr = run_predict(capsys, *arguments, expected_status=1)
    assert "has no box columns" in stderr
    with pytest.raises(mj.UserError, match="crops=True"):
        mj.Estimator(tiny_model).predict("faces", boxes=box_file)

    records, stderr = run_predict(capsys, *arguments, "--crops")
    assert [record["image"] for record in records] == ["faces/a.jpg"]
    assert "Skipped 1 file" in stderr
    assert "faces/b.jpg" in stderr


def test_each_page_has_one_record_and_skipped_files_are_logged(
    tmp_path, tiny_model, tiny_model_directory, capsys
):
    pages = [make_random_image(name, 40, 40) for name in "ab"]
    first_page, second_page = map(Image.fromarray, pages)
    first_page.save("scan.tif", save_all=True, append_images=[second_page])
    for name in ("raw.CR2", ".hidden.jpg", ".DS_Store"):
        (tmp_path / name).touch()
    records, stderr = run_predict(
        capsys, ".", "--crops", "--model", tiny_model_directory, "--draw", "annotated"
    )
    people = mj.Estimator(tiny_model).from_crops(pages)
    expected_ages = [pytest.approx(person.age, abs=1e-3) for person in people]
    assert [record["frame"] for record in records] == [0, 1]
    assert [record["age"] for record in records] == expected_ages
    assert "Skipped 2 files" in stderr
    assert ".hidden.jpg, raw.CR2" in stderr
    assert len(list((tmp_path / "annotated").iterdir())) == 2


def test_items_above_prefetch_memory_limit_are_processed_one_at_a_time():
    started_items = []
    results = prefetch_map(
        started_items.append,
        range(9),
        thread_count=4,
        prefetch_depth=8,
        get_byte_count=lambda item: 600_000_000,
    )
    next(results)
    assert started_items == [0]


@pytest.fixture
def pairs_file(tmp_path):
    """A table of three visible-thermal pairs and one visible image. Also writes thermal.csv."""
    for index in range(4):
        save_random_image(tmp_path / f"v{index}.png")
        save_random_image(tmp_path / f"t{index}.png")
    thermal_rows = [f"t{index}.png,{20 + index}" for index in range(3)]
    write_table(tmp_path / "thermal.csv", "file,age", *thermal_rows)
    paired_rows = [f"v{index}.png,{row}" for index, row in enumerate(thermal_rows)]
    return write_table(tmp_path / "pairs.csv", "visible,thermal,age", *paired_rows, "v3.png,,23")


@pytest.mark.slow
def test_thermal_model_receives_thermal_column(tmp_path, pairs_file, capsys):
    spec = make_volo_spec(two_views=False)
    generic_model = save_random_checkpoint(spec, tmp_path / "generic")
    thermal_spec = dataclasses.replace(spec, spectrum="thermal")
    thermal_model = save_random_checkpoint(thermal_spec, tmp_path / "thermal")

    def run_eval(model, labels_path, *arguments):
        """Return the sample count and the age MAE, or the standard error after a failure."""
        status = run_command(
            "eval", "--model", model, "--data", labels_path, "--output", "report", *arguments
        )
        if status != 0:
            return capsys.readouterr().err
        face_metrics = json.loads((tmp_path / "report/metrics.json").read_text())["face"]
        return face_metrics["count"], face_metrics["age_mae"]

    expected = run_eval(generic_model, "thermal.csv")
    assert run_eval(thermal_model, pairs_file) == expected
    assert run_eval(generic_model, pairs_file, "--spectrum", "thermal") == expected
    assert "Pass --spectrum" in run_eval(generic_model, pairs_file)
    assert "no visible encoder" in run_eval(thermal_model, pairs_file, "--spectrum", "visible")
    capsys.readouterr()

    arguments = (".", "--boxes", pairs_file, "--model", thermal_model)
    expected_paths = [f"./t{index}.png" for index in range(3)]
    records, stderr = run_predict(capsys, *arguments)
    assert [record["image"] for record in records] == expected_paths
    assert "(no thermal image): v3.png" in stderr
    assert run_command("embed", *arguments, "--output", "embeddings.npz") == 0
    assert np.load("embeddings.npz")["images"].tolist() == expected_paths


def test_embed_reports_unreadable_file_and_saves_other_embeddings(tmp_path, capsys):
    model = save_random_checkpoint(make_volo_spec(two_views=False), tmp_path / "model")
    (tmp_path / "a.jpg").write_text("not an image")
    save_random_image(tmp_path / "b.jpg")
    arguments = ("a.jpg", "b.jpg", "--model", model, "--output", "embeddings.npz")
    assert run_command("embed", *arguments) == 1
    stderr = capsys.readouterr().err
    assert "a.jpg is not an image" in stderr
    assert "1 of 2 inputs failed" in stderr
    assert np.load("embeddings.npz")["images"].tolist() == ["b.jpg"]


def test_evaluation_without_usable_sample_fails(tmp_path, tiny_model_directory, capsys):
    save_random_image(tmp_path / "a.jpg")
    labels_path = write_table(tmp_path / "labels.csv", "file,age,x,y,w,h", "a.jpg,3,900,900,50,50")
    arguments = ("--model", tiny_model_directory, "--data", labels_path, "--output", "report")
    assert run_command("eval", *arguments) == 1
    assert "No sample" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()
