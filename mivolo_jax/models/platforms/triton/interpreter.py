"""Run a kernel on the CPU in Triton's interpreter, which `TRITON_INTERPRET=1` selects."""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_GUARD_ELEMENT_COUNT = 4096
_OUTPUT_GUARD_VALUE = -999  # arbitrary; NaN would not compare equal to itself
_LOCK = threading.Lock()  # the interpreter patches `triton.language` and has global state


class _GuardedBuffer:
    """An array between two regions filled with `guard_value`, to detect out-of-bounds access."""

    def __init__(self, content: Any, guard_value: float) -> None:
        self._guard = np.full(_GUARD_ELEMENT_COUNT, guard_value, content.dtype)
        self._storage = np.concatenate([self._guard, np.asarray(content).ravel(), self._guard])
        self.array = self._storage[_GUARD_ELEMENT_COUNT:-_GUARD_ELEMENT_COUNT].reshape(
            content.shape
        )

    def to_pointer(self) -> Any:
        pointer_type = tl.pointer_type(getattr(tl, self.array.dtype.name))
        address = np.array([self.array.ctypes.data], np.uint64)
        return tl.tensor(TensorHandle(address, pointer_type), pointer_type)

    def has_intact_guards(self) -> bool:
        guards = self._storage[:_GUARD_ELEMENT_COUNT], self._storage[-_GUARD_ELEMENT_COUNT:]
        return all(np.array_equal(guard, self._guard) for guard in guards)


def run_kernel(
    kernel: Any, program_count: int, output_types: Any, arguments: list[Any], constants: Any
) -> Any:
    """Interpret `kernel` through a host callback. The parameters are those of `launch_kernel`."""
    named_arguments = dict(zip(kernel.arg_names, arguments, strict=False))
    arrays = {name: x for name, x in named_arguments.items() if hasattr(x, "shape")}
    scalars = {name: x for name, x in named_arguments.items() if name not in arrays} | constants
    output_names = [name for name in kernel.arg_names if name not in arrays | scalars]
    flat_types, output_tree = jax.tree.flatten(output_types)

    def interpret(host_arrays: dict[str, Any]) -> list[np.ndarray]:
        # An unwritten element stays NaN, and a read outside an input gives NaN.
        outputs = [
            _GuardedBuffer(np.full(x.shape, np.nan, x.dtype), _OUTPUT_GUARD_VALUE)
            for x in flat_types
        ]
        buffers = dict(zip(output_names, outputs, strict=True))
        for name, array in host_arrays.items():
            buffers[name] = _GuardedBuffer(array, 0 if array.dtype == np.uint8 else np.nan)
        pointers = {name: buffer.to_pointer() for name, buffer in buffers.items()}
        with _LOCK, np.errstate(all="ignore"):  # masked lanes may overflow
            # Overflow checks take a quarter of the run time, and only report in debug mode.
            options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
            interpreter_builder.options = options
            kernel[program_count,](**pointers, **scalars)
        if not all(output.has_intact_guards() for output in outputs):
            raise IndexError(f"{kernel.__name__} wrote outside one of {output_names}.")
        return [output.array for output in outputs]

    return jax.tree.unflatten(output_tree, jax.pure_callback(interpret, flat_types, arrays))
