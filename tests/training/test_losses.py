"""The training losses and their config options, compared with their formulas."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.spec import AgeScale, make_age_outputs
from mivolo_jax.training.config import default_config
from mivolo_jax.training.losses import compute_lds_weights
from mivolo_jax.training.tasks import make_task
from tests.support.small_models import make_volo_spec


def make_loss(**loss_options):
    """Return the loss of a model whose logits are (male, female, (age - 50) / 100)."""
    config = default_config()
    config.loss.update(lds=False, **loss_options)
    spec = dataclasses.replace(make_volo_spec(), outputs=make_age_outputs(AgeScale(0, 100, 50)))
    return make_task(config, spec, make_synthetic_dataset(16), validation_set=None).loss


def compute_loss_and_gradient(logits, age_range=(-1, -1), gender=-1, **loss_options):
    """Return one sample's loss and its gradient for `logits`. A label of -1 is missing."""
    loss = make_loss(gender_weight=1.0, **loss_options)
    batch = {"age": jnp.array([age_range], float), "gender": jnp.array([gender])}
    return jax.value_and_grad(lambda x: loss(x, batch)[0])(jnp.array([logits], float))


def test_lds_weights_are_inverse_square_root_of_smoothed_density():
    """LDS is label distribution smoothing. An age label is a range (minimum, maximum)."""
    ages = [(30, 30)] * 16 + [(60, 60)] * 4
    weights = compute_lds_weights(ages)
    assert weights[60] / weights[30] == pytest.approx(2)
    # Two years is one standard deviation of the kernel, where the density falls by exp(-0.5).
    assert weights[32] / weights[30] == pytest.approx(np.exp(0.5) ** 0.5)
    assert np.mean([weights[age] for age, _ in ages]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("loss_name", "ten_year_loss"),
    [("mse", 0.01), ("focal_mse", 0.01 * np.tanh(1)), ("huber", 0.075)],
)
def test_loss_is_zero_for_missing_labels_and_inside_age_ranges(loss_name, ten_year_loss):
    """The logits are 0, so the predicted age is 50 and both genders are equally probable."""
    loss = make_loss(age=loss_name)
    batch = {
        "age": jnp.array([[40, 40], [-1, -1], [45, 59], [60, 69], [-1, -1]], float),
        "gender": jnp.array([-1, 1, -1, -1, -1]),
    }
    default_gender_weight = 0.03
    expected = [ten_year_loss, default_gender_weight * np.log(2), 0, ten_year_loss, 0]
    np.testing.assert_allclose(loss(jnp.zeros((5, 3)), batch), expected, rtol=1e-5)
    gradients = jax.grad(lambda x: loss(x, batch).sum())(jnp.zeros((5, 3)))
    assert not gradients[4].any()  # the last sample has no labels


@pytest.mark.slow
@pytest.mark.parametrize(("inset", "error_years"), [(0, 0), (0.5, 3), (1, 8)])
def test_range_inset_shrinks_age_range(inset, error_years):
    """The predicted age is 52. The insets give the ranges 50 to 70, 55 to 65, and exactly 60."""
    loss, _ = compute_loss_and_gradient([0, 0, 0.02], (50, 70), range_inset=inset)
    assert loss == pytest.approx((error_years / 100) ** 2, abs=1e-8)


@pytest.mark.parametrize(
    ("age_logit", "expected_loss", "expected_gradient"), [(0.02, 0.08, -1), (0.15, 0, 0)]
)
def test_mae_has_gradient_only_outside_age_range(age_logit, expected_loss, expected_gradient):
    """The predicted ages are 52, which is below the range, and 65, which is inside it."""
    loss, gradient = compute_loss_and_gradient([0, 0, age_logit], (60, 69), age="mae")
    assert (loss, gradient[0, 2]) == pytest.approx((expected_loss, expected_gradient))


def test_label_smoothing_mixes_in_uniform_distribution():
    """The predicted probabilities are (0.75, 0.25), and the smoothed target is (0.9, 0.1)."""
    loss, _ = compute_loss_and_gradient([np.log(3), 0, 0], gender=0, label_smoothing=0.2)
    assert loss == pytest.approx(-0.9 * np.log(0.75) - 0.1 * np.log(0.25))
