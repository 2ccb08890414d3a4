"""A failed or interrupted write leaves no partial output, and never modifies an existing file."""

import contextlib
import os
import resource
import signal
import stat
import threading

import numpy as np
import pytest

from mivolo_jax.files import write_atomically
from mivolo_jax.vision.images import write_image
from mivolo_jax.vision.video import Frame, open_video_writer
from tests.support.commands import (
    make_launch_script_without,
    run_command,
    start_python,
    wait_for_exit,
)
from tests.support.random_images import save_random_image


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: in the block, writing beyond `max_bytes` of a file fails."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_interrupted_write_preserves_existing_file(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a.csv") as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.csv", "old")]


def test_background_write_after_failure_is_removed(tmp_path):
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "out") as temporary_path:
        temporary_path.mkdir()
        # Simulate a checkpoint writer's thread that is still running after the failure.
        delayed_write = threading.Timer(0.05, os.makedirs, [temporary_path / "delayed"])
        delayed_write.start()
        raise OSError("full")
    delayed_write.join()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_draw_overwrites_only_annotated_images(tmp_path, tiny_model_directory, name):
    input_path = save_random_image(tmp_path / name)
    output_directory = tmp_path / "album"
    existing_image = save_random_image(output_directory / name, height=9)
    original_bytes = existing_image.read_bytes()
    options = ("--crops", "--model", tiny_model_directory, "--draw", output_directory)
    for _ in range(2):
        assert run_command("predict", input_path, *options) == 0
    assert set(os.listdir(output_directory)) == {name, name.replace("a.", "a-2.")}
    assert existing_image.read_bytes() == original_bytes


def test_output_is_replaced_only_on_success_and_keeps_its_mode(tmp_path, tiny_model_directory):
    (tmp_path / "corrupt.jpg").write_text("x")
    output_path = tmp_path / "ages.csv"
    output_path.write_text("previous results")
    output_path.chmod(0o600)
    options = ("--crops", "--model", tiny_model_directory, "--output", output_path)
    assert run_command("predict", tmp_path / "corrupt.jpg", *options) == 1
    assert output_path.read_text() == "previous results"
    assert run_command("predict", save_random_image(tmp_path / "a.jpg"), *options) == 0
    assert "a.jpg" in output_path.read_text()
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


def test_full_disk_leaves_no_partial_image_or_video(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 96, 96, 3), np.uint8)
    with limit_file_size(3000):
        with pytest.raises(OSError, match=r"too large.*a\.jpg"):
            write_image(tmp_path / "a.jpg", images[0])
        with (
            pytest.raises(OSError, match=r"a\.mp4"),
            open_video_writer(tmp_path / "a.mp4") as write_frame,
        ):
            for seconds, image in enumerate(images):
                write_frame(Frame(image, seconds))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_full_disk_leaves_no_partial_checkpoint(tmp_path):
    limit_code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))"
    script = f"{limit_code}; {make_launch_script_without()}"
    # "starter" is the bundled pretrained model, whose checkpoint exceeds that limit.
    process = start_python("-c", script, "convert", "starter", tmp_path / "out")
    output = wait_for_exit(process, expected_status=1)
    assert "cannot be written" in output
    assert len(output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_sigterm_leaves_no_partial_file(tmp_path, tiny_model_directory):
    pipe = tmp_path / "pipe.jpg"
    os.mkfifo(pipe)
    options = ("--crops", "--model", tiny_model_directory, "--output", tmp_path / "out/ages.csv")
    process = start_python("-m", "mivolo_jax", "predict", pipe, *options)
    with open(pipe, "wb"):  # blocks until the command opens the pipe for reading
        assert list((tmp_path / "out").iterdir())
        process.send_signal(signal.SIGTERM)
    wait_for_exit(process, expected_status=143)
    assert not list((tmp_path / "out").iterdir())
