"""`mivolo predict --output-directory`: output rows, validation errors, shards and interruptions.

A job is a resumable run of that command. It writes its rows to Parquet part files, and a shard is
the subset of the inputs that one process handles. The exit status is 1 if an input is unreadable.
`--crops` treats each image as one face, and runs no detector.
"""

import collections
import contextlib
import errno
import functools
import itertools
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.checkpoint import lock
from mivolo_jax.cli import options
from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.rows import list_columns
from mivolo_jax.inference.jobs import part_writer
from mivolo_jax.inference.jobs.directory import JobDirectory
from mivolo_jax.inference.jobs.settings import JobSettings
from mivolo_jax.inference.jobs.shards import Shard, detect_slurm_shard, parse_shard
from mivolo_jax.vision.video import Frame, open_video_writer
from tests.support import jobs
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.random_images import make_random_image, save_random_image
from tests.support.small_models import make_volo_spec, save_random_checkpoint

# Saved before the fixture below replaces them.
REAL_MODEL_LOADER = options.load_requested_model
REAL_DETECTOR_LOADER = options.load_requested_detector
JOB_SETTINGS = JobSettings({"--crops": True}, {})


def detect_faces_by_pixel_sum(image):
    """Return 0, 1 or 2 faces, depending on the pixels."""
    faces = [[1, 2, 20, 21], [15, 16, 33, 36]]
    face_count = int(image.sum()) % 3
    return mj.Detections(faces[:face_count] or None)


@pytest.fixture(scope="module", autouse=True)
def use_loaded_model_and_short_timeouts(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "load_requested_model", lambda arguments: tiny_model)
        patch.setattr(options, "load_requested_detector", lambda _: detect_faces_by_pixel_sum)
        patch.setattr(lock, "RENEWAL_INTERVAL_SECONDS", 0.05)
        yield


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def list_argument(tmp_path_factory):
    """The argument "@LIST" for the files of `jobs.write_mixed_inputs`."""
    list_path = jobs.write_mixed_inputs(tmp_path_factory.mktemp("inputs"), image_count=30)
    return f"@{list_path}"


