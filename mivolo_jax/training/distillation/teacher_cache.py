"""The teacher's targets for the training records, in memory and in the run's `teacher.npz`."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from etils import epath

from mivolo_jax.checkpoint.paths import read_arrays, write_arrays
from mivolo_jax.data.examples import Example
from mivolo_jax.errors import UserError
from mivolo_jax.training.distillation.projection import Projection

CACHE_FILE = "teacher.npz"


@dataclass
class TeacherTargets:
    """The targets of the first `record_count` training records.

    Attributes:
        source_checksum: A checksum of the teacher and the run's settings, to detect a stale file.
        record_count: The number of records whose targets have been computed.
        arrays: By batch key, one row per record. A row is NaN if the teacher has no prediction.
        projection: The projection of the teacher's embedding, or None. It is stored because
            refitting it on other devices could give different axes.
    """

    source_checksum: int
    record_count: int = 0
    arrays: Example = field(default_factory=dict)
    projection: Projection | None = None

    def append_rows(self, rows: Example, capacity: int) -> None:
        """Append `rows`, the next records' targets, after growing the arrays to `capacity` rows."""
        start = self.record_count
        end = start + len(next(iter(rows.values())))
        for key, values in rows.items():
            existing_rows = self.arrays.get(key, values[:0])
            if len(existing_rows) < capacity:
                self.arrays[key] = np.empty((capacity, *values.shape[1:]), values.dtype)
                self.arrays[key][:start] = existing_rows
            self.arrays[key][start:end] = values
        self.record_count = end

    def write_file(self, path: epath.Path) -> None:
        """Write the computed rows to the `.npz` file at `path`, atomically."""
        arrays = {key: values[: self.record_count] for key, values in self.arrays.items()}
        if self.projection:
            arrays |= {"mean": self.projection.mean, "matrix": self.projection.matrix}
        write_arrays(path, arrays | {"source": self.source_checksum, "count": self.record_count})

    @classmethod
    def read_file(cls, path: epath.Path) -> Self:
        """Return the targets that `write_file` wrote to `path`."""
        arrays = read_arrays(path, "Delete it to recompute the teacher's targets.")
        if not {"source", "count"} <= arrays.keys():
            raise UserError(f"{path} does not contain teacher targets. Move or delete it.")
        source_checksum = int(arrays.pop("source"))
        record_count = int(arrays.pop("count"))
        projection = None
        if "matrix" in arrays:
            projection = Projection(arrays.pop("mean"), arrays.pop("matrix"))
        return cls(source_checksum, record_count, arrays, projection)
