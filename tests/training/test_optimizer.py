"""The learning-rate schedule and the optimizer's options, compared with their formulas."""

import jax
import numpy as np
import optax
import pytest

from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.training.config import default_config
from mivolo_jax.training.config.loading import load_config
from mivolo_jax.training.optimizer import make_optimizer, make_schedule
from tests.support.files import REPOSITORY_ROOT
from tests.support.small_models import make_beit_spec, make_volo_spec

SPEC = make_beit_spec(outputs=2)
PARAMS = make_random_weights(SPEC, seed=0).variables["params"]
GRADIENTS = make_random_weights(SPEC, seed=1).variables["params"]


def compute_first_update(**optimizer_options):
    """Return the optimizer's first update for GRADIENTS, at a learning rate of 1."""
    config = default_config().optimizer
    config.update(weight_decay=0, **optimizer_options)
    optimizer = make_optimizer(config, optax.constant_schedule(1.0), SPEC)
    updates, _ = jax.jit(optimizer.update)(GRADIENTS, optimizer.init(PARAMS), PARAMS)
    return updates


def estimate_rate_multipliers(update):
    """Return each module's learning rate multiplier, which equals the size of Adam's first step."""
    return {
        name: float(np.median(np.abs(jax.tree.leaves(tree)[0]))) for name, tree in update.items()
    }


@pytest.mark.slow
def test_paper_schedule_and_weight_decay_mask():
    config = load_config(str(REPOSITORY_ROOT / "configs/volo_face_imdb.py")).optimizer
    schedule = make_schedule(config, step_count=2200)
    # The steps are the start, the end of the warm-up, the middle of the cosine decay, and the end.
    rates = [float(schedule(step)) for step in (0, 250, 1225, 2200)]
    assert rates == pytest.approx([1e-6, 1.5e-5, 7.5e-6, 0], abs=1e-11)

    params = make_random_weights(make_volo_spec()).variables["params"]
    optimizer = make_optimizer(config, schedule, make_volo_spec())
    zero_gradients = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zero_gradients, optimizer.init(params), params)
    decayed_paths = [path for path, update in jax.tree.leaves_with_path(updates) if update.any()]
    # "filter" is a convolution kernel, and "k" and "v" are class attention's key and value kernels.
    assert {path[-1].key for path in decayed_paths} == {"kernel", "filter", "k", "v"}


def test_head_rate_scales_only_head_updates():
    multipliers = estimate_rate_multipliers(compute_first_update(head_rate=7))
    assert multipliers == pytest.approx(dict.fromkeys(multipliers, 1) | {"head": 7}, rel=1e-3)


def test_layer_decay_scales_updates_by_depth():
    assert estimate_rate_multipliers(compute_first_update(layer_decay=0.5)) == pytest.approx(
        {"head": 1, "norm": 1, "patches": 0.125, "class_token": 0.125}
        | {"block_1": 0.5, "relative_bias_1": 0.5, "block_0": 0.25, "relative_bias_0": 0.25},
        rel=1e-3,
    )


def test_muon_orthogonalises_matrix_updates_and_head_uses_adam():
    updates = compute_first_update(name="muon")
    gradient = GRADIENTS["block_0"]["mlp"]["hidden"]["kernel"]
    left_vectors, _, right_vectors = np.linalg.svd(gradient, full_matrices=False)
    update = np.asarray(updates["block_0"]["mlp"]["hidden"]["kernel"])
    # The orthogonalised gradient has rank 32, so its norm is sqrt(32).
    orthogonalised_gradient = left_vectors @ right_vectors
    cosine_similarity = np.vdot(update, -orthogonalised_gradient) / np.linalg.norm(update) / 32**0.5
    assert cosine_similarity > 0.97
    assert update.std() == pytest.approx(0.2, rel=0.2)  # Muon's `consistent_rms`
    # All elements of Adam's first update have the same magnitude.
    assert np.ptp(np.abs(updates["head"]["kernel"])) < 1e-3
