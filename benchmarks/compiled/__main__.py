"""Compile the models for NVIDIA GPUs without a GPU, and count their kernels and memory traffic.

The throughputs are upper bounds derived from the compiler's output, not measurements.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from mivolo_jax.files import read_json, write_json

# Triton matmuls are disabled, as in `ops.jit_for`.
_ANALYSIS_XLA_FLAGS = "--xla_gpu_mock_custom_calls=true --xla_gpu_enable_triton_gemm=false"
_CUDNN_CHECK_XLA_FLAGS = (
    "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
)
_ROW_TEMPLATE = (
    "| {gpu} | {workload} | {batch_size} | {megabytes_per_sample:,.0f} | {kernel_count:,} "
    "| {scratch_gib:.1f} | {max_samples_per_second:,.0f} |"
)


def _report_traffic(arguments: argparse.Namespace) -> None:
    """Print the traffic tables, and write them and the cuDNN calls to `arguments.output`."""
    # Imported here, because JAX must read the environment variables that `main` sets.
    from benchmarks.compiled import programs
    from benchmarks.compiled.gpus import GPU_SPECS

    print(
        "| GPU | Workload | Batch size | MB per sample | Kernels | Scratch, GiB "
        "| Upper bound, samples/s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    rows = []
    calls_by_gpu = {gpu_name: set() for gpu_name in arguments.gpus}
    for program in programs.generate_programs(arguments.implementation):
        if arguments.workloads and program.name not in arguments.workloads:
            continue
        for gpu_name in arguments.gpus:
            row = programs.analyze_program(GPU_SPECS[gpu_name], program, calls_by_gpu[gpu_name])
            rows.append(row)
            print(_ROW_TEMPLATE.format(**row), flush=True)
    for row in rows:
        print(f"\n{row['gpu']}, {row['workload']}:")
        top_modules = list(row["modules"].items())[: arguments.module_count]
        for module_path, (megabytes, kernel_count) in top_modules:
            print(f"  {module_path:34}{megabytes:7.1f} MB{kernel_count:5} kernels")
    sorted_calls = {gpu_name: sorted(calls, key=str) for gpu_name, calls in calls_by_gpu.items()}
    write_json(arguments.output, {"programs": rows, "attention_calls": sorted_calls})


def _check_cudnn_support(report_path: Path) -> int:
    """Print whether cuDNN supports each call in `report_path`. Returns the exit status."""
    from benchmarks.compiled import attention
    from benchmarks.compiled.gpus import GPU_SPECS

    print("\n| GPU | Batch, tokens, heads, head dimension | Bias | Pass | cuDNN |")
    print("|---|---|---|---|---|")
    exit_status = 0
    for gpu_name, calls in read_json(report_path)["attention_calls"].items():
        for query_shape, bias_shape, is_backward in calls:
            call = attention.AttentionCall(query_shape, bias_shape, is_backward)
            error = attention.get_compile_error(GPU_SPECS[gpu_name], call)
            if error is not None:
                exit_status = 1
            direction = "backward" if is_backward else "forward"
            print(
                f"| {gpu_name} | {query_shape} | {bias_shape or '-'} | {direction} "
                f"| {error or 'supported'} |"
            )
    return exit_status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    gpu_names = ["H100", "A100"]
    parser.add_argument(
        "--gpus", nargs="+", choices=gpu_names, default=gpu_names, help="GPUs to compile for"
    )
    parser.add_argument("--implementation", choices=["xla", "triton"], default="xla")
    parser.add_argument(
        "--workloads", nargs="+", help="workload names from the table (default: all)"
    )
    parser.add_argument(
        "--module-count",
        type=int,
        default=10,
        help="number of modules to list, by descending traffic",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/bench/compiled.json"), help="JSON file to write"
    )
    parser.add_argument(
        "--driver",
        metavar="DIRECTORY",
        help="check that cuDNN supports each attention call, using the libcuda.so.1 in DIRECTORY, "
        "which may be a stub",
    )
    # Internal: the subprocess that --driver starts receives this option.
    parser.add_argument("--check-cudnn", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
        JAX_ENABLE_COMPILATION_CACHE="false",
        TF_CPP_MIN_LOG_LEVEL="3",
        XLA_FLAGS=_CUDNN_CHECK_XLA_FLAGS if arguments.check_cudnn else _ANALYSIS_XLA_FLAGS,
    )
    if arguments.check_cudnn:
        return _check_cudnn_support(arguments.output)
    _report_traffic(arguments)
    if not arguments.driver:
        return 0
    # The check needs a new process, because XLA_FLAGS and LD_LIBRARY_PATH are read at start-up.
    (nvidia_directory,) = importlib.util.find_spec("nvidia").submodule_search_locations
    library_directories = [arguments.driver, *map(str, Path(nvidia_directory).glob("*/lib"))]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(library_directories)}
    options = ["--check-cudnn", f"--output={arguments.output}"]
    command = [sys.executable, "-m", "benchmarks.compiled", *options]
    sys.stdout.flush()
    return subprocess.call(command, env=environment)


if __name__ == "__main__":
    sys.exit(main())
