"""Exporting a model as serialized StableHLO."""

from pathlib import Path

import jax
import jax.numpy as jnp

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export.serving import make_serving_function
from mivolo_jax.convert.modules import get_abstract_inputs
from mivolo_jax.files import PathLike, check_path_is_new, write_atomically
from mivolo_jax.models.precision import DType


def export_stablehlo(weights: Weights, output: PathLike, dtype: DType = jnp.float32) -> None:
    """Write a model as a file for `jax.export.deserialize`.

    The file runs on CPU, CUDA and TPU, at any batch size. `make_serving_function` describes the
    inputs and outputs.

    Args:
        weights: The model.
        output: The path of the file, which must not exist.
        dtype: The compute dtype.
    """
    check_path_is_new(Path(output))
    (batch_size,) = jax.export.symbolic_shape("batch")
    serving_function = jax.jit(make_serving_function(weights, dtype, target="portable"))
    exporter = jax.export.export(serving_function, platforms=("cpu", "cuda", "tpu"))
    with write_atomically(output) as temporary_path:
        exported = exporter(*get_abstract_inputs(weights.spec, batch_size))
        temporary_path.write_bytes(exported.serialize())
