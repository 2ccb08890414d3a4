"""The detection stage, which adds boxes to each `Item`: one image and its results so far.

A job is a call of a host_jobs.py function in a `WorkerPool`. The stage depends on the detector:

- YOLOv8: jobs letterbox the images, the local devices run the network on batches of images that
  have the same padded shape, and further jobs select the boxes from its output.
- YuNet: jobs run the detector in the worker processes, if there are any.
- A custom detector: one thread of this process runs it on the images in order.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from mivolo_jax.data.loading.pool import WorkerPool
from mivolo_jax.data.loading.shared_memory import ArrayLayout
from mivolo_jax.errors import UserError
from mivolo_jax.inference.batching import (
    MAX_PREFETCH_BYTES,
    get_thread_count,
    group_by_weight,
    prefetch,
)
from mivolo_jax.inference.detectors.base import Detector, ScoredDetector
from mivolo_jax.inference.detectors.yunet import YuNet
from mivolo_jax.inference.stages import host_jobs
from mivolo_jax.inference.stages.host_jobs import (
    DETECTOR_INPUTS_KEY,
    DetectionTask,
    EncodedImage,
    SelectionTask,
)
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.vision.boxes import Detections

if TYPE_CHECKING:
    from mivolo_jax.inference.detectors.yolo import YoloDetector

_JOBS_PER_WORKER = 2
# A partial batch is dispatched once enough later images have arrived to fill this many batches.
_PARTIAL_BATCH_TIMEOUT_BATCHES = 8
_RUNNING_BATCHES_PER_DEVICE = 4


class _GroupLimits(NamedTuple):
    """The limits on a group of images that are submitted together.

    Attributes:
        max_image_count: The maximum number of images.
        max_bytes: A group ends with the image that brings its decoded size to this value.
    """

    max_image_count: int
    max_bytes: int


_POOL_JOB_LIMITS = _GroupLimits(max_image_count=8, max_bytes=2**24)
# For a detector that runs in one thread of this process.
_DETECTOR_CALL_LIMITS = _GroupLimits(max_image_count=32, max_bytes=2**25)


class DetectionStage:
    """Runs a detector on the items that have no boxes.

    Args:
        detector: The detector.
        detect_images: Runs `detector` on a list of images in this process.
        should_pair_boxes: If True, faces are paired with bodies and stored in `Item.boxes` and
            `Item.scores`. If False, the detector's output is stored in `Item.detections`.

    Attributes:
        detector_for_workers: `detector` if it can run in worker processes, and otherwise None.
        device_count: The number of JAX devices that `detector` runs on, or 1 if it uses none.
    """

    def __init__(
        self,
        detector: Detector,
        detect_images: Callable[[Sequence[np.ndarray]], list[Detections]],
        should_pair_boxes: bool,
    ) -> None:
        self._detect_images = detect_images
        self._should_pair_boxes = should_pair_boxes
        self._yolo: YoloDetector | None = None
        if isinstance(detector, ScoredDetector) and detector.runs_on_devices:
            self._yolo = cast("YoloDetector", detector)
        # Exact type check: a worker cannot unpickle a subclass defined in the user's `__main__`.
        self.detector_for_workers = detector if type(detector) is YuNet else None
        self.device_count = len(self._yolo.devices) if self._yolo else 1

    @property
    def can_decode_in_workers(self) -> bool:
        """Whether the detector's images can be decoded in worker processes."""
        return bool(self._yolo or self.detector_for_workers)

    def get_layout(self, worker_count: int) -> ArrayLayout:
        """Return the arrays that the stage needs in a pool of up to `worker_count` processes."""
        if not self._yolo:
            return {}
        # A slot is the buffer of one letterboxed image. Besides the prefetched jobs, one job is
        # being submitted and one is being consumed.
        max_job_count = _JOBS_PER_WORKER * max(worker_count, get_thread_count()) + 2
        slot_count = max_job_count * _POOL_JOB_LIMITS.max_image_count
        slot_count += _get_max_queue_length(self._yolo)
        return {DETECTOR_INPUTS_KEY: ((slot_count, self._yolo.input_format.buffer_bytes), np.uint8)}

    def run[T](
        self, items: Iterable[Item[T]], pool: WorkerPool, meter: ThroughputMeter
    ) -> Iterator[Item[T]]:
        """Yield `items` in order, with their detections. `pool` runs the jobs."""
        if self._yolo:
            outputs = _YoloRunner(self._yolo, pool, meter, self._should_pair_boxes).run(items)
        else:
            outputs = self._run_on_host(items, pool, meter)
        for item, output in outputs:
            if output is not None and self._should_pair_boxes:
                item.set_people(output)
            elif output is not None:
                item.detections = output
            yield item

    def _run_on_host[T](
        self, items: Iterable[Item[T]], pool: WorkerPool, meter: ThroughputMeter
    ) -> Iterator[tuple[Item[T], Any]]:
        """Run YuNet or a custom detector, and yield as `_map_in_jobs` does."""
        timer = meter.input_timer if self.detector_for_workers else meter.device_timer
        should_pair_boxes = self._should_pair_boxes

        def detect_decoded_images(tasks: list[Any]) -> list[Any]:
            with timer.measure_job():
                all_detections = self._detect_images([task.image.visible for task in tasks])
            return [
                (None, host_jobs.pair_if_requested(detections, should_pair_boxes))
                for detections in all_detections
            ]

        def submit_job(tasks: list[DetectionTask], worker_index: int | None) -> Future[list[Any]]:
            if worker_index is None:
                return executor.submit(detect_decoded_images, tasks)
            return pool.submit_to_worker(
                worker_index, host_jobs.detect_images, tasks, should_pair_boxes
            )

        if self.detector_for_workers and pool.process_count:
            limits, prefetch_depth = _POOL_JOB_LIMITS, _JOBS_PER_WORKER * pool.process_count
        else:
            limits, prefetch_depth = _DETECTOR_CALL_LIMITS, _JOBS_PER_WORKER
        executor = ThreadPoolExecutor(1)
        try:
            yield from _map_in_jobs(submit_job, items, pool, limits, prefetch_depth)
        finally:
            executor.shutdown(cancel_futures=True)


