"""Age intervals: their coverage on simulated errors, `mivolo calibrate`, and their outputs.

*Coverage* is the fraction of true ages that are inside their intervals. A *view* is the combination
of model inputs that a row has: "face", "body" or "face+body".
"""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.convert.export.stablehlo import export_stablehlo
from mivolo_jax.evaluation.calibration.conformal import fit_intervals
from mivolo_jax.inference import results
from tests.support import documentation
from tests.support.calibration import make_calibrated_weights, make_inputs_of_each_view
from tests.support.commands import run_command
from tests.support.random_images import save_random_image
from tests.support.runs import QUICK_CONFIG, run_training
from tests.support.small_models import make_beit_spec, save_random_checkpoint


def simulate_ages(rng, row_count):
    """Return predicted and true ages. The error's standard deviation is a tenth of the age."""
    predicted_ages = rng.uniform(10, 80, row_count)
    return predicted_ages, predicted_ages + rng.normal(0, predicted_ages / 10)


def get_covered_mask(calibration, predicted_ages, true_ages):
    low, high = calibration.compute_intervals(predicted_ages).T
    return (low <= true_ages) & (true_ages <= high)


# `z_score` is the half-width of the standard normal interval that has `coverage`.
@pytest.mark.parametrize(("coverage", "z_score"), [(0.9, 1.645), (0.5, 0.674)])
def test_coverage_and_width_match_simulated_error_in_every_decade(coverage, z_score):
    rng = np.random.default_rng(0)
    calibration = fit_intervals("face", *simulate_ages(rng, 20_000), np.arange(20_000), coverage)
    predicted_ages, true_ages = simulate_ages(rng, 100_000)
    covered_mask = get_covered_mask(calibration, predicted_ages, true_ages)
    assert covered_mask.mean() == pytest.approx(coverage, abs=0.015)
    for decade in range(1, 8):
        decade_coverage = covered_mask[predicted_ages // 10 == decade].mean()
        assert decade_coverage == pytest.approx(coverage, abs=0.04)
    ages = np.array([20.0, 45.0, 70.0])
    widths = np.diff(calibration.compute_intervals(ages)).ravel()
    np.testing.assert_allclose(widths, 2 * z_score * ages / 10, rtol=0.1)


def test_mean_coverage_holds_at_the_minimum_row_count():
    rng = np.random.default_rng(0)
    row_count = 200  # the minimum for a coverage of 0.9
    coverages = []
    for _ in range(200):
        calibration = fit_intervals(
            "face", *simulate_ages(rng, row_count), np.arange(row_count), 0.9
        )
        coverages.append(get_covered_mask(calibration, *simulate_ages(rng, 1000)).mean())
    assert 0.895 < np.mean(coverages) < 0.915


def test_subject_with_many_rows_counts_once():
    rng = np.random.default_rng(0)
    predicted_ages, true_ages = simulate_ages(rng, 2000)
    # Add 10,000 rows without prediction error, which belong to only ten subjects.
    exact_ages = rng.uniform(10, 80, 10_000)
    predicted_ages = np.concatenate([predicted_ages, exact_ages])
    true_ages = np.concatenate([true_ages, exact_ages])
    subjects = np.concatenate([np.arange(2000), 2000 + np.arange(10_000) % 10])
    calibration = fit_intervals("face", predicted_ages, true_ages, subjects, 0.9)
    covered_mask = get_covered_mask(calibration, *simulate_ages(rng, 20_000))
    assert covered_mask.mean() == pytest.approx(0.9, abs=0.02)


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 60]), st.floats(-20, 20))
def test_interval_contains_the_estimate_and_ignores_row_order(seed, max_predicted_age, bias_years):
    rng = np.random.default_rng(seed)
    predicted_ages = rng.uniform(0, max_predicted_age, 250)
    true_ages = np.round(np.maximum(predicted_ages + bias_years + rng.normal(0, 3, 250), 0))
    subjects, order = np.arange(250), rng.permutation(250)
    calibration = fit_intervals("face", predicted_ages, true_ages, subjects, 0.9)
    assert calibration == fit_intervals(
        "face", predicted_ages[order], true_ages[order], subjects[order], 0.9
    )
    ages = rng.uniform(0, 120, 50)
    low, high = calibration.compute_intervals(ages).T
    assert (low >= 0).all() and (low <= ages + 1e-9).all() and (ages <= high + 1e-9).all()
    np.testing.assert_allclose(high, ages + np.interp(ages, calibration.ages, calibration.upper))


