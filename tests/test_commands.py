"""Behaviour that all commands share: help, error messages and `--debug`."""

import importlib
import logging

import pytest

from mivolo_jax import cli
from mivolo_jax.errors import UserError
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.files import REPOSITORY_ROOT

TRACEBACK_HEADER = "Traceback (most recent call last):"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_has_example_and_debug_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    help_text = capsys.readouterr().out
    assert f"  mivolo {command} " in help_text.partition("example")[2]
    assert "--debug" in help_text


def test_help_does_not_import_slow_packages():
    process = start_python("-X", "importtime", "-m", "mivolo_jax", "--help")
    output = wait_for_exit(process)
    imported_modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "mivolo_jax.cli" in imported_modules
    assert not imported_modules & {"jax", "numpy", "cv2", "flax"}


def test_user_error_prints_one_line_without_debug(tmp_path, capsys):
    assert run_command("convert", tmp_path / "missing.pth", tmp_path / "output") == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("mivolo convert: ") and "missing.pth" in message


@pytest.mark.parametrize("command", [("--debug", "convert"), ("convert", "--debug")])
def test_debug_option_is_accepted_before_or_after_command_name(command, tmp_path, capsys):
    assert run_command(*command, tmp_path / "missing.pth", tmp_path / "output") == 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == TRACEBACK_HEADER
    assert lines[-1].startswith("mivolo convert: ") and "missing.pth" in lines[-1]


@pytest.mark.slow
@pytest.mark.parametrize("is_debug", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        # The training command catches and logs this error itself, to stop the other hosts.
        ("train.py", "--config", "smoke", "--workdir", "run", "--config.model.init=missing.pth"),
        ("eval.py", "--model", "missing.pth", "--data", "missing", "--output", "report"),
    ],
    ids=["train.py", "eval.py"],
)
def test_launcher_scripts_print_traceback_only_with_debug(arguments, is_debug, tmp_path):
    script, *options = arguments
    if is_debug:
        options.append("--debug")
    process = start_python(REPOSITORY_ROOT / script, *options, cwd=tmp_path)
    output = wait_for_exit(process, expected_status=1)
    assert "missing" in output
    assert (TRACEBACK_HEADER in output) == is_debug


def patch_convert_command(monkeypatch, function):
    """Make `mivolo convert` call `function` with the parsed arguments."""
    monkeypatch.setattr(importlib.import_module("mivolo_jax.cli.convert"), "run_command", function)


@pytest.mark.parametrize(
    ("error_type", "expected_status"), [(OSError, 1), (KeyboardInterrupt, 130)]
)
def test_debug_preserves_exit_status(error_type, expected_status, monkeypatch, capsys):
    def raise_error(arguments):
        raise error_type

    patch_convert_command(monkeypatch, raise_error)
    assert run_command("convert", "input", "output") == expected_status
    assert TRACEBACK_HEADER not in capsys.readouterr().err
    assert run_command("convert", "input", "output", "--debug") == expected_status
    assert TRACEBACK_HEADER in capsys.readouterr().err


def test_debug_adds_traceback_to_logged_error(monkeypatch, capsys):
    def log_error(arguments):
        try:
            raise UserError("invalid input")
        except UserError as error:
            logging.getLogger("mivolo_jax.cli.convert").warning("%s", error)

    patch_convert_command(monkeypatch, log_error)
    run_command("convert", "input", "output")
    assert capsys.readouterr().err == "invalid input\n"
    run_command("convert", "input", "output", "--debug")
    assert capsys.readouterr().err.startswith(f"invalid input\n{TRACEBACK_HEADER}")


@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_debug_shows_traceback_of_unreadable_input(options, tiny_model_directory, tmp_path, capsys):
    (tmp_path / "a.jpg").write_text("not an image")
    command = ["predict", tmp_path / "a.jpg", "--crops", "--model", tiny_model_directory]
    assert run_command(*command, *options) == 1
    assert ("in read_image" in capsys.readouterr().err) == bool(options)
