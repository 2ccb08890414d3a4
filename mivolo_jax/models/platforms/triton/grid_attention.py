"""MiVOLO's cross-attention between two token grids, in both directions, as flash attention.

Each block of queries computes its position logits once per grid row and grid column. A matmul with
the keys' one-hot row and column indices adds them to the attention logits, so the [T, T] position
bias is never materialized.

A grid has T = SIDE * SIDE tokens of WIDTH channels. Triton's tensor dimensions must be powers of
two, so the channels are held as a tuple of *chunks*, each CHUNK channels wide.

Axes: B batch, T tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    has_register_matmul_operands,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import (
    LOG2_E,
    MIN_DOT_SIZE,
    compute_row_indices,
    get_chunk_width,
    load_chunks,
)

_BLOCK_OFFSETS = tl.constexpr(32)  # rows of a relative position table per loop iteration
_MAX_REGISTERS = 160  # of a thread's 255; the others are needed for logits and addresses


@triton.jit
def multiply_transposed(chunks: tl.tuple, row_ptr: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Return `accumulator` + `chunks` @ M.T, where M's rows start at `row_ptr` [rows, 1]."""
    CHUNK: tl.constexpr = chunks[0].shape[1]
    matrix_chunks = load_chunks(row_ptr, len(chunks) * CHUNK, CHUNK)
    for i in tl.static_range(len(chunks)):
        accumulator = tl.dot(chunks[i], tl.trans(matrix_chunks[i]), accumulator)
    return accumulator


