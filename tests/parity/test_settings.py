"""The loader's allow-lists of settings, tested with the installed timm and transformers.

A setting is a config entry or a training argument that is stored with the weights.
"""

import argparse
import inspect

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.convert.settings.declared_settings import read_timm_defaults
from mivolo_jax.vision.crops import resize_to_model_input
from tests.support.random_images import make_random_image
from tests.support.torch_parity import randomize_parameters

pytestmark = pytest.mark.parity

IMAGE = make_random_image("photo", 90, 130)
RESNET_ARGUMENTS = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)}
VIT_ARGUMENTS = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 1, "num_heads": 3}
TIMM_ARGUMENTS = {
    "resnet18": RESNET_ARGUMENTS,
    "vit_base_patch16_224": VIT_ARGUMENTS,
    "beit_base_patch16_224": VIT_ARGUMENTS,
    "volo_d1_224": {"img_size": 32},
}


def save_training_checkpoint(directory, model_name, model_kwargs, **arguments):
    """Build a timm model, and write last.pth.tar to `directory` as timm's train.py does.

    Returns:
        The PyTorch module, and the training arguments that the checkpoint stores.
    """
    training_arguments = {"model": model_name, "model_kwargs": model_kwargs, **arguments}
    module = randomize_parameters(timm.create_model(model_name, num_classes=5, **model_kwargs))
    optimizer = torch.optim.SGD(module.parameters())
    saver = timm.utils.CheckpointSaver(
        module, optimizer, argparse.Namespace(**training_arguments), checkpoint_dir=str(directory)
    )
    saver.save_checkpoint(0, 1.0)
    return module, training_arguments


def assert_logits_match(model, module, data_config):
    """Compare the JAX `model` with the PyTorch `module`, whose preprocessing is `data_config`."""
    pixels = timm.data.create_transform(**data_config)(Image.fromarray(IMAGE))[None]
    actual = model(resize_to_model_input(IMAGE, model.spec.preprocessing)[None]).logits
    np.testing.assert_allclose(actual, module(pixels).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_name", "model_kwargs", "arguments"),
    [
        ("resnet18", RESNET_ARGUMENTS, {"img_size": 48}),
        ("resnet18.tv_in1k", RESNET_ARGUMENTS, {"input_size": [3, 40, 40], "mean": [0.3]}),
        ("vit_base_patch16_224.mae", VIT_ARGUMENTS | {"num_heads": 2}, {}),
        ("vit_base_patch16_224", VIT_ARGUMENTS | {"dynamic_img_size": True}, {"img_size": 48}),
        ("vit_base_patch16_224", VIT_ARGUMENTS | {"img_size": 36, "global_pool": "avg"}, {}),
        ("volo_d1_224", TIMM_ARGUMENTS["volo_d1_224"], {"crop_pct": 0.8}),
    ],
)
def test_training_checkpoint_matches_timm_validation(tmp_path, model_name, model_kwargs, arguments):
    module, training_arguments = save_training_checkpoint(
        tmp_path, model_name, model_kwargs, **arguments
    )
    data_config = timm.data.model_config.resolve_input_data_config(module, training_arguments)
    assert_logits_match(mj.load(tmp_path / "last.pth.tar"), module, data_config)


@pytest.mark.parametrize(
    ("model_name", "unsupported_arguments"),
    [
        ("resnet18", {"act_layer": torch.nn.SiLU}),
        ("resnet18", {"output_stride": 16}),
        ("vit_base_patch16_224", {"act_layer": "quick_gelu"}),
        ("vit_base_patch16_224", {"norm_layer": torch.nn.LayerNorm}),
        ("vit_base_patch16_224", {"fc_norm": True}),
        ("vit_base_patch16_224", {"pool_include_prefix": True, "global_pool": "avg"}),
        ("beit_base_patch16_224", {"use_fc_norm": False}),
        ("volo_d1_224", {"global_pool": "avg"}),
    ],
)
def test_argument_that_changes_predictions_is_rejected(tmp_path, model_name, unsupported_arguments):
    module, _ = save_training_checkpoint(
        tmp_path, model_name, TIMM_ARGUMENTS[model_name] | unsupported_arguments
    )
    torch.save(module, tmp_path / "module.pth")
    argument_name = next(iter(unsupported_arguments))
    for source in (tmp_path / "last.pth.tar", tmp_path / "module.pth", module):
        with pytest.raises(mj.UserError, match=f"{argument_name}=|global_pool="):
            mj.load(source)