def write_face_dataset(directory, row_count=210, subject_count=None, **constant_columns):
    """Write random images and a labels.csv to `directory`, and return `directory`.

    The default `row_count` exceeds the 200 subjects that a coverage of 0.9 requires.
    """
    rows = []
    for index in range(row_count):
        name = f"{directory.name}_{index}.png"
        save_random_image(directory / name, 104, 104)
        row = {"image": name, "age": 20 + index % 50, "gender": "male"} | constant_columns
        if subject_count:
            row["subject"] = f"person {index % subject_count}"
        rows.append(row)
    with open(directory / "labels.csv", "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return directory


def run_calibrate(model_directory, data_directory, *options):
    """Run `mivolo calibrate` with the output `data_directory/../calibrated`. Return its status."""
    output_directory = data_directory.parent / "calibrated"
    paths = ("--model", model_directory, "--data", data_directory, "--output", output_directory)
    return run_command("calibrate", *paths, *options)


@pytest.mark.parametrize(
    ("data_options", "options", "expected_message"),
    [
        ({"row_count": 20}, (), "at least 200 subjects, but there are 20"),
        ({"subject_count": 7}, (), "at least 200 subjects, but there are 7"),
        ({}, ("--coverage", 0.99), "at least 2,000 subjects"),
        ({"row_count": 2, "age": "20-29"}, (), "needs exact ages"),
        ({"row_count": 2}, ("--coverage", 90), "such as 0.9"),
    ],
)
def test_invalid_data_or_coverage_is_rejected(
    tiny_model_directory, tmp_path, capsys, data_options, options, expected_message
):
    data_directory = write_face_dataset(tmp_path / "faces", **data_options)
    assert run_calibrate(tiny_model_directory, data_directory, *options) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "calibrated").exists()


def test_classifier_is_rejected(tmp_path, capsys):
    model = save_random_checkpoint(make_beit_spec(outputs=4), tmp_path / "model")
    assert run_calibrate(model, write_face_dataset(tmp_path / "faces", row_count=2)) == 1
    assert "no age in years" in capsys.readouterr().err


@pytest.mark.slow
def test_training_rows_are_rejected_and_fine_tuning_drops_the_calibration(tmp_path, capsys):
    def train_one_step(run_name, *options):
        data_options = ("--config.data.name=csv", f"--config.data.path={tmp_path / 'training'}")
        options += ("--config.steps=1", "--config.data.val_share=0", "--config.data.val_split=")
        assert run_training(tmp_path / run_name, *data_options, *options, config=QUICK_CONFIG) == 0

    write_face_dataset(tmp_path / "training", 32, subject_count=32)
    train_one_step("run")
    training_copy = shutil.copytree(tmp_path / "training", tmp_path / "copy")
    assert run_calibrate(tmp_path / "run", training_copy) == 1
    assert "was trained on 32 of these rows" in capsys.readouterr().err
    same_subjects = write_face_dataset(tmp_path / "same_subjects", subject_count=210)
    assert run_calibrate(tmp_path / "run", same_subjects) == 1
    assert "was trained on the subjects of 32" in capsys.readouterr().err

    assert run_calibrate(tmp_path / "run", write_face_dataset(tmp_path / "new_subjects")) == 0
    assert mj.load(tmp_path / "calibrated").spec.calibration
    train_one_step("fine_tuned", f"--config.model.init={tmp_path / 'calibrated'}")
    assert mj.load(tmp_path / "fine_tuned").spec.calibration is None


