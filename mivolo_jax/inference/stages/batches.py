"""The last stage: cropping people directly into the rows of a batch, and running the model on it.

The arrays of the `WorkerPool` are a ring of batch buffers, with one row per person. Each person is
assigned a row before a job (see host_jobs.py) crops them, so this process never copies the pixels.
A batch is full unless it is the last one, or its images reach a memory or count limit.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mivolo_jax.data.loading.pool import WorkerPool
from mivolo_jax.data.loading.shared_memory import Arrays
from mivolo_jax.errors import UserError
from mivolo_jax.inference.batching import MAX_PREFETCH_BYTES, get_thread_count
from mivolo_jax.inference.stages import host_jobs
from mivolo_jax.inference.stages.host_jobs import (
    DETECTOR_INPUTS_KEY,
    CropTask,
    DecodedImage,
    EncodedImage,
)
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.throughput import ThroughputMeter

# One batch is on the devices, one is being transferred, and two are being cropped.
BUFFER_COUNT = 4
_CONCURRENT_MODEL_CALLS = 2
# A batch ends early at this multiple of `batch_size` images, because an image without people fills
# no row, and such images would otherwise accumulate without limit.
_MAX_IMAGES_PER_ROW = 4
# The limits on one crop job. Larger jobs have less scheduling overhead per person.
_MAX_JOB_ROWS = 64
_MAX_JOB_BYTES = 2**24
_JOBS_PER_WORKER = 2
_ANY_WORKER = -1  # A worker index that stands for the first idle worker process.


class _ItemPart(NamedTuple):
    """Those people of an `Item` (one image) who are in one batch."""

    item: Item
    row_count: int
    is_last_part: bool


class _CropJob(NamedTuple):
    """A submitted `host_jobs.crop_images` call: the item of each task, and the call's future."""

    items: list[Item]
    future: Future[list[Any]]


class _PendingJob(NamedTuple):
    """A crop job's future, and the memory that its images occupy until it finishes."""

    future: Future[list[Any]]
    byte_count: int


@dataclass(eq=False)
class _Batch:
    """The people of consecutive items. An item's people can continue in the next batch.

    Attributes:
        first_row: The index in the pool's arrays of the first row of this batch's buffer.
        row_count: The number of people.
        byte_count: The memory that the batch's items occupy until they are yielded.
        parts: One entry per item, in the order of the rows.
        jobs: The jobs that fill the rows.
        outputs: Once the batch is dispatched, the future of the model's output for each row.
    """

    first_row: int
    row_count: int = 0
    byte_count: int = 0
    parts: collections.deque[_ItemPart] = field(default_factory=collections.deque)
    jobs: list[_CropJob] = field(default_factory=list)
    outputs: Future[list[Any]] = field(default_factory=Future)


