"""Compiles a train step for four H100s, and prints its all-gather and kernel output shapes.

The output is a JSON object with [all-gather shapes, Triton kernel shapes] for each parallel mode.
The mode "no_shard_map" is a control: data parallelism, with no `shard_map` around the kernels.
"""

import dataclasses
import json
import os
import re
from unittest import mock

import jax

from benchmarks import workloads
from benchmarks.compiled.gpus import GPU_SPECS
from mivolo_jax.convert.modules import get_abstract_inputs, get_abstract_variables
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.training.distributed import sharding
from tests.support import fused

BATCH_SIZE = 44  # 11 per device; no weight has a dimension that is divisible by 11


def compile_step(mode):
    """Return the compiled HLO text of the train step in the parallel `mode`."""
    spec = fused.make_triton_compatible_spec()
    kernel_choices = KernelChoices(forces_kernels=True)
    steps = workloads.make_train_steps(spec, "bfloat16", BATCH_SIZE)
    mesh = jax.sharding.Mesh(GPU_SPECS["H100"].get_devices(4), (sharding.BATCH_AXIS,))
    with mock.patch.object(sharding, "make_host_ordered_mesh", lambda: mesh):
        parallel_strategy = sharding.make_parallel_strategy(
            "data" if mode == "no_shard_map" else mode
        )
    steps = dataclasses.replace(steps, gather_sharding=parallel_strategy.gather_sharding)
    state = parallel_strategy.make_abstract_state(
        jax.eval_shape(steps.make_initial_state, get_abstract_variables(spec))
    )
    input_types = get_abstract_inputs(spec, BATCH_SIZE)
    batch = {
        view: input_type.update(sharding=parallel_strategy.batch_sharding)
        for view, input_type in zip(spec.views, input_types, strict=True)
    }
    step = parallel_strategy.compile_train_step(steps.train_step, state, kernel_choices)
    if mode == "no_shard_map":
        step = jax.jit(bind_kernel_choices(steps.train_step, kernel_choices))
    # cuDNN's attention cannot be compiled without a GPU.
    mock_gpu = mock.patch.multiple(
        cudnn, get_compute_capability=lambda: 9.0, supports_head_dim=lambda _: False
    )
    with mock_gpu, ops.target("cuda"):
        return step.lower(state, batch).compile().as_text()


def list_result_shapes(hlo_text, operation_pattern):
    """Return the output shapes of the HLO operations that match `operation_pattern`."""
    results = re.findall(rf"= (.*?) {operation_pattern}", hlo_text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return [list(map(int, shape.split(","))) for shape in shapes]


def main():
    os.environ["XLA_FLAGS"] = "--xla_gpu_mock_custom_calls=true --xla_gpu_enable_triton_gemm=false"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    shapes_by_mode = {}
    for mode in ("data", "fsdp", "no_shard_map"):
        hlo_text = compile_step(mode)
        shapes_by_mode[mode] = [
            list_result_shapes(hlo_text, r"all-gather(?:-start)?\("),
            list_result_shapes(hlo_text, r"custom-call\(.*triton_kernel_call_ffi"),
        ]
    print(json.dumps(shapes_by_mode))


if __name__ == "__main__":
    main()
