"""PyTorch's results on fixed inputs, which can be saved for a comparison on another machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.checkpoint.paths import read_arrays
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, write_atomically

# Changing these two limits, or the random seeds in this file, invalidates saved recordings.
_LEADING_INPUT_COUNT = 4
_MAX_SUBSAMPLE_SIZE = 2**15

_CORRUPT_FILE_HINT = (
    "It is corrupt, or is not a recording. Write one with `mivolo compare --save` (in Python, "
    "mj.compare(save=...))."
)


def subsample_tensor(tensor: Any) -> np.ndarray:
    """Flatten `tensor` to float64. If it has over 32,768 values, return a seeded random sample."""
    values = np.asarray(tensor).reshape(-1)
    if values.size > _MAX_SUBSAMPLE_SIZE:
        values = values[np.random.RandomState(0).randint(values.size, size=_MAX_SUBSAMPLE_SIZE)]
    return values.astype(np.float64)


def make_cotangent(shape: Sequence[int]) -> np.ndarray:
    """Return a seeded standard normal float64 array of `shape`.

    Gradient comparisons differentiate the scalar `sum(output * make_cotangent(output.shape))`.
    """
    return np.random.RandomState(1).standard_normal(tuple(shape))


@dataclass
class Recording:
    """The inputs of a comparison, and PyTorch's results on them, which are stored as float64.

    Attributes:
        inputs: One uint8 array [n, size, size, 3] per model input, such as face and body.
        outputs: By compute dtype, the logits [n, outputs], or the embeddings of a headless model.
        layers: The subsampled layer outputs on `leading_inputs`, as `layers[dtype][PyTorch name]`.
        gradients: By PyTorch parameter name, the subsampled gradients on `leading_inputs`.
    """

    inputs: list[np.ndarray]
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    layers: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    gradients: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def leading_inputs(self) -> list[np.ndarray]:
        """The first four samples of `inputs`, on which layers and gradients are compared."""
        return [images[:_LEADING_INPUT_COUNT] for images in self.inputs]

    def save(self, path: PathLike) -> None:
        """Write the recording to the `.npz` file `path`, atomically."""
        groups = {"outputs": self.outputs, "gradients": self.gradients, **self.layers}
        arrays: dict[str, Any] = {}
        for group_name, group in groups.items():
            for name, array in group.items():
                arrays[f"{group_name}/{name}"] = array
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, inputs=np.stack(self.inputs), **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Recording":
        """Return the recording that `save` wrote to `path`, or raise `UserError` if invalid."""
        arrays = read_arrays(Path(path), _CORRUPT_FILE_HINT)
        inputs = arrays.pop("inputs", None)
        groups: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            group_name, _, name = key.partition("/")
            groups.setdefault(group_name, {})[name] = array
        if inputs is None or inputs.ndim != 5 or "outputs" not in groups:
            raise UserError(f"{path} has no valid inputs and outputs. {_CORRUPT_FILE_HINT}")
        outputs = groups.pop("outputs")
        gradients = groups.pop("gradients", {})
        # The remaining groups are named by dtype.
        return cls(list(inputs), outputs, layers=groups, gradients=gradients)
