"""Loading weights from valid, corrupt and in-memory sources.

The tests pass `heads=2`, because the tensor shapes of their tiny MiVOLO do not imply its number of
attention heads.
"""

import argparse
import json
import os
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mivolo_jax as mj
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.convert.export.torch import build_state_dict, export_torch
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from mivolo_jax.spec import AgeScale
from tests.support import reference_data, torch_files
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT
from tests.support.small_models import AGE_SCALE, make_volo_spec

WEIGHTS = make_random_weights(make_volo_spec())
TENSORS = build_state_dict(WEIGHTS)


def save_mivolo_checkpoint(path, tensors=TENSORS, **extra_entries):
    """Write `tensors` and `extra_entries` to `path` in the original MiVOLO's format."""
    return torch_files.save_torch_file({"state_dict": tensors, **AGE_SCALE, **extra_entries}, path)


def test_timm_training_checkpoint_loads_averaged_weights(tmp_path, caplog):
    averaged_tensors = {f"module._orig_mod.{name}": tensor for name, tensor in TENSORS.items()}
    # A buffer of feature distribution smoothing, which the loader must drop.
    averaged_tensors["fds.epoch"] = np.zeros(1, np.float32)
    extra_entries = {
        "state_dict_ema": averaged_tensors,
        "args": argparse.Namespace(lr=0.1, sizes={1}),
        "avg_age": np.float64(48),
        "optimizer": {"state": [TENSORS]},
    }
    zero_tensors = {name: tensor * 0 for name, tensor in TENSORS.items()}
    path = save_mivolo_checkpoint(tmp_path / "a.pth.tar", zero_tensors, **extra_entries)
    with caplog.at_level("INFO"):
        loaded_weights = read_weights(path, heads=2)
    assert loaded_weights.spec == WEIGHTS.spec
    assert_same_tree(loaded_weights.variables, WEIGHTS.variables)
    assert "state_dict_ema" in caplog.text


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_tensors_load_as_float32(tmp_path, dtype):
    half_tensors = {
        name: tensor.astype(dtype) if tensor.ndim else tensor for name, tensor in TENSORS.items()
    }
    save_file(half_tensors, tmp_path / "a.safetensors")
    for path in (
        tmp_path / "a.safetensors",
        torch_files.save_torch_file(half_tensors, tmp_path / "a.bin"),
    ):
        loaded_tensors = build_state_dict(read_weights(path, heads=2, age_scale=(1, 95, 48)))
        np.testing.assert_array_equal(
            loaded_tensors["pos_embed"], half_tensors["pos_embed"].astype(np.float32)
        )


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["pth", "directory"])
def test_full_size_weights_predict_on_example_image(tmp_path, file_format, capsys):
    if file_format == "pth":
        source = save_mivolo_checkpoint(
            tmp_path / "m.pth.tar", reference_data.make_state_dict("models/mivolo_d1_224")
        )
    else:
        source, tensors = tmp_path, reference_data.make_state_dict("models/mivolo_d1_384")
        save_file(
            {f"mivolo.model.{name}": tensor for name, tensor in tensors.items()},
            tmp_path / "model.safetensors",
        )
        config = {
            "model_type": "mivolo",
            "gender_id2label": {"0": "male", "1": "female"},
            "auto_map": {"AutoModel": "custom.Model"},  # remote code, which is never run
        }
        (tmp_path / "config.json").write_text(json.dumps(config | AGE_SCALE))
    examples_directory = REPOSITORY_ROOT / "examples"
    options = ("--boxes", examples_directory / "astronaut.csv", "--model", source)
    assert run_command("predict", examples_directory / "astronaut.jpg", *options) == 0
    person = json.loads(capsys.readouterr().out)
    assert person["age"] > 0
    assert person["face_box"] and person["body_box"]


def omit_tensor(omitted_name):
    """Return `TENSORS` without the tensor `omitted_name`."""
    return {name: tensor for name, tensor in TENSORS.items() if name != omitted_name}