@pytest.fixture(scope="module")
def expected_rows(list_argument, tmp_path_factory):
    """The rows of an uninterrupted job on `list_argument`."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert run_job(list_argument, directory) == 1
    return jobs.read_rows(directory)


def run_job(source, directory, *arguments):
    """Run the command in this process, and return its exit status."""
    try:
        return run_command("predict", source, "--output-directory", directory, *arguments)
    except SystemExit as error:
        return error.code


def test_every_input_has_result_or_error_row(list_argument, expected_rows, tiny_model):
    directory = Path(list_argument.removeprefix("@")).parent
    error_rows = expected_rows.dropna(subset="error")
    assert error_rows["image"].tolist() == [f"{directory}/corrupt.jpg", f"{directory}/missing.jpg"]
    assert "is not an image" in error_rows["error"].iloc[0]
    # 30 images, 5 archive members, 3 pages and 2 failures.
    assert len(expected_rows.groupby(["image", "frame"], dropna=False)) == 30 + 5 + 3 + 2

    person_counts = set()
    estimator = mj.Estimator(tiny_model, detect_faces_by_pixel_sum)
    for result in estimator.predict(sorted(directory.glob("[0-9]*.jpg"))):
        rows = expected_rows[expected_rows["image"] == result.source]
        person_counts.add(len(result.people))
        assert len(rows) == max(len(result.people), 1)
        assert rows["person_index"].dropna().tolist() == list(range(len(result.people)))
        expected_ages = [person.age for person in result.people]
        assert rows["age"].dropna().tolist() == pytest.approx(expected_ages, abs=1e-3)
    assert person_counts == {0, 1, 2}


def test_parts_have_one_schema_and_rerun_writes_nothing(list_argument, tiny_model, capsys):
    assert run_job(list_argument, "job") == 1
    bytes_by_path = {path: path.read_bytes() for path in Path("job").glob("*.parquet")}
    first_schema, *other_schemas = map(pq.read_schema, bytes_by_path)
    assert other_schemas and all(schema == first_schema for schema in other_schemas)
    columns = list_columns(tiny_model.spec, has_frame_index=True, has_video=True, has_scores=True)
    assert set(first_schema.names) == {*columns, "person_index", "error"}
    assert run_job(list_argument, "job") == 0
    assert {path: path.read_bytes() for path in Path("job").glob("*.parquet")} == bytes_by_path
    assert "delete job/failed-*.parquet" in capsys.readouterr().err


def test_rerun_adds_new_inputs_and_retries_deleted_failures(tmp_path):
    save_random_image(Path("faces/a.jpg"))
    Path("faces/b.jpg").write_text("not an image")
    assert run_job("faces", "job", "--crops") == 1
    for name in ("b.jpg", "c.jpg"):
        save_random_image(Path("faces", name))
    (failed_part,) = Path("job").glob("failed-*.parquet")
    failed_part.unlink()
    assert run_job(tmp_path / "faces", "job", "--crops") == 0
    rows = jobs.read_rows("job")
    assert sorted(map(os.path.basename, rows["image"])) == ["a.jpg", "b.jpg", "c.jpg"]
    assert rows["age"].notna().all()


def test_relative_paths_resume_after_move_but_not_from_other_directory(monkeypatch, capsys):
    save_random_image(Path("old/faces/a.jpg"))
    with contextlib.chdir("old"):
        assert run_job("faces", "job", "--crops") == 0
    assert run_job("old/faces", "old/job", "--crops") == 1
    assert "relative to" in capsys.readouterr().err
    os.rename("old", "new")
    with contextlib.chdir("new"):
        assert run_job("faces", "job", "--crops") == 0
    assert len(jobs.read_rows("new/job")) == 1


@pytest.mark.slow
def test_video_has_row_for_every_frame():
    with open_video_writer(Path("clip.mp4")) as write_frame:
        for index in range(6):
            write_frame(Frame(make_random_image(str(index), 64, 64), index / 10))
    assert run_job("clip.mp4", "job") == 0
    frames = jobs.read_rows("job").drop_duplicates("frame")
    assert frames["time"].tolist() == [index / 10 for index in range(6)]


def test_box_file_job_resumes_and_rejects_changed_boxes(capsys):
    for name in "ab":
        save_random_image(Path(f"faces/{name}.jpg"))
    Path("boxes.csv").write_text("file,x,y,w,h\na.jpg,0,0,9,9\nb.jpg,0,0,9,9\na.jpg,20,20,9,9\n")
    for shard in ("0/2", "0/1"):
        assert run_job("faces", "job", "--boxes", "boxes.csv", "--shard", shard) == 0
    assert jobs.read_rows("job")["face_x0"].tolist() == [0, 20, 0]
    Path("boxes.csv").write_text("file,x,y,w,h\na.jpg,1,1,9,9\n")
    assert run_job("faces", "job", "--boxes", "boxes.csv") == 1
    assert "--boxes was boxes.csv (checksum" in capsys.readouterr().err


def test_shards_write_distinct_annotated_copies():
    paths = [save_random_image(Path(f"{index}/a.jpg")) for index in range(6)]
    for shard in ("0/2", "1/2"):
        arguments = (
            "--crops",
            "--draw",
            "annotated",
            "--output-directory",
            "job",
            "--shard",
            shard,
        )
        assert run_command("predict", *paths, *arguments) == 0
    assert len(os.listdir("annotated")) == 6


@pytest.mark.parametrize(
    ("arguments", "expected_difference"),
    [
        (["--crops"], "--crops was off, and is now on"),
        (["--rules", "annotations"], "--rules was detections, and is now annotations"),
        (["--trim"], "--trim was off, and is now on"),
    ],
)
def test_rerun_with_other_option_is_rejected(arguments, expected_difference, capsys):
    save_random_image(Path("a.jpg"))
    assert run_job("a.jpg", "job") == 0
    assert run_job("a.jpg", "job", "--shard", "1/2", *arguments) == 1
    assert expected_difference in capsys.readouterr().err
    assert run_job("a.jpg", "job", "--workers", 0) == 0


@pytest.mark.slow
def test_model_and_detector_are_compared_by_content(
    tiny_model_directory, yunet_path, monkeypatch, capsys
):
    monkeypatch.setattr(options, "load_requested_model", REAL_MODEL_LOADER)
    monkeypatch.setattr(options, "load_requested_detector", REAL_DETECTOR_LOADER)
    save_random_image(Path("a.jpg"))
    assert run_job("a.jpg", "job", "--model", tiny_model_directory, "--detector", yunet_path) == 0
    shutil.copytree(tiny_model_directory, "model")
    shutil.copy(yunet_path, "detector.onnx")
    arguments = ("a.jpg", "job", "--model", "model", "--detector", "detector.onnx")
    assert run_job(*arguments) == 0

    # Editing the producer name changes the file's checksum, and leaves it loadable.
    Path("detector.onnx").write_bytes(yunet_path.read_bytes().replace(b"pytorch", b"PyTorch"))
    shutil.rmtree("model")
    save_random_checkpoint(make_volo_spec(), "model", seed=1)
    assert run_job(*arguments, "--confidence", 0.5) == 1
    stderr = capsys.readouterr().err
    assert f"--model was {tiny_model_directory} (checksum" in stderr
    assert f"--detector was {yunet_path.name} (checksum" in stderr
    assert "--confidence was 0.7, and is now 0.5" in stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a.jpg", "."], "contains a.jpg, and is not the output of an earlier job"),
        (["a.jpg", "a.jpg"], "is a file"),
        (["a.jpg", "unknown://job"], "Cannot access unknown://job"),
        (["a.jpg", "job", "--draw", "job/annotated"], "is inside --output-directory"),
        (["a.jpg", "job", "--shard", "4/4"], "INDEX from 0 to COUNT - 1"),
        (["camera:0", "job"], "cannot resume"),
    ],
)
def test_invalid_job_is_rejected_without_writing(arguments, expected_message, capsys):
    save_random_image(Path("a.jpg"))
    assert run_job(*arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert os.listdir() == ["a.jpg"]


def test_corrupt_part_file_is_named_in_error(capsys):
    save_random_image(Path("a.jpg"))
    assert run_job("a.jpg", "job") == 0
    (part_path,) = Path("job").glob("*.parquet")
    part_path.write_bytes(part_path.read_bytes()[:50])
    assert run_job("a.jpg", "job") == 1
    assert f"{part_path} cannot be read" in capsys.readouterr().err


@pytest.fixture(params=["local", "bucket"])
def job_location(request, tmp_path):
    """A job's output directory: a local path, or the URL of an in-memory bucket."""
    return "job" if request.param == "local" else f"memory://{tmp_path.name}/job"


