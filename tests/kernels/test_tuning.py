"""`mivolo tune` in Triton's interpreter, on a simulated clock that the kernels advance.

The command stores each operation's fastest implementation, by batch size, in a JSON tuning table.
The default of `mj.load`, `implementation="auto"`, reads that table.
"""

import collections
import json
import types

import jax
import pytest

import mivolo_jax as mj
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.inference import runner
from mivolo_jax.models.fused import table
from mivolo_jax.models.platforms.triton import attention, interpreter, linear_residual
from mivolo_jax.spec import BeitArchitecture, Preprocessing, Spec
from mivolo_jax.tuning import timing, whole_model
from mivolo_jax.tuning.run import tune_model
from tests.support import fused
from tests.support.assertions import compute_relative_error
from tests.support.commands import run_command
from tests.support.random_images import make_random_crops

pytestmark = pytest.mark.kernels
SPEC = Spec(
    BeitArchitecture(width=16, layers=1, heads=2, mlp_width=32, patch=8, image_size=16),
    Preprocessing(size=16),
)


@pytest.fixture(autouse=True)
def simulate_clock(monkeypatch):
    """Replace the timer with a clock that advances by 1 s each time it is read.

    That makes XLA's time 1 s. An attention kernel takes 0.1 s less, or 0.2 s less with
    `BLOCK_KEYS=32`, and every other kernel takes longer than XLA.
    """
    clock, run_kernel = collections.Counter(), interpreter.run_kernel

    def read_clock():
        jax.effects_barrier()
        clock["seconds"] += 1
        return clock["seconds"]

    def run_and_advance(kernel, program_count, output_types, arguments, constants):
        saved_seconds = -0.01
        if kernel is attention.attention_kernel:
            saved_seconds = 0.2 if constants["BLOCK_KEYS"] == 32 else 0.1
        jax.debug.callback(lambda: clock.subtract(seconds=saved_seconds))
        return run_kernel(kernel, program_count, output_types, arguments, constants)

    runner._get_programs.cache_clear()  # cached programs refer to an earlier test's clock
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=read_clock))
    monkeypatch.setattr(timing, "_ROUND_COUNT", 1)
    monkeypatch.setattr(interpreter, "run_kernel", run_and_advance)


def get_attention_result(tuning):
    return next(x for x in tuning.operations if x.key.startswith("attention"))


def test_command_stores_fastest_kernel_and_auto_uses_it(tmp_path, capsys):
    weights = make_random_weights(SPEC)
    save_checkpoint(tmp_path / "model", weights)
    assert run_command("tune", "--model", tmp_path / "model", "--train-batch-size", 2) == 0
    output = capsys.readouterr()
    assert "Verifying and timing" in output.err and "batch size 8: 1.25x" in output.out
    (path,) = table.get_user_directory().iterdir()
    assert str(path) in output.out
    kernels = {
        (key.split()[0], "training" in key, name)
        for key, by_size in json.loads(path.read_text())["operations"].items()
        for name in by_size.values()
        if name != "xla"
    }
    fastest = "triton BLOCK_QUERIES=64 BLOCK_KEYS=32 num_warps=4 num_stages=3"
    assert kernels == {("attention", False, fastest), ("attention", True, fastest)}

    pixels = make_random_crops(3, 16)
    runner._get_programs.cache_clear()
    with fused.record_implementations() as implementations:
        actual = mj.load(tmp_path / "model")(pixels)
    assert fused.get_triton_operations(implementations) == {"attention"}
    expected = mj.load(tmp_path / "model", implementation="xla")(pixels)
    assert compute_relative_error(actual.embedding, expected.embedding) < 1e-5


@pytest.mark.parametrize("fault", ["scaled", "one element", "nan", "raises", "gradient"])
def test_inaccurate_kernel_is_rejected_even_if_fastest(fault, monkeypatch):
    function_name = "run_backward" if fault == "gradient" else "run_forward"
    original = getattr(attention, function_name)
    corruptions = {
        "scaled": lambda x: 1.001 * x,
        "gradient": lambda x: 1.001 * x,
        "one element": lambda x: x.at[-1, -1, -1].set(0),
        "nan": lambda x: x.at[0, 0, 0].set(float("nan")),
        "raises": lambda x: x.reshape(-1, 1000),
    }

    def run_faulty(config, *arguments, **options):
        result = original(config, *arguments, **options)
        is_faulty = config.options["BLOCK_KEYS"] == 32
        return jax.tree.map(corruptions[fault], result) if is_faulty else result

    monkeypatch.setattr(attention, function_name, run_faulty)
    monkeypatch.setattr(linear_residual, "list_launch_configs", lambda *_, **__: [])  # to save time
    tuning = tune_model(SPEC, [1], is_training=fault == "gradient")
    result = get_attention_result(tuning)
    (rejected,) = result.rejected
    assert "BLOCK_KEYS=32" in rejected and f"rejected {rejected}" in str(tuning)
    assert "BLOCK_KEYS=64" in table.load_entries()[result.key]["1"]


def test_fault_at_tuned_batch_size_fails_whole_model_check(monkeypatch):
    original = attention.run_forward

    def run_faulty(config, inputs, *arguments, **options):
        output = original(config, inputs, *arguments, **options)
        return 2 * output if len(inputs[0]) == 8 else output

    monkeypatch.setattr(attention, "run_forward", run_faulty)
    with pytest.raises(mj.UserError, match=r"at batch size 8 .* Nothing was stored"):
        tune_model(SPEC, [8])
    assert table.load_entries() == {}


def test_model_without_speedup_uses_xla(monkeypatch):
    baseline = whole_model.ModelResult(batch_size=1, seconds=1.0, error=0.0)
    tuned = [whole_model.ModelResult(batch_size=1, seconds=1.1, error=0.0)]
    monkeypatch.setattr(whole_model.ModelCheck, "compare_with_xla", lambda *_: (baseline, tuned))
    tuning = tune_model(SPEC, [1])
    assert get_attention_result(tuning).get_best_implementation(1).startswith("triton")
    assert {x["1"] for x in table.load_entries().values()} == {"xla"}
    assert "selects XLA throughout" in str(tuning)
