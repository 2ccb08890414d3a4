"""Writing the records of `mivolo predict`, one per person, as JSON Lines, CSV or Parquet."""

import contextlib
import csv
import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from mivolo_jax.checkpoint.paths import is_remote
from mivolo_jax.errors import UserError
from mivolo_jax.files import escape_cell, write_atomically
from mivolo_jax.inference.io.rows import flatten_record
from mivolo_jax.spec import Spec

RecordWriter = Callable[[Mapping[str, Any]], None]

_Rows = list[dict[str, Any]]
_ROWS_PER_BATCH = 8192  # Also the size of a Parquet row group.


def parse_record_path(text: str | None) -> Path | None:
    """Return `text`, the value of --output, as a path that `open_record_writer` supports."""
    if text is None:
        return None
    if is_remote(text):
        raise UserError(
            f"--output must be a local file, not {text}. For a bucket, pass --output-directory."
        )
    path = Path(text)
    if path.suffix.lower() not in (".jsonl", ".csv", ".parquet") or path.is_dir():
        raise UserError(f"--output must be a file ending in .jsonl, .csv or .parquet, not {path}.")
    return path


@contextlib.contextmanager
def open_record_writer(
    path: Path | None, get_columns: Callable[[], Sequence[str]], spec: Spec
) -> Iterator[RecordWriter]:
    """Open a destination for records.

    Args:
        path: A .jsonl, .csv or .parquet file, which is created atomically when the context exits
            without an error. None writes JSON Lines to standard output.
        get_columns: Returns the columns of a CSV or Parquet file. It is called after the last
            record, since the columns depend on whether a stream of inputs had pages or videos.
        spec: The model's spec, which determines the types of Parquet columns.

    Yields:
        A function that writes one record.
    """
    if path is None:
        yield lambda record: print(json.dumps(record), file=sys.stdout, flush=True)
        return
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".jsonl":
            with temporary_path.open("w", encoding="utf-8") as file:
                yield lambda record: print(json.dumps(record), file=file)
            return
        with tempfile.TemporaryFile(dir=temporary_path.parent) as spool_file:
            spool = _RowSpool(spool_file)
            yield spool.add_record
            if path.suffix.lower() == ".csv":
                _write_csv(temporary_path, get_columns(), spool.read_batches())
            else:
                from mivolo_jax.inference.io import parquet  # pyarrow is slow to import.

                schema = parquet.make_schema(get_columns(), spec)
                tables = (parquet.make_table(rows, schema) for rows in spool.read_batches())
                with temporary_path.open("wb") as parquet_file:
                    parquet.write_tables(parquet_file, tables, schema)


class _RowSpool:
    """Buffers flat rows in the temporary file `file`, until the output's columns are known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rows: _Rows = []
        self._spooled_batch_count = 0

    def add_record(self, record: Mapping[str, Any]) -> None:
        self._rows.append(flatten_record(record))
        if len(self._rows) == _ROWS_PER_BATCH:
            pickle.dump(self._rows, self._file)
            self._rows = []
            self._spooled_batch_count += 1

    def read_batches(self) -> Iterator[_Rows]:
        self._file.seek(0)
        for _ in range(self._spooled_batch_count):
            yield pickle.load(self._file)
        yield self._rows


def _write_csv(path: Path, columns: Sequence[str], batches: Iterable[_Rows]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, columns))
        for rows in batches:
            for row in rows:
                values = map(row.get, columns)
                writer.writerow(
                    [escape_cell(value) if isinstance(value, str) else value for value in values]
                )
