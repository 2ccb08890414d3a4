"""`run_stages`: passes each item through reading, detection, cropping and the model.

An `Item` holds one image, and what these stages have computed for it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mivolo_jax.data.loading.shared_memory import Arrays
from mivolo_jax.data.views import Views
from mivolo_jax.inference.batching import MAX_PREFETCH_BYTES, close_at_exit
from mivolo_jax.inference.stages import host_jobs, reading
from mivolo_jax.inference.stages.batches import BUFFER_COUNT, BatchStage
from mivolo_jax.inference.stages.detection import DetectionStage
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.throughput import ThroughputMeter


class ModelCall(NamedTuple):
    """The model function, and the settings that `run_stages` needs to build its batches.

    Attributes:
        run_model: Takes a batch of crops, one row per person, in the arrays that
            `host_jobs.get_row_layout` describes. Returns one output per row.
        views: The model's inputs and their cropping rules.
        black_is_missing: Whether the model treats an all-black crop as a missing view.
        batch_size: The number of rows in a full batch, which is split across the devices.
        device_count: The number of devices that the model runs on.
    """

    run_model: Callable[[Arrays], list[Any]]
    views: Views
    black_is_missing: bool
    batch_size: int
    device_count: int


@close_at_exit
def run_stages[T](
    items: Iterable[Item[T]],
    detection: DetectionStage | None,
    model_call: ModelCall | None,
    worker_count: int | None,
    meter: ThroughputMeter,
    keep_images: bool = False,
) -> Iterator[Item[T]]:
    """Decode each item, detect its people if it has no boxes, crop them and run the model.

    Args:
        items: The inputs. They are read in advance, in the calling thread.
        detection: The detection stage, or None if no item needs a detector.
        model_call: The model function and its settings, or None to stop after detection.
        worker_count: The number of worker processes, or None for the default.
        meter: Times the stages. It also counts the items, unless `model_call` is None.
        keep_images: Whether the caller needs the decoded images of files. An image is retained
            only if it was decoded in this process and fits within the memory limit.

    Yields:
        Each of `items`, in order.
    """
    device_count = max(stage.device_count for stage in (detection, model_call) if stage)
    worker_count, items = reading.choose_worker_count(items, worker_count, device_count)
    state = host_jobs.HostState()
    layout: dict[str, Any] = {}
    if detection:
        state.detector = detection.detector_for_workers
        layout |= detection.get_layout(worker_count)
    if model_call:
        views = state.views = model_call.views
        state.black_is_missing = model_call.black_is_missing
        row_count = BUFFER_COUNT * model_call.batch_size
        layout |= host_jobs.get_row_layout(views.names, views.preprocessing.size, row_count)

    with reading.open_pool(state, layout, worker_count, meter.input_timer) as pool:
        decodes_in_workers = pool.process_count and detection and detection.can_decode_in_workers
        keeps_all_pixels = keep_images and not pool.process_count

        def needs_pixels(item: Item[T]) -> bool:
            return keeps_all_pixels or (item.needs_detection and not decodes_in_workers)

        items = reading.decode_in_threads(items, needs_pixels, meter.input_timer)
        if detection:
            items = detection.run(items, pool, meter)
        if model_call:
            max_batch_bytes = MAX_PREFETCH_BYTES * device_count
            run_model, batch_size = model_call.run_model, model_call.batch_size
            stage = BatchStage(run_model, pool, batch_size, max_batch_bytes, keep_images, meter)
            items = stage.run(items)
        yield from items
