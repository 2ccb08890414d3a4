"""A later write removes a killed writer's staging directory, and never a running writer's.

`write_atomically` writes into a staging directory, `.partial-MACHINE_ID-SUFFIX`, which it locks.
"""

import errno
import fcntl
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mivolo_jax import staging
from mivolo_jax.files import write_atomically, write_text
from tests.support.commands import start_python, wait_for_exit

_WRITER_SCRIPT = """
import sys
from mivolo_jax.files import write_atomically

with write_atomically(sys.argv[1]) as path:
    path.write_text("complete")
    print("writing", flush=True)
    sys.stdin.read()
"""
TWO_DAYS_SECONDS = 48 * 3600


def start_writer(path):
    """Start a process that stays inside `write_atomically(path)` until its input is closed."""
    process = start_python("-c", _WRITER_SCRIPT, path, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "writing\n"
    return process


def backdate_tree(directory):
    """Set the modification times in `directory` to two days ago."""
    for path in [directory, *directory.rglob("*")]:
        os.utime(path, (time.time() - TWO_DAYS_SECONDS,) * 2)


def test_later_write_removes_only_directory_of_killed_writer(tmp_path):
    live_writer, killed_writer = (start_writer(tmp_path / name) for name in ("live", "killed"))
    killed_writer.kill()
    killed_writer.communicate()
    backdate_tree(tmp_path)
    assert len(os.listdir(tmp_path)) == 2
    write_text(tmp_path / "later", "")
    assert [path.name for path in tmp_path.glob(".partial-*/[!.]*")] == ["live"]
    wait_for_exit(live_writer)
    assert sorted(os.listdir(tmp_path)) == ["later", "live"]
    assert (tmp_path / "live").read_text() == "complete"


def test_directory_of_writer_killed_before_locking_is_removed(tmp_path):
    (tmp_path / f".partial-{staging._get_machine_id()}-abcd1234").mkdir()
    write_text(tmp_path / "later", "")
    assert os.listdir(tmp_path) == ["later"]


def test_directory_from_other_machine_is_removed_only_after_timeout(tmp_path):
    directory = tmp_path / ".partial-0123456789ab-abcd1234"
    (directory / "checkpoint").mkdir(parents=True)
    backdate_tree(directory)
    (directory / "checkpoint/weights").write_text("")  # activity shows that a writer is running
    write_text(tmp_path / "later", "")
    assert (directory / "checkpoint/weights").exists()
    backdate_tree(directory)
    write_text(tmp_path / "later", "")
    assert os.listdir(tmp_path) == ["later"]


def test_unrelated_directories_and_link_targets_are_preserved(tmp_path):
    notes_path = tmp_path / ".partial-whatever/notes.txt"
    notes_path.parent.mkdir()
    notes_path.write_text("")
    (tmp_path / f".partial-{staging._get_machine_id()}-abcd1234").symlink_to(notes_path.parent)
    backdate_tree(notes_path.parent)
    write_text(tmp_path / "later", "")
    assert os.listdir(notes_path.parent) == ["notes.txt"]


def test_live_directory_is_preserved_on_file_system_without_locks(tmp_path, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with write_atomically(tmp_path / "first") as temporary_path:
        temporary_path.write_text("")
        write_text(tmp_path / "second", "")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


@pytest.mark.parametrize(("module", "function_name"), [(os, "open"), (fcntl, "flock")])
def test_writer_retries_if_cleanup_precedes_its_lock(tmp_path, monkeypatch, module, function_name):
    original_function = getattr(module, function_name)

    def write_then_call(*arguments):
        # The second write's cleanup removes the first write's directory, which is not yet locked.
        monkeypatch.undo()
        write_text(tmp_path / "second", "")
        return original_function(*arguments)

    monkeypatch.setattr(module, function_name, write_then_call)
    write_text(tmp_path / "first", "")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_concurrent_writers_lose_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SCANNED_ENTRIES_PER_WRITE", 10**6)  # scans at every write
    names = [str(index) for index in range(200)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda name: write_text(tmp_path / name, name), names))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        name: name for name in names
    }


def test_scanned_entry_count_is_linear_in_write_count(tmp_path, monkeypatch):
    entry_counts = []
    remove_directories = staging._remove_abandoned_directories

    def record_scan(parent):
        entry_counts.append(remove_directories(parent))
        return entry_counts[-1]

    monkeypatch.setattr(staging, "_remove_abandoned_directories", record_scan)
    monkeypatch.setattr(staging, "_SCANNED_ENTRIES_PER_WRITE", 4)
    for index in range(200):
        write_text(tmp_path / str(index), "")
    assert max(entry_counts) > 100
    assert sum(entry_counts) < 6 * 200
