"""Choosing between a checkpoint's raw weights and their moving average (the averaged weights)."""

import jax
import numpy as np
import optax
import pytest

import mivolo_jax as mj
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.checkpoint.runs import get_step_directory
from mivolo_jax.checkpoint.storage import save_checkpoint_async
from mivolo_jax.convert.export.torch import build_state_dict
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from mivolo_jax.training.optimizer import make_optimizer
from mivolo_jax.training.steps import TrainState
from tests.support import torch_files
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.small_models import make_resnet_spec

RAW_WEIGHTS = make_random_weights(make_resnet_spec(), seed=0)
AVERAGED_WEIGHTS = make_random_weights(make_resnet_spec(), seed=1)
# The result for each value of the `weights` argument of `mj.load`.
EXPECTED_WEIGHTS_BY_CHOICE = {
    None: AVERAGED_WEIGHTS,
    "averaged": AVERAGED_WEIGHTS,
    "raw": RAW_WEIGHTS,
}
RAW_TENSORS, AVERAGED_TENSORS = build_state_dict(RAW_WEIGHTS), build_state_dict(AVERAGED_WEIGHTS)


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


# The state dict of a `torch.optim.swa_utils.AveragedModel`.
AVERAGED_MODEL_STATE_DICT = add_prefix("module.", AVERAGED_TENSORS) | {"n_averaged": np.array(5)}
CHECKPOINT_BY_FORMAT = {
    "timm": {"state_dict": RAW_TENSORS, "state_dict_ema": AVERAGED_TENSORS},
    "torchvision": {"model": RAW_TENSORS, "model_ema": AVERAGED_MODEL_STATE_DICT},
    "swa": {"model_state_dict": RAW_TENSORS, "swa_state_dict": AVERAGED_MODEL_STATE_DICT},
    "lightning callback": {"state_dict": AVERAGED_TENSORS, "current_model_state": RAW_TENSORS},
    "lightning attribute": {
        "state_dict": add_prefix("net.", RAW_TENSORS)
        | add_prefix("model_ema.", AVERAGED_MODEL_STATE_DICT)
    },
}


@pytest.mark.parametrize("checkpoint_format", CHECKPOINT_BY_FORMAT)
def test_weights_argument_selects_averaged_or_raw_weights(tmp_path, checkpoint_format):
    checkpoint = CHECKPOINT_BY_FORMAT[checkpoint_format]
    for source in (checkpoint, torch_files.save_torch_file(checkpoint, tmp_path / "a.pth")):
        for choice, expected in EXPECTED_WEIGHTS_BY_CHOICE.items():
            assert_same_tree(read_weights(source, choice).variables, expected.variables)


@pytest.mark.parametrize(
    ("source", "weights_choice", "expected_message"),
    [
        ({"model": RAW_TENSORS, "model_ema": None}, "averaged", "no weights marked as averaged"),
        (AVERAGED_MODEL_STATE_DICT, "raw", "only averaged weights"),
        (RAW_TENSORS, "ema", "weights must be 'averaged' or 'raw'"),
    ],
)
def test_unavailable_weights_are_rejected(source, weights_choice, expected_message):
    with pytest.raises(UserError, match=expected_message):
        mj.load(source, weights=weights_choice)


def test_converted_checkpoint_has_only_chosen_weights(tmp_path):
    path = torch_files.save_torch_file(CHECKPOINT_BY_FORMAT["timm"], tmp_path / "a.pth")
    assert run_command("convert", path, tmp_path / "out", "--weights", "raw") == 0
    assert_same_tree(read_weights(tmp_path / "out").variables, RAW_WEIGHTS.variables)
    with pytest.raises(UserError, match="stores one set of weights"):
        read_weights(tmp_path / "out", "averaged")


def save_training_run(directory, optimizer_name, averaged_variables):
    """Write a training checkpoint with `RAW_WEIGHTS` and `averaged_variables` to `directory`."""
    config = mj.config("smoke").optimizer
    config.name = optimizer_name
    optimizer = make_optimizer(config, optax.constant_schedule(0.1), RAW_WEIGHTS.spec)
    rng = np.random.default_rng(0)  # the values of the optimizer state are arbitrary
    optimizer_state = jax.tree.map(
        lambda leaf: rng.uniform(1, 99, leaf.shape).astype(leaf.dtype),
        jax.eval_shape(optimizer.init, RAW_WEIGHTS.variables["params"]),
    )
    state = TrainState(
        np.array(1, np.int32), RAW_WEIGHTS.variables, optimizer_state, averaged_variables
    )
    variables, training_state = jax.device_put(state.to_checkpoint_items())
    step_directory = get_step_directory(resolve_path(directory), 1)
    save_checkpoint_async(
        step_directory, Weights(RAW_WEIGHTS.spec, variables), training_state
    ).result()
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_name", ["adamw", "muon"])
def test_weights_argument_applies_to_training_run(tmp_path, optimizer_name):
    save_training_run(tmp_path, optimizer_name, AVERAGED_WEIGHTS.variables)
    for choice, expected in EXPECTED_WEIGHTS_BY_CHOICE.items():
        assert_same_tree(read_weights(tmp_path, choice).variables, expected.variables)


@pytest.mark.slow
def test_run_without_average_has_only_raw_weights(tmp_path):
    save_training_run(tmp_path, "adamw", averaged_variables=None)
    assert_same_tree(read_weights(tmp_path, "raw").variables, RAW_WEIGHTS.variables)
    with pytest.raises(UserError, match="no weights marked as averaged"):
        read_weights(tmp_path, "averaged")
