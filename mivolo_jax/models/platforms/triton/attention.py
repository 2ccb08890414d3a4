"""Flash attention over a few hundred tokens, on packed queries, keys and values.

The input's layout is [batch B, tokens T, 3, heads N, head dimension]. The last block of keys may be
smaller than the others, so 196 tokens are padded to 208 instead of 256.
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
from mivolo_jax.models.platforms.triton.row_blocks import LOG2_E, MIN_DOT_SIZE, compute_row_indices


@triton.jit
def load_head(row_ptr: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Load one head of the tokens at `row_ptr` [tokens, 1], zero-padded to `PADDED_DIM`."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    return tl.load(row_ptr + channels, channels < HEAD_DIM, 0.0)


@triton.jit
def store_head(
    row_ptr: tl.tensor, x: tl.tensor, row_mask: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    """Store `x` without its padding at `row_ptr` [tokens, 1], where `row_mask` is true."""
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(row_ptr + channels, x, row_mask & (channels < HEAD_DIM))


@triton.jit
def attend_to_block(
    state: tl.tuple,
    query: tl.tensor,
    head_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_offsets: tl.tensor,
    start: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    """Update the online softmax `state` (maximum, denominator, weighted sum) with a key block."""
    maximum, denominator, accumulator = state
    keys = start + tl.arange(0, BLOCK_KEYS)
    key_ptr = head_ptr + (tl.minimum(keys, TOKENS - 1) if IS_PARTIAL else keys)[:, None] * 3 * WIDTH
    logits = tl.dot(query, tl.trans(load_head(key_ptr + WIDTH, HEAD_DIM, query.shape[1])))
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + bias_offsets + keys[None, :]).to(tl.float32) * HEAD_DIM**0.5
    if IS_PARTIAL:
        logits = tl.where(keys[None, :] < TOKENS, logits, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(logits, 1) * SCALE)
    weights = tl.exp2(logits * SCALE - new_maximum[:, None])
    rescale = tl.exp2(maximum - new_maximum)
    values = load_head(key_ptr + 2 * WIDTH, HEAD_DIM, query.shape[1])
    accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None])
    return new_maximum, denominator * rescale + tl.sum(weights, 1), accumulator


@triton.jit
def attention_kernel(
    qkv_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_denominator_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LAST_BLOCK_KEYS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute attention for one block of queries of one head.

    `log_denominator` [B, N, T] receives the base-2 logarithm of the softmax denominator.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    BLOCK_COUNT: tl.constexpr = (TOKENS + BLOCK_QUERIES - 1) // BLOCK_QUERIES
    sample_head = tl.program_id(0) // BLOCK_COUNT
    sample, head = sample_head // HEADS, sample_head % HEADS
    rows, row_mask = compute_row_indices(tl.program_id(0) % BLOCK_COUNT, TOKENS, BLOCK_QUERIES)
    head_ptr = qkv_ptr + sample * TOKENS * 3 * WIDTH + head * HEAD_DIM
    query = load_head(head_ptr + rows * 3 * WIDTH, HEAD_DIM, PADDED_DIM)
    bias_offsets = (head * TOKENS + rows) * BIAS_STRIDE
    state = (
        tl.full((BLOCK_QUERIES,), -1e30, tl.float32),
        tl.zeros((BLOCK_QUERIES,), tl.float32),
        tl.zeros((BLOCK_QUERIES, PADDED_DIM), tl.float32),
    )
    LAST_BLOCK_START: tl.constexpr = TOKENS // BLOCK_KEYS * BLOCK_KEYS
    for start in range(0, LAST_BLOCK_START, BLOCK_KEYS):
        state = attend_to_block(
            state, query, head_ptr, bias_ptr, bias_offsets, start,
            TOKENS, WIDTH, HEAD_DIM, BLOCK_KEYS, IS_PARTIAL=False,
        )  # fmt: skip
    if LAST_BLOCK_START < TOKENS:
        state = attend_to_block(
            state, query, head_ptr, bias_ptr, bias_offsets, LAST_BLOCK_START,
            TOKENS, WIDTH, HEAD_DIM, LAST_BLOCK_KEYS, IS_PARTIAL=True,
        )  # fmt: skip
    maximum, denominator, accumulator = state
    out_ptr += (sample * TOKENS + rows) * WIDTH + head * HEAD_DIM
    store_head(out_ptr, accumulator * (1 / denominator)[:, None], row_mask, HEAD_DIM)
    if log_denominator_ptr is not None:
        log_denominator = (maximum + tl.log2(denominator))[:, None]
        tl.store(log_denominator_ptr + sample_head * TOKENS + rows, log_denominator, row_mask)


@triton.jit
def attention_gradient_kernel(
    qkv_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    log_denominator_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    d_qkv_ptr: tl.tensor,
    d_logits_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_STEP: tl.constexpr,
) -> None:
    """Compute the key and value gradients, then the query gradients, of one token block and head.

    `delta` [B, N, T] is out * d_out summed over the head dimension, as in FlashAttention-2.
    `d_logits` is [B, N, T, BIAS_STRIDE].
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    BLOCK_COUNT: tl.constexpr = (TOKENS + BLOCK_ROWS - 1) // BLOCK_ROWS
    sample_head = tl.program_id(0) // BLOCK_COUNT
    sample, head = sample_head // HEADS, sample_head % HEADS
    block = tl.program_id(0) % BLOCK_COUNT
    rows, row_mask = compute_row_indices(block, TOKENS, BLOCK_ROWS)
    qkv_ptr += sample * TOKENS * 3 * WIDTH + head * HEAD_DIM
    d_qkv_ptr += (sample * TOKENS + rows) * 3 * WIDTH + head * HEAD_DIM
    d_out_ptr += sample * TOKENS * WIDTH + head * HEAD_DIM
    log_denominator_ptr += sample_head * TOKENS
    delta_ptr += sample_head * TOKENS

    key = load_head(qkv_ptr + rows * 3 * WIDTH + WIDTH, HEAD_DIM, PADDED_DIM)
    value = load_head(qkv_ptr + rows * 3 * WIDTH + 2 * WIDTH, HEAD_DIM, PADDED_DIM)
    d_key, d_value = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    for start in range(0, TOKENS, BLOCK_STEP):
        indices = start + tl.arange(0, BLOCK_STEP)
        clamped = tl.minimum(indices, TOKENS - 1)
        queries = load_head(qkv_ptr + clamped[:, None] * 3 * WIDTH, HEAD_DIM, PADDED_DIM)
        d_outs = load_head(d_out_ptr + clamped[:, None] * WIDTH, HEAD_DIM, PADDED_DIM)
        logits = tl.dot(key, tl.trans(queries)) * (SCALE * LOG2_E)  # [keys, queries]
        if bias_ptr is not None:
            bias_columns = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
            bias_offsets = (head * TOKENS + clamped[None, :]) * BIAS_STRIDE
            logits += tl.load(bias_ptr + bias_offsets + bias_columns).to(tl.float32) * LOG2_E
        log_denominators = tl.load(log_denominator_ptr + indices, indices < TOKENS, float("inf"))
        weights = tl.exp2(logits - log_denominators[None, :])
        d_value = tl.dot(weights.to(key.dtype), d_outs, d_value)
        d_weights = tl.dot(value, tl.trans(d_outs)) - tl.load(delta_ptr + clamped)[None, :]
        d_key = tl.dot((weights * d_weights).to(key.dtype), queries, d_key)
    store_head(d_qkv_ptr + WIDTH, d_key * SCALE, row_mask, HEAD_DIM)
    store_head(d_qkv_ptr + 2 * WIDTH, d_value, row_mask, HEAD_DIM)

    query = load_head(qkv_ptr + rows * 3 * WIDTH, HEAD_DIM, PADDED_DIM)
    d_out = load_head(d_out_ptr + rows * WIDTH, HEAD_DIM, PADDED_DIM)
    log_denominator = tl.load(log_denominator_ptr + rows)
    delta = tl.load(delta_ptr + rows)
    d_query = tl.zeros(query.shape, tl.float32)
    for start in range(0, TOKENS, BLOCK_STEP):
        indices = start + tl.arange(0, BLOCK_STEP)
        key_ptr = qkv_ptr + tl.minimum(indices, TOKENS - 1)[:, None] * 3 * WIDTH + WIDTH
        keys = load_head(key_ptr, HEAD_DIM, PADDED_DIM)
        values = load_head(key_ptr + WIDTH, HEAD_DIM, PADDED_DIM)
        logits = tl.dot(query, tl.trans(keys)) * (SCALE * LOG2_E)  # [queries, keys]
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + (head * TOKENS + rows) * BIAS_STRIDE + indices[None, :])
            logits += bias.to(tl.float32) * LOG2_E
        weights = tl.where(indices[None, :] < TOKENS, tl.exp2(logits - log_denominator), 0.0)
        d_logits = (weights * (tl.dot(d_out, tl.trans(values)) - delta)).to(query.dtype)
        d_query = tl.dot(d_logits, keys, d_query)
        if d_logits_ptr is not None:
            offsets = (sample_head * TOKENS + rows) * BIAS_STRIDE + indices[None, :]
            tl.store(d_logits_ptr + offsets, d_logits, row_mask)
    store_head(d_qkv_ptr, d_query * SCALE, row_mask, HEAD_DIM)


