"""Computes and records attention weights, for `Model.activations` to return.

Most attention implementations never materialize their weights, so this module recomputes them on
request.

Axes: B is the batch, N the heads, D the channels per head, T and S the query and key tokens, and C
the channels. H and W are a grid's height and width, as are Y and X for the keys.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
from jax import Array, lax

from mivolo_jax.models.platforms import reference


def record_attention_weights(
    module: nn.Module, compute_weights: Callable[[], Array], name: str = "map"
) -> None:
    """Store attention weights in the "intermediates" collection, if that collection is mutable.

    Args:
        module: The attention module that is being applied.
        compute_weights: Returns the weights. It is called only if the collection is mutable.
        name: The name of the variable in `module`.
    """
    if module.is_mutable_collection("intermediates"):
        module.put_variable("intermediates", name, compute_weights())


def compute_attention_weights(q: Array, k: Array, bias: Array | None, scale: float) -> Array:
    """Return the weights [B, N, T, S] of `ops.attend` for `q`, `k`, `bias` and `scale`."""
    logits = reference.matmul("BTND,BSND->BNTS", q, k, q.dtype) * scale
    if bias is not None:
        logits += lax.broadcast_to_rank(bias, 4)
    return jax.nn.softmax(logits)


def compute_grid_attention_weights(
    q: Array, k: Array, row_logits: Array, column_logits: Array
) -> Array:
    """Return the weights that `ops.attend_on_grid` applies.

    Args:
        q: Queries [B, H, W, C].
        k: Keys [B, H, W, C].
        row_logits: Each query's logit for every key row, [B, H, W, H].
        column_logits: Each query's logit for every key column, [B, H, W, W].

    Returns:
        [B, H, W, H, W], indexed by the query's position and then the key's.
    """
    logits = reference.matmul("BHWC,BYXC->BHWYX", q, k, q.dtype) * q.shape[-1] ** -0.5
    logits = logits + row_logits[..., :, None] + column_logits[..., None, :]
    return jax.nn.softmax(logits, axis=(-2, -1))
