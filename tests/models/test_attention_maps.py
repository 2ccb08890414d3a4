"""Applying a recorded attention map to its layer's values must reproduce the layer's output.

`tiny_model` is a MiVOLO model with random weights. Its module "fusion" applies cross-attention
between the face and body features, and "trunk" holds the later layers.
"""

import runpy
import sys

import jax
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference.model import Model
from mivolo_jax.models import ops
from tests.support.assertions import compute_relative_error
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec


@pytest.fixture(scope="module")
def activations(tiny_model):
    """The output of every layer by module path, and the attention maps at "PATH/map"."""
    faces, bodies = make_random_crops(2), make_random_crops(2, seed_name="body")
    return tiny_model.activations(faces, bodies, attention=True)


def assert_output_projection_matches(params, weighted_values, expected):
    """Assert that the layer "out" in `params` maps `weighted_values` to `expected`."""
    projection = params["out"]
    actual = weighted_values.reshape(expected.shape) @ projection["kernel"] + projection["bias"]
    assert compute_relative_error(actual, expected) < 1e-5


def assert_map_reproduces_self_attention(params, activations, module_path):
    weights = activations[f"{module_path}/map"]
    batch_size, head_count, _, token_count = weights.shape
    values = activations[f"{module_path}/v"].reshape(batch_size, token_count, head_count, -1)
    weighted_values = np.einsum("bnts,bsnd->btnd", weights, values)
    assert_output_projection_matches(params, weighted_values, activations[module_path])


@pytest.mark.slow
def test_transformer_map_reproduces_output(tiny_model, activations):
    params = tiny_model.variables["params"]["trunk"]["block_0"]["attention"]
    assert_map_reproduces_self_attention(params, activations, "trunk/block_0/attention")


def test_beit_map_includes_relative_bias():
    model = Model(make_random_weights(make_beit_spec()))
    images = make_random_crops(2, model.spec.preprocessing.size)
    activations = model.activations(images, attention=True)
    params = model.variables["params"]["block_0"]["attention"]
    assert_map_reproduces_self_attention(params, activations, "block_0/attention")


def test_outlooker_map_reproduces_output(tiny_model, activations):
    module_path = "trunk/outlooker_0/attention"
    params = tiny_model.variables["params"]["trunk"]["outlooker_0"]["attention"]
    weights, values = activations[f"{module_path}/map"], activations[f"{module_path}/v"]
    head_count = weights.shape[3]
    values = values.reshape(*values.shape[:3], head_count, -1)
    weighted_values = ops.mix_windows(weights, values, np.float32)
    assert_output_projection_matches(params, weighted_values, activations[module_path])


def test_class_attention_map_reproduces_output(tiny_model, activations):
    module_path = "trunk/class_block_1"
    params = tiny_model.variables["params"]["trunk"]["class_block_1"]["attention"]
    weights = activations[f"{module_path}/attention/map"]
    batch_size, head_count, token_count = weights.shape
    values = activations[f"{module_path}/norm1"] @ params["v"]
    values = values.reshape(batch_size, token_count, head_count, -1)
    weighted_values = np.einsum("bnt,btnd->bnd", weights, values)
    assert_output_projection_matches(
        params, weighted_values, activations[f"{module_path}/attention"]
    )


def test_fusion_maps_reproduce_norm_output(tiny_model, activations):
    weighted_values = []
    for query_view, key_view in (("face", "body"), ("body", "face")):
        weights = activations[f"fusion/{query_view}_map"]
        values = activations[f"fusion/{key_view}_v"]
        weighted_values.append(np.einsum("bhwyx,byxc->bhwc", weights, values))
    norm_params = tiny_model.variables["params"]["fusion"]["norm"]
    standardized = jax.nn.standardize(np.concatenate(weighted_values, -1), (1, 2, 3), epsilon=1e-5)
    actual = standardized * norm_params["scale"] + norm_params["bias"]
    assert compute_relative_error(actual, activations["fusion/norm"]) < 1e-5


def test_maps_are_returned_only_when_requested(tiny_model):
    faces = make_random_crops(1)
    assert list(tiny_model.activations(faces, names=["fusion/body_map"])) == ["fusion/body_map"]
    assert not any(name.endswith("map") for name in tiny_model.activations(faces))


def test_attention_example_writes_heat_map(tmp_path, tiny_model_directory, monkeypatch):
    output_path = tmp_path / "heat_map.png"
    monkeypatch.setattr(sys, "argv", ["attention.py", str(output_path), str(tiny_model_directory)])
    script_globals = runpy.run_path(str(REPOSITORY_ROOT / "examples/attention.py"))
    assert script_globals["heatmap"].sum() == pytest.approx(
        script_globals["token_weights"].sum(), rel=1e-4
    )
    assert mj.read_image(output_path).shape == (430, 800, 3)