@triton.jit
def compute_position_logits(
    queries: tl.tuple,
    table_ptr: tl.tensor,
    query_position: tl.tensor,
    SIDE: tl.constexpr,
    ONE_HOT_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the logit of each key position along one grid axis, as [queries, ONE_HOT_SIZE].

    The last column is a large negative value, which masks the padding keys.
    """
    WIDTH: tl.constexpr = len(queries) * queries[0].shape[1]
    DTYPE: tl.constexpr = queries[0].dtype
    key_position = tl.arange(0, ONE_HOT_SIZE)[None, :]
    offset = key_position - query_position + SIDE - 1
    logits = tl.zeros(offset.shape, DTYPE)
    # The whole table would not fit in the registers.
    for start in tl.range(0, 2 * SIDE - 1, _BLOCK_OFFSETS, num_stages=1):
        table_rows = tl.minimum(start + tl.arange(0, _BLOCK_OFFSETS), 2 * SIDE - 2)[:, None]
        zeros = tl.zeros((offset.shape[0], _BLOCK_OFFSETS), tl.float32)
        offset_logits = multiply_transposed(queries, table_ptr + table_rows * WIDTH, zeros)
        offset_logits = (offset_logits * WIDTH**0.5).to(DTYPE)  # cancels the caller's WIDTH**-0.5
        gathered = tl.gather(offset_logits, offset % _BLOCK_OFFSETS, 1)
        logits = tl.where(offset >= start, gathered, logits)
    return tl.where(key_position == ONE_HOT_SIZE - 1, -30000.0, logits).to(DTYPE)


@triton.jit
def grid_attention_kernel(
    face_ptr: tl.tensor,
    body_ptr: tl.tensor,
    row_table_ptr: tl.tensor,
    column_table_ptr: tl.tensor,
    one_hot_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ONE_HOT_SIZE: tl.constexpr,
    VALUE_SPLITS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute one block of queries in one direction: face to body, or body to face.

    `face` and `body` are [B, T, 3 * WIDTH], the tables [2 * SIDE - 1, WIDTH], and `out`
    [B, T, 2 * WIDTH]. `one_hot` [padded T, 2, ONE_HOT_SIZE] encodes each key's row and column;
    padding keys have the last row index. The value channels are split among `VALUE_SPLITS`
    programs, so that each accumulator fits in registers.
    """
    TOKENS: tl.constexpr = SIDE * SIDE
    BLOCK_COUNT: tl.constexpr = (TOKENS + BLOCK_QUERIES - 1) // BLOCK_QUERIES
    VALUE_WIDTH: tl.constexpr = WIDTH // VALUE_SPLITS
    SCALE: tl.constexpr = WIDTH**-0.5 * LOG2_E
    block, value_offset = tl.program_id(0) // VALUE_SPLITS, tl.program_id(0) % VALUE_SPLITS
    value_offset *= VALUE_WIDTH
    sample, direction = block // BLOCK_COUNT // 2, block // BLOCK_COUNT % 2
    query_ptr, key_ptr = face_ptr, body_ptr
    if direction == 1:
        query_ptr, key_ptr = body_ptr, face_ptr
    query_ptr = tl.multiple_of(query_ptr, 16) + sample * TOKENS * 3 * WIDTH
    key_ptr = tl.multiple_of(key_ptr, 16) + sample * TOKENS * 3 * WIDTH + WIDTH

    rows, row_mask = compute_row_indices(block % BLOCK_COUNT, TOKENS, BLOCK_QUERIES)
    queries = load_chunks(query_ptr + rows * 3 * WIDTH, WIDTH, CHUNK)
    position_logits = (
        compute_position_logits(queries, row_table_ptr, rows // SIDE, SIDE, ONE_HOT_SIZE),
        compute_position_logits(queries, column_table_ptr, rows % SIDE, SIDE, ONE_HOT_SIZE),
    )

    maximum = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    denominator = tl.zeros((BLOCK_QUERIES,), tl.float32)
    accumulators = (tl.zeros((BLOCK_QUERIES, CHUNK), tl.float32),) * (VALUE_WIDTH // CHUNK)
    for start in range(0, TOKENS, BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)[:, None]
        row_ptr = key_ptr + tl.minimum(keys, TOKENS - 1) * 3 * WIDTH
        logits = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.float32)
        logits = multiply_transposed(position_logits, one_hot_ptr + keys * 2 * ONE_HOT_SIZE, logits)
        logits = multiply_transposed(queries, row_ptr, logits)
        new_maximum = tl.maximum(maximum, tl.max(logits, 1) * SCALE)
        weights = tl.exp2(logits * SCALE - new_maximum[:, None])
        rescale = tl.exp2(maximum - new_maximum)
        maximum, denominator = new_maximum, denominator * rescale + tl.sum(weights, 1)
        values = load_chunks(row_ptr + WIDTH + value_offset, VALUE_WIDTH, CHUNK)
        updated = ()  # type: tuple
        for i in tl.static_range(len(accumulators)):
            updated += (
                tl.dot(weights.to(values[i].dtype), values[i], accumulators[i] * rescale[:, None]),
            )
        accumulators = updated

    out_ptr += ((sample * TOKENS + rows) * 2 + direction) * WIDTH + value_offset
    for i in tl.static_range(len(accumulators)):
        columns = i * CHUNK + tl.arange(0, CHUNK)[None, :]
        tl.store(out_ptr + columns, accumulators[i] * (1 / denominator)[:, None], row_mask)


def _get_one_hot_size(side: int) -> int:
    return max(triton.next_power_of_2(side + 1), MIN_DOT_SIZE)


def list_launch_configs(inputs: Any, weights: Any, dtype: Any) -> list[LaunchConfig]:
    """Return the configurations, for square grids and widths that fit in registers."""
    _, side, grid_width, packed_width = inputs[0].shape
    width, position_width = packed_width // 3, 2 * _get_one_hot_size(side)
    # Each thread needs width / 2 registers for the accumulator, and half as many for the queries
    # if matmul operands are in registers.
    query_registers = (width + position_width) // 4 if has_register_matmul_operands() else 0
    feasible_splits = [
        count
        for count in (1, 2, 3)
        if width % (16 * count) == 0 and width // (2 * count) + query_registers <= _MAX_REGISTERS
    ]
    if side != grid_width or position_width > 256 or not feasible_splits:
        return []
    if not fits_int32_offsets(inputs[0].size):
        return []
    splits = feasible_splits[0]
    configs = []
    for block_queries, block_keys, warps, stages in [
        (64, 16, 4, 2),
        (64, 32, 4, 2),
        (128, 32, 8, 3),
        (128, 64, 8, 2),
        (64, 32, 4, 3),
    ]:
        options = {"VALUE_SPLITS": splits, "BLOCK_QUERIES": block_queries, "BLOCK_KEYS": block_keys}
        buffered_elements = max(
            stages * block_keys * (width + width // splits + position_width), 32 * width
        )
        shared_bytes = 2 * (block_queries * (width + position_width) + buffered_elements)
        configs.append(
            LaunchConfig(options | {"num_warps": warps, "num_stages": stages}, shared_bytes)
        )
    return configs


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, dtype: Any) -> Any:
    """Compute `operations.grid_attention` with `config`."""
    batch_size, side, _, packed_width = inputs[0].shape
    width, token_count, splits = packed_width // 3, side * side, config.options["VALUE_SPLITS"]
    tokens = np.arange(token_count)
    one_hot = np.zeros((64 * triton.cdiv(token_count, 64), 2, _get_one_hot_size(side)), dtype)
    one_hot[tokens, 0, tokens // side] = one_hot[tokens, 1, tokens % side] = 1
    one_hot[token_count:, 0, -1] = 1
    return launch_kernel(
        grid_attention_kernel,
        2 * batch_size * splits * triton.cdiv(token_count, config.options["BLOCK_QUERIES"]),
        jax.ShapeDtypeStruct((batch_size, side, side, 2 * width), dtype),
        *inputs,
        *(weights["rows"].astype(dtype), weights["columns"].astype(dtype), jnp.asarray(one_hot)),
        SIDE=side,
        WIDTH=width,
        CHUNK=get_chunk_width(width // splits),
        ONE_HOT_SIZE=one_hot.shape[2],
        **config.options,
    )
