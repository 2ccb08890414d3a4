"""`mivolo eval`, and the metrics that it reports.

A *view* is the set of model inputs that is scored: "face", "body" or "both".
"""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import mivolo_jax as mj
from mivolo_jax import metrics
from mivolo_jax.data import labels
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.data.views import Views
from mivolo_jax.evaluation.run import evaluate
from tests.support import reference_data
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.random_images import make_random_image, save_random_image
from tests.vision.test_crops import assert_crop_matches_reference

ANNOTATIONS_PATH = reference_data.REFERENCE_DIRECTORY / "crops/scenes_test.csv"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """A directory with the generated images that `ANNOTATIONS_PATH` lists."""
    directory = tmp_path_factory.mktemp("images")
    for entry in reference_data.read_manifest("crops/from_detections"):
        image = make_random_image(entry["name"], entry["height"], entry["width"])
        Image.fromarray(image).save(directory / f"{entry['name']}.png", compress_level=0)
    return directory


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


@pytest.mark.slow
def test_samples_and_crops_of_each_view_match_original_implementation(image_directory, tiny_model):
    dataset = read_dataset("csv", image_directory, ANNOTATIONS_PATH)
    evaluation = evaluate(tiny_model, dataset)
    for view, expected_samples in reference_data.read_manifest("crops/from_annotations").items():
        result = evaluation.views[view]
        records = result.records
        order = sorted(range(len(records)), key=lambda row: (records[row].image, records[row].age))
        assert [(records[row].image, records[row].age[0]) for row in order] == [
            (sample["img_name"], sample["age"]) for sample in expected_samples
        ]
        assert len(records) + len(result.skipped) == len(dataset)
        for row, expected in zip(order, expected_samples, strict=True):
            record, image = records[row], dataset.read_image(expected["img_name"])
            crops = Views.of(tiny_model.spec).cut(
                image,
                thermal=None,
                person_boxes=(record.face, record.body),
                others=record.other_people_boxes,
            )
            face = None if view == "body" else crops.get("face")
            body = None if view == "face" else crops.get("body")
            assert_crop_matches_reference(face, expected.get("face_crop"))
            assert_crop_matches_reference(body, expected.get("body_crop"))
            expected_age = mj.Estimator(tiny_model).from_crops([face], [body])[0].age
            assert result.predicted_values["age"][row] == pytest.approx(expected_age, abs=1e-3)


@pytest.mark.slow
def test_every_sample_counts_once_at_any_batch_size_and_device_count(
    image_directory, tiny_model_directory, tmp_path
):
    options = [
        "--model",
        tiny_model_directory,
        "--data",
        image_directory,
        "--annotations",
        ANNOTATIONS_PATH,
    ]
    one_device_output, three_device_output = tmp_path / "one_device", tmp_path / "three_devices"
    one_device_options = ["--output", one_device_output, "--batch-size", 7, "--pictures"]
    assert run_command("eval", *options, *one_device_options) == 0
    # Each of the 3 views has thumbnails of its 10 largest age errors.
    assert (one_device_output / "report.html").read_text().count("data:image/jpeg") >= 30
    process = start_python("eval.py", *options, "--output", three_device_output, device_count=3)
    wait_for_exit(process)

    one_device_metrics = read_metrics(one_device_output)
    three_device_metrics = read_metrics(three_device_output)
    sample_counts = {view: summary["count"] for view, summary in three_device_metrics.items()}
    assert sample_counts == {"face": 61, "body": 32, "both": 66}
    face_summary = one_device_metrics["face"]
    assert face_summary["model"]["source"] == str(tiny_model_directory)
    assert face_summary["model"]["step"] is None
    assert face_summary["model"] == three_device_metrics["face"]["model"]
    assert face_summary["data"]["path"] == str(image_directory)
    assert face_summary["data"]["annotations"] == [str(ANNOTATIONS_PATH)]
    assert face_summary["options"]["batch_size"] == 7
    assert face_summary["options"]["dtype"] == "float32"
    assert face_summary["version"] == mj.__version__

    with open(one_device_output / "predictions.csv") as file:
        rows = list(csv.DictReader(file))
    for view in one_device_metrics:
        errors = [
            abs(float(row["age"]) - float(row["true_age"])) for row in rows if row["view"] == view
        ]
        assert len(errors) == three_device_metrics[view]["count"]
        three_device_mae = three_device_metrics[view]["age_mae"]
        assert one_device_metrics[view]["age_mae"] == pytest.approx(three_device_mae, abs=1e-3)
        assert three_device_mae == pytest.approx(np.mean(errors), abs=1e-3)


def test_worker_processes_do_not_change_scores(tiny_model, monkeypatch):
    expected = evaluate(tiny_model, make_synthetic_dataset(20), batch_size=8)
    monkeypatch.setattr("mivolo_jax.evaluation.run._choose_worker_count", lambda *_: 2)
    actual = evaluate(tiny_model, make_synthetic_dataset(20), batch_size=8)
    assert_same_tree(actual.views["both"].scores, expected.views["both"].scores)


def test_unreadable_image_error_names_option_and_python_parameter(tiny_model, tmp_path):
    save_random_image(tmp_path / "valid.png")
    (tmp_path / "corrupt.png").write_text("not an image")
    (tmp_path / "labels.csv").write_text("file,age\nvalid.png,20\ncorrupt.png,30")
    dataset = read_dataset("csv", tmp_path)
    with pytest.raises(mj.UserError, match=r"corrupt\.png.*--allow-missing.*allow_missing=True"):
        evaluate(tiny_model, dataset)
    result = evaluate(tiny_model, dataset, allow_missing=True).views["face"]
    assert (len(result.records), len(result.skipped)) == (1, 1)


