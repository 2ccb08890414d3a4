"""Dispatch a fused operation to its chosen implementation, handling gradients and sharding.

The choices come from a tuning table, which stores the result of `mivolo tune` for each operation.
The context `ops.own_gradients` enables custom VJPs, and marks a call as a training call.
"""

import contextvars
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from mivolo_jax.models import ops
from mivolo_jax.models.fused.choices import TRAINING, XLA, KernelChoices
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.models.platforms.fallback import add_transform_fallback

KERNEL_BACKWARD = "kernel"  # as `Operation.backward`: a Triton kernel computes the gradients
MIN_COMPUTE_CAPABILITY = 8.0  # bfloat16 tensor cores
_SHARED_KIB_BY_CAPABILITY = {8.0: 163, 8.7: 163, 9.0: 227, 10.0: 227, 10.3: 227}
_DEFAULT_SHARED_KIB = 99

active_choices = jax.make_user_context(KernelChoices())
# The one-axis mesh over which the batch is sharded, or None if arrays are local to one device.
active_mesh = jax.make_user_context(None)
_recorded_calls: contextvars.ContextVar[list["OperationCall"] | None] = contextvars.ContextVar(
    "recorded_calls", default=None
)


def is_interpreting() -> bool:
    """Return whether Triton runs kernels in its interpreter, without importing Triton."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def get_shared_memory_limit() -> int:
    """Return the bytes of shared memory that one thread block may use on this GPU."""
    capability = 9.0 if is_interpreting() else cudnn.get_compute_capability()
    return 1024 * _SHARED_KIB_BY_CAPABILITY.get(capability, _DEFAULT_SHARED_KIB)


@dataclass(frozen=True, eq=False)
class Operation:
    """A function of batched `inputs`, `weights` and static options, in several implementations.

    Attributes:
        name: Also the name of its kernel's module in `platforms.triton`.
        xla_implementations: The pure JAX implementations, by name. "xla" is the default.
        backward: The kernel's backward pass under `ops.own_gradients`: `KERNEL_BACKWARD` for its
            `run_backward`, or the name of an XLA implementation to differentiate. If None,
            training does not use the kernel.
        returns_residual: Whether the first output is the first input, unchanged.
        returns_statistics: Whether the result is (output, mean, variance), over the whole batch.
    """

    name: str
    xla_implementations: Mapping[str, Callable]
    backward: str | None = None
    returns_residual: bool = False
    returns_statistics: bool = False

    def __call__(self, inputs: tuple[Any, ...], weights: Any, **options: Any) -> Any:
        """Apply the implementation that `active_choices` selects for these shapes."""
        mesh, choices = active_mesh.value, active_choices.value
        shard_count = mesh.size if mesh else 1
        call = OperationCall(
            self,
            jax.tree.map(lambda x: _make_abstract_array(x, len(x) // shard_count), inputs),
            jax.tree.map(lambda x: _make_abstract_array(x, len(x)), weights),
            options,
            ops.own_gradients.value,
        )
        if (calls := _recorded_calls.get()) is not None:
            calls.append(call)
            return call.bind_implementation(XLA)(inputs, weights)
        name = call.select_implementation_name(choices)
        function = call.bind_implementation(name)
        if name not in self.xla_implementations:
            if mesh and shard_count > 1:
                function = _map_over_shards(call, name, mesh)
            if not is_interpreting():  # a caller may also compile the model for the CPU
                function = functools.partial(
                    ops.select_by_platform, default=call.bind_implementation(XLA), cuda=function
                )
        with jax.named_scope(self.name):
            return function(inputs, weights)


def _make_abstract_array(x: Any, leading_size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((leading_size, *x.shape[1:]), x.dtype)


@dataclass(frozen=True)
class OperationCall:
    """An operation with the shapes of one device's operands."""

    operation: Operation
    inputs: tuple[Any, ...]
    weights: Any
    options: Mapping[str, Any]
    is_training: bool

    @property
    def batch_size(self) -> int:
        """The number of samples on one device."""
        return self.inputs[0].shape[0]

    @property
    def key(self) -> str:
        """The tuning table key: the operation, shapes, dtypes and options, but no batch size."""

        def format_shape(shape: tuple[int, ...]) -> str:
            return "x".join(map(str, shape))

        parts = [self.operation.name, *([TRAINING] if self.is_training else [])]
        parts += [f"{x.dtype}[{format_shape(x.shape[1:])}]" for x in jax.tree.leaves(self.inputs)]
        for name, group in sorted(self.weights.items()):
            largest = max(jax.tree.leaves(group), key=lambda x: x.size)
            parts.append(f"{name}={format_shape(largest.shape)}")
        parts += [f"{name}={x}" for name, x in sorted(self.options.items()) if isinstance(x, int)]
        return " ".join([*parts, self.options["dtype"].dtype.name])

    @property
    def kernel_module(self) -> Any:
        """The kernel's module. Accessing it imports Triton."""
        return importlib.import_module(f"mivolo_jax.models.platforms.triton.{self.operation.name}")

    def list_launch_configs(self) -> dict[str, Any]:
        """Return the kernel configurations that support these shapes on this GPU, by name."""
        if self.is_training and self.operation.backward is None:
            return {}
        configs = self.kernel_module.list_launch_configs(self.inputs, self.weights, **self.options)
        max_bytes = get_shared_memory_limit()
        return {config.name: config for config in configs if config.shared_bytes <= max_bytes}

    def select_implementation_name(self, choices: KernelChoices) -> str:
        """Return the implementation in `choices`, or "xla" if it does not support these shapes."""
        if not self.batch_size:
            return XLA
        if choices.forces_kernels:
            configs = list(self.list_launch_configs().values())
            if is_interpreting():  # the interpreter is fastest with few, large blocks
                configs.sort(key=lambda config: -config.shared_bytes)
            return configs[0].name if configs else XLA
        name = choices.get_implementation(self.key, self.batch_size)
        is_supported = (
            name in self.operation.xla_implementations or name in self.list_launch_configs()
        )
        return name if is_supported else XLA

    def bind_implementation(self, name: str) -> Callable[[Any, Any], Any]:
        """Return the implementation `name` as a function of (inputs, weights)."""
        if name in self.operation.xla_implementations:
            return functools.partial(self.operation.xla_implementations[name], **self.options)
        config = self.list_launch_configs()[name]
        forward = functools.partial(self.kernel_module.run_forward, config, **self.options)
        if not self.is_training:
            return add_transform_fallback(forward, _capture_contexts(self.bind_implementation(XLA)))
        differentiable = jax.custom_vjp(lambda inputs, weights: forward(inputs, weights))
        if self.operation.backward == KERNEL_BACKWARD:
            differentiable.defvjp(
                functools.partial(self.kernel_module.run_training_forward, config, **self.options),
                functools.partial(self.kernel_module.run_backward, config, **self.options),
            )
            return differentiable

        xla_implementation = _capture_contexts(
            self.bind_implementation(self.operation.backward or XLA)
        )

        def run_backward(operands: Any, cotangent: Any) -> Any:
            # Without the barrier, XLA would recompute during the forward pass and keep the result.
            operands, cotangent = lax.optimization_barrier((operands, cotangent))
            return jax.vjp(xla_implementation, *operands)[1](cotangent)

        differentiable.defvjp(lambda *operands: (forward(*operands), operands), run_backward)
        return differentiable


