"""Measure MiVOLO-D1's age error in bfloat16, for each implementation and baseline.

Usage: python -m benchmarks.rounding

The model has the random weights that the tests use, with an age range of 1 to 95 years. Errors are
measured against PyTorch in float32.
"""

from typing import Any

import numpy as np
import torch

from benchmarks import runtimes
from mivolo_jax.decode import decode_logits
from mivolo_jax.inference.model import Model
from mivolo_jax.models import ops
from mivolo_jax.numerics import torch_reference
from tests.support.gpu import emulate_gpu
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_reference_weights

SAMPLE_COUNT = 64


def main() -> None:
    weights = make_reference_weights("mivolo_d1_224")
    spec = weights.spec
    torch_module = torch_reference.build_torch_reference(weights, tensor_file=None)
    inputs = [make_random_crops(SAMPLE_COUNT, 224, seed_name=name) for name in spec.views]
    samples = runtimes.split_samples(inputs)

    def predict_with_jax(platform: str) -> Any:
        with emulate_gpu(), ops.target(platform):
            return decode_logits(spec, Model(weights, "bfloat16")(*inputs).logits)

    @torch.inference_mode()
    def predict_with_torch(dtype: torch.dtype, use_autocast: bool = False) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            logits = [
                torch_reference.run_torch_reference(torch_module.to(dtype), spec, sample)
                for sample in samples
            ]
        return decode_logits(spec, torch.cat(logits).double().numpy())

    def predict_with_openvino() -> Any:
        core = runtimes.openvino.Core()
        graph = core.read_model(runtimes.export_jax_graph(weights))
        compiled_model = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
        outputs = [compiled_model(sample) for sample in samples]
        return {name: np.concatenate([x[name] for x in outputs]) for name in ("age", "gender")}

    expected = predict_with_torch(torch.float32)
    predictors = {
        "mivolo_jax, CPU implementation": lambda: predict_with_jax("cpu"),
        "mivolo_jax, GPU implementation on the CPU": lambda: predict_with_jax("cuda"),
        "mivolo_jax, TPU implementation on the CPU": lambda: predict_with_jax("tpu"),
        "mivolo_jax, ONNX export in OpenVINO": predict_with_openvino,
        "PyTorch, autocast": lambda: predict_with_torch(torch.float32, use_autocast=True),
        # Last, because the cast rounds the module's weights in place.
        "PyTorch, cast to bfloat16": lambda: predict_with_torch(torch.bfloat16),
    }
    print("| Implementation | Mean error, years | Maximum error, years | Changed genders |")
    print("|---|--:|--:|--:|")
    for name, predict in predictors.items():
        actual = predict()
        errors = np.abs(actual["age"] - expected["age"])
        changed_gender_count = (actual["gender"].argmax(1) != expected["gender"].argmax(1)).sum()
        print(
            f"| {name} | {errors.mean():.3f} | {errors.max():.2f} | {changed_gender_count} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
