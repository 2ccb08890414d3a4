"""The commands in docs/large-jobs.md, under a local Slurm cluster."""

import operator
import random
import sys

import pytest

from tests.support import documentation, jobs
from tests.support.commands import wait_for_exit

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(slurm, tiny_model_directory):
    """Slurm, with a `mivolo` that uses the small model and is slow while DELAY_FILE exists."""
    directory = slurm.directory
    (directory / "bin").mkdir()
    (directory / "bin/mivolo").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m tests.support.jobs "$@" '
        f"--crops --model {tiny_model_directory}\n"
    )
    (directory / "bin/mivolo").chmod(0o755)
    slurm.environment |= {
        "PATH": f"{directory}/bin:{slurm.environment['PATH']}",
        "DELAY_FILE": str(directory / "slow"),
        "LIST": str(jobs.write_mixed_inputs(directory / "inputs", 1500)),
        "TASKS": "2",
    }
    return slurm


@pytest.fixture(scope="module")
def expected_rows(cluster):
    """The rows of an uninterrupted job. It exits with status 1, as two inputs are unreadable."""
    directory = cluster.directory / "uninterrupted"
    cluster.run_command(f"mivolo predict @$LIST --output-directory {directory}", expected_status=1)
    return jobs.read_rows(directory)


@pytest.fixture
def delay_file(cluster, expected_rows):
    """The file whose existence slows each job. It is created after `expected_rows` is computed."""
    path = cluster.directory / "slow"
    path.touch()
    yield path
    path.unlink(missing_ok=True)
    cluster.run_command("scancel --user=root")


def find_documented_command(prefix, substring):
    return documentation.find_command("large-jobs.md", prefix, substring)


def wait_for_progress(cluster, directory, shard_count, rng):
    """Wait until every shard has committed a random number of new Parquet part files."""

    def count_parts():
        patterns = [f"*-{index:05}-of-{shard_count:05}-*.parquet" for index in range(shard_count)]
        return [len(list(directory.glob(pattern))) for pattern in patterns]

    target_counts = [count + rng.randint(1, 6) for count in count_parts()]
    cluster.wait_until(lambda: all(map(operator.ge, count_parts(), target_counts)))


def wait_for_empty_queue(cluster):
    cluster.wait_until(lambda: not cluster.run_command("squeue --noheader"))


def test_srun_tasks_resume_after_sigterm_and_sigkill(cluster, expected_rows, delay_file, tmp_path):
    rng = random.Random(0)
    command = find_documented_command("srun", "predict")
    for task_count, signal_name, expected_status in ((2, "TERM", 143), (3, "KILL", 137)):
        process = cluster.start_command(command, OUTPUT=tmp_path, TASKS=task_count)
        wait_for_progress(cluster, tmp_path, task_count, rng)
        output = cluster.run_command(
            f"mivolo predict @$LIST --output-directory {tmp_path}", expected_status=1
        )
        assert "Another run is using shard" in output
        cluster.run_command(f"scancel --signal={signal_name} $(squeue --steps --noheader -o %i)")
        output = wait_for_exit(process, expected_status)
        assert output.count("Stopped and saved") == (task_count if signal_name == "TERM" else 0)
        wait_for_empty_queue(cluster)
    assert jobs.count_rows(tmp_path) < len(expected_rows)
    delay_file.unlink()
    cluster.start_command(command, OUTPUT=tmp_path).communicate()
    jobs.assert_same_rows(tmp_path, expected_rows)


def test_job_array_is_requeued_until_it_finishes(cluster, expected_rows, delay_file, tmp_path):
    rng = random.Random(1)
    command = find_documented_command("sbatch", "predict")
    job_id = cluster.run_command(command, OUTPUT=tmp_path).split()[-1]
    # The last array task shares the array's job ID. Requeueing it must not affect the other task.
    for array_index, scontrol_prefix in ((2, "update TimeLimit=2 JobId="), (1, "requeue ")):
        wait_for_progress(cluster, tmp_path, shard_count=2, rng=rng)
        # While the partition is down, the requeued task stays in the queue.
        cluster.run_command("scontrol update PartitionName=all State=DOWN")
        task_id = f"{job_id}_{array_index}"
        cluster.run_command(f"scontrol {scontrol_prefix}{task_id}")
        cluster.wait_for_job_state(task_id, "PENDING")
        # A node rejects the job until its revoked credential expires, after `cred_expire` seconds.
        cluster.run_command(f"scontrol update JobId={task_id} TimeLimit=240 StartTime=now+12")
        cluster.run_command("scontrol update PartitionName=all State=UP")
    delay_file.unlink()
    wait_for_empty_queue(cluster)
    assert cluster.run_command(f"scontrol show job {job_id}").count("Restarts=1 ") == 2
    assert (cluster.directory / "job.log").read_text().count("Stopped and saved") == 2
    jobs.assert_same_rows(tmp_path, expected_rows)
