"""Assigning records to batches.

A batch depends only on the seed and the step, so a training run can resume on any number of hosts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import grain


@dataclass(frozen=True)
class HostShard:
    """The part of each global batch that one host loads.

    Attributes:
        index: The index of this host.
        count: The number of hosts.
    """

    index: int = 0
    count: int = 1


class BatchPlan(NamedTuple):
    """The batches that one host loads.

    Attributes:
        batches: Each element is a list of (record index, augmentation seed) pairs. A seed of None
            disables augmentation.
        local_batch_size: The maximum length of those lists. The loader pads shorter ones.
    """

    batches: grain.MapDataset
    local_batch_size: int


def plan_training_batches(
    record_count: int, batch_size: int, steps: range, seed: int, shard: HostShard
) -> BatchPlan:
    """Plan augmented batches, with the records reshuffled every epoch.

    Args:
        record_count: The size of the data set.
        batch_size: The global batch size, a multiple of `shard.count`.
        steps: The consecutive training steps to plan.
        seed: The seed for shuffling and augmentation.
        shard: This host's part of each batch.

    Returns:
        One full batch per step.
    """
    shuffled_indices = grain.MapDataset.range(record_count).shuffle(seed).repeat()
    local_batch_size = batch_size // shard.count

    def plan_batch(step: int) -> list[tuple[int, tuple[int, int]]]:
        start = step * batch_size + shard.index * local_batch_size
        # A position counts examples from the start of training, across epochs.
        positions = range(start, start + local_batch_size)
        return [(shuffled_indices[position], (seed, position)) for position in positions]

    batches = grain.MapDataset.range(steps.start, steps.stop).map(plan_batch)
    return BatchPlan(batches, local_batch_size)


def plan_sequential_batches(
    indices: range, batch_size: int, shard: HostShard = HostShard()
) -> BatchPlan:
    """Plan one pass over records, in order and without augmentation.

    Args:
        indices: The record indices.
        batch_size: The global batch size, a multiple of `shard.count`.
        shard: This host's part of each batch.

    Returns:
        The same number of batches on every host. The last can be partial or empty.
    """
    local_batch_size = batch_size // shard.count

    def plan_batch(global_start: int) -> list[tuple[int, None]]:
        start = global_start + shard.index * local_batch_size
        return [(index, None) for index in indices[start : start + local_batch_size]]

    batches = grain.MapDataset.range(0, len(indices), batch_size).map(plan_batch)
    return BatchPlan(batches, local_batch_size)