@pytest.mark.parametrize("model_name", TIMM_ARGUMENTS)
def test_default_of_every_constructor_argument_is_accepted(model_name):
    module = timm.create_model(model_name, **TIMM_ARGUMENTS[model_name])
    defaults = {
        parameter.name: parameter.default
        for parameter in inspect.signature(type(module)).parameters.values()
        if isinstance(parameter.default, int | float | str | tuple)
    }
    checkpoint = {
        "state_dict": module.state_dict(),
        "pretrained_cfg": module.pretrained_cfg,
        "model_args": defaults | TIMM_ARGUMENTS[model_name],
    }
    assert mj.load(checkpoint).spec.architecture.outputs == 1000


def test_stored_timm_defaults_match_registry():
    for model_name, config in read_timm_defaults().items():
        registered_config = timm.get_pretrained_cfg(model_name)
        for key, value in config.items():
            np.testing.assert_equal(
                value, np.asarray(getattr(registered_config, key)), f"{model_name} {key}"
            )


@pytest.mark.parametrize(
    ("model_class_prefix", "processor_class_prefix"),
    [
        ("ViT", "ViT"),
        ("ViT", "DeiT"),
        ("Beit", "Beit"),
        ("Dinov2", "Bit"),
        ("Dinov2WithRegisters", "CLIP"),
        ("ResNet", "ConvNext"),
    ],
)
def test_every_config_key_that_transformers_saves_is_accepted(
    tmp_path, model_class_prefix, processor_class_prefix
):
    config_arguments = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if model_class_prefix == "ResNet":
        config_arguments = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    if model_class_prefix == "Beit":
        config_arguments["use_relative_position_bias"] = True
    config = getattr(transformers, f"{model_class_prefix}Config")(**config_arguments)
    module = getattr(transformers, f"{model_class_prefix}ForImageClassification")(config)
    module.save_pretrained(tmp_path)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    getattr(transformers, f"{processor_class_prefix}ImageProcessor")().save_pretrained(tmp_path)
    torch.save(module, tmp_path / "module.pth")
    for source in (tmp_path, module, tmp_path / "module.pth"):
        assert mj.load(source).spec.architecture.outputs == 2


def test_timm_model_saved_by_transformers_loads(tmp_path):
    module = randomize_parameters(timm.create_model("resnet18", num_classes=5, **RESNET_ARGUMENTS))
    timm.models._hub.save_for_hf(module, tmp_path / "timm", safe_serialization=True)
    for auto_class_name in ("AutoModelForImageClassification", "AutoImageProcessor"):
        loaded_object = getattr(transformers, auto_class_name).from_pretrained(tmp_path / "timm")
        loaded_object.save_pretrained(tmp_path / "wrapped")
    data_config = timm.data.resolve_model_data_config(module)
    assert_logits_match(mj.load(tmp_path / "wrapped"), module, data_config)


def test_replaced_layer_is_rejected():
    module = timm.create_model("resnet18", **RESNET_ARGUMENTS)
    module.layer2[0].act1 = torch.nn.LeakyReLU()
    with pytest.raises(mj.UserError, match=r"LeakyReLU as its layer layer2\.0\.act1"):
        mj.load(module)


def test_averaged_model_loads_from_memory_and_files(tmp_path):
    module = randomize_parameters(timm.create_model("resnet18", **RESNET_ARGUMENTS))
    averaged_module = torch.optim.swa_utils.AveragedModel(module, use_buffers=True).eval()
    averaged_module.update_parameters(module)
    module.fc.bias.data += 1  # makes the raw weights differ from the averaged weights
    torch.save(averaged_module, tmp_path / "module.pth")
    torch.save({"model": module, "model_ema": averaged_module}, tmp_path / "both.pth")
    data_config = timm.data.resolve_model_data_config(module)
    for source in (averaged_module, tmp_path / "module.pth", tmp_path / "both.pth"):
        assert_logits_match(mj.load(source), averaged_module, data_config)
    assert_logits_match(mj.load(tmp_path / "both.pth", weights="raw"), module, data_config)
