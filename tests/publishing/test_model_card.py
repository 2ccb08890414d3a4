"""The model card: its data sources, and the exclusion of local paths and unescaped markup.

The expected numbers are from the training run and the evaluation in tests/released/0.2.0.
"""

import html
import shutil
import string
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import mivolo_jax as mj
from mivolo_jax import integrity
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.files import read_json, write_json
from mivolo_jax.publishing.markdown import escape_markdown, sanitize_text
from tests.support import age_models
from tests.support.commands import start_python, wait_for_exit
from tests.support.files import REPOSITORY_ROOT

RELEASED_DIRECTORY = REPOSITORY_ROOT / "tests/released"
MARKDOWN_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    """A trained run, at the relative path `run`."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(RELEASED_DIRECTORY / "0.2.0/run", "run"))


@pytest.fixture(scope="module")
def trained_model():
    """The weights of `run_directory`, in a `Model` that does not record where they came from."""
    return mj.Model(mj.load(RELEASED_DIRECTORY / "0.2.0/run").weights)


def export_model_card(model, **options):
    """Export `model`, and return the text of its model card."""
    mj.export(model, "exported", format="torch", **options)
    text = Path("exported/README.md").read_text()
    shutil.rmtree("exported")
    return text


def update_run_config(settings):
    contents = read_json(Path("run/run.json"))
    write_json("run/run.json", contents | {"config": contents["config"] | settings})


def make_evaluation(model, **entries):
    """Return the contents of a metrics.json for `model`, with `entries` set under "face"."""
    face_summary = read_json(RELEASED_DIRECTORY / "0.2.0/evaluation/metrics.json")["face"]
    face_summary["model"] |= {
        "checksum": f"{integrity.compute_checksum(model.variables):08x}",
        "image_size": model.spec.preprocessing.size,
    }
    return {"face": face_summary | entries}


def make_group_summary(sample_count):
    return {"count": sample_count, "age_mae": 4.25, "intervals": {"age_mae": [3.5, 5.0]}}


def test_model_card_reports_run_and_evaluation(trained_model):
    groups = {"site": {"north": make_group_summary(12), "south": make_group_summary(9)}}
    write_json("report/metrics.json", make_evaluation(trained_model, groups=groups))
    text = export_model_card("run/best", evaluations=["report"])
    assert "at step 4." in text
    assert "| optimizer.learning_rate | 0.01 |" in text
    assert "| Training records | 6 |" in text
    assert "| Age MAE | 20.74 |" in text
    assert "| face | 8 | 32.84 (25.59 to 40.32) |" in text
    assert "| north | 12 | 4.25 (3.50 to 5.00) |" in text
    assert "south" not in text  # a group needs at least 10 samples
    metadata = huggingface_hub.ModelCard(text).data
    assert (metadata.library_name, metadata.license) == ("transformers", None)
    metrics = {result.metric_type: result.metric_value for result in metadata.eval_results}
    assert metrics["age_mae"] == 32.8408
    # The tables are: outputs, settings, validation metrics, views and groups.
    assert MARKDOWN_PARSER.render(text).count("<table>") == 5


def test_run_is_detected_from_loaded_model_or_argument(trained_model):
    expected = export_model_card("run")
    assert export_model_card(mj.load("run")) == expected
    assert export_model_card(trained_model, run="run") == expected
    assert "No record of this model's training" in export_model_card(trained_model)


def test_raw_weights_omit_validation_metrics_of_averaged_weights():
    text = export_model_card("run", weights="raw")
    assert "at step 4." in text
    assert "Validation metric" not in text


def test_run_of_release_0_1_0_is_reported():
    assert "at step 4." in export_model_card(RELEASED_DIRECTORY / "0.1.0/run")


def test_run_with_mismatched_weights_is_not_reported():
    model = mj.load("run")
    model.variables = make_random_weights(model.spec).variables
    assert "No record of this model's training" in export_model_card(model)
    with pytest.raises(mj.UserError, match="checkpoint of the exported weights"):
        export_model_card(model, run="run")


def test_only_matching_evaluations_in_run_are_detected(trained_model, tiny_model):
    write_json("run/evals/test/metrics.json", make_evaluation(trained_model))
    write_json("run/other/metrics.json", make_evaluation(tiny_model, count=77))
    Path("run/tensorboard").mkdir()
    Path("run/tensorboard/metrics.json").write_text("not JSON")
    text = export_model_card("run")
    assert text.count("### Evaluation") == 1
    assert "| face | 8 |" in text


def test_invalid_evaluation_is_rejected(trained_model, tiny_model):
    with pytest.raises(mj.UserError, match="Evaluate the exported model"):
        export_model_card(trained_model, evaluations=make_evaluation(tiny_model))
    for contents in ({}, {"face": {"count": 3}}, {"accuracy": 0.5}):
        with pytest.raises(mj.UserError, match="missing or invalid entry"):
            export_model_card(trained_model, evaluations=[contents])
    assert not Path("exported").exists()


def test_interval_metrics_are_reported_only_for_calibrated_model(trained_model):
    evaluation = make_evaluation(trained_model, age_coverage=89.5)
    evaluation["face"]["intervals"]["age_coverage"] = [88.0, 91.0]
    assert "89.5" not in export_model_card(trained_model, evaluations=evaluation)
    calibrated_model = mj.Model(age_models.add_calibration(trained_model.weights, ["face"]))
    text = export_model_card(calibrated_model, evaluations=evaluation)
    assert "89.50 (88.00 to 91.00)" in text
    assert "of a 90% interval" in text
    assert "| face | 500 |" in text  # the number of calibration samples


@pytest.mark.parametrize(
    "private_path", ["/home/secret/a", "secret/model", "secret", "gs://secret/a", r"C:\secret\a"]
)
def test_exported_files_contain_no_path(trained_model, private_path):
    config_keys = (
        "model.init",
        "distill.teacher",
        "data.path",
        "data.annotations",
        "data.val_annotations",
        "distributed.coordinator",
        "custom.option",
    )
    update_run_config(dict.fromkeys(config_keys, private_path))
    evaluation = make_evaluation(
        trained_model, groups={"source": {"/secret/b": make_group_summary(20)}}
    )
    face_summary = evaluation["face"]
    face_summary["model"]["source"] = private_path
    face_summary["options"]["detector"] = private_path
    face_summary["data"]["path"] = private_path
    face_summary["data"]["annotations"] = [private_path]
    mj.export(Path("run").resolve(), "exported", format="torch", evaluations=evaluation)
    for file in Path("exported").iterdir():
        assert b"secret" not in file.read_bytes(), file
        assert str(Path.cwd()).encode() not in file.read_bytes(), file


def test_base_model_is_named_if_it_is_in_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache/models--someone--backbone/snapshots").mkdir(parents=True)
    update_run_config({"model.init": "someone/backbone", "distill.teacher": "starter"})
    text = export_model_card("run")
    assert huggingface_hub.ModelCard(text).data.base_model == "someone/backbone"
    assert "FairFace" in text  # credits the training data of the bundled model "starter"


def test_markup_in_user_text_changes_neither_page_nor_metadata(trained_model):
    def export_with_label(label):
        update_run_config({"data.split": label})
        evaluation = make_evaluation(trained_model, groups={label: {label: make_group_summary(20)}})
        evaluation["face"]["data"]["split"] = label
        return huggingface_hub.ModelCard(export_model_card("run", evaluations=evaluation))

    model_card = export_with_label("<b>a</b> | ![b](c)\n---\nlicense: mit\n# `d` {{ 1 }}")
    displayed_text = "<b>a</b> | ![b](c) --- license: mit # `d` {{ 1 }}"
    assert model_card.data.license is None
    assert model_card.data.eval_results[0].dataset_split == displayed_text
    expected_html = MARKDOWN_PARSER.render(export_with_label("LABEL").text)
    expected_html = expected_html.replace("LABEL", html.escape(displayed_text))
    assert MARKDOWN_PARSER.render(model_card.text) == expected_html


@given(st.text(string.punctuation + "aw1é \n\t\x00", min_size=1))
def test_escaped_text_is_displayed_literally_in_table_cell(text):
    assume(sanitize_text(text))
    tokens = MARKDOWN_PARSER.parse(f"| {escape_markdown(text)} | end |\n|---|---|\n")
    cell, last_cell = [token.children for token in tokens if token.type == "inline"]
    assert [(token.type, token.content) for token in cell] == [("text", sanitize_text(text))]
    assert last_cell[0].content == "end"


@pytest.mark.parametrize("text", ["Latino/Hispanic", "Black / African", "20-29", "kg/m2", "70+"])
def test_ordinary_label_is_unchanged(text):
    assert escape_markdown(text) == text


def test_relative_path_is_not_a_public_name_in_new_process():
    """huggingface_hub imports its submodules lazily, so other tests can hide a missing import."""
    script = (
        "from mivolo_jax.publishing import model_card\n"
        "assert model_card._get_public_name('runs/absent') is None"
    )
    wait_for_exit(start_python("-c", script))
