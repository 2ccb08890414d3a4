"""Platform and dtype selection, and the process-wide settings that the commands apply."""

import ctypes
import functools
import importlib.util
import os
import pkgutil
import platform
from pathlib import Path
from typing import Any

from mivolo_jax.errors import UserError

_ACCELERATOR_HINT = (
    "Check that this job was allocated a GPU or TPU, and that `nvidia-smi` lists the GPU. The "
    "`cuda` extra requires driver 580 or later and a Turing or newer GPU; otherwise, uninstall "
    "jax-cuda13-plugin and jax-cuda13-pjrt, and install the `cuda12` extra. To run on the CPU, "
    "set JAX_PLATFORMS=cpu."
)
_MAX_WORKERS_PER_DEVICE = 14
# Up to this many cores, inference reserves none for the main process.
_MAX_CORES_WITHOUT_RESERVATION = 4

# Parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@functools.cache
def _find_accelerator_plugins() -> tuple[str, ...]:
    """Return the names of the installed JAX plugins for GPUs and TPUs."""
    from importlib import metadata  # slow to import, and --help does not need it

    names = {entry.value for entry in metadata.entry_points(group="jax_plugins")}
    if namespace_spec := importlib.util.find_spec("jax_plugins"):
        modules = pkgutil.iter_modules(namespace_spec.submodule_search_locations, "jax_plugins.")
        names |= {module.name for module in modules}
    if importlib.util.find_spec("libtpu"):
        names.add("libtpu")
    return tuple(sorted(names))


def is_cpu_requested() -> bool:
    """Return whether JAX's platform setting or `CUDA_VISIBLE_DEVICES` selects the CPU."""
    import jax

    settings = jax.config.values
    platforms = settings["jax_platforms"] or settings.get("jax_platform_name") or ""
    return platforms.startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def get_backend() -> str:
    """Return JAX's default platform: "cpu", "gpu" or "tpu".

    Raises:
        UserError: If an installed accelerator plugin fails to initialize and the CPU was not
            requested, even where JAX would fall back to the CPU.
    """
    import jax

    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # AssertionError: no platform is usable
        error_message = " ".join(str(error).split())[:400] or "no device was found"
        raise UserError(
            f"JAX cannot initialize the accelerator ({error_message}). {_ACCELERATOR_HINT}"
        ) from error
    if backend == "cpu" and not is_cpu_requested() and (plugins := _find_accelerator_plugins()):
        raise UserError(
            "Only the CPU is available. These installed JAX plugins did not start: "
            f"{', '.join(plugins)}. {_ACCELERATOR_HINT}"
        )
    return backend


def resolve_dtype(dtype: Any = None) -> Any:
    """Return the compute dtype as a `jax.numpy` scalar type.

    Args:
        dtype: float32, bfloat16 or float64, as a name or a dtype. None and "" select bfloat16 on a
            GPU or TPU, and float32 on the CPU.
    """
    import jax.numpy as jnp

    is_cpu = get_backend() == "cpu"
    # `dtype in (None, "")` would be wrong: NumPy's float64 dtype compares equal to None.
    if dtype is None or (isinstance(dtype, str) and not dtype):
        return jnp.float32 if is_cpu else jnp.bfloat16
    dtype_name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if dtype_name not in ("float32", "bfloat16", "float64"):
        raise UserError(f"dtype must be float32, bfloat16 or float64, not {dtype_name!r}.")
    return getattr(jnp, dtype_name)


def get_devices(dtype: Any) -> list[Any]:
    """Return the local devices that support `dtype`. For float64 on a TPU host, that is the CPU."""
    import jax
    import jax.numpy as jnp

    if dtype == jnp.float64 and get_backend() == "tpu":
        return jax.local_devices(backend="cpu")
    return jax.local_devices()


def get_core_ids() -> set[int]:
    """Return the ids of the CPU cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def get_core_count() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(get_core_ids())


def get_default_worker_count(process_count: int = 1) -> int:
    """Return the default number of data loader workers for this process.

    The count is 0 if the model runs on the CPU. Otherwise there is one worker per available core,
    with one core reserved for the main process and at most 14 workers per local device.

    Args:
        process_count: The number of processes, including this one, that run on the same cores.
    """
    import jax

    if get_backend() == "cpu":
        return 0
    core_count = _count_cores_per_process(process_count)
    return min(max(core_count - 1, 0), _MAX_WORKERS_PER_DEVICE * jax.local_device_count())


def get_inference_worker_count(device_count: int) -> int:
    """Return the default number of processes that decode and crop for `device_count` devices.

    The count is 0 if only one core is available. Otherwise there is one worker per core, and at
    most 14 per device. With more than four cores, one is reserved for the main process.
    """
    core_count = _count_cores_per_process(process_count=1)
    if core_count == 1 or core_count > _MAX_CORES_WITHOUT_RESERVATION:
        core_count -= 1
    return min(core_count, _MAX_WORKERS_PER_DEVICE * device_count)


def _count_cores_per_process(process_count: int) -> int:
    """Return the core count divided by `process_count`, at most SLURM_CPUS_PER_TASK."""
    core_count = get_core_count() // process_count
    if slurm_core_count := os.environ.get("SLURM_CPUS_PER_TASK"):
        return min(core_count, int(slurm_core_count))
    return core_count


def enable_cpu_backend() -> None:
    """Keep JAX's CPU backend available for reference results. Call before importing JAX."""
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if platforms and "cpu" not in platforms:
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mivolo_jax")


def cache_compilations() -> None:
    """Enable JAX's persistent compilation cache, in `xla` under `get_cache_directory()`.

    Call this before importing JAX. Environment variables that are already set take precedence.
    """
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "xla"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def keep_freed_memory() -> None:
    """Configure glibc's allocator to reuse large freed blocks, which speeds up CPU training.

    XLA allocates its scratch memory in every step. By default glibc returns that memory to the
    operating system, so each step incurs a page fault per 4 kB. Call this function before JAX runs
    a computation. It has no effect with an accelerator or another C library.
    """
    is_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not _find_accelerator_plugins()
    if is_cpu and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap
        libc.mallopt(_M_MMAP_MAX, 0)  # allocate large blocks on the heap too
        libc.mallopt(_M_ARENA_MAX, 1)  # share one heap among all threads
