"""The jobs of `Loader`, which convert records to examples in a worker process or a thread."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.data.examples import Example, ExampleTransform
from mivolo_jax.data.loading.workers import JobContext
from mivolo_jax.data.records import fetch_image
from mivolo_jax.errors import UnreadableImage


class Job(NamedTuple):
    """Consecutive rows of a batch, with the data needed to load them.

    Attributes:
        rows: (record index, augmentation seed) pairs. A seed of None disables augmentation.
        records: A container that maps those indices to records.
        fetch: Maps the records' image names to encoded bytes.
    """

    rows: Sequence[tuple[int, Any]]
    records: Any
    fetch: Callable[[str], bytes]


def fill_batch(
    context: JobContext[ExampleTransform], job: Job, output_arrays: Example
) -> dict[int, str]:
    """Write the examples of a job into preallocated arrays.

    Args:
        context: Provides the transform as `context.state`. Once `context.is_cancelled()` is True,
            no more rows are written.
        job: The rows to load.
        output_arrays: The destination arrays by name, each with at least `len(job.rows)` rows.

    Returns:
        The error message for each record whose image cannot be read, by record index. The rows of
        these records hold the padding example.
    """
    # The records of one image are consecutive, so caching two images (visible and thermal) is
    # enough.
    read_image = functools.lru_cache(maxsize=2)(functools.partial(fetch_image, job.fetch))
    transform = context.state
    read_errors = {}
    for row_index, (record_index, seed) in enumerate(job.rows):
        if context.is_cancelled():
            break
        rng = None if seed is None else np.random.default_rng(seed)
        try:
            example = transform(job.records[record_index], read_image, rng)
        except UnreadableImage as error:
            example = transform.make_padding_example()
            read_errors[record_index] = str(error)
        for name, array in output_arrays.items():
            array[row_index] = example[name]
    return read_errors


def fill_shared_rows(context: JobContext[ExampleTransform], job: Job) -> dict[int, str]:
    """Run `fill_batch` on `job`, writing to this worker's slice of each shared array."""
    output_arrays = {name: array[context.worker_index] for name, array in context.arrays.items()}
    return fill_batch(context, job, output_arrays)
