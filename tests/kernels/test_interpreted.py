"""Each kernel and gradient against its float32 reference, in Triton's interpreter.

The interpreter's outputs start as NaN, between guard regions that detect out-of-bounds access.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mivolo_jax.inference.implementation import list_operation_calls
from mivolo_jax.models.fused import operations
from mivolo_jax.models.fused.choices import XLA, KernelChoices
from mivolo_jax.models.fused.dispatch import OperationCall
from mivolo_jax.models.platforms.triton import launch
from mivolo_jax.spec import Preprocessing, Spec, variant
from mivolo_jax.tuning import candidates

pytestmark = pytest.mark.kernels

ERROR_LIMITS = {jnp.float32: 2e-5, jnp.float16: 2e-3}
INFERENCE_KERNELS = {
    *("pixel_convolution", "convolution", "grid_attention", "outlook_projection"),
    *("outlook_attention", "attention", "residual_norm", "norm_linear", "linear_residual", "mlp"),
}
TRAINING_KERNELS = {
    *("pixel_convolution", "convolution", "batch_norm", "outlook_attention", "attention"),
    *("residual_norm", "linear_residual", "mlp"),
}
BEIT_KERNELS = {"attention", "residual_norm", "linear_residual"}


def make_spec(name, size):
    fields = {"outlookers": 1, "stages": (1,), "two_views": True}
    if name.startswith("beit"):
        fields = {"layers": 1}
    return Spec(variant(name, image_size=size, outputs=3, **fields), Preprocessing(size))


def make_call(operation, input_shapes, weight_shapes, is_training=False, **options):
    inputs = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in input_shapes)
    weights = {name: jax.ShapeDtypeStruct(x, jnp.float32) for name, x in weight_shapes.items()}
    return OperationCall(operation, inputs, weights, options | {"dtype": jnp.float32}, is_training)


def assert_matches_reference(call, config_names, transform_operands=lambda operands: operands):
    assert config_names
    operands = transform_operands(candidates.make_operands(call, zlib.crc32(call.key.encode())))
    expected = candidates.compute_reference(call, operands)
    for name in config_names:
        actual = candidates.compute_candidate(call, name, KernelChoices(), operands)
        error = candidates.measure_error(actual, expected)
        assert error < ERROR_LIMITS[call.options["dtype"]], (call.key, call.batch_size, name)


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("d1", jnp.float32),
        ("d1", jnp.float16),
        ("d2", jnp.float32),  # d3 has the same widths
        ("d4", jnp.float16),
        ("d5", jnp.float32),
        ("beit_base", jnp.float16),
        ("beit_large", jnp.float32),
    ],
)
def test_kernels_match_reference_at_each_variants_widths(name, dtype, is_training):
    rng = np.random.default_rng(zlib.crc32(f"{name} {dtype} {is_training}".encode()))
    covers_every_config = (name, dtype) == ("d1", jnp.float32)
    tested_operations = set()
    spec = make_spec(name, size=48)
    for call in list_operation_calls(spec, dtype, batch_size=1, is_training=is_training):
        call = candidates.replace_batch_size(call, int(rng.choice([1, 3, 5])))
        if config_names := list(call.list_launch_configs()):
            assert_matches_reference(
                call, config_names if covers_every_config else [rng.choice(config_names)]
            )
            tested_operations.add(call.operation.name)
    expected = TRAINING_KERNELS if is_training else INFERENCE_KERNELS
    if name.startswith("beit"):
        expected = BEIT_KERNELS
    assert tested_operations == expected


@pytest.mark.parametrize(
    ("token_count", "head_dim", "has_bias"),
    [(196, 32, False), (197, 64, True), (128, 48, False), (1, 8, True), (97, 24, True)],
)
def test_attention_over_several_blocks(token_count, head_dim, has_bias):
    weights = {"bias": (2, token_count, token_count)} if has_bias else {}
    call = make_call(
        operations.attention,
        [(3, token_count, 6 * head_dim)],
        weights,
        is_training=token_count > 1,
        heads=2,
    )
    assert_matches_reference(call, list(call.list_launch_configs()))


@pytest.mark.parametrize("side", [1, 9, 28, 48])
def test_grid_attention_over_several_blocks(side):
    tables = dict.fromkeys(("rows", "columns"), (2 * side - 1, 48 if side < 28 else 16))
    shape = (3 if side < 28 else 1, side, side, 3 * tables["rows"][1])
    call = make_call(operations.grid_attention, [shape, shape], tables)
    config_names = list(call.list_launch_configs())
    assert_matches_reference(call, config_names if side < 28 else config_names[-2:-1])


@pytest.mark.parametrize("grid", [(2, 2), (2, 10), (8, 4)])
def test_outlook_attention_on_rectangular_grids(grid):
    shapes = [(3, *grid, 48), (3, grid[0] // 2, grid[1] // 2, 256)]
    call = make_call(operations.outlook_attention, shapes, {}, is_training=True, heads=3)
    assert_matches_reference(call, list(call.list_launch_configs())[:1])


@pytest.mark.parametrize("operation", [operations.attention, operations.outlook_attention])
def test_softmax_does_not_overflow(operation):
    shapes = [(1, 70, 96)] if operation is operations.attention else [(1, 4, 4, 32), (1, 2, 2, 192)]
    call = make_call(operation, shapes, {}, is_training=True, heads=2)
    # In float32, exp overflows for logits above 88.
    input_scale = 6 if operation is operations.attention else 60

    def scale_inputs(operands):
        return jax.tree.map(lambda x: input_scale * x, operands[0]), *operands[1:]

    assert_matches_reference(call, list(call.list_launch_configs())[:1], scale_inputs)


def test_norm_is_accurate_with_large_mean():
    weights = dict.fromkeys(("scale", "bias"), (192,))
    call = make_call(
        operations.residual_norm, [(3, 7, 192)], weights, is_training=True, epsilon=1e-5
    )

    def shift_inputs(operands):
        return (operands[0][0] + 30,), *operands[1:]

    assert_matches_reference(call, list(call.list_launch_configs())[:1], shift_inputs)


@pytest.mark.parametrize("is_training", [False, True])
def test_shapes_that_overflow_int32_offsets_use_xla(is_training):
    kernel_choices = KernelChoices(forces_kernels=True)
    for name in ("d1", "beit_base"):
        spec = make_spec(name, size=224)
        for call in list_operation_calls(spec, jnp.float32, batch_size=1, is_training=is_training):
            if not call.list_launch_configs():
                continue
            supported_size, unsupported_size = 1, 2**16
            while unsupported_size - supported_size > 1:
                size = (supported_size + unsupported_size) // 2
                if (
                    candidates.replace_batch_size(call, size).select_implementation_name(
                        kernel_choices
                    )
                    == XLA
                ):
                    unsupported_size = size
                else:
                    supported_size = size
            assert 512 < unsupported_size < 2**16, call.key
            # `launch_kernel` raises for any array that is too large, intermediate ones included.
            largest = candidates.replace_batch_size(call, supported_size)
            kernel = largest.select_implementation_name(kernel_choices)
            jax.eval_shape(
                lambda *x, c=largest, k=kernel: candidates.compute_results(c, k, *x),
                *candidates.get_operand_types(largest),
            )


def test_launch_rejects_array_that_overflows_int32_offsets():
    call = make_call(operations.residual_norm, [(1, 64)], {"scale": (64,), "bias": (64,)})
    config = next(iter(call.list_launch_configs().values()))
    large = candidates.replace_batch_size(call, launch.MAX_ELEMENT_COUNT // 64 + 1)
    with pytest.raises(ValueError, match="cannot index"):
        jax.eval_shape(
            lambda *x: call.kernel_module.run_forward(config, *x, 1e-5, jnp.float32),
            large.inputs,
            large.weights,
        )


@pytest.mark.parametrize("row_error", [-1, 1], ids=["unwritten", "overrun"])
def test_interpreter_detects_wrong_row_count(row_error, monkeypatch):
    weights = dict.fromkeys(("scale", "bias"), (64,))
    call = make_call(operations.residual_norm, [(3, 64)], weights, epsilon=1e-5)

    def launch_with_wrong_row_count(*arguments, **constants):
        return launch.launch_kernel(*arguments[:-1], arguments[-1] + row_error, **constants)

    monkeypatch.setattr(call.kernel_module, "launch_kernel", launch_with_wrong_row_count)
    with pytest.raises(Exception, match="wrote outside" if row_error > 0 else "residual_norm"):
        assert_matches_reference(call, list(call.list_launch_configs())[:1])
