"""The model and the detector use every local device, with full batches."""

import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax import runtime
from mivolo_jax.inference import runner
from tests.support.commands import start_python, wait_for_exit


@given(st.integers(1, 5000), st.sampled_from([1, 8, 128, 256]), st.integers(1, 9))
def test_rows_are_split_evenly_into_full_chunks(row_count, chunk_size, device_count):
    chunks = runner.split_rows(row_count, chunk_size, device_count)
    rows = np.arange(row_count)
    np.testing.assert_array_equal(np.concatenate([rows[chunk] for chunk, _ in chunks]), rows)
    sizes_by_device = collections.defaultdict(list)
    for chunk, device_index in chunks:
        sizes_by_device[device_index].append(len(rows[chunk]))
    for *full_sizes, last_size in sizes_by_device.values():
        assert set(full_sizes) <= {chunk_size}
        assert 0 < last_size <= chunk_size
    device_row_counts = [sum(sizes) for sizes in sizes_by_device.values()]
    assert max(device_row_counts) - min(device_row_counts) <= 1
    if row_count >= 16 * device_count:  # a device is used only if it gets at least 16 rows
        assert len(sizes_by_device) == device_count


def test_few_rows_use_only_the_first_device():
    assert runner.split_rows(row_count=16, chunk_size=256, device_count=8) == [(slice(0, 16), 0)]


@pytest.mark.parametrize(
    ("core_count", "slurm_core_count", "device_count", "expected_count"),
    [(1, "", 1, 0), (2, "", 1, 2), (12, "", 1, 11), (64, "", 2, 28), (64, "1", 4, 0)],
)
def test_worker_count_depends_on_core_and_device_counts(
    monkeypatch, core_count, slurm_core_count, device_count, expected_count
):
    monkeypatch.setattr(runtime, "get_core_count", lambda: core_count)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm_core_count)
    assert runtime.get_inference_worker_count(device_count) == expected_count


@pytest.mark.slow
def test_four_devices_get_equal_numbers_of_full_batches(tmp_path):
    process = start_python("-m", "tests.support.device_usage", tmp_path, device_count=4)
    calls_per_run = json.loads(wait_for_exit(process).splitlines()[-1])
    assert len(calls_per_run) == 2
    # Each call is [device id, batch size]. Each device processes 32 of the 128 images.
    for calls in calls_per_run:
        assert sorted(calls["detector"]) == sorted([[device, 8] for device in range(4)] * 4)
        assert sorted(calls["model"]) == sorted([[device, 16] for device in range(4)] * 2)
