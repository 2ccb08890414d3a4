"""bfloat16 attention on NVIDIA GPUs, in cuDNN's fused kernels."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from mivolo_jax.models.platforms import reference
from mivolo_jax.models.platforms.fallback import add_transform_fallback

_PADDING_LOGIT = -1e4  # gives a padded key an attention weight of 0


def get_compute_capability() -> float:
    """Return the first local device's CUDA compute capability, or 0 if it is not an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "NVIDIA" in device.device_kind else 0.0


def supports_head_dim(head_dim: int) -> bool:
    """Return whether cuDNN supports attention with `head_dim` channels per head on this GPU."""
    capability = get_compute_capability()
    max_head_dim = 256 if int(capability) == 9 else 128
    return capability >= 8 and head_dim <= max_head_dim


def attend_with_position_bias(
    q: Array, k: Array, v: Array, row_logits: Array, column_logits: Array, use_custom_vjp: bool
) -> Array:
    """Compute `ops.attend_on_grid`, passing `row_logits` and `column_logits` as a dense bias.

    Those are the position logits of each key's row and column. The default implementation encodes
    them in height + width extra channels, which can exceed cuDNN's maximum head dimension.
    `use_custom_vjp` is as in `attend`.
    """
    _, height, width, channels = q.shape
    token_count = height * width
    bias = row_logits[..., :, None] + column_logits[..., None, :]
    bias = reference.reshape_samples(bias, 1, token_count, token_count)
    q, k, v = (reference.reshape_samples(x, token_count, 1, channels) for x in (q, k, v))
    # JAX before 0.12.2, which GPU container images ship, has no gradient for a per-sample bias.
    use_custom_vjp = use_custom_vjp and jax.__version_info__ >= (0, 12, 2)
    y = attend(q, k, v, bias, channels**-0.5, use_custom_vjp)
    return reference.reshape_samples(y, height, width, channels)


def attend(
    q: Array, k: Array, v: Array, bias: Array | None, scale: float, use_custom_vjp: bool
) -> Array:
    """Compute `ops.attend` in bfloat16. With `use_custom_vjp`, cuDNN also runs the backward pass.

    Otherwise JAX transforms fall back to the reference implementation, because the cuDNN call has
    no JVP rule and no sharding rule for Explicit meshes.
    """
    if use_custom_vjp:
        return _call_cudnn(q, k, v, bias, scale, needs_gradient=True)
    unfused = functools.partial(reference.attend, scale=scale, dtype=jnp.bfloat16)
    mesh = jax.typeof(q).sharding.mesh
    if mesh.explicit_axes or mesh.manual_axes:
        return unfused(q, k, v, bias)
    fused = functools.partial(_call_cudnn, scale=scale, needs_gradient=False)
    return add_transform_fallback(fused, unfused)(q, k, v, bias)


def _call_cudnn(
    q: Array, k: Array, v: Array, bias: Array | None, scale: float, needs_gradient: bool
) -> Array:
    """Pad the inputs to the shapes that cuDNN supports, call it, and remove the padding.

    `q`, `k` and `v` need the same head dimension, a multiple of 8. The gradient of `bias` needs an
    even number of tokens.
    """
    token_count, value_dim = q.shape[1], v.shape[-1]
    alignment = 64 if q.shape[-1] > 128 else 8  # above 128, only 192 and 256 have kernels
    head_dim = math.ceil(q.shape[-1] / alignment) * alignment
    token_padding = token_count % 2 if needs_gradient and bias is not None else 0

    def pad_heads(x: Array) -> Array:
        padding = [(0, 0), (0, token_padding), (0, 0), (0, head_dim - x.shape[-1])]
        return jnp.pad(x.astype(jnp.bfloat16), padding)

    q, k, v = pad_heads(q), pad_heads(k), pad_heads(v)
    if bias is not None:
        bias = lax.broadcast_to_rank(bias.astype(jnp.bfloat16), 4)
        query_padding = [(0, 0), (0, 0), (0, token_padding), (0, 0)]
        key_padding = [(0, 0), (0, 0), (0, 0), (0, token_padding)]
        bias = jnp.pad(jnp.pad(bias, query_padding), key_padding, constant_values=_PADDING_LOGIT)
    y = jax.nn.dot_product_attention(q, k, v, bias, scale=scale, implementation="cudnn")
    return y[:, :token_count, :, :value_dim].astype(jnp.float32)
