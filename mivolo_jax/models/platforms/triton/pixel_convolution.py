"""The stem's first convolution, 7x7 at stride 2, on uint8 pixels.

A space-to-depth transform packs each 2x2 cell of pixels into 16 channels (RGB is padded to four).
The convolution is then 4x4 at stride 1.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from mivolo_jax.models.platforms import cuda
from mivolo_jax.models.platforms.triton import convolution
from mivolo_jax.models.platforms.triton.launch import (
    LaunchConfig,
    fits_int32_offsets,
    launch_kernel,
)
from mivolo_jax.models.platforms.triton.row_blocks import compute_row_indices

_BLOCK_CELLS = 128


@triton.jit
def pixel_cells_kernel(
    pixels_ptr: tl.tensor,
    cell_count: tl.tensor,
    cells_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    SHIFTS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    """Normalize pixels [B, HEIGHT, WIDTH, 3] into the layout of `cuda.to_padded_cells`."""
    ROWS: tl.constexpr = HEIGHT // 2 + 3
    COLUMNS: tl.constexpr = WIDTH // 2 + 3
    cells, cell_mask = compute_row_indices(tl.program_id(0), cell_count, BLOCK_CELLS)
    cell_channels = tl.arange(0, 16)[None, :]
    channel = cell_channels % 4
    row = cells // COLUMNS % ROWS * 2 + cell_channels // 8 - 3
    column = cells % COLUMNS * 2 + cell_channels // 4 % 2 - 3
    in_bounds = (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH) & (channel < 3)
    pixel = (cells // (ROWS * COLUMNS) * HEIGHT + row) * WIDTH + column
    pixel_values = tl.load(pixels_ptr + pixel * 3 + channel, in_bounds, 0).to(tl.float32)
    scale = tl.where(channel == 0, SCALES[0], tl.where(channel == 1, SCALES[1], SCALES[2]))
    shift = tl.where(channel == 0, SHIFTS[0], tl.where(channel == 1, SHIFTS[1], SHIFTS[2]))
    normalized = tl.where(in_bounds, pixel_values * scale + shift, 0.0)
    tl.store(cells_ptr + cells * 16 + cell_channels, normalized, cell_mask)


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for uint8 pixels and the widths that `convolution` supports."""
    (pixels,) = inputs
    batch_size, height, width, _ = pixels.shape
    features = weights["kernel"].shape[-1]
    if pixels.dtype != "uint8" or features not in convolution.SUPPORTED_WIDTHS:
        return []
    if not fits_int32_offsets(batch_size * (height // 2 + 3) * (width // 2 + 3) * features):
        return []
    return convolution.list_tilings(
        kernel_size=4, max_depth=64, features=features, height=height // 2
    )


def run_forward(
    config: LaunchConfig,
    inputs: Any,
    weights: Any,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    dtype: Any,
) -> Any:
    """Compute `operations.pixel_convolution` with `config`."""
    (pixels,) = inputs
    batch_size, height, width, _ = pixels.shape
    cells_type = jax.ShapeDtypeStruct((batch_size, height // 2 + 3, width // 2 + 3, 16), dtype)
    cells = launch_kernel(
        pixel_cells_kernel,
        triton.cdiv(cells_type.size // 16, _BLOCK_CELLS),
        cells_type,
        *(pixels, cells_type.size // 16),
        HEIGHT=height,
        WIDTH=width,
        SCALES=tuple(1 / (255 * x) for x in std),
        SHIFTS=tuple(-channel_mean / x for channel_mean, x in zip(mean, std, strict=True)),
        BLOCK_CELLS=_BLOCK_CELLS,
    )
    kernel = cuda.to_cell_kernel(weights["kernel"])
    return convolution.convolve(config, cells, kernel, weights.get("bias"), padding=0)
