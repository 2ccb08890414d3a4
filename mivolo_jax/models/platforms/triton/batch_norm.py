"""The stem's BatchNorm and ReLU in training.

The forward and the backward pass each launch one reduction kernel and one elementwise kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax

from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import compute_row_indices

_BLOCKS_PER_PROGRAM = 32  # row blocks that one program reduces to a partial sum


@triton.jit
def load_activation(x_ptr: tl.tensor, affine_ptr: tl.tensor, offsets: tl.tensor) -> tl.tuple:
    """Return x - mean, and the ReLU's input.

    `affine` [3, WIDTH] holds the mean, the scale divided by the standard deviation, and the bias.
    """
    WIDTH: tl.constexpr = offsets.shape[1]
    columns = tl.arange(0, WIDTH)[None, :]
    centered = tl.load(x_ptr + offsets).to(tl.float32) - tl.load(affine_ptr + columns)
    scale, bias = tl.load(affine_ptr + WIDTH + columns), tl.load(affine_ptr + 2 * WIDTH + columns)
    return centered, centered * scale + bias


@triton.jit
def batch_norm_sum_kernel(
    x_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    row_count: tl.tensor,
    sums_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Store each program's per-channel partial sums in `sums` [programs, 2, WIDTH].

    Without `d_out`, they are the sums of x and x * x. With it, they are the sums of g and
    g * (x - mean), where g is the gradient at the ReLU's input.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    first_sum = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
    second_sum = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
    for block in range(BLOCK_COUNT):
        rows, row_mask = compute_row_indices(
            tl.program_id(0) * BLOCK_COUNT + block, row_count, BLOCK_ROWS
        )
        offsets = rows * WIDTH + columns
        if d_out_ptr is None:
            factor = tl.load(x_ptr + offsets).to(tl.float32)
            term = tl.where(row_mask, factor, 0.0)
        else:
            factor, activation = load_activation(x_ptr, affine_ptr, offsets)
            d_out = tl.load(d_out_ptr + offsets).to(tl.float32)
            term = tl.where(row_mask & (activation > 0), d_out, 0.0)
        first_sum += term
        second_sum += term * factor
    sums_ptr += tl.program_id(0) * 2 * WIDTH + columns
    tl.store(sums_ptr, tl.sum(first_sum, 0, keep_dims=True))
    tl.store(sums_ptr + WIDTH, tl.sum(second_sum, 0, keep_dims=True))


@triton.jit
def batch_norm_update_kernel(
    x_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    row_count: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Store ReLU(BatchNorm(x)) in `out`, or the gradient of x if `d_out` is given.

    `correction` [2, WIDTH] holds that gradient's coefficients for the mean and variance terms.
    """
    rows, row_mask = compute_row_indices(tl.program_id(0), row_count, BLOCK_ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = rows * WIDTH + columns
    centered, activation = load_activation(x_ptr, affine_ptr, offsets)
    if d_out_ptr is None:
        out = tl.maximum(activation, 0.0, tl.PropagateNan.ALL)
    else:
        out = tl.where(activation > 0, tl.load(d_out_ptr + offsets).to(tl.float32), 0.0)
        out -= tl.load(correction_ptr + columns)
        out -= tl.load(correction_ptr + WIDTH + columns) * centered
        out *= tl.load(affine_ptr + WIDTH + columns)
    tl.store(out_ptr + offsets, out, row_mask)


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for power-of-two widths from 8 to 256."""
    (x,) = inputs
    width = x.shape[-1]
    if width not in (8, 16, 32, 64, 128, 256) or not fits_int32_offsets(x.size):
        return []
    return [
        LaunchConfig(
            {"BLOCK_ROWS": element_count // width, "num_warps": warps}, shared_bytes=16 * 1024
        )
        for element_count, warps in [(4096, 4), (2048, 4), (8192, 8)]
    ]


def _sum_rows(config: LaunchConfig, x: Any, d_out: Any = None, affine: Any = None) -> jax.Array:
    width = x.shape[-1]
    program_count = triton.cdiv(x.size // width, config.options["BLOCK_ROWS"] * _BLOCKS_PER_PROGRAM)
    partial_sums = launch_kernel(
        batch_norm_sum_kernel,
        program_count,
        jax.ShapeDtypeStruct((program_count, 2, width), jnp.float32),
        *(x, d_out, affine, x.size // width),
        WIDTH=width,
        BLOCK_COUNT=_BLOCKS_PER_PROGRAM,
        **config.options,
    )
    return partial_sums.sum(0)


def _average_sums(sums: jax.Array, x: Any, axis_name: str | None) -> jax.Array:
    means = sums / (x.size // x.shape[-1])
    return lax.pmean(means, axis_name) if axis_name else means


def _update_rows(
    config: LaunchConfig, x: Any, d_out: Any, affine: Any, correction: Any
) -> jax.Array:
    width = x.shape[-1]
    return launch_kernel(
        batch_norm_update_kernel,
        triton.cdiv(x.size // width, config.options["BLOCK_ROWS"]),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        *(x, d_out, affine, correction, x.size // width),
        WIDTH=width,
        **config.options,
    )


def run_training_forward(
    config: LaunchConfig,
    inputs: Any,
    weights: Any,
    epsilon: float,
    axis_name: str | None,
    dtype: Any,
) -> Any:
    """Return the result of `run_forward`, and the arrays that `run_backward` reads."""
    (x,) = inputs
    mean, mean_square = _average_sums(_sum_rows(config, x), x, axis_name)
    variance = jnp.maximum(mean_square - jnp.square(mean), 0)
    inverse_std = lax.rsqrt(variance + epsilon)
    affine = jnp.stack([mean, weights["scale"] * inverse_std, weights["bias"]])
    return (_update_rows(config, x, None, affine, None), mean, variance), (x, affine, inverse_std)


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, **options: Any) -> Any:
    """Compute `operations.batch_norm` with `config`."""
    return run_training_forward(config, inputs, weights, **options)[0]


def run_backward(
    config: LaunchConfig,
    saved: Any,
    cotangent: Any,
    epsilon: float,
    axis_name: str | None,
    dtype: Any,
) -> Any:
    """Return the gradients of the inputs and weights, from `saved` and the `cotangent`."""
    x, affine, inverse_std = saved
    d_out = cotangent[0]  # the returned statistics have no gradient
    sums = _sum_rows(config, x, d_out, affine)
    means = _average_sums(sums, x, axis_name)
    correction = jnp.stack([means[0], means[1] * jnp.square(inverse_std)])
    d_x = _update_rows(config, x, d_out, affine, correction)
    return (d_x,), {"scale": sums[1] * inverse_std, "bias": sums[0]}
