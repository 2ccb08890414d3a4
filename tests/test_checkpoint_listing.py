"""Distinguishes committed from uncommitted checkpoints, in a local directory and in a bucket."""

import asyncio
import os

import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

from mivolo_jax.checkpoint import runs
from mivolo_jax.errors import UserError


class InMemoryBuckets(MemoryFileSystem):
    """Replaces gcsfs. Like gcsfs, it lists paths without their scheme."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store = {}
        self.pseudo_dirs = [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("gs://"))


def write_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("")


def list_checkpoint_entries(run_directory):
    return {path.name for path in (run_directory / "checkpoints").iterdir()}


@pytest.fixture(params=["local", "bucket"])
def run_directory(request, tmp_path, monkeypatch):
    """A run with the committed steps 2 and 10, an interrupted save of step 12, and user files."""
    if request.param == "local":
        directory = epath.Path(tmp_path / "run")
        uncommitted_name = "12.orbax-checkpoint-tmp"  # renamed on commit
    else:
        file_system = InMemoryBuckets()
        monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: file_system)
        monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
        directory = epath.Path("gs://bucket/run")
        uncommitted_name = "12"  # receives commit_success.txt on commit
    for step in (2, 10):
        write_file(directory / f"checkpoints/{step}/commit_success.txt")
    write_file(directory / f"checkpoints/{uncommitted_name}/variables/_METADATA")
    write_file(directory / "checkpoints/backup_12/notes.txt")
    write_file(directory / "checkpoints/notes.txt")
    return directory


def test_listing_returns_committed_steps_and_modifies_nothing(run_directory):
    original_entries = list_checkpoint_entries(run_directory)
    assert runs.list_finished_steps(run_directory) == [2, 10]
    assert runs.find_checkpoint(run_directory) == run_directory / "checkpoints/10"
    assert list_checkpoint_entries(run_directory) == original_entries


def test_cleanup_removes_only_uncommitted_steps(run_directory):
    runs.remove_unfinished_checkpoints(run_directory)
    assert list_checkpoint_entries(run_directory) == {"2", "10", "backup_12", "notes.txt"}


def test_listing_and_cleanup_do_not_create_missing_run(run_directory):
    missing_directory = run_directory.parent / "missing"
    assert runs.list_finished_steps(missing_directory) == []
    runs.remove_unfinished_checkpoints(missing_directory)
    assert not missing_directory.exists()


def test_listing_works_inside_running_event_loop(run_directory):
    async def list_steps():  # as in a notebook
        return runs.list_finished_steps(run_directory)

    assert asyncio.run(list_steps()) == [2, 10]


def test_invalid_best_file_is_named_in_error(run_directory):
    (run_directory / "best.json").write_text('{"step": 2}')
    with pytest.raises(UserError, match=r"best\.json is corrupt"):
        runs.read_best_checkpoint(run_directory)
