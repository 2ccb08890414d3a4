"""Device functions on a block of rows, which several kernels share.

Triton's tile dimensions must be powers of two, so rows of width 192 or 384 are held as a tuple of
equal chunks, each [rows, CHUNK].
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MIN_DOT_SIZE = 16  # the smallest operand dimension for `tl.dot`


def get_chunk_width(width: int, limit: int = 128) -> int:
    """Return the largest power of two that divides `width`, up to the power of two `limit`."""
    return math.gcd(width, limit)


@triton.jit
def compute_row_indices(
    block_index: tl.tensor, row_count: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tl.tuple:
    """Return a block's row indices [rows, 1], clamped for loads, and the mask for stores."""
    rows = block_index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return tl.minimum(rows, row_count - 1), rows < row_count


@triton.jit
def load_chunks(row_ptr: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Load the rows that start at `row_ptr` [rows, 1], as a tuple of chunks."""
    chunks = ()  # type: tuple
    for start in tl.static_range(0, WIDTH, CHUNK):
        chunks += (tl.load(row_ptr + start + tl.arange(0, CHUNK)[None, :]),)
    return chunks


@triton.jit
def compute_moments(chunks: tl.tuple, EPSILON: tl.constexpr) -> tl.tuple:
    """Return each row's mean and the inverse of its standard deviation, both [rows, 1]."""
    WIDTH: tl.constexpr = len(chunks) * chunks[0].shape[1]
    total, squares = tl.zeros_like(chunks[0]), tl.zeros_like(chunks[0])
    for i in tl.static_range(len(chunks)):
        total += chunks[i]
    mean = tl.sum(total, 1, keep_dims=True) / WIDTH
    for i in tl.static_range(len(chunks)):
        squares += (chunks[i] - mean) * (chunks[i] - mean)
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit
def apply_affine(
    standardized: tl.tensor, scale_ptr: tl.tensor, bias_ptr: tl.tensor, CHUNK_INDEX: tl.constexpr
) -> tl.tensor:
    """Apply LayerNorm's scale and bias to the `standardized` chunk at `CHUNK_INDEX`."""
    columns = CHUNK_INDEX * standardized.shape[1] + tl.arange(0, standardized.shape[1])[None, :]
    return standardized * tl.load(scale_ptr + columns) + tl.load(bias_ptr + columns)


@triton.jit
def normalize_chunks(
    chunks: tl.tuple,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Return the LayerNorm of float32 rows, in `DTYPE`."""
    mean, inverse_std = compute_moments(chunks, EPSILON)
    normalized = ()  # type: tuple
    for i in tl.static_range(len(chunks)):
        standardized = (chunks[i] - mean) * inverse_std
        normalized += (apply_affine(standardized, scale_ptr, bias_ptr, i).to(DTYPE),)
    return normalized


@triton.jit
def multiply_chunks(chunks: tl.tuple, column_ptr: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    """Return `chunks` @ M, where M's columns start at `column_ptr` [1, columns]."""
    CHUNK: tl.constexpr = chunks[0].shape[1]
    accumulator = tl.zeros((chunks[0].shape[0], column_ptr.shape[1]), tl.float32)
    for i in tl.static_range(len(chunks)):
        matrix = tl.load(column_ptr + (i * CHUNK + tl.arange(0, CHUNK)[:, None]) * row_stride)
        accumulator = tl.dot(chunks[i], matrix, accumulator)
    return accumulator


@triton.jit
def compute_gelu(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the exact GELU if `DTYPE` is float32, else the tanh approximation, like `ops.gelu`."""
    # sqrt(2 / pi) * (x + 0.044715 * x ** 3)
    tanh_input = x * (0.7978845608028654 + 0.035677408136300125 * x * x)
    if tl.float32 == DTYPE:
        erf = tl.erf(x * 0.7071067811865476)  # x / sqrt(2)
    elif _IS_INTERPRETED:
        erf = 2 * tl.sigmoid(2 * tanh_input) - 1
    else:
        erf = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [tanh_input], tl.float32, is_pure=True, pack=1
        )
    half_x = 0.5 * x
    return half_x * erf + half_x
