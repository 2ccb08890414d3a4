"""The progress bar, and the summary line that reports the bottleneck stage."""

import io
import logging
import sys
import types

import pytest

from mivolo_jax.data.loading import busy_timer
from mivolo_jax.data.views import Views
from mivolo_jax.inference import throughput
from mivolo_jax.inference.io.inputs import Input
from mivolo_jax.inference.pipeline import Cropper
from mivolo_jax.inference.predict import embed_inputs
from mivolo_jax.inference.stages import host_jobs
from tests.support.random_images import save_random_image


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that advances only when a test adds to its `seconds`."""
    fake_clock = types.SimpleNamespace(seconds=0.0, perf_counter=lambda: fake_clock.seconds)
    monkeypatch.setattr(busy_timer, "time", fake_clock)
    monkeypatch.setattr(throughput, "time", fake_clock)
    return fake_clock


def test_busy_time_counts_overlaps_once_and_excludes_idle_devices(fake_clock):
    timer = busy_timer.BusyTimer()
    # The arguments are a device index and the device count. Without them, all devices are busy.
    with timer.measure_job(), timer.measure_job(), timer.measure_job(0, 4):
        fake_clock.seconds += 1
    fake_clock.seconds += 10
    with timer.measure_job(0, 4), timer.measure_job(0, 4), timer.measure_job(3, 4):
        fake_clock.seconds += 4
    assert timer.get_busy_seconds() == 3  # 1 second on all devices, and 4 seconds on half of them


@pytest.mark.parametrize(
    ("slow_stage", "expected_bottleneck"),
    [("listing", "input"), ("decoding", "input"), ("model", "device"), ("consumer", "output")],
)
def test_last_line_names_the_slow_stage(
    tiny_model, tmp_path, monkeypatch, caplog, fake_clock, slow_stage, expected_bottleneck
):
    def add_delay(stage, function):
        """Wrap `function` so that each call takes one second if `stage` is the slow stage."""

        def run_slowly(*arguments, **options):
            if stage == slow_stage:
                fake_clock.seconds += 1
            return function(*arguments, **options)

        return run_slowly

    monkeypatch.setattr(host_jobs, "read_image", add_delay("decoding", host_jobs.read_image))
    monkeypatch.setattr(type(tiny_model), "__call__", add_delay("model", type(tiny_model).__call__))
    path = str(save_random_image(tmp_path / "a.png"))
    make_input = add_delay("listing", Input)
    entries = (make_input(path, name) for name in "abc")
    cropper = Cropper(Views.of(tiny_model.spec), detector=None)
    with caplog.at_level(logging.INFO, "mivolo_jax"), throughput.ThroughputMeter() as meter:
        consume_result = add_delay("consumer", lambda result: None)
        for result in embed_inputs(tiny_model, cropper, entries, meter):
            consume_result(result)
    assert caplog.messages[-1].startswith("Processed 3 images in ")
    assert f"The {expected_bottleneck} was the bottleneck" in caplog.messages[-1]


@pytest.mark.parametrize("image_count", [None, 5])
def test_progress_bar_shows_images_per_second(monkeypatch, image_count):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with throughput.ThroughputMeter(image_count) as meter:
        meter.add_images(1)
    assert " images/s]" in terminal.getvalue().splitlines()[-1]
