"""Measure the output error that each common PyTorch-to-JAX porting mistake causes in MiVOLO-D1.

Usage: python -m benchmarks.traps

Each mistake is injected separately, by patching an operation or by changing the inputs. The model
has the random weights that the tests use, with an age range of 1 to 95 years. Errors are measured
against stored outputs of the original PyTorch code.
"""

import contextlib
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from mivolo_jax.convert.modules import build_module
from mivolo_jax.models import layers, ops, volo

# Imported by name, so that they refer to the original functions while `ops` is patched.
from mivolo_jax.models.ops import layer_norm, linear, mix_windows
from tests.support import reference_data
from tests.support.small_models import make_reference_weights

_AGE_LOGIT_INDEX = 2
_AGE_RANGE_YEARS = 94


def _convolve_with_same_padding(x: Any, kernel: Any, stride: int, dtype: Any) -> Any:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _average_overlapping_windows(weights: Any, values: Any, dtype: Any) -> Any:
    """Like `ops.mix_windows`, but average the 3x3 windows where they overlap, not sum them."""
    identity = jnp.broadcast_to(jnp.eye(9), weights.shape)
    overlap_counts = mix_windows(identity, jnp.ones_like(values), dtype)
    return mix_windows(weights, values, dtype) / overlap_counts


def _patch_linear_precision(mantissa_bits: int) -> Any:
    def apply_rounded_linear(x: Any, kernel: Any, *arguments: Any) -> Any:
        x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=mantissa_bits)
        kernel = jax.lax.reduce_precision(kernel, exponent_bits=8, mantissa_bits=mantissa_bits)
        return linear(x, kernel, *arguments)

    return mock.patch.object(ops, "linear", apply_rounded_linear)


_PATCH_BY_MISTAKE = {
    "None": contextlib.nullcontext(),
    "SAME padding": mock.patch.object(ops, "convolve", _convolve_with_same_padding),
    "tanh GELU": mock.patch.object(ops, "gelu", lambda x, dtype: jax.nn.gelu(x)),
    "LayerNorm epsilon 1e-6": mock.patch.object(
        ops, "layer_norm", lambda x, scale, bias, epsilon: layer_norm(x, scale, bias, 1e-6)
    ),
    "BatchNorm epsilon 1e-3": mock.patch.object(
        volo, "ConvNorm", functools.partial(layers.ConvNorm, epsilon=1e-3)
    ),
    "Overlapping windows averaged": mock.patch.object(
        ops, "mix_windows", _average_overlapping_windows
    ),
    "TF32 dense layers": _patch_linear_precision(mantissa_bits=10),
    "bfloat16 dense layers": _patch_linear_precision(mantissa_bits=7),
}


def main() -> None:
    weights = make_reference_weights("mivolo_d1_224")
    faces, bodies = reference_data.make_inputs(2, 224)
    expected = np.load(reference_data.REFERENCE_DIRECTORY / "models/mivolo_d1_224.npz")["output"]

    def print_error(mistake: str, *inputs: Any, train: bool = False) -> None:
        jax.clear_caches()  # discards the operations that were traced under another patch
        apply_module = functools.partial(
            build_module(weights.spec).apply, mutable=True, train=train
        )
        output, _ = jax.jit(apply_module)(weights.variables, *inputs)
        errors = np.abs(output.logits - expected)
        age_error_years = errors[:, _AGE_LOGIT_INDEX].max() * _AGE_RANGE_YEARS
        print(f"| {mistake} | {errors.max():.1e} | {age_error_years:.2g} |", flush=True)

    def normalize_and_zero_missing_crops(images: np.ndarray) -> np.ndarray:
        preprocessing = weights.spec.preprocessing
        z_scores = (images / 255 - preprocessing.mean) / preprocessing.std
        is_present = images.any((1, 2, 3), keepdims=True)
        return (z_scores * is_present).astype(np.float32)

    print("| Mistake | Largest output error | Age error, years |\n|---|--:|--:|")
    for mistake, patch in _PATCH_BY_MISTAKE.items():
        with patch:
            print_error(mistake, faces, bodies)
    print_error("BatchNorm on the batch's statistics", faces, bodies, train=True)
    print_error("Face and body swapped", bodies, faces)
    print_error("BGR input", faces[..., ::-1], bodies[..., ::-1])
    print_error("Zeros for a missing crop", *map(normalize_and_zero_missing_crops, (faces, bodies)))


if __name__ == "__main__":
    main()
