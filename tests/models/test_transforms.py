"""With the default settings, every model gives correct values under every JAX transform."""

import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.models import ops
from mivolo_jax.models.platforms import cudnn
from tests.support.assertions import assert_same_tree, compute_relative_error
from tests.support.commands import start_python, wait_for_exit
from tests.support.random_images import make_random_crops
from tests.support.small_models import (
    make_beit_spec,
    make_resnet_spec,
    make_vgg_spec,
    make_volo_spec,
)

SPECS = {
    "mivolo": make_volo_spec(size=16),
    "beit": make_beit_spec(outputs=2),
    "resnet": make_resnet_spec(),
    "vgg": make_vgg_spec(),
}


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_model_function(model_name, dtype="float32"):
    """Return the model as a function from floats [B, size, size, 3] to [B], and an input for it."""
    spec = SPECS[model_name]
    model = mj.Model(make_random_weights(spec), dtype)

    def apply_model(x):
        # MiVOLO's second input is the flipped image.
        inputs = [x, x[:, ::-1]] if len(spec.views) == 2 else [x]
        # The sine gives the ReLU networks a nonzero second derivative.
        return jnp.sin(model.module.apply(model.variables, *inputs).embedding).sum(1)

    size = spec.preprocessing.size
    return apply_model, sample_normal(4, size, size, 3)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", SPECS)
def test_grad_jvp_vmap_scan_and_hessian_agree(model_name):
    function, x = make_model_function(model_name)
    # Two random directions in the input space.
    u, v = sample_normal(*x.shape, seed=1), sample_normal(*x.shape, seed=2)

    def apply_to_sample(sample):
        return function(sample[None])[0]

    @jax.jit
    def apply_transforms(x):
        per_sample_gradients = jax.vmap(jax.grad(jax.checkpoint(apply_to_sample)))(x)
        _, scanned_values = jax.lax.scan(lambda _, sample: (None, apply_to_sample(sample)), None, x)
        return jax.jvp(function, [x], [u]), per_sample_gradients, scanned_values

    (value, tangent), per_sample_gradients, scanned_values = apply_transforms(x)
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(x)
    assert compute_relative_error(tangent, (gradient * u).sum((1, 2, 3))) < 1e-4
    assert compute_relative_error(per_sample_gradients, gradient) < 1e-5
    assert compute_relative_error(scanned_values, value) < 1e-5

    # Compare the second derivative along u and v with a central difference in float64.
    def evaluate_in_plane(t):
        return function(x + t[0] * u + t[1] * v).sum()

    hessian = jax.jit(jax.hessian(evaluate_in_plane))(jnp.zeros(2))
    step_size = 1e-8  # small enough that no ReLU input changes sign
    with jax.enable_x64():
        float64_function, _ = make_model_function(model_name, "float64")

        @jax.jit
        def differentiate_along_v(t):
            _, tangent = jax.jvp(float64_function, [x + t * u.astype(float)], [v.astype(float)])
            return tangent.sum()

        expected = (differentiate_along_v(step_size) - differentiate_along_v(-step_size)) / (
            2 * step_size
        )
    assert hessian[0, 1] == pytest.approx(float(expected), rel=2e-3)


@pytest.mark.slow
def test_gradients_match_under_meshes_and_shard_map():
    script = """
import jax
from jax.sharding import AxisType, PartitionSpec as P
from tests.models.test_transforms import SPECS, make_model_function
from tests.support.assertions import compute_relative_error

cases = [(model_name, "float32") for model_name in SPECS] + [("beit", "bfloat16")]
for model_name, dtype in cases:
    function, x = make_model_function(model_name, dtype)
    compute_gradient = jax.grad(lambda x: function(x).sum())
    expected = jax.jit(compute_gradient)(x)
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))):
            actual = jax.jit(compute_gradient)(jax.device_put(x, P("batch")))
            print(compute_relative_error(actual, expected))
    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        mapped = jax.shard_map(compute_gradient, in_specs=P("batch"), out_specs=P("batch"))
        actual = jax.jit(mapped)(jax.device_put(x, P("batch")))
        print(compute_relative_error(actual, expected))
"""
    output = wait_for_exit(start_python("-c", script, device_count=2))
    errors = [float(line) for line in output.split()]
    assert len(errors) == 15  # 3 sharding methods for each of 4 float32 cases and 1 bfloat16 case
    float32_errors, bfloat16_errors = errors[:12], errors[12:]
    assert max(float32_errors) < 1e-5
    assert max(bfloat16_errors) < 1e-2


@pytest.mark.slow
def test_bfloat16_outlooker_works_as_scan_body():
    layer = mj.Outlooker(heads=2, dtype=jnp.bfloat16)
    x = jnp.asarray(sample_normal(1, 5, 4, 8), jnp.bfloat16)
    apply_layer = functools.partial(layer.apply, jax.jit(layer.init)(jax.random.key(0), x))
    actual, _ = jax.lax.scan(lambda x, _: (apply_layer(x), None), x, length=2)
    expected = jax.jit(lambda x: apply_layer(apply_layer(x)))(x)
    assert actual.dtype == jnp.bfloat16
    assert compute_relative_error(actual, expected) < 1e-2


