"""Identifying an image by its content, independently of its name and location.

A *digest* is a 64-bit hash. Digests are stored in run directories and embedding files, so the way
that they are computed must never change.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mivolo_jax.data.records import Dataset, fetch_image
from mivolo_jax.errors import UnreadableImage

UNREADABLE_DIGEST = 0
_THREAD_COUNT = 8
_MAX_PENDING_FUTURES = 1024


def compute_digest(*parts: Any) -> int:
    """Return the digest of the concatenation of the bytes-like `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8])


def compute_pixel_digest(fetch: Callable[[str], Any], name: str) -> int:
    """Return the digest of the decoded image `fetch(name)`, or `UNREADABLE_DIGEST`."""
    try:
        pixels = fetch_image(fetch, name)
    except UnreadableImage:
        return UNREADABLE_DIGEST
    return compute_digest(str(pixels.shape).encode(), np.ascontiguousarray(pixels))


def compute_file_digests(fetch: Callable[[str], bytes], names: Sequence[str]) -> np.ndarray:
    """Return a uint64 array with the digest of the bytes `fetch(name)` for each of `names`."""
    return _compute_digests_in_threads(functools.partial(_compute_file_digest, fetch), names)


def compute_image_digests(
    dataset: Dataset, names: Sequence[str], decode: bool = False
) -> np.ndarray:
    """Identify images by their content.

    Args:
        dataset: The data set that has the images.
        names: Image names, as in `Record.files`.
        decode: Whether to identify a file by its pixels instead of its bytes. This is slower,
            but the digest is comparable with that of an in-memory image, which is always computed
            from the pixels.

    Returns:
        uint64 [len(names)], with `UNREADABLE_DIGEST` for an image that cannot be read.
    """
    compute_one_digest = compute_pixel_digest if decode else _compute_file_digest

    def get_digest(name: str) -> int:
        if name in dataset.image_digests:
            return dataset.image_digests[name]
        return compute_one_digest(dataset.fetch, name)

    return _compute_digests_in_threads(get_digest, names)


def _compute_file_digest(fetch: Callable[[str], bytes], name: str) -> int:
    try:
        content = fetch(name)
    except OSError:
        return UNREADABLE_DIGEST
    return compute_digest(content)


def _compute_digests_in_threads(
    compute_one_digest: Callable[[str], int], names: Sequence[str]
) -> np.ndarray:
    """Call `compute_one_digest` once per distinct name. The threads hide the storage latency."""
    distinct_names = list(dict.fromkeys(names))
    digests: dict[str, int] = {}
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for start in range(0, len(distinct_names), _MAX_PENDING_FUTURES):
            chunk = distinct_names[start : start + _MAX_PENDING_FUTURES]
            digests.update(zip(chunk, executor.map(compute_one_digest, chunk), strict=True))
    return np.array([digests[name] for name in names], np.uint64)
