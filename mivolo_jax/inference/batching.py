"""Helpers for padding batches, mapping in threads, and prefetching within a memory limit."""

import atexit
import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from mivolo_jax.runtime import get_core_count

MAX_PREFETCH_BYTES = 2**28
_MAX_THREAD_COUNT = 8
_open_generators: weakref.WeakSet[Any] = weakref.WeakSet()


def pad_rows(array: Any, batch_sizes: Sequence[int]) -> Any:
    """Zero-pad the first axis of a NumPy or JAX `array` to the next size in `batch_sizes`."""
    padding = min(size for size in batch_sizes if size >= len(array)) - len(array)
    if not padding:
        return array
    return array.__array_namespace__().pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))


def get_thread_count() -> int:
    """Return the number of threads for a CPU-bound stage, such as decoding or cropping."""
    return min(get_core_count(), _MAX_THREAD_COUNT)


def get_call_thread_count(device_count: int) -> int:
    """Return the number of concurrent calls that keeps `device_count` devices busy.

    With two calls per device, one call's transfers overlap another's computation. On a CPU, each
    concurrent call uses another core.
    """
    return max(2 * device_count, get_thread_count())


_get_shared_executor = functools.cache(ThreadPoolExecutor)


def map_concurrently[T, R](
    function: Callable[[T], R], items: Sequence[T], device_count: int = 1
) -> list[R]:
    """Map `function` over `items`, in enough threads to keep `device_count` devices busy."""
    if len(items) > 1:
        return list(_get_shared_executor(get_call_thread_count(device_count)).map(function, items))
    return [function(item) for item in items]


def close_at_exit[**P, R](function: Callable[P, Iterator[R]]) -> Callable[P, Iterator[R]]:
    """Decorate a generator `function` so that its unfinished generators are closed at exit.

    Python would otherwise finalize them after clearing the modules that their cleanup code uses,
    and print a traceback. For example, a script that calls `next(results)` only once leaves an
    unfinished generator.
    """

    @functools.wraps(function)
    def create_generator(*args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        generator = function(*args, **kwargs)
        _open_generators.add(generator)
        return generator

    return create_generator


@atexit.register
def _close_generators() -> None:
    for generator in list(_open_generators):
        if not generator.gi_running:
            generator.close()


class _PendingCall[R](NamedTuple):
    byte_count: int
    future: Future[R]


@close_at_exit
def prefetch_map[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int,
    prefetch_depth: int,
    get_byte_count: Callable[[T], int] = lambda item: 0,
) -> Iterator[R]:
    """Apply `function` to `items` in background threads, before the results are requested.

    Args:
        function: Called once per item, in a worker thread.
        items: The arguments of `function`. They are iterated in the consumer's thread.
        thread_count: The number of worker threads.
        prefetch_depth: The maximum number of pending items.
        get_byte_count: Returns the memory that an item occupies while it is pending. Prefetching
            pauses while the total exceeds 256 MiB.

    Yields:
        The result for each item, in order.
    """
    executor = ThreadPoolExecutor(thread_count)

    def submit_item(item: T) -> _PendingCall[R]:
        return _PendingCall(get_byte_count(item), executor.submit(function, item))

    try:
        calls = prefetch(map(submit_item, items), prefetch_depth, lambda call: call.byte_count)
        # Unlike a loop, `map` holds no reference to a large result after yielding it.
        yield from map(lambda call: call.future.result(), calls)  # noqa: C417
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch[T](
    items: Iterable[T], prefetch_depth: int, get_byte_count: Callable[[T], int]
) -> Iterator[T]:
    """Yield `items`, while iterating up to `prefetch_depth` items or 256 MiB in advance.

    Args:
        items: Typically futures, whose computation starts when the iterator produces them.
        prefetch_depth: The maximum number of items that are produced but not yet yielded.
        get_byte_count: Returns the memory that an item occupies while it is pending.
    """
    pending_items: collections.deque[T] = collections.deque()
    byte_counts: collections.deque[int] = collections.deque()
    for item in items:
        pending_items.append(item)
        byte_counts.append(get_byte_count(item))
        del item  # Release a large image before the next one is decoded.
        while len(pending_items) > prefetch_depth or sum(byte_counts) > MAX_PREFETCH_BYTES:
            byte_counts.popleft()
            yield pending_items.popleft()
    while pending_items:
        yield pending_items.popleft()


def group_by_weight[T](
    items: Iterable[T], get_weight: Callable[[T], float], weight_limit: float
) -> Iterator[list[T]]:
    """Split `items` into lists of consecutive items.

    Args:
        items: The items to group. They are consumed lazily.
        get_weight: Returns an item's weight, in the unit of `weight_limit`.
        weight_limit: A group ends with the item that brings its total weight to this value.

    Yields:
        Non-empty lists. Only the last one can have a total weight below `weight_limit`.
    """
    group: list[T] = []
    total_weight = 0.0
    for item in items:
        group.append(item)
        total_weight += get_weight(item)
        if total_weight >= weight_limit:
            yield group
            group, total_weight = [], 0.0
    if group:
        yield group
