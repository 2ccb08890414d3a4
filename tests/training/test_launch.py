"""How a run uses the available devices and its Slurm allocation."""

import pytest

from mivolo_jax import runtime, slurm
from mivolo_jax.errors import UserError
from mivolo_jax.training.inputs import input_pipeline
from tests.support.commands import start_python, wait_for_exit

# The environment of an srun step on 3 nodes with 4 GPUs each.
JOB_STEP_VARIABLES = {
    "SLURM_STEP_NODELIST": "node[1-3]",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_GPUS_ON_NODE": "4",
}
# In Slurm's notation, "4(x2),2" means 4 tasks on each of two nodes, and 2 on the third.
UNEVEN_STEP_VARIABLES = JOB_STEP_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2"}


def run_script(script, **process_options):
    """Run `script` in a subprocess, since JAX fixes its devices on first use. Return its output."""
    return wait_for_exit(start_python("-c", script, **process_options))


@pytest.mark.slow
def test_plugin_initialization_failure_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_cuda13.py").write_text(
        "def initialize():\n    raise RuntimeError('the driver is too old')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = ("train.py", "--config", "configs/smoke.py", "--workdir", tmp_path / "run")
    output = wait_for_exit(start_python(*command, platforms=""), 1)
    assert "plugins did not start: jax_plugins.xla_cuda13" in output
    assert "cuda12" in output and "JAX_PLATFORMS=cpu" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("environment", "gpus_per_task", "expected_error"),
    [
        (JOB_STEP_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "4(x3)"}, 1, None),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "1(x3)"}, 4, None),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "1(x3)"}, 1, "would use 1"),
        (UNEVEN_STEP_VARIABLES | {"SLURM_NODEID": "1"}, 1, None),
        (UNEVEN_STEP_VARIABLES | {"SLURM_NODEID": "2"}, 1, "would use 2"),
        (JOB_STEP_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "4(x3)"}, 0, "JAX detects none"),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NUM_NODES": "1"}, 4, None),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NUM_NODES": "2"}, 4, "without srun"),
    ],
)
def test_launch_with_idle_gpus_is_rejected(monkeypatch, environment, gpus_per_task, expected_error):
    monkeypatch.setattr(slurm.os, "environ", environment)
    if expected_error:
        with pytest.raises(UserError, match=expected_error):
            slurm.check_gpu_usage(gpus_per_task)
    else:
        assert slurm.check_gpu_usage(gpus_per_task) is None


def test_default_worker_count_depends_on_cores_per_task(monkeypatch):
    monkeypatch.setattr(runtime, "get_backend", lambda: "gpu")
    monkeypatch.setattr(runtime, "get_core_count", lambda: 96)
    monkeypatch.setenv("SLURM_STEP_NODELIST", "node1")
    # A configured count of -1 selects the default.
    # Each of 8 tasks gets 12 of the 96 cores, and keeps one for its main process.
    assert input_pipeline._resolve_worker_count(-1, processes_sharing_cores=8) == 11
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    with pytest.raises(UserError, match="--cpus-per-task"):
        input_pipeline._resolve_worker_count(-1, processes_sharing_cores=8)


def test_each_host_gets_contiguous_batch_rows_when_device_ids_are_interleaved():
    script = """
from unittest import mock

import jax
import numpy as np

from mivolo_jax.training.distributed.sharding import make_parallel_strategy

# As on a TPU slice, host 0 has the devices 0, 1, 4 and 5, and host 1 has the others.
jax.devices()
with mock.patch.object(jax.Device, "process_index", property(lambda device: device.id // 2 % 2)):
    strategy = make_parallel_strategy("data")
shards = jax.device_put(np.arange(8), strategy.batch_sharding).addressable_shards
print([shard.device.id for shard in sorted(shards, key=lambda shard: int(shard.data[0]))])
"""
    device_id_by_row = run_script(script, device_count=8).splitlines()[-1]
    assert device_id_by_row == "[0, 1, 4, 5, 2, 3, 6, 7]"


@pytest.mark.slow
def test_fsdp_shards_weights_and_optimizer_state():
    script = """
import jax, optax
from mivolo_jax.convert.modules import build_module
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.training.distributed.sharding import make_parallel_strategy
from mivolo_jax.training.steps import StepFunctions
from mivolo_jax.device_check.cases import make_random_weights
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec

spec, strategy = make_beit_spec(outputs=2), make_parallel_strategy("fsdp")
loss = lambda logits, batch: logits[:, 0]
module, optimizer = build_module(spec), optax.adam(1e-3)
steps = StepFunctions(
    module, spec.views, loss, optimizer, gather_sharding=strategy.gather_sharding
)
state = steps.make_initial_state(make_random_weights(spec).variables)
step = strategy.compile_train_step(steps.train_step, state, KernelChoices())
batch = strategy.shard_batch({"image": make_random_crops(4)})
state, _ = step(jax.device_put(state, strategy.get_shardings(state)), batch)
for tree in (state.variables, state.optimizer_state):
    leaves = jax.tree.leaves(tree)
    print(sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves))
"""
    weight_fraction, optimizer_fraction = run_script(script, device_count=4).split()[-2:]
    # Each of the 4 devices holds a quarter of the bytes, plus the small arrays that are replicated.
    assert 0.25 <= float(weight_fraction) < 0.3
    assert 0.25 <= float(optimizer_fraction) < 0.3


def test_float64_uses_cpu_backend_when_default_backend_is_tpu():
    script = """
import jax
import jax.numpy as jnp
from jax._src import xla_bridge

from mivolo_jax import runtime

# A second CPU client, named "accelerator", simulates the TPU and is the default backend.
xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client)
jax.default_backend = lambda: "tpu"
for dtype in (jnp.float64, jnp.float32):
    (device,) = runtime.get_devices(dtype)
    print(*(name for name, client in xla_bridge.backends().items() if client is device.client))
"""
    backend_names = run_script(script, platforms="accelerator,cpu").split()[-2:]
    assert backend_names == ["cpu", "accelerator"]
