"""A two-layer MLP, optionally fused with its LayerNorm and residual add.

The hidden activations are never written to global memory.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mivolo_jax.models.platforms.triton import residual_norm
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

# Up to this width, the normalized input and the accumulator both fit in registers. For wider
# inputs, the `residual_norm` kernel computes the LayerNorm first.
_MAX_WIDTH_WITH_NORM = 192
# The accumulator spans the full output width, so larger widths would spill registers.
_MAX_WIDTH, _MAX_WIDTH_WITH_DROP_PATH = 384, 256


@triton.jit
def mlp_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    drop_path_scale_ptr: tl.tensor,
    norm_scale_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    hidden_kernel_ptr: tl.tensor,
    hidden_bias_ptr: tl.tensor,
    out_kernel_ptr: tl.tensor,
    out_bias_ptr: tl.tensor,
    row_count: tl.tensor,
    out_ptr: tl.tensor,
    ROWS_PER_SAMPLE: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    HIDDEN_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """Store x + drop_path_scale * MLP(LayerNorm(x)) in `out`.

    Without the norm's weights, store residual + drop_path_scale * MLP(x). `residual` and
    `drop_path_scale` are optional. Rows are held as tuples of chunks of `CHUNK` columns.
    """
    DTYPE: tl.constexpr = hidden_kernel_ptr.dtype.element_ty
    rows, row_mask = compute_row_indices(tl.program_id(0), row_count, BLOCK_ROWS)
    chunks = load_chunks(x_ptr + rows * IN_WIDTH, IN_WIDTH, CHUNK)
    columns = tl.arange(0, CHUNK)[None, :]
    drop_path_scale = 1.0
    if drop_path_scale_ptr is not None:
        drop_path_scale = tl.load(drop_path_scale_ptr + rows // ROWS_PER_SAMPLE)
    accumulators = ()  # type: tuple
    for i in tl.static_range(WIDTH // CHUNK):
        initial = tl.zeros((BLOCK_ROWS, CHUNK), tl.float32)
        if norm_scale_ptr is not None:
            initial = chunks[i]
        if residual_ptr is not None:
            initial = tl.load(residual_ptr + rows * WIDTH + i * CHUNK + columns)
        accumulators += (initial + drop_path_scale * tl.load(out_bias_ptr + i * CHUNK + columns),)
    if norm_scale_ptr is not None:
        chunks = normalize_chunks(chunks, norm_scale_ptr, norm_bias_ptr, EPSILON, DTYPE)

    for start in range(0, HIDDEN_WIDTH, BLOCK_HIDDEN):
        hidden_indices = start + tl.arange(0, BLOCK_HIDDEN)
        hidden = multiply_chunks(chunks, hidden_kernel_ptr + hidden_indices[None, :], HIDDEN_WIDTH)
        hidden = drop_path_scale * compute_gelu(
            hidden + tl.load(hidden_bias_ptr + hidden_indices[None, :]), DTYPE
        )
        updated = ()  # type: tuple
        for i in tl.static_range(len(accumulators)):
            kernel = tl.load(out_kernel_ptr + hidden_indices[:, None] * WIDTH + i * CHUNK + columns)
            updated += (tl.dot(hidden.to(DTYPE), kernel, accumulators[i]),)
        accumulators = updated
    for i in tl.static_range(len(accumulators)):
        tl.store(out_ptr + rows * WIDTH + i * CHUNK + columns, accumulators[i], row_mask)


def list_launch_configs(inputs: Any, weights: Any, **options: Any) -> list[LaunchConfig]:
    """Return the configurations, for output widths whose accumulator fits in the registers."""
    x, drop_path_scale = inputs
    in_width, hidden_width = weights["hidden"]["kernel"].shape
    width = len(weights["out"]["bias"])
    if math.gcd(in_width, width) % 16 or width > (
        _MAX_WIDTH if drop_path_scale is None else _MAX_WIDTH_WITH_DROP_PATH
    ):
        return []
    if not fits_int32_offsets(x.size, x.size // in_width * width):
        return []
    tilings = [(64, 32, 4, 3), (64, 64, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3)]
    if width > 256:
        tilings = [(128, 16, 8, 4), (128, 16, 8, 2), (128, 32, 8, 2)]
    elif in_width > 256:
        tilings = [(64, 16, 4, 2), (64, 32, 4, 3), (128, 32, 8, 3)]
    return [
        LaunchConfig(
            {
                "BLOCK_ROWS": block_rows,
                "BLOCK_HIDDEN": block_hidden,
                "num_warps": warps,
                "num_stages": stages,
            },
            shared_bytes=(
                2 * (stages * block_hidden * (in_width + width) + block_rows * in_width) + 2048
            ),
        )
        for block_rows, block_hidden, warps, stages in tilings
        if hidden_width % block_hidden == 0
    ]


def _can_fuse_norm(weights: Any) -> bool:
    return "norm" in weights and len(weights["norm"]["scale"]) <= _MAX_WIDTH_WITH_NORM


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, epsilon: float, dtype: Any) -> Any:
    """Compute `operations.mlp` with `config`."""
    x, drop_path_scale = inputs
    in_width, hidden_width = weights["hidden"]["kernel"].shape
    width, row_count = len(weights["out"]["bias"]), x.size // in_width
    residual, norm = None, weights["norm"] if _can_fuse_norm(weights) else {}
    if "norm" in weights and not norm:
        norm_config = residual_norm.list_launch_configs((x,), weights["norm"])[0]
        residual, x = residual_norm.run_forward(norm_config, (x,), weights["norm"], epsilon, dtype)
    return launch_kernel(
        mlp_kernel,
        triton.cdiv(row_count, config.options["BLOCK_ROWS"]),
        jax.ShapeDtypeStruct((*x.shape[:-1], width), jnp.float32),
        *(x, residual, drop_path_scale, norm.get("scale"), norm.get("bias")),
        *(weights["hidden"]["kernel"].astype(dtype), weights["hidden"]["bias"]),
        *(weights["out"]["kernel"].astype(dtype), weights["out"]["bias"], row_count),
        ROWS_PER_SAMPLE=None if drop_path_scale is None else math.prod(x.shape[1:-1]),
        IN_WIDTH=in_width,
        HIDDEN_WIDTH=hidden_width,
        WIDTH=width,
        CHUNK=get_chunk_width(math.gcd(in_width, width)),
        EPSILON=epsilon,
        **config.options,
    )
