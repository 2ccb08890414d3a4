"""Benchmark inference and the train step, on random weights and inputs."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import baselines
from benchmarks.timing import LIBRARY_NAME, ON_GPU, BenchmarkResult, TimedCall, time_interleaved
from benchmarks.workloads import DETECTOR_WORKLOAD, MAIN_WORKLOAD, SPECS, YOLOV8X, make_train_steps
from mivolo_jax.checkpoint import Weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference.batching import map_concurrently
from mivolo_jax.inference.implementation import resolve_kernel_choices
from mivolo_jax.inference.model import Model
from mivolo_jax.models import ops, yolo
from mivolo_jax.numerics import torch_reference
from mivolo_jax.spec import Spec
from mivolo_jax.training.distributed.sharding import make_parallel_strategy

if not ON_GPU:
    from benchmarks import runtimes

DTYPES = ("bfloat16",) if ON_GPU else ("float32", "bfloat16")


@functools.lru_cache(1)
def make_weights_and_torch_module(spec: Spec) -> tuple[Weights, Any]:
    """Return seeded random weights for `spec`, and a PyTorch module with the same weights."""
    weights = make_random_weights(spec)
    return weights, torch_reference.build_torch_reference(weights, tensor_file=None)


def make_inputs(spec: Spec, batch_size: int) -> tuple[list[Any], torch.Tensor]:
    """Return random inputs for `spec`: one list for JAX, and one tensor for PyTorch.

    The list has a uint8 batch [B, H, W, 3] per view (a model input, such as the face). The
    tensor is [B, C, H, W], with the views concatenated along C.

    On a GPU, the JAX arrays are on the device, so that the timings exclude the transfer.
    """
    size = spec.preprocessing.size
    views = [
        np.random.default_rng(0).integers(0, 256, (batch_size, size, size, 3), np.uint8)
        for _ in spec.views
    ]
    if ON_GPU:
        views = jax.device_put(views)
    return views, torch.randn(batch_size, 3 * len(views), size, size)


def benchmark_inference(
    workload: str, batch_sizes: Sequence[int], round_count: int, dtypes: Sequence[str] = DTYPES
) -> Iterator[BenchmarkResult]:
    """Time the forward pass against the baselines.

    Args:
        workload: A key of `SPECS`.
        batch_sizes: The batch sizes to time, in ascending order.
        round_count: The number of timing rounds.
        dtypes: The names of the compute dtypes to time.

    Yields:
        For each dtype and batch size, the result of mivolo_jax and then those of the baselines.
    """
    spec = SPECS[workload]
    weights, torch_module = make_weights_and_torch_module(spec)
    _, example_input = make_inputs(spec, batch_size=1)
    flops_per_sample = baselines.count_flops(torch_module, example_input)
    jax_graph = torch_graph = None
    if not ON_GPU:
        jax_graph = runtimes.export_jax_graph(weights)
        if spec.age_scale:  # excludes transformers' BEiT, on which PyTorch's exporter fails
            torch_graph = runtimes.export_torch_graph(torch_module, example_input)
    for dtype in dtypes:
        model, torch_dtype = Model(weights, dtype), getattr(torch, dtype)
        torch_runners = {"PyTorch tuned": baselines.make_eager_runner(torch_module, torch_dtype)}
        if workload == MAIN_WORKLOAD:
            torch_runners["PyTorch as shipped"] = baselines.make_original_runner(torch_module)
            torch_runners["torch.compile"] = baselines.make_compiled_runner(
                torch_module, torch_dtype
            )
        for batch_size in batch_sizes:
            views, x = make_inputs(spec, batch_size)
            calls = {LIBRARY_NAME: functools.partial(model, *views)}
            calls |= {name: runner(x) for name, runner in torch_runners.items()}
            # On a GPU, torch.compile takes minutes per batch size, so only the largest is timed.
            if ON_GPU and batch_size != batch_sizes[-1]:
                calls.pop("torch.compile", None)
            if torch_graph:
                calls["OpenVINO"] = runtimes.make_openvino_runner(torch_graph, dtype)([x.numpy()])
            if jax_graph:
                runner = runtimes.make_openvino_runner(jax_graph, dtype)
                calls["our export in OpenVINO"] = runner(views)
            # ONNX Runtime does not support bfloat16 on a CPU.
            if jax_graph and workload == MAIN_WORKLOAD and dtype == "float32":
                calls["ONNX Runtime"] = runtimes.make_onnx_runtime_runner(torch_graph)([x.numpy()])
                runner = runtimes.make_onnx_runtime_runner(jax_graph)
                calls["our export in ONNX Runtime"] = runner(views)
            yield from time_interleaved(
                workload, dtype, batch_size, calls, round_count, flops_per_sample
            )


def benchmark_training(
    workload: str, batch_size: int, round_count: int
) -> Iterator[BenchmarkResult]:
    """Time the train step of `SPECS[workload]` at `batch_size`, for `round_count` rounds."""
    spec = SPECS[workload]
    weights, torch_module = make_weights_and_torch_module(spec)
    views, x = make_inputs(spec, batch_size)
    for dtype in DTYPES:
        calls = {
            LIBRARY_NAME: compile_train_step(weights, views, dtype, "auto"),
            "PyTorch tuned": baselines.make_train_step(torch_module, x, dtype),
        }
        if ON_GPU and workload == MAIN_WORKLOAD:
            calls["torch.compile"] = baselines.make_train_step(
                torch_module, x, dtype, use_compile=True
            )
        # The backward pass costs twice as much as the forward pass.
        flops_per_sample = 3 * baselines.count_flops(torch_module, x)
        yield from time_interleaved(
            f"{workload} train step", dtype, batch_size, calls, round_count, flops_per_sample
        )


def compile_train_step(
    weights: Weights, views: list[Any], dtype: str, implementation: str
) -> TimedCall:
    """Return a function that runs one train step and blocks until it completes.

    Args:
        weights: The initial weights.
        views: One uint8 batch [B, H, W, 3] per model input, which every step reuses.
        dtype: The name of the compute dtype.
        implementation: "auto", "xla" or "triton".
    """
    steps = make_train_steps(weights.spec, dtype, len(views[0]))
    strategy = make_parallel_strategy("data")
    state = jax.jit(steps.make_initial_state, out_shardings=strategy.replicated_sharding)(
        weights.variables
    )
    batch = strategy.shard_batch(dict(zip(steps.views, map(np.asarray, views), strict=True)))
    choices = resolve_kernel_choices(
        weights.spec, getattr(jnp, dtype), implementation, is_training=True
    )
    step = strategy.compile_train_step(
        steps.train_step, state, choices.filter_by_mode(is_training=True)
    )
    step = step.lower(state, batch).compile()

    def run_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, batch))

    return run_step


def benchmark_detector(round_count: int) -> Iterator[BenchmarkResult]:
    """Time YOLOv8x on 640x480 images, for `round_count` rounds.

    The PyTorch implementation is licensed under the AGPL, so the baseline is the ONNX export of
    the JAX detector, run in OpenVINO.
    """
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (8, 480, 640, 3), np.uint8)
    abstract_variables = jax.eval_shape(yolo.YOLOv8(YOLOV8X).init, jax.random.key(0), images)
    variables = jax.tree.map_with_path(
        functools.partial(_make_random_variable, rng), abstract_variables
    )
    device = jax.local_devices()[0]
    for dtype in DTYPES:
        module = yolo.YOLOv8(YOLOV8X, getattr(jnp, dtype))
        prepared_variables = jax.device_put(
            yolo.prepare_variables(variables, module.dtype, device.platform)
        )
        forward = functools.partial(ops.jit_for(module.apply, device), prepared_variables)

        def run_detector(x: np.ndarray, forward: Any = forward) -> np.ndarray:
            image_shapes = np.array([x.shape[1:3]] * len(x), np.int32)
            return np.asarray(forward(x, image_shapes))

        for batch_size in (1, 8):
            chunk_count = 1 if ON_GPU else batch_size  # as in `YoloDetector`
            chunks = np.split(images[:batch_size], chunk_count)
            calls = {LIBRARY_NAME: functools.partial(map_concurrently, run_detector, chunks)}
            if not ON_GPU:
                graph = runtimes.export_detector_graph(yolo.YOLOv8(YOLOV8X), variables, (480, 640))
                runner = runtimes.make_openvino_runner(graph, dtype)
                calls["OpenVINO"] = runner([images[:batch_size]])
            yield from time_interleaved(DETECTOR_WORKLOAD, dtype, batch_size, calls, round_count)


def _make_random_variable(rng: np.random.Generator, path: Any, x: Any) -> np.ndarray:
    if path[-1].key in ("scale", "var"):
        return np.ones(x.shape, np.float32)
    fan_in = x.size / x.shape[-1]
    return rng.normal(0, fan_in**-0.5, x.shape).astype(np.float32)
