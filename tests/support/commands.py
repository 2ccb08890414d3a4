"""Runs `mivolo`, Python subprocesses and the example scripts."""

import os
import subprocess
import sys
from pathlib import Path

from mivolo_jax.cli import main
from tests.support.files import REPOSITORY_ROOT


def run_command(*arguments):
    """Run `mivolo` with `arguments` in this process, and return its exit status."""
    return main(list(map(str, arguments)))


def start_python(*arguments, device_count=1, platforms="cpu", **options):
    """Start a Python subprocess in a new process group, and return its `Popen`.

    Args:
        arguments: The interpreter's command-line arguments.
        device_count: The number of JAX CPU devices.
        platforms: The value of `JAX_PLATFORMS`.
        options: Keyword arguments for `Popen`. By default, stderr is merged into a piped stdout.
    """
    jax_variables = {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": platforms}
    defaults = {"cwd": REPOSITORY_ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | jax_variables,
        text=True,
        start_new_session=True,
        **(defaults | options),
    )


def wait_for_exit(process, expected_status=0):
    """Assert that `process` exits with `expected_status`, and return its output."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == expected_status, output
    return output


def run_example(name, *arguments):
    """Run the script `name` in examples/ with `arguments`, assert success, and return stderr."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", REPOSITORY_ROOT / "examples" / name, *map(str, arguments)],
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def make_launch_script_without(*modules):
    """Return Python code that runs `mivolo` as if `modules` were not installed."""
    import_blocking_code = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return f"{import_blocking_code}; from mivolo_jax.cli import launch; launch()"