def _get_constants(qkv: Any, heads: int) -> dict[str, int]:
    token_count, head_dim = qkv.shape[1], qkv.shape[2] // (3 * heads)
    return {
        "TOKENS": token_count,
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "BIAS_STRIDE": 64 * triton.cdiv(token_count, 64),  # so that bias loads need no mask
        "PADDED_DIM": max(triton.next_power_of_2(head_dim), MIN_DOT_SIZE),
    }


def _pad_bias(weights: Any, constants: dict[str, int], dtype: Any) -> Any:
    if "bias" not in weights:
        return None
    padding = constants["BIAS_STRIDE"] - constants["TOKENS"]
    return jnp.pad(weights["bias"].astype(dtype), [(0, 0), (0, 0), (0, padding)])


def list_launch_configs(inputs: Any, weights: Any, heads: int, dtype: Any) -> list[LaunchConfig]:
    """Return the configurations, for head dimensions up to 64 that are multiples of 8."""
    (qkv,) = inputs
    constants = _get_constants(qkv, heads)
    logit_count = qkv.shape[0] * heads * constants["TOKENS"] * constants["BIAS_STRIDE"]
    if constants["HEAD_DIM"] % 8 or constants["HEAD_DIM"] > 64:
        return []
    if not fits_int32_offsets(qkv.size, logit_count if "bias" in weights else 0):
        return []
    return [
        LaunchConfig(
            {
                "BLOCK_QUERIES": block_queries,
                "BLOCK_KEYS": block_keys,
                "num_warps": warps,
                "num_stages": stages,
            },
            shared_bytes=2 * (stages * block_keys * (128 + block_queries) + 256 * block_queries),
        )
        for block_queries, block_keys, warps, stages in [
            (64, 32, 4, 3),
            (64, 64, 4, 3),
            (128, 64, 4, 2),
            (32, 64, 2, 2),
        ]
    ]