def _capture_contexts(function: Callable) -> Callable:
    """Wrap `function` to run with the current values of the tracing contexts.

    JAX traces derivative rules later, after those contexts have exited.
    """
    target, own_gradients, choices = ops.target.value, ops.own_gradients.value, active_choices.value

    def run_in_contexts(*operands: Any) -> Any:
        with (
            ops.target(target),
            ops.own_gradients(own_gradients),
            active_choices(choices),
            active_mesh(None),
        ):
            return function(*operands)

    return run_in_contexts


def _map_over_shards(call: OperationCall, name: str, mesh: Mesh) -> Callable:
    """Return the kernel implementation `name` of `call`, wrapped in `shard_map` over `mesh`.

    XLA cannot partition a kernel, and would otherwise gather the batch onto every device.
    """
    (axis_name,) = mesh.axis_names
    sharded, replicated = PartitionSpec(axis_name), PartitionSpec()
    out_specs: Any = sharded
    if call.operation.returns_statistics:
        call = dataclasses.replace(call, options={**call.options, "axis_name": axis_name})
        out_specs = (sharded, replicated, replicated)
    return jax.shard_map(
        call.bind_implementation(name),
        mesh=mesh,
        in_specs=(sharded, replicated),
        out_specs=out_specs,
        check_vma=False,
    )


def is_recording() -> bool:
    """Return whether `list_calls` is tracing."""
    return _recorded_calls.get() is not None


def list_calls(function: Callable, *arguments: Any) -> list[OperationCall]:
    """Trace `function`, and return one call for each distinct key, nested operations included."""
    calls: list[OperationCall] = []
    token = _recorded_calls.set(calls)
    try:
        jax.eval_shape(lambda *abstract: function(*abstract), *arguments)  # bypass the trace cache
    finally:
        _recorded_calls.reset(token)
    return list({call.key: call for call in calls}.values())
