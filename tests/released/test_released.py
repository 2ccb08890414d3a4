"""Files written by earlier releases must load and reproduce the results of those releases.

README.md in this directory describes the files. "mivolo" is the checkpoint of a model with face and
body inputs, and "befit" that of a face encoder with one head per predicted attribute (trait).
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import mivolo_jax as mj
from mivolo_jax.befit.embeddings import Embeddings
from mivolo_jax.data.readers.datasets import read_dataset
from tests.support.commands import run_command
from tests.support.files import read_json_lines

# Skips release 0.1.0, which did not write the files that the marked test needs.
since_0_2_0 = pytest.mark.parametrize("release_copy", ["0.2.0"], indirect=True)


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release_copy(request, tmp_path, monkeypatch):
    """Make a copy of a release's files the working directory."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "copy"))


def assert_predictions_match(model, expected_file, capsys):
    """Assert that the model at the path `model` predicts the records in `expected_file`."""
    capsys.readouterr()
    assert run_command("predict", "faces", "--crops", "--model", model) == 0
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert records == [pytest.approx(record, abs=1e-3) for record in read_json_lines(expected_file)]


def test_checkpoint_gives_stored_predictions(capsys):
    assert_predictions_match("befit", "befit.jsonl", capsys)


def test_run_loads_and_resumes_with_stored_predictions(capsys):
    # Without the teacher model, resuming must use the cached teacher targets.
    shutil.rmtree("mivolo", ignore_errors=True)
    assert_predictions_match("run/best", "run_best.jsonl", capsys)
    options = ("--config", "config.py", "--workdir", "run", "--config.steps=6")
    assert run_command("train", *options) == 0
    assert_predictions_match("run", "run_at_step_6.jsonl", capsys)


@pytest.mark.parametrize("split", ["train", "test"])
def test_prepared_dataset_matches_source_files(split):
    prepared_dataset = read_dataset("prepared", "prepared", split=split)
    source_dataset = read_dataset("csv", "faces", split=split)
    assert prepared_dataset.records == source_dataset.records
    for record in source_dataset.records:
        assert prepared_dataset.fetch(record.image) == source_dataset.fetch(record.image)


def test_stored_embeddings_train_heads_with_stored_predictions(capsys):
    embeddings = Embeddings.load("embeddings.npz")
    # The stored paths start with "/faces", so prefix them with the directory of this copy.
    embeddings.paths = [str(Path.cwd().resolve()) + path for path in embeddings.paths]
    embeddings.save("relocated.npz")
    inputs = ("--model", "befit", "--visible", "relocated.npz", "--data", "faces")
    options = ("--traits", "gender,age", "--val-share", 0, "--output", "retrained")
    assert run_command("heads", *inputs, *options) == 0
    assert_predictions_match("retrained", "befit.jsonl", capsys)


@since_0_2_0
def test_two_view_checkpoint_and_pickled_model_give_stored_predictions(capsys):
    assert_predictions_match("mivolo", "mivolo.jsonl", capsys)
    model = pickle.loads(Path("model.pickle").read_bytes())
    assert model.spec.outputs == mj.load("mivolo").spec.outputs
    model.save("unpickled")
    assert_predictions_match("unpickled", "mivolo.jsonl", capsys)


@since_0_2_0
def test_stored_evaluation_matches_and_can_be_compared_with_new_one():
    options = ["--model", "mivolo", "--data", "faces", "--split", "all", "--output", "new"]
    assert run_command("eval", *options) == 0
    stored_metrics = json.loads(Path("evaluation/metrics.json").read_text())
    new_metrics = json.loads(Path("new/metrics.json").read_text())
    assert new_metrics["face"].keys() >= stored_metrics["face"].keys()
    for key in ("count", "age_mae", "age_rmse", "age_deviation", "gender_accuracy"):
        assert new_metrics["face"][key] == pytest.approx(stored_metrics["face"][key], abs=1e-3)
    for key in ("model", "data"):
        assert new_metrics["face"][key].items() >= stored_metrics["face"][key].items()
    stored_header = Path("evaluation/predictions.csv").read_text().split()[0]
    assert Path("new/predictions.csv").read_text().split()[0] == stored_header

    assert run_command("report", "evaluation", "new", "--output", "comparison") == 0
    assert f"{stored_metrics['face']['age_mae']:.2f}" in Path("comparison/report.html").read_text()
