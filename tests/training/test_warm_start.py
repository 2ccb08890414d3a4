"""Adapting a pretrained model's variables to the model that a run trains.

A two-view model takes a face crop and a body crop. Each passes through its own stem, the module
"fusion" merges them, and "trunk" holds all later layers.
"""

import logging

import jax
import numpy as np
import pytest

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.modules import get_abstract_variables
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference.model import Model
from mivolo_jax.spec import AgeScale
from mivolo_jax.training import model_spec, warm_start
from mivolo_jax.training.config import default_config
from tests.support.assertions import assert_same_tree
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_volo_spec


def adapt_weights(pretrained_weights, **model_options):
    """Return the spec and initial variables of a run that starts from `pretrained_weights`."""
    config = default_config()
    config.model.update(model_options)
    spec = model_spec.build_spec(config, pretrained_weights.spec, make_synthetic_dataset(16))
    variables = warm_start.make_initial_variables(
        spec, pretrained_weights, config.model.new_heads, seed=0
    )
    assert jax.tree.map(np.shape, variables) == jax.tree.map(np.shape, get_abstract_variables(spec))
    return spec, variables


@pytest.mark.slow
def test_two_view_model_starts_with_face_model_predictions_and_uses_body_input():
    pretrained_weights = make_random_weights(make_volo_spec(two_views=False))
    spec, variables = adapt_weights(pretrained_weights, two_views=True)
    assert (spec.views, spec.age_scale) == (("face", "body"), pretrained_weights.spec.age_scale)
    # Every pretrained module is copied unchanged, so merging them in has no effect.
    for collection, tree in pretrained_weights.variables.items():
        assert_same_tree(variables[collection], variables[collection] | tree)
    batch_stats = variables["batch_stats"]
    assert_same_tree(batch_stats["stem"], batch_stats["body_stem"])

    faces, bodies = make_random_crops(4), make_random_crops(4, seed_name="body")
    bodies[2:] = 0  # a black crop means that the body is missing
    model = Model(Weights(spec, variables))
    actual, expected = model.estimate(faces, bodies), Model(pretrained_weights).estimate(faces)
    np.testing.assert_allclose(actual["age"], expected["age"], atol=0.3)
    np.testing.assert_allclose(actual["gender"], expected["gender"], atol=0.01)

    # The hidden units 34 to 47 of the fusion MLP are initialized to copy body channels 2 to 15, so
    # that training can use the body from the first step.
    activations = model.activations(faces, bodies)
    body_features = activations["body_stem"][..., 2:]
    hidden_units = activations["fusion/mlp/hidden"][..., 34:48]
    assert np.corrcoef(body_features.ravel(), hidden_units.ravel())[0, 1] > 0.99


@pytest.mark.slow
def test_new_image_size_resizes_variables_and_new_heads_reinitializes_heads():
    pretrained_weights = make_random_weights(make_volo_spec())
    old_params = pretrained_weights.variables["params"]
    # "rows" is the table of relative row positions. A linear ramp must stay 0 at its centre, which
    # moves to index 7 when the table grows from 7 to 15 entries.
    old_params["fusion"]["rows"] = np.linspace(-1, 1, 7, dtype=np.float32)[:, None].repeat(16, 1)
    spec, variables = adapt_weights(pretrained_weights, image_size=64, new_heads=True)
    params = variables["params"]
    assert spec.age_scale == AgeScale(5, 80, 42.5)  # the age range of the synthetic data
    assert np.abs(params["trunk"]["head"]["kernel"]).max() < 0.01  # a new head is near zero
    assert params["fusion"]["rows"][7, 0] == pytest.approx(0, abs=1e-6)
    assert params["fusion"]["norm"]["scale"].mean() == pytest.approx(
        old_params["fusion"]["norm"]["scale"].mean(), abs=1e-5
    )
    assert_same_tree(params["trunk"]["block_1"], old_params["trunk"]["block_1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new_heads", "expected_message"),
    [(False, "Loaded all weights"), (True, "newly initialized modules: aux_head, head")],
)
def test_log_names_newly_initialized_modules(new_heads, expected_message, caplog):
    with caplog.at_level(logging.INFO, "mivolo_jax"):
        adapt_weights(make_random_weights(make_volo_spec()), new_heads=new_heads)
    assert expected_message in caplog.text
