"""Looking up a model's tensors by Flax path, independently of their names in the weights file.

An export keeps the tensor names of the library that its backbone came from, so that timm or
transformers can still load it. A `TensorTable` maps those names to Flax paths, so that one
implementation works with every naming scheme.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Maps each tensor name to a dict with the keys "shape", "dtype" and "paths". The tensor is the
# concatenation along axis 0 of the Flax variables at "paths".
TensorTable = Mapping[str, Mapping[str, Any]]


def register_tensors(root: nn.Module, table: TensorTable) -> None:
    """Add a parameter or buffer of zeros to `root` under each dotted name in `table`."""
    for name, entry in table.items():
        *module_names, attribute = name.split(".")
        module = root
        for module_name in module_names:
            if not hasattr(module, module_name):
                module.add_module(module_name, nn.Module())
            module = module.get_submodule(module_name)
        dtype = torch.int64 if entry["dtype"] == "int64" else None
        tensor = torch.zeros(entry["shape"], dtype=dtype)
        if any(path.startswith("params/") for path in entry["paths"]):
            module.register_parameter(attribute, nn.Parameter(tensor))
        else:
            module.register_buffer(attribute, tensor)


def collect_tensors(root: nn.Module, table: TensorTable) -> dict[str, Tensor]:
    """Return the tensors of `root` in PyTorch's layouts, by a path such as "head/kernel"."""
    tensors = {}
    for name, entry in table.items():
        module_name, _, attribute = name.rpartition(".")
        tensor = getattr(root.get_submodule(module_name), attribute)
        for index, path in enumerate(entry["paths"]):
            _, _, path_in_collection = path.partition("/")  # removes "params/" or "batch_stats/"
            tensors[path_in_collection] = tensor.chunk(len(entry["paths"]))[index]
    return tensors
