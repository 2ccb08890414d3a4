"""LayerNorm, a dense layer and optionally GELU, without storing the normalized rows.

Triton's tile dimensions must be powers of two, so a block of rows is held as a tuple of `chunks`,
each [rows, CHUNK].
"""

from collections.abc import Iterator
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
    compute_gelu,
    compute_row_indices,
    get_chunk_width,
    load_chunks,
    multiply_chunks,
    normalize_chunks,
)


@triton.jit
def project_chunks(
    chunks: tl.tuple,
    kernel_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_ptr: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.tensor,
    column_count: tl.tensor,
    out_width: tl.tensor,
    GELU: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Store `column_count` columns of chunks @ kernel + bias in the rows at `row_ptr` [rows, 1]."""
    for start in range(0, column_count, BLOCK_COLUMNS):
        columns = first_column + start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        projected_block = multiply_chunks(chunks, kernel_ptr + columns, out_width)
        if bias_ptr is not None:
            projected_block += tl.load(bias_ptr + columns)
        if GELU:
            projected_block = compute_gelu(projected_block, row_ptr.dtype.element_ty)
        tl.store(row_ptr + columns, projected_block, row_mask)


@triton.jit
def norm_linear_kernel(
    x_ptr: tl.tensor,
    norm_scale_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    kernel_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_count: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    COLUMN_SPLITS: tl.constexpr,
) -> None:
    """Map `x` [rows, WIDTH] to `out` [rows, OUT_WIDTH].

    The output columns of each block of rows are split among `COLUMN_SPLITS` programs.
    """
    program = tl.program_id(0)
    rows, row_mask = compute_row_indices(program // COLUMN_SPLITS, row_count, BLOCK_ROWS)
    chunks = load_chunks(x_ptr + rows * WIDTH, WIDTH, CHUNK)
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    chunks = normalize_chunks(chunks, norm_scale_ptr, norm_bias_ptr, EPSILON, DTYPE)
    COLUMN_COUNT: tl.constexpr = OUT_WIDTH // COLUMN_SPLITS
    first_column = program % COLUMN_SPLITS * COLUMN_COUNT
    project_chunks(
        chunks, kernel_ptr, bias_ptr, out_ptr + rows * OUT_WIDTH, row_mask, first_column,
        COLUMN_COUNT, OUT_WIDTH, GELU, BLOCK_COLUMNS,
    )  # fmt: skip


def iterate_tilings(
    width: int, out_width: int, max_width_per_warp: int = 96
) -> Iterator[LaunchConfig]:
    """Yield the block sizes at which float32 rows of `width` fit in the registers.

    If `width` exceeds 4 * `max_width_per_warp`, a block of 64 rows uses eight warps, not four.
    """
    if width % 16 or width > 512:
        return
    tilings = [(64, 32, 4, 3), (64, 64, 4, 3), (128, 32, 8, 4), (128, 64, 8, 3), (128, 64, 8, 2)]
    if width > 4 * max_width_per_warp:
        tilings = [(64, 32, 8, 2), (64, 32, 8, 4)]
    for rows, columns, warps, stages in tilings:
        if out_width % columns == 0:
            options = {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns}
            yield LaunchConfig(
                options | {"num_warps": warps, "num_stages": stages},
                shared_bytes=2 * (stages * width * columns + rows * (width + columns)) + 2048,
            )


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for input widths up to 512 that are multiples of 16."""
    (x,) = inputs
    width, out_width = weights["kernel"].shape
    if not fits_int32_offsets(x.size, x.size // width * out_width):
        return []
    tilings = list(iterate_tilings(width, out_width))
    configs = [
        LaunchConfig({**tiling.options, "COLUMN_SPLITS": 1}, tiling.shared_bytes)
        for tiling in tilings
    ]
    if tilings and out_width % 128 == 0:  # for small batches, which have few row blocks
        options = {**tilings[1].options, "COLUMN_SPLITS": out_width // 128}
        configs.append(LaunchConfig(options, tilings[1].shared_bytes))
    return configs


def run_forward(
    config: LaunchConfig, inputs: Any, weights: Any, epsilon: float, gelu: bool, dtype: Any
) -> Any:
    """Compute `operations.norm_linear` with `config`."""
    (x,) = inputs
    width, out_width = weights["kernel"].shape
    block_count = triton.cdiv(x.size // width, config.options["BLOCK_ROWS"])
    projected = launch_kernel(
        norm_linear_kernel,
        block_count * config.options["COLUMN_SPLITS"],
        jax.ShapeDtypeStruct((*x.shape[:-1], out_width), dtype),
        *(x, weights["norm"]["scale"], weights["norm"]["bias"]),
        *(weights["kernel"].astype(dtype), weights.get("bias"), x.size // width),
        WIDTH=width,
        CHUNK=get_chunk_width(width),
        OUT_WIDTH=out_width,
        EPSILON=epsilon,
        GELU=gelu,
        **config.options,
    )
    return x, projected
