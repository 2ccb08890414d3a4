"""A prediction job whose inputs and output directory are in an emulated gs:// bucket."""

import signal

import pytest

from tests.support import jobs
from tests.support.commands import wait_for_exit

pytestmark = pytest.mark.cluster

# `tests.support.jobs` runs `mivolo` with fault injection. It sends STOP_SIGNAL to its process group
# after STOP_AFTER inputs, and delays each input while the file DELAY_FILE exists.
PREDICT_COMMAND = (
    "python -m tests.support.jobs predict gs://bucket/a.tar --crops --model $MODEL "
    "--output-directory $OUTPUT"
)


def test_job_in_bucket_resumes_after_sigterm_and_sigkill(
    storage_sandbox, tiny_model_directory, tmp_path
):
    def run_python(statements):
        script = f"import fsspec, pandas; bucket = fsspec.filesystem('gs'); {statements}"
        return storage_sandbox.run_command(f'python -c "{script}"')

    members = [(f"{index}.jpg", jobs.encode_image(str(index))) for index in range(200)]
    jobs.write_archive(tmp_path / "a.tar", members)
    run_python(f"bucket.pipe_file('bucket/a.tar', open('{tmp_path}/a.tar', 'rb').read())")
    storage_sandbox.environment |= {"MODEL": str(tiny_model_directory), "OUTPUT": "gs://bucket/job"}
    storage_sandbox.run_command(PREDICT_COMMAND, OUTPUT=tmp_path / "uninterrupted")

    # In a new session, the signal to the process group reaches only the job.
    command = f"setsid --wait {PREDICT_COMMAND}"
    output = storage_sandbox.run_command(
        command, expected_status=143, STOP_AFTER=20, STOP_SIGNAL=signal.SIGTERM.value
    )
    assert "Stopped and saved 20 inputs" in output
    process = storage_sandbox.start_command(
        command, STOP_AFTER=60, STOP_SIGNAL=signal.SIGKILL.value
    )
    output, _ = process.communicate()
    assert "gs://bucket/job has 20 inputs" in output

    delay_file = tmp_path / "slow"
    delay_file.touch()
    process = storage_sandbox.start_command(PREDICT_COMMAND, DELAY_FILE=delay_file)
    assert any("Resuming" in line for line in process.stdout)
    output = storage_sandbox.run_command(PREDICT_COMMAND, expected_status=1)
    assert "Another run is using shard 0/1 of gs://bucket/job" in output
    delay_file.unlink()
    wait_for_exit(process)
    # For a URL, pandas would use pyarrow's own client, which ignores the emulator's address.
    read_expression = "pandas.read_parquet('bucket/job', filesystem=bucket)"
    run_python(f"{read_expression}.to_parquet('{tmp_path}/copy.parquet')")
    jobs.assert_same_rows(tmp_path / "copy.parquet", jobs.read_rows(tmp_path / "uninterrupted"))
