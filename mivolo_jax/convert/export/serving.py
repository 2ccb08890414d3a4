"""The function that the StableHLO and ONNX exports trace: uint8 crops to decoded predictions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.modules import build_module
from mivolo_jax.decode import decode_with_intervals
from mivolo_jax.models import ops
from mivolo_jax.models.precision import DType


def make_serving_function(
    weights: Weights, dtype: DType, target: str
) -> Callable[..., dict[str, jax.Array]]:
    """Build a model's inference function, with its variables as constants.

    Args:
        weights: The model.
        dtype: The compute dtype.
        target: The argument for `ops.target`, which selects the implementation of each operation.

    Returns:
        A function that takes one uint8 array [batch, size, size, 3] for each input in
        `weights.spec.views`, such as "face" and "body", and returns arrays by name. A model of age
        or other personal attributes returns its decoded outputs (years and probabilities), plus
        "age_interval" if it is calibrated. Any other model returns "embedding", plus "logits" if
        it is a classifier.
    """
    spec, module = weights.spec, build_module(weights.spec, dtype)

    def serve(*views: jax.Array) -> dict[str, jax.Array]:
        with ops.target(target):
            output: Any = module.apply(jax.tree.map(jnp.asarray, weights.variables), *views)
        if spec.task in ("age", "traits"):
            return decode_with_intervals(spec, output.logits, views, jnp)
        if spec.task == "classes":
            return {"embedding": output.embedding, "logits": output.logits}
        return {"embedding": output.embedding}

    return serve  # StableHLO files store the name of this function
