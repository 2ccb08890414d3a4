"""Outlook attention's softmax, unfold, weighting and fold, for 3x3 windows at stride 2.

Values are [B, H, W, C]. The pixel grid is divided into 2x2 cells, and one window is centered on the
top-left pixel of each cell. Logits are [B, H/2, W/2, LOGIT_STRIDE]: each window has 9 * 9 * heads,
ordered (output position P, input position Q, head) and padded to LOGIT_STRIDE.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import LOG2_E, compute_row_indices

_LANE_CHANNELS = tl.constexpr(8)  # channels per thread: one 16-byte load


@triton.jit
def locate_cells(cells: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the row, column and flat index of each cell's top-left pixel."""
    row_in_batch, column = cells // (WIDTH // 2) * 2, cells % (WIDTH // 2) * 2
    return row_in_batch % HEIGHT, column, row_in_batch * WIDTH + column


@triton.jit
def load_weights(
    weights_ptr: tl.tensor, Q_STRIDE: tl.constexpr, APPLY_SOFTMAX: tl.constexpr
) -> tl.tuple:
    """Load a window's nine attention weights, and return them with their normalization factor.

    With `APPLY_SOFTMAX`, the stored values are logits. Otherwise they are probabilities, and the
    factor is 1.
    """
    weights = ()  # type: tuple
    for q in tl.static_range(9):
        weights += (tl.load(weights_ptr + q * Q_STRIDE).to(tl.float32),)
    denominator = tl.full(weights_ptr.shape, 1.0, tl.float32)
    if APPLY_SOFTMAX:
        maximum = weights[0]
        for q in tl.static_range(1, 9):
            maximum = tl.maximum(maximum, weights[q])
        exponentials = ()  # type: tuple
        denominator = tl.zeros(weights_ptr.shape, tl.float32)
        for q in tl.static_range(9):
            exponentials += (tl.exp2(weights[q] * LOG2_E - maximum * LOG2_E),)
            denominator += exponentials[q]
        weights = exponentials
    return weights, 1 / denominator