class _SubmittedGroup(NamedTuple):
    """Consecutive `items`, and their `jobs`: (the items that a job processes, its future) pairs."""

    items: list[Item]
    jobs: list[tuple[list[Item], Future[list[Any]]]]


def _map_in_jobs[T](
    submit_job: Callable[[list[DetectionTask], int | None], Future[list[Any]]],
    items: Iterable[Item[T]],
    pool: WorkerPool,
    limits: _GroupLimits,
    prefetch_depth: int,
) -> Iterator[tuple[Item[T], Any]]:
    """Run jobs on groups of the items that need detection.

    Args:
        submit_job: Takes a job's tasks and the index of its worker process, which is None if the
            images are already decoded. Returns a future with one entry per task: a `UserError`, or
            an (`ImageInfo` or None, output) pair.
        items: The inputs.
        pool: Selects the worker process for each group.
        limits: The limits on the size of a group.
        prefetch_depth: The maximum number of pending groups.

    Yields:
        Each of `items` with its output, or with None if it has failed or needs no detection.
    """
    # A file's decoded size is unknown in advance, so the last decoded image's size is the estimate.
    estimated_decoded_bytes = limits.max_bytes
    min_item_bytes = limits.max_bytes // limits.max_image_count  # Enforces `max_image_count`.

    def estimate_item_bytes(item: Item[T]) -> int:
        is_encoded = isinstance(item.image, EncodedImage)
        return max(item.nbytes, estimated_decoded_bytes if is_encoded else 0, min_item_bytes)

    def submit_group(group_items: list[Item[T]]) -> _SubmittedGroup:
        items_by_worker: dict[int | None, list[Item]] = {}
        selected_worker = pool.select_worker() if pool.process_count else None
        for item in group_items:
            if item.needs_detection:
                item.worker_index = (
                    selected_worker if isinstance(item.image, EncodedImage) else None
                )
                items_by_worker.setdefault(item.worker_index, []).append(item)
        jobs = []
        for worker_index, job_items in items_by_worker.items():
            tasks = [DetectionTask(item.image, item.cache_key) for item in job_items]
            jobs.append((job_items, submit_job(tasks, worker_index)))
        return _SubmittedGroup(group_items, jobs)

    def get_group_bytes(group: _SubmittedGroup) -> int:
        return sum(item.nbytes for item in group.items)

    groups = map(submit_group, group_by_weight(items, estimate_item_bytes, limits.max_bytes))
    for group in prefetch(groups, prefetch_depth, get_group_bytes):
        output_by_item = {}
        for job_items, future in group.jobs:
            for item, result in zip(job_items, future.result(), strict=True):
                if isinstance(result, UserError):
                    item.set_error(result)
                    continue
                image_info, output_by_item[item] = result
                item.set_image_info(image_info)
                estimated_decoded_bytes = math.prod(item.shape)
        for item in group.items:
            yield item, output_by_item.get(item)


