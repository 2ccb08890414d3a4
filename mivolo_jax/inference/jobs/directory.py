"""The --output-directory of `mivolo predict`, on a local disk or in a bucket.

A job is all runs that share this directory. Each run processes one `Shard` of the inputs,
INDEX-of-COUNT, and writes its results as Parquet files, which are called parts.

    part-INDEX-of-COUNT-NUMBER.parquet      the rows of complete input files
    failed-INDEX-of-COUNT-NUMBER.parquet    the same, for the files that have an error row
    _job/settings-CHECKSUM.json
    _job/locks/INDEX-of-COUNT/

The parts are the only record of progress, so progress and output agree even after a crash. Parquet
readers ignore names that start with "_" or ".".
"""

import contextlib
import io
import json
import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from mivolo_jax import integrity
from mivolo_jax.checkpoint.lock import DirectoryLock
from mivolo_jax.checkpoint.paths import is_remote
from mivolo_jax.errors import UserError
from mivolo_jax.files import unescape_surrogates, write_atomically
from mivolo_jax.inference.batching import prefetch_map
from mivolo_jax.inference.io.file_systems import get_file_system
from mivolo_jax.inference.io.parquet import write_tables
from mivolo_jax.inference.io.path_set import PathSet, normalize_path
from mivolo_jax.inference.jobs.settings import JobSettings
from mivolo_jax.inference.jobs.shards import Shard

_STATE_DIRECTORY = "_job"
_LOCKS_DIRECTORY = f"{_STATE_DIRECTORY}/locks"
_PART_PATTERN = re.compile(r"(?:part|failed)-(?P<shard>\d+-of-\d+)-(?P<number>\d+)\.parquet")
_LOCK_PATTERN = re.compile(r"(\d+)-of-(\d+)")
_READER_THREAD_COUNT = 4
_MAX_CONCURRENT_LOCK_CHECKS = 256  # Each check can sleep until its lock's lease expires.


