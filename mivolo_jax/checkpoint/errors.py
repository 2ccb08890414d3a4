"""Translates the exceptions of Orbax and TensorStore into `UserError`.

TensorStore raises `ValueError` for every failure, with a status code at the start of the message,
and Orbax wraps that in `Exception` or in its internal classes. Errors are therefore classified by
the root of their `__cause__` chain.
"""

import contextlib
import json
import re
from collections.abc import Iterator

from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike

_MAX_SUMMARY_LENGTH = 300

_CORRUPTION_STATUS_CODES = (
    "DATA_LOSS",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
)
# Orbax raises these for a metadata file that is missing, is not JSON, or lacks a key.
_CORRUPTION_ERROR_TYPES = (
    FileNotFoundError,
    NotADirectoryError,
    json.JSONDecodeError,
    UnicodeDecodeError,
    KeyError,
)
_ACCESS_STATUS_CODES = (
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)
# The clients for gs:// define exception classes that do not derive from `OSError`.
_STORAGE_CLIENT_MODULES = ("aiohttp", "gcsfs", "google.api_core", "google.auth")


def make_corruption_error(directory: PathLike, cause: str) -> UserError:
    """Return the error for a corrupt checkpoint `directory`. Pass `cause` without a period."""
    return UserError(
        f"The checkpoint {directory} is corrupt or incomplete: {cause}. Copy or download it again."
    )


def _get_root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, without TensorStore's debug payloads."""
    if isinstance(error, KeyError):
        return f"the key {error} is missing"
    payload_pattern = r"\n| \[(?:source locations|os_error_code|tensorstore_spec)"
    summary = re.split(payload_pattern, str(error))[0].rstrip(".") or type(error).__name__
    if len(summary) < _MAX_SUMMARY_LENGTH:
        return summary
    return f"{summary[:100]} ... {summary[-150:]}"  # TensorStore puts the specific cause last


def _has_status_code(error: BaseException, status_codes: tuple[str, ...]) -> bool:
    return isinstance(error, ValueError) and str(error).startswith(status_codes)


def _is_corruption_error(error: BaseException) -> bool:
    if isinstance(error, _CORRUPTION_ERROR_TYPES):
        return True
    return _has_status_code(error, _CORRUPTION_STATUS_CODES)


def _is_access_error(error: BaseException) -> bool:
    if isinstance(error, OSError) or type(error).__module__.startswith(_STORAGE_CLIENT_MODULES):
        return True
    return _has_status_code(error, _ACCESS_STATUS_CODES)


@contextlib.contextmanager
def translate_read_errors(directory: PathLike) -> Iterator[None]:
    """Translate the expected errors of Orbax calls that read the checkpoint `directory`.

    Put only Orbax and file system calls in the block. Otherwise a `KeyError` or `ValueError` from a
    bug would be reported as a problem with the checkpoint.

    Raises:
        UserError: If the checkpoint is corrupt, cannot be accessed, or is rejected by Orbax. The
            original exception is its `__cause__`. Other exceptions propagate unchanged.
    """
    try:
        yield
    except Exception as error:
        root_cause = _get_root_cause(error)
        summary = _summarize_error(root_cause)
        if _is_corruption_error(root_cause):
            raise make_corruption_error(directory, summary) from error
        if _is_access_error(root_cause):
            raise UserError(
                f"The checkpoint {directory} cannot be accessed: {summary}. Check the permissions "
                "and, for remote storage, the credentials and the network connection."
            ) from error
        if isinstance(root_cause, ValueError):  # such as a tree that differs from the stored one
            raise UserError(f"The checkpoint {directory} cannot be loaded: {summary}.") from error
        raise


@contextlib.contextmanager
def translate_write_errors(directory: PathLike) -> Iterator[None]:
    """Raise `UserError` for any exception of Orbax calls that write the checkpoint `directory`.

    Unlike `translate_read_errors`, this handles every exception class: when one host fails, the
    others get a barrier timeout or a runtime error, and all hosts must stop in the same way.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        summary = _summarize_error(_get_root_cause(error))
        raise UserError(f"The checkpoint {directory} cannot be written: {summary}.") from error
