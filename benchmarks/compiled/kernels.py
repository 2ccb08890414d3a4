"""Compile every Triton kernel candidate for NVIDIA GPUs, and report its resource usage.

Usage: python -m benchmarks.compiled.kernels

A candidate is one configuration of a kernel, such as its block sizes, that `mivolo tune` can
select. The first candidate is the default. The exit status is 1 if a candidate does not compile or
uses more shared memory than it declares, or if a default candidate spills registers. No GPU is
needed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from mivolo_jax.inference.implementation import list_operation_calls
from mivolo_jax.models.fused.dispatch import OperationCall
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.models.platforms.triton.compiler import import_jax_triton
from mivolo_jax.runtime import get_core_count
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, make_age_outputs, variant

COMPUTE_CAPABILITIES = {"A100": 8.0, "H100": 9.0, "B200": 10.0}
# Each is VARIANT:SIZE. d3 is omitted, because its layers have the same shapes as those of d2.
DEFAULT_MODELS = (
    "d1:224",
    "d1:384",
    "d2:224",
    "d4:224",
    "d5:224",
    "beit_base:224",
    "beit_large:224",
)
_BATCH_SIZE = 32


class ResourceUsage(NamedTuple):
    """The shared memory, registers per thread and register spills of one compiled kernel."""

    kernel_name: str
    shared_memory_bytes: int
    register_count: int
    spilled_bytes: int


def make_spec(model_name: str) -> Spec:
    """Return the description of the model "VARIANT:SIZE", reduced to one block of each type."""
    variant_name, _, size_text = model_name.partition(":")
    image_size = int(size_text)
    overrides: Any = {"layers": 1}
    if not variant_name.startswith("beit"):
        overrides = {"outlookers": 1, "stages": (1,), "two_views": True}
    architecture = variant(variant_name, image_size=image_size, outputs=3, **overrides)
    age_scale = AgeScale(min_age=1, max_age=95, avg_age=48)
    return Spec(architecture, Preprocessing(image_size), make_age_outputs(age_scale))


@functools.cache
def list_distinct_calls(*model_names: str) -> list[OperationCall]:
    """Return each distinct fused operation call, with its shapes, in inference and training."""
    calls = {
        call.key: call
        for model_name in model_names
        for is_training in (False, True)
        for call in list_operation_calls(
            make_spec(model_name), jnp.bfloat16, _BATCH_SIZE, is_training
        )
    }
    return list(calls.values())


def assemble_ptx(kernel_name: str, ptx: str, shared_memory_bytes: int) -> ResourceUsage:
    """Run ptxas, as JAX does at a kernel's first launch, and parse its resource report."""
    import nvidia

    (ptxas,) = (f"{path}/cu13/bin/ptxas" for path in nvidia.__path__)
    (target,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    command = [ptxas, "-v", f"--gpu-name={target}", "-o", os.devnull, "-"]
    report = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
    (register_count,) = re.findall(r"Used (\d+) registers", report)
    spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    return ResourceUsage(kernel_name, shared_memory_bytes, int(register_count), spilled_bytes)


# jax-triton compiles each kernel only once, so later uses of a kernel are looked up here.
_USAGE_BY_KERNEL: dict[Any, ResourceUsage] = {}


@contextlib.contextmanager
def record_resource_usage() -> Iterator[list[ResourceUsage]]:
    """Yield a list to which the resource usage of each lowered kernel is appended."""
    triton_lib = import_jax_triton().triton_lib
    new_compilations, usages = [], []
    compile_kernel = triton_lib.compile_ttir_inplace
    get_kernel = triton_lib.TritonFunction.get_or_create_kernel

    def compile_and_record_kernel(*arguments: Any) -> Any:
        new_compilations.append(compile_kernel(*arguments))
        return new_compilations[-1]

    def get_kernel_and_record_usage(*arguments: Any, **keywords: Any) -> Any:
        kernel, *other_results = get_kernel(*arguments, **keywords)
        if new_compilations:
            compilation = new_compilations.pop()
            _USAGE_BY_KERNEL[kernel] = assemble_ptx(
                compilation.name, compilation.binary, compilation.shared_mem_bytes
            )
        usages.append(_USAGE_BY_KERNEL[kernel])
        return kernel, *other_results

    with (
        mock.patch.object(triton_lib, "compile_ttir_inplace", compile_and_record_kernel),
        mock.patch.object(
            triton_lib.TritonFunction, "get_or_create_kernel", get_kernel_and_record_usage
        ),
    ):
        yield usages


def compile_candidate(call: OperationCall, candidate_name: str) -> list[ResourceUsage]:
    """Compile `call` with one candidate, and return the resource usage of each of its kernels."""
    forward = call.bind_implementation(candidate_name)

    def apply_operation(inputs: Any, weights: Any) -> Any:
        if call.is_training and call.operation.backward == "kernel":
            outputs, pullback = jax.vjp(forward, inputs, weights)
            return outputs, pullback(outputs)
        return forward(inputs, weights)

    with record_resource_usage() as usages:
        traced = jax.jit(apply_operation).trace(call.inputs, call.weights)
        traced.lower(lowering_platforms=("cuda",))
    return usages


def check_call(
    gpu_name: str, call: OperationCall, max_candidates: int | None
) -> tuple[list[str], list[str]]:
    """Compile the first `max_candidates` candidates of `call`, or all of them if it is None.

    Returns:
        A table row for each kernel of each candidate, and a message for each failure.
    """
    rows, failures = [], []
    with mock.patch.object(cudnn, "get_compute_capability", lambda: COMPUTE_CAPABILITIES[gpu_name]):
        candidates = list(call.list_launch_configs().items())[:max_candidates]
        for candidate_index, (candidate_name, config) in enumerate(candidates):
            row_label = f"{gpu_name} | {call.key} | {candidate_name}"
            try:
                usages = compile_candidate(call, candidate_name)
            except Exception as error:
                failures.append(f"{row_label}: {type(error).__name__}: {str(error)[-600:]}")
                continue
            for kernel_name, shared_memory_bytes, register_count, spilled_bytes in usages:
                cells = f"{shared_memory_bytes / 1024:.0f} | {register_count} | {spilled_bytes}"
                rows.append(f"| {row_label} | {kernel_name} | {cells} |")
                if shared_memory_bytes > config.shared_bytes:
                    failures.append(
                        f"{row_label}: {kernel_name} needs {shared_memory_bytes} bytes of shared "
                        f"memory, but declares {config.shared_bytes}"
                    )
                if spilled_bytes and candidate_index == 0:
                    failures.append(
                        f"{row_label}: the default {kernel_name} spills {spilled_bytes} bytes"
                    )
    return rows, failures


def check_operation(
    gpu_name: str, operation_name: str, model_names: list[str], max_candidates: int | None
) -> tuple[list[str], list[str]]:
    """Apply `check_call` to every call of one operation in the models, and merge the results."""
    all_rows, all_failures = [], []
    for call in list_distinct_calls(*model_names):
        if call.operation.name == operation_name:
            rows, failures = check_call(gpu_name, call, max_candidates)
            all_rows += rows
            all_failures += failures
    return all_rows, all_failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gpus",
        nargs="+",
        choices=COMPUTE_CAPABILITIES,
        default=list(COMPUTE_CAPABILITIES),
        help="GPUs to compile for",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=DEFAULT_MODELS,
        metavar="VARIANT:SIZE",
        help="models whose shapes to compile for",
    )
    parser.add_argument("--operations", nargs="+", help="fused operations to check (default: all)")
    parser.add_argument(
        "--max-candidates", type=int, help="candidates per shape; 1 checks only the default"
    )
    parser.add_argument("--quiet", action="store_true", help="print only the failures")
    arguments = parser.parse_args()
    operation_names = arguments.operations or dict.fromkeys(
        call.operation.name for call in list_distinct_calls(*arguments.models)
    )
    if not arguments.quiet:
        print("| GPU | Operation | Candidate | Kernel | Shared KiB | Registers | Spilled bytes |")
        print("|---|---|---|---|--:|--:|--:|")
    kernel_count, failure_count = 0, 0
    with ProcessPoolExecutor(get_core_count(), multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(
                check_operation,
                gpu_name,
                operation_name,
                arguments.models,
                arguments.max_candidates,
            )
            for gpu_name in arguments.gpus
            for operation_name in operation_names
        ]
        for future in futures:
            rows, failures = future.result()
            kernel_count += len(rows)
            failure_count += len(failures)
            lines = failures if arguments.quiet else rows + failures
            for line in lines:
                print(line, flush=True)
    print(f"\nChecked {kernel_count} kernel launches, with {failure_count} failures.")
    return 0 if kernel_count > 0 and failure_count == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
