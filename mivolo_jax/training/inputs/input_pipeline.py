"""Loading this host's rows of each batch, while remaining responsive to stop requests."""

import itertools
import json
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from ml_collections import ConfigDict

from mivolo_jax import runtime, slurm
from mivolo_jax.data.examples import ExampleTransform
from mivolo_jax.data.loading import sampler
from mivolo_jax.data.loading.loader import Batch, Loader
from mivolo_jax.data.records import NO_CROP_REASON, UNREADABLE_IMAGE_REASON, Dataset, SkippedRow
from mivolo_jax.errors import UserError
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.distributed.interrupts import StopRequest


def _resolve_worker_count(configured_count: int, processes_sharing_cores: int) -> int:
    """Return `configured_count`, or if it is -1, a count that suits the available cores."""
    if configured_count >= 0:
        return configured_count
    worker_count = runtime.get_default_worker_count(processes_sharing_cores)
    if not worker_count and runtime.get_backend() != "cpu" and slurm.is_in_job_step():
        raise UserError(
            "This task has one core, so its GPU would be idle while it waits for input. Pass srun "
            "--cpus-per-task=12 (or the node's cores per GPU), or set config.data.workers=0."
        )
    return worker_count


class InputPipeline:
    """One loader for both training and validation batches.

    The constructor, `gather_skipped_rows` and each step of a batch iterator synchronize the hosts,
    so all hosts must perform them in the same order.

    Args:
        config: The run's config.
        make_example: Converts a record to arrays.

    Attributes:
        loader: The pool of workers that makes the examples.
    """

    def __init__(self, config: ConfigDict, make_example: ExampleTransform) -> None:
        self._config = config
        self._shard = sampler.HostShard(jax.process_index(), jax.process_count())
        self._skipped_rows: list[SkippedRow] = []
        local_process_count = collectives.count_local_processes()
        core_ids = sorted(runtime.get_core_ids())
        processes_sharing_cores = collectives.count_local_processes(key=str(core_ids))
        with collectives.propagate_errors():
            worker_count = _resolve_worker_count(config.data.workers, processes_sharing_cores)
            buffer_bytes = int(config.data.buffer_gib * 2**30)
            self.loader = Loader(make_example, worker_count, buffer_bytes, local_process_count)
        # Batches are awaited in threads so that the main thread can poll for a stop request. The
        # training and the validation iterator need one each.
        self._executor = ThreadPoolExecutor(max_workers=2)

    def iterate_training_batches(
        self, dataset: Dataset, steps: range, stop_request: StopRequest
    ) -> Generator[Batch]:
        """Yield this host's rows of the shuffled, augmented batch of `dataset` for each step.

        Raises:
            CoordinatedStop: If `stop_request` is set on any host.
        """
        batch_plan = sampler.plan_training_batches(
            len(dataset), self._config.batch_size, steps, self._config.seed, self._shard
        )
        return self._iterate_batches(dataset, batch_plan, stop_request)

    def iterate_sequential_batches(
        self, dataset: Dataset, indices: range, rows_per_host: int, stop_request: StopRequest
    ) -> Generator[Batch]:
        """Yield this host's rows of the records of `dataset` at `indices`, without augmentation.

        Every batch has `rows_per_host` rows; the last one is padded.

        Raises:
            CoordinatedStop: If `stop_request` is set on any host.
        """
        global_batch_size = rows_per_host * self._shard.count
        batch_plan = sampler.plan_sequential_batches(indices, global_batch_size, self._shard)
        return self._iterate_batches(dataset, batch_plan, stop_request)

    @property
    def validation_rows_per_host(self) -> int:
        """The rows per host in a validation batch: the same number as in a training microbatch."""
        return self._config.batch_size // self._config.accumulate // self._shard.count

    def gather_skipped_rows(self) -> list[SkippedRow]:
        """Return the rows that any host has failed to read or crop since the previous call."""
        local_rows, self._skipped_rows = self._skipped_rows, []
        messages = collectives.all_gather_strings(json.dumps(local_rows) if local_rows else "")
        return [SkippedRow(*row) for message in messages for row in json.loads(message)]

    def close(self) -> None:
        """Stop the loader's workers and this pipeline's threads."""
        self.loader.close()
        self._executor.shutdown()

    def _iterate_batches(
        self, dataset: Dataset, batch_plan: sampler.BatchPlan, stop_request: StopRequest
    ) -> Generator[Batch]:
        with self.loader.prefetch_batches(dataset, batch_plan) as batches:
            for _ in range(len(batch_plan.batches)):
                future = self._executor.submit(self._load_next_batch, batches)
                batch = stop_request.wait_for_result(future)
                has_crop = batch.arrays["present"][: len(batch.indices)].any(1)
                for index in itertools.compress(batch.indices, ~has_crop):
                    record = dataset.records[index]
                    is_unreadable = index in batch.read_errors
                    reason = UNREADABLE_IMAGE_REASON if is_unreadable else NO_CROP_REASON
                    self._skipped_rows.append(SkippedRow(record.files[0], record.line, reason))
                yield batch

    def _load_next_batch(self, batches: Iterator[Batch]) -> Batch:
        batch = next(batches)
        if batch.read_errors and not self._config.data.allow_missing:
            first_error = next(iter(batch.read_errors.values()))
            raise UserError(
                f"{first_error} Repair the file, or set config.data.allow_missing=True to skip it."
            )
        return batch
