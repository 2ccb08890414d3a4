"""The mapping between PyTorch tensor names and Flax variable paths, used in both directions.

Error messages start with a verb ("is missing the tensors ..."): the caller prepends the file path.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mivolo_jax.convert.weight_files.tensor_files import StateDict
from mivolo_jax.errors import UserError

# For each layout, the permutation from PyTorch's axes to Flax's.
_TORCH_TO_FLAX_AXES = {
    "linear": (1, 0),
    "conv": (2, 3, 1, 0),
    "pointwise": (1, 0),  # a 1x1 convolution in PyTorch, and a dense layer in Flax
    "feature_map": (1, 2, 0),  # [C, H, W] to [H, W, C]
}
_MAX_LISTED_NAMES = 5


class TensorMapping(NamedTuple):
    """The Flax variables that correspond to one PyTorch tensor.

    Attributes:
        paths: Variable paths that start with the Flax collection, as in "params/head/kernel". There
            are several if the PyTorch tensor concatenates the variables along its first axis, as
            with the query, key and value projections.
        layout: "linear", "conv", "pointwise" or "feature_map"; "" if the axes are the same.
    """

    paths: tuple[str, ...]
    layout: str


class LayerPair(NamedTuple):
    """A Flax module and the PyTorch module that has the same output.

    Attributes:
        flax_path: The Flax module's path, such as "trunk/block_0".
        torch_name: The PyTorch module's name, such as "network.2.0".
        channels_first: Whether the PyTorch output is [B, C, H, W] instead of channels-last.
    """

    flax_path: str
    torch_name: str
    channels_first: bool = False


@dataclass
class NameTable:
    """The correspondence between a model's PyTorch state dict and its Flax variables.

    In the `add_*` methods, `name` is a PyTorch name, `path` is a Flax path without the collection,
    and `layout` is as in `TensorMapping`.

    Attributes:
        entries: The Flax variables of each PyTorch tensor, by tensor name.
        layers: The pairs of modules whose outputs `mj.compare` compares.
        batch_counter_names: BatchNorm's `num_batches_tracked` buffers, which inference never reads.
        passthrough_pattern: A regular expression for the names of passthrough tensors: optional
            tensors that the model does not use, but that an export writes back. The default
            matches no name.
    """

    entries: dict[str, TensorMapping] = field(default_factory=dict)
    layers: list[LayerPair] = field(default_factory=list)
    batch_counter_names: list[str] = field(default_factory=list)
    passthrough_pattern: str = "$^"

    def add_tensor(self, name: str, *paths: str, layout: str = "") -> None:
        """Map the tensor `name` to the parameters at `paths`, splitting its first axis equally."""
        self.entries[name] = TensorMapping(tuple(f"params/{path}" for path in paths), layout)

    def add_dense(
        self, name: str, path: str, has_bias: bool = True, layout: str = "linear"
    ) -> None:
        """Map the kernel and any bias of the layer `name` to the module at `path`."""
        self.add_tensor(f"{name}.weight", f"{path}/kernel", layout=layout)
        if has_bias:
            self.add_tensor(f"{name}.bias", f"{path}/bias")

    def add_norm(self, name: str, path: str, layout: str = "") -> None:
        """Map the scale and bias of the normalization layer `name` to the module at `path`."""
        self.add_tensor(f"{name}.weight", f"{path}/scale", layout=layout)
        self.add_tensor(f"{name}.bias", f"{path}/bias", layout=layout)

    def add_mlp(self, name: str, path: str, layout: str = "linear") -> None:
        """Map both layers of timm's MLP `name` to the module at `path`."""
        self.add_dense(f"{name}.fc1", f"{path}/hidden", layout=layout)
        self.add_dense(f"{name}.fc2", f"{path}/out", layout=layout)

    def add_conv_norm(self, conv_name: str, norm_name: str, path: str) -> None:
        """Map the convolution `conv_name` and the BatchNorm `norm_name` to one module at `path`."""
        # The Flax module names its convolution kernel "filter".
        self.add_tensor(f"{conv_name}.weight", f"{path}/filter", layout="conv")
        self.add_norm(norm_name, path)
        for statistic in ("mean", "var"):
            paths = (f"batch_stats/{path}/{statistic}",)
            self.entries[f"{norm_name}.running_{statistic}"] = TensorMapping(paths, layout="")
        self.batch_counter_names.append(f"{norm_name}.num_batches_tracked")

    def to_flax(
        self, tensors: StateDict, abstract_variables: Any
    ) -> tuple[dict[str, Any], StateDict]:
        """Convert a state dict to Flax variables.

        Args:
            tensors: Arrays in PyTorch's layouts, under this table's names.
            abstract_variables: The model's variable tree. Only its paths and shapes are used.

        Returns:
            The float32 variables, and the passthrough tensors that are preserved for export.

        Raises:
            UserError: If a tensor is missing, unexpected, of the wrong shape or not finite.
        """
        expected_variables = flatten_dict(abstract_variables, sep="/")
        self._check_paths_match(expected_variables)
        passthrough_tensors = {
            name: np.array(tensor)
            for name, tensor in tensors.items()
            if name in self.batch_counter_names or re.fullmatch(self.passthrough_pattern, name)
        }
        missing_names = self.entries.keys() - tensors.keys()
        if missing_names:
            raise UserError(f"is missing the tensors {_format_names(missing_names)}")
        unexpected_names = tensors.keys() - self.entries.keys() - passthrough_tensors.keys()
        if unexpected_names:
            raise UserError(f"has unexpected tensors {_format_names(unexpected_names)}")

        flat_variables = {}
        for name, (paths, layout) in self.entries.items():
            shape_only_array = np.broadcast_to(0, expected_variables[paths[0]].shape)
            slice_shape = _to_torch_layout(shape_only_array, layout).shape
            expected_shape = (len(paths) * slice_shape[0], *slice_shape[1:])
            if tensors[name].shape != expected_shape:
                raise UserError(
                    f"has {name} of shape {list(tensors[name].shape)}; expected "
                    f"{list(expected_shape)}"
                )
            tensor = tensors[name].astype(np.float32, copy=False)
            is_integer_or_boolean = tensors[name].dtype.kind in "iub"
            if is_integer_or_boolean or not np.isfinite(tensor).all():
                raise UserError(f"has {name} with values that are not finite floats")
            for path, tensor_slice in zip(paths, np.split(tensor, len(paths)), strict=True):
                flat_variables[path] = _to_flax_layout(tensor_slice, layout).copy()
        return unflatten_dict(flat_variables, sep="/"), passthrough_tensors

    def to_torch(self, variables: Any, passthrough_tensors: StateDict) -> StateDict:
        """Convert Flax variables to a state dict: the inverse of `to_flax`.

        Args:
            variables: The model's complete variable tree.
            passthrough_tensors: Tensors to include unchanged. Missing batch counters are set to 0.

        Returns:
            Contiguous arrays in PyTorch's layouts, under this table's names.
        """
        flat_variables = flatten_dict(variables, sep="/")
        self._check_paths_match(flat_variables)
        tensors = {}
        for name, (paths, layout) in self.entries.items():
            slices = [_to_torch_layout(np.asarray(flat_variables[path]), layout) for path in paths]
            tensors[name] = np.ascontiguousarray(np.concatenate(slices))
        batch_counters = {name: np.zeros((), np.int64) for name in self.batch_counter_names}
        return tensors | batch_counters | passthrough_tensors

    def _check_paths_match(self, variable_paths: Iterable[str]) -> None:
        mapped_paths = {path for entry in self.entries.values() for path in entry.paths}
        if mismatched_paths := mapped_paths ^ set(variable_paths):
            raise UserError(
                "does not match its architecture in the variables "
                f"{_format_names(mismatched_paths)}"
            )


