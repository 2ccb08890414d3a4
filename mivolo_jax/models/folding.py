"""Weight folding: precomputing the weights that depend only on parameters, once for inference.

An example is a convolution's kernel with its BatchNorm merged in.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

_COLLECTION_NAME = "folded"
_is_folding = jax.make_user_context(False)  # True while `fold_weights` applies a module


def get_folded_weights(module: Any, compute_weights: Callable[[], Any]) -> Any:
    """Return the weights that `fold_weights` stored for `module`, or else `compute_weights()`.

    In the stored weights, leaves named "kernel" are cast to `module.dtype`.
    """
    if module.has_variable(_COLLECTION_NAME, "weights"):
        return module.get_variable(_COLLECTION_NAME, "weights")
    weights = compute_weights()
    if _is_folding.value:

        def cast_kernel(path: Any, x: jax.Array) -> jax.Array:
            return x.astype(module.dtype) if path[-1].key == "kernel" else x

        module.put_variable(
            _COLLECTION_NAME, "weights", jax.tree.map_with_path(cast_kernel, weights)
        )
    return weights


def fold_weights(module: nn.Module, variables: Any, *inputs: Any) -> dict[str, Any]:
    """Return a Flax collection of folded weights, to be merged into `variables`.

    The collection is valid until `variables` change. Call this function under `jax.jit`, which
    eliminates the unused forward pass of `module` on `inputs`.
    """
    with _is_folding(True):
        _, collections = module.apply(variables, *inputs, mutable=[_COLLECTION_NAME])
    return dict(collections)
