"""`mj.evaluate`, with a detector and with a calibrated model.

The `brightness_model` fixture predicts half of an image's largest pixel value as its age. Results
are keyed by view, which is the combination of inputs that is scored: "face", "body" or "both".
"""

import dataclasses
import os

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax import integrity
from mivolo_jax.age_intervals import Calibration, ViewCalibration
from mivolo_jax.evaluation.report.writer import OUTPUT_FILE_NAMES
from tests.support import reports
from tests.support.commands import run_command
from tests.support.small_models import make_beit_spec, save_random_checkpoint


@pytest.fixture
def uncropped_dataset(tmp_path, monkeypatch):
    """Create images/ in a temporary working directory. a.png has two faces, and c.png has none."""
    monkeypatch.chdir(tmp_path)
    # Each face is a square, given as (x0, predicted age).
    reports.save_test_image(tmp_path / "images/a.png", (2, 90), (40, 22))
    reports.save_test_image(tmp_path / "images/b.png", (10, 34))
    reports.save_test_image(tmp_path / "images/c.png")
    (tmp_path / "images/labels.csv").write_text(
        "file,age,Person ID,view\na.png,20,=Ann,left\nb.png,30.25,Bo,right\nc.png,40,Cy,left\n"
    )


@pytest.mark.usefixtures("uncropped_dataset")
def test_detector_scores_central_face_and_counts_undetected_rows(brightness_model, tmp_path):
    (whole_image_summary,) = mj.evaluate(brightness_model, "images").values()
    assert whole_image_summary["inputs"] == {"whole images": 3}
    assert whole_image_summary["options"]["detector"] is None
    # The predictions are 90, 34 and 0, and the rounded labels are 20, 30 and 40.
    assert whole_image_summary["age_mean_error"] == pytest.approx((70 + 4 - 40) / 3)

    (detector_summary,) = mj.evaluate(
        brightness_model, "images", detector=reports.detect_squares
    ).values()
    assert detector_summary["inputs"] == {"detected boxes": 2}
    assert detector_summary["skipped"] == {"no face detected": 1}
    assert detector_summary["options"]["detector"] == "detect_squares"
    assert detector_summary["age_mean_error"] == pytest.approx((2 + 4) / 2)
    assert os.listdir(tmp_path) == ["images"]


def test_annotated_face_is_kept_when_detector_adds_body(brightness_model):
    def detect_person(image):
        return mj.Detections(faces=[[41, 11, 81, 51]], bodies=[[0, 0, 120, 200]])

    image = np.full((200, 120, 3), 60, np.uint8)
    records = [{"image": image, "age": 30, "face": (40, 10, 80, 50)}]
    assert mj.evaluate(brightness_model, records)["face"]["inputs"] == {"annotated boxes": 1}
    summaries = mj.evaluate(brightness_model, records, detector=detect_person)
    assert summaries["body"]["inputs"] == {"annotated and detected boxes": 1}


@pytest.mark.slow
@pytest.mark.usefixtures("uncropped_dataset", "brightness_model")
def test_python_function_matches_eval_command(tiny_model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "mivolo_jax.evaluation.detection.load_detector", lambda *arguments: reports.detect_squares
    )
    # An age check for 25 years accepts estimates of at least 30 (--challenge). --cs 3 adds the
    # cumulative score, the percentage of age errors of at most 3 years.
    options = ["--detector", "squares", "--threshold", 25, "--challenge", 30, "--cs", 3]
    options += ["--group-by", "view,age/10", "--data", "images", "--output", "command"]
    assert run_command("eval", "--model", tiny_model_directory, *options) == 0
    output = capsys.readouterr().out
    assert "age_mean_error 3.00" in output and "age_false_positive_rate 0.00" in output
    assert "scored on detected boxes, 1 skipped (no face detected)" in output

    summary = mj.evaluate(
        tiny_model_directory,
        "images",
        output_directory="python",
        detector="squares",
        threshold=np.int64(25),
        challenge=30,
        cs=3,
        group_by="view,age/10",
    )
    assert summary == reports.read_json(tmp_path / "command/metrics.json")
    for name in set(OUTPUT_FILE_NAMES) - {"samples.npz"}:
        assert (tmp_path / "python" / name).read_text() == (tmp_path / "command" / name).read_text()
    assert list(summary["face"]["groups"]["view,age/10"]) == ["left & 20-29", "right & 30-39"]
    columns = ("view", "true_view", "subject", "unrounded_age", "boxes")
    rows = reports.read_predictions(tmp_path / "python")
    assert [[row[column] for column in columns] for row in rows] == [
        ["face", "left", "'=Ann", "20", "face (40, 22, 56, 38)"],
        ["face", "right", "Bo", "30.25", "face (10, 22, 26, 38)"],
    ]
    html = (tmp_path / "python/report.html").read_text()
    assert "<small>detected boxes</small>" in html and "<small>0 of 1</small>" in html


@pytest.mark.slow
def test_detector_option_equals_annotate_then_eval(sample_directory, yunet_path, tmp_path):
    directory = sample_directory / "data/fairface"
    options = ["--dataset", "fairface", "--data", directory, "--detector", yunet_path]
    assert run_command("annotate", *options, "--output", tmp_path / "boxes.csv") == 0
    model = mj.load("starter")  # the small bundled face model
    expected = mj.evaluate(model, directory, annotations=tmp_path / "boxes.csv")["face"]
    actual = mj.evaluate(model, directory, dataset="fairface", detector=yunet_path)["face"]
    assert actual["count"] == expected["count"] > 290
    assert actual["intervals"] == expected["intervals"]
    assert actual["options"]["confidence"] == 0.7  # YuNet's default


