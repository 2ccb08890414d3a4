"""The loader's worker pool, memory limits and imports."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

from mivolo_jax.data.examples import LabelledTransform
from mivolo_jax.data.loading import example_jobs, sampler
from mivolo_jax.data.loading.loader import Loader
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.data.records import DirectoryFetcher, Record
from mivolo_jax.errors import UserError
from mivolo_jax.vision.augment import Augmentation
from tests.support.assertions import assert_same_tree
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import save_random_image
from tests.support.small_models import make_volo_spec

TRANSFORM = LabelledTransform(make_volo_spec(), Augmentation(flip=0.5, jitter=0.2))
ROW_BYTES = 2 * 32 * 32 * 3  # one example: a face crop and a body crop of 32 by 32 RGB pixels
DATASET = make_synthetic_dataset(400)


def load_batches(loader, plan):
    with loader.prefetch_batches(DATASET, plan) as batches:
        return [batch.arrays for batch in batches]


def get_worker_pids(loader):
    return [worker.pid for worker in loader._pool.workers.values()]


def test_worker_processes_are_reused_and_give_same_batches_as_threads():
    plans = [
        sampler.plan_training_batches(
            len(DATASET), batch_size=8, steps=range(3), seed=0, shard=sampler.HostShard()
        ),
        sampler.plan_sequential_batches(range(21), batch_size=8),
    ] * 2
    with (
        contextlib.closing(Loader(TRANSFORM, process_count=0)) as thread_loader,
        contextlib.closing(Loader(TRANSFORM, process_count=2)) as process_loader,
    ):
        initial_pids = get_worker_pids(process_loader)
        for plan in plans:
            actual = load_batches(process_loader, plan)
            assert_same_tree(actual, load_batches(thread_loader, plan))
        assert get_worker_pids(process_loader) == initial_pids

        os.kill(initial_pids[0], signal.SIGKILL)
        with pytest.raises(UserError, match="ended with status -9"):
            load_batches(process_loader, plans[0])


def test_blocked_read_does_not_delay_other_jobs(tmp_path):
    os.mkfifo(tmp_path / "blocked.png")  # opening a pipe without a writer blocks forever
    save_random_image(tmp_path / "a.png")
    records = [Record("blocked.png"), *[Record("a.png")] * 8]
    fetch = DirectoryFetcher(str(tmp_path))
    jobs = [example_jobs.Job([(index, None)], records, fetch) for index in range(len(records))]
    with contextlib.closing(Loader(TRANSFORM, process_count=2)) as loader:
        blocked_future, *other_futures = [loader._submit_job(job, output_arrays={}) for job in jobs]
        read_errors = [future.result(timeout=60) for future in other_futures]
        assert read_errors == [{}] * 8
        assert not blocked_future.done()


def test_job_size_is_independent_of_dataset_size():
    def measure_job_bytes(record_count):
        return len(pickle.dumps(make_synthetic_dataset(record_count).select_records(range(16))))

    assert measure_job_bytes(16) == measure_job_bytes(5000)


def test_shared_buffers_use_at_most_a_quarter_of_buffer_bytes():
    buffer_bytes = 42 * ROW_BYTES
    with contextlib.closing(
        Loader(TRANSFORM, process_count=2, buffer_bytes=buffer_bytes)
    ) as loader:
        shared_bytes = sum(array.nbytes for array in loader._pool.arrays.values())
        assert 8 * ROW_BYTES <= shared_bytes <= buffer_bytes / 4
        # A batch that is larger than the shared buffers is still loaded completely.
        batches = load_batches(loader, sampler.plan_sequential_batches(range(30), batch_size=30))
        assert len(batches[0]["face"]) == 30


@pytest.mark.parametrize(("buffer_row_count", "prefetch_depth"), [(64, 1), (10_000, 4)])
def test_prefetch_depth_is_limited_by_buffer_bytes(monkeypatch, buffer_row_count, prefetch_depth):
    loaded_rows = []
    fill_batch = example_jobs.fill_batch

    def record_and_fill_batch(context, job, outputs):
        loaded_rows.extend(job.rows)
        return fill_batch(context, job, outputs)

    monkeypatch.setattr(example_jobs, "fill_batch", record_and_fill_batch)
    plan = sampler.plan_sequential_batches(range(len(DATASET)), batch_size=8)
    buffer_bytes = buffer_row_count * ROW_BYTES
    expected_row_count = 8 * (1 + prefetch_depth)  # the consumed batch and the prefetched batches
    with (
        contextlib.closing(Loader(TRANSFORM, process_count=0, buffer_bytes=buffer_bytes)) as loader,
        loader.prefetch_batches(DATASET, plan) as batches,
    ):
        next(batches)
        while len(loaded_rows) < expected_row_count:
            time.sleep(0.01)
        time.sleep(0.2)  # enough time for the loader to exceed the limit, if it had none
        assert len(loaded_rows) == expected_row_count


def test_workers_and_readers_do_not_import_jax():
    script = """
import sys
import mivolo_jax.data.loading.example_jobs
import mivolo_jax.inference.stages.host_jobs
import mivolo_jax.inference.dataset_detection
import mivolo_jax.data.readers.datasets
import mivolo_jax.data.readers.user_records
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)
