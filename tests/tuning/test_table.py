"""Tuning tables, and how models and training runs use them.

A tuning table is a JSON file of the implementations that `mivolo tune` chose for one GPU model, as
{operation: {batch size: implementation}}. The implementations in these tests need no Triton.
"""

import json
import logging
import pickle

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import mivolo_jax as mj
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference import implementation, runner
from mivolo_jax.models.fused import table
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.spec import Spec, variant
from tests.support import fused, runs
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_volo_spec

SPEC = make_volo_spec()


@pytest.fixture
def mock_gpu(monkeypatch):
    """Report the kernels as available, and reset the messages that are logged only once."""
    monkeypatch.setattr(implementation, "get_kernel_unavailable_reason", lambda dtype: None)
    table._warn_once.cache_clear()
    implementation._suggest_tuning.cache_clear()


def resolve_auto_choices():
    return implementation.resolve_kernel_choices(SPEC, jnp.float32, "auto")


@pytest.mark.slow
def test_auto_prefers_user_table_then_shipped_table_then_xla(
    mock_gpu, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "mivolo_jax")
    assert resolve_auto_choices() == resolve_auto_choices() == KernelChoices()
    assert caplog.text.count("`mivolo tune") == 1

    path = table.store_entries(fused.make_table_entries(SPEC))
    monkeypatch.setattr(table, "SHIPPED_DIRECTORY", path.parent.rename(tmp_path / "shipped"))
    assert resolve_auto_choices().is_fused
    assert implementation.resolve_kernel_choices(SPEC, jnp.float32, "xla") == KernelChoices()
    assert not implementation.resolve_kernel_choices(
        make_volo_spec(size=48), jnp.float32, "auto"
    ).entries

    table.store_entries(fused.make_table_entries(SPEC, stem_implementation="xla"))
    assert resolve_auto_choices().entries and not resolve_auto_choices().is_fused


def test_storing_keeps_other_models_entries():
    table.store_entries({"first": {"1": "a"}, "second": {"1": "b"}})
    table.store_entries({"second": {"8": "c"}})
    assert table.load_entries() == {"first": {"1": "a"}, "second": {"8": "c"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: "{}",
        lambda text: text.replace('"1": "xla"', '"1": "triton num_warps=4"', 1),
        lambda text: json.dumps(table.make_record(table.describe_environment(), {"a": 1})),
        lambda text: json.dumps(table.make_record(table.describe_environment(), {"a": {"0": "b"}})),
        lambda text: json.dumps(table.make_record([], {})),
    ],
)
def test_corrupt_table_is_reported_once_and_ignored(mock_gpu, corrupt, caplog):
    path = table.store_entries(fused.make_table_entries(SPEC))
    path.write_text(corrupt(path.read_text()))
    assert resolve_auto_choices() == resolve_auto_choices() == KernelChoices()
    assert caplog.text.count(f"corrupt tuning table {path}") == 1
    table.store_entries(fused.make_table_entries(SPEC))
    assert resolve_auto_choices().is_fused


@pytest.mark.parametrize("name", ["jax", "triton", "kernels"])
def test_stale_table_is_reported_and_ignored(mock_gpu, name, monkeypatch, caplog):
    path = table.store_entries(fused.make_table_entries(SPEC))
    upgraded = table.describe_environment() | {name: "99"}
    monkeypatch.setattr(table, "describe_environment", lambda: upgraded)
    assert resolve_auto_choices() == KernelChoices()
    assert f"stale tuning table {path}: it is for {name} " in caplog.text


def test_table_of_another_gpu_model_is_not_used(mock_gpu, monkeypatch):
    table.store_entries(fused.make_table_entries(SPEC))
    other = table.describe_environment() | {"device": "NVIDIA A100"}
    monkeypatch.setattr(table, "describe_environment", lambda: other)
    assert resolve_auto_choices() == KernelChoices()


def test_nearest_tuned_batch_size_is_used():
    choices = KernelChoices.from_entries({"key": {"1": "a", "32": "b", "256": "c"}})
    assert [choices.get_implementation("key", size) for size in (1, 4, 8, 80, 96, 4096)] == list(
        "aabbcc"
    )
    assert choices.get_implementation("other", 1) == "xla"


@hypothesis.given(strategies.integers(9, 256), strategies.sampled_from([64, 224, 384, 512]))
def test_padding_is_at_most_a_third_of_row_count(row_count, image_size):
    sizes = runner.list_batch_sizes(image_size, "gpu")
    row_count = min(row_count, sizes[-1])
    assert 3 * min(size for size in sizes if size >= row_count) <= 4 * row_count


