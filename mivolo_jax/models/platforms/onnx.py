"""Implementations for ONNX export, which emit few operators, in patterns that runtimes fuse.

Each has the arguments and result of the operation with the same name in `ops`. The exporter turns
a `lax.composite` into the ONNX operator that it names.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mivolo_jax.models.platforms import reference


def linear(x: Array, kernel: Array, bias: Array | None) -> Array:
    """Return `x` @ `kernel` + `bias`, without reshaping `x`."""
    return reference.add_bias(x @ kernel, bias)


def gelu(x: Array) -> Array:
    """Return the exact GELU of `x`, in the operator order that runtimes recognize."""
    return x * (lax.erf(x / 2**0.5) + 1.0) * 0.5


def softmax(x: Array) -> Array:
    """Return the softmax of `x` over its last axis, as one Softmax operator."""
    return lax.composite(lambda x, axis: jax.nn.softmax(x, axis), "Softmax")(x, axis=-1)


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Compute `ops.layer_norm` as one LayerNormalization operator."""

    def normalize_rows(x: Array, scale: Array, bias: Array, axis: int, epsilon: float) -> Array:
        return reference.layer_norm(x, scale, bias, epsilon)

    # Some runtimes normalize only along the last axis.
    rows = x.reshape(*x.shape[: -scale.ndim], scale.size)
    operator = lax.composite(normalize_rows, "LayerNormalization")
    return operator(rows, scale.ravel(), bias.ravel(), axis=-1, epsilon=epsilon).reshape(x.shape)


def attend(q: Array, k: Array, v: Array, bias: Array | None, scale: float) -> Array:
    """Compute `ops.attend` as two MatMul operators and a Softmax."""
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    logits = jnp.einsum("BNTD,BNSD->BNTS", q, k)
    if scale != 1:
        logits *= scale
    if bias is not None:
        logits += bias[None]
    contracting_axes, batch_axes = ((3,), (2,)), ((0, 1), (0, 1))  # BNTS,BNSD->BNTD
    y = lax.dot_general(softmax(logits), v, (contracting_axes, batch_axes))
    return y.transpose(0, 2, 1, 3)


def mix_windows(weights: Array, values: Array) -> Array:
    """Compute `ops.mix_windows` with Gather operators, because few runtimes implement Col2Im.

    It unfolds `values` into 3x3 windows at stride 2, multiplies each window by its 9x9 `weights`,
    and sums the windows where they overlap.
    """
    batch_size, height, width, head_count, head_dim = values.shape
    padded = jnp.pad(values, [(0, 0), (1, 0), (1, 0), (0, 0), (0, 0)])
    row, column, head, i, j = np.indices((height // 2, width // 2, head_count, 3, 3))
    unfold_index = ((2 * row + i) * (width + 1) + 2 * column + j) * head_count + head
    windows = _gather_rows(padded.reshape(batch_size, -1, head_dim), unfold_index.reshape(-1, 9))
    mixed = weights.reshape(batch_size, -1, 9, 9) @ windows

    # Each pixel sums one term from each of up to four windows. Unused terms index a row of zeros.
    mixed = jnp.pad(mixed.reshape(batch_size, -1, head_dim), [(0, 0), (0, 1), (0, 0)])
    row_count = unfold_index.size
    fold_indices = np.full((2, 2, (height + 1) * (width + 1) * head_count), row_count)
    fold_indices[i // 2, j // 2, unfold_index] = np.arange(row_count).reshape(unfold_index.shape)
    fold_indices = fold_indices.reshape(4, height + 1, width + 1, head_count)[:, 1:, 1:]
    terms = [_gather_rows(mixed, index.ravel()) for index in fold_indices]
    return sum(terms[1:], terms[0]).reshape(values.shape)


def _gather_rows(x: Array, index: np.ndarray) -> Array:
    """Return `x[:, index]`, as one Gather operator."""
    operator = lax.composite(lambda x, index, axis: jnp.take(x, index, axis), "Gather")
    return operator(x, index.astype(np.int32), axis=1)
