"""jax-triton, set up for Triton 3.6 or later and with a disk cache of compiled kernels."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import triton

from mivolo_jax.errors import UserError
from mivolo_jax.files import read_json, write_json


@functools.cache
def import_jax_triton() -> ModuleType:
    """Import and return `jax_triton`, patched to cache compiled kernels on disk."""
    from triton.backends.nvidia import driver

    # Without this constant, which Triton 3.6 lacks, jax-triton disables its NVIDIA back end.
    vars(driver).setdefault("TMA_TF32", 11)
    environment = dict(os.environ)
    import jax_triton

    os.environ.update(environment)  # the import deletes TRITON_CACHE_DIR
    triton_lib = jax_triton.triton_lib
    triton_lib.compile_ttir_inplace = _cache_on_disk(
        triton_lib.compile_ttir_inplace, triton_lib.CompilationResult, jax_triton.__version__
    )
    return jax_triton


def _cache_on_disk(compile_kernel: Callable, result_class: type, version: str) -> Callable:
    """Wrap `compile_kernel` to store its PTX in JAX's compilation cache directory, if it is local.

    JAX consults its own cache only after lowering a program, and lowering compiles the program's
    Triton kernels. Without this cache, every process would compile them again.
    """

    def compile_or_load(module: Any, backend: Any, options: Any, target: Any) -> Any:
        directory = jax.config.values["jax_compilation_cache_dir"]
        is_local_directory = directory and "://" not in directory
        if not (jax.config.values["jax_enable_compilation_cache"] and is_local_directory):
            return compile_kernel(module, backend, options, target)
        cache_key = f"{triton.__version__} {version} {target} {options} {module}"
        path = Path(directory, "triton", f"{hashlib.sha256(cache_key.encode()).hexdigest()}.json")
        with contextlib.suppress(OSError, UserError, TypeError):  # absent or corrupt
            return result_class(**read_json(path))
        result = compile_kernel(module, backend, options, target)
        with contextlib.suppress(OSError):  # the cache directory may be read-only
            write_json(path, dataclasses.asdict(result) | {"ttgir": "", "llir": ""})
        return result

    return compile_or_load
