"""Multi-head attention in PyTorch."""

from torch import Tensor
from torch.nn import functional


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """Compute scaled dot-product attention.

    Args:
        query: [batch, queries, channels].
        key: [batch, keys, channels].
        value: [batch, keys, channels].
        head_count: The number of heads among which the channels are divided.
        bias: [head_count, queries, keys], which is added to the logits.

    Returns:
        [batch, queries, channels].
    """
    query, key, value = (
        x.unflatten(-1, (head_count, -1)).transpose(1, 2) for x in (query, key, value)
    )
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
    return output.transpose(1, 2).flatten(2)