def test_job_resumes_with_other_shard_count(job_location, list_argument, expected_rows):
    for shard in ("1/3", "0/2", "1/2"):
        assert run_job(list_argument, job_location, "--shard", shard) in (0, 1)
    jobs.assert_same_rows(job_location, expected_rows)


def test_shard_that_overlaps_locked_shard_is_rejected(job_location):
    with JobDirectory(job_location, Shard(0, 2)).lock_shard(JOB_SETTINGS):
        for shard in (Shard(0, 2), Shard(2, 3), Shard()):
            with (
                pytest.raises(UserError, match=f"using shard 0/2 of .* process {os.getpid()}"),
                JobDirectory(job_location, shard).lock_shard(JOB_SETTINGS),
            ):
                pass
        with JobDirectory(job_location, Shard(1, 2)).lock_shard(JOB_SETTINGS):
            pass


def test_expired_lease_of_other_shard_count_is_revoked_once(job_location, caplog):
    # A lease is a lock file that its owner must keep renewing. This one's owner has crashed.
    file_system, path = fsspec.url_to_fs(f"{job_location}/_job/locks/00000-of-00002/.lease")
    file_system.makedirs(os.path.dirname(path))
    file_system.pipe_file(path, b"lost-node process 1 id 7")
    caplog.set_level("INFO", "mivolo_jax")
    for shard in (Shard(), Shard(), Shard(0, 2)):
        with JobDirectory(job_location, shard).lock_shard(JOB_SETTINGS):
            pass
    assert caplog.text.count("Waiting up to") == 1


