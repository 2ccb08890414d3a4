"""ResNet, VGG, timm's ViT and DINOv2 with registers, compared with timm and transformers."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import export_torch
from mivolo_jax.convert.families import library_configs
from mivolo_jax.vision.crops import resize_to_model_input
from tests.support.files import REPOSITORY_ROOT
from tests.support.torch_parity import (
    assert_saved_tensors_equal,
    assert_within_tolerance,
    load_model_or_skip,
    randomize_parameters,
)

pytestmark = pytest.mark.parity

VIT_ARGUMENTS = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
TIMM_ARGUMENTS = {
    "resnet50": {"layers": (1, 2, 1, 1), "channels": (4, 8, 8, 16)},
    "resnet18": {"layers": (2, 1, 1, 1), "channels": (64, 8, 8, 16)},
    "vit_base_patch16_224": VIT_ARGUMENTS | {"global_pool": "avg"},
    "vit_small_patch14_reg4_dinov2": VIT_ARGUMENTS,
}
DINOV2_ARGUMENTS = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 8,
}
TRANSFORMERS_BUILDERS = {
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    ),
    "dinov2_with_registers": lambda: transformers.Dinov2WithRegistersForImageClassification(
        transformers.Dinov2WithRegistersConfig(**DINOV2_ARGUMENTS, image_size=40, num_labels=4)
    ),
}


def assert_matches_and_round_trips(directory, image_size=None):
    """Compare the model in `directory`/in with PyTorch, and check its export to `directory`/out."""
    model = mj.load(directory / "in", image_size=image_size)
    assert_within_tolerance(
        mj.compare(model, count=2, dtypes=["float64", "float32"], gradients=True)
    )
    export_torch(model.weights, directory / "out")
    assert_saved_tensors_equal(directory / "out", directory / "in")


@pytest.mark.parametrize("model_name", TIMM_ARGUMENTS)
def test_timm_model_matches_and_round_trips(tmp_path, model_name):
    arguments = TIMM_ARGUMENTS[model_name] | {"num_classes": 5}
    module = randomize_parameters(timm.create_model(model_name, **arguments))
    timm.models._hub.save_for_hf(
        module, tmp_path / "in", model_args=arguments, safe_serialization=True
    )
    assert_matches_and_round_trips(tmp_path, image_size=48)
    model = mj.load(tmp_path / "out")
    # Unlike the default reference of `mj.compare`, this module has timm's own position resizing.
    timm_module = library_configs.load_torch_model(tmp_path / "out", has_head=True)
    assert model.spec.preprocessing.size == 48
    assert_within_tolerance(mj.compare(model, timm_module, count=2, dtypes=["float32"]))


@pytest.mark.parametrize(
    ("model_name", "size"),
    [("resnet", 40), ("dinov2_with_registers", 24), ("dinov2_with_registers", 64)],
)
def test_transformers_model_matches_and_round_trips(tmp_path, model_name, size):
    randomize_parameters(TRANSFORMERS_BUILDERS[model_name]()).save_pretrained(tmp_path / "in")
    assert_matches_and_round_trips(tmp_path, size)


def test_vgg_matches_timm(tmp_path):
    layers = [4, "M", 8, 8, "M"]  # convolution widths, and "M" for max pooling
    module = randomize_parameters(timm.models.vgg.VGG(layers, num_classes=5, mlp_ratio=1 / 256))
    torch.save(module.state_dict(), tmp_path / "vgg.pth")
    assert_within_tolerance(mj.compare(tmp_path / "vgg.pth", module, count=2, gradients=True))


@pytest.mark.parametrize(
    "hub_id",
    [
        "timm/vgg16.tv_in1k",
        "timm/resnet50.a1_in1k",
        "microsoft/resnet-50",
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "facebook/dinov2-with-registers-small",
    ],
)
def test_pretrained_model_and_its_export_match_pytorch(tmp_path, hub_id):
    model = load_model_or_skip(hub_id)
    image = mj.read_image(REPOSITORY_ROOT / "examples/astronaut.jpg")[:301, 40:]  # not square
    output = model(resize_to_model_input(image, model.spec.preprocessing)[None])
    export_torch(model.weights, tmp_path)
    if hub_id.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{hub_id}", pretrained=True).eval()
        preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        pixels = preprocess(Image.fromarray(image))[None]
    else:
        model_class = (
            transformers.AutoModelForImageClassification
            if model.spec.outputs
            else transformers.AutoModel
        )
        module = model_class.from_pretrained(hub_id)
        preprocess = transformers.AutoImageProcessor.from_pretrained(hub_id, backend="pil")
        pixels = preprocess(Image.fromarray(image), return_tensors="pt").pixel_values
    exported_module = library_configs.load_torch_model(tmp_path, has_head=bool(model.spec.outputs))
    for reference_module in (module, exported_module):
        with torch.no_grad():
            expected = reference_module(pixels)
        if model.spec.outputs:
            np.testing.assert_allclose(
                output.logits, getattr(expected, "logits", expected), atol=1e-4, rtol=0
            )
        else:
            np.testing.assert_allclose(output.embedding, expected.pooler_output, atol=1e-4, rtol=0)
