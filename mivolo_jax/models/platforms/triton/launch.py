"""Launch a Triton kernel from JAX: compiled through jax-triton, or in Triton's interpreter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import triton

from mivolo_jax.models.platforms import cudnn
from mivolo_jax.models.platforms.triton import interpreter
from mivolo_jax.models.platforms.triton.compiler import import_jax_triton

# Offsets are 32-bit. The factor of two leaves room for the masked lanes of a partial block.
MAX_ELEMENT_COUNT = 2**30


@dataclass(frozen=True)
class LaunchConfig:
    """A kernel's launch configuration.

    Attributes:
        options: The block sizes, and `num_warps` and `num_stages`.
        shared_bytes: An upper bound on the shared memory that one program needs.
    """

    options: Mapping[str, int]
    shared_bytes: int = 0

    @property
    def name(self) -> str:
        """The identifier under which autotuning stores this configuration."""
        return " ".join(["triton", *(f"{key}={value}" for key, value in self.options.items())])


def fits_int32_offsets(*element_counts: int) -> bool:
    """Return whether arrays of these sizes can be indexed with 32-bit offsets."""
    return max(element_counts) <= MAX_ELEMENT_COUNT


def has_register_matmul_operands() -> bool:
    """Return whether matmul operands must be in registers.

    The tensor cores of compute capabilities 9 and 10 can read them from shared memory instead.
    """
    return not triton.knobs.runtime.interpret and int(cudnn.get_compute_capability()) not in (9, 10)


def launch_kernel(
    kernel: Any, program_count: int, output_types: Any, *arguments: Any, **constants: Any
) -> Any:
    """Run `kernel` on a one-dimensional grid.

    Args:
        kernel: A `triton.jit` function whose parameters are `arguments`, then one pointer for each
            output, then `constants`.
        program_count: The size of the grid.
        output_types: A `jax.ShapeDtypeStruct`, or a tuple of them and of `None`.
        arguments: Arrays, run-time integers, and `None` for an absent array.
        constants: The kernel's `tl.constexpr` parameters, `num_warps`, `num_stages` and `maxnreg`.

    Returns:
        Arrays in the structure of `output_types`.
    """
    sizes = [x.size for x in jax.tree.leaves((arguments, output_types)) if hasattr(x, "shape")]
    if not fits_int32_offsets(*sizes):
        raise ValueError(f"{kernel.__name__} cannot index an array of {max(sizes):,} elements.")
    flat_types = output_types if isinstance(output_types, tuple) else (output_types,)
    output_names = kernel.arg_names[len(arguments) : len(arguments) + len(flat_types)]
    constants |= {name: None for name, x in zip(output_names, flat_types, strict=True) if x is None}
    run_kernel = interpreter.run_kernel if triton.knobs.runtime.interpret else _call_compiled
    array_indices = [i for i, x in enumerate(arguments) if hasattr(x, "shape")]

    @jax.custom_batching.sequential_vmap
    def run_on_arrays(*arrays: jax.Array) -> Any:
        arrays_by_index = dict(zip(array_indices, arrays, strict=True))
        values = [arrays_by_index.get(i, x) for i, x in enumerate(arguments)]
        return run_kernel(kernel, program_count, output_types, values, constants)

    return run_on_arrays(*(arguments[i] for i in array_indices))


def _call_compiled(
    kernel: Any, program_count: int, output_types: Any, arguments: list[Any], constants: Any
) -> Any:
    constants = dict(constants)
    backend_options = {"enable_fp_fusion": True, "maxnreg": constants.pop("maxnreg", None)}
    return import_jax_triton().triton_call(
        *arguments,
        kernel=kernel,
        name=kernel.__name__,
        grid=program_count,
        out_type=output_types,
        compute_capability=round(10 * cudnn.get_compute_capability()),
        backend_options=backend_options,
        **constants,
    )
