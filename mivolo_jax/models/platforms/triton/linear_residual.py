"""The last dense layer of a residual branch, fused with stochastic depth and the residual add."""

from typing import Any

import jax
import triton
import triton.language as tl

from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import (
    MIN_DOT_SIZE,
    compute_row_indices,
    get_chunk_width,
)


@triton.jit
def linear_residual_kernel(
    branch_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    drop_path_scale_ptr: tl.tensor,
    kernel_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_count: tl.tensor,
    rows_per_sample: tl.tensor,
    depth_block_count: tl.tensor,
    column_block_count: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Store residual + drop_path_scale * (branch @ kernel + bias) in `out`.

    `drop_path_scale` has one value per sample, and is optional. `BLOCK_DEPTH` is the block size
    along the matmul's inner dimension.
    """
    in_width, width = depth_block_count * BLOCK_DEPTH, column_block_count * BLOCK_COLUMNS
    rows, row_mask = compute_row_indices(
        tl.program_id(0) // column_block_count, row_count, BLOCK_ROWS
    )
    columns = tl.program_id(0) % column_block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    offsets = rows * width + columns[None, :]
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32) + tl.load(
        bias_ptr + columns[None, :]
    )
    # Accumulating onto the residual avoids holding it in separate registers.
    if drop_path_scale_ptr is None:
        accumulator += tl.load(residual_ptr + offsets)
    for start in range(0, in_width, BLOCK_DEPTH):
        inner_indices = start + tl.arange(0, BLOCK_DEPTH)
        branch = tl.load(branch_ptr + rows * in_width + inner_indices[None, :])
        kernel = tl.load(kernel_ptr + inner_indices[:, None] * width + columns[None, :])
        accumulator = tl.dot(branch, kernel, accumulator)
    if drop_path_scale_ptr is not None:
        accumulator *= tl.load(drop_path_scale_ptr + rows // rows_per_sample)
        accumulator += tl.load(residual_ptr + offsets)
    tl.store(out_ptr + offsets, accumulator, row_mask)


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for widths that are multiples of 16."""
    branch, residual, _ = inputs
    in_width, width = weights["kernel"].shape
    depth = get_chunk_width(in_width, limit=64)
    if min(depth, get_chunk_width(width)) < MIN_DOT_SIZE:
        return []
    if not fits_int32_offsets(branch.size, residual.size):
        return []
    configs = {}
    for rows, column_limit, warps, stages in [
        (128, 128, 8, 3),
        (128, 64, 4, 3),
        (128, 256, 8, 3),
        (64, 128, 4, 3),
        (64, 32, 4, 4),
    ]:
        columns = get_chunk_width(width, column_limit)
        block_sizes = {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns, "BLOCK_DEPTH": depth}
        shared_bytes = max(2 * stages * depth * (rows + columns), 4 * rows * columns) + 1024
        config = LaunchConfig(
            block_sizes | {"num_warps": warps, "num_stages": stages}, shared_bytes
        )
        configs[config.name] = config
    return list(configs.values())


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, dtype: Any) -> Any:
    """Compute `operations.linear_residual` with `config`."""
    branch, residual, drop_path_scale = inputs
    in_width, width = weights["kernel"].shape
    row_count = residual.size // width
    block_count = triton.cdiv(row_count, config.options["BLOCK_ROWS"])
    return launch_kernel(
        linear_residual_kernel,
        block_count * (width // config.options["BLOCK_COLUMNS"]),
        jax.ShapeDtypeStruct(residual.shape, residual.dtype),
        *(branch, residual, drop_path_scale, weights["kernel"].astype(dtype), weights["bias"]),
        *(row_count, row_count // len(residual)),
        *(in_width // config.options["BLOCK_DEPTH"], width // config.options["BLOCK_COLUMNS"]),
        **config.options,
    )
