"""Building the Flax module and the variables of a model of any family, from its `Spec`."""

import fnmatch
import inspect
from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from mivolo_jax.convert.registry import get_family
from mivolo_jax.models import ops
from mivolo_jax.models.precision import DType
from mivolo_jax.spec import Spec

Variables = dict[str, Any]  # Flax variables, by collection


def build_module(spec: Spec, dtype: DType = jnp.float32, **training_options: Any) -> nn.Module:
    """Instantiate a model's Flax module.

    Args:
        spec: The model's spec.
        dtype: The compute dtype.
        **training_options: Any of `dropout`, `drop_path`, `remat` and `axis_name`. Options that
            the module's constructor does not accept are ignored.

    Returns:
        The module, without variables.
    """
    architecture, preprocessing = spec.architecture, spec.preprocessing
    constructor = get_family(architecture).module(architecture)
    parameter_names = inspect.signature(constructor).parameters
    options = {name: value for name, value in training_options.items() if name in parameter_names}
    return constructor(architecture, preprocessing.mean, preprocessing.std, dtype=dtype, **options)


def get_abstract_inputs(spec: Spec, batch_size: Any = 1) -> list[jax.ShapeDtypeStruct]:
    """Return the shape and dtype of each input of a model.

    Args:
        spec: The model's spec.
        batch_size: An integer or a symbolic dimension.

    Returns:
        A `jax.ShapeDtypeStruct` of uint8 [batch_size, size, size, 3] for each input image that
        `spec.views` names, such as "face" and "body".
    """
    size = spec.preprocessing.size
    return [jax.ShapeDtypeStruct((batch_size, size, size, 3), jnp.uint8) for _ in spec.views]


def _initialize_module(spec: Spec, key: jax.Array) -> Variables:
    inputs = [
        jnp.zeros(abstract_input.shape, abstract_input.dtype)
        for abstract_input in get_abstract_inputs(spec)
    ]
    with ops.target("portable"):  # plain JAX operations; faster ones use the same variables
        return dict(build_module(spec).init(key, *inputs))


def initialize_variables(spec: Spec, seed: int = 0) -> Variables:
    """Return randomly initialized variables for `spec`, determined by `seed`."""
    # With the default PRNG (Threefry), initialization takes longer to compile than a training step.
    key = jax.random.key(seed, impl="rbg")
    return jax.jit(lambda key: _initialize_module(spec, key))(key)


def get_abstract_variables(spec: Spec) -> Variables:
    """Return the variable tree for `spec` with `jax.ShapeDtypeStruct` leaves instead of arrays."""
    return jax.eval_shape(lambda: _initialize_module(spec, jax.random.key(0)))


def is_in_subtree(path: Any, patterns: Iterable[str]) -> bool:
    """Test whether a variable or module is in one of several subtrees.

    Args:
        path: A sequence of names or of JAX tree keys, without the Flax collection ("params").
        patterns: Slash-separated paths, which may contain glob wildcards.

    Returns:
        Whether `path` or one of its ancestors matches a pattern.
    """
    joined_path = "/".join(str(getattr(component, "key", component)) for component in path)
    return any(fnmatch.fnmatchcase(f"{joined_path}/", f"{pattern}/*") for pattern in patterns)


def get_head_paths(spec: Spec) -> tuple[str, ...]:
    """Return the module paths of the output layers of `spec`."""
    return tuple(get_family(spec.architecture).heads(spec.architecture))
