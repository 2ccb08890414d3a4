"""A run's log files: metrics.jsonl, TensorBoard events, skipped.csv and two diagnostic images."""

import contextlib
import csv
import io
import json
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from mivolo_jax import plots
from mivolo_jax.checkpoint.paths import is_remote, resolve_path
from mivolo_jax.data.records import (
    NO_CROP_REASON,
    UNREADABLE_IMAGE_REASON,
    SkippedRow,
    write_skipped,
)
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, unescape_cell, write_text
from mivolo_jax.vision.images import write_image

METRICS_FILE = "metrics.jsonl"
_SKIPPED_FILE = "skipped.csv"
_PREVIEW_EXAMPLE_COUNT = 32
_PREVIEW_COLUMN_COUNT = 8
_PREVIEW_BORDER_PIXELS = 2


def read_metric_rows(run_directory: PathLike) -> list[dict[str, Any]]:
    """Return the complete rows of metrics.jsonl in `run_directory`, or [] if it has no such file.

    Raises:
        UserError: If a line is not a JSON object with an integer `step`.
    """
    path = resolve_path(run_directory) / METRICS_FILE
    content = path.read_bytes() if path.exists() else b""
    rows = []
    # If the writer was killed, the text after the last newline is a truncated row.
    for line_number, line in enumerate(content.split(b"\n")[:-1], 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
            raise UserError(
                f"{path}, line {line_number}: expected a JSON object with an integer 'step'. "
                "Restore the file, or delete that line."
            )
        rows.append(row)
    return rows


class RunLog:
    """Writes the log files. Only host 0 creates one. A failed write raises `UserError`.

    Args:
        run_directory: A local or remote directory. For a remote one, the files are written to a
            temporary directory and copied by `upload_files`.
        start_step: The step of the checkpoint that the run resumes from, or 0. Logged rows after it
            are discarded, since those steps are repeated.
    """

    def __init__(self, run_directory: PathLike, start_step: int) -> None:
        self._run_directory = resolve_path(run_directory)
        self._staging_directory = (
            tempfile.TemporaryDirectory() if is_remote(run_directory) else None
        )
        if self._staging_directory:
            self._local_directory = Path(self._staging_directory.name)
        else:
            self._local_directory = Path(self._run_directory)
        first_new_step = start_step + 1 if start_step else 0
        self._metric_rows = [
            row for row in read_metric_rows(run_directory) if row["step"] < first_new_step
        ]
        skipped_rows = csv.reader(io.StringIO(self._read_existing_file(_SKIPPED_FILE)))
        self._skipped_rows = {
            SkippedRow(unescape_cell(image), int(line), reason)
            for image, line, reason in skipped_rows
            if reason in (UNREADABLE_IMAGE_REASON, NO_CROP_REASON)
        }
        with self._translate_write_errors():
            self._rewrite_metrics()
            # tensorboardX's SummaryWriter writes from a thread, and hangs if that thread fails.
            event_directory = self._local_directory / "tensorboard"
            event_directory.mkdir(exist_ok=True)
            file_name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
            self._event_writer = RecordWriter(str(event_directory / file_name))
            self._write_event(file_version="brain.Event:2")
            # A START event makes TensorBoard discard earlier events from this step onwards.
            self._write_event(step=first_new_step, session_log=SessionLog(status=SessionLog.START))

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a row of `metrics`, or merge them into the last row if it has the same `step`."""
        with self._translate_write_errors():
            if self._metric_rows and self._metric_rows[-1]["step"] == step:
                self._metric_rows[-1] |= metrics
                self._rewrite_metrics()
            else:
                self._metric_rows.append({"step": step, **metrics})
                with (self._local_directory / METRICS_FILE).open("a") as file:
                    file.write(json.dumps(self._metric_rows[-1]) + "\n")
            for name, value in metrics.items():
                self._write_event(step=step, summary=scalar(name, value))
            self._event_writer.flush()

    def add_skipped_rows(self, rows: Iterable[SkippedRow]) -> None:
        """Add to skipped.csv those `rows` that it does not list yet."""
        if new_rows := set(rows) - self._skipped_rows:
            self._skipped_rows |= new_rows
            with self._translate_write_errors():
                sorted_rows = sorted(self._skipped_rows, key=lambda row: (row.line, row.image))
                write_skipped(self._local_directory / _SKIPPED_FILE, sorted_rows)

    def write_batch_preview(self, views: Sequence[np.ndarray]) -> None:
        """Write first_batch.png: a grid of examples, each with its views stacked vertically.

        Args:
            views: One uint8 array [batch, size, size, 3] per model input, such as face and body.
        """
        tiles = np.concatenate([view[:_PREVIEW_EXAMPLE_COUNT] for view in views], 1)
        empty_tile_count = -len(tiles) % _PREVIEW_COLUMN_COUNT
        border = (_PREVIEW_BORDER_PIXELS, _PREVIEW_BORDER_PIXELS)
        tiles = np.pad(tiles, [(0, empty_tile_count), border, border, (0, 0)], constant_values=255)
        row_count = len(tiles) // _PREVIEW_COLUMN_COUNT
        rows = [np.concatenate(row, 1) for row in np.split(tiles, row_count)]
        with self._translate_write_errors():
            write_image(self._local_directory / "first_batch.png", np.concatenate(rows))

    def plot_curves(self) -> None:
        """Write curves.png, with one panel per metric."""
        if figure := plots.plot_curves({"": self._metric_rows}):
            with self._translate_write_errors():
                plots.save_figure(self._local_directory / "curves.png", figure)

    def upload_files(self) -> None:
        """Copy the log files to the run directory if it is remote."""
        if not self._staging_directory:
            return
        with self._translate_write_errors():
            for path in filter(Path.is_file, self._local_directory.rglob("*")):
                destination = self._run_directory / path.relative_to(self._local_directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_bytes(path.read_bytes())

    def close(self) -> None:
        """Close the event file, and delete the temporary directory without uploading it."""
        with contextlib.suppress(OSError):  # a failed write has already been reported
            self._event_writer.close()
        if self._staging_directory:
            self._staging_directory.cleanup()

    def _read_existing_file(self, name: str) -> str:
        path = self._run_directory / name
        return path.read_text() if path.exists() else ""

    def _rewrite_metrics(self) -> None:
        text = "".join(json.dumps(row) + "\n" for row in self._metric_rows)
        write_text(self._local_directory / METRICS_FILE, text)

    def _write_event(self, **fields: Any) -> None:
        self._event_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The logs in {self._local_directory} cannot be written: {error}."
            ) from error
