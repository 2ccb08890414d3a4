"""A run's initial variables: random, or copied from a pretrained model where compatible."""

import logging

from flax.traverse_util import flatten_dict, unflatten_dict

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert import registry
from mivolo_jax.convert.modules import (
    Variables,
    build_module,
    get_head_paths,
    initialize_variables,
    is_in_subtree,
)
from mivolo_jax.convert.resizing import resize_variable
from mivolo_jax.spec import Spec, Target

log = logging.getLogger(__name__)


def _list_comparable_outputs(spec: Spec) -> list[Target]:
    """Return the outputs of `spec`, without the fields that do not affect decoding."""
    return [target.without_export_fields() for target in spec.outputs]


def make_initial_variables(
    spec: Spec, pretrained_weights: Weights | None, reset_heads: bool, seed: int
) -> Variables:
    """Return the Flax collections from which training starts.

    Args:
        spec: The model to train.
        pretrained_weights: The weights to copy, or None. They are resized if the resolution
            differs. Missing modules are initialized randomly, as are heads whose outputs differ.
        reset_heads: Whether to initialize the heads randomly even if the outputs are the same.
        seed: The seed of the random initialization.
    """
    random_variables = initialize_variables(spec, seed)
    if pretrained_weights is None:
        return random_variables
    pretrained_variables = flatten_dict(pretrained_weights.variables)
    head_paths = get_head_paths(spec)
    family = registry.get_family(spec.architecture)
    pretrained_outputs = _list_comparable_outputs(pretrained_weights.spec)
    reuse_heads = not reset_heads and pretrained_outputs == _list_comparable_outputs(spec)

    variables, new_module_names = {}, set()
    for path, random_value in flatten_dict(random_variables).items():
        collection, module_name, *subpath = path
        # `stand_ins` maps a module to the one that it is copied from if the pretrained model lacks
        # it. For example, the body stem is copied from the face stem.
        fallback_path = (collection, family.stand_ins.get(module_name), *subpath)
        pretrained_value = pretrained_variables.get(path, pretrained_variables.get(fallback_path))
        is_head = is_in_subtree(path[1:], head_paths)
        if pretrained_value is None or (is_head and not reuse_heads):
            layer_name = path[-2]
            new_module_names.add(layer_name if is_head else module_name)
            variables[path] = random_value
        else:
            variable_name = "/".join(path)
            variables[path] = resize_variable(
                spec, variable_name, pretrained_value, random_value.shape
            )
    if new_module_names:
        log.info(
            "Loaded the weights of config.model.init, except for these newly initialized "
            "modules: %s",
            ", ".join(sorted(new_module_names)),
        )
    else:
        log.info("Loaded all weights from config.model.init")
    # `connect` adjusts the new modules so that the model starts with the pretrained predictions.
    return family.connect(build_module(spec), unflatten_dict(variables), new_module_names)
