"""Translating JAX primitives to ONNX operators, with constant folding.

A `Value` is either the name of a tensor in the ONNX graph (a `str`), or a NumPy constant.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mivolo_jax.convert.export.onnx_nodes import NodeBuilder, Value, to_int64_array, to_onnx_dtype
from mivolo_jax.errors import UserError

_ELEMENTWISE_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_IDENTITY_PRIMITIVES = ("copy", "stop_gradient", "optimization_barrier")


class JaxprTranslator:
    """Translates the equations of a jaxpr to the nodes of an ONNX graph.

    Apart from `translate_jaxpr`, each public method is looked up by the name of the JAX primitive
    that it translates. It takes the jaxpr equation and its operands, and returns the result.

    Args:
        builder: The builder to which the nodes are added.
    """

    def __init__(self, builder: NodeBuilder) -> None:
        self._builder = builder

    def translate_jaxpr(self, closed_jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Add the nodes that evaluate `closed_jaxpr` on `inputs`, and return its outputs."""
        jaxpr = closed_jaxpr.jaxpr
        values = dict(zip(jaxpr.constvars, map(np.asarray, closed_jaxpr.consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def get_value(variable: Any) -> Value:
            is_literal = hasattr(variable, "val")
            return np.asarray(variable.val, variable.aval.dtype) if is_literal else values[variable]

        for equation in jaxpr.eqns:
            results = self._translate_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def _translate_equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        primitive_name, params = equation.primitive.name, equation.params
        if primitive_name in _IDENTITY_PRIMITIVES:
            return operands
        if primitive_name == "composite":
            # `models.platforms.onnx` names each `jax.lax.composite` after an ONNX operator. JAX
            # stores each attribute as (key, pytree leaves, pytree structure).
            attributes = {key: value for key, (value,), _ in params["attributes"]}
            return [self._builder.add_node(params["name"], *operands, **attributes)]
        # A jitted function or a function with a custom derivative is inlined, except for ReLU.
        inner_jaxpr = params["jaxpr"] if primitive_name == "jit" else params.get("call_jaxpr")
        if inner_jaxpr:
            if params.get("name") == "relu":
                return [self._add_elementwise("Relu", equation, operands)]
            return self.translate_jaxpr(inner_jaxpr, operands)
        if self._can_fold_constant(equation, operands):
            results = equation.primitive.bind(*operands, **params)
            if not equation.primitive.multiple_results:
                results = [results]
            return list(map(np.asarray, results))
        if primitive_name in _ELEMENTWISE_OPERATORS:
            operator = _ELEMENTWISE_OPERATORS[primitive_name]
            return [self._add_elementwise(operator, equation, operands)]
        if primitive_name == "split":
            return self.split(equation, *operands)
        if not hasattr(self, primitive_name):
            raise UserError(
                f"The ONNX export does not support the JAX primitive {primitive_name!r}, which "
                "this model uses. Export the model as StableHLO instead."
            )
        return [getattr(self, primitive_name)(equation, *operands)]

    def _can_fold_constant(self, equation: Any, operands: list[Value]) -> bool:
        """Return whether all `operands` are constants and no output depends on the batch size."""
        if any(isinstance(operand, str) for operand in operands):
            return False
        lengths = [length for output in equation.outvars for length in output.aval.shape]
        return not any(map(self._builder.depends_on_batch, lengths))

    def _add_elementwise(self, operator: str, equation: Any, operands: list[Value]) -> Value:
        rank = len(_get_output_shape(equation))
        inputs, permutation = self._builder.undo_common_transpose(operands, rank)
        return self._builder.add_transpose(self._builder.add_node(operator, *inputs), permutation)

    def reshape(self, equation: Any, x: Value) -> Value:
        """Reshape `x` to the shape of the equation's output."""
        return self._builder.add_reshape(x, _get_input_shape(equation), _get_output_shape(equation))

    squeeze = reshape

    def transpose(self, equation: Any, x: Value) -> Value:
        """Permute the axes of `x`."""
        return self._builder.add_transpose(x, equation.params["permutation"])

    def broadcast_in_dim(self, equation: Any, x: Value) -> Value:
        """Insert axes of length 1 into `x`, then broadcast it to the output shape."""
        input_shape, output_shape = _get_input_shape(equation), equation.params["shape"]
        lengths = dict(zip(equation.params["broadcast_dimensions"], input_shape, strict=True))
        expanded_shape = tuple(lengths.get(axis, 1) for axis in range(len(output_shape)))
        x = self._builder.add_reshape(x, input_shape, expanded_shape)
        if expanded_shape == tuple(output_shape):
            return x
        return self._builder.add_broadcast(x, output_shape)

    def slice(self, equation: Any, x: Value) -> Value:
        """Slice `x`. Axes that are taken in full, such as the batch, are left out of the node."""
        params, shape = equation.params, _get_input_shape(equation)
        steps = params["strides"] or [1] * len(shape)
        ranges = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
        slices = [
            (start, end, axis, step)
            for axis, (start, end, step) in enumerate(ranges)
            if (start, end, step) != (0, shape[axis], 1)
        ]
        if not slices:
            return x
        starts, ends, axes, strides = map(to_int64_array, zip(*slices, strict=True))
        return self._builder.add_node("Slice", x, starts, ends, axes, strides)

    def split(self, equation: Any, x: Value) -> list[Value]:
        """Split `x` along one axis, with one Slice node per chunk."""
        rank = len(_get_output_shape(equation))
        (x,), permutation = self._builder.undo_common_transpose([x], rank)
        axis = permutation[equation.params["axis"]]
        chunks = []
        for start, end in itertools.pairwise(np.cumsum([0, *equation.params["sizes"]])):
            chunk = self._builder.add_node(
                "Slice", x, to_int64_array([start]), to_int64_array([end]), to_int64_array([axis])
            )
            chunks.append(self._builder.add_transpose(chunk, permutation))
        return chunks

    def concatenate(self, equation: Any, *arrays: Value) -> Value:
        """Concatenate `arrays` along one axis."""
        rank = len(_get_output_shape(equation))
        inputs, permutation = self._builder.undo_common_transpose(arrays, rank)
        axis = permutation[equation.params["dimension"]]
        result = self._builder.add_node("Concat", *inputs, axis=axis)
        return self._builder.add_transpose(result, permutation)

    def pad(self, equation: Any, x: Value, fill_value: Value) -> Value:
        """Pad the edges of `x` with `fill_value`."""
        padding_config = equation.params["padding_config"]
        padding_before, padding_after, interior_padding = zip(*padding_config, strict=True)
        if any(interior_padding):
            raise UserError(
                "The ONNX export does not support interior padding; this model uses "
                f"{interior_padding}."
            )
        edge_padding = padding_before + padding_after
        if not any(edge_padding):
            return x
        return self._builder.add_node("Pad", x, to_int64_array(edge_padding), fill_value)

    def convert_element_type(self, equation: Any, x: Value) -> Value:
        """Cast `x` to another dtype."""
        return self._builder.add_node("Cast", x, to=to_onnx_dtype(equation.params["new_dtype"]))

    def select_n(self, equation: Any, condition: Value, on_false: Value, on_true: Value) -> Value:
        """Select from `on_true` where `condition` is true, and from `on_false` elsewhere."""
        return self._builder.add_node("Where", condition, on_true, on_false)

    def ne(self, equation: Any, lhs: Value, rhs: Value) -> Value:
        """Compute `lhs != rhs`."""
        return self._builder.add_node("Not", self._builder.add_node("Equal", lhs, rhs))

    def rsqrt(self, equation: Any, x: Value) -> Value:
        """Compute `1 / sqrt(x)`."""
        return self._builder.add_node("Reciprocal", self._builder.add_node("Sqrt", x))

    def square(self, equation: Any, x: Value) -> Value:
        """Compute `x * x`."""
        return self._builder.add_node("Mul", x, x)

    def integer_pow(self, equation: Any, x: Value) -> Value:
        """Raise `x` to a constant integer power."""
        return self._builder.add_node("Pow", x, np.asarray(equation.params["y"], np.float32))

    def reduce_sum(self, equation: Any, x: Value) -> Value:
        """Sum `x` over the equation's axes."""
        axes = to_int64_array(equation.params["axes"])
        return self._builder.add_node("ReduceSum", x, axes, keepdims=0)

    def reduce_max(self, equation: Any, x: Value) -> Value:
        """Take the maximum of `x` over the equation's axes."""
        return self._builder.add_node("ReduceMax", x, axes=equation.params["axes"], keepdims=0)

    def reduce_window_max(self, equation: Any, x: Value) -> Value:
        """Apply Flax's `max_pool` to `x` [batch, height, width, channels]."""
        params = equation.params
        window, strides = params["window_dimensions"], params["window_strides"]
        dilations = {*params["base_dilation"], *params["window_dilation"]}
        # The window and the stride must be 1 on the batch axis (0) and on the channel axis (3).
        if len(window) != 4 or {window[0], window[3], strides[0], strides[3], *dilations} != {1}:
            raise UserError(
                "The ONNX export supports only undilated max pooling over height and width; this "
                f"model has window={window}, strides={strides} and dilations={dilations}."
            )
        padding_before, padding_after = zip(*params["padding"][1:3], strict=True)
        x = self._builder.add_transpose(x, (0, 3, 1, 2))  # ONNX is channels-first
        pooled = self._builder.add_node(
            "MaxPool",
            x,
            kernel_shape=window[1:3],
            strides=strides[1:3],
            pads=padding_before + padding_after,
        )
        return self._builder.add_transpose(pooled, (0, 2, 3, 1))

    def dot_general(self, equation: Any, lhs: Value, rhs: Value) -> Value:
        """Contract `lhs` with `rhs`, as one MatMul with transposes and reshapes around it."""
        contracting_axes, batch_axes = equation.params["dimension_numbers"]
        (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = contracting_axes, batch_axes
        lhs_shape, rhs_shape = _get_input_shape(equation, 0), _get_input_shape(equation, 1)
        # A free axis is neither contracted nor a batch axis.
        lhs_free = _list_other_axes(lhs_shape, (*lhs_contracting, *lhs_batch))
        rhs_free = _list_other_axes(rhs_shape, (*rhs_contracting, *rhs_batch))
        if len(rhs_shape) == 2 and len(rhs_free) == len(rhs_contracting) == 1:  # a dense layer
            lhs = self._builder.add_transpose(lhs, [*lhs_free, *lhs_contracting])
            rhs = self._builder.add_transpose(rhs, [*rhs_contracting, *rhs_free])
            return self._builder.add_node("MatMul", lhs, rhs)

        lhs, lhs_shape = self._to_matrices(lhs, lhs_shape, lhs_batch, lhs_free, lhs_contracting)
        rhs, rhs_shape = self._to_matrices(rhs, rhs_shape, rhs_batch, rhs_contracting, rhs_free)
        product = self._builder.add_node("MatMul", lhs, rhs)
        product_shape = [*lhs_shape[:-1], rhs_shape[-1]]
        return self._builder.add_reshape(product, product_shape, _get_output_shape(equation))

    def _to_matrices(
        self,
        x: Value,
        shape: Sequence[int],
        batch_axes: Sequence[int],
        row_axes: Sequence[int],
        column_axes: Sequence[int],
    ) -> tuple[Value, tuple[int, ...]]:
        """Rearrange `x` to [*batch, rows, columns], and return it with its new shape."""
        permutation = [*batch_axes, *row_axes, *column_axes]
        row_count = math.prod(shape[axis] for axis in row_axes)
        column_count = math.prod(shape[axis] for axis in column_axes)
        new_shape = (*(shape[axis] for axis in batch_axes), row_count, column_count)
        x = self._builder.add_transpose(x, permutation)
        x = self._builder.add_reshape(x, [shape[axis] for axis in permutation], new_shape)
        return x, new_shape

    def conv_general_dilated(self, equation: Any, x: Value, kernel: Value) -> Value:
        """Convolve `x` with `kernel`, transposing to and from ONNX's channels-first layout."""
        params = equation.params
        if set(params["lhs_dilation"]) != {1}:
            raise UserError(
                "The ONNX export does not support transposed convolutions; this model has one "
                f"with lhs_dilation={params['lhs_dilation']}."
            )
        input_axes, kernel_axes, output_axes = params["dimension_numbers"]
        padding_before, padding_after = zip(*params["padding"], strict=True)
        result = self._builder.add_node(
            "Conv",
            self._builder.add_transpose(x, input_axes),
            self._builder.add_transpose(kernel, kernel_axes),
            strides=params["window_strides"],
            pads=padding_before + padding_after,
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self._builder.add_transpose(result, np.argsort(output_axes).tolist())


def _get_input_shape(equation: Any, operand_index: int = 0) -> tuple[int, ...]:
    return equation.invars[operand_index].aval.shape


def _get_output_shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _list_other_axes(shape: Sequence[int], excluded_axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in excluded_axes]