class _CropJobScheduler:
    """Groups consecutive crop tasks into jobs, and limits the memory that pending jobs occupy."""

    def __init__(self, pool: WorkerPool, batch_size: int) -> None:
        self._pool = pool
        # Limit a job's rows so that `BUFFER_COUNT - 1` batch buffers have jobs for all workers.
        self._target_pending_job_count = _JOBS_PER_WORKER * (
            pool.process_count or get_thread_count()
        )
        buffered_row_count = (BUFFER_COUNT - 1) * batch_size
        self._max_job_row_count = min(
            buffered_row_count // self._target_pending_job_count, _MAX_JOB_ROWS
        )
        self._submitted_row_count = 0
        self._pending_jobs: collections.deque[_PendingJob] = collections.deque()
        self._pending_bytes = 0
        self._job_worker_index: int | None = None  # None runs the job in a thread.
        self._start_new_job()

    def add_task(self, batch: _Batch, item: Item, task: CropTask) -> None:
        """Add `task`, which crops people of `item` into `batch`, to the next job."""
        worker_index = item.worker_index
        if worker_index is None and self._pool.process_count and type(task.image) is EncodedImage:
            worker_index = _ANY_WORKER
        if worker_index != self._job_worker_index:
            self.submit_job(batch)
            self._job_worker_index = worker_index
        self._job_items.append(item)
        self._job_tasks.append(task)
        # An image without people counts as one row, because it may still need decoding.
        self._job_row_count += len(task.person_indices) or 1
        self._job_bytes += item.nbytes
        # Jobs start small and grow, so that even a short input is spread over all workers.
        row_limit = min(
            self._submitted_row_count // self._target_pending_job_count, self._max_job_row_count
        )
        if self._job_row_count >= row_limit or self._job_bytes >= _MAX_JOB_BYTES:
            self.submit_job(batch)

    def submit_job(self, batch: _Batch) -> None:
        """Submit the tasks that have been added to `batch` since the last job, if any."""
        if not self._job_tasks:
            return
        pool, worker_index = self._pool, self._job_worker_index
        if worker_index is None:
            future = pool.submit_to_thread(host_jobs.crop_images, self._job_tasks)
        else:
            worker_index = None if worker_index == _ANY_WORKER else worker_index
            future = pool.submit_to_worker(worker_index, host_jobs.crop_images, self._job_tasks)
        batch.jobs.append(_CropJob(self._job_items, future))
        self._submitted_row_count += self._job_row_count
        self._pending_jobs.append(_PendingJob(future, self._job_bytes))
        self._pending_bytes += self._job_bytes
        self._start_new_job()
        # Remove the finished jobs, and wait for further ones while above the memory limit.
        while self._pending_jobs and (
            self._pending_bytes > MAX_PREFETCH_BYTES or self._pending_jobs[0].future.done()
        ):
            oldest_job = self._pending_jobs.popleft()
            oldest_job.future.result()
            self._pending_bytes -= oldest_job.byte_count

    def _start_new_job(self) -> None:
        self._job_items: list[Item] = []
        self._job_tasks: list[CropTask] = []
        self._job_row_count = 0
        self._job_bytes = 0