def _get_max_queue_length(detector: "YoloDetector") -> int:
    """Return the maximum number of images that are letterboxed but not yet yielded."""
    running_batch_count = max(
        _RUNNING_BATCHES_PER_DEVICE * len(detector.devices), detector.thread_count
    )
    return detector.batch_size * (_PARTIAL_BATCH_TIMEOUT_BATCHES + running_batch_count)


class _BatchRow(NamedTuple):
    """One letterboxed image. `slot` is the index of its buffer in the pool's array."""

    slot: int
    letterboxed_shape: tuple[int, ...]
    image_shape: tuple[int, ...]


@dataclass(eq=False)
class _Batch:
    """Letterboxed images of one padded shape.

    Attributes:
        padded_shape: (height, width).
        rows: One entry per image.
        row_futures: Empty until the batch is dispatched. Then, for each row, the future of its
            `_YoloRunner._run_network` call, and the row's index within that call.
    """

    padded_shape: tuple[int, ...]
    rows: list[_BatchRow] = field(default_factory=list)
    row_futures: list[tuple[Future[Any], int]] = field(default_factory=list)


class _QueueEntry(NamedTuple):
    """An `item` that is not yet yielded, its `batch` (None if it has none), and its row in it."""

    item: Item
    batch: _Batch | None
    row_index: int

    @property
    def is_done(self) -> bool:
        """Whether the item can be yielded without waiting."""
        if self.batch is None:
            return True
        if not self.batch.row_futures:
            return False
        network_future, _ = self.batch.row_futures[self.row_index]
        return network_future.done() and network_future.result().done()


