"""Inspecting the objects in a checkpoint, either real instances or `OpaqueObject` placeholders."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mivolo_jax.convert.weight_files.torch_pickle import LazyTensor, OpaqueObject

_MAX_MODULE_COUNT = 100_000
_MAX_MODULE_NAME_LENGTH = 1000
_MAX_SETTING_DEPTH = 6
_MAX_SETTING_ELEMENT_COUNT = 16


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the instance attributes of `value`, or {} if it has none."""
    state = value.state if isinstance(value, OpaqueObject) else getattr(value, "__dict__", None)
    return state if isinstance(state, dict) else {}


def get_class_name(value: Any) -> str:
    """Return the class name of the instance or class `value`, as it was before pickling."""
    value_class = value if isinstance(value, type) else type(value)
    if issubclass(value_class, OpaqueObject):
        return value_class.class_name if isinstance(value_class.class_name, str) else ""
    return value_class.__name__


def is_module(value: Any) -> bool:
    """Test for a `torch.nn.Module` without importing PyTorch, which may not be installed."""
    return "_modules" in get_attributes(value)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is an unpickled tensor, or an array of any framework."""
    is_array = hasattr(value, "__array__") and hasattr(value, "shape")
    return isinstance(value, LazyTensor) or (is_array and not isinstance(value, type))


def iterate_modules(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, module) for `root`, named "", and its submodules in definition order.

    Raises:
        ValueError: If the modules form a reference cycle.
    """
    pending_modules = [("", root)]
    module_count = 0
    while pending_modules:
        name, module = pending_modules.pop()
        module_count += 1
        if module_count > _MAX_MODULE_COUNT or len(name) > _MAX_MODULE_NAME_LENGTH:
            raise ValueError("its modules form a reference cycle")
        yield name, module
        children = get_attributes(module).get("_modules", {})
        for child_name, child in reversed(list(children.items())):
            pending_modules.append((f"{name}.{child_name}".removeprefix("."), child))


def extract_state_dict(saved_object: Any) -> dict[str, np.ndarray]:
    """Return the state dict of `saved_object`, which is an unpickled state dict or module."""
    tensors = {}
    for module_name, module in iterate_modules(saved_object):
        if is_module(module):
            attributes = get_attributes(module)
            members = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
        else:
            members = module if isinstance(module, dict) else {}
        for name, value in members.items():
            if isinstance(value, LazyTensor):
                tensors[f"{module_name}.{name}".removeprefix(".")] = value.to_numpy()
    return tensors


def to_plain_data(value: Any) -> Any:
    """Convert `value` to None, numbers, strings, lists and dicts.

    A small tensor becomes its numbers, a namespace or an OmegaConf node becomes its contents, and a
    class or a module becomes its class name. Any other object becomes "<CLASS_NAME>", so that a
    setting that cannot be interpreted is never mistaken for an absent one.
    """
    # Memoize by (id, depth), because a pickle can refer to one object many times. Each entry also
    # references the original object, so that Python cannot reuse its id.
    cache: dict[tuple[int, int], tuple[Any, Any]] = {}

    def convert_value(source: Any, depth: int) -> Any:
        if source is None or type(source) in (bool, int, float, str):
            return source
        key = (id(source), depth)
        if key not in cache:
            cache[key] = source, convert_object(source, depth + 1)
        _, converted_value = cache[key]
        return converted_value

    def convert_object(source: Any, depth: int) -> Any:
        attributes, class_name = get_attributes(source), get_class_name(source)
        if isinstance(source, type) or is_module(source):
            return class_name
        if is_tensor(source):
            return _convert_small_tensor(source)
        if depth > _MAX_SETTING_DEPTH:
            return f"<{class_name}>"
        if isinstance(source, list | tuple):
            return [convert_value(element, depth) for element in source]
        for omegaconf_attribute in ("_content", "_val"):
            if omegaconf_attribute in attributes:
                return convert_value(attributes[omegaconf_attribute], depth)
        # Every `OpaqueObject` is a dict, so an empty one of a named class is not a real mapping.
        is_mapping = isinstance(source, Mapping) and (source or class_name in ("", "dict"))
        if is_mapping or attributes:
            entries = source if is_mapping else attributes
            return {
                name: convert_value(entry, depth)
                for name, entry in entries.items()
                if isinstance(name, str | int)
            }
        return f"<{class_name}>"

    return convert_value(value, depth=0)


def get_layer_settings(module: Any) -> dict[str, Any]:
    """Return the public attributes of `module` as `to_plain_data` converts them."""
    attributes = get_attributes(module).items()
    public_attributes = {name: value for name, value in attributes if not str(name).startswith("_")}
    return to_plain_data(public_attributes)


def _convert_small_tensor(tensor: Any) -> Any:
    if math.prod(tensor.shape) > _MAX_SETTING_ELEMENT_COUNT:
        return "<Tensor>"
    array = tensor.to_numpy() if isinstance(tensor, LazyTensor) else tensor
    values = array.reshape(-1).tolist()
    return values[0] if len(values) == 1 else values
