"""Run the benchmarks on this machine's default device, and print Markdown tables."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from mivolo_jax.runtime import keep_freed_memory

_SUITE_DESCRIPTIONS = {
    "main": "MiVOLO-D1 224 inference",
    "train": "train steps",
    "others": "inference of the other models",
    "detector": "YOLOv8x inference",
    "input": "the training input pipeline",
    "host": "decoding and cropping in `mivolo predict`",
    "commands": "`predict`, `eval` and `embed`, end to end",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suite_list = "; ".join(f"{name}: {text}" for name, text in _SUITE_DESCRIPTIONS.items())
    parser.add_argument(
        "--parts",
        dest="suites",
        nargs="+",
        choices=_SUITE_DESCRIPTIONS,
        default=list(_SUITE_DESCRIPTIONS),
        help=f"the benchmark suites to run (default: all). {suite_list}",
    )
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds per measurement")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/bench"), help="directory for JSON files and plots"
    )
    arguments = parser.parse_args()
    if len(arguments.suites) > 1:  # one process per suite, so that memory use is independent
        options = [f"--rounds={arguments.rounds}", f"--output={arguments.output}"]
        command = [sys.executable, "-m", "benchmarks", *options, "--parts"]
        exit_statuses = [subprocess.call([*command, suite]) for suite in arguments.suites]
        sys.exit(1 if any(exit_statuses) else 0)

    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too
    if arguments.suites == ["train"]:
        keep_freed_memory()  # as in `mivolo train`; it also speeds up PyTorch
    from benchmarks import suites  # imports JAX, which reads the environment variables above

    suites.run_suite(arguments.suites[0], arguments.rounds, arguments.output)


if __name__ == "__main__":
    main()