def test_metrics_match_expected_values():
    predictions = {
        "age": np.array([35.0, 24.0, 9.0, 35.4, 35.6]),
        "gender": np.array([[0.9, 0.1]] * 5),
        "weight": np.array([54.0, 56.0, 1, 1, 1]),
    }
    # Ages are (minimum, maximum). -1 and NaN are missing labels. The Adience class of the label
    # (25, 32) contains 35.4, which rounds to 35, but not 35.6.
    ground_truth = {
        "age": np.array([[30, 30], [30, 30], [-1, -1], [25, 32], [25, 32]]),
        "gender": np.array([0, 1, 0, -1, 0]),
        "weight": np.array([50, 50, np.nan, np.nan, np.nan]),
    }
    scores = metrics.compute_sample_scores(predictions, ground_truth, labels.ADIENCE_EDGES)
    assert metrics.compute_means(metrics.sum_scores(scores)) == {
        "age_mae": 5.5,
        "age_cs5": 50,  # the percentage of errors of at most 5 years
        "age_accuracy": 50,
        "gender_accuracy": 75,
        "weight_mae": 5,
        "weight_pap": 50,  # the percentage of acceptable predictions: relative error below 10%
    }
    true_weights = np.array([1.0, 2, 3])
    predicted_weights = np.array([2.0, 4, 9])  # the errors are 1, 2 and 6
    actual = metrics.compute_dispersion_metrics("weight", predicted_weights, true_weights)
    assert actual == pytest.approx(
        {
            "weight_mean_error": 3,
            "weight_rmse": (41 / 3) ** 0.5,
            "weight_deviation": (14 / 3) ** 0.5,
            "weight_rho": 7 / 52**0.5,
        }
    )


def test_bootstrap_interval_matches_normal_approximation():
    scores = np.random.default_rng(1).normal(5, 2, 2500)
    (means,) = metrics.compute_bootstrap_means(scores[None], np.arange(2500))
    standard_error = 2 / np.sqrt(2500)
    expected = scores.mean() + np.array([-1.96, 1.96]) * standard_error
    assert metrics.compute_percentile_interval(means) == pytest.approx(expected, abs=0.012)


@pytest.mark.slow
def test_outputs_list_groups_and_skipped_rows_and_escape_text(
    tmp_path, tiny_model_directory, capsys
):
    for name in "abc":
        save_random_image(tmp_path / f"{name}.png")
    (tmp_path / "d.png").write_text("not an image")
    lines = [
        "file,age,gender,Home town",
        "a.png,20,M,<script>x</script>",
        "b.png,30,F,=1+1",
        "c.png,40,F,=1+1",
        "d.png,9,F,x",
        "missing.png,9,F,x",
    ]
    # The file name makes the report list the published results on the LAGENDA data set.
    (tmp_path / "lagenda.csv").write_text("\n".join(lines))
    output_directory = tmp_path / "output"
    options = ["--model", tiny_model_directory, "--data", tmp_path, "--group-by", "home town"]
    command = ["eval", *options, "--output", output_directory]
    assert run_command(*command) == 1
    assert not output_directory.exists()

    assert run_command(*command, "--allow-missing") == 0
    assert "1 skipped (missing image), 1 skipped (unreadable image)" in capsys.readouterr().out
    (face_summary,) = read_metrics(output_directory).values()
    town_summaries = face_summary["groups"]["home_town"].values()
    assert sorted(summary["count"] for summary in town_summaries) == [1, 2]
    html = (output_directory / "report.html").read_text()
    assert "<script" not in html and "&lt;script&gt;" in html
    assert "MiVOLO v2 at 384" in html and "data:image/png" in html
    assert "image/jpeg" not in html and "<td>a.png<small>" in html
    # The apostrophe prevents a spreadsheet from evaluating the cell as a formula.
    assert ",'=1+1" in (output_directory / "predictions.csv").read_text()
    assert "missing.png,6,missing image" in (output_directory / "skipped.csv").read_text()


@pytest.mark.slow
def test_adience_is_reported_per_fold(tmp_path, tiny_model_directory):
    for fold in range(2):
        save_random_image(tmp_path / f"faces/u/coarse_tilt_aligned_face.{fold}.a.jpg")
        (tmp_path / f"fold_{fold}_data.txt").write_text(
            f"user_id\toriginal_image\tface_id\tage\tgender\nu\ta.jpg\t{fold}\t35\tf"
        )
    options = ["--model", tiny_model_directory, "--dataset", "adience", "--data", tmp_path]
    assert run_command("eval", *options, "--output", tmp_path / "output") == 0
    folds = read_metrics(tmp_path / "output")["face"]["groups"]["fold"]
    assert list(folds) == ["0", "1"]
    for summary in folds.values():
        assert "age_accuracy" in summary and "age_mae" not in summary


@pytest.mark.slow
def test_starter_model_gender_accuracy_on_real_faces(sample_directory, tmp_path):
    """The "starter" model is the small pretrained face model that ships in the package."""
    for name in ("fairface", "utkface"):
        options = [
            "--model",
            "starter",
            "--dataset",
            name,
            "--data",
            sample_directory / "data" / name,
        ]
        assert run_command("eval", *options, "--output", tmp_path) == 0
        assert read_metrics(tmp_path)["face"]["gender_accuracy"] >= 80
