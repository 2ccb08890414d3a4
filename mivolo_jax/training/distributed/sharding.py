"""Running one step function on all devices and hosts: data parallelism, FSDP or `pmap`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mivolo_jax.data.examples import Example
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices

BATCH_AXIS = "batch"
_MIN_SHARDED_ELEMENT_COUNT = 2**10


def make_host_ordered_mesh() -> Mesh:
    """Return a 1-D mesh of all devices, sorted by process index as `pmap` and the loader assume.

    `jax.make_mesh` is unsuitable: it rejects GPUs that span several nodes, and it reorders TPUs.
    """
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


class MeshParallel:
    """Data parallelism with `jit` over a mesh of all devices.

    Args:
        shard_state: Whether to shard the train state too (fully sharded data parallelism, FSDP).

    Attributes:
        axis_name: The axis for explicit collectives in a step, or None if `jit` inserts them.
        mesh: The 1-D mesh of all devices.
        replicated_sharding: The sharding that puts a full copy on every device.
        batch_sharding: The sharding that splits the first axis across the devices.
        gather_sharding: Under FSDP, the sharding of the gathered weights; otherwise None.
    """

    axis_name: str | None = None

    def __init__(self, shard_state: bool = False) -> None:
        self.mesh = make_host_ordered_mesh()
        self._device = self.mesh.local_devices[0]
        self.replicated_sharding = NamedSharding(self.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        self.gather_sharding = self.replicated_sharding if shard_state else None

    def get_shardings(self, state: Any) -> Any:
        """Return a pytree with the sharding of each array in `state`.

        Under FSDP, a large array is sharded along its longest axis that is divisible by the device
        count. All other arrays are replicated.
        """

        def select_sharding(array: Any) -> NamedSharding:
            if not self.gather_sharding or array.size < _MIN_SHARDED_ELEMENT_COUNT:
                return self.replicated_sharding
            divisible_axes = [
                axis for axis, size in enumerate(array.shape) if size % self.mesh.size == 0
            ]
            if not divisible_axes:
                return self.replicated_sharding
            longest_axis = max(divisible_axes, key=lambda axis: array.shape[axis])
            leading_axes = [None] * longest_axis
            return NamedSharding(self.mesh, PartitionSpec(*leading_axes, BATCH_AXIS))

        return jax.tree.map(select_sharding, state)

    def make_abstract_state(self, state: Any) -> Any:
        """Return `state` as `ShapeDtypeStruct`s with shardings, for restoring a checkpoint."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            state,
            self.get_shardings(state),
        )

    def compile_train_step(
        self, step_function: Callable, state: Any, implementations: KernelChoices
    ) -> Callable:
        """Return the jitted train step, which donates its state.

        Args:
            step_function: Maps `(state, batch)` to `(state, metrics)`.
            state: A concrete or abstract state, which determines the output shardings.
            implementations: The implementation of each fused operation.
        """
        out_shardings = (self.get_shardings(state), self.replicated_sharding)
        step_function = bind_kernel_choices(step_function, implementations, self.mesh)
        return ops.jit_for(
            step_function, self._device, donate_argnums=0, out_shardings=out_shardings
        )

    def compile_evaluation_step(
        self, step_function: Callable, implementations: KernelChoices
    ) -> Callable:
        """Return the jitted evaluation step, which returns this host's rows as a NumPy array.

        Args:
            step_function: Maps `(variables, batch)` to logits [global batch, outputs].
            implementations: The implementation of each fused operation.
        """
        step_function = bind_kernel_choices(step_function, implementations, self.mesh)
        compiled_step = ops.jit_for(step_function, self._device, out_shardings=self.batch_sharding)

        def compute_local_logits(variables: Any, batch: Any) -> np.ndarray:
            shards = compiled_step(variables, batch).addressable_shards
            shards = sorted(shards, key=lambda shard: shard.index[0].start or 0)
            return np.concatenate([shard.data for shard in shards])

        return compute_local_logits

    def shard_batch(self, batch: Example) -> Any:
        """Return `batch`, which has this host's rows, as device arrays for a compiled step."""
        return jax.make_array_from_process_local_data(self.batch_sharding, batch)

    def from_global_arrays(self, state: Any) -> Any:
        """Convert `state` from global arrays, as in checkpoints, to a compiled step's input."""
        return state

    def to_global_arrays(self, state: Any) -> Any:
        """Convert `state` from a compiled step's output to global arrays."""
        return state


class PmapParallel(MeshParallel):
    """Data parallelism with `pmap`, whose inputs and outputs are host-local arrays."""

    axis_name = BATCH_AXIS

    def compile_train_step(
        self, step_function: Callable, state: Any, implementations: KernelChoices
    ) -> Callable:
        """See `MeshParallel.compile_train_step`. The state is always replicated."""
        step_function = ops.specialize_for_device(
            bind_kernel_choices(step_function, implementations), self._device
        )
        return jax.pmap(
            step_function, BATCH_AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0
        )

    def compile_evaluation_step(
        self, step_function: Callable, implementations: KernelChoices
    ) -> Callable:
        """See `MeshParallel.compile_evaluation_step`."""
        step_function = ops.specialize_for_device(
            bind_kernel_choices(step_function, implementations), self._device
        )
        compiled_step = jax.pmap(step_function, BATCH_AXIS, in_axes=(None, 0))
        return lambda variables, batch: np.concatenate(np.asarray(compiled_step(variables, batch)))

    def shard_batch(self, batch: Example) -> Any:
        """Return `batch` on the local devices, as arrays [local devices, rows per device, ...]."""
        device_count = jax.local_device_count()
        per_device_batch = {
            key: x.reshape(device_count, -1, *x.shape[1:]) for key, x in batch.items()
        }
        return jax.device_put(
            per_device_batch, NamedSharding(self.mesh.local_mesh, PartitionSpec(BATCH_AXIS))
        )

    def from_global_arrays(self, state: Any) -> Any:
        """Convert `state` from global to host-local arrays."""
        return multihost_utils.global_array_to_host_local_array(state, self.mesh, PartitionSpec())

    def to_global_arrays(self, state: Any) -> Any:
        """Convert `state` from host-local to global arrays."""
        return multihost_utils.host_local_array_to_global_array(state, self.mesh, PartitionSpec())


def make_parallel_strategy(name: str) -> MeshParallel:
    """Return the parallelism strategy that `name` selects: "data", "fsdp" or "pmap"."""
    if name == "pmap":
        return PmapParallel()
    return MeshParallel(shard_state=name == "fsdp")
