"""Export ONNX graphs, and run them in OpenVINO and ONNX Runtime on the CPU."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import torch

from benchmarks.timing import TimedCall, map_in_threads, select_fastest
from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export.onnx import export_onnx
from mivolo_jax.convert.export.onnx_model import BATCH_PLACEHOLDER, build_onnx_model
from mivolo_jax.models import ops
from mivolo_jax.runtime import get_core_count

sys.modules["openvino_telemetry"] = None  # otherwise importing OpenVINO sends telemetry
import openvino  # noqa: E402

# A runner takes one batch per graph input, and returns the forward pass to time.
Runner = Callable[[Sequence[np.ndarray]], TimedCall]


def export_torch_graph(module: Any, x: torch.Tensor) -> bytes:
    """Return the serialized ONNX graph of the PyTorch `module`, traced on `x`."""
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(module, (x,), verbose=False).model_proto.SerializeToString()


def export_jax_graph(weights: Weights) -> bytes:
    """Return the serialized ONNX graph that `mivolo export` writes for `weights`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        export_onnx(weights, path)
        return path.read_bytes()


def export_detector_graph(module: Any, variables: Any, image_shape: tuple[int, int]) -> bytes:
    """Return the serialized ONNX graph of the detector `module` with `variables`.

    Its input is uint8 [B, H, W, 3], where `image_shape` is (H, W).
    """
    images = jax.ShapeDtypeStruct((BATCH_PLACEHOLDER, *image_shape, 3), np.uint8)
    with ops.target("onnx"):
        jaxpr = jax.make_jaxpr(lambda x: module.apply(variables, x))(images)
    return build_onnx_model(jaxpr, ["image"], ["anchors"], {}).SerializeToString()


def split_samples(inputs: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Split `inputs`, each [B, ...], into B lists of inputs with a batch size of 1."""
    return [[x[i : i + 1] for x in inputs] for i in range(len(inputs[0]))]


def make_onnx_runtime_runner(graph: bytes) -> Runner:
    """Return a runner for `graph` in ONNX Runtime.

    The runner uses the faster of two schedules: one sample at a time on all cores, or one sample
    per core concurrently.
    """

    def make_session(thread_count: int) -> Callable:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_free_dimension_override_by_name("batch", 1)
        # The session's threads would otherwise busy-wait, and slow the other implementations.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(graph, options)
        input_names = [x.name for x in session.get_inputs()]
        return lambda sample: session.run(None, dict(zip(input_names, sample, strict=True)))

    run_on_all_cores = make_session(get_core_count())
    run_on_one_core = make_session(1)

    def make_call(inputs: Sequence[np.ndarray]) -> TimedCall:
        samples = split_samples(inputs)
        return select_fastest(
            [
                lambda: list(map(run_on_all_cores, samples)),
                lambda: map_in_threads(run_on_one_core, samples),
            ]
        )

    return make_call


def make_openvino_runner(graph: bytes, dtype: str) -> Runner:
    """Return a runner for `graph` in OpenVINO, in `dtype` and with a fixed batch size of 1.

    The runner uses latency mode for one sample, and throughput mode for more.
    """
    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape({x: [1, *list(x.partial_shape)[1:]] for x in model.inputs})

    def make_call(inputs: Sequence[np.ndarray]) -> TimedCall:
        samples = split_samples(inputs)
        config = {
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[dtype],
            "PERFORMANCE_HINT": "LATENCY" if len(samples) == 1 else "THROUGHPUT",
            "ENABLE_CPU_PINNING": False,
        }
        queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", config))

        def run_samples() -> None:
            for sample in samples:
                queue.start_async(sample)
            queue.wait_all()

        return run_samples

    return make_call
