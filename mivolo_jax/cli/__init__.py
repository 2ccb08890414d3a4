"""The `mivolo` command.

Each subcommand is a module with `add_arguments(parser)` and `run_command(arguments)`. These
modules import JAX and other slow packages inside their functions, so that `--help` is fast.
"""

import argparse
import contextlib
import importlib
import logging
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from mivolo_jax.cli.log_filter import suppress_duplicate_checkpoint_errors
from mivolo_jax.errors import UserError
from mivolo_jax.runtime import cache_compilations, keep_freed_memory

COMMANDS = (
    "predict",
    "convert",
    "train",
    "eval",
    "report",
    "calibrate",
    "compare",
    "check",
    "tune",
    "export",
    "embed",
    "heads",
    "prepare",
    "annotate",
    "votes",
)

# Shells report a process that a signal terminated as 128 plus the signal number.
_SIGINT_EXIT_STATUS = 130
_SIGPIPE_EXIT_STATUS = 141
_SIGTERM_EXIT_STATUS = 143


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `mivolo`, with a subparser for each name in `COMMANDS`."""
    parser = argparse.ArgumentParser(
        "mivolo",
        description="MiVOLO, VOLO and BEFiT in JAX.",
        epilog="example:\n  mivolo predict face.jpg --crops --model starter",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_debug_option(parser, default=False)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"mivolo_jax.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        # A default in the subparser would overwrite a `--debug` that precedes the command name.
        _add_debug_option(subparser, default=argparse.SUPPRESS)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def _add_debug_option(parser: argparse.ArgumentParser, default: bool | str) -> None:
    parser.add_argument(
        "--debug", action="store_true", default=default, help="print the traceback of any error"
    )


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments and arguments.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    arguments.overrides = unknown_arguments  # `train` parses them as --config.KEY=VALUE
    return arguments


def _attach_traceback(record: logging.LogRecord) -> bool:
    """Add the exception that is being handled, if any, to a warning or error record."""
    if record.levelno >= logging.WARNING and not record.exc_info and sys.exception() is not None:
        record.exc_info = sys.exc_info()
    return True


@contextlib.contextmanager
def _log_to_stderr(debug: bool) -> Iterator[None]:
    logger = logging.getLogger("mivolo_jax")
    handler = logging.StreamHandler()
    if debug:
        # Also print tracebacks for the errors that a command catches and logs.
        handler.addFilter(_attach_traceback)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _run_and_report_errors(arguments: argparse.Namespace) -> int:
    """Run the subcommand in `arguments`, and return its exit status."""
    try:
        with _log_to_stderr(arguments.debug):
            return arguments.run_command(arguments) or 0
    except (UserError, OSError, KeyboardInterrupt) as error:
        if arguments.debug:
            traceback.print_exception(error)
        if isinstance(error, KeyboardInterrupt):
            return _SIGINT_EXIT_STATUS
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, closed the pipe
            sys.stdout = None  # prevents a second error when Python flushes stdout at exit
            return _SIGPIPE_EXIT_STATUS
        print(f"mivolo {arguments.command}: {error}", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command in this process, without the process-wide settings of `launch`.

    Args:
        argv: The command name and its arguments. The default is `sys.argv[1:]`.

    Returns:
        The exit status. A `UserError` or `OSError` prints one message and returns 1; any other
        exception is a bug and propagates.
    """
    return _run_and_report_errors(_parse_arguments(argv))


def launch(*leading_arguments: str) -> None:
    """Apply the process-wide settings, run the command in `sys.argv`, and exit with its status.

    Args:
        leading_arguments: Arguments to insert before `sys.argv[1:]`, such as "train" in `train.py`.
    """
    cache_compilations()
    arguments = _parse_arguments([*leading_arguments, *sys.argv[1:]])
    if not arguments.debug:
        suppress_duplicate_checkpoint_errors()
    if arguments.command == "train":
        keep_freed_memory()
    else:
        # SystemExit unwinds the stack, which removes temporary files. `train` installs a different
        # handler, which saves a checkpoint.
        signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(_SIGTERM_EXIT_STATUS))
    sys.exit(_run_and_report_errors(arguments))
