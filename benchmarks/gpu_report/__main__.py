"""Check, tune, benchmark and profile on this GPU. Writes report.md and the tuning table.

The tuning table stores the implementation that tuning selected for each operation. Each job, such
as one benchmark, is a process. Several compile at once; while one is timed, the rest are suspended.
With no GPU, it runs a smoke test on tiny models in Triton's interpreter; ignore its timings.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report import schedule
from benchmarks.gpu_report.supervisor import supervise_jobs
from mivolo_jax.files import write_text
from mivolo_jax.runtime import get_core_count

_CORES_PER_JOB = 2.5  # more concurrent jobs would slow down compilation and autotuning


def start_job(
    name: str, shared_directory: Path, output_directory: Path, is_smoke_test: bool
) -> subprocess.Popen:
    """Start the job `name`, redirecting stdout to its report section and stderr to its log."""
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(shared_directory / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
        "TORCHINDUCTOR_COMPILE_THREADS": "3",
        **os.environ,
        "MIVOLO_TUNING_DIRECTORY": str(output_directory),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONUNBUFFERED": "1",
    }
    if is_smoke_test:
        environment |= {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu_report.jobs", name, str(shared_directory)]
    with (
        (shared_directory / f"{name}.md").open("w") as section,
        (output_directory / f"logs/{name}.log").open("w") as log,
    ):
        return subprocess.Popen(
            command, stdout=section, stderr=log, env=environment, start_new_session=True
        )


def format_section(name: str, exit_code: int | None, shared_directory: Path) -> str:
    """Return a job's section of the report. `exit_code` is None if the job timed out."""
    path = shared_directory / f"{name}.md"
    section = f"## {name}\n\n{path.read_text() if path.exists() else ''}"
    if exit_code is None:
        return f"{section}**This job did not finish within the time limit.**\n"
    return f"{section}**This job failed.** See `logs/{name}.log`.\n" if exit_code else section


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-report"))
    parser.add_argument("--jobs", nargs="+", choices=schedule.JOBS, default=schedule.JOBS)
    parser.add_argument(
        "--minutes", type=float, help="timeout; default: 9.5, or 90 for a smoke test"
    )
    arguments = parser.parse_args()
    is_smoke_test, start = shutil.which("nvidia-smi") is None, time.monotonic()
    output_directory = arguments.output.resolve()
    (output_directory / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        shared_directory = Path(directory)
        for name in set(schedule.JOBS) - set(arguments.jobs):
            schedule.get_marker_path(shared_directory, name, "finished").touch()
        names = [name for name in schedule.JOBS if name in arguments.jobs]
        exit_codes = supervise_jobs(
            names,
            lambda name: start_job(name, shared_directory, output_directory, is_smoke_test),
            shared_directory,
            max_running=max(round(get_core_count() / _CORES_PER_JOB), 2),
            timeout_seconds=60 * (arguments.minutes or (90 if is_smoke_test else 9.5)),
        )
        introduction = f"Total run time: {time.monotonic() - start:.0f} s."
        if is_smoke_test:
            introduction += " **This is a smoke test on the CPU: ignore its timings.**"
        sections = [format_section(name, exit_codes.get(name), shared_directory) for name in names]
        write_text(
            output_directory / "report.md",
            "\n".join([f"# GPU report\n\n{introduction}\n", *sections]),
        )
    print(f"Wrote {output_directory / 'report.md'}")
    return int(any(exit_codes.get(name) != 0 for name in names))


if __name__ == "__main__":
    sys.exit(main())
