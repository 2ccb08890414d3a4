"""Measure the peak memory of `mivolo predict --output-directory` as a function of the input count.

The model is tiny and every image is the same 32-pixel JPEG, so only the command's per-input state
can grow. Run this script twice, because the first run's peak includes compilation.

Usage: python -m benchmarks.job_memory [SCENARIO]...

Scenarios (default: all):
    directory  The input is a directory tree of images.
    list       The input is a text file of image paths.
    archive    The input is a tar archive of images.
    resume     As list, but the output directory already has results for all images but the last.
"""

import collections
import contextlib
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

INPUT_COUNTS = (20_000, 200_000)
RESUME_INPUT_COUNTS = (20_000, 10_000_000)
_INPUT_BY_SCENARIO = {
    "directory": "images",
    "list": "@list.txt",
    "archive": "images.tar",
    "resume": "@list.txt",
}
_FILES_PER_DIRECTORY = 10_000
_ROWS_PER_PARQUET_FILE = 50_000


def write_inputs(scenario: str, input_count: int, directory: Path) -> None:
    """Write a model, and `input_count` inputs for `scenario`, to `directory`."""
    from PIL import Image

    from mivolo_jax.checkpoint.storage import save_checkpoint
    from mivolo_jax.device_check.cases import make_random_weights
    from mivolo_jax.spec import AgeScale, Preprocessing, Spec, VoloArchitecture, make_age_outputs

    architecture = VoloArchitecture(
        outlookers=1,
        stages=(1, 1),
        widths=(16, 32),
        heads=(2, 2),
        mlp_ratio=2,
        stem_width=8,
        image_size=32,
        outputs=3,
    )
    age_scale = AgeScale(min_age=1, max_age=95, avg_age=48)
    spec = Spec(architecture, Preprocessing(32), make_age_outputs(age_scale))
    save_checkpoint(directory / "model", make_random_weights(spec))
    jpeg_buffer = io.BytesIO()
    Image.new("RGB", (32, 32), "orange").save(jpeg_buffer, "JPEG")
    image_names = (
        f"images/{index // _FILES_PER_DIRECTORY}/{index:032x}.jpg" for index in range(input_count)
    )
    os.chdir(directory)
    if scenario == "archive":
        with tarfile.open("images.tar", "w") as archive:
            for image_name in image_names:
                member = tarfile.TarInfo(image_name)
                member.size = jpeg_buffer.tell()
                archive.addfile(member, io.BytesIO(jpeg_buffer.getvalue()))
        return
    with open("list.txt", "w") as list_file:
        list_file.writelines(f"{image_name}\n" for image_name in image_names)
    link_target = Path()
    with open("list.txt") as list_file:
        # "resume" creates only the last image, because the others already have results.
        lines = collections.deque(list_file, maxlen=1) if scenario == "resume" else list_file
        for line in lines:
            # Each directory has one real file, and its other images are hard links to that file.
            path = Path(line.strip())
            if path.parent.exists():
                path.hardlink_to(link_target)
            else:
                path.parent.mkdir(parents=True)
                path.write_bytes(jpeg_buffer.getvalue())
                link_target = path
    if scenario == "resume":
        write_existing_results(str(path), input_count - 1)


def write_existing_results(image_path: str, row_count: int) -> None:
    """Create an output directory that has results for the first `row_count` paths in list.txt."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # A real run on `image_path` writes the directory's metadata. Its result is then discarded.
    measure_predict_peak_mib(image_path)
    (result_path,) = Path("job").glob("*.parquet")
    result_path.unlink()
    with open("list.txt") as list_file:
        image_names = map(str.strip, itertools.islice(list_file, row_count))
        for file_index, batch in enumerate(itertools.batched(image_names, _ROWS_PER_PARQUET_FILE)):
            path = f"job/part-00000-of-00001-{file_index:06}.parquet"
            pq.write_table(pa.table({"image": batch}), path)


def measure_predict_peak_mib(input_argument: str) -> float:
    """Run `mivolo predict` on `input_argument`, and return its peak resident set size in MiB."""
    options = ["--crops", "--model", "model", "--workers", "0", "--output-directory", "job"]
    process = subprocess.Popen(
        [sys.executable, "-m", "mivolo_jax", "predict", input_argument, *options]
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        sys.exit(process.returncode)
    return usage.ru_maxrss / 2**10


def main() -> None:
    """Print one line for each scenario in `sys.argv` and each input count."""
    for scenario in sys.argv[1:] or _INPUT_BY_SCENARIO:
        input_counts = RESUME_INPUT_COUNTS if scenario == "resume" else INPUT_COUNTS
        for input_count in input_counts:
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                # A child inherits its parent's peak RSS, so a subprocess writes the inputs.
                writer_process = multiprocessing.get_context("fork").Process(
                    target=write_inputs, args=(scenario, input_count, Path(directory))
                )
                writer_process.start()
                writer_process.join()
                start_time = time.perf_counter()
                peak_mib = measure_predict_peak_mib(_INPUT_BY_SCENARIO[scenario])
                seconds = time.perf_counter() - start_time
                print(
                    f"{scenario}, {input_count:,} inputs: {peak_mib:.0f} MiB, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
