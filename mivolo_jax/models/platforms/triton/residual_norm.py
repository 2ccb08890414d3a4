"""LayerNorm at the start of a residual branch. Its backward pass adds the residual's gradient.

Triton's tile dimensions must be powers of two, so each row is held as chunks of `CHUNK` columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import (
    compute_moments,
    compute_row_indices,
    get_chunk_width,
    load_chunks,
    normalize_chunks,
)

_ROWS_PER_GRADIENT_PROGRAM = 32  # each program writes one partial sum of the weights' gradients


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_count: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Store LayerNorm(x) in `out`. Both are [rows, WIDTH]."""
    rows, row_mask = compute_row_indices(tl.program_id(0), row_count, BLOCK_ROWS)
    chunks = load_chunks(x_ptr + rows * WIDTH, WIDTH, CHUNK)
    chunks = normalize_chunks(chunks, scale_ptr, bias_ptr, EPSILON, out_ptr.dtype.element_ty)
    for i in tl.static_range(len(chunks)):
        columns = i * CHUNK + tl.arange(0, CHUNK)[None, :]
        tl.store(out_ptr + rows * WIDTH + columns, chunks[i], row_mask)


@triton.jit
def norm_gradient_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    row_count: tl.tensor,
    d_x_ptr: tl.tensor,
    d_scale_ptr: tl.tensor,
    d_bias_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Store `d_residual` plus the LayerNorm's input gradient in `d_x`.

    `d_scale` and `d_bias` [programs, WIDTH] receive partial sums. `x_hat` is the standardized `x`,
    before the scale and bias.
    """
    program = tl.program_id(0)
    CHUNK_COUNT: tl.constexpr = WIDTH // CHUNK
    columns = tl.arange(0, CHUNK)[None, :]
    zeros = tl.zeros((BLOCK_ROWS, CHUNK), tl.float32)
    d_scales, d_biases = (zeros,) * CHUNK_COUNT, (zeros,) * CHUNK_COUNT
    for block in range(BLOCK_COUNT):
        rows, row_mask = compute_row_indices(program * BLOCK_COUNT + block, row_count, BLOCK_ROWS)
        chunks = load_chunks(x_ptr + rows * WIDTH, WIDTH, CHUNK)
        d_outs = load_chunks(d_out_ptr + rows * WIDTH, WIDTH, CHUNK)
        d_residuals = load_chunks(d_residual_ptr + rows * WIDTH, WIDTH, CHUNK)
        mean, inverse_std = compute_moments(chunks, EPSILON)
        x_hats, d_x_hats, new_d_scales, new_d_biases = (), (), (), ()  # type: tuple, tuple, tuple, tuple
        d_x_hat_sum, projection_sum = zeros, zeros
        for i in tl.static_range(CHUNK_COUNT):
            x_hat = (chunks[i] - mean) * inverse_std
            d_out = tl.where(row_mask, d_outs[i].to(tl.float32), 0.0)
            d_x_hat = d_out * tl.load(scale_ptr + i * CHUNK + columns)
            d_x_hat_sum += d_x_hat
            projection_sum += d_x_hat * x_hat
            x_hats += (x_hat,)
            d_x_hats += (d_x_hat,)
            new_d_scales += (d_scales[i] + d_out * x_hat,)
            new_d_biases += (d_biases[i] + d_out,)
        d_scales, d_biases = new_d_scales, new_d_biases
        d_x_hat_mean = tl.sum(d_x_hat_sum, 1, keep_dims=True) / WIDTH
        projection = tl.sum(projection_sum, 1, keep_dims=True) / WIDTH
        for i in tl.static_range(CHUNK_COUNT):
            d_x = inverse_std * (d_x_hats[i] - d_x_hat_mean - x_hats[i] * projection)
            tl.store(d_x_ptr + rows * WIDTH + i * CHUNK + columns, d_residuals[i] + d_x, row_mask)
    for i in tl.static_range(CHUNK_COUNT):
        offsets = program * WIDTH + i * CHUNK + columns
        tl.store(d_scale_ptr + offsets, tl.sum(d_scales[i], 0, keep_dims=True))
        tl.store(d_bias_ptr + offsets, tl.sum(d_biases[i], 0, keep_dims=True))


def _select_chunk_width(config: LaunchConfig, width: int) -> int:
    """Return a chunk width of at most half the thread count.

    With wider chunks, Triton converts the layout of the scale through shared memory.
    """
    thread_count = 32 * config.options["num_warps"]
    return get_chunk_width(width, thread_count // 2)


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for widths up to 1,024 that are multiples of 16."""
    (x,) = inputs
    width = x.shape[-1]
    if width % 16 or width > 1024 or not fits_int32_offsets(x.size):
        return []
    tilings = [(8, 4), (8, 8), (16, 8)] if width <= 384 else [(8, 8), (4, 8)]
    return [
        LaunchConfig({"BLOCK_ROWS": rows, "num_warps": warps}, shared_bytes=2048 * warps)
        for rows, warps in tilings
    ]


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, epsilon: float, dtype: Any) -> Any:
    """Compute `operations.residual_norm` with `config`."""
    (x,) = inputs
    width = x.shape[-1]
    normalized = launch_kernel(
        norm_kernel,
        triton.cdiv(x.size // width, config.options["BLOCK_ROWS"]),
        jax.ShapeDtypeStruct(x.shape, dtype),
        *(x, weights["scale"], weights["bias"], x.size // width),
        WIDTH=width,
        CHUNK=_select_chunk_width(config, width),
        EPSILON=epsilon,
        **config.options,
    )
    return x, normalized


def run_training_forward(config: LaunchConfig, inputs: Any, weights: Any, **options: Any) -> Any:
    """Return the result of `run_forward`, and the arrays that `run_backward` reads."""
    return run_forward(config, inputs, weights, **options), (inputs[0], weights["scale"])


def run_backward(
    config: LaunchConfig, saved: Any, cotangent: Any, epsilon: float, dtype: Any
) -> Any:
    """Return the gradients of the inputs and weights, from `saved` and the `cotangent`."""
    x, scale = saved
    width = x.shape[-1]
    program_count = triton.cdiv(x.size // width, _ROWS_PER_GRADIENT_PROGRAM)
    partial_sums = jax.ShapeDtypeStruct((program_count, width), jnp.float32)
    d_x, d_scale, d_bias = launch_kernel(
        norm_gradient_kernel,
        program_count,
        (jax.ShapeDtypeStruct(x.shape, x.dtype), partial_sums, partial_sums),
        *(x, scale, *cotangent, x.size // width),
        WIDTH=width,
        CHUNK=_select_chunk_width(config, width),
        EPSILON=epsilon,
        BLOCK_COUNT=_ROWS_PER_GRADIENT_PROGRAM // config.options["BLOCK_ROWS"],
        # Without `maxnreg`, ptxas chooses a lower register limit and spills.
        maxnreg=min(2048 // config.options["num_warps"], 255),
        **config.options,
    )
    return (d_x,), {"scale": d_scale.sum(0), "bias": d_bias.sum(0)}