# Functions that write an invalid file, by the text that its error message must contain.
INVALID_FILE_WRITERS = {
    "truncated or corrupt": lambda path: path.write_bytes(
        save_mivolo_checkpoint(path).read_bytes()[:9000]
    ),
    "Git LFS pointer": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0"
    ),
    "HTML page": lambda path: path.write_text("\n<!DOCTYPE html><html>Sign in</html>"),
    "is empty": lambda path: path.touch(),
    "not a weights file": lambda path: path.write_text("some words"),
    "missing the tensors norm.bias": lambda path: save_mivolo_checkpoint(
        path, omit_tensor("norm.bias")
    ),
    "missing the tensors head.weight": lambda path: save_mivolo_checkpoint(
        path, omit_tensor("head.weight")
    ),
    "unexpected tensors extra.weight": lambda path: save_mivolo_checkpoint(
        path, TENSORS | {"extra.weight": TENSORS["norm.bias"]}
    ),
    "norm.bias of shape [3]": lambda path: save_mivolo_checkpoint(
        path, TENSORS | {"norm.bias": TENSORS["head.bias"]}
    ),
    "not finite": lambda path: save_mivolo_checkpoint(
        path, TENSORS | {"norm.bias": TENSORS["norm.bias"] * np.nan}
    ),
    "no age scale (max_age)": lambda path: save_mivolo_checkpoint(path, max_age=None),
    "no age scale (min_age, max_age, avg_age)": lambda path: torch_files.save_torch_file(
        TENSORS, path
    ),
    "Supported models: VOLO": lambda path: save_mivolo_checkpoint(
        path, {"conv1.weight": TENSORS["norm.bias"]}
    ),
    "does not exist": lambda path: None,
}


@pytest.mark.parametrize("expected_message", INVALID_FILE_WRITERS)
def test_invalid_file_is_reported_and_writes_no_output(tmp_path, expected_message, capsys):
    INVALID_FILE_WRITERS[expected_message](tmp_path / "m.pth.tar")
    assert run_command("convert", tmp_path / "m.pth.tar", tmp_path / "out", "--heads", 2) == 1
    message = capsys.readouterr().err
    assert expected_message in message
    assert "m.pth.tar" in message
    assert set(os.listdir(tmp_path)) <= {"m.pth.tar"}


def test_unknown_head_count_and_swapped_genders_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"heads=N to mj\.load.*--heads"):
        read_weights(save_mivolo_checkpoint(tmp_path / "a.pth"))
    export_torch(WEIGHTS, tmp_path / "hub")
    config = json.loads((tmp_path / "hub/config.json").read_text())
    (tmp_path / "hub/config.json").write_text(
        json.dumps(config | {"gender_id2label": {0: "female", 1: "male"}})
    )
    with pytest.raises(UserError, match="male then female"):
        read_weights(tmp_path / "hub")


def test_pickled_code_is_not_executed(tmp_path):
    class DirectoryCreator:
        """Calls `os.mkdir` if an unrestricted unpickler loads it."""

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    path = save_mivolo_checkpoint(tmp_path / "a.pth", extra=DirectoryCreator())
    assert read_weights(path, heads=2).spec.age_scale == AgeScale(**AGE_SCALE)
    assert not (tmp_path / "executed").exists()


