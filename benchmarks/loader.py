"""Measure the data loader's start-up time and memory by data set size.

Each sample is a pair of crops, a face and a body.

Usage: python -m benchmarks.loader
"""

import contextlib
import resource
import time

from mivolo_jax.data.examples import LabelledTransform
from mivolo_jax.data.loading import sampler
from mivolo_jax.data.loading.loader import Loader
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, make_age_outputs, variant
from mivolo_jax.vision.augment import Augmentation

RECORD_COUNTS = (1_000, 184_000)
WORKER_COUNT = 16
BATCH_SIZE = 192
STEP_COUNT = 30
SEED = 0


def measure_loader(record_count: int) -> str:
    """Load batches from `record_count` synthetic records, and return a one-line summary."""
    spec = Spec(
        variant("d1", outputs=3, two_views=True),
        Preprocessing(224),
        make_age_outputs(AgeScale(min_age=1, max_age=95, avg_age=48)),
    )
    transform = LabelledTransform(
        spec, Augmentation(randaugment=22, jitter=0.45, erase=0.5, flip=0.5)
    )
    dataset = make_synthetic_dataset(record_count)
    training_plan = sampler.plan_training_batches(
        record_count, BATCH_SIZE, range(STEP_COUNT), SEED, sampler.HostShard()
    )
    start_time = time.perf_counter()
    with contextlib.closing(Loader(transform, WORKER_COUNT)) as loader:
        with loader.prefetch_batches(dataset, training_plan) as batches:
            next(batches)
            first_batch_seconds = time.perf_counter() - start_time
            sample_count = BATCH_SIZE * sum(1 for _ in batches)
            steady_state_seconds = time.perf_counter() - start_time - first_batch_seconds
            samples_per_second = sample_count / steady_state_seconds
        start_time = time.perf_counter()
        validation_plan = sampler.plan_sequential_batches(range(record_count), BATCH_SIZE)
        with loader.prefetch_batches(dataset, validation_plan) as batches:
            next(batches)
            validation_seconds = time.perf_counter() - start_time
            time.sleep(2)  # lets the prefetch buffers fill
            shared_mib = sum(array.nbytes for array in loader._pool.arrays.values()) / 2**20
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return (
        f"{record_count:,} records: first batch {first_batch_seconds:.1f} s, then "
        f"{samples_per_second:.0f} pairs/s; "
        f"first validation batch {validation_seconds:.2f} s; "
        f"shared memory {shared_mib:.0f} MiB; main process {peak_mib:.0f} MiB"
    )


if __name__ == "__main__":
    for record_count in RECORD_COUNTS:
        print(measure_loader(record_count), flush=True)