def _launch_forward(
    config: LaunchConfig, qkv: Any, weights: Any, heads: int, is_training: bool
) -> Any:
    constants = _get_constants(qkv, heads)
    batch_size, token_count, packed_width = qkv.shape
    remainder = token_count % config.options["BLOCK_KEYS"]
    log_denominator = jax.ShapeDtypeStruct((batch_size, heads, token_count), jnp.float32)
    return launch_kernel(
        attention_kernel,
        batch_size * heads * triton.cdiv(token_count, config.options["BLOCK_QUERIES"]),
        (
            jax.ShapeDtypeStruct((batch_size, token_count, packed_width // 3), qkv.dtype),
            log_denominator if is_training else None,
        ),
        *(qkv, _pad_bias(weights, constants, qkv.dtype)),
        **constants,
        LAST_BLOCK_KEYS=max(triton.next_power_of_2(remainder), MIN_DOT_SIZE),
        **config.options,
    )


def run_forward(config: LaunchConfig, inputs: Any, weights: Any, heads: int, dtype: Any) -> Any:
    """Compute `operations.attention` with `config`."""
    return _launch_forward(config, inputs[0], weights, heads, is_training=False)[0]


def run_training_forward(
    config: LaunchConfig, inputs: Any, weights: Any, heads: int, dtype: Any
) -> Any:
    """Return the result of `run_forward`, and the arrays that `run_backward` reads."""
    out, log_denominator = _launch_forward(config, inputs[0], weights, heads, is_training=True)
    return out, (inputs[0], weights, out, log_denominator)


def run_backward(config: LaunchConfig, saved: Any, cotangent: Any, heads: int, dtype: Any) -> Any:
    """Return the gradients of the inputs and weights, from `saved` and the `cotangent`."""
    qkv, weights, out, log_denominator = saved
    constants = _get_constants(qkv, heads)
    batch_size, token_count, _ = qkv.shape
    out_times_d_out = out.astype(jnp.float32) * cotangent.astype(jnp.float32)
    delta = out_times_d_out.reshape(batch_size, token_count, heads, -1).sum(-1).swapaxes(1, 2)
    d_logits_type = jax.ShapeDtypeStruct((*delta.shape, constants["BIAS_STRIDE"]), dtype)
    block_rows = min(config.options["BLOCK_QUERIES"], 64)
    d_qkv, d_logits = launch_kernel(
        attention_gradient_kernel,
        batch_size * heads * triton.cdiv(token_count, block_rows),
        (jax.ShapeDtypeStruct(qkv.shape, dtype), d_logits_type if "bias" in weights else None),
        *(qkv, _pad_bias(weights, constants, dtype), cotangent, log_denominator, delta),
        **constants,
        BLOCK_ROWS=block_rows,
        BLOCK_STEP=config.options["BLOCK_KEYS"] // 2,
        num_warps=config.options["num_warps"],
        num_stages=config.options["num_stages"],
        # Without `maxnreg`, ptxas chooses a lower register limit and spills.
        maxnreg=255 if constants["PADDED_DIM"] > 32 else None,
    )
    if d_logits is None:
        return (d_qkv,), {}
    return (d_qkv,), {"bias": d_logits[..., :token_count].sum(0, jnp.float32)}