class BatchStage:
    """Crops the people of items into batches, and runs the model on them.

    Args:
        run_model: Maps a batch's rows of the pool's arrays to one output per row. Thread-safe.
        pool: Runs the crop jobs. Its arrays have `BUFFER_COUNT * batch_size` rows per model input.
        batch_size: The number of people in a full batch.
        max_batch_bytes: A batch ends early if its items occupy this many bytes.
        keep_images: Whether to retain the decoded images of files while they fit in
            `max_batch_bytes`. Other images can be read again from `Item.reload_source`.
        meter: Counts the items, and times the model and the consumer of the results.
    """

    def __init__(
        self,
        run_model: Callable[[Arrays], list[Any]],
        pool: WorkerPool,
        batch_size: int,
        max_batch_bytes: int,
        keep_images: bool,
        meter: ThroughputMeter,
    ) -> None:
        self._run_model = run_model
        self._arrays = {
            name: array for name, array in pool.arrays.items() if name != DETECTOR_INPUTS_KEY
        }
        self._batch_size = batch_size
        self._max_batch_bytes = max_batch_bytes
        self._keep_images = keep_images
        self._meter = meter
        self._crop_scheduler = _CropJobScheduler(pool, batch_size)
        self._executor = ThreadPoolExecutor(_CONCURRENT_MODEL_CALLS)
        self._buffer_first_rows = itertools.cycle(range(0, BUFFER_COUNT * batch_size, batch_size))
        self._open_batch = _Batch(next(self._buffer_first_rows))  # The batch being filled.
        self._dispatched_batches: collections.deque[_Batch] = collections.deque()
        self._retained_bytes = 0

    def run[T](self, items: Iterable[Item[T]]) -> Iterator[Item[T]]:
        """Yield `items` in order, each with its `outputs` or its `error`."""
        batches = self._dispatched_batches
        try:
            for item in items:
                next_person_index: int | None = 0
                while next_person_index is not None:
                    next_person_index = self._add_people(item, next_person_index)
                    while batches and (
                        len(batches) == BUFFER_COUNT
                        or self._retained_bytes > 2 * self._max_batch_bytes
                        or batches[0].outputs.done()
                    ):
                        yield from self._finish_batch(batches.popleft())
            if self._open_batch.parts:
                self._dispatch_batch()
            while batches:
                yield from self._finish_batch(batches.popleft())
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _add_people(self, item: Item, start_index: int) -> int | None:
        """Add as many people of `item` as fit to the open batch, from the one at `start_index`.

        Returns:
            The index of the first person who did not fit, or None if all were added.
        """
        batch = self._open_batch
        image = item.image
        boxes = item.boxes or ()
        stop_index = len(boxes)
        row_count = 0
        if image is not None:
            stop_index = min(stop_index, start_index + self._batch_size - batch.row_count)
            row_count = stop_index - start_index
            if stop_index < len(boxes) and isinstance(image, EncodedImage):
                # The next batch decodes this image again, but a pipe can be read only once.
                item.image = image = host_jobs.read_if_pipe(image)
                item.reload_source = image.data or item.reload_source
            # An image without people is still decoded once, to validate it and to get its shape.
            task_image = image if boxes or not item.shape else None
            first_row = batch.first_row + batch.row_count
            person_indices = range(start_index, stop_index)
            task = CropTask(task_image, item.cache_key, boxes, person_indices, first_row)
            self._crop_scheduler.add_task(batch, item, task)
        is_last_part = stop_index == len(boxes)
        batch.parts.append(_ItemPart(item, row_count, is_last_part))
        batch.row_count += row_count
        if is_last_part:
            self._release_image(item)
        if (
            batch.row_count == self._batch_size
            or len(batch.parts) == _MAX_IMAGES_PER_ROW * self._batch_size
            or batch.byte_count >= self._max_batch_bytes
        ):
            self._dispatch_batch()
        return None if is_last_part else stop_index

    def _release_image(self, item: Item) -> None:
        """Clear `item.image` unless it is retained, and count the memory that `item` occupies."""
        byte_count = len(item.reload_source) if isinstance(item.reload_source, bytes) else 0
        if isinstance(item.image, DecodedImage):
            fits_in_memory = (
                not self._retained_bytes
                or self._retained_bytes + item.nbytes < self._max_batch_bytes
            )
            item.keeps_image |= self._keep_images and fits_in_memory
        if item.keeps_image:
            byte_count += item.nbytes
        else:
            item.image = None
        self._open_batch.byte_count += byte_count
        self._retained_bytes += byte_count

    def _dispatch_batch(self) -> None:
        batch = self._open_batch
        self._crop_scheduler.submit_job(batch)
        batch.outputs = self._executor.submit(self._run_batch, batch)
        self._dispatched_batches.append(batch)
        self._open_batch = _Batch(next(self._buffer_first_rows))

    def _run_batch(self, batch: _Batch) -> list[Any]:
        for job in batch.jobs:
            job.future.result()
        rows = slice(batch.first_row, batch.first_row + batch.row_count)
        with self._meter.device_timer.measure_job():
            return self._run_model({name: array[rows] for name, array in self._arrays.items()})

    def _finish_batch(self, batch: _Batch) -> Iterator[Item]:
        """Wait for the outputs of `batch`, and yield each item whose last part is in it."""
        outputs = batch.outputs.result()
        for job in batch.jobs:
            for item, result in zip(job.items, job.future.result(), strict=True):
                if isinstance(result, UserError):
                    item.error = result
                else:
                    item.set_image_info(result)
        batch.jobs.clear()
        self._retained_bytes -= batch.byte_count
        self._meter.add_images(sum(part.is_last_part for part in batch.parts))
        row = 0
        with self._meter.output_timer.measure_job():
            while batch.parts:
                item, row_count, is_last_part = batch.parts.popleft()
                item.outputs += outputs[row : row + row_count]
                row += row_count
                if is_last_part:
                    yield item
