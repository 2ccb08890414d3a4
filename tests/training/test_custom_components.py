"""Training with a custom backbone, targets, loss, records and optimizer."""

import json
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.convert import registry
from mivolo_jax.convert.modules import initialize_variables
from tests.support import documentation, toy_model
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.files import read_json_lines, write_table
from tests.support.toy_model import generate_records


@pytest.fixture
def config(monkeypatch):
    """A config that trains the toy model: a linear function of an image's mean colour."""
    return toy_model.register_toy_family(monkeypatch)


@pytest.mark.slow
def test_custom_backbone_and_targets_train_evaluate_predict_and_export(config, tmp_path, capsys):
    rows = []
    for index, record in enumerate(generate_records()):
        Image.fromarray(record["image"]).save(tmp_path / f"{index}.png")
        weight = record["weight"] if index > 0 else ""  # one row has a missing label
        rows.append(f"{index}.png,{weight},{record['hat']}")
    labels_path = write_table(tmp_path / "labels.csv", "file,Weight,hat", *rows)
    config.targets = "Weight,hat"
    config.data.update(name="csv", path=str(tmp_path))
    model = mj.train(config, tmp_path / "run")

    # In the toy records, the weight is half the red value, and a blue value of 200 means a hat.
    person = mj.Estimator(model).from_crops([np.full((8, 8, 3), (120, 99, 200), np.uint8)])[0]
    assert (person.traits["weight"], person.traits["hat"]) == (pytest.approx(60, abs=2), "yes")
    best_checkpoint = tmp_path / "run/best"
    options = ("--model", best_checkpoint, "--data", labels_path, "--output", tmp_path / "report")
    assert run_command("eval", *options) == 0
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())["face"]
    assert metrics["weight_mae"] < 2
    assert metrics["hat_accuracy"] == 100
    output_path = tmp_path / "out.csv"
    options = ("--crops", "--model", best_checkpoint, "--output", output_path)
    assert run_command("predict", tmp_path / "0.png", *options) == 0
    assert "weight,hat,hat_probability" in output_path.read_text()
    options = (tmp_path / "toy.hlo", "--format", "stablehlo")
    assert run_command("export", best_checkpoint, *options) == 0

    registry.FAMILIES.pop()  # unregisters the toy family
    with pytest.raises(mj.UserError, match=r"'toy'.*register_family"):
        mj.load(best_checkpoint)


@pytest.mark.slow
def test_train_uses_custom_loss_records_optimizer_and_callback(config, tmp_path):
    records = [
        record | {"target": np.array([record["age"] / 100, 0.0])} for record in generate_records()
    ]
    config.task = "age"
    config.data.workers = 1
    logged_rows = []

    def compute_loss(logits, batch):
        assert batch["weight"].shape == batch["gender"].shape == (16,)
        return jnp.square(logits[:, 0] + batch["target"][:, 0])

    arguments = {"data": records[:30], "validation": records[30:], "optimizer": optax.adam(0.02)}
    model = mj.train(config, tmp_path, compute_loss, **arguments, on_log=logged_rows.append)
    logits = model(np.stack([record["image"] for record in records])).logits[:, 0]
    np.testing.assert_allclose(logits, [-record["age"] / 100 for record in records], atol=0.02)
    # Step 150 is logged twice: first its training metrics, then its validation metrics.
    assert [(row["step"], "val_age_mae" in row) for row in logged_rows] == [
        (50, False),
        (100, False),
        (150, False),
        (150, True),
    ]
    assert "learning_rate" not in logged_rows[0]
    # Resuming without the custom loss is an error. Its key in run.json is "own loss".
    with pytest.raises(mj.UserError, match="own loss was True"):
        mj.train(config, tmp_path, **arguments)


@pytest.mark.slow
def test_experiment_tracker_example_logs_config_and_every_metric(config, tmp_path, monkeypatch):
    tracker = mock.MagicMock(spec=["start_run", "log_params", "log_metrics"])
    monkeypatch.setitem(sys.modules, "mlflow", tracker)
    config.update(steps=4, log_every=2)
    monkeypatch.setattr(mj, "config", lambda name: config)
    monkeypatch.chdir(tmp_path)
    (example,) = [
        code for code in documentation.read_code_blocks("training.md", "python") if "on_log" in code
    ]
    exec(example, {})

    assert tracker.log_params.call_args.args[0]["steps"] == 4
    tracked_rows = {}
    for call in tracker.log_metrics.call_args_list:
        tracked_rows.setdefault(call.kwargs["step"], {}).update(call.args[0], **call.kwargs)
    assert list(tracked_rows) == [2, 4]
    assert "val_age_mae" in tracked_rows[4]
    assert list(tracked_rows.values()) == read_json_lines("runs/tracked/metrics.jsonl")


@pytest.mark.slow
def test_missing_values_option_excludes_placeholder_from_target_classes(config, tmp_path):
    hats = ["cap", "none", "NA", "top"] * 10
    records = [row | {"hat": hat} for row, hat in zip(generate_records(), hats, strict=True)]
    config.update(targets="hat", steps=1)
    with pytest.raises(mj.UserError, match=r"'NA' could be.*config\.data\.missing_values"):
        mj.train(config, tmp_path, data=records)
    config.data.missing_values = "NA"
    model = mj.train(config, tmp_path, data=records)
    assert model.spec.outputs[0].classes == ("cap", "none", "top")


def test_custom_optimizer_does_not_update_frozen_paths(config, tmp_path):
    config.update(targets="weight", steps=3)
    config.model.freeze = "bo*"  # matches the toy model's layer "body"
    model = mj.train(
        config, tmp_path, data=list(generate_records()), optimizer=optax.adamw(0.1, weight_decay=1)
    )
    initial_params = initialize_variables(model.spec)["params"]
    final_params = model.variables["params"]
    assert_same_tree(final_params["body"], initial_params["body"])
    assert (final_params["head"]["kernel"] != initial_params["head"]["kernel"]).all()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (
            {"loss": lambda logits, batch: logits.mean()},
            r"one value per sample, shape \[16\]; got shape \[\]",
        ),
        ({"data": [{"age": 3}]}, r"data\[0\] is not a usable record: it has no 'image'"),
        ({"data": [{"image": "a.jpg", "gender": 1}]}, "config.data.male"),
        ({"data": generate_records()}, "sequence of records"),
        (
            {"data": [record | {"image": record["image"] / 255} for record in generate_records()]},
            "must be RGB uint8",
        ),
        ({"optimizer": optax.adam}, "Optax transformation"),
    ],
)
def test_invalid_argument_is_named_in_error(config, tmp_path, arguments, expected_message):
    config.task = "age"
    with pytest.raises(mj.UserError, match=expected_message):
        mj.train(config, tmp_path, **{"data": list(generate_records())} | arguments)


def test_freeze_pattern_must_match_a_parameter(config, tmp_path):
    config.model.freeze = "trunk"
    with pytest.raises(mj.UserError, match=r"matches no parameter.*body, head"):
        mj.train(config, tmp_path)
