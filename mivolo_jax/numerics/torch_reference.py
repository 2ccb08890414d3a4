"""Building and running the PyTorch implementation that a JAX model is compared with.

Importing this module requires PyTorch. `convert.family.TorchForm` describes each model family's
PyTorch implementation: `peer` builds it, and `name_table` pairs its layer names with those in JAX.
"""

import copy
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export.torch import build_state_dict, export_torch
from mivolo_jax.convert.registry import get_torch_form
from mivolo_jax.convert.weight_files.name_mapping import LayerPair
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.errors import UserError
from mivolo_jax.numerics.recording import Recording, make_cotangent, subsample_tensor
from mivolo_jax.spec import Spec

_BATCH_SIZE = 8

# Maps the name of a PyTorch module or parameter to its name in the family's name table.
_NameNormalizer = Callable[[str], str]


def build_torch_reference(weights: Weights, tensor_file: TensorFile | None) -> Any:
    """Build the PyTorch implementation of a model.

    Args:
        weights: The JAX model.
        tensor_file: The file that `weights` was converted from, or None. Its tensors and config are
            used instead of an export of `weights`, so that a comparison detects conversion errors.

    Returns:
        A `torch.nn.Module` with the weights loaded.
    """
    spec = weights.spec
    torch_form = get_torch_form(spec)
    tensors = tensor_file.tensors if tensor_file else build_state_dict(weights)
    if tensor_file and _has_torch_library_config(tensor_file):
        return torch_form.peer(spec, tensor_file.path.parent, tensors)
    with tempfile.TemporaryDirectory() as export_directory:
        export_torch(weights, export_directory)
        return torch_form.peer(spec, Path(export_directory), tensors)


def _has_torch_library_config(tensor_file: TensorFile) -> bool:
    """Return whether transformers ("model_type") or timm ("architecture") can load the file."""
    config_path = tensor_file.path.with_name("config.json")
    if tensor_file.path.suffix == ".msgpack" or not config_path.is_file():
        return False
    return "model_type" in tensor_file.config or "architecture" in tensor_file.config


def run_torch_reference(module: Any, spec: Spec, views: list[np.ndarray]) -> Any:
    """Normalise images and run a PyTorch module on them, in its dtype and on its device.

    Args:
        module: The `torch.nn.Module`.
        spec: The model's description, which has the normalisation constants.
        views: One uint8 array [n, size, size, 3] per model input, such as face and body.

    Returns:
        A tensor of logits [n, outputs], or of embeddings [n, width] for a model without a head.
    """
    mean, std = spec.preprocessing.mean, spec.preprocessing.std
    pixels = np.concatenate([(view / 255 - mean) / std for view in views], axis=-1)
    first_parameter = next(module.parameters())
    inputs = torch.tensor(pixels).permute(0, 3, 1, 2).to(first_parameter).contiguous()
    output = get_torch_form(spec).run_peer(module, spec, inputs)
    if not isinstance(output, torch.Tensor):
        raise UserError(
            f"The PyTorch module returns a {type(output).__name__}. It must return one tensor: the "
            "logits, or the embedding if the model has no head."
        )
    return output


def record_results(
    module: Any, spec: Spec, recording: Recording, dtypes: list[str], include_gradients: bool
) -> None:
    """Run a PyTorch module on `recording.inputs`, and store its results in `recording`.

    Args:
        module: A `torch.nn.Module` that is or contains the network. It is not modified.
        spec: The description of the model.
        recording: The recording whose `layers`, `outputs` and `gradients` are filled in.
        dtypes: The names of the dtypes to run in.
        include_gradients: Whether to record gradients. They require "float64" in `dtypes`.
    """
    torch_form = get_torch_form(spec)
    layers = torch_form.name_table(spec).layers
    normalize_name = partial(torch_form.table_name, spec)
    network_path = _find_network_path(module, layers, normalize_name)
    for dtype in dtypes:
        module_copy = copy.deepcopy(module).to(getattr(torch, dtype)).eval()
        network = module_copy.get_submodule(network_path)
        submodules = {normalize_name(name): child for name, child in network.named_modules()}
        recording.layers[dtype] = _compute_activations(
            module_copy, spec, recording.leading_inputs, layers, submodules
        )
        if not recording.layers[dtype]:
            raise UserError(
                f"The PyTorch module never calls the layers of {network_path or 'its network'}, so "
                "none can be compared. Pass a module whose forward method calls them."
            )
        recording.outputs[dtype] = _compute_outputs(module_copy, spec, recording.inputs)
        if include_gradients and dtype == "float64":
            output = run_torch_reference(
                module_copy.requires_grad_(), spec, recording.leading_inputs
            )
            output.backward(torch.tensor(make_cotangent(output.shape)).to(output))
            recording.gradients = {
                normalize_name(name): subsample_tensor(_to_numpy(parameter.grad))
                for name, parameter in network.named_parameters()
                if parameter.grad is not None
            }


def _find_network_path(
    module: Any, layers: Sequence[LayerPair], normalize_name: _NameNormalizer
) -> str:
    """Return the path of the submodule that contains the most `layers`; "" is `module` itself."""
    expected_names = [layer.torch_name for layer in layers]
    matching_layers_by_path = {}
    for path, candidate in module.named_modules():
        matching_layers_by_path[path] = {
            child
            for name, child in candidate.named_modules()
            if normalize_name(name) in expected_names
        }
    best_path = max(matching_layers_by_path, key=lambda path: len(matching_layers_by_path[path]))
    best_layers = matching_layers_by_path[best_path]
    if not best_layers:
        raise UserError(
            f"The PyTorch module has no layer named like {expected_names[0]}, at any depth. Pass a "
            "module that is or contains this model's network."
        )
    if best_path == "":
        return best_path
    # A different set of equally many layers is a second copy of the network.
    for path, matching_layers in matching_layers_by_path.items():
        if len(matching_layers) == len(best_layers) and matching_layers != best_layers:
            raise UserError(
                "The PyTorch module must contain this model's network once, but contains two such "
                f"networks, {best_path} and {path}. Pass one of these submodules."
            )
    return best_path


def _compute_activations(
    module: Any,
    spec: Spec,
    views: list[np.ndarray],
    layers: Sequence[LayerPair],
    submodules: dict[str, Any],
) -> dict[str, np.ndarray]:
    """Return the subsampled channels-last output of each of `layers` that `module` calls."""
    activations = {}

    def store_activation(layer: LayerPair, submodule: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[0]
        if layer.channels_first:
            output = output.movedim(1, -1)
        activations[layer.torch_name] = subsample_tensor(_to_numpy(output))

    hook_handles = [
        submodules[layer.torch_name].register_forward_hook(partial(store_activation, layer))
        for layer in layers
        if layer.torch_name in submodules
    ]
    with torch.no_grad():
        run_torch_reference(module, spec, views)
    for handle in hook_handles:
        handle.remove()
    return activations


def _compute_outputs(module: Any, spec: Spec, views: list[np.ndarray]) -> np.ndarray:
    outputs = []
    with torch.no_grad():
        for start in range(0, len(views[0]), _BATCH_SIZE):
            batch = [view[start : start + _BATCH_SIZE] for view in views]
            outputs.append(run_torch_reference(module, spec, batch))
    return _to_numpy(torch.cat(outputs))


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()
