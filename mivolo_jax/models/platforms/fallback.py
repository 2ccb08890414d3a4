"""Make a call that has no derivative or batching rule work under every JAX transform."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def add_transform_fallback(fused: Callable, unfused: Callable) -> Callable:
    """Return a function that calls `fused`, but `unfused` under `vmap` and differentiation.

    Both must take the same positional arrays and compute the same result.
    """
    batchable = jax.custom_batching.custom_vmap(fused)

    @batchable.def_vmap
    def map_unfused(axis_size: int, is_batched: Any, *inputs: Any) -> tuple[Any, Any]:
        in_axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        outputs = jax.vmap(unfused, in_axes)(*inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    differentiable = jax.custom_jvp(lambda *inputs: batchable(*inputs))
    differentiable.defjvp(functools.partial(jax.jvp, unfused))
    return differentiable
