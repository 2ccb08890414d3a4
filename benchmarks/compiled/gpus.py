"""NVIDIA GPU specifications from the data sheets, as compilation targets for XLA."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies


@dataclass(frozen=True)
class GpuSpec:
    """The properties of a GPU model that XLA's compiler reads.

    Attributes:
        name: The model name, such as "H100".
        compute_capability: The major CUDA compute capability.
        multiprocessor_count: The number of streaming multiprocessors.
        cores_per_multiprocessor: The number of float32 cores per multiprocessor.
        clock_ghz: The clock frequency, in GHz.
        peak_bytes_per_second: The nominal memory bandwidth.
        l2_cache_mib: The size of the L2 cache, in MiB.
        shared_memory_kib: The shared memory per multiprocessor, in KiB.
    """

    name: str
    compute_capability: int
    multiprocessor_count: int
    cores_per_multiprocessor: int
    clock_ghz: float
    peak_bytes_per_second: float
    l2_cache_mib: int
    shared_memory_kib: int

    @property
    def effective_bytes_per_second(self) -> float:
        """The memory bandwidth that a large copy reaches, taken as 90% of the nominal one."""
        return 0.9 * self.peak_bytes_per_second

    def get_devices(self, device_count: int) -> list[Any]:
        """Return `device_count` devices on one host, for compilation only."""
        return topologies.get_topology_desc(
            platform="cuda",
            target_config=self._format_target_config(),
            topology=f"1x1x{device_count}",
        ).devices

    def compile(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Compile `jax.jit(function, **options)` for the shapes and dtypes of `arguments`."""
        mesh = jax.sharding.Mesh(self.get_devices(1), ("device",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        abstract_arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
        return jax.jit(function, **options).lower(*abstract_arguments).compile()

    def _format_target_config(self) -> str:
        """Return XLA's `GpuTargetConfigProto` for this GPU, in protobuf text format."""
        return f"""
        platform_name: "CUDA"  device_description_str: "NVIDIA {self.name}"
        dnn_version_info {{ major: 9 minor: 19 }}  runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {self.compute_capability} }}
          dnn_version: "9.19.1"  driver_version: "13.0.0"  runtime_version: "13.0.0"
          core_count: {self.multiprocessor_count}  fpus_per_core: {self.cores_per_multiprocessor}
          clock_rate_ghz: {self.clock_ghz}  device_memory_size: {79 * 2**30}
          memory_bandwidth: {int(self.peak_bytes_per_second)}
          l2_cache_size: {self.l2_cache_mib * 2**20}
          shared_memory_per_core: {self.shared_memory_kib * 2**10}  shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(self.shared_memory_kib - 1) * 2**10}
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""


GPU_SPECS = {
    "H100": GpuSpec(
        name="H100",
        compute_capability=9,
        multiprocessor_count=132,
        cores_per_multiprocessor=128,
        clock_ghz=1.98,
        peak_bytes_per_second=3.352e12,
        l2_cache_mib=50,
        shared_memory_kib=228,
    ),
    "A100": GpuSpec(
        name="A100",
        compute_capability=8,
        multiprocessor_count=108,
        cores_per_multiprocessor=64,
        clock_ghz=1.41,
        peak_bytes_per_second=2.039e12,
        l2_cache_mib=40,
        shared_memory_kib=164,
    ),
}
