"""The bfloat16 inference and training programs, and their kernel counts and memory traffic."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.compiled import attention, traffic
from benchmarks.compiled.gpus import GpuSpec
from mivolo_jax.convert.modules import build_module, get_abstract_inputs, get_abstract_variables
from mivolo_jax.inference.runner import cast_weights, list_batch_sizes
from mivolo_jax.models import ops, yolo
from mivolo_jax.models.folding import fold_weights
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices

_TRAINING_BATCH_SIZES = {"MiVOLO-D1 224": 192, "MiVOLO-D1 384": 32, "BEiT-base": 64}
_DETECTOR_BATCH_SIZE = 8


class Program(NamedTuple):
    """A function to compile.

    Attributes:
        name: The workload's name in the table.
        batch_size: The number of samples per call.
        function: The function, before `jax.jit`.
        arguments: The function's arguments, of which only the shapes and dtypes are used.
        donate_argnums: Passed to `jax.jit`.
    """

    name: str
    batch_size: int
    function: Any
    arguments: tuple[Any, ...]
    donate_argnums: tuple[int, ...] = ()


def generate_programs(implementation: str) -> Iterator[Program]:
    """Yield the programs of every workload for `implementation`, "xla" or "triton"."""
    choices = KernelChoices(forces_kernels=implementation == "triton")
    for workload, training_batch_size in _TRAINING_BATCH_SIZES.items():
        spec = workloads.SPECS[workload]
        variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), get_abstract_variables(spec))
        module = build_module(spec, jnp.bfloat16)
        batch_size = list_batch_sizes(spec.preprocessing.size, "gpu")[-1]
        fold_function = bind_kernel_choices(functools.partial(fold_weights, module), choices)
        folded_weights = jax.eval_shape(fold_function, variables, *get_abstract_inputs(spec))
        inference_variables = cast_weights(spec, variables, jnp.bfloat16) | folded_weights
        arguments = (inference_variables, *get_abstract_inputs(spec, batch_size))
        yield Program(workload, batch_size, bind_kernel_choices(module.apply, choices), arguments)

        steps = workloads.make_train_steps(spec, "bfloat16", training_batch_size)
        state = jax.eval_shape(steps.make_initial_state, variables)
        batch = dict(zip(spec.views, get_abstract_inputs(spec, training_batch_size), strict=True))
        yield Program(
            f"{workload} train step",
            training_batch_size,
            bind_kernel_choices(steps.train_step, choices),
            (state, batch),
            donate_argnums=(0,),
        )

    if not choices.is_fused:  # the detector has no Triton kernels
        yield _make_detector_program()


def _make_detector_program() -> Program:
    module = yolo.YOLOv8(workloads.YOLOV8X, jnp.bfloat16)
    images = np.zeros((_DETECTOR_BATCH_SIZE, 480, 640, 3), np.uint8)
    image_shapes = np.zeros((_DETECTOR_BATCH_SIZE, 2), np.int32)

    def make_variables() -> Any:
        variables = module.init(jax.random.key(0), images, image_shapes)
        return yolo.prepare_variables(variables, jnp.bfloat16, "gpu")

    arguments = (jax.eval_shape(make_variables), images, image_shapes)
    return Program(workloads.DETECTOR_WORKLOAD, _DETECTOR_BATCH_SIZE, module.apply, arguments)


def analyze_program(
    gpu: GpuSpec, program: Program, attention_calls: set[attention.AttentionCall]
) -> dict[str, Any]:
    """Compile `program` for `gpu`, and add its cuDNN calls to `attention_calls`.

    Returns:
        One row of the JSON output. "max_samples_per_second" is the throughput that the memory
        bandwidth allows. "modules" maps each Flax module path to its megabytes per sample and its
        kernel count, in descending order of traffic.
    """
    jax.clear_caches()  # discards what was traced for another GPU
    with attention.mock_cudnn(gpu, attention_calls), ops.target("cuda"):
        compiled_program = gpu.compile(
            program.function, *program.arguments, donate_argnums=program.donate_argnums
        )
    megabytes_by_module, kernel_counts = collections.Counter(), collections.Counter()
    for kernel in traffic.parse_kernels(compiled_program.as_text()):
        megabytes_by_module[kernel.module_path] += kernel.byte_count / program.batch_size / 1e6
        kernel_counts[kernel.module_path] += 1
    return {
        "gpu": gpu.name,
        "workload": program.name,
        "batch_size": program.batch_size,
        "megabytes_per_sample": megabytes_by_module.total(),
        "kernel_count": kernel_counts.total(),
        "scratch_gib": compiled_program.memory_analysis().temp_size_in_bytes / 2**30,
        "max_samples_per_second": gpu.effective_bytes_per_second
        / megabytes_by_module.total()
        / 1e6,
        "modules": {
            path: (megabytes, kernel_counts[path])
            for path, megabytes in megabytes_by_module.most_common()
        },
    }
