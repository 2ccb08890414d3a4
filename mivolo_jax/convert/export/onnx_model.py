"""Converting a traced JAX function to an ONNX model with a dynamic batch size."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from mivolo_jax.convert.export.onnx_nodes import NodeBuilder, to_onnx_dtype
from mivolo_jax.convert.export.onnx_primitives import JaxprTranslator

_OPSET_VERSION = 17  # the first version that has LayerNormalization
# The batch size to trace with. It is a large prime, so an axis length is a multiple of it only if
# that axis depends on the batch size. With a symbolic size, JAX would lower each slice to a gather.
BATCH_PLACEHOLDER = 1_000_003


def build_onnx_model(
    closed_jaxpr: Any,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, str],
) -> onnx.ModelProto:
    """Convert a traced function.

    Args:
        closed_jaxpr: The result of `jax.make_jaxpr`. The first axis of every input and output is
            the batch, and has the length `BATCH_PLACEHOLDER`.
        input_names: A name for each input.
        output_names: A name for each output.
        metadata: Entries for the model's `metadata_props`.

    Returns:
        The ONNX model, in which only the batch axis is dynamic.

    Raises:
        UserError: If the function uses a primitive that has no translation.
    """
    builder = NodeBuilder(batch_input_name=input_names[0], batch_placeholder=BATCH_PLACEHOLDER)
    outputs = JaxprTranslator(builder).translate_jaxpr(closed_jaxpr, input_names)
    for name, value in zip(output_names, outputs, strict=True):
        builder.add_output(name, value)
    nodes, constants = builder.collect_dependencies(output_names)
    graph = helper.make_graph(
        nodes,
        "mivolo_jax",
        _make_value_infos(input_names, closed_jaxpr.in_avals),
        _make_value_infos(output_names, closed_jaxpr.out_avals),
        constants,
    )
    model = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", _OPSET_VERSION)], producer_name="mivolo_jax"
    )
    helper.set_model_props(model, dict(metadata))
    return model


def _make_value_infos(
    names: Sequence[str], abstract_arrays: Sequence[Any]
) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, to_onnx_dtype(array.dtype), ["batch", *array.shape[1:]])
        for name, array in zip(names, abstract_arrays, strict=True)
    ]
