"""Corrupt weights never produce a prediction, and other errors are not reported as corruption.

"starter" is the small pretrained model whose checkpoint ships in the package.
"""

import itertools
import json
import os
import shutil

import jax
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax import integrity
from mivolo_jax.checkpoint import storage
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import make_random_image
from tests.support.small_models import make_beit_spec, make_volo_spec

CORRUPTION_MESSAGE = "is corrupt or incomplete"


@pytest.fixture
def checkpoint_directory(tiny_model_directory, tmp_path):
    """A copy of a small checkpoint that the test may modify."""
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def find_largest_file(directory):
    return max(filter(os.path.isfile, directory.rglob("*")), key=os.path.getsize)


def patch_orbax_load(monkeypatch, root_cause):
    """Make Orbax's load fail with `root_cause`, wrapped as Orbax wraps a failed array read."""

    def raise_error(*arguments):
        raise Exception("Encountered error while reading array index") from root_cause

    monkeypatch.setattr(storage.ocp, "load_checkpointables", raise_error)


@pytest.mark.slow
def test_zeroed_array_data_is_rejected(tmp_path):
    directory = shutil.copytree(REPOSITORY_ROOT / "mivolo_jax/starter", tmp_path / "model")
    expected_variables = read_weights(directory).variables
    data_file = find_largest_file(directory)
    original_bytes = data_file.read_bytes()
    messages = []
    offsets = range(0, len(original_bytes), len(original_bytes) // 6)
    # A zeroed block usually fails to decompress. A zeroed byte often fails only the checksum.
    for offset, zeroed_byte_count in itertools.product(offsets, (4096, 1)):
        modified_bytes = (
            original_bytes[:offset]
            + bytes(zeroed_byte_count)
            + original_bytes[offset + zeroed_byte_count :]
        )
        data_file.write_bytes(modified_bytes[: len(original_bytes)])
        try:  # the load succeeds if the offset is in a stale region that is never read
            assert_same_tree(read_weights(directory).variables, expected_variables)
        except UserError as error:
            messages.append(str(error))
    assert any("checksum" in message for message in messages)
    assert all(CORRUPTION_MESSAGE in message for message in messages)


@pytest.mark.parametrize(
    "name", ["_CHECKPOINT_METADATA", "variables/_METADATA", "variables/manifest.ocdbt"]
)
@pytest.mark.parametrize("contents", [None, b"", b"{}", b"\xff{"])
def test_missing_or_invalid_metadata_is_reported_as_corruption(
    checkpoint_directory, name, contents
):
    if contents is None:
        (checkpoint_directory / name).unlink()
    else:
        (checkpoint_directory / name).write_bytes(contents)
    with pytest.raises(UserError, match=CORRUPTION_MESSAGE):
        read_weights(checkpoint_directory)


@pytest.mark.slow
@pytest.mark.parametrize("corrupt_part", ["array data", "manifest"])
def test_command_prints_one_message_for_truncated_checkpoint(tmp_path, corrupt_part):
    directory = shutil.copytree(REPOSITORY_ROOT / "mivolo_jax/starter", tmp_path / "model")
    if corrupt_part == "array data":
        os.truncate(find_largest_file(directory), 1000)
    else:
        os.truncate(directory / "variables/manifest.ocdbt", 20)
    process = start_python("-m", "mivolo_jax", "convert", directory, tmp_path / "out")
    (message,) = wait_for_exit(process, expected_status=1).splitlines()
    assert CORRUPTION_MESSAGE in message


def test_debug_prints_tensorstore_error_for_truncated_checkpoint(
    checkpoint_directory, tmp_path, capsys
):
    os.truncate(checkpoint_directory / "variables/manifest.ocdbt", 20)
    assert run_command("convert", checkpoint_directory, tmp_path / "out", "--debug") == 1
    output = capsys.readouterr().err
    assert "ValueError: DATA_LOSS" in output
    assert "was the direct cause of the following exception" in output


@pytest.mark.parametrize(
    "root_cause",
    [
        PermissionError(13, "Permission denied"),
        ConnectionResetError(104, "Connection reset by peer"),
        ValueError("PERMISSION_DENIED: Error opening file"),
        ValueError("UNAVAILABLE: All 32 retry attempts failed"),
    ],
    ids=str,
)
def test_access_error_is_not_reported_as_corruption(tiny_model_directory, monkeypatch, root_cause):
    patch_orbax_load(monkeypatch, root_cause)
    with pytest.raises(UserError, match="cannot be accessed") as exception_info:
        read_weights(tiny_model_directory)
    assert str(root_cause) in str(exception_info.value)
    assert exception_info.value.__cause__.__cause__ is root_cause


@pytest.mark.parametrize("root_cause", [TypeError("bug"), MemoryError()], ids=repr)
def test_unexpected_orbax_error_propagates(tiny_model_directory, monkeypatch, root_cause):
    patch_orbax_load(monkeypatch, root_cause)
    with pytest.raises(Exception, match="reading array index") as exception_info:
        read_weights(tiny_model_directory)
    assert not isinstance(exception_info.value, UserError)


@pytest.mark.parametrize("error_type", [KeyError, ValueError])
def test_bug_outside_orbax_propagates(tiny_model_directory, monkeypatch, error_type):
    def raise_error(tree):
        raise error_type("bug")

    monkeypatch.setattr(integrity, "compute_checksum", raise_error)
    with pytest.raises(error_type) as exception_info:
        read_weights(tiny_model_directory)
    assert exception_info.type is error_type


@pytest.mark.slow
def test_load_and_save_do_not_install_process_wide_hooks(tmp_path):
    # A new process, because earlier tests have already loaded checkpoints in this one.
    script = """
import logging, sys
import absl.logging
import mivolo_jax as mj

mj.load("starter").save(sys.argv[1])
assert sys.unraisablehook is sys.__unraisablehook__
assert not logging.getLogger("absl").filters
assert not logging.getLogger("asyncio").filters
"""
    wait_for_exit(start_python("-c", script, tmp_path / "copy"))


def test_modified_spec_is_rejected(checkpoint_directory):
    metadata_file = checkpoint_directory / "_CHECKPOINT_METADATA"
    metadata = json.loads(metadata_file.read_text())
    metadata["custom_metadata"]["spec"]["outputs"][-1]["offset"] = 18.0
    metadata_file.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="spec does not match its checksum"):
        mj.load(checkpoint_directory)