class JobDirectory:
    """One shard's access to an output directory.

    Args:
        location: A local path or a URL.
        shard: The shard whose parts this object writes.
    """

    def __init__(self, location: str, shard: Shard) -> None:
        self.location = location
        self._shard = shard
        self._file_system, self._path = get_file_system(location)
        self._is_local = isinstance(self._file_system, LocalFileSystem)
        self._lock = self._make_lock(shard)
        self._original_working_directory = os.getcwd()
        self._next_part_number = 0

    @contextlib.contextmanager
    def lock_shard(self, settings: JobSettings) -> Iterator[None]:
        """Become the only writer of the shard's inputs for the duration of the block.

        Raises:
            UserError: If the directory has unrelated files or different `settings`, or if a running
                process writes the same shard or uses a different shard count.
        """
        self._check_no_unrelated_files()
        has_stored_settings = self._check_settings(settings)
        with contextlib.closing(self._lock.acquire()):
            self._check_other_shard_counts()
            if not has_stored_settings:
                self._store_settings(settings)
            yield

    def read_finished_paths(self) -> PathSet:
        """Return the files that have rows in the parts of any shard. Call it with the lock held."""
        matches = list(filter(None, map(_PART_PATTERN.fullmatch, self._list_names())))
        shard_name = _format_shard(self._shard)
        part_numbers = [int(match["number"]) for match in matches if match["shard"] == shard_name]
        self._next_part_number = max(part_numbers, default=-1) + 1
        finished_paths = PathSet()
        part_names = [match.string for match in matches]
        for column in prefetch_map(
            self._read_image_column,
            part_names,
            _READER_THREAD_COUNT,
            prefetch_depth=_READER_THREAD_COUNT,
        ):
            paths = column.to_pylist()
            if paths:
                self._check_working_directory(paths[0])
            for path in paths:
                # A path's bytes that are not valid UTF-8 were written as backslash escapes.
                finished_paths.add_if_new(unescape_surrogates(path) if "\\" in path else path)
        return finished_paths

    def has_failed_parts(self) -> bool:
        """Return whether any shard has committed an error row."""
        return any(name.startswith("failed-") for name in self._list_names())

    def write_part(self, table: pa.Table, has_errors: bool) -> None:
        """Atomically add the rows in `table` as a part, named "failed-..." if it `has_errors`."""
        content = io.BytesIO()
        write_tables(content, [table], table.schema)
        self._lock.check_ownership(refresh=True)
        prefix = "failed" if has_errors else "part"
        name = f"{prefix}-{_format_shard(self._shard)}-{self._next_part_number:06}.parquet"
        self._write_file(name, content.getvalue())
        self._next_part_number += 1

    def _read_image_column(self, name: str) -> pa.ChunkedArray:
        try:
            with self._file_system.open(f"{self._path}/{name}", "rb") as file:
                table = pq.ParquetFile(file).read(["image"], use_threads=False)
            return table["image"]
        except (pa.ArrowException, KeyError, OSError) as error:
            raise UserError(
                f"{posixpath.join(self.location, name)} cannot be read ({error}). If it is "
                "corrupt, delete it; the same command then processes its inputs again."
            ) from error

    def _check_working_directory(self, stored_path: str) -> None:
        """Raise `UserError` if `stored_path` is relative, and now names another file.

        A different working directory is allowed if the inputs were moved there.
        """
        if os.path.isabs(stored_path) or is_remote(stored_path):
            return
        # The path up to its first named component, such as "../images" for "../images/a/b.jpg".
        top_level_path = re.sub(r"^((?:\.\./)*[^/]+).*", r"\1", normalize_path(stored_path))
        original_path = os.path.join(self._original_working_directory, top_level_path)
        if os.path.exists(original_path) and not (
            os.path.exists(top_level_path) and os.path.samefile(original_path, top_level_path)
        ):
            raise UserError(
                f"{self.location} has paths such as {stored_path}, which are relative to "
                f"{self._original_working_directory}, but the working directory is {os.getcwd()}. "
                "Run the command there to resume, or choose another --output-directory."
            )

    def _check_no_unrelated_files(self) -> None:
        if self._file_system.isfile(self._path):
            raise UserError(f"--output-directory {self.location} is a file. Choose another path.")
        # List the files before the settings. A concurrent shard writes its settings before its
        # first part, so in this order its parts never appear without settings.
        names = [name for name in self._list_names() if not name.startswith(("_", "."))]
        if names and not self._list_settings_files():
            raise UserError(
                f"--output-directory {self.location} contains {names[0]}, and is not the output of "
                "an earlier job. Choose a new or empty directory."
            )

    def _check_settings(self, settings: JobSettings) -> bool:
        """Return whether settings are stored. Raise `UserError` if they differ from `settings`."""
        names = self._list_settings_files()
        for name in names:
            try:
                stored_json = json.loads(self._file_system.cat_file(f"{self._path}/{name}"))
                stored_settings = JobSettings(
                    dict(stored_json["values"]), dict(stored_json["file_names"])
                )
                self._original_working_directory = stored_json["working_directory"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{posixpath.join(self.location, name)} is corrupt ({error!r}). Restore it, or "
                    "choose another --output-directory."
                ) from error
            if differences := settings.list_differences(stored_settings):
                raise UserError(
                    f"{self.location} contains a job with other settings: "
                    f"{'; '.join(differences)}. Restore them to resume, or choose another "
                    "--output-directory."
                )
        return bool(names)

    def _store_settings(self, settings: JobSettings) -> None:
        # Shards that start concurrently with different settings write different files, so the later
        # one detects the conflict. This avoids exclusive creation, which varies by file system.
        checksum = integrity.compute_json_checksum(settings.values)
        name = f"{_STATE_DIRECTORY}/settings-{checksum:08x}.json"
        content = settings._asdict() | {"working_directory": os.getcwd()}
        self._write_file(name, json.dumps(content, indent=2).encode())
        try:
            self._check_settings(settings)
        except UserError:
            self._file_system.rm_file(f"{self._path}/{name}")
            raise

    def _check_other_shard_counts(self) -> None:
        """Raise `UserError` if a running process uses another shard count."""
        matches = filter(None, map(_LOCK_PATTERN.fullmatch, self._list_names(_LOCKS_DIRECTORY)))
        shards = [Shard(int(match[1]), int(match[2])) for match in matches]
        locks = [self._make_lock(shard) for shard in shards if shard.count != self._shard.count]
        with ThreadPoolExecutor(_MAX_CONCURRENT_LOCK_CHECKS) as pool:
            list(pool.map(DirectoryLock.check_released, locks))

    def _make_lock(self, shard: Shard) -> DirectoryLock:
        root = self._path if self._is_local else self.location
        return DirectoryLock(
            posixpath.join(root, _LOCKS_DIRECTORY, _format_shard(shard)),
            description=f"shard {shard} of {self.location}",
            hint="Stop it or wait for it. Concurrent runs need different --shard indices of the "
            "same count.",
        )

    def _list_settings_files(self) -> list[str]:
        names = self._list_names(_STATE_DIRECTORY)
        return [f"{_STATE_DIRECTORY}/{name}" for name in names if name.startswith("settings-")]

    def _list_names(self, subdirectory: str = "") -> list[str]:
        directory = posixpath.join(self._path, subdirectory).rstrip("/")
        try:
            # fsspec would also stat each entry, which fails if another shard has just renamed it.
            if self._is_local:
                return sorted(os.listdir(directory))
            paths = [path.rstrip("/") for path in self._file_system.ls(directory, detail=False)]
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path) for path in paths if path != directory)

    def _write_file(self, name: str, content: bytes) -> None:
        path = f"{self._path}/{name}"
        if not self._is_local:  # A write to an object store is already atomic.
            self._file_system.pipe_file(path, content)
            return
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a node's crash can leave a renamed but empty file.


def _format_shard(shard: Shard) -> str:
    return f"{shard.index:05}-of-{shard.count:05}"
