"""Prefetching batches in bounded memory, with one worker pool for an entire run."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import grain
import numpy as np

from mivolo_jax.data.examples import Example, ExampleTransform
from mivolo_jax.data.loading import example_jobs
from mivolo_jax.data.loading.busy_timer import BusyTimer
from mivolo_jax.data.loading.pool import WorkerPool
from mivolo_jax.data.loading.sampler import BatchPlan
from mivolo_jax.data.records import Dataset
from mivolo_jax.runtime import get_core_count

DEFAULT_BUFFER_BYTES = 2 * 2**30
_MAX_ROWS_PER_JOB = 16  # enough to amortize the inter-process message
_DEFAULT_PREFETCH_DEPTH = 4  # batches
_MAX_THREAD_COUNT = 8  # used when there are no worker processes


class Batch(NamedTuple):
    """One host's part of a batch.

    Attributes:
        indices: The record index of each row that is not padding.
        arrays: The stacked examples. The leading axis always has the length
            `BatchPlan.local_batch_size`, and the rows after `len(indices)` are padding.
        read_errors: The error message for each record whose image cannot be read, by record index.
            The rows of these records hold the padding example.
    """

    indices: list[int]
    arrays: Example
    read_errors: dict[int, str]


class Loader:
    """Loads batches in worker processes or threads. Call `close` when finished.

    Attributes:
        process_count: The number of worker processes, which is lower than requested if the memory
            budget is too small for them. It is 0 if examples are loaded in threads.
    """

    def __init__(
        self,
        transform: ExampleTransform,
        process_count: int,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        local_loader_count: int = 1,
        busy_timer: BusyTimer | None = None,
    ) -> None:
        """Start the workers.

        Args:
            transform: Converts a record to an example.
            process_count: The number of worker processes, or 0 to use threads.
            buffer_bytes: The memory budget. The workers' shared buffers use 2/8 of it, the
                prefetched training batches 3/8, and the prefetched validation batches 3/8.
            local_loader_count: The number of loaders on this machine, including this one. They
                divide the budget equally.
            busy_timer: Measures the time during which examples are being loaded.
        """
        self._padding_example = transform.make_padding_example()
        row_bytes = sum(array.nbytes for array in self._padding_example.values())
        budget_row_count = buffer_bytes // local_loader_count // row_bytes
        self._max_prefetched_rows = 3 * budget_row_count // 8
        shared_row_count = budget_row_count // 4

        self.process_count = min(process_count, shared_row_count)
        array_layout = {}
        if self.process_count:
            self._max_rows_per_job = min(shared_row_count // self.process_count, _MAX_ROWS_PER_JOB)
            self._concurrency = self.process_count
            for name, array in self._padding_example.items():
                shape = (self.process_count, self._max_rows_per_job, *array.shape)
                array_layout[name] = (shape, array.dtype)
        else:
            self._max_rows_per_job = sys.maxsize  # threads write directly into the batch
            self._concurrency = min(max(get_core_count() // 2, 1), _MAX_THREAD_COUNT)
        self._pool = WorkerPool(
            transform,
            array_layout,
            self.process_count,
            self._concurrency,
            busy_timer or BusyTimer(),
            worker_count_option="config.data.workers",
        )
        self._pool.start_workers()

    @contextlib.contextmanager
    def prefetch_batches(self, dataset: Dataset, plan: BatchPlan) -> Iterator[Iterator[Batch]]:
        """Prefetch batches for the duration of a `with` block.

        Args:
            dataset: The data set that the indices in `plan` refer to.
            plan: The batches to load.

        Yields:
            An iterator over the batches, in order.
        """
        batch_size = plan.local_batch_size
        # With small batches, prefetch enough rows to keep every worker busy.
        target_depth = max(_DEFAULT_PREFETCH_DEPTH, 2 * self._concurrency // batch_size)
        # Two more batches are in memory: one in use, and one being passed to the caller.
        max_depth = max(self._max_prefetched_rows // batch_size - 2, 1)
        depth = min(target_depth, max_depth)

        batches = plan.batches.map(lambda rows: self._load_batch(dataset, rows, batch_size))
        options = grain.ReadOptions(num_threads=depth, prefetch_buffer_size=depth)
        with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
            yield iterator

    def _load_batch(
        self, dataset: Dataset, rows: Sequence[tuple[int, Any]], batch_size: int
    ) -> Batch:
        """Divide `rows` into parallel jobs, each of which fills one slice of the batch arrays.

        Each row is a (record index, augmentation seed) pair.
        """
        arrays = {}
        for name, padding in self._padding_example.items():
            arrays[name] = np.empty((batch_size, *padding.shape), padding.dtype)
            arrays[name][len(rows) :] = padding
        rows_per_job = min(math.ceil(batch_size / self._concurrency), self._max_rows_per_job)
        futures = []
        for start in range(0, len(rows), rows_per_job):
            job_rows = rows[start : start + rows_per_job]
            records, fetch = dataset.select_records([index for index, _ in job_rows])
            output_arrays = {
                name: array[start : start + len(job_rows)] for name, array in arrays.items()
            }
            futures.append(
                self._submit_job(example_jobs.Job(job_rows, records, fetch), output_arrays)
            )
        read_errors: dict[int, str] = {}
        for future in futures:
            read_errors |= future.result()
        return Batch([index for index, _ in rows], arrays, read_errors)

    def _submit_job(self, job: example_jobs.Job, output_arrays: Example) -> Future[dict[int, str]]:
        pool = self._pool
        if not self.process_count:
            return pool.submit_to_thread(example_jobs.fill_batch, job, output_arrays)

        def copy_rows(worker_index: int) -> None:
            for name, array in output_arrays.items():
                array[:] = pool.arrays[name][worker_index, : len(array)]

        # With None as the worker index, the first idle worker runs the job.
        return pool.submit_to_worker(None, example_jobs.fill_shared_rows, job, on_success=copy_rows)

    def close(self) -> None:
        """Cancel the pending jobs and terminate the workers."""
        self._pool.close()
