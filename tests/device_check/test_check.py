"""`mivolo check`, with and without injected faults."""

import re

import numpy as np
import pytest

from mivolo_jax.device_check.results import compare_trees, select_worst_results
from tests.support.commands import make_launch_script_without, start_python, wait_for_exit

FAULT_INJECTION_SCRIPT = """
import jax

from mivolo_jax.cli import launch
from mivolo_jax.device_check import cases, sharded
from mivolo_jax.models.platforms import cpu, reference

# One model and one parallel mode, to shorten the test.
spec = cases.make_training_spec(is_quick=True)
cases.make_numerics_specs = lambda is_quick: {"MiVOLO 32": spec}
sharded.PARALLEL_MODES = ["data"]

# Fault 1: dense layers in bfloat16 are 10% too large.
original_linear = cpu.bfloat16_linear
cpu.bfloat16_linear = lambda *args, **kwargs: 1.1 * original_linear(*args, **kwargs)

# Fault 2: outlook attention's custom gradient is zero for the attention weights.
reference.mix_windows_with_custom_vjp = lambda weights, values: reference.mix_windows(
    jax.lax.stop_gradient(weights), values
)

# Fault 3: restored checkpoints have a relative error of 1e-6.
original_restore = sharded.restore_checkpoint
sharded.restore_checkpoint = lambda *args: jax.tree.map(
    lambda array: array * 1.000001, original_restore(*args)
)

launch()
"""


def parse_failed_checks(output):
    """Return the names of the failed checks in the table that `mivolo check` prints."""
    return set(re.findall(r"^(.*?)  .* FAIL ", output, re.MULTILINE))


def run_quick_check(script, workdir, expected_status):
    """Run `mivolo check --quick` through the Python source `script`, on two virtual devices."""
    command = ("check", "--quick", "--workdir", workdir)
    process = start_python("-c", script, *command, device_count=2)
    return wait_for_exit(process, expected_status)


@pytest.mark.slow
def test_check_passes_without_pytorch_and_deletes_temporary_files(tmp_path):
    script = make_launch_script_without("torch", "tensorflow")
    output = run_quick_check(script, tmp_path, expected_status=0)
    # 2 models x 2 dtypes x (outputs, gradients), and 3 parallel modes x (train step, checkpoint).
    assert "PASSED: all 14 checks" in output
    assert re.search(r"jaxlib \d.*Devices: 2 \(cpu\).* [1-9][\d,]* pairs/s", output, re.DOTALL)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_check_reports_injected_faults(tmp_path):
    output = run_quick_check(FAULT_INJECTION_SCRIPT, tmp_path, expected_status=1)
    assert parse_failed_checks(output) == {
        "MiVOLO 32, float32 gradients",
        "MiVOLO 32, bfloat16 outputs",
        "MiVOLO 32, bfloat16 gradients",
        "Train step, data",
        "Save and restore, data",
    }
    assert "outlooker_0" in output and "FAILED: 5 of 6" in output


def test_nan_on_one_device_fails_check():
    expected = {"a": np.ones(3), "b": np.ones(3)}
    device_outputs = [expected, expected | {"b": np.array([1, np.nan, 1])}, expected]
    results = [
        compare_trees("outputs", actual, expected, tolerance=1e-5) for actual in device_outputs
    ]
    (worst_result,) = select_worst_results(results)
    assert not worst_result.passed
    assert worst_result.detail == "b"