def _to_flax_layout(array: np.ndarray, layout: str) -> np.ndarray:
    if layout == "pointwise":
        array = array[..., 0, 0]
    return array.transpose(_TORCH_TO_FLAX_AXES[layout]) if layout else array


def _to_torch_layout(array: np.ndarray, layout: str) -> np.ndarray:
    if layout:
        array = array.transpose(np.argsort(_TORCH_TO_FLAX_AXES[layout]).tolist())
    return array[..., None, None] if layout == "pointwise" else array


def _format_names(names: Iterable[str]) -> str:
    sorted_names = sorted(names)
    text = ", ".join(sorted_names[:_MAX_LISTED_NAMES])
    omitted_count = len(sorted_names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def get_tensor_shape(tensors: StateDict, name: str, rank: int) -> tuple[int, ...]:
    """Return the shape of `tensors[name]`, which must exist, be non-empty and have `rank` axes."""
    if name not in tensors:
        raise UserError(f"is missing the tensors {name}")
    if tensors[name].ndim != rank or not tensors[name].size:
        raise UserError(
            f"has {name} of shape {list(tensors[name].shape)}; expected {rank} non-empty axes"
        )
    return tensors[name].shape


def count_submodules(tensors: StateDict, prefix: str) -> int:
    """Count the submodules under `prefix`, such as "blocks.0" and "blocks.1" under "blocks."."""
    suffixes = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    return len({suffix.partition(".")[0] for suffix in suffixes})
