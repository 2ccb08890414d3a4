"""Each setting in a weights file is applied, explicitly ignored, or named in an error.

A setting is a config entry or a training argument that is stored with the weights.
"""

import argparse
import functools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import build_state_dict, export_torch
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.convert.settings.declared_settings import get_data_config
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from tests.support import torch_files
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.small_models import AGE_SCALE, make_beit_spec, make_resnet_spec, make_volo_spec

RESNET_WEIGHTS = make_random_weights(make_resnet_spec())
MIVOLO_WEIGHTS = make_random_weights(make_volo_spec())
BEIT_WEIGHTS = make_random_weights(make_beit_spec(outputs=2))
TIMM_BEIT_WEIGHTS = make_random_weights(make_beit_spec("timm", epsilon=1e-6))


def make_timm_checkpoint(weights=RESNET_WEIGHTS, model="resnet50", **arguments):
    """Return a checkpoint of `weights` in the layout of timm's train.py."""
    defaults = {"model": model, "model_kwargs": {}, "img_size": None, "gp": None, "lr": 0.1}
    return {
        "arch": model,
        "version": 2,
        "state_dict": build_state_dict(weights),
        "args": argparse.Namespace(**defaults | arguments),
    }


@pytest.fixture(params=["file", "memory"])
def read_checkpoint(request, tmp_path):
    """A function that returns the weights of a checkpoint, from memory or through a file."""
    if request.param == "memory":
        return read_weights
    return lambda checkpoint, **hints: read_weights(
        torch_files.save_torch_file(checkpoint, tmp_path / "a.pth"), **hints
    )


def save_model_directory(directory, weights, file_name="config.json", **changes):
    """Write `weights` as timm or transformers does, with `changes` in the JSON file `file_name`."""
    export_torch(weights, directory)
    for path in directory.glob("*.json"):  # remove the keys that only `export_torch` writes
        settings = json.loads(path.read_text())
        settings = {
            name: value
            for name, value in settings.items()
            if name != "auto_map" and not name.startswith("mivolo_jax_")
        }
        path.write_text(json.dumps(settings))
    path = directory / file_name
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(settings | changes))
    return directory


