"""Reading a state dict, a checkpoint or a PyTorch module that is already in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.convert.weight_files import training_checkpoints
from mivolo_jax.convert.weight_files.saved_objects import is_module
from mivolo_jax.convert.weight_files.tensor_files import (
    StateDict,
    TensorFile,
    normalize_tensor_names,
)
from mivolo_jax.errors import UserError


def is_in_memory(source: object) -> bool:
    """Return whether `source` is a mapping or a PyTorch module, as opposed to a path or hub id."""
    return isinstance(source, Mapping) or is_module(source)


def to_tensor_file(source: Any, weights_choice: str | None = None) -> TensorFile:
    """Return the `TensorFile` that saving `source` and reading it back would produce.

    Args:
        source: A state dict, a checkpoint from `torch.load`, or a PyTorch module.
        weights_choice: "averaged", "raw", or None for the averaged weights if there are any.

    Returns:
        The settings of `source` and copies of its tensors, which further training of `source` does
        not modify. The `path` field is a description of `source` for error messages.
    """
    source_name = "The module" if is_module(source) else "The state dict"
    if not is_module(source) and isinstance(source.get("params"), Mapping):
        raise UserError(
            "The source is a tree of Flax variables, which does not specify an architecture. Load "
            "the model that they belong to, and assign them: model.variables = variables."
        )
    selected_weights = training_checkpoints.select_weights(source, source_name, weights_choice)
    state_dict = selected_weights.state_dict() if is_module(selected_weights) else selected_weights
    tensors = _copy_to_numpy(state_dict, source_name)
    settings, config = training_checkpoints.extract_settings(source, selected_weights)
    file = TensorFile(Path(source_name), tensors, settings, module=selected_weights, config=config)
    return normalize_tensor_names(file)


def _copy_to_numpy(tensors: Mapping[Any, Any], source_name: str) -> StateDict:
    arrays = {}
    for name, tensor in tensors.items():
        if getattr(tensor, "is_meta", False):
            raise UserError(
                f"{source_name} has no values for {name}, which is on the meta device. Load the "
                "weights into the module first."
            )
        if hasattr(tensor, "detach"):  # a PyTorch tensor
            tensor = tensor.detach().cpu()
            if tensor.is_floating_point() and tensor.element_size() < 4:
                tensor = tensor.float()  # NumPy has no bfloat16
            tensor = tensor.numpy()
        if hasattr(tensor, "__array__"):
            arrays[str(name)] = np.array(tensor)
    return arrays