@pytest.mark.slow
def test_fused_model_folds_weights_once_and_runs_small_batches_in_one_program(
    mock_gpu, monkeypatch
):
    """Folding precomputes derived weights, such as a convolution with its BatchNorm merged in."""
    table.store_entries(fused.make_table_entries(SPEC))
    weights = make_random_weights(SPEC)
    model, xla_model = mj.Model(weights, "float32"), mj.Model(weights, "float32", "xla")
    faces, bodies = make_random_crops(3), make_random_crops(3, seed_name="body")
    bodies[1] = 0
    with fused.record_implementations() as implementations:
        for views in ((faces, bodies), (faces, None)):
            np.testing.assert_allclose(model(*views).logits, xla_model(*views).logits, atol=2e-6)
    # "pixel_convolution" is the operation of the stem's first layer.
    assert ("pixel_convolution", fused.XLA_SPACE_TO_DEPTH) in implementations
    assert model.activations(faces).keys() == xla_model.activations(faces).keys()

    # Later calls must need neither of these programs.
    with monkeypatch.context() as patch:
        for program in ("fold_weights", "stem"):
            patch.setattr(model._runner._programs, program, None)
        model(faces, bodies), model(faces, None)
    model.variables = xla_model.variables = jax.tree.map(lambda x: 1.1 * x, model.variables)
    np.testing.assert_allclose(
        model(faces, bodies).logits, xla_model(faces, bodies).logits, atol=1e-5
    )


def test_implementation_is_validated_and_pickled(tiny_model_directory, capsys):
    model = pickle.loads(pickle.dumps(mj.load(tiny_model_directory, implementation="xla")))
    assert model.implementation == "xla"
    with pytest.raises(mj.UserError, match="implementation is 'cuda'"):
        mj.load(tiny_model_directory, implementation="cuda")
    with pytest.raises(mj.UserError, match="'triton' cannot be used: the kernels need an NVIDIA"):
        mj.load("no/such-model", implementation="triton")
    assert run_command("tune") == 1
    assert "need an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_resumed_run_keeps_its_recorded_choices(mock_gpu, tmp_path, monkeypatch, capsys):
    def train(step_count, *options):
        """Train or resume, and return the (operation, implementation) pairs that were used."""
        options += ("--config.optimizer.decay=constant", "--config.optimizer.warmup_share=0")
        with fused.record_implementations() as implementations:
            assert (
                runs.run_training(tmp_path / "run", f"--config.steps={step_count}", *options) == 0
            )
        return implementations

    tuned_choice = ("pixel_convolution", fused.XLA_SPACE_TO_DEPTH)
    config = mj.config("smoke")
    architecture = variant("d1", **config.model.architecture, image_size=32, two_views=True)
    spec = Spec(architecture, SPEC.preprocessing)
    table.store_entries(fused.make_table_entries(spec, is_training=True))
    assert tuned_choice in train(1)
    table.store_entries(fused.make_table_entries(spec, is_training=True, stem_implementation="xla"))
    assert tuned_choice in train(2)

    upgraded = table.describe_environment() | {"triton": "99"}
    monkeypatch.setattr(table, "describe_environment", lambda: upgraded)
    assert tuned_choice not in train(2)
    assert "Selecting them again" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/run.json").read_text())["choices"]["operations"] == {}


_SELECT_CHOICES_SCRIPT = """
import sys, mivolo_jax as mj
from mivolo_jax.inference import implementation
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.run.implementations import select_shared_implementations
from tests.support.small_models import make_volo_spec

implementation.get_kernel_unavailable_reason = lambda dtype: None
collectives.initialize_distributed(coordinator=sys.argv[1], processes=2, process=int(sys.argv[2]))
choices, _ = select_shared_implementations(mj.config("smoke"), make_volo_spec(), stored_run=None)
print(f"fused={choices.is_fused}")
"""


@pytest.mark.slow
def test_every_host_uses_the_first_hosts_table(tmp_path, monkeypatch):
    table.store_entries(fused.make_table_entries(SPEC, is_training=True))
    coordinator = f"127.0.0.1:{runs.find_free_port()}"
    first_host = start_python("-c", _SELECT_CHOICES_SCRIPT, coordinator, 0)
    monkeypatch.setenv("MIVOLO_TUNING_DIRECTORY", str(tmp_path))
    second_host = start_python("-c", _SELECT_CHOICES_SCRIPT, coordinator, 1)
    assert "fused=True" in wait_for_exit(first_host) and "fused=True" in wait_for_exit(second_host)