def test_checkpoint_round_trips_and_rejects_overwrite_and_corruption(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted_model = mj.load(save_mivolo_checkpoint(tmp_path / "a.pth"), heads=2)
    converted_model.save("saved")
    loaded_model = mj.load("saved")
    assert loaded_model.spec == converted_model.spec
    assert_same_tree(loaded_model.variables, converted_model.variables)
    # The PyTorch tensors that are kept only for export must be saved too.
    assert_same_tree(loaded_model.passthrough_tensors, converted_model.passthrough_tensors)
    with pytest.raises(UserError, match="already exists"):
        converted_model.save("saved")
    for file in (tmp_path / "saved/variables").rglob("d/*"):  # Orbax's array data files
        file.write_bytes(b"")
    with pytest.raises(UserError, match="corrupt"):
        mj.load("saved")


def test_checkpoint_rejects_hints_by_name(tiny_model_directory):
    """A hint is an argument of `mj.load` that describes a PyTorch weights file."""
    with pytest.raises(UserError, match=r"takes no hints\. Remove heads=2\."):
        mj.load(tiny_model_directory, heads=2)


def test_newer_format_version_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mivolo_jax.checkpoint.storage.FORMAT_VERSION", 99)
        save_checkpoint(tmp_path, WEIGHTS)
    with pytest.raises(UserError, match="format version 99"):
        mj.load(tmp_path)


# Pickle opcodes that exceed the nesting limits of the loader.
NESTED_PICKLE_OPCODES = {
    "nested_tuples": pickle.EMPTY_TUPLE + pickle.TUPLE1 * 10**6,
    "unclosed_marks": pickle.MARK * 10**6,
    "oversized_stack": pickle.EMPTY_LIST * 10**6,
    # 60 nested tuples, each of which contains the previous one twice (through memo entry 0).
    "exponential_tuple": pickle.EMPTY_TUPLE
    + (pickle.BINPUT + b"\x00" + pickle.BINGET + b"\x00" + pickle.TUPLE2) * 60,
}


@pytest.mark.parametrize("case_name", NESTED_PICKLE_OPCODES)
def test_deeply_nested_pickle_is_rejected(tmp_path, case_name):
    # The nested object is a dict key, so unpickling would have to hash it.
    prefix = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT
    suffix = pickle.NONE + pickle.SETITEM + pickle.STOP
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("a/data.pkl", prefix + NESTED_PICKLE_OPCODES[case_name] + suffix)
    with pytest.raises(UserError, match="nested too deeply"):
        read_weights(tmp_path / "a.pth")


def mutate_bytes(rng, data, max_offset):
    """Overwrite or delete a few bytes of `data` before `max_offset`, and sometimes truncate it."""
    data, offset = bytearray(data), rng.integers(max_offset)
    byte_count = rng.choice([1, 1, 4, 50])
    replacements = [
        rng.bytes(byte_count),
        b"\xff" * byte_count,
        b"",
        data[rng.integers(max_offset) :][:byte_count],
    ]
    data[offset : offset + byte_count] = replacements[rng.integers(4)]
    if rng.random() < 0.1:
        data = data[: rng.integers(len(data))]
    return bytes(data)


@pytest.mark.slow
def test_fuzzed_files_load_or_raise_user_error(tmp_path):
    """The environment variable MIVOLO_FUZZ_ROUNDS sets the number of corrupted files."""
    rng, path = np.random.default_rng(0), tmp_path / "fuzzed.pth"
    save_file(TENSORS, path)
    safetensors_bytes = path.read_bytes()
    zip_bytes = save_mivolo_checkpoint(path).read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickle_bytes = members["archive/data.pkl"]

    outcomes = set()
    tracemalloc.start()
    for iteration in range(int(os.environ.get("MIVOLO_FUZZ_ROUNDS", 120))):
        if iteration % 4 == 0:  # a corrupt pickle in an archive with valid checksums
            mutated_pickle = mutate_bytes(rng, pickle_bytes, len(pickle_bytes))
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in (members | {"archive/data.pkl": mutated_pickle}).items():
                    archive.writestr(name, data)
        elif iteration % 4 == 1:
            path.write_bytes(mutate_bytes(rng, zip_bytes, len(zip_bytes)))
        elif iteration % 4 == 2:
            # The JSON header is at the start of the file.
            path.write_bytes(mutate_bytes(rng, safetensors_bytes, max_offset=9000))
        else:
            path.write_bytes(mutate_bytes(rng, pickle_bytes, len(pickle_bytes)))
        try:
            spec = read_weights(path, heads=2, age_scale=(1, 95, 48)).spec
            outcomes.add("loaded" if spec == WEIGHTS.spec else "wrong spec")
        except UserError as error:
            assert str(path) in str(error)
            outcomes.add("rejected")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "rejected" in outcomes
    assert "wrong spec" not in outcomes
    assert peak_bytes < 100 * 2**20


def test_in_memory_state_dict_is_copied():
    tensors = {f"module.{name}": tensor.copy() for name, tensor in TENSORS.items()}
    state_dict_model = mj.load(tensors, heads=2, age_scale=(1, 95, 48))
    checkpoint_model = mj.load({"state_dict": {}, "state_dict_ema": tensors, **AGE_SCALE}, heads=2)
    for tensor in tensors.values():
        tensor[...] = 0
    for model in (state_dict_model, checkpoint_model):
        assert model.spec == WEIGHTS.spec
        assert_same_tree(model.variables, WEIGHTS.variables)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (TENSORS, "The state dict has no age scale"),
        ({"epoch": 3}, "The state dict contains no tensors"),
        (WEIGHTS.variables, "model.variables = variables"),
        (None, "of type NoneType. Pass mj.load"),
    ],
)
def test_invalid_in_memory_source_is_rejected(source, expected_message):
    with pytest.raises(UserError, match=expected_message):
        mj.load(source, heads=2)