def test_non_finite_weights_are_rejected_on_save_and_load(tmp_path, monkeypatch):
    weights = make_random_weights(make_beit_spec())
    weights.variables["params"]["norm"]["bias"][3] = np.inf
    with pytest.raises(UserError, match="params/norm/bias are not finite"):
        storage.save_checkpoint(tmp_path / "model", weights)
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "find_non_finite_leaf", lambda tree: "")
        storage.save_checkpoint(tmp_path / "model", weights)
    with pytest.raises(UserError, match="params/norm/bias is not finite"):
        mj.load(tmp_path / "model")


def test_host_and_device_checksums_are_equal():
    values = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    leaves = [values, values.astype(jax.numpy.bfloat16), np.array(-3, np.int32), values > 0]
    host_sums = [integrity._sum_bit_patterns_on_host(leaf) % 2**32 for leaf in leaves]
    assert integrity._sum_bit_patterns_on_devices(leaves).tolist() == host_sums


def test_checksum_detects_each_flipped_bit():
    values = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    original_checksum = integrity.compute_checksum([values])
    for bit_index in range(32):
        modified_values = values.view(np.uint32).copy()
        modified_values[-1] ^= 1 << bit_index
        assert integrity.compute_checksum([modified_values]) != original_checksum


def test_model_does_not_use_stale_variables_after_assignment():
    spec = make_volo_spec()
    model = mj.Model(make_random_weights(spec, seed=0), "float32")
    new_weights = make_random_weights(spec, seed=1)
    faces = make_random_image("a", 32, 32)[None]
    expected_logits = mj.Model(new_weights, "float32")(faces, None).logits  # no body crops
    model(faces, None)  # prepares the original variables for inference
    model.variables = jax.tree.map(np.copy, new_weights.variables)
    np.testing.assert_array_equal(model(faces, None).logits, expected_logits)
    model.variables["params"]["trunk"]["head"]["bias"] += 1
    np.testing.assert_allclose(model(faces, None).logits, expected_logits + 1, atol=1e-6)
