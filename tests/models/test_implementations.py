"""Compare each optimized implementation with a direct transcription of its paper's formula."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mivolo_jax import OutlookAttention, Outlooker
from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.models import ops
from mivolo_jax.models.layers import Mlp
from mivolo_jax.models.mivolo import Fusion
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.models.volo import ClassAttention
from tests.support.assertions import compute_relative_error
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec, make_volo_spec

BFLOAT16_TOLERANCE = 2e-2  # the per-layer tolerance of `mivolo compare`


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_random_params(module, *inputs):
    """Return random values for all parameters, including those that `init` sets to 0 or 1."""
    shapes, treedef = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), *inputs))
    leaves = [0.3 * sample_normal(*x.shape, seed=i) for i, x in enumerate(shapes)]
    return treedef.unflatten(leaves)["params"]


def make_apply_function(module):
    return lambda params, *inputs: module.apply({"params": params}, *inputs)


def assert_same_value_and_gradients(
    optimized_function, reference_function, *arguments, platforms=(None,), tolerance=1e-5
):
    """Assert that two functions have equal values, and equal gradients for all `arguments`.

    `optimized_function` runs with and without custom VJPs, for each `ops.target` value in
    `platforms`. None selects the implementations of the default device.
    """

    def compute_value_and_gradients(function):
        value, pullback = jax.vjp(function, *arguments)
        return jax.tree.leaves((value, pullback(sample_normal(*value.shape, seed=9))))

    expected_leaves = jax.jit(lambda: compute_value_and_gradients(reference_function))()
    for use_custom_vjp, platform in itertools.product((False, True), platforms):
        with ops.own_gradients(use_custom_vjp), ops.target(platform):
            actual_leaves = jax.jit(lambda: compute_value_and_gradients(optimized_function))()
        for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
            assert compute_relative_error(actual, expected) < tolerance


def apply_dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)


def apply_reference_mlp(params, x):
    hidden = jax.nn.gelu(apply_dense(params["hidden"], x), approximate=False)
    return apply_dense(params["out"], hidden)


def apply_reference_outlook_attention(params, x, head_count):
    batch_size, height, width, channels = x.shape
    values = jnp.pad(apply_dense(params["v"], x), [(0, 0), (1, 2), (1, 2), (0, 0)])
    y = jnp.zeros_like(values)
    for i in range(0, height, 2):
        for j in range(0, width, 2):
            logits = apply_dense(params["weights"], x[:, i : i + 2, j : j + 2].mean((1, 2)))
            logits = logits.reshape(batch_size, head_count, 9, 9) / np.sqrt(channels / head_count)
            window = values[:, i : i + 3, j : j + 3].reshape(batch_size, 9, head_count, -1)
            weighted_window = jnp.einsum("bnpq,bqnd->bpnd", jax.nn.softmax(logits), window)
            y = y.at[:, i : i + 3, j : j + 3].add(
                weighted_window.reshape(batch_size, 3, 3, channels)
            )
    return apply_dense(params["out"], y[:, 1 : height + 1, 1 : width + 1])


def apply_reference_fusion(params, face, body):
    batch_size, height, width, channels = face.shape
    y, x = np.divmod(np.arange(height * width), width)
    position_embeddings = (
        params["rows"][y[None] - y[:, None] + height - 1]
        + params["columns"][x[None] - x[:, None] + width - 1]
    )
    tokens = {
        "face": face.reshape(batch_size, -1, channels),
        "body": body.reshape(batch_size, -1, channels),
    }
    attention_outputs = []
    for query_view, key_view in (("face", "body"), ("body", "face")):
        q = apply_dense(params[f"{query_view}_q"], tokens[query_view])
        k = apply_dense(params[f"{key_view}_k"], tokens[key_view])
        v = apply_dense(params[f"{key_view}_v"], tokens[key_view])
        logits = q @ k.swapaxes(1, 2) / np.sqrt(channels)
        logits += jnp.einsum("btc,tsc->bts", q, position_embeddings)
        attention_outputs.append((jax.nn.softmax(logits) @ v).reshape(face.shape))
    standardized = jax.nn.standardize(
        jnp.concatenate(attention_outputs, -1), (1, 2, 3), epsilon=1e-5
    )
    normalized = standardized * params["norm"]["scale"] + params["norm"]["bias"]
    return apply_reference_mlp(params["mlp"], normalized)


@pytest.mark.slow
@pytest.mark.parametrize("grid_shape", [(4, 4), (5, 3), (1, 2)])
def test_outlook_attention_matches_reference(grid_shape):
    module, x = OutlookAttention(heads=2), sample_normal(2, *grid_shape, 8)
    assert_same_value_and_gradients(
        make_apply_function(module),
        functools.partial(apply_reference_outlook_attention, head_count=2),
        make_random_params(module, x),
        x,
        platforms=(None, "cuda") if grid_shape == (5, 3) else (None,),
    )


def test_fusion_matches_reference():
    views = sample_normal(2, 3, 4, 8), sample_normal(2, 3, 4, 8, seed=1)
    params = jax.tree.map(jnp.asarray, make_random_params(Fusion(), *views))
    assert_same_value_and_gradients(
        make_apply_function(Fusion()), apply_reference_fusion, params, *views
    )


@pytest.mark.slow
def test_fusion_at_cudnn_head_limit_passes_positions_as_bias(emulated_gpu_calls):
    # 256 channels is cuDNN's maximum head size, so no position channels can be appended.
    views = sample_normal(2, 3, 4, 256), sample_normal(2, 3, 4, 256, seed=1)
    params = jax.tree.map(lambda x: jnp.asarray(x / 5), make_random_params(Fusion(), *views))
    assert_same_value_and_gradients(
        make_apply_function(Fusion(jnp.bfloat16)),
        apply_reference_fusion,
        params,
        *views,
        platforms=["cuda"],
        tolerance=BFLOAT16_TOLERANCE,
    )
    # Each call is (query shape, bias shape). The 3 x 4 grid has 12 tokens, in one head.
    assert set(emulated_gpu_calls) == {((12, 1, 256), (2, 1, 12, 12))}


@pytest.mark.parametrize("axis_count", [1, 3])
def test_layer_norm_matches_reference(axis_count):
    def apply_reference(x, scale, bias):
        return jax.nn.standardize(x, tuple(range(-axis_count, 0)), epsilon=0.1) * scale + bias

    x = sample_normal(2, 3, 4, 8) + 1
    scale = sample_normal(*x.shape[-axis_count:], seed=1)
    bias = sample_normal(*x.shape[-axis_count:], seed=2)
    optimized_function = functools.partial(ops.layer_norm, epsilon=0.1)
    assert_same_value_and_gradients(optimized_function, apply_reference, x, scale, bias)


def test_patch_projection_matches_reference():
    # A 5 x 6 grid has 2 x 3 patches of size 2, and its last row is dropped.
    def apply_reference(x, kernel, bias):
        return jnp.einsum("bhiwjc,ijco->bhwo", x[:, :4].reshape(2, 2, 2, 3, 2, 8), kernel) + bias

    inputs = sample_normal(2, 5, 6, 8), sample_normal(2, 2, 8, 3), sample_normal(3)
    optimized_function = functools.partial(ops.project_patches, dtype=jnp.float32)
    assert_same_value_and_gradients(
        optimized_function, apply_reference, *inputs, platforms=("cpu", "cuda")
    )


def test_cuda_mlp_accumulates_gradients_in_float32():
    # A gradient that was summed over 20,000 tokens in bfloat16 would exceed the tolerance.
    module, x = Mlp(hidden_width=16, features=8, dtype=jnp.bfloat16), sample_normal(4, 5000, 8)
    assert_same_value_and_gradients(
        make_apply_function(module),
        apply_reference_mlp,
        make_random_params(module, x),
        x,
        platforms=["cuda"],
        tolerance=BFLOAT16_TOLERANCE,
    )


@pytest.mark.parametrize(
    ("tile_size", "grid_shape"), [(2, (5, 4)), (4, (8, 4)), (4, (9, 7)), (4, (1, 2))]
)
def test_winograd_matches_direct_convolution(tile_size, grid_shape):
    x, kernel = sample_normal(2, *grid_shape, 128), sample_normal(3, 3, 128, 130)
    stride = 1
    prepared_kernel = ops.prepare_kernel(kernel, stride, tile_size, jnp.float32, "cpu")
    # This shape shows that the kernel was transformed, which requires at least 128 channels.
    assert prepared_kernel.shape == ((tile_size + 2) ** 2, 128, 130)
    actual = ops.convolve(x, prepared_kernel, stride, jnp.float32)
    expected = ops.convolve(x, kernel, stride, jnp.float32)
    assert compute_relative_error(actual, expected) < 1e-5


def test_class_attention_matches_reference():
    def apply_reference(params, class_token, patches, scale, bias):
        x = jnp.concatenate([class_token[:, None], patches * scale + bias], 1)
        projections = apply_dense(params["q"], x[:, :1]), x @ params["k"], x @ params["v"]
        q, k, v = (projection.reshape(2, -1, 2, 4) for projection in projections)
        return apply_dense(params["out"], jax.nn.dot_product_attention(q, k, v).reshape(2, 1, 8))

    module = ClassAttention(heads=2)
    shapes = [(2, 8), (2, 4, 8), (8,), (8,)]  # class token, patches, scale, bias
    inputs = [sample_normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_same_value_and_gradients(
        make_apply_function(module), apply_reference, make_random_params(module, *inputs), *inputs
    )


@pytest.mark.parametrize(
    ("kernel_size", "stride", "height"),
    [(7, 2, 12), (7, 2, 9), (3, 1, 5), (3, 2, 8), (1, 1, 4), (1, 2, 5)],
)
def test_convolution_matches_reference(kernel_size, stride, height):
    def apply_reference(x, kernel):
        padding = (kernel_size // 2, kernel_size // 2)
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            [padding, padding],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    assert_same_value_and_gradients(
        lambda x, kernel: ops.convolve(x, kernel, stride, jnp.float32),
        apply_reference,
        sample_normal(6, height, height + 2, 3),
        sample_normal(kernel_size, kernel_size, 3, 4),
    )


@pytest.mark.parametrize(
    ("token_count", "head_dim", "value_dim", "use_bias"), [(5, 8, 8, True), (6, 13, 4, False)]
)
def test_cudnn_padding_preserves_result(token_count, head_dim, value_dim, use_bias, monkeypatch):
    """cuDNN needs padded inputs. It is replaced here by XLA's attention in float32."""
    xla_attention = jax.nn.dot_product_attention
    calls = []

    def fake_cudnn_attention(q, k, v, bias, scale, implementation):
        is_padded = q.shape[-1] % 8 == 0 and q.shape[1] % 2 == 0  # head size and token count
        calls.append((implementation, is_padded, q.dtype))
        inputs = jax.tree.map(lambda x: x.astype(jnp.float32), (q, k, v, bias))
        return xla_attention(*inputs, scale=scale)

    def sample_bfloat16_values(*shape, seed):
        return jnp.asarray(sample_normal(*shape, seed=seed), jnp.bfloat16).astype(jnp.float32)

    monkeypatch.setattr(jax.nn, "dot_product_attention", fake_cudnn_attention)
    monkeypatch.setattr(cudnn, "get_compute_capability", lambda: 9.0)
    q = sample_bfloat16_values(2, token_count, 2, head_dim, seed=0)
    k = sample_bfloat16_values(2, token_count, 2, head_dim, seed=1)
    v = sample_bfloat16_values(2, token_count, 2, value_dim, seed=2)
    bias = sample_bfloat16_values(2, token_count, token_count, seed=3) if use_bias else None
    with ops.target("cuda"), ops.own_gradients(True):
        actual = ops.attend(q, k, v, bias, 0.3, jnp.bfloat16)
    assert calls == [("cudnn", True, jnp.bfloat16)]
    expected = ops.attend(q, k, v, bias, 0.3, jnp.float32)
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", [make_volo_spec(), make_beit_spec(outputs=2)], ids=["mivolo", "beit"]
)
def test_bfloat16_gradients_approximate_float32(spec, strict_promotion, emulated_gpu_calls):
    variables = make_random_weights(spec).variables
    inputs = [make_random_crops(4, seed_name=view) for view in spec.views]

    def compute_flat_gradient(dtype, platform):
        module = build_module(spec, dtype)

        def compute_loss(params):
            output, _ = module.apply(
                variables | {"params": params}, *inputs, train=True, mutable=True
            )
            return output.logits.sum()

        with ops.own_gradients(True), ops.target(platform):
            gradients = jax.jit(jax.grad(compute_loss))(variables["params"])
        return np.concatenate([x.ravel() for x in jax.tree.leaves(gradients)])

    expected = compute_flat_gradient(jnp.float32, "cpu")
    for platform in ("cpu", "cuda"):
        actual = compute_flat_gradient(jnp.bfloat16, platform)
        # The lower bound verifies that bfloat16 was actually used.
        assert 1e-4 < compute_relative_error(actual, expected) < 0.1