class _YoloRunner:
    """Collects images of one padded shape into batches, and runs each on the least used device."""

    def __init__(
        self,
        detector: "YoloDetector",
        pool: WorkerPool,
        meter: ThroughputMeter,
        should_pair_boxes: bool,
    ) -> None:
        self._detector = detector
        self._pool = pool
        self._meter = meter
        self._should_pair_boxes = should_pair_boxes
        self._buffers = pool.arrays[DETECTOR_INPUTS_KEY]
        self._free_slots = list(reversed(range(len(self._buffers))))
        self._slot_by_cache_key: dict[int, int] = {}
        self._open_batch_by_shape: dict[tuple[int, ...], _Batch] = {}  # Not yet dispatched.
        self._device_image_counts = [0] * len(detector.devices)
        self._executor = ThreadPoolExecutor(detector.thread_count)

    def run[T](self, items: Iterable[Item[T]]) -> Iterator[tuple[Item[T], Any]]:
        """Yield each of `items` with its detections, or with None if it has failed or has boxes."""
        pool, detector = self._pool, self._detector
        prefetch_depth = _JOBS_PER_WORKER * (pool.process_count or get_thread_count())
        letterboxed_items = _map_in_jobs(
            self._submit_letterbox_job, items, pool, _POOL_JOB_LIMITS, prefetch_depth
        )
        timeout_image_count = _PARTIAL_BATCH_TIMEOUT_BATCHES * detector.batch_size
        max_queue_length = _get_max_queue_length(detector)
        # The decoded images wait for cropping in this process or in the workers' caches.
        max_queue_bytes = max(
            MAX_PREFETCH_BYTES * len(detector.devices),
            host_jobs.WORKER_CACHE_BYTES // 2 * pool.process_count,
        )
        queue: collections.deque[_QueueEntry] = collections.deque()
        queue_bytes = 0
        try:
            for item, letterboxed_shape in letterboxed_items:
                queue.append(self._add_to_batch(item, letterboxed_shape))
                queue_bytes += math.prod(item.shape)
                if len(queue) > timeout_image_count:
                    self._dispatch_batch(queue[-timeout_image_count - 1].batch)
                while queue and (
                    len(queue) > max_queue_length
                    or queue_bytes > max_queue_bytes
                    or queue[0].is_done
                ):
                    queue_bytes -= math.prod(queue[0].item.shape)
                    yield self._wait_for_output(queue.popleft())
            for batch in list(self._open_batch_by_shape.values()):
                self._dispatch_batch(batch)
            while queue:
                yield self._wait_for_output(queue.popleft())
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _submit_letterbox_job(
        self, tasks: list[DetectionTask], worker_index: int | None
    ) -> Future[list[Any]]:
        slots = [self._free_slots.pop() for _ in tasks]
        for task, slot in zip(tasks, slots, strict=True):
            self._slot_by_cache_key[task.cache_key] = slot
        job = (host_jobs.letterbox_images, self._detector.input_format, tasks, slots)
        if worker_index is None:
            return self._pool.submit_to_thread(*job)
        return self._pool.submit_to_worker(worker_index, *job)

    def _add_to_batch(self, item: Item, letterboxed_shape: tuple[int, ...] | None) -> _QueueEntry:
        """Add `item` to the open batch of its padded shape, unless `letterboxed_shape` is None."""
        if letterboxed_shape is None:
            return _QueueEntry(item, batch=None, row_index=0)
        padded_shape = self._detector.input_format.get_padded_shape(letterboxed_shape)
        batch = self._open_batch_by_shape.setdefault(padded_shape, _Batch(padded_shape))
        slot = self._slot_by_cache_key[item.cache_key]
        batch.rows.append(_BatchRow(slot, letterboxed_shape, item.shape))
        if len(batch.rows) == self._detector.batch_size:
            self._dispatch_batch(batch)
        return _QueueEntry(item, batch, row_index=len(batch.rows) - 1)

    def _dispatch_batch(self, batch: _Batch | None) -> None:
        """Start the network on `batch`, unless it is None or already dispatched."""
        if batch is None or batch.row_futures:
            return
        del self._open_batch_by_shape[batch.padded_shape]
        assignments = self._detector.assign_batches(batch.rows, self._device_image_counts)
        for rows, device_index in assignments:
            future = self._executor.submit(self._run_network, rows, device_index)
            batch.row_futures += [(future, index) for index in range(len(rows))]

    def _run_network(self, rows: Sequence[_BatchRow], device_index: int) -> Future[list[Any]]:
        """Run the network on `rows`, and return the future of the job that selects their boxes."""
        pool, detector = self._pool, self._detector
        inputs = [(self._buffers[row.slot], row.letterboxed_shape) for row in rows]
        with self._meter.device_timer.measure_job(device_index, len(detector.devices)):
            all_anchors = detector.run_network(inputs, device_index)
        tasks = [
            SelectionTask(anchors, row.letterboxed_shape, row.image_shape)
            for anchors, row in zip(all_anchors, rows, strict=True)
        ]
        job = (host_jobs.select_detections, detector.selector, tasks, self._should_pair_boxes)
        if pool.process_count:
            return pool.submit_to_worker(pool.select_worker(), *job)
        return pool.submit_to_thread(*job)

    def _wait_for_output(self, entry: _QueueEntry) -> tuple[Item, Any]:
        """Return the item of `entry` with its detections or None, and free its slot."""
        item, batch = entry.item, entry.batch
        output = None
        if batch:
            self._dispatch_batch(batch)
            network_future, index = batch.row_futures[entry.row_index]
            selection_future = network_future.result()
            output = selection_future.result()[index]
        if item.cache_key in self._slot_by_cache_key:
            self._free_slots.append(self._slot_by_cache_key.pop(item.cache_key))
        return item, output
