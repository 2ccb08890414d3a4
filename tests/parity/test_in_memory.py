"""Loading in-memory PyTorch modules and state dicts with `mj.load`."""

import argparse
import re

import numpy as np
import pytest
import timm
import torch
import transformers

import mivolo_jax as mj
from mivolo_jax.convert import torch_mivolo
from tests.support.assertions import assert_same_tree
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import make_random_crops
from tests.support.small_models import AGE_SCALE, make_volo_spec
from tests.support.torch_parity import assert_within_tolerance, randomize_parameters

pytestmark = pytest.mark.parity

# The published models of this width have 3 heads, so num_heads=4 must be read from the module.
VIT_ARGUMENTS = {"img_size": 32, "patch_size": 8, "embed_dim": 192, "depth": 2, "num_heads": 4}
BEIT_ARGUMENTS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
}
MODULE_BUILDERS = {
    "vit": lambda: timm.create_model("vit_base_patch16_224", **VIT_ARGUMENTS, num_classes=5),
    "resnet": lambda: timm.create_model("resnet50", layers=(1, 1, 1, 1), channels=(4, 8, 8, 16)),
    "beit": lambda: transformers.BeitForImageClassification(
        transformers.BeitConfig(
            **BEIT_ARGUMENTS, use_relative_position_bias=True, id2label={0: "cat", 1: "dog"}
        )
    ),
}


def build_random_mivolo():
    """Return a tiny PyTorch MiVOLO with random weights."""
    return randomize_parameters(torch_mivolo.build(make_volo_spec().architecture))


@pytest.mark.parametrize("model_name", MODULE_BUILDERS)
def test_module_loads_without_extra_arguments(model_name):
    module = randomize_parameters(MODULE_BUILDERS[model_name]())
    model = mj.load(torch.nn.DataParallel(module))
    assert_within_tolerance(mj.compare(model, module, count=2, dtypes=["float32"]))
    if model_name == "beit":
        assert model.spec.labels == ("cat", "dog")
    else:
        assert model.spec.preprocessing.mean == module.pretrained_cfg["mean"]


def test_timm_example_in_docs_runs():
    page = (REPOSITORY_ROOT / "docs/weights.md").read_text()
    example_code = re.search(r"```python\n(import timm.*?)```", page, re.DOTALL)[1]
    exec(example_code, {})


def test_module_with_unsupported_pooling_is_rejected():
    with pytest.raises(mj.UserError, match="The module is a variant with global_pool='max'"):
        mj.load(timm.create_model("resnet18", layers=(1, 1, 1, 1), global_pool="max"))


def test_in_memory_checkpoint_matches_saved_file(tmp_path):
    module = build_random_mivolo().bfloat16()
    checkpoint = {
        "state_dict": module.state_dict(),
        **AGE_SCALE,
        "min_age": torch.tensor(2.0),
    }
    checkpoint["args"] = argparse.Namespace(mean=[0.1, 0.2, 0.3], std=[0.5] * 3)
    torch.save(checkpoint, tmp_path / "a.pth.tar")
    actual = mj.load(checkpoint, heads=2)
    expected = mj.load(tmp_path / "a.pth.tar", heads=2)
    assert actual.spec == expected.spec
    assert (actual.spec.age_scale.min_age, actual.spec.preprocessing.mean) == (2, (0.1, 0.2, 0.3))
    assert_same_tree(actual.variables, expected.variables)


def test_modifying_module_does_not_change_loaded_model():
    module = build_random_mivolo()
    model = mj.load(module, age_scale=(1, 95, 48))  # minimum, maximum and average age
    assert_within_tolerance(mj.compare(model, module, count=2, dtypes=["float32"]))
    expected = model(make_random_crops(1)).logits
    for tensor in module.state_dict().values():
        tensor.zero_()
    np.testing.assert_array_equal(mj.Model(model.weights)(make_random_crops(1)).logits, expected)
    with pytest.raises(mj.UserError, match="meta device"):
        mj.load(module.to("meta"))