@pytest.mark.slow
def test_module_accepts_vmap_and_normalized_floats(tiny_model):
    faces, bodies = make_random_crops(3), make_random_crops(3, seed_name="body")
    mean, std = tiny_model.spec.preprocessing.mean, tiny_model.spec.preprocessing.std
    # Each sample becomes a batch of size 1.
    z_scores = [((x / 255 - mean) / std).astype(np.float32)[:, None] for x in (faces, bodies)]
    apply_per_sample = jax.vmap(tiny_model.module.apply, in_axes=(None, 0, 0))
    output = jax.jit(apply_per_sample)(tiny_model.variables, *z_scores)
    np.testing.assert_allclose(output.logits[:, 0], tiny_model(faces, bodies).logits, atol=1e-5)


def test_outlooker_preserves_shape_and_validates_head_count():
    x = jnp.zeros((2, 7, 5, 12), jnp.bfloat16)
    module = Outlooker(heads=3, dtype=jnp.bfloat16)
    output, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), x)
    assert output.shape == x.shape
    with pytest.raises(ValueError, match="12 channels of x cannot be split into 5 heads"):
        jax.eval_shape(Outlooker(heads=5).init, jax.random.key(0), x)


@pytest.mark.slow
@pytest.mark.parametrize("rate_name", ["dropout", "drop_path"])
def test_dropout_and_stochastic_depth_apply_only_in_training(tiny_model, rate_name):
    inputs = make_random_crops(8), make_random_crops(8, seed_name="body")
    module = build_module(tiny_model.spec, **{rate_name: 0.5})

    @jax.jit
    def compute_training_logits(seed):
        rngs = {"dropout": jax.random.key(seed)}
        output, _ = module.apply(tiny_model.variables, *inputs, train=True, mutable=True, rngs=rngs)
        return output.logits

    assert not np.allclose(compute_training_logits(0), compute_training_logits(1))
    inference_logits = jax.jit(module.apply)(tiny_model.variables, *inputs).logits
    np.testing.assert_allclose(inference_logits, tiny_model(*inputs).logits, atol=1e-5)