@pytest.fixture
def fake_cudnn(monkeypatch):
    """Replace cuDNN with a fake that, like cuDNN, supports only reverse-mode differentiation.

    The fake adds 100 to its result, so that a test can detect whether it was called.
    """
    xla_attention = jax.nn.dot_product_attention

    def fake_cudnn_attention(q, k, v, bias, scale, implementation):
        attend = jax.custom_vjp(lambda *inputs: xla_attention(*inputs, scale=scale) + 100)
        attend.defvjp(
            lambda *inputs: (attend(*inputs), inputs),
            lambda inputs, cotangent: jax.tree.map(jnp.zeros_like, inputs),
        )
        return attend(q, k, v, bias)

    monkeypatch.setattr(jax.nn, "dot_product_attention", fake_cudnn_attention)
    monkeypatch.setattr(cudnn, "get_compute_capability", lambda: 9.0)


@pytest.mark.slow
def test_transforms_do_not_call_cudnn(fake_cudnn):
    q, bias = sample_normal(3, 1, 7, 2, 8), sample_normal(2, 7, 7, seed=1)

    def attend(bias, q):
        return ops.attend(q, q, q, bias, 0.31, jnp.bfloat16)

    def compute_loss(bias, q):
        return jnp.square(attend(bias, q)).sum()

    def apply_transforms():
        per_sample_gradients = jax.vmap(jax.grad(compute_loss), (None, 0))(bias, q)
        _, tangent = jax.jvp(lambda bias: attend(bias, q[0]), [bias], [bias])
        return per_sample_gradients, tangent, jax.vmap(attend, (None, 0))(bias, q)

    with ops.target("portable"):  # selects the reference implementations
        expected = apply_transforms()
    with ops.target("cuda"):
        assert attend(bias, q[0]).min() > 50  # an untransformed call does use cuDNN
        assert_same_tree(apply_transforms(), expected)


def test_lowering_platform_selects_implementation(fake_cudnn):
    function, x = make_model_function("mivolo", "bfloat16")
    traced = jax.jit(function).trace(x)
    programs = {
        platform: traced.lower(lowering_platforms=(platform,)).as_text()
        for platform in ("cpu", "cuda", "tpu")
    }

    def has_bfloat16_convolution(program):
        return any("convolution" in line and "xbf16" in line for line in program.splitlines())

    def calls_fake_cudnn(program):
        return "1.000000e+02" in program  # the constant that `fake_cudnn` adds

    for platform, program in programs.items():
        assert has_bfloat16_convolution(program) == (platform != "cpu"), platform
        assert calls_fake_cudnn(program) == (platform == "cuda"), platform


def test_xla_accepts_gpu_compiler_options():
    """The CPU compiler parses the same options, and rejects one that XLA has renamed."""
    device = types.SimpleNamespace(device_kind="NVIDIA H100")

    def double(x):
        assert ops.target.value == "cuda"
        return 2 * x

    assert ops.jit_for(double, device)(3.0) == 6


@pytest.mark.slow
def test_model_is_picklable_pytree(tiny_model):
    faces = make_random_crops(2)
    expected = tiny_model(faces, bodies=None).logits
    assert len(jax.tree.leaves(tiny_model)) == len(jax.tree.leaves(tiny_model.variables))
    unpickled_model = pickle.loads(pickle.dumps(tiny_model))
    np.testing.assert_array_equal(unpickled_model(faces, bodies=None).logits, expected)
    averaged_model = jax.tree.map(lambda a, b: (a + b) / 2, tiny_model, unpickled_model)
    for actual in (
        jax.jit(lambda: averaged_model(faces, bodies=None).logits)(),
        jax.jit(lambda model, x: model(x, bodies=None).logits)(averaged_model, faces),
        averaged_model(faces, bodies=None).logits,  # fails if the calls above leaked a tracer
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_estimate_matches_estimator_and_is_differentiable(tiny_model):
    faces, bodies = make_random_crops(2), make_random_crops(2, seed_name="body")
    people = mj.Estimator(tiny_model).from_crops(list(faces), list(bodies))
    expected_ages = [person.age for person in people]
    expected_probabilities = [person.gender_probability for person in people]
    for actual in (
        tiny_model.estimate(faces, bodies),
        tiny_model.estimate(faces / 127.5 - 1, bodies=bodies, pixel_range=(-1, 1)),
    ):
        assert actual["age"].tolist() == pytest.approx(expected_ages, abs=1e-3)
        assert actual["gender"].max(1).tolist() == pytest.approx(expected_probabilities)
    with pytest.raises(mj.UserError, match="pixel_range"):
        tiny_model.estimate(faces / 255)

    def sum_ages(model, brightness):
        return model.estimate(faces / 255 * brightness, pixel_range=(0, 1))["age"].sum()

    model_gradient, brightness_gradient = jax.grad(sum_ages, argnums=(0, 1))(tiny_model, 0.8)
    finite_difference = float(sum_ages(tiny_model, 0.802) - sum_ages(tiny_model, 0.798)) / 0.004
    assert float(brightness_gradient) == pytest.approx(finite_difference, rel=0.05)
    bias_gradient = model_gradient.variables["params"]["trunk"]["head"]["bias"]
    # The logits are (male, female, age). There are two faces, and the age range is 94 years.
    assert bias_gradient.tolist() == [0, 0, 2 * 94]
