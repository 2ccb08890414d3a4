"""Inputs and assertions for jobs: resumable runs of `mivolo predict --output-directory`.

As a script, this module runs `mivolo` with fault injection. It commits Parquet part files every
10 ms, and reads these environment variables:
    DELAY_FILE: While this file exists, writing the result of each input takes half a second.
    STOP_AFTER: The number of inputs to write before STOP_SIGNAL is sent to the process group.
    STOP_SIGNAL: A signal number.
"""

import io
import itertools
import os
import tarfile
import time
from pathlib import Path

import pandas as pd
from PIL import Image

from mivolo_jax.cli import launch
from mivolo_jax.inference.jobs import part_writer
from tests.support.random_images import make_random_image


def encode_image(name, height=40, image_format="JPEG"):
    """Return the bytes of a random image file, whose seed is derived from `name`."""
    buffer = io.BytesIO()
    Image.fromarray(make_random_image(name, height, 36)).save(buffer, image_format)
    return buffer.getvalue()


def write_archive(path, members, mode="w"):
    """Write the (name, bytes) pairs in `members` to the tar archive `path`, and return `path`."""
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_mixed_inputs(directory, image_count):
    """Write `image_count` images, an archive, a multi-page file and an unreadable file.

    Returns:
        The path of a list file that names all these files and one nonexistent file.
    """
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(image_count)]
    for path in paths:
        path.write_bytes(encode_image(path.name))
    members = [(f"{index}.jpg", encode_image(f"member{index}")) for index in range(5)]
    write_archive(directory / "shard.tar", members)
    first_page, *other_pages = (Image.fromarray(make_random_image(name, 40, 40)) for name in "abc")
    first_page.save(directory / "pages.tif", save_all=True, append_images=other_pages)
    (directory / "corrupt.jpg").write_text("not an image")
    for index, name in enumerate(("pages.tif", "corrupt.jpg", "shard.tar", "missing.jpg")):
        paths.insert(3 * index + 1, directory / name)
    list_path = directory / "list.txt"
    list_path.write_text("".join(f"{path}\n" for path in paths))
    return list_path


def read_rows(directory):
    """Return the rows in a job's output directory, sorted by input and person."""
    rows = pd.read_parquet(directory)
    return rows.sort_values(["image", "frame", "person_index"], ignore_index=True)


def count_rows(directory):
    """Return the number of committed rows, which is 0 before the directory exists."""
    return sum(len(pd.read_parquet(path)) for path in Path(directory).glob("*.parquet"))


def assert_same_rows(directory, expected):
    """Assert that `directory` has the rows `expected`, up to floating-point rounding."""
    pd.testing.assert_frame_equal(read_rows(directory), expected, rtol=0, atol=1e-3)


def launch_with_fault_injection():
    """Run `mivolo` with the delays and the signal that the module docstring describes."""
    write_outcome = part_writer.PartWriter.write_outcome
    outcome_counter = itertools.count()

    def write_outcome_or_stop(writer, outcome):
        if str(next(outcome_counter)) == os.environ.get("STOP_AFTER"):
            os.killpg(0, int(os.environ["STOP_SIGNAL"]))
        is_delayed = os.path.exists(os.environ.get("DELAY_FILE", ""))
        time.sleep(0.5 if is_delayed else 0.003)
        write_outcome(writer, outcome)

    part_writer.PartWriter.write_outcome = write_outcome_or_stop
    part_writer.FIRST_COMMIT_SECONDS = part_writer.MAX_COMMIT_SECONDS = 0.01
    part_writer.POLL_SECONDS = 0.005
    launch()


if __name__ == "__main__":
    launch_with_fault_injection()
