"""Adapting a model's `Spec` (architecture and preprocessing) and weights to another image size."""

import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.modules import get_abstract_variables
from mivolo_jax.convert.registry import get_family
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec


def resize_spec(spec: Spec, size: int) -> Spec:
    """Return `spec` with its architecture and preprocessing set for inputs of `size` pixels."""
    if size == spec.preprocessing.size:
        return spec
    # `at_size` returns the architecture for inputs of `size` pixels.
    architecture = get_family(spec.architecture).at_size(spec.architecture, size)
    preprocessing = spec.preprocessing.with_size(size)
    return dataclasses.replace(
        spec, architecture=architecture, preprocessing=preprocessing, calibration=None
    )


def resize_variable(spec: Spec, path: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate a variable, such as a position embedding, to another input resolution.

    Args:
        spec: The model's spec at the new resolution.
        path: The variable's slash-separated path.
        value: The variable at the old resolution.
        shape: The variable's shape at the new resolution.

    Returns:
        An array of `shape`, which is `value` itself if it already has that shape.

    Raises:
        UserError: If the shapes differ and the model's family has no `resize` function.
    """
    if value.shape == shape:
        return value
    resize_function = get_family(spec.architecture).resize
    if resize_function is None:
        raise UserError(f"{path} has the shape {value.shape}, but this model requires {shape}.")
    return resize_function(path, value, shape)


def resize_weights(weights: Weights, size: int) -> Weights:
    """Return `weights` with its spec and variables adapted to inputs of `size` pixels."""
    spec = resize_spec(weights.spec, size)
    old_variables = flatten_dict(weights.variables, sep="/")
    variables = {
        path: resize_variable(spec, path, old_variables[path], abstract_variable.shape)
        for path, abstract_variable in flatten_dict(get_abstract_variables(spec), sep="/").items()
    }
    passthrough_tensors = weights.passthrough_tensors
    return Weights(spec, unflatten_dict(variables, sep="/"), passthrough_tensors)
