"""The kernels and whole programs, compiled for NVIDIA GPUs on a machine without one."""

import json

import pytest

from tests.support.commands import start_python, wait_for_exit

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def disable_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.delenv("XLA_FLAGS", raising=False)


def test_memory_traffic_per_sample_on_h100(tmp_path):
    command = ["-m", "benchmarks.compiled", "--gpus", "H100", "--implementation", "triton"]
    command += [
        "--workloads",
        "MiVOLO-D1 224",
        "MiVOLO-D1 384",
        "--output",
        tmp_path / "counts.json",
    ]
    wait_for_exit(start_python(*command))
    program_224, program_384 = json.loads((tmp_path / "counts.json").read_text())["programs"]
    assert 50 < program_224["megabytes_per_sample"] <= 115
    assert 150 < program_384["megabytes_per_sample"] <= 350


def test_sharded_train_step_gathers_no_activation():
    """The batch has 11 samples on each of 4 devices, and no weight dimension is divisible by 11.

    The mode "no_shard_map" is a control: it calls the kernels on the whole batch, so XLA must
    gather activations.
    """
    output = wait_for_exit(start_python("-m", "tests.support.sharded_compilation"))
    shapes_by_mode = json.loads(output.splitlines()[-1])
    assert list(shapes_by_mode) == ["data", "fsdp", "no_shard_map"]
    for mode, (gathered_shapes, kernel_shapes) in shapes_by_mode.items():
        gathered_activations = [x for x in gathered_shapes if any(size % 11 == 0 for size in x)]
        assert bool(gathered_activations) == (mode == "no_shard_map"), mode
        assert bool(gathered_shapes) == (mode != "data"), mode
        batch_sizes = [shape[0] for shape in kernel_shapes]
        assert batch_sizes.count(44 if mode == "no_shard_map" else 11) > 25, mode


# Lowers a model with kernels for CUDA and runs it on the CPU. Prints the number of kernel launches,
# the number of kernels that Triton compiled, and a checksum of the CUDA program.
_LOWER_FOR_EACH_PLATFORM = """
import zlib, jax, mivolo_jax as mj
from triton.backends.nvidia.compiler import CUDABackend
from mivolo_jax.models import ops
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.device_check.cases import make_random_weights
from tests.support.assertions import compute_relative_error
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec

cudnn.get_compute_capability, cudnn.supports_head_dim = lambda: 9.0, lambda head_dim: False
compiled, make_ptx = [], CUDABackend.make_ptx
CUDABackend.make_ptx = lambda *arguments: compiled.append(1) or make_ptx(*arguments)
weights, pixels = make_random_weights(make_beit_spec(outputs=2)), make_random_crops(2)
triton_model, xla_model = (mj.Model(weights, "bfloat16", name) for name in ("triton", "xla"))
apply = jax.jit(lambda model, x: model(x).embedding)
text = apply.trace(triton_model, pixels).lower(lowering_platforms=("cuda",)).as_text()
assert compute_relative_error(apply(triton_model, pixels), apply(xla_model, pixels)) < 2e-2
# Folding precomputes the kernels' weights. It traces the forward pass, and must not compile it.
with ops.target("cuda"):
    fold_weights = triton_model._runner._programs.fold_weights
    folding = fold_weights.trace(triton_model.variables, (pixels.shape,))
assert "triton" not in folding.lower(lowering_platforms=("cuda",)).as_text()
print(text.count("triton_kernel_call"), len(compiled), zlib.crc32(text.encode()))
"""


def test_kernels_are_cached_on_disk_and_cpu_lowering_uses_xla(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))

    def lower_model():
        output = wait_for_exit(start_python("-c", _LOWER_FOR_EACH_PLATFORM))
        return list(map(int, output.split()[-3:]))

    launch_count, compiled_count, checksum = lower_model()
    assert launch_count >= compiled_count == 4
    next((tmp_path / "triton").iterdir()).write_text("{")  # corrupts one cached kernel
    assert lower_model() == [launch_count, 1, checksum]
