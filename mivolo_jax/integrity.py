"""Checksums and finiteness checks of pytrees, with equal results for host and sharded arrays.

Orbax stores no checksum of array data, and a zeroed block in a file can decode without an error.
"""

import json
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_HOST_CHUNK_SIZE = 2**16  # elements; keeps the temporary arrays in the CPU cache


def _sum_bit_patterns(array: Any) -> Any:
    """Sum the elements' bit patterns modulo 2**32.

    The sum does not depend on the order of the elements, so a sharded `array` need not be gathered.
    """
    bits_per_element = 8 * array.dtype.itemsize
    bits = array.view(f"uint{bits_per_element}")
    # The XOR copies the sign and exponent into the low bits, where overflow does not discard them.
    mixed_bits = bits ^ (bits >> (bits_per_element // 2))
    return mixed_bits.astype(np.uint32).sum(dtype=np.uint32)


def _sum_bit_patterns_on_host(array: Any) -> int:
    values = np.asarray(array).reshape(-1)
    return sum(
        int(_sum_bit_patterns(values[start : start + _HOST_CHUNK_SIZE]))
        for start in range(0, values.size, _HOST_CHUNK_SIZE)
    )


@jax.jit
def _sum_bit_patterns_on_devices(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([_sum_bit_patterns(leaf) for leaf in leaves])


@jax.jit
def _compute_finite_flags_on_devices(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves])


def _spans_multiple_devices(leaves: list[Any]) -> bool:
    """Return whether any leaf is on several devices. If none is, callers skip JIT and use NumPy."""
    return any(len(leaf.sharding.device_set) > 1 for leaf in leaves if isinstance(leaf, jax.Array))


def compute_checksum(tree: Any) -> int:
    """Return a 32-bit checksum of the arrays in `tree`.

    If `tree` is sharded, every host must call this function.
    """
    leaves = jax.tree.leaves(tree)
    if _spans_multiple_devices(leaves):
        sums = _sum_bit_patterns_on_devices(leaves).tolist()
    else:
        sums = [_sum_bit_patterns_on_host(leaf) % 2**32 for leaf in leaves]
    return zlib.crc32(np.array(sums, "<u4").tobytes())


def compute_json_checksum(data: Any) -> int:
    """Return the CRC-32 of `data` serialized as JSON with sorted keys."""
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())


def find_non_finite_leaf(tree: Any) -> str:
    """Return the path of the first array in `tree` with a NaN or an infinity, or "" if none has.

    The path has the form "params/norm/bias". If `tree` is sharded, every host must call this
    function.
    """
    leaves_with_paths = jax.tree.leaves_with_path(tree)
    leaves = [leaf for _, leaf in leaves_with_paths]
    if _spans_multiple_devices(leaves):
        finite_flags = _compute_finite_flags_on_devices(leaves).tolist()
    else:
        finite_flags = [np.isfinite(leaf).all() for leaf in leaves]
    for (path, _), is_finite in zip(leaves_with_paths, finite_flags, strict=True):
        if not is_finite:
            return jax.tree_util.keystr(path, simple=True, separator="/")
    return ""
