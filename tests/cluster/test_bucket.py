"""Training in a gs:// run directory, against a storage emulator on the loopback interface.

`storage_sandbox` sets $RUN to gs://bucket/run, and $CONFIG to a config of 150 steps, each of which
takes a second longer while the file `slow` exists. "starter" is the small bundled face model.
"""

import pytest

import mivolo_jax as mj
from tests.support.assertions import assert_same_tree
from tests.support.commands import wait_for_exit

pytestmark = pytest.mark.cluster

TRAIN_COMMAND = "mivolo train --config $CONFIG --workdir $RUN --config.distill.teacher=starter"


def read_output_until(process, text):
    """Read the output of `process` until it contains `text`. Fail if the output ends first."""
    lines = []
    while text not in "".join(lines):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)


def test_run_in_bucket_resumes_after_sigterm_and_sigkill(storage_sandbox, tmp_path):
    storage_sandbox.run_command(TRAIN_COMMAND, RUN=tmp_path / "local")
    (storage_sandbox.directory / "slow").touch()

    terminated_process = storage_sandbox.start_command(
        f"echo $$ > {tmp_path}/pid; exec {TRAIN_COMMAND}"
    )
    read_output_until(terminated_process, "loss=")
    output = storage_sandbox.run_command(TRAIN_COMMAND, expected_status=1)
    assert "Another run is using gs://bucket/run" in output
    storage_sandbox.run_command(f"kill -TERM $(cat {tmp_path}/pid)")
    assert "Stopped and saved" in wait_for_exit(terminated_process, expected_status=143)

    killed_process = storage_sandbox.start_command(
        f"echo $$ > {tmp_path}/pid; exec {TRAIN_COMMAND}"
    )
    read_output_until(killed_process, "Resuming at step")
    storage_sandbox.run_command(f"kill -KILL $(cat {tmp_path}/pid)")
    killed_process.communicate()

    (storage_sandbox.directory / "slow").unlink()
    assert "Resuming at step" in storage_sandbox.run_command(TRAIN_COMMAND)
    for suffix, copy_name in (("", "last_copy"), ("/best", "best_copy")):
        copy_directory = tmp_path / copy_name
        storage_sandbox.run_command(f"mivolo convert $RUN{suffix} {copy_directory}")
        assert_same_tree(
            mj.load(copy_directory).variables, mj.load(f"{tmp_path}/local{suffix}").variables
        )
    count_losses_script = (
        "import fsspec; print(fsspec.open('$RUN/metrics.jsonl', 'r').open().read().count('loss'))"
    )
    output = storage_sandbox.run_command(f'python -c "{count_losses_script}"')
    assert output.split()[-1] == "150"  # one per step, so no step was lost or logged twice


# Lists a run until three checkpoints have appeared, stops it, and saves the model that then loads.
_LOAD_WHILE_TRAINING_SCRIPT = """
import contextlib, os, subprocess, sys, time
import mivolo_jax as mj
from mivolo_jax.checkpoint.runs import find_checkpoint

run = os.environ["RUN"]
command = [sys.executable, "-m", "mivolo_jax", "train", "--config", "smoke", "--workdir", run]
options = ["--config.steps=100000", "--config.checkpoint_every=20", "--config.data.workers=0"]
trainer = subprocess.Popen(command + options, stdout=subprocess.DEVNULL)
steps = set()
deadline = time.monotonic() + 120
while len(steps) < 3 and trainer.poll() is None and time.monotonic() < deadline:
    time.sleep(0.2)
    with contextlib.suppress(mj.UserError):  # until the first checkpoint is committed
        if checkpoint := find_checkpoint(run):
            steps.add(int(checkpoint.name))
was_running = trainer.poll() is None
trainer.terminate()
trainer.wait()
mj.load(run).save(sys.argv[1])
print(was_running, len(steps))
"""


def test_repeated_listing_of_active_run_finds_new_checkpoints(storage_sandbox, tmp_path):
    (tmp_path / "watch.py").write_text(_LOAD_WHILE_TRAINING_SCRIPT)
    run_url = "gs://bucket/live"
    output = storage_sandbox.run_command(
        f"python {tmp_path}/watch.py {tmp_path}/actual", RUN=run_url
    )
    assert output.split()[-2:] == ["True", "3"], output
    storage_sandbox.run_command(f"mivolo convert {run_url} {tmp_path}/expected")
    assert_same_tree(
        mj.load(tmp_path / "actual").variables, mj.load(tmp_path / "expected").variables
    )
