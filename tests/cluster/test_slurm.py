"""The commands in docs/clusters.md, on a local Slurm cluster of two nodes with dummy GPUs."""

import functools

import pytest

import mivolo_jax as mj
from mivolo_jax.checkpoint.runs import find_checkpoint
from tests.support import documentation
from tests.support.assertions import assert_same_tree
from tests.support.commands import wait_for_exit
from tests.support.runs import count_logged_rows

pytestmark = pytest.mark.cluster

find_documented_command = functools.partial(documentation.find_command, "clusters.md")


@pytest.fixture(scope="module")
def expected_variables(slurm):
    """The model variables after an uninterrupted run."""
    directory = slurm.directory / "uninterrupted"
    output = slurm.run_command(find_documented_command("srun", "train"), RUN=directory)
    assert "devices 2 (cpu), hosts 2" in output
    return mj.load(directory).variables


@pytest.fixture
def delay_file(slurm):
    """The file whose existence delays each training step."""
    (slurm.directory / "job.log").write_text("")
    (slurm.directory / "slow").touch()
    yield slurm.directory / "slow"
    (slurm.directory / "slow").unlink(missing_ok=True)
    slurm.run_command("scancel --user=root")


def wait_for_three_steps(slurm, directory):
    initial_count = count_logged_rows(directory)
    slurm.wait_until(lambda: count_logged_rows(directory) >= initial_count + 3)


def assert_last_step_is_saved(directory):
    assert 0 < count_logged_rows(directory) < 150  # the config's step count
    assert find_checkpoint(directory).name == str(count_logged_rows(directory))


def test_check_command_passes_on_two_hosts(slurm, tmp_path):
    output = slurm.run_command(
        f"cd {tmp_path} && {find_documented_command('srun', 'check')} --quick"
    )
    assert "Devices: 2 (cpu), hosts 2" in output
    assert output.count("PASSED") == 1
    assert not list(tmp_path.iterdir())


def test_launches_that_leave_gpus_idle_are_rejected(slurm, tmp_path):
    command = find_documented_command("srun", "train")
    two_gpus_per_task_command = command.replace("--gpus-per-node=$GPUS", "--gpus-per-node=2")
    output = slurm.run_command(two_gpus_per_task_command, expected_status=1, RUN=tmp_path)
    assert "allocated 2 GPUs on this node, and this launch would use 1" in output
    non_distributed_command = command.replace("--config.distributed.enabled", "")
    output = slurm.run_command(non_distributed_command, expected_status=1, RUN=tmp_path)
    assert "each would train independently" in output
    assert not list(tmp_path.iterdir())


def test_srun_resumes_after_scancel(slurm, expected_variables, delay_file, tmp_path):
    process = slurm.start_command(find_documented_command("srun", "train"), RUN=tmp_path)
    wait_for_three_steps(slurm, tmp_path)
    slurm.run_command("scancel --user=root")
    assert "Stopped and saved" in wait_for_exit(process, expected_status=143)
    assert_last_step_is_saved(tmp_path)
    delay_file.unlink()
    slurm.run_command(find_documented_command("srun", "train"), RUN=tmp_path)
    assert_same_tree(mj.load(tmp_path).variables, expected_variables)


def test_sbatch_resumes_after_scancel_time_limit_and_requeue(
    slurm, expected_variables, delay_file, tmp_path
):
    def submit_job():
        output = slurm.run_command(find_documented_command("sbatch", "train"), RUN=tmp_path)
        return output.split()[-1]

    job_id = submit_job()
    wait_for_three_steps(slurm, tmp_path)
    slurm.run_command(f"scancel {job_id}")
    slurm.wait_for_job_state(job_id, "CANCELLED")
    assert_last_step_is_saved(tmp_path)

    job_id = submit_job()
    for scontrol_arguments in (f"update JobId={job_id} TimeLimit=2", f"requeue {job_id}"):
        wait_for_three_steps(slurm, tmp_path)
        # While the partition is down, the requeued job stays in the queue.
        slurm.run_command("scontrol update PartitionName=all State=DOWN")
        slurm.run_command(f"scontrol {scontrol_arguments}")
        slurm.wait_for_job_state(job_id, "PENDING")
        assert_last_step_is_saved(tmp_path)
        slurm.run_command(f"scontrol update JobId={job_id} TimeLimit=240 StartTime=now")
        slurm.run_command("scontrol update PartitionName=all State=UP")
    delay_file.unlink()
    slurm.wait_for_job_state(job_id, "COMPLETED")
    assert "Restarts=2" in slurm.run_command(f"scontrol show job {job_id}")
    assert_same_tree(mj.load(tmp_path).variables, expected_variables)
