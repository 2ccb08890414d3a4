"""The models and sizes of the report: full-size on a GPU, and tiny in a smoke test on the CPU."""

import dataclasses
from typing import NamedTuple

import jax

from benchmarks import workloads
from mivolo_jax.spec import Spec

ON_GPU = jax.default_backend() == "gpu"
DTYPE = "bfloat16" if ON_GPU else "float32"
_MODELS = {"mivolo224": "MiVOLO-D1 224", "mivolo384": "MiVOLO-D1 384", "beit": "BEiT-base"}
_TRAIN_BATCH_SIZES = {"mivolo224": 192, "beit": 64}


class Workload(NamedTuple):
    title: str
    spec: Spec
    train_batch_size: int | None  # None for inference


def get_workload(name: str) -> Workload:
    """Return the workload `name`: a key of `_MODELS`, with the suffix "-train" for training."""
    model, _, train_suffix = name.partition("-")
    spec = workloads.SPECS[_MODELS[model]]
    batch_size = limit_sample_count(_TRAIN_BATCH_SIZES[model]) if train_suffix else None
    return Workload(_MODELS[model], spec if ON_GPU else _shrink_spec(spec), batch_size)


def limit_sample_count(count: int) -> int:
    """Return `count` on a GPU, and at most 2 in a smoke test on the CPU."""
    return count if ON_GPU else min(count, 2)


def _shrink_spec(spec: Spec) -> Spec:
    fields = {"width": 32, "heads": 2, "mlp_width": 64, "layers": 1}
    if spec.architecture.family == "volo":
        fields = {"outlookers": 1, "stages": (1,), "widths": (16, 32), "heads": (2, 2)}
        fields["stem_width"] = 16
    size = 48 if spec.preprocessing.size > 224 else 32
    architecture = dataclasses.replace(spec.architecture, image_size=size, **fields)
    preprocessing = spec.preprocessing.with_size(size)
    return dataclasses.replace(spec, architecture=architecture, preprocessing=preprocessing)
