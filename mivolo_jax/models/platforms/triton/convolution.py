"""The stem's stride-1 convolutions as implicit matmuls, fused with their bias and ReLU.

Axes: B batch, H height, W width, C channels, O output channels, K kernel size.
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
from mivolo_jax.models.platforms.triton.row_blocks import compute_row_indices

SUPPORTED_WIDTHS = (16, 32, 64, 128)


@triton.jit
def convolution_kernel(
    x_ptr: tl.tensor,
    kernel_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    strip_count: tl.tensor,
    out_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FEATURES: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    PADDING: tl.constexpr,
    STRIP_ROWS: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Store ReLU(convolution + bias) in `out`, or only the convolution if there is no bias.

    `out` is [B, HEIGHT, WIDTH, FEATURES]. A strip is `STRIP_ROWS` vertically adjacent output
    pixels, which share most of their input rows. One row of the convolution kernel reads
    KERNEL_SIZE * CHANNELS contiguous inputs, which are reduced in blocks of `BLOCK_DEPTH`.
    """
    IN_HEIGHT: tl.constexpr = HEIGHT + KERNEL_SIZE - 1 - 2 * PADDING
    IN_WIDTH: tl.constexpr = WIDTH + KERNEL_SIZE - 1 - 2 * PADDING
    strips, strip_mask = compute_row_indices(tl.program_id(0), strip_count, BLOCK_STRIPS)
    row_in_batch, column = strips // WIDTH * STRIP_ROWS, strips % WIDTH
    sample, row = row_in_batch // HEIGHT, row_in_batch % HEIGHT
    x_ptr += ((sample * IN_HEIGHT + row - PADDING) * IN_WIDTH + column - PADDING) * CHANNELS
    features = tl.arange(0, FEATURES)[None, :]
    accumulators = (tl.zeros((BLOCK_STRIPS, FEATURES), tl.float32),) * STRIP_ROWS
    for start in range(0, KERNEL_SIZE * CHANNELS, BLOCK_DEPTH):
        inner_indices = start + tl.arange(0, BLOCK_DEPTH)
        in_column = column + start // CHANNELS - PADDING
        tiles = ()  # type: tuple
        for y in tl.static_range(STRIP_ROWS + KERNEL_SIZE - 1):
            tile_ptr = x_ptr + y * IN_WIDTH * CHANNELS + inner_indices[None, :]
            if PADDING > 0:
                in_bounds = (row + y >= PADDING) & (row + y < IN_HEIGHT + PADDING)
                tiles += (
                    tl.load(tile_ptr, in_bounds & (in_column >= 0) & (in_column < IN_WIDTH), 0.0),
                )
            else:
                tiles += (tl.load(tile_ptr),)
        for y in tl.static_range(KERNEL_SIZE):
            kernel = tl.load(
                kernel_ptr
                + (y * KERNEL_SIZE * CHANNELS + inner_indices[:, None]) * FEATURES
                + features
            )
            updated = ()  # type: tuple
            for i in tl.static_range(STRIP_ROWS):
                updated += (tl.dot(tiles[y + i], kernel, accumulators[i]),)
            accumulators = updated
    for i in tl.static_range(STRIP_ROWS):
        out = accumulators[i]
        if bias_ptr is not None:
            out = tl.maximum(out + tl.load(bias_ptr + features), 0.0, tl.PropagateNan.ALL)
        offsets = ((row_in_batch + i) * WIDTH + column) * FEATURES + features
        tl.store(out_ptr + offsets, out, strip_mask)


def list_tilings(
    kernel_size: int, max_depth: int, features: int, height: int
) -> list[LaunchConfig]:
    """Return the block sizes for `height` output rows, with `BLOCK_DEPTH` up to `max_depth`."""
    configs = []
    for strip_rows, strips, depth, warps, stages in [
        (2, 64, 32, 4, 3),
        (4, 64, 32, 4, 3),
        (1, 128, 16, 4, 3),
        (4, 64, 16, 4, 4),
        (4, 128, 32, 8, 3),
    ]:
        depth, warps = min(depth, max_depth), 8 if features > 64 else warps
        accumulator_registers = strip_rows * strips * features // (32 * warps)
        if height % strip_rows == 0 and accumulator_registers <= 128:
            options = {"STRIP_ROWS": strip_rows, "BLOCK_STRIPS": strips, "BLOCK_DEPTH": depth}
            tile_count = strip_rows + kernel_size - 1
            stage_bytes = 2 * depth * (tile_count * strips + kernel_size * features)
            options |= {"num_warps": warps, "num_stages": stages}
            configs.append(LaunchConfig(options, stages * stage_bytes + 4096))
    return list({config.name: config for config in configs}.values())


def convolve(config: LaunchConfig, x: Any, kernel: Any, bias: Any, padding: int) -> Any:
    """Launch `convolution_kernel` on `x` [B, H, W, C] and the weights `kernel` [K, K, C, O]."""
    kernel_size, _, channels, features = kernel.shape
    height, width = (side + 2 * padding - kernel_size + 1 for side in x.shape[1:3])
    strip_count = len(x) * height * width // config.options["STRIP_ROWS"]
    return launch_kernel(
        convolution_kernel,
        triton.cdiv(strip_count, config.options["BLOCK_STRIPS"]),
        jax.ShapeDtypeStruct((len(x), height, width, features), x.dtype),
        *(x, kernel.astype(x.dtype), bias, strip_count),
        HEIGHT=height,
        WIDTH=width,
        CHANNELS=channels,
        FEATURES=features,
        KERNEL_SIZE=kernel_size,
        PADDING=padding,
        **config.options,
    )


def list_launch_configs(inputs: Any, weights: Any, dtype: Any) -> list[LaunchConfig]:
    """Return the configurations, for 3x3 kernels with channel counts in `SUPPORTED_WIDTHS`."""
    (x,) = inputs
    kernel_size, _, channels, features = weights["kernel"].shape
    if kernel_size != 3 or channels not in SUPPORTED_WIDTHS or features not in SUPPORTED_WIDTHS:
        return []
    if not fits_int32_offsets(x.size, x.size // channels * features):
        return []
    return list_tilings(kernel_size, channels, features, x.shape[1])


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, dtype: Any) -> Any:
    """Compute `operations.convolution` with `config`."""
    return convolve(config, inputs[0], weights["kernel"], weights.get("bias"), padding=1)
