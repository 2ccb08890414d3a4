"""The selection of an implementation (XLA, or a Triton kernel) for each fused operation.

An operation's key is a space-separated string of its name, shapes, dtypes and options.
`mivolo tune` selects an implementation for each key and batch size by timing the candidates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

XLA = "xla"  # the name of every operation's default implementation
TRAINING = "training"  # marks the keys of operations in the train step

# {operation key: {batch size as a string: implementation name}}
type Entries = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class KernelChoices:
    """A hashable selection of implementations. The default runs the unfused Flax layers in XLA.

    Attributes:
        entries: Triples of an operation's key, a batch size per device and an implementation name.
        forces_kernels: Whether every operation uses its default kernel, regardless of `entries`.
    """

    entries: tuple[tuple[str, int, str], ...] = ()
    forces_kernels: bool = False

    @classmethod
    def from_entries(cls, entries: Entries) -> "KernelChoices":
        """Build the selection from the nested mapping that JSON files store."""
        triples = (
            (key, int(batch_size), name)
            for key, by_batch_size in entries.items()
            for batch_size, name in by_batch_size.items()
        )
        return cls(tuple(sorted(triples)))

    def to_entries(self) -> dict[str, dict[str, str]]:
        """The inverse of `from_entries`."""
        entries: dict[str, dict[str, str]] = {}
        for key, batch_size, name in self.entries:
            entries.setdefault(key, {})[str(batch_size)] = name
        return entries

    @property
    def is_fused(self) -> bool:
        """Whether any operation uses an implementation other than the default, `XLA`."""
        return self.forces_kernels or any(name != XLA for _, _, name in self.entries)

    def filter_by_mode(self, is_training: bool) -> "KernelChoices":
        """Return only the choices for the train step, or only those for inference."""
        entries = (
            (key, batch_size, name)
            for key, batch_size, name in self.entries
            if (TRAINING in key.split()) == is_training
        )
        return KernelChoices(tuple(entries), self.forces_kernels)

    def get_implementation(self, key: str, batch_size: int) -> str:
        """Return the choice for `key` at the tuned size nearest to `batch_size` on a log scale."""
        names = {size: name for entry_key, size, name in self.entries if entry_key == key}
        if not names:
            return XLA
        return names[min(names, key=lambda size: abs(math.log(size / batch_size)))]
