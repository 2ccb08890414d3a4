"""Suppresses Orbax's duplicate reports of a checkpoint error, so that a command prints one message.

When reading or writing one array fails, Orbax closes its event loop while other arrays are pending.
Each pending operation then logs a traceback from a background thread, possibly after Orbax has
raised the error. The filters must therefore stay installed until the process exits, so only the
command line installs them, never the Python API.
"""

import logging
import re
import sys
from typing import Any

_DUPLICATE_ERROR_PATTERN = re.compile(
    r"orbax|tensorstore|OCDBT|_SignalingThread|Event loop is closed|Failed to read Metadata file"
)
# Orbax logs these warnings for unreadable metadata, and then raises the same error.
_DUPLICATE_WARNING_PATTERN = re.compile(
    r"Failed to (get metadata|resolve handler) for checkpointable"
)


def _should_emit_record(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR:
        return not _DUPLICATE_ERROR_PATTERN.search(record.getMessage())
    if record.levelno == logging.WARNING:
        return not _DUPLICATE_WARNING_PATTERN.search(record.getMessage())
    return True


def suppress_duplicate_checkpoint_errors() -> None:
    """Install log filters and a `sys.unraisablehook` for the remaining life of the process."""
    # absl must create its logger itself, because it uses a subclass of `logging.Logger`.
    from absl.logging import get_absl_logger

    get_absl_logger().addFilter(_should_emit_record)
    logging.getLogger("asyncio").addFilter(_should_emit_record)
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: Any) -> None:
        if unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed":
            return
        previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
