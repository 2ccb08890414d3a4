"""Building the nodes of an ONNX graph, without redundant reshapes and transposes.

Only the batch axis is dynamic, so shapes are constants and the graph does no shape arithmetic. In
the shapes that JAX traces, a placeholder length represents the batch size.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray  # the name of a tensor in the graph, or a constant


class _Transpose(NamedTuple):
    input_name: str
    permutation: tuple[int, ...]


def to_int64_array(values: Iterable[int]) -> np.ndarray:
    """Return `values` as the int64 vector that ONNX requires for shapes, axes and indices."""
    return np.array(list(values), np.int64)


def to_onnx_dtype(dtype: Any) -> int:
    """Return the `onnx.TensorProto` data type for the NumPy or JAX `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class NodeBuilder:
    """Accumulates the nodes and constants of an ONNX graph, in topological order.

    Args:
        batch_input_name: A graph input whose first axis has the batch size at run time.
        batch_placeholder: The length that represents the batch size in traced shapes.
    """

    def __init__(self, batch_input_name: str, batch_placeholder: int) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._batch_input_name = batch_input_name
        self._batch_placeholder = batch_placeholder
        self._transposes: dict[str, _Transpose] = {}  # each Transpose node, by its output name

    def depends_on_batch(self, length: int) -> bool:
        """Return whether the traced axis `length` is a multiple of the batch placeholder."""
        return length > 0 and length % self._batch_placeholder == 0

    def add_node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Append the ONNX `operator` with `inputs` and `attributes`; return its output's name."""
        name = f"{operator}_{len(self._nodes)}"
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        self._nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def add_output(self, name: str, value: Value) -> None:
        """Add an Identity node that outputs `value` under the tensor name `name`."""
        self.add_node("Identity", value)
        self._nodes[-1].output[0] = name

    def add_reshape(
        self, value: Value, old_shape: Sequence[int], new_shape: Sequence[int]
    ) -> Value:
        """Return `value` reshaped from `old_shape` to `new_shape`, adding a node only if needed."""
        if tuple(old_shape) == tuple(new_shape):
            return value
        if not isinstance(value, str):
            return value.reshape(new_shape)
        lengths = [-1 if self.depends_on_batch(length) else length for length in new_shape]
        return self.add_node("Reshape", value, to_int64_array(lengths))

    def add_broadcast(self, value: Value, shape: Sequence[int]) -> str:
        """Broadcast `value` to `shape`, replacing the placeholder with the run-time batch size."""
        batch_size = self.add_node("Shape", self._batch_input_name, end=1)
        lengths = [
            batch_size if length == self._batch_placeholder else to_int64_array([length])
            for length in shape
        ]
        return self.add_node("Expand", value, self.add_node("Concat", *lengths, axis=0))

    def add_transpose(self, value: Value, permutation: Sequence[int]) -> Value:
        """Return `value` transposed by `permutation`, merging consecutive transposes."""
        if list(permutation) == sorted(permutation):
            return value
        if not isinstance(value, str):
            return value.transpose(permutation) if value.ndim else value
        if value in self._transposes:
            source, first_permutation = self._transposes[value]
            return self.add_transpose(source, [first_permutation[axis] for axis in permutation])
        name = self.add_node("Transpose", value, perm=list(map(int, permutation)))
        self._transposes[name] = _Transpose(value, tuple(permutation))
        return name

    def undo_common_transpose(
        self, operands: Sequence[Value], rank: int
    ) -> tuple[Sequence[Value], Sequence[int]]:
        """Undo a transpose shared by all non-constant operands, to apply it to the result instead.

        This moves a transpose past elementwise operations. The transpose after one convolution
        then cancels the transpose before the next.

        Args:
            operands: The operation's inputs.
            rank: The rank of the operation's result.

        Returns:
            The operands before the transpose, and the permutation to apply to the result. If they
            share no transpose, these are `operands` and the identity.
        """
        # The empty permutation marks an operand that is not the output of a Transpose node.
        permutations = {
            self._transposes[operand].permutation if operand in self._transposes else ()
            for operand in operands
            if isinstance(operand, str)
        }
        if len(permutations) != 1 or () in permutations:
            return operands, range(rank)
        (permutation,) = permutations
        inverse_permutation = np.argsort(permutation).tolist()
        new_operands = [self.add_transpose(operand, inverse_permutation) for operand in operands]
        return new_operands, permutation

    def collect_dependencies(
        self, output_names: Sequence[str]
    ) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """Return only the nodes and constants that the tensors `output_names` depend on."""
        nodes = []
        required_names = set(output_names)
        for node in reversed(self._nodes):
            if node.output[0] in required_names:
                nodes.append(node)
                required_names.update(node.input)
        constants = [constant for constant in self._constants if constant.name in required_names]
        return nodes[::-1], constants
