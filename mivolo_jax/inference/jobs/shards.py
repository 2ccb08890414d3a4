"""Dividing inputs into shards, one for each process of a job, by a hash of each path."""

import os
import re
from dataclasses import dataclass

from mivolo_jax import slurm
from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.path_set import hash_path, normalize_path

_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)


@dataclass(frozen=True)
class Shard:
    """One of `count` partitions of the inputs. `index` is zero-based."""

    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def contains_path(self, path: str) -> bool:
        """Return whether `path` is in this shard. The result depends only on `path`."""
        return self.count == 1 or _hash_text(normalize_path(path)) % self.count == self.index

    def contains_archive(self, path: str) -> bool:
        """Return whether the archive `path` is in this shard.

        A hash alone would balance a small number of archives poorly. So numbered archives, such as
        train-000017.tar, are assigned in blocks of `count`, with one archive for each shard.
        """
        match = _NUMBERED_NAME_PATTERN.fullmatch(os.path.basename(path))
        if not match:
            return self.contains_path(path)
        prefix, digits, suffix = match.groups()
        block_index, index_in_block = divmod(int(digits), self.count)
        directory = normalize_path(os.path.dirname(path))
        block_hash = _hash_text(f"{directory}/{prefix}{block_index}{suffix}")
        return (block_hash + index_in_block) % self.count == self.index


def _hash_text(text: str) -> int:
    return int.from_bytes(hash_path(text))


def parse_shard(text: str) -> Shard:
    """Parse `text`, the value of --shard, which has the form "INDEX/COUNT"."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(
            f"--shard must be INDEX/COUNT with INDEX from 0 to COUNT - 1, such as 0/4 to 3/4, not "
            f"{text!r}."
        )
    return Shard(int(match[1]), int(match[2]))


def detect_slurm_shard() -> Shard:
    """Return the shard of this `srun` task and job array element, or 0/1 outside of both.

    Raises:
        UserError: If the ids of the job array are not evenly spaced.
    """
    task_count = slurm.get_task_count()
    task_index = int(os.environ["SLURM_PROCID"]) if task_count > 1 else 0
    element_index, element_count = _get_array_position()
    return Shard(element_index * task_count + task_index, element_count * task_count)


def _get_array_position() -> tuple[int, int]:
    """Return this element's zero-based index in its job array, and the number of elements."""
    element_count = int(os.environ.get("SLURM_ARRAY_TASK_COUNT") or 1)
    if element_count == 1:
        return 0, 1
    element_id = int(os.environ["SLURM_ARRAY_TASK_ID"])
    first_id = int(os.environ.get("SLURM_ARRAY_TASK_MIN") or 0)
    last_id = int(os.environ.get("SLURM_ARRAY_TASK_MAX") or first_id + element_count - 1)
    # The step is computed, because SLURM_ARRAY_TASK_STEP is 1 even for a list such as 0,2,4.
    id_step = max((last_id - first_id) // (element_count - 1), 1)
    ids = range(first_id, last_id + 1, id_step)
    if len(ids) != element_count or ids[-1] != last_id or element_id not in ids:
        raise UserError(
            f"The {element_count} ids of this job array, from {first_id} to {last_id}, are not "
            f"evenly spaced, so element {element_id} has no shard. Submit it with "
            f"--array=0-{element_count - 1}, or pass --shard INDEX/COUNT."
        )
    return ids.index(element_id), element_count