def test_writer_that_lost_its_lease_commits_nothing(tiny_model, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL_SECONDS", 60)
    directory = JobDirectory("job", Shard())
    table = part_writer.make_job_schema(tiny_model.spec).empty_table()
    with directory.lock_shard(JOB_SETTINGS):
        Path("job/_job/locks/00000-of-00001/.lease").write_text("other-node process 1 id 0")
        with pytest.raises(UserError, match="Another run has acquired the lock"):
            directory.write_part(table, has_errors=False)
    assert not list(Path("job").glob("*.parquet"))


@given(st.text(min_size=1), st.integers(1, 9))
def test_each_path_is_in_exactly_one_shard(path, shard_count):
    shards = [Shard(shard_index, shard_count) for shard_index in range(shard_count)]
    assert sum(shard.contains_path(path) for shard in shards) == 1
    assert sum(shard.contains_archive(f"{path}-17.tar") for shard in shards) == 1


def test_shards_are_balanced_and_fixed_across_versions():
    shards = [parse_shard(f"{shard_index}/4") for shard_index in range(4)]
    paths = [f"people/{index}/face.jpg" for index in range(4000)]
    assert [sum(map(shard.contains_path, paths)) for shard in shards] == [964, 1006, 992, 1038]
    archives = [f"data/train-{index:06}.tar" for index in range(16)]
    assert [sum(map(shard.contains_archive, archives)) for shard in shards] == [4] * 4


@pytest.mark.parametrize(("archive_count", "expected_shard_count"), [(1, 2), (8, 1)])
def test_archives_are_split_between_shards_only_if_few(archive_count, expected_shard_count):
    members = [(f"{index}.jpg", jobs.encode_image("a")) for index in range(8)]
    archive_paths = [jobs.write_archive(f"{index}.tar", members) for index in range(archive_count)]
    Path("list.txt").write_text("\n".join(archive_paths))
    paths_per_shard = []
    for shard in ("0/2", "1/2"):
        arguments = ("--crops", "--shard", shard, "--output", "ages.parquet")
        assert run_command("predict", "@list.txt", *arguments) == 0
        paths_per_shard.append(pd.read_parquet("ages.parquet")["image"].tolist())
    expected_paths = [f"{archive}/{member}" for archive in archive_paths for member, _ in members]
    assert sorted(itertools.chain(*paths_per_shard)) == expected_paths
    shard_count_by_archive = collections.Counter()
    for paths in paths_per_shard:
        shard_count_by_archive.update({os.path.dirname(path) for path in paths})
    assert set(shard_count_by_archive.values()) == {expected_shard_count}


def make_step_variables(step_id=0, step_task_count=4, task_index=3):
    """Return the environment of an `srun` task, in an allocation of four tasks."""
    return {
        "SLURM_STEP_NODELIST": "node1",
        "SLURM_STEP_ID": step_id,
        "SLURM_NTASKS": 4,
        "SLURM_STEP_NUM_TASKS": step_task_count,
        "SLURM_PROCID": task_index,
    }


def make_array_variables(task_id, min_id, max_id, task_count):
    """Return the environment of one task of a job array."""
    return {
        "SLURM_ARRAY_TASK_ID": task_id,
        "SLURM_ARRAY_TASK_MIN": min_id,
        "SLURM_ARRAY_TASK_MAX": max_id,
        "SLURM_ARRAY_TASK_COUNT": task_count,
    }


def set_environment_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("variables", "expected_shard"),
    [
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, "0/1"),  # A batch script without srun.
        # The shell of `salloc`, which has a reserved step id.
        (make_step_variables(step_id=0xFFFFFFFA, step_task_count=1, task_index=0), "0/1"),
        (make_step_variables(), "3/4"),
        (make_array_variables(task_id=1, min_id=1, max_id=8, task_count=8), "0/8"),
        (make_array_variables(task_id=14, min_id=10, max_id=16, task_count=4), "2/4"),
        (make_array_variables(task_id=5, min_id=5, max_id=5, task_count=1), "0/1"),
        (
            make_step_variables()
            | make_array_variables(task_id=1, min_id=0, max_id=2, task_count=3),
            "7/12",
        ),
    ],
)
def test_shard_is_derived_from_slurm_variables(monkeypatch, variables, expected_shard):
    set_environment_variables(monkeypatch, variables)
    assert str(detect_slurm_shard()) == expected_shard


def test_job_array_with_unevenly_spaced_ids_is_rejected(monkeypatch):
    variables = make_array_variables(task_id=1, min_id=1, max_id=6, task_count=3)
    set_environment_variables(monkeypatch, variables)
    with pytest.raises(UserError, match="--array=0-2"):
        detect_slurm_shard()


def test_slurm_does_not_shard_single_output_file(monkeypatch):
    set_environment_variables(monkeypatch, make_step_variables())
    for index in range(8):
        save_random_image(Path(f"faces/{index}.jpg"))
    assert run_command("predict", "faces", "--crops", "--output", "ages.parquet") == 0
    assert len(pd.read_parquet("ages.parquet")) == 8


@contextlib.contextmanager
def call_before_outcome(outcome_index, function):
    """Call `function` just before a job writes its `outcome_index`-th result or failure, from 0."""
    write_outcome = part_writer.PartWriter.write_outcome
    outcome_counter = itertools.count()

    def call_and_write(writer, outcome):
        if next(outcome_counter) == outcome_index:
            function()
        write_outcome(writer, outcome)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part_writer.PartWriter, "write_outcome", call_and_write)
        yield


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_signal_commits_finished_inputs(list_argument, signal_number, expected_status):
    with call_before_outcome(6, lambda: signal.raise_signal(signal_number)):
        assert run_job(list_argument, "job", "--crops") == expected_status
    assert jobs.count_rows("job") == 6


