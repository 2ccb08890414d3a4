"""Atomic file output, checks that protect existing files, and JSON and CSV helpers."""

import contextlib
import csv
import errno
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mivolo_jax.errors import UserError
from mivolo_jax.staging import create_staging_directory

PathLike = str | os.PathLike[str]

# Matches cells that a spreadsheet would evaluate as a formula. It also matches such cells with
# leading apostrophes, so that `unescape_cell` inverts `escape_cell` for every string.
_FORMULA_PATTERN = re.compile(r"'*(?:[=+@\t\r]|-(?!\d*\.?\d+$))")
# Python decodes each non-UTF-8 byte of a file name as a surrogate, U+DC80 to U+DCFF. These are
# written as `\udcXX`. A literal backslash that would be parsed as the start of such an escape is
# written as `\u005c`, so that escaping is reversible.
_ESCAPE_CODE = "u(005c|dc[89a-f][0-9a-f])"
_ESCAPE_PATTERN = re.compile(rf"\\{_ESCAPE_CODE}")
_ESCAPED_CHARACTER_PATTERN = re.compile(rf"[\udc80-\udcff]|\\(?={_ESCAPE_CODE})")
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CLEANUP_ATTEMPT_COUNT = 20
_CLEANUP_INTERVAL_SECONDS = 0.5


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    If the block raises, `path` is unchanged and the temporary path is deleted. If the process is
    killed, a later call for the same parent directory deletes the temporary path.

    Args:
        path: The local destination. Missing parent directories are created. If `path` exists, its
            permissions and group are preserved.

    Yields:
        A path at which to create a file or directory. It has the base name of `path` and is inside
        a hidden directory on the same file system.
    """
    path = Path(path).resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a regular file. Choose another output path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(path.parent) as temporary_directory:
        temporary_path = temporary_directory / path.name
        try:
            yield temporary_path
            if path.exists():
                with contextlib.suppress(PermissionError):  # the user is not in that group
                    os.chown(temporary_path, -1, path.stat().st_gid)
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        except BaseException as error:
            _remove_subdirectories_with_retry(temporary_directory)
            # The error of a failed `write` call has no file name, so add one.
            if (
                isinstance(error, OSError)
                and error.errno in DISK_FULL_ERRNOS
                and not error.filename
            ):
                error.filename = str(path)
            raise


def _remove_subdirectories_with_retry(directory: Path) -> None:
    """Delete the subdirectories of `directory`, and retry until none reappears.

    After a failed checkpoint write, TensorStore's background threads may recreate them.
    """
    for _ in range(_CLEANUP_ATTEMPT_COUNT):
        subdirectories = [entry for entry in directory.glob("*") if entry.is_dir()]
        if not subdirectories:
            return
        for subdirectory in subdirectories:
            shutil.rmtree(subdirectory, ignore_errors=True)
        time.sleep(_CLEANUP_INTERVAL_SECONDS)


def check_path_is_new(path: Any) -> None:
    """Raise `UserError` if the local or remote `path` exists and is not an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another name, or remove it first.")


def check_outputs_differ_from_inputs(outputs: Iterable[Path], inputs: Iterable[PathLike]) -> None:
    """Raise `UserError` if a path in `outputs` and one in `inputs` refer to the same file."""
    output_ids = {_get_file_id(path) for path in outputs if path.exists()}
    if not output_ids:
        return
    for path in inputs:
        if os.path.exists(path) and _get_file_id(path) in output_ids:
            raise UserError(f"{path} is an input and would be overwritten. Choose another output.")


def _get_file_id(path: PathLike) -> tuple[int, int]:
    """Return the device and inode numbers, which are equal for all links to one file."""
    stat_result = os.stat(path)
    return stat_result.st_dev, stat_result.st_ino


def escape_surrogates(text: str) -> str:
    r"""Return `text` as valid Unicode, with each undecodable byte of a file name as `\udcXX`."""
    return _ESCAPED_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape_surrogates(text: str) -> str:
    """Invert `escape_surrogates` for `text`."""
    return _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)


def escape_cell(value: Any) -> Any:
    """Escape `value` for CSV: apply `escape_surrogates`, and prefix formulas with an apostrophe."""
    if not isinstance(value, str):
        return value
    text = escape_surrogates(value)
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text


def unescape_cell(text: str) -> str:
    """Invert `escape_cell` for the cell `text`."""
    if text.startswith("'") and _FORMULA_PATTERN.match(text):
        text = text[1:]
    return unescape_surrogates(text)


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Atomically write `header` and `rows` to the UTF-8 file `path`, with formulas escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, header))
        writer.writerows(map(escape_cell, row) for row in rows)


def write_text(path: PathLike, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, data: Any) -> None:
    """Atomically write `data` to `path` as JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(data, indent=2, allow_nan=False) + "\n")


def read_json(path: Any) -> dict[str, Any]:
    """Return the JSON object in the local or remote file `path`, or raise `UserError`."""
    try:
        data = json.loads(path.read_bytes())
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be parsed as JSON.") from None
    except ValueError as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Download or write it again."
        ) from error
    if not isinstance(data, dict):
        raise UserError(f"{path} must contain a JSON object, not a {type(data).__name__}.")
    return data
