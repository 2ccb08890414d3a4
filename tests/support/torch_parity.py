"""Helpers for the parity tests, which compare JAX with PyTorch. This module imports PyTorch."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

import mivolo_jax as mj


def randomize_parameters(module):
    """Randomize the state dict of `module`, since tensors initialized to zero would hide bugs.

    Returns:
        `module`, in evaluation mode.
    """
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        is_weight = name.endswith("weight")
        is_norm_scale = is_weight and ("norm" in name or tensor.ndim == 1)
        if not tensor.is_floating_point():
            if name.endswith("num_batches_tracked"):
                tensor += 7  # any non-zero count
        elif is_norm_scale or name.endswith("running_var"):
            tensor.uniform_(0.6, 1.4, generator=generator)
        else:
            std = tensor[0].numel() ** -0.5 if is_weight else 0.2
            gain = 0.2 if "head" in name else 0.7
            tensor.normal_(0, std * gain, generator=generator)
    return module.eval()


def assert_state_dicts_equal(actual, expected):
    """Assert that `actual` and `expected` have the same names, dtypes and values."""
    assert actual.keys() == expected.keys()
    for name in actual:
        assert actual[name].dtype == expected[name].dtype, name
        assert torch.equal(actual[name], expected[name]), name


def assert_saved_tensors_equal(actual_directory, expected_directory):
    """Assert that the model.safetensors files in the two directories have equal tensors."""
    assert_state_dicts_equal(
        load_file(actual_directory / "model.safetensors"),
        load_file(expected_directory / "model.safetensors"),
    )


def assert_within_tolerance(comparison):
    """Assert that `comparison`, a result of `mj.compare`, is within the documented tolerances.

    This is stricter than `comparison.passed`, which allows for PyTorch's own rounding error.
    """
    tolerances = {"float64": 1e-10, "float32": 1e-5}
    assert len(comparison.rows) > 5
    for row in comparison.rows + comparison.gradients:
        assert row.relative < tolerances.get(row.dtype, 1), str(comparison)
    assert comparison.passed, str(comparison)


@contextlib.contextmanager
def skip_if_download_fails():
    """Skip the test if its body cannot download a file from the hub."""
    try:
        yield
    except mj.UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))


def load_model_or_skip(hub_id):
    """Load the model `hub_id` in float32, or skip the test if it cannot be downloaded."""
    with skip_if_download_fails():
        return mj.load(hub_id, "float32")