@pytest.mark.parametrize(
    "arguments",
    [
        {"img_size": 112},
        {"input_size": (3, 112, 112)},
        {"pretrained_cfg_overlay": {"input_size": (3, 112, 112)}},
    ],
)
def test_training_size_is_applied(read_checkpoint, arguments):
    spec = read_checkpoint(make_timm_checkpoint(crop_pct=0.5, **arguments)).spec
    assert (spec.architecture.image_size, spec.preprocessing.size) == (112, 112)
    assert spec.preprocessing.resize == 224  # the input size divided by crop_pct


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [
        ("resnet50", (224, 235, "bicubic")),
        ("resnet50.tv_in1k", (224, 256, "bilinear")),
        ("hf-hub:timm/resnet50.a3_in1k", (160, 168, "bicubic")),
    ],
)
def test_model_name_implies_timm_preprocessing(model_name, expected):
    preprocessing = read_weights(make_timm_checkpoint(model=model_name)).spec.preprocessing
    assert (preprocessing.size, preprocessing.resize, preprocessing.interpolation) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"model_kwargs": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"model_kwargs": {"act_layer": functools.partial(int, 1)}}, "act_layer='<partial>'"),
        ({"model_kwargs": {"output_stride": 16}}, "output_stride=16"),
        ({"model_kwargs": {"block_args": {"attn_layer": "se"}}}, "block_args"),
        ({"model_kwargs": {"global_pool": "max"}}, "global_pool='max'"),
        ({"model_kwargs": {"new_option": False}}, "new_option=False"),
        ({"gp": "avgmax"}, "global_pool='avgmax'"),
        ({"input_size": [3, 96, 128]}, r"input_size=\[3, 96, 128\]"),
        ({"input_size": [1, 96, 96]}, r"input_size=\[1, 96, 96\]"),
        ({"input_img_mode": "L"}, "input_img_mode='L'"),
        ({"mean": [124, 116, 104]}, r"mean=\[124, 116, 104\]"),
        ({"bn_eps": 1e-3}, "bn_eps=0.001"),
        ({"naflex_loader": True}, "naflex_loader=True"),
        ({"equalize": True}, "equalize=True"),
        ({"model": "resnetblur50"}, "resnetblur50"),
    ],
)
def test_unsupported_timm_argument_is_rejected_by_name(
    read_checkpoint, arguments, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        read_checkpoint(make_timm_checkpoint(**arguments))


def test_timm_arguments_that_preserve_predictions_are_accepted(read_checkpoint):
    model_arguments = {"act_layer": "ReLU", "drop_path_rate": 0.1, "output_stride": 32}
    checkpoint = make_timm_checkpoint(model_kwargs=model_arguments, mixup=0.2, equalize=False)
    assert_same_tree(read_checkpoint(checkpoint).variables, RESNET_WEIGHTS.variables)


def test_multilabel_task_and_class_names_are_applied(read_checkpoint):
    checkpoint = make_timm_checkpoint(task="multilabel") | {"class_to_idx": {"hat": 1, "tie": 0}}
    (output,) = read_checkpoint(checkpoint).spec.outputs
    # The kind "labels" has an independent sigmoid per class.
    assert (output.kind, output.classes) == ("labels", ("tie", "hat"))


def test_size_that_contradicts_tensors_is_rejected():
    checkpoint = make_timm_checkpoint(TIMM_BEIT_WEIGHTS, "beit_base_patch16_224", img_size=64)
    with pytest.raises(UserError, match="img_size=64, but its tensors are for inputs of 32"):
        read_weights(checkpoint)
    assert read_weights(checkpoint, ignore_settings=["img_size"]).spec.preprocessing.size == 32


@pytest.mark.parametrize("arguments_key", ["args", "hyper_parameters", "config"])
def test_common_arguments_of_non_timm_scripts_are_applied_or_rejected(
    read_checkpoint, arguments_key
):
    checkpoint = {"model": build_state_dict(RESNET_WEIGHTS), "best_accuracy": 0.9}
    arguments = {"fold": 3, "data": {"val_crop_size": 176, "val_resize_size": 232}}
    preprocessing = read_checkpoint(checkpoint | {arguments_key: arguments}).spec.preprocessing
    assert (preprocessing.size, preprocessing.resize) == (176, 232)
    with pytest.raises(UserError, match="activation='mish'"):
        read_checkpoint(checkpoint | {arguments_key: {"activation": "mish"}})


@given(st.integers(8, 600), st.integers(0, 200))
def test_crop_pct_reproduces_resize_size_exactly(crop_size, margin):
    resize_size = crop_size + margin
    arguments = {"crop_size": crop_size, "resize_size": resize_size}
    file = TensorFile("a.pth", tensors={}, settings={"args": arguments})
    assert int(crop_size / get_data_config(file)["crop_pct"]) == resize_size


def test_safetensors_metadata_is_applied(tmp_path):
    metadata = {"img_size": "48", "author": "someone"}
    save_file(build_state_dict(RESNET_WEIGHTS), tmp_path / "a.safetensors", metadata)
    assert read_weights(tmp_path / "a.safetensors").spec.preprocessing.size == 48


@pytest.mark.parametrize(
    ("weights", "file_name", "setting_name", "value"),
    [
        (BEIT_WEIGHTS, "config.json", "quantization_config", {"bits": 4}),
        (BEIT_WEIGHTS, "config.json", "auto_map", {"AutoModel": "custom.Model"}),
        (BEIT_WEIGHTS, "config.json", "pruned_heads", {"0": [1]}),
        (BEIT_WEIGHTS, "config.json", "num_hidden_layers", 1),
        (BEIT_WEIGHTS, "config.json", "use_relative_position_bias", False),
        (BEIT_WEIGHTS, "preprocessor_config.json", "rescale_offset", True),
        (BEIT_WEIGHTS, "preprocessor_config.json", "do_flip_channel_order", True),
        (RESNET_WEIGHTS, "config.json", "temperature_scale", 2.0),
        (MIVOLO_WEIGHTS, "config.json", "disable_faces", True),
        (MIVOLO_WEIGHTS, "config.json", "use_persons", False),
        (MIVOLO_WEIGHTS, "config.json", "with_persons_model", False),
        (MIVOLO_WEIGHTS, "config.json", "no_gender", True),
        (MIVOLO_WEIGHTS, "config.json", "input_size", 64),
    ],
)
def test_unsupported_config_is_rejected_by_name(tmp_path, weights, file_name, setting_name, value):
    save_model_directory(tmp_path, weights, file_name, **{setting_name: value})
    with pytest.raises(UserError, match=f"{setting_name}="):
        read_weights(tmp_path, heads=2 if weights is MIVOLO_WEIGHTS else None)


def test_unknown_setting_is_ignored_only_on_request(tmp_path, capsys):
    directory = save_model_directory(tmp_path / "in", BEIT_WEIGHTS, study="pilot")
    assert run_command("convert", directory, tmp_path / "out") == 1
    assert "--ignore-settings study" in capsys.readouterr().err
    assert run_command("convert", directory, tmp_path / "out", "--ignore-settings=study") == 0
    with pytest.raises(UserError, match="no setting named sutdy"):  # a misspelling
        mj.load(directory, ignore_settings=["study", "sutdy"])


def test_nested_processor_config_takes_precedence(tmp_path):
    processor = {"image_processor_type": "BeitImageProcessor", "size": 32, "image_mean": 0.25}
    save_model_directory(tmp_path, BEIT_WEIGHTS, "processor_config.json", image_processor=processor)
    assert read_weights(tmp_path).spec.preprocessing.mean == (0.25,) * 3


def test_mivolo_processor_supplies_only_normalization(tmp_path):
    save_model_directory(tmp_path, MIVOLO_WEIGHTS, "preprocessor_config.json", mean=[0.1, 0.2, 0.3])
    preprocessing = read_weights(tmp_path, heads=2).spec.preprocessing
    assert (preprocessing.fit, preprocessing.mean) == ("letterbox", (0.1, 0.2, 0.3))


def test_age_scale_in_resnet_checkpoint_is_rejected():
    with pytest.raises(UserError, match="has an age scale"):
        read_weights({"state_dict": build_state_dict(RESNET_WEIGHTS), **AGE_SCALE})


@pytest.mark.parametrize(
    "file_name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
)
def test_adapter_beside_weights_is_rejected(tmp_path, file_name):
    (save_model_directory(tmp_path, BEIT_WEIGHTS) / file_name).write_text("{}")
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(UserError, match=rf"adapter \({file_name}\).*merge_and_unload"):
            read_weights(source)


@pytest.mark.parametrize(
    ("shape", "expected_message"),
    [((2, 2), "rows, for a square grid"), ((50, 2), "rows, for a square"), ((52, 3), "one column")],
)
def test_malformed_bias_table_is_named_in_error(shape, expected_message):
    """The valid shape is (52, 2): 7 x 7 offsets plus 3 class token rows, for 2 attention heads."""
    tensor_name = "blocks.0.attn.relative_position_bias_table"
    tensors = build_state_dict(TIMM_BEIT_WEIGHTS) | {tensor_name: np.zeros(shape, np.float32)}
    with pytest.raises(UserError, match=f"{tensor_name} of shape .*{expected_message}") as error:
        read_weights(tensors, normalization="half")
    assert "--heads" not in str(error.value)


def test_self_referencing_arguments_are_rejected(read_checkpoint):
    cyclic_list = []
    cyclic_list += [cyclic_list] * 1000
    checkpoint = {
        "model": build_state_dict(RESNET_WEIGHTS),
        "args": {"history": cyclic_list, "act": cyclic_list},
    }
    with pytest.raises(UserError, match="act="):
        read_checkpoint(checkpoint)
