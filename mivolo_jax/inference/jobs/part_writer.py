"""Writing the results of `mivolo predict --output-directory`, periodically and on a stop signal.

An outcome is an input's result or failure. A commit atomically writes the rows of the finished
input files as a new part, which is one Parquet file in the output directory.
"""

import collections
import contextlib
import logging
import queue
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.inputs import InputFailure
from mivolo_jax.inference.io.parquet import make_schema, make_table
from mivolo_jax.inference.io.path_set import normalize_path
from mivolo_jax.inference.io.rows import build_records, flatten_record, list_columns
from mivolo_jax.inference.jobs.directory import JobDirectory
from mivolo_jax.inference.outcomes import Outcome
from mivolo_jax.signals import handle_stop_signals
from mivolo_jax.spec import Spec

log = logging.getLogger(__name__)

# The interval between commits starts short, so that write errors are found early, and then doubles.
FIRST_COMMIT_SECONDS = 2.0
MAX_COMMIT_SECONDS = 30.0
POLL_SECONDS = 0.25
_MAX_PART_ROWS = 50_000
_MAX_QUEUED_FILES = 20_000

_Rows = list[dict[str, Any]]


def make_job_schema(spec: Spec) -> pa.Schema:
    """Return the parts' schema: the columns for any input type, "person_index" and "error"."""
    columns = list_columns(spec, has_frame_index=True, has_video=True, has_scores=True)
    for name in ("person_index", "error"):
        if name in columns:
            raise UserError(
                f"The model has an output named {name!r}, which is also a column that "
                "--output-directory adds. Use --output instead."
            )
    image_column, *other_columns = columns
    return make_schema([image_column, "person_index", *other_columns, "error"], spec)


class PartWriter:
    """Converts outcomes to rows, and commits all rows of an input file in the same part.

    Commits run in a background thread, so they continue while the main thread waits for input.

    Args:
        directory: The locked output directory.
        schema: The result of `make_job_schema`.

    Attributes:
        committed_file_count: The number of input files that this object has committed.
    """

    def __init__(self, directory: JobDirectory, schema: pa.Schema) -> None:
        self.committed_file_count = 0
        self._directory = directory
        self._schema = schema
        self._current_file_rows: _Rows = []
        # The main thread takes no lock, because a signal can interrupt it anywhere. `deque.append`
        # is atomic, and `SimpleQueue.put` is reentrant.
        self._queued_file_rows: collections.deque[_Rows] = collections.deque()
        self._stop_requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._interruption: BaseException | None = None
        self._commit_error: Exception | None = None
        self._is_closing = False

    @contextlib.contextmanager
    def run_committer(self) -> Iterator[None]:
        """Commit periodically during the block, and once more when it ends for any reason.

        Raises:
            SystemExit: With status 143 after SIGTERM.
            KeyboardInterrupt: After SIGINT.
            UserError: If a part cannot be written.
        """
        committer = threading.Thread(target=self._commit_until_stopped)
        with handle_stop_signals(self._handle_stop_signal):
            committer.start()
            try:
                yield
            finally:
                self._is_closing = True  # A signal must no longer interrupt the last commit.
                self._stop_requests.put(True)
                committer.join()
                if self._commit_error:
                    raise self._commit_error
                if self._interruption:
                    log.warning(
                        "Stopped and saved %s inputs to %s. Run the same command to resume.",
                        f"{self.committed_file_count:,}",
                        self._directory.location,
                    )
                    raise self._interruption

    def write_outcome(self, outcome: Outcome) -> None:
        """Add a row per person in `outcome`, or one row if it has no people or is a failure."""
        input_file = outcome.input
        if self._current_file_rows:
            previous_source = self._current_file_rows[0]["image"]
            if normalize_path(input_file.source) != normalize_path(previous_source):
                self.finish_input()
        self._current_file_rows += _build_rows(outcome)
        # A multi-page file or a video can have further outcomes. So can an image in a box file,
        # which can list it several times with different thermal images.
        is_from_box_file = input_file.people is not None
        if input_file.frame is None and not (input_file.is_video or is_from_box_file):
            self.finish_input()

    def finish_input(self) -> None:
        """Queue the rows of the current file for the next commit. Wait if the queue is full."""
        if self._current_file_rows:
            self._queued_file_rows.append(self._current_file_rows)
            self._current_file_rows = []
        self._raise_if_stopped()
        while len(self._queued_file_rows) > _MAX_QUEUED_FILES:
            time.sleep(POLL_SECONDS)
            self._raise_if_stopped()

    def _handle_stop_signal(self, signal_number: int) -> None:
        is_sigint = signal_number == signal.SIGINT
        self._interruption = KeyboardInterrupt() if is_sigint else SystemExit(128 + signal_number)
        self._stop_requests.put(True)  # Commit now, before the pipeline has shut down.
        if not self._is_closing:
            raise self._interruption

    def _raise_if_stopped(self) -> None:
        # If the signal handler ran inside a finalizer, Python ignored the exception that it raised.
        if self._interruption:
            raise self._interruption
        if self._commit_error:
            raise self._commit_error

    def _commit_until_stopped(self) -> None:
        interval_seconds = FIRST_COMMIT_SECONDS
        is_stopped = False
        try:
            while not is_stopped:
                is_stopped = self._collect_and_commit(time.monotonic() + interval_seconds)
                interval_seconds = min(2 * interval_seconds, MAX_COMMIT_SECONDS)
        except OSError as error:
            self._commit_error = UserError(
                f"Cannot write to {self._directory.location}: {error.strerror or error}. The "
                "existing parts are intact. Fix the cause, and run the same command to resume."
            )
            self._commit_error.__cause__ = error
        except Exception as error:  # Re-raised in the main thread.
            self._commit_error = error

    def _collect_and_commit(self, deadline: float) -> bool:
        """Collect rows until `deadline`, commit them, and return whether a stop was requested."""
        # Files that have an error row go to a separate part, so the key is `has_errors`.
        tables_by_status: dict[bool, list[pa.Table]] = {False: [], True: []}
        file_count = row_count = 0
        is_stopped = False
        while True:
            with contextlib.suppress(queue.Empty):
                is_stopped = self._stop_requests.get(timeout=POLL_SECONDS)
            rows_by_status: dict[bool, _Rows] = {False: [], True: []}
            for _ in range(len(self._queued_file_rows)):
                file_rows = self._queued_file_rows.popleft()
                has_errors = any("error" in row for row in file_rows)
                rows_by_status[has_errors] += file_rows
                file_count += 1
                row_count += len(file_rows)
            for has_errors, new_rows in rows_by_status.items():
                if new_rows:
                    tables_by_status[has_errors].append(make_table(new_rows, self._schema))
            is_due = row_count > 0 and time.monotonic() >= deadline
            if is_stopped or is_due or row_count >= _MAX_PART_ROWS:
                break
        for has_errors, tables in tables_by_status.items():
            if tables:
                self._directory.write_part(pa.concat_tables(tables), has_errors)
        self.committed_file_count += file_count
        return is_stopped


def _build_rows(outcome: Outcome) -> _Rows:
    if isinstance(outcome, InputFailure):
        input_file = outcome.input
        return [{"image": input_file.source, "frame": input_file.frame, "error": outcome.message}]
    result = outcome.result
    if not result.people:
        seconds = None if result.time is None else round(result.time, 3)
        return [{"image": result.source, "frame": result.frame, "time": seconds}]
    rows = [flatten_record(record) for record in build_records(result)]
    for index, row in enumerate(rows):
        row["person_index"] = index
    return rows
