"""The Outlooker's LayerNorm and both projections: values per pixel, and logits per 2x2 cell.

The Outlooker is VOLO's local attention block. A row of `WIDTH` channels is held in registers as a
tuple of chunks, each of `CHUNK` channels.
"""

import math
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
from mivolo_jax.models.platforms.triton.norm_linear import iterate_tilings, project_chunks
from mivolo_jax.models.platforms.triton.row_blocks import (
    apply_affine,
    compute_moments,
    compute_row_indices,
    get_chunk_width,
    load_chunks,
    normalize_chunks,
)


@triton.jit
def outlook_projection_kernel(
    x_ptr: tl.tensor,
    norm_scale_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    value_kernel_ptr: tl.tensor,
    value_bias_ptr: tl.tensor,
    logit_kernel_ptr: tl.tensor,
    logit_bias_ptr: tl.tensor,
    cell_count: tl.tensor,
    values_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    GRID_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    LOGIT_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Project `x` [B, H, GRID_WIDTH, WIDTH] to `values` and to `logits` [cells, LOGIT_WIDTH].

    Programs form groups of five. The first computes the logits of a block of cells, and the other
    four compute the values of roughly the same pixels, so the second read of `x` hits the L2 cache.
    """
    group, index_in_group = tl.program_id(0) // 5, tl.program_id(0) % 5
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    if index_in_group > 0:
        rows, row_mask = compute_row_indices(
            4 * group + index_in_group - 1, 4 * cell_count, BLOCK_ROWS
        )
        chunks = load_chunks(x_ptr + rows * WIDTH, WIDTH, CHUNK)
        chunks = normalize_chunks(chunks, norm_scale_ptr, norm_bias_ptr, EPSILON, DTYPE)
        kernel_ptr, bias_ptr, out_ptr = value_kernel_ptr, value_bias_ptr, values_ptr
    else:
        rows, row_mask = compute_row_indices(group, cell_count, BLOCK_ROWS)
        corners = rows // (GRID_WIDTH // 2) * 2 * GRID_WIDTH + rows % (GRID_WIDTH // 2) * 2
        chunks = normalize_and_pool(
            x_ptr + corners * WIDTH, norm_scale_ptr, norm_bias_ptr,
            GRID_WIDTH, WIDTH, CHUNK, EPSILON, DTYPE,
        )  # fmt: skip
        kernel_ptr, bias_ptr, out_ptr = logit_kernel_ptr, logit_bias_ptr, logits_ptr
    out_width = tl.where(index_in_group > 0, WIDTH, LOGIT_WIDTH)
    kernel_ptr, out_ptr = tl.multiple_of(kernel_ptr, 16), tl.multiple_of(out_ptr, 16)
    project_chunks(
        chunks, kernel_ptr, tl.multiple_of(bias_ptr, 16), out_ptr + rows * out_width, row_mask,
        0, out_width, out_width, False, BLOCK_COLUMNS,  # all columns from 0, without GELU
    )  # fmt: skip


@triton.jit
def normalize_and_pool(
    corner_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    GRID_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    EPSILON: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Apply LayerNorm to each pixel, and return the average over each 2x2 cell.

    `corner_ptr` [cells, 1] points to the cells' top-left pixels. The pixels are loaded twice,
    because they and their sum do not fit in registers together.
    """
    positions = tl.arange(0, 4)[None, :]
    inverse_stds = tl.zeros((corner_ptr.shape[0], 4), tl.float32)
    shift = tl.zeros((corner_ptr.shape[0], 1), tl.float32)
    for position in range(4):
        pixel_ptr = corner_ptr + (position // 2 * GRID_WIDTH + position % 2) * WIDTH
        mean, inverse_std = compute_moments(load_chunks(pixel_ptr, WIDTH, CHUNK), EPSILON)
        inverse_stds = tl.where(positions == position, inverse_std, inverse_stds)
        shift += mean * inverse_std
    pooled = ()  # type: tuple
    for i in tl.static_range(WIDTH // CHUNK):
        total = tl.zeros((corner_ptr.shape[0], CHUNK), tl.float32) - shift
        for position in range(4):
            pixel_ptr = corner_ptr + (position // 2 * GRID_WIDTH + position % 2) * WIDTH
            pixel_inverse_std = tl.sum(
                tl.where(positions == position, inverse_stds, 0.0), 1, keep_dims=True
            )
            total += pixel_inverse_std * tl.load(
                pixel_ptr + i * CHUNK + tl.arange(0, CHUNK)[None, :]
            )
        pooled += (apply_affine(0.25 * total, scale_ptr, bias_ptr, i).to(DTYPE),)
    return pooled


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for widths up to 512 that are multiples of 16."""
    (x,) = inputs
    width, logit_width = weights["logits"]["kernel"].shape
    if not fits_int32_offsets(x.size, x.size // (4 * width) * logit_width):
        return []
    return list(iterate_tilings(width, math.gcd(width, logit_width), max_width_per_warp=64))


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, epsilon: float, dtype: Any) -> Any:
    """Compute `operations.outlook_projection` with `config`."""
    (x,) = inputs
    batch_size, grid_height, grid_width, width = x.shape
    logits_shape = (batch_size, grid_height // 2, grid_width // 2, len(weights["logits"]["bias"]))
    cell_count = math.prod(logits_shape[:-1])
    values, logits = launch_kernel(
        outlook_projection_kernel,
        5 * triton.cdiv(cell_count, config.options["BLOCK_ROWS"]),
        (jax.ShapeDtypeStruct(x.shape, dtype), jax.ShapeDtypeStruct(logits_shape, dtype)),
        *(x, weights["norm"]["scale"], weights["norm"]["bias"]),
        *(weights["values"]["kernel"].astype(dtype), jnp.zeros(width, jnp.float32)),
        *(weights["logits"]["kernel"].astype(dtype), weights["logits"]["bias"], cell_count),
        GRID_WIDTH=grid_width,
        WIDTH=width,
        CHUNK=get_chunk_width(width, 64),
        LOGIT_WIDTH=logits_shape[-1],
        EPSILON=epsilon,
        **config.options,
    )
    return x, values, logits