def test_parts_are_committed_while_pipeline_is_blocked(list_argument, monkeypatch):
    def wait_for_commit():
        while jobs.count_rows("job") < 6:
            time.sleep(0.01)

    monkeypatch.setattr(part_writer, "FIRST_COMMIT_SECONDS", 0.01)
    with call_before_outcome(6, wait_for_commit):
        assert run_job(list_argument, "job", "--crops") == 1


def test_interrupted_run_with_output_file_suggests_output_directory(monkeypatch, capsys):
    def raise_interrupt(image):
        raise KeyboardInterrupt

    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: raise_interrupt)
    assert run_command("predict", save_random_image(Path("a.jpg")), "--output=a.csv") == 130
    stderr = capsys.readouterr().err
    assert "nothing was written to a.csv" in stderr
    assert "--output-directory" in stderr
    assert os.listdir() == ["a.jpg"]


def raise_disk_full(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_full_disk_is_reported_and_job_resumes(list_argument, expected_rows, capsys):
    run_job(list_argument, "job", "--shard", "0/2")
    row_count = jobs.count_rows("job")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert run_job(list_argument, "job") == 1
    assert "Cannot write to job: No space left on device" in capsys.readouterr().err
    assert len(jobs.read_rows("job")) == row_count
    run_job(list_argument, "job")
    jobs.assert_same_rows("job", expected_rows)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    # Each interruption is (shard count, shard index, outcome index, whether the disk is full).
    interruptions=st.lists(
        st.tuples(st.integers(1, 3), st.integers(0, 2), st.integers(0, 15), st.booleans()),
        min_size=1,
        max_size=4,
    ),
    final_shard_count=st.integers(1, 3),
)
def test_any_interruptions_give_rows_of_uninterrupted_run(
    list_argument, expected_rows, interruptions, final_shard_count
):
    with tempfile.TemporaryDirectory() as directory:
        for shard_count, shard_index, outcome_index, is_disk_full in interruptions:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(part_writer, "_MAX_PART_ROWS", 3)
                patch.setattr(part_writer, "_MAX_QUEUED_FILES", 2)
                patch.setattr(part_writer, "POLL_SECONDS", 0.001)
                if is_disk_full:
                    interrupt = functools.partial(patch.setattr, os, "fsync", raise_disk_full)
                else:
                    interrupt = functools.partial(signal.raise_signal, signal.SIGTERM)
                with call_before_outcome(outcome_index, interrupt):
                    run_job(
                        list_argument,
                        directory,
                        "--shard",
                        f"{shard_index % shard_count}/{shard_count}",
                    )
        for shard_index in range(final_shard_count):
            run_job(list_argument, directory, "--shard", f"{shard_index}/{final_shard_count}")
        jobs.assert_same_rows(directory, expected_rows)


@pytest.mark.slow
def test_processes_killed_at_random_points_give_rows_of_uninterrupted_run(
    tmp_path, tiny_model_directory, monkeypatch
):
    source = f"@{jobs.write_mixed_inputs(tmp_path / 'inputs', 200)}"
    arguments = ("--crops", "--model", tiny_model_directory)
    assert run_job(source, "uninterrupted", *arguments) == 1
    rng = random.Random(0)
    for shard_count in (2, 1, 2):
        processes = []
        for shard_index in range(shard_count):
            # The first shard is killed, and the second is terminated.
            signal_number = (signal.SIGKILL, signal.SIGTERM)[shard_index]
            monkeypatch.setenv("STOP_SIGNAL", str(int(signal_number)))
            monkeypatch.setenv("STOP_AFTER", str(rng.randrange(15, 35)))
            job_options = (
                "--output-directory",
                tmp_path / "job",
                "--shard",
                f"{shard_index}/{shard_count}",
            )
            command = ("-m", "tests.support.jobs", "predict", source, *arguments, *job_options)
            processes.append(start_python(*command))
        for process, expected_status in zip(processes, (-signal.SIGKILL, 143), strict=False):
            wait_for_exit(process, expected_status)
    assert 0 < jobs.count_rows("job") < 200
    for shard_index in range(3):
        run_job(source, "job", *arguments, "--shard", f"{shard_index}/3")
    jobs.assert_same_rows("job", jobs.read_rows("uninterrupted"))


def test_person_index_is_an_integer_column(tiny_model):
    schema = part_writer.make_job_schema(tiny_model.spec)
    assert schema.field("person_index").type == "int64"
