"""How a run handles signals, a full disk, a concurrent run, and changes before it resumes."""

import contextlib
import functools
import json
import os
import resource
import shutil
import signal

import pytest

from mivolo_jax.checkpoint import lock
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.checkpoint.runs import find_checkpoint, read_best_checkpoint
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.data.loading import sampler
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.errors import UserError
from mivolo_jax.training.config.loading import load_config
from mivolo_jax.training.inputs import datasets
from mivolo_jax.training.inputs.datasets import read_datasets
from tests.support import runs
from tests.support.assertions import assert_same_tree
from tests.support.commands import wait_for_exit
from tests.support.files import REPOSITORY_ROOT
from tests.support.runs import (
    QUICK_CONFIG,
    SHORT_RUN_OPTIONS,
    make_step_condition,
    read_logged_metric,
    wait_until,
)

start_training = functools.partial(runs.start_training, config=QUICK_CONFIG)
start_two_hosts = functools.partial(runs.start_two_hosts, config=QUICK_CONFIG)
run_training = functools.partial(runs.run_training, config=QUICK_CONFIG)
SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
STALLING_CONFIG = REPOSITORY_ROOT / "tests/support/stalling_config.py"
TRAINING_SET, VALIDATION_SET = read_datasets(load_config(str(QUICK_CONFIG)))


@pytest.fixture
def stall_loader(tmp_path, monkeypatch):
    """A function that makes STALLING_CONFIG's loader block on a given record.

    The function returns a predicate that is true once the loader has blocked.
    """

    def stall_on_record(record):
        monkeypatch.setenv("STALLED_IMAGE", record.image)
        monkeypatch.setenv("STALL_MARKER_PATH", str(tmp_path / "stalled"))
        return (tmp_path / "stalled").exists

    return stall_on_record


@pytest.mark.slow
def test_sigterm_saves_two_hosts_while_one_loader_is_blocked(tmp_path, stall_loader):
    # Block host 1 on the first record of its fourth batch, so that exactly 3 steps complete.
    batch_plan = sampler.plan_training_batches(
        len(TRAINING_SET),
        batch_size=16,
        steps=range(3, 4),
        seed=0,
        shard=sampler.HostShard(index=1, count=2),
    )
    fourth_batch = batch_plan.batches[0]
    record_index, _ = fourth_batch[0]
    is_stalled = stall_loader(TRAINING_SET.records[record_index])
    run_directory = tmp_path / "run"
    processes = start_two_hosts(
        run_directory, *SHORT_RUN_OPTIONS, "--config.parallel=fsdp", config=STALLING_CONFIG
    )
    has_logged_step_3 = make_step_condition(run_directory, 3)
    wait_until(lambda: is_stalled() and has_logged_step_3(), processes[0])
    for process in processes:
        os.killpg(process.pid, signal.SIGTERM)
    for process in processes:
        assert "Stopped and saved at step 3" in wait_for_exit(process, SIGTERM_EXIT_STATUS)
    assert find_checkpoint(run_directory).name == "3"


@pytest.mark.slow
def test_sigterm_on_one_host_stops_and_saves_all_hosts(tmp_path, completed_run):
    long_run_options = ("--config.steps=100000", "--config.checkpoint_every=100000")
    host_0, host_1 = start_two_hosts(
        tmp_path, *long_run_options, f"--config.model.init={completed_run}"
    )
    wait_until(make_step_condition(tmp_path, 3), host_0)
    host_1.terminate()
    for process in (host_0, host_1):
        wait_for_exit(process, SIGTERM_EXIT_STATUS)
    assert find_checkpoint(tmp_path).name == str(read_logged_metric(tmp_path, "step")[-1])
    # Only step 0 was validated, and its weights are those of `completed_run`.
    assert read_logged_metric(tmp_path, "val_age_mae") == pytest.approx(
        read_logged_metric(completed_run, "val_age_mae")[-1:], abs=1e-3
    )
    assert_same_tree(
        read_weights(tmp_path / "best").variables, read_weights(completed_run).variables
    )


