"""Measured kernel time of a compiled program, attributed to its Flax modules."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.gpu_report.jobs import Job
from benchmarks.gpu_report.workloads import DTYPE, get_workload
from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check.cases import make_random_views, make_random_weights
from mivolo_jax.inference.implementation import resolve_kernel_choices
from mivolo_jax.inference.runner import Runner, list_batch_sizes
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices

_TRACED_CALL_COUNT = 3
_OPERATION_NAME = re.compile(r'%([\w.\-]+) = [^\n]*?op_name="([^"]*)"')


class KernelEvent(NamedTuple):
    instruction: str  # its name in the compiled HLO
    kernel: str
    nanoseconds: float


def read_events(trace_directory: Path) -> list[KernelEvent]:
    """Return the events on a GPU's streams, or on a CPU those of XLA's operations."""
    (path,) = trace_directory.rglob("*.xplane.pb")
    events = []
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        is_gpu = plane.name.startswith("/device:GPU")
        if is_gpu != (jax.default_backend() == "gpu"):
            continue
        for line in plane.lines:
            for event in line.events:
                instruction = dict(event.stats).get("hlo_op", "")
                if line.name.startswith("Stream") if is_gpu else instruction:
                    events.append(KernelEvent(instruction, event.name, event.duration_ns))
    return events


def trace_events(function: Callable[[], object]) -> list[KernelEvent]:
    """Return the device's events during `_TRACED_CALL_COUNT` calls, after one warm-up call."""
    jax.block_until_ready(function())
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(_TRACED_CALL_COUNT):
                jax.block_until_ready(function())
        return read_events(Path(directory))


def get_module_path(operation_name: str) -> list[str]:
    """Return the Flax path in an HLO operation's name, without the indices of repeated layers."""
    names = [x for x in operation_name.split("/")[:-1] if re.fullmatch(r"[a-z_\d]+", x)]
    # Merge the numbered blocks (but not the stem's conv_0 to conv_2), and the face and body stems.
    # "trunk" is omitted: it is only the parent module of VOLO's layers after the stem.
    names = [re.sub(r"(?<!conv)_\d+$|^body_", "", x) for x in names if x != "trunk"]
    return names or ["(no module)"]


def format_profile(
    function: Callable[[], object], hlo_text: str, batch_size: int, row_count: int
) -> Iterator[str]:
    """Yield Markdown lines: microseconds per sample by module, then the `row_count` top kernels.

    The program must be compiled without CUDA graphs, which hide their kernels' HLO names.
    """
    operation_names = dict(_OPERATION_NAME.findall(hlo_text))
    by_module, by_kernel, launch_counts = (collections.Counter() for _ in range(3))
    for event in trace_events(function):
        operation_name = operation_names.get(event.instruction, "")
        path = get_module_path(operation_name)
        direction = " (backward)" if "transpose(" in operation_name else ""
        microseconds = event.nanoseconds / 1e3 / _TRACED_CALL_COUNT / batch_size
        key = "/".join(path[:3]) + direction, re.sub(r"[_.]\d+$", "", event.kernel)[:60]
        by_module[path[0] + direction] += microseconds
        by_kernel[key] += microseconds
        launch_counts[key] += 1 / _TRACED_CALL_COUNT
    yield (
        f"{by_module.total():,.1f} µs per sample in {launch_counts.total():,.0f} kernels: "
        + "; ".join(f"{name} {x:,.1f}" for name, x in by_module.most_common())
        + ".\n"
    )
    yield "| Module | Kernel | Launches | µs per sample |\n|---|---|--:|--:|"
    for key, microseconds in by_kernel.most_common(row_count):
        yield f"| {key[0]} | `{key[1]}` | {launch_counts[key]:.0f} | {microseconds:,.2f} |"


def run_profile(job: Job) -> Iterator[str]:
    """Trace the job's workload with the tuned kernels, and yield the profile as Markdown lines."""
    title, spec, train_batch_size = get_workload(job.arguments[0])
    batch_size = (
        train_batch_size or list_batch_sizes(spec.preprocessing.size, jax.default_backend())[-1]
    )
    variables = jax.device_put(make_random_weights(spec).variables)
    views, dtype = jax.device_put(make_random_views(spec, batch_size)), getattr(jnp, DTYPE)
    job.wait_for_tuning()
    is_training = bool(train_batch_size)
    choices = resolve_kernel_choices(spec, dtype, "auto", is_training).filter_by_mode(is_training)
    if is_training:
        steps = workloads.make_train_steps(spec, DTYPE, batch_size)
        function, arguments = (
            steps.train_step,
            (jax.jit(steps.make_initial_state)(variables), views),
        )
    else:
        function = build_module(spec, dtype).apply
        arguments = (
            Runner(spec, dtype, choices).prepare_variables(variables),
            *map(views.get, spec.views),
        )
    program = ops.jit_for(bind_kernel_choices(function, choices), jax.local_devices()[0])
    compiled = program.lower(*arguments).compile({"xla_gpu_enable_command_buffer": ""})
    job.acquire_exclusive_access()
    yield f"{title} {'train step' if is_training else 'inference'} at batch {batch_size}.\n"
    row_count = 70 if is_training else 40
    yield from format_profile(
        lambda: compiled(*arguments), compiled.as_text(), batch_size, row_count
    )
