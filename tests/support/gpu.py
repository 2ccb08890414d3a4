"""Emulate an H100's cuDNN attention on the CPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp

from mivolo_jax.models.platforms import cudnn


@contextlib.contextmanager
def emulate_gpu():
    """Replace cuDNN with a mock that also rounds the attention weights and output to bfloat16.

    Yields a list that receives (query shape without the batch axis, bias shape) for each call.
    """
    calls = []

    def fake_cudnn_attention(q, k, v, bias, scale, implementation):
        assert implementation == "cudnn" and q.dtype == k.dtype == v.dtype == jnp.bfloat16
        assert q.shape == k.shape == v.shape and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        calls.append((q.shape[1:], None if bias is None else bias.shape))
        if bias is not None and len(bias) > 1 and jax.__version_info__ < (0, 12, 2):
            bias = jax.lax.stop_gradient(bias)  # these releases give a per-sample bias no gradient
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        logits = jnp.einsum("BTND,BSND->BNTS", q, k) * scale
        weights = jax.nn.softmax(logits if bias is None else logits + bias.astype(jnp.float32))
        weights = jax.lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=7)
        return jnp.einsum("BNTS,BSND->BTND", weights, v).astype(jnp.bfloat16)

    with (
        mock.patch.object(jax.nn, "dot_product_attention", fake_cudnn_attention),
        mock.patch.object(cudnn, "get_compute_capability", lambda: 9.0),
    ):
        yield calls