@pytest.mark.slow
def test_each_view_is_calibrated_on_the_rows_that_have_it(tiny_model_directory, tmp_path):
    data_directory = write_face_dataset(tmp_path / "people", 230)
    lines = ["image,age,face_x0,face_y0,face_x1,face_y1,body_x0,body_y0,body_x1,body_y1"]
    for index in range(230):  # the first 10 rows have no face, and the last 15 have no body
        face_box = "30,0,60,30" if index >= 10 else ",,,"
        body_box = "0,0,104,104" if index < 215 else ",,,"
        lines.append(f"people_{index}.png,{20 + index % 50},{face_box},{body_box}")
    (data_directory / "labels.csv").write_text("\n".join(lines))
    assert run_calibrate(tiny_model_directory, data_directory) == 0
    views = mj.load(tmp_path / "calibrated").spec.calibration.views
    sample_counts = {view.view: view.sample_count for view in views}
    assert sample_counts == {"body": 215, "face": 220, "face+body": 205}


@pytest.mark.slow
def test_documented_example_gives_intervals(sample_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for index, path in enumerate(sorted((sample_directory / "data/utkface").glob("*.jpg"))):
        directory = tmp_path / ("calibration_faces", "test_faces")[index % 2]
        directory.mkdir(exist_ok=True)
        shutil.copy(path, directory)
    shutil.copy(path, "face.jpg")
    documentation.run_commands("age-intervals.md", "mivolo calibrate")
    output_lines = capsys.readouterr().out.splitlines()
    (record,) = [json.loads(line) for line in output_lines if line.startswith("{")]
    low, high = record["age_interval"]
    assert low < record["age"] < high
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())["face"]
    assert 83 < metrics["age_coverage"] < 97


def assert_intervals_of_each_view(ages, intervals):
    """Check the face+body and face intervals against the bounds in `make_calibrated_weights`."""
    face_and_body_age, face_age, _ = ages
    np.testing.assert_allclose(
        intervals[0], [max(face_and_body_age - 1, 0), face_and_body_age + 2], atol=1e-3
    )
    lower_distance = np.interp(face_age, [0, 50, 200], [2, 7, 37])
    expected = [max(face_age - lower_distance, 0), face_age + lower_distance + 1]
    np.testing.assert_allclose(intervals[1], expected, atol=1e-3)


def test_person_csv_row_and_drawn_label_have_the_interval_of_their_view(tmp_path, monkeypatch):
    mj.Model(make_calibrated_weights()).save(tmp_path / "model")
    estimator = mj.Estimator(mj.load(tmp_path / "model"))
    people = estimator.from_crops(*make_inputs_of_each_view())
    assert_intervals_of_each_view(
        [person.age for person in people], [person.age_interval for person in people]
    )
    body_only_person = people[2]  # the view "body" is not calibrated
    assert body_only_person.age is not None and body_only_person.age_interval is None

    (result,) = estimator.predict([save_random_image(tmp_path / "face.png")], crops=True)
    (row,) = mj.rows(result)
    low, high = result.people[0].age_interval
    assert list(row.items())[1:4] == [("age", row["age"]), ("age_low", low), ("age_high", high)]
    # Make `draw_result` return the annotations instead of drawing them.
    monkeypatch.setattr(results, "draw_annotations", lambda _, annotations, __: annotations)
    assert results.draw_result(result)[0].text.endswith(f"({low:.0f}-{high:.0f})")


@pytest.mark.slow
def test_stablehlo_graph_has_the_intervals(tmp_path):
    export_stablehlo(make_calibrated_weights(), tmp_path / "graph")
    graph = jax.export.deserialize(bytearray((tmp_path / "graph").read_bytes()))
    outputs = graph.call(*make_inputs_of_each_view())
    assert_intervals_of_each_view(outputs["age"], outputs["age_interval"])
    assert np.isnan(outputs["age_interval"][2]).all()  # the view "body" is not calibrated


def test_calibration_is_dropped_when_the_variables_change(tmp_path, caplog):
    model = mj.Model(make_calibrated_weights())
    model.variables = jax.tree.map(lambda x: np.asarray(x) * 1.01, model.variables)
    model.save(tmp_path / "model")
    assert mj.load(tmp_path / "model").spec.calibration is None
    assert "changed since it was calibrated" in caplog.text
