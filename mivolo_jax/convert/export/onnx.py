"""Exporting a model as an ONNX file."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export.serving import make_serving_function
from mivolo_jax.convert.modules import get_abstract_inputs
from mivolo_jax.decode import get_class_names
from mivolo_jax.errors import import_optional
from mivolo_jax.files import PathLike, check_path_is_new, write_atomically
from mivolo_jax.spec import Spec


def export_onnx(weights: Weights, output: PathLike) -> None:
    """Write a model as a float32 ONNX file. This requires the `onnx` extra.

    The batch size is dynamic. `weights.spec.views` has the input names, such as "face" and "body".
    `make_serving_function` describes the inputs and outputs.

    Args:
        weights: The model.
        output: The path of the file, which must not exist.
    """
    check_path_is_new(Path(output))
    import_optional("onnx", "onnx")
    from mivolo_jax.convert.export.onnx_model import BATCH_PLACEHOLDER, build_onnx_model

    spec = weights.spec
    serving_function = make_serving_function(weights, jnp.float32, target="onnx")
    abstract_inputs = get_abstract_inputs(spec, BATCH_PLACEHOLDER)
    jaxpr, abstract_outputs = jax.make_jaxpr(serving_function, return_shape=True)(*abstract_inputs)
    model = build_onnx_model(jaxpr, spec.views, sorted(abstract_outputs), _build_metadata(spec))
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _build_metadata(spec: Spec) -> dict[str, str]:
    """Describe the preprocessing and the class names, for programs that do not use this library."""
    preprocessing = dataclasses.asdict(spec.preprocessing)
    # "absent_view" is the image to pass for a missing face or body crop.
    preprocessing |= {"colours": "RGB", "absent_view": "black", "normalized_in_graph": True}
    return {
        "preprocessing": json.dumps(preprocessing),
        "classes": json.dumps(get_class_names(spec)),
    }