@triton.jit
def outlook_kernel(
    logits_ptr: tl.tensor,
    values_ptr: tl.tensor,
    lane_count: tl.tensor,
    out_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
) -> None:
    """Compute each cell's output from the four windows that overlap the cell.

    A lane is one GPU thread, which computes eight channels of one cell.

    With `TRANSPOSE`, `logits_ptr` holds probabilities, and P and Q are exchanged. Applied to the
    cotangent, that gives the gradient of the values.
    """
    LANES_PER_CELL: tl.constexpr = CHANNELS // _LANE_CHANNELS
    lanes, lane_mask = compute_row_indices(tl.program_id(0), lane_count, BLOCK_LANES)
    cells, channel = lanes // LANES_PER_CELL, lanes % LANES_PER_CELL * _LANE_CHANNELS
    row, column, pixel = locate_cells(cells, HEIGHT, WIDTH)
    offsets = pixel * CHANNELS + channel + tl.arange(0, _LANE_CHANNELS)[None, :]
    logits_ptr += cells * LOGIT_STRIDE + channel // (CHANNELS // HEADS)
    P_STRIDE: tl.constexpr = HEADS if TRANSPOSE else 9 * HEADS
    Q_STRIDE: tl.constexpr = 9 * HEADS if TRANSPOSE else HEADS

    neighborhood = ()  # type: tuple  # 5x5 pixels, starting at offset (-1, -1)
    for y in tl.static_range(-1, 4):
        for x in tl.static_range(-1, 4):
            in_bounds = (
                (row + y >= 0) & (row + y < HEIGHT) & (column + x >= 0) & (column + x < WIDTH)
            )
            pixel_ptr = values_ptr + offsets + (y * WIDTH + x) * CHANNELS
            neighborhood += (tl.load(pixel_ptr, in_bounds, 0.0),)

    for y in tl.static_range(2):
        for x in tl.static_range(2):
            accumulator = tl.zeros((BLOCK_LANES, _LANE_CHANNELS), tl.float32)
            # An odd row or column also lies in the next window.
            for window_y in tl.static_range(y + 1):
                for window_x in tl.static_range(x + 1):
                    has_window = (row + 2 * window_y < HEIGHT) & (column + 2 * window_x < WIDTH)
                    window_offset = tl.where(has_window, window_y * (WIDTH // 2) + window_x, 0)
                    position = (y + 1 - 2 * window_y) * 3 + x + 1 - 2 * window_x
                    weights_ptr = logits_ptr + window_offset * LOGIT_STRIDE + position * P_STRIDE
                    weights, normalizer = load_weights(weights_ptr, Q_STRIDE, not TRANSPOSE)
                    normalizer = tl.where(has_window, normalizer, 0.0)
                    for q in tl.static_range(9):
                        value = neighborhood[(2 * window_y + q // 3) * 5 + 2 * window_x + q % 3]
                        accumulator += weights[q] * normalizer * value.to(tl.float32)
            tl.store(out_ptr + offsets + (y * WIDTH + x) * CHANNELS, accumulator, lane_mask)


@triton.jit
def outlook_logit_gradient_kernel(
    logits_ptr: tl.tensor,
    values_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    window_count: tl.tensor,
    d_logits_ptr: tl.tensor,
    probabilities_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    BLOCK_WINDOWS: tl.constexpr,
) -> None:
    """Store the gradient and the softmax of the logits. `windows` indexes (cell, head) pairs."""
    HEAD_DIM: tl.constexpr = CHANNELS // HEADS
    windows, window_mask = compute_row_indices(tl.program_id(0), window_count, BLOCK_WINDOWS)
    cells, head = windows // HEADS, windows % HEADS
    row, column, pixel = locate_cells(cells, HEIGHT, WIDTH)
    offsets = (pixel - WIDTH - 1) * CHANNELS + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    values = ()  # type: tuple
    for q in tl.static_range(9):
        in_bounds = (row + q // 3 > 0) & (column + q % 3 > 0)
        value = tl.load(values_ptr + offsets + (q // 3 * WIDTH + q % 3) * CHANNELS, in_bounds, 0.0)
        values += (value.to(tl.float32),)

    for p in range(9):
        in_bounds = (row + p // 3 > 0) & (column + p % 3 > 0)
        d_out = tl.load(d_out_ptr + offsets + (p // 3 * WIDTH + p % 3) * CHANNELS, in_bounds, 0.0)
        logit_offsets = cells * LOGIT_STRIDE + p * 9 * HEADS + head
        weights, normalizer = load_weights(logits_ptr + logit_offsets, HEADS, APPLY_SOFTMAX=True)
        d_probabilities = ()  # type: tuple
        delta = 0.0
        for q in tl.static_range(9):
            d_probabilities += (tl.sum(d_out.to(tl.float32) * values[q], 1, keep_dims=True),)
            delta += weights[q] * normalizer * d_probabilities[q]
        for q in tl.static_range(9):
            probability = weights[q] * normalizer
            d_logit = probability * (d_probabilities[q] - delta)
            tl.store(d_logits_ptr + logit_offsets + q * HEADS, d_logit, window_mask)
            tl.store(probabilities_ptr + logit_offsets + q * HEADS, probability, window_mask)
    for start in range(81 * HEADS, LOGIT_STRIDE, HEADS):
        is_padding = window_mask & (start + head < LOGIT_STRIDE)
        tl.store(d_logits_ptr + cells * LOGIT_STRIDE + start + head, 0.0, is_padding)


def list_launch_configs(inputs: Any, weights: Any, heads: int, dtype: Any) -> list[LaunchConfig]:
    """Return the configurations, for head dimensions of 8, 16, 32 or 64."""
    values, logits = inputs
    if values.shape[-1] // heads not in (8, 16, 32, 64):
        return []
    if not fits_int32_offsets(values.size, logits.size):
        return []
    return [LaunchConfig({"num_warps": warps}, shared_bytes=1024 * warps) for warps in (4, 2, 8)]


def _get_shape_constants(values: Any, logits: Any, heads: int) -> dict[str, int]:
    constants = dict(zip(("HEIGHT", "WIDTH", "CHANNELS"), values.shape[1:], strict=True))
    return constants | {"HEADS": heads, "LOGIT_STRIDE": logits.shape[-1]}


def _mix_values(config: LaunchConfig, values: Any, logits: Any, heads: int, transpose: bool) -> Any:
    lane_count = values.size // (4 * _LANE_CHANNELS.value)
    block_lanes = 32 * config.options["num_warps"]
    return launch_kernel(
        outlook_kernel,
        triton.cdiv(lane_count, block_lanes),
        jax.ShapeDtypeStruct(values.shape, values.dtype),
        *(logits, values, lane_count),
        **_get_shape_constants(values, logits, heads),
        TRANSPOSE=transpose,
        BLOCK_LANES=block_lanes,
        **config.options,
    )


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, heads: int, dtype: Any) -> Any:
    """Compute `operations.outlook_attention` with `config`."""
    values, logits = inputs
    return _mix_values(config, values, logits, heads, transpose=False)


def run_training_forward(config: LaunchConfig, inputs: Any, weights: Any, **options: Any) -> Any:
    """Return the result of `run_forward`, and the arrays that `run_backward` reads."""
    return run_forward(config, inputs, weights, **options), inputs


def run_backward(config: LaunchConfig, saved: Any, cotangent: Any, heads: int, dtype: Any) -> Any:
    """Return the gradients of the inputs and weights, from `saved` and the `cotangent`."""
    values, logits = saved
    window_count = logits.size // logits.shape[-1] * heads
    lanes_per_window = values.shape[-1] // heads // _LANE_CHANNELS.value
    block_windows = 32 * config.options["num_warps"] // lanes_per_window
    d_logits, probabilities = launch_kernel(
        outlook_logit_gradient_kernel,
        triton.cdiv(window_count, block_windows),
        (jax.ShapeDtypeStruct(logits.shape, logits.dtype),) * 2,
        *(logits, values, cotangent, window_count),
        **_get_shape_constants(values, logits, heads),
        BLOCK_WINDOWS=block_windows,
        **config.options,
    )
    return (_mix_values(config, cotangent, probabilities, heads, transpose=True), d_logits), {}
