"""Loading and validating configs: every key either has an effect or is an error."""

import dataclasses

import pytest

from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.errors import UserError
from mivolo_jax.spec import VARIANTS
from mivolo_jax.training import model_spec
from mivolo_jax.training.config.loading import load_config
from mivolo_jax.training.config.validation import check_config, list_config_keys
from tests.support import documentation
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT
from tests.support.runs import SMOKE_CONFIG


def build_smoke_spec(*overrides):
    """Return the model spec of the smoke config with the KEY=VALUE `overrides`."""
    config = load_config(str(SMOKE_CONFIG), [f"--config.{override}" for override in overrides])
    return model_spec.build_spec(config, pretrained_spec=None, dataset=make_synthetic_dataset(4))


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "configs").glob("*.py")), ids=lambda path: path.stem
)
def test_bundled_config_is_valid_and_documents_its_command(path):
    check_config(load_config(str(path)))
    assert f"--config configs/{path.name}" in path.read_text()


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--config.stpes=3", "stpes"),
        ("--config.data.pth=x", "pth"),
        ("--config.steps=many", "steps"),
        ("--config.parallel=ddp", "parallel"),
        ("--config.ema=1.5", "ema"),
        ("--config.optimizer.learning_rate=0", "optimizer.learning_rate is 0.0.*positive"),
        ("--config.optimizer.learning_rate=-1e-3", "optimizer.learning_rate"),
        ("--config.optimizer.learning_rate=nan", "optimizer.learning_rate"),
        ("--config.optimizer.learning_rate=inf", "optimizer.learning_rate"),
        ("--config.heads.learning_rate=-1", "heads.learning_rate"),
        ("--config.optimizer.warmup_from=-1", "warmup_from"),
        ("--config.optimizer.head_rate=-1", "head_rate"),
        ("--config.optimizer.weight_decay=-1", "weight_decay"),
        ("--config.data.missing_values=NA", "no effect without targets"),
        ("--steps=3", "steps"),
        ("positional", "positional"),
    ],
)
def test_invalid_override_error_names_key(argument, expected_message):
    with pytest.raises(UserError, match=expected_message):
        check_config(load_config(str(SMOKE_CONFIG), [argument]))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["learning_rate=1"], "Did you mean .*optimizer.learning_rate"),
        (["optimiser.weight_decay=1"], "Did you mean optimizer.weight_decay"),
        (["batchsize=1"], "Did you mean batch_size"),
        (["model.architecture.mlp_ration=1"], "Did you mean model.architecture.mlp_ratio"),
        (["model.min_age=5"], "no effect without model.max_age"),
        (["model.init=starter", "model.variant=d1"], "no effect with model.init"),
        (["model.new_heads"], "no effect without model.init"),
        (["epochs=3"], "no effect while steps is set"),
        (["loss.huber_years=2"], "no effect unless loss.age is huber"),
        (["model.architecture.outputs=9"], "outputs is 9, which has no effect"),
        (["model.architecture.layers=2"], "no such field"),
        (["model.architecture.widths=wide"], r"Expected a value such as \(192, 384\)"),
    ],
)
def test_misspelled_or_ineffective_key_is_rejected(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_smoke_spec(*overrides)


@pytest.mark.parametrize(
    ("base_variant", "target_variant"), [("d1", "d5"), ("beit_base", "beit_large")]
)
def test_every_architecture_field_can_be_overridden(base_variant, target_variant):
    expected = dataclasses.replace(VARIANTS[target_variant], outputs=3)
    # model.image_size=0 keeps the architecture's image size.
    overrides = [f"model.variant={base_variant}", "model.image_size=0", "model.two_views=False"]
    for name, value in dataclasses.asdict(expected).items():
        overrides.append(f"model.architecture.{name}={value}")
    assert build_smoke_spec(*overrides).architecture == expected


def test_help_mentions_list_keys_which_prints_every_key(capsys):
    with pytest.raises(SystemExit):
        run_command("train", "--help")
    assert "mivolo train --list-keys" in capsys.readouterr().out
    documentation.run_commands("training.md", "--list-keys")
    output = capsys.readouterr().out
    # The documented commands list the keys twice: with the defaults, then with the smoke config.
    assert all(output.count(f"--config.{key}") >= 2 for key in list_config_keys())
    assert output.index("--config.batch_size=192\n") < output.index("--config.batch_size=16\n")
    assert run_command("train", "--workdir", "run") == 1
    assert "--config is required" in capsys.readouterr().err
