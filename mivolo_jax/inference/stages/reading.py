"""The first stage: choosing the number of worker processes, and decoding images in threads.

An item is the state of one image; see `Item`.
"""

import collections
import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator

from mivolo_jax.data.loading.busy_timer import BusyTimer
from mivolo_jax.data.loading.pool import WorkerPool
from mivolo_jax.data.loading.shared_memory import ArrayLayout
from mivolo_jax.errors import UserError
from mivolo_jax.inference.batching import get_thread_count, group_by_weight, prefetch_map
from mivolo_jax.inference.stages import host_jobs
from mivolo_jax.inference.stages.host_jobs import EncodedImage, HostState
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.runtime import get_inference_worker_count
from mivolo_jax.vision.images import read_header

log = logging.getLogger(__name__)

# For inputs within both limits, starting worker processes costs more time than it saves.
_MAX_IMAGES_WITHOUT_WORKERS = 256
_MAX_BYTES_WITHOUT_WORKERS = 2**26
# `measure_iteration_time` times groups of items, which has less overhead than timing each item.
_TIMED_GROUP_MAX_ITEMS = 16
_TIMED_GROUP_MAX_BYTES = 2**22
# For a file up to this size, reading its header to estimate the decoded size is not worthwhile.
_SMALL_FILE_BYTES = 2**16
# These paths name this process's file descriptors, so a worker process cannot open them.
_DESCRIPTOR_PATH_PREFIXES = ("/dev/stdin", "/dev/fd/", "/proc/self/")


def measure_iteration_time[T](items: Iterable[Item[T]], timer: BusyTimer) -> Iterator[Item[T]]:
    """Yield `items`, and add the time that is spent producing them to `timer`."""
    min_item_bytes = _TIMED_GROUP_MAX_BYTES // _TIMED_GROUP_MAX_ITEMS
    groups = group_by_weight(
        items, lambda item: max(item.nbytes, min_item_bytes), _TIMED_GROUP_MAX_BYTES
    )
    while True:
        with timer.measure_job():
            group = next(groups, None)
        if group is None:
            return
        yield from group


def choose_worker_count[T](
    items: Iterable[Item[T]], requested_count: int | None, device_count: int
) -> tuple[int, Iterator[Item[T]]]:
    """Choose the number of worker processes, by looking ahead in `items`.

    Args:
        items: The inputs.
        requested_count: The user's worker count. If None, a small input gets no worker process.
        device_count: The number of devices that the workers prepare batches for.

    Returns:
        The worker count, and an iterator over all of `items`, including those already read.
    """
    iterator = iter(items)
    if requested_count is not None:
        return requested_count, iterator
    peeked_items: collections.deque[Item[T]] = collections.deque()
    byte_count = 0
    worker_count = 0
    for item in iterator:
        peeked_items.append(item)
        byte_count += item.nbytes
        if (
            len(peeked_items) > _MAX_IMAGES_WITHOUT_WORKERS
            or byte_count > _MAX_BYTES_WITHOUT_WORKERS
        ):
            if any(isinstance(peeked.image, EncodedImage) for peeked in peeked_items):
                worker_count = get_inference_worker_count(device_count)
            break
    # Popping releases each item as it is consumed.
    first_items = (peeked_items.popleft() for _ in range(len(peeked_items)))
    return worker_count, itertools.chain(first_items, iterator)


def open_pool(
    state: HostState, layout: ArrayLayout, worker_count: int, timer: BusyTimer
) -> contextlib.closing[WorkerPool]:
    """Return a context manager for a `WorkerPool` with `worker_count` processes.

    `state`, `layout` and `timer` are passed to the pool. If shared memory cannot be allocated, the
    pool has only threads.
    """

    def create_pool(process_count: int) -> contextlib.closing[WorkerPool]:
        count_option = "--workers (in Python, workers=)"
        pool = WorkerPool(state, layout, process_count, get_thread_count(), timer, count_option)
        return contextlib.closing(pool)

    try:
        return create_pool(worker_count)
    except OSError as error:  # For example, `ulimit -f` also limits shared memory.
        log.warning("Decoding in threads, because shared memory cannot be allocated: %s", error)
        return create_pool(0)


def decode_in_threads[T](
    items: Iterable[Item[T]], needs_pixels: Callable[[Item[T]], bool], timer: BusyTimer
) -> Iterator[Item[T]]:
    """Decode the images whose pixels this process needs. Later stages decode the other images.

    Args:
        items: The inputs.
        needs_pixels: Returns whether this process needs the pixels of an undecoded item.
        timer: Accumulates the decoding time.

    Yields:
        Each of `items`, in order, whether or not it was decoded.
    """

    def should_decode(item: Item[T]) -> bool:
        source = item.image
        return isinstance(source, EncodedImage) and (
            needs_pixels(item) or source.path.startswith(_DESCRIPTOR_PATH_PREFIXES)
        )

    def decode_item(item: Item[T]) -> Item[T]:
        assert isinstance(item.image, EncodedImage)
        try:
            with timer.measure_job():
                item.image, info = host_jobs.decode_source(item.image)
            item.set_image_info(info)
        except UserError as error:
            item.set_error(host_jobs.copy_current_error(error))
        return item

    thread_count = get_thread_count()
    for is_decoded_here, group in itertools.groupby(items, should_decode):
        if is_decoded_here:
            yield from prefetch_map(
                decode_item,
                group,
                thread_count,
                prefetch_depth=2 * thread_count,
                get_byte_count=_estimate_decoded_bytes,
            )
        else:
            yield from group


def _estimate_decoded_bytes(item: Item) -> int:
    source = item.image
    assert isinstance(source, EncodedImage)
    if source.data is None:
        file_bytes = os.path.getsize(source.path) if os.path.isfile(source.path) else 0
    else:
        file_bytes = len(source.data)
    if file_bytes <= _SMALL_FILE_BYTES:
        return 0
    return 3 * read_header(source.data or source.path).pixel_count  # RGB uint8