@pytest.mark.slow
def test_concurrent_run_is_rejected_and_interrupted_validation_is_repeated(
    tmp_path, stall_loader, capsys
):
    is_stalled = stall_loader(VALIDATION_SET.records[-1])
    run_directory = tmp_path / "run"
    process = start_training(run_directory, *SHORT_RUN_OPTIONS, config=STALLING_CONFIG)
    wait_until(is_stalled, process)
    assert run_training(run_directory, *SHORT_RUN_OPTIONS) == 1
    assert "Another run is using" in capsys.readouterr().err
    os.killpg(process.pid, signal.SIGTERM)
    assert "Stopped and saved at step 4" in wait_for_exit(process, SIGTERM_EXIT_STATUS)
    assert not read_logged_metric(run_directory, "val_age_mae")
    assert run_training(run_directory, *SHORT_RUN_OPTIONS) == 0
    assert len(read_logged_metric(run_directory, "val_age_mae")) == 2


def limit_file_size(process, max_bytes):
    """Simulate a full disk: `process` can no longer grow a file beyond `max_bytes`."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


@pytest.mark.slow
def test_full_disk_stops_run_and_reports_error(tmp_path):
    process = start_training(tmp_path, "--config.steps=100000")
    wait_until(lambda: (tmp_path / "best.json").exists(), process)
    limit_file_size(process, max_bytes=1)
    output = wait_for_exit(process, 1)
    assert "File too large" in output
    assert f"The checkpoint of step {find_checkpoint(tmp_path).name} is intact" in output


@pytest.mark.slow
def test_save_failure_on_one_host_stops_both_hosts(tmp_path):
    host_0, host_1 = start_two_hosts(tmp_path, "--config.steps=100000", "--config.parallel=fsdp")
    wait_until(lambda: (tmp_path / "best.json").exists(), host_0)
    limit_file_size(host_1, max_bytes=1)
    for process in (host_0, host_1):
        output = wait_for_exit(process, 1)
        assert "cannot be written" in output and "File too large" in output
    assert read_weights(tmp_path).variables


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    """The directory of a completed run of 8 steps."""
    run_directory = tmp_path_factory.mktemp("completed_run")
    assert run_training(run_directory, *SHORT_RUN_OPTIONS) == 0
    return run_directory


def test_key_missing_from_stored_config_resumes_with_default(completed_run, tmp_path, capsys):
    run_directory = shutil.copytree(completed_run, tmp_path / "run")
    stored_run = json.loads((run_directory / "run.json").read_text())
    del stored_run["config"]["loss.range_inset"]
    (run_directory / "run.json").write_text(json.dumps(stored_run))
    assert run_training(run_directory, *SHORT_RUN_OPTIONS, "--config.loss.range_inset=0.5") == 1
    assert "loss.range_inset was 0.0 and is now 0.5" in capsys.readouterr().err
    assert run_training(run_directory, *SHORT_RUN_OPTIONS) == 0


def test_best_checkpoint_is_rescored_when_validation_set_changes(
    completed_run, tmp_path, monkeypatch
):
    run_directory = shutil.copytree(completed_run, tmp_path / "run")
    best_before = read_best_checkpoint(resolve_path(run_directory))
    mislabelled_set = make_synthetic_dataset(16)
    for record in mislabelled_set.records:
        record.age = (125, 125)
    monkeypatch.setattr(
        datasets, "read_datasets", lambda *arguments: (TRAINING_SET, mislabelled_set)
    )
    assert run_training(run_directory, *SHORT_RUN_OPTIONS) == 0
    best_after = read_best_checkpoint(resolve_path(run_directory))
    # The score is the negative age MAE, which the wrong labels raise above 40 years.
    assert best_before.score > -40 > best_after.score
    assert best_after.validation_fingerprint == mislabelled_set.fingerprint


@pytest.fixture
def file_system_without_flock(monkeypatch):
    """Simulate a file system without `flock`, and shorten the lock's renewal interval."""

    def raise_unsupported(*arguments):
        raise OSError("Function not implemented")

    monkeypatch.setattr(lock.fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL_SECONDS", 0.2)


def test_lease_blocks_second_run_and_expires_after_kill(tmp_path, file_system_without_flock):
    # A lease is a lock file that its owner must keep renewing.
    with contextlib.closing(lock.RunLock(tmp_path)):
        with pytest.raises(UserError, match=f"Another run .* process {os.getpid()}"):
            lock.RunLock(tmp_path)
        stale_lease = (tmp_path / ".lease").read_text()
    (tmp_path / ".lease").write_text(stale_lease)  # as a killed process would leave it
    lock.RunLock(tmp_path).close()
    assert not (tmp_path / ".lease").exists()