@pytest.mark.slow
def test_calibrated_model_has_coverage_and_width_in_calibrated_views(brightness_model, tmp_path):
    # The face intervals are 5 years wide at the predicted age 20, 11 at 40, and 17 at 60.
    face_calibration = ViewCalibration(
        "face", ages=(20.0, 60.0), lower=(-2.5, -6.5), upper=(2.5, 10.5), sample_count=500
    )
    checksum = integrity.compute_checksum(brightness_model.variables)
    calibration = Calibration(0.9, (face_calibration,), checksum)
    spec = dataclasses.replace(brightness_model.spec, calibration=calibration)
    model = mj.Model(dataclasses.replace(brightness_model.weights, spec=spec))
    # (true age, predicted age). Three of the five labels are covered. Only row 0 has a body.
    people = [(18, 20), (23, 20), (70, 60), (53, 60), (66, 60), ("", 40)]
    records = [
        {"image": np.full((120, 120, 3), 2 * predicted_age, np.uint8), "age": age, "gender": "F"}
        | {"face": (0, 0, 20, 20), "body": (0, 0, 120, 120) if index == 0 else None}
        for index, (age, predicted_age) in enumerate(people)
    ]
    summaries = mj.evaluate(model, records, tmp_path)
    assert summaries["face"]["age_coverage"] == pytest.approx(60)
    assert summaries["face"]["age_interval_width"] == pytest.approx((2 * 5 + 3 * 17 + 11) / 6)
    assert "age_coverage" not in summaries["body"] and "age_interval_width" not in summaries["body"]
    assert summaries["both"]["age_coverage"] == pytest.approx(50)  # the rows that have only a face
    rows = reports.read_predictions(tmp_path)
    assert [(row["view"], row["age_low"], row["age_high"]) for row in rows[5:8]] == [
        ("face", "35.5", "46.5"),
        ("body", "", ""),
        ("both", "", ""),
    ]
    assert "age_coverage" not in mj.evaluate(brightness_model, records)["face"]


@pytest.mark.usefixtures("uncropped_dataset")
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"confidence": 0.5}, "requires the name or path of a detector"),
        ({"detector": 3}, "not a int"),
        ({"detector": lambda image: mj.Detections([])}, r"no sample to score \(no face detected"),
        ({"cs": [0]}, "cs must be a positive integer"),
        ({"batch_size": 1.5}, "batch_size must be a positive integer"),
        ({"dtype": "bfloat16"}, "Pass it to mj.load"),
        # `pytest.fail` as the detector checks that the views are validated before detection.
        ({"views": "left", "detector": pytest.fail}, "'left', which this model does not support"),
        ({"output_directory": "images/a.png"}, "is a file"),
        (
            {"data": [{"image": "images/a.png", "age": 3}], "split": "test"},
            "only if data is a path",
        ),
    ],
)
def test_invalid_argument_is_rejected(tiny_model, tmp_path, options, expected_message):
    arguments = {"data": "images", "output_directory": "report"} | options
    with pytest.raises(mj.UserError, match=expected_message):
        mj.evaluate(tiny_model, **arguments)
    assert not (tmp_path / "report").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("uncropped_dataset")
def test_embed_with_detector_equals_annotate_then_embed(tmp_path, monkeypatch, capsys):
    encoder = save_random_checkpoint(make_beit_spec(), tmp_path / "encoder")
    for target in ("cli.options.load_requested_detector", "evaluation.detection.load_detector"):
        monkeypatch.setattr(f"mivolo_jax.{target}", lambda *arguments: reports.detect_squares)
    command = ["embed", "images", "--model", encoder]
    assert run_command("annotate", "--data", "images", "--output", "boxes.csv") == 0
    assert run_command(*command, "--boxes", "boxes.csv", "--output", "expected.npz") == 0
    assert "Embedded 3 annotated boxes" in capsys.readouterr().err
    assert run_command(*command, "--detector", "squares", "--output", "actual.npz") == 0
    messages = capsys.readouterr().err
    assert "Embedded 3 detected boxes" in messages and "such as images/c.png" in messages
    with np.load("actual.npz") as actual, np.load("expected.npz") as expected:
        assert (actual["detector"], expected["detector"]) == ("squares", "")
        np.testing.assert_array_equal(actual["images"], expected["images"])
        np.testing.assert_array_equal(actual["boxes"], expected["boxes"])
        np.testing.assert_allclose(actual["embeddings"], expected["embeddings"], atol=1e-6)

    # The embeddings of detected faces match label rows that have no box.
    options = ["--visible", "actual.npz", "--data", "images", "--traits", "age", "--val-share", 0]
    assert run_command("heads", "--model", encoder, *options, "--output", "heads") == 0
    assert run_command(*command, "--confidence", 0.5, "--output", "unused.npz") == 1
    command = ["embed", "images/c.png", "--model", encoder]  # an image without a face
    assert run_command(*command, "--detector", "squares", "--output", "unused.npz") == 1
    assert "No face was detected" in capsys.readouterr().err
