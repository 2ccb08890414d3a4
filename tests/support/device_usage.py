"""Runs `mivolo predict --draw` with an accelerator's batch sizes, and prints each device's calls.

Usage: python -m tests.support.device_usage DIRECTORY

It runs once without and once with worker processes, and prints a JSON list with an object per run.
Under "detector" and "model", the object has the (device id, batch size) of each call.
"""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from PIL import Image

from mivolo_jax.cli import options
from mivolo_jax.convert.families.yolo import convert_tensors
from mivolo_jax.inference import runner
from mivolo_jax.inference.detectors import yolo
from mivolo_jax.inference.stages import reading, run
from tests.support import reference_data
from tests.support.commands import run_command
from tests.support.files import read_json_lines
from tests.support.small_models import make_volo_spec, save_random_checkpoint

IMAGE_COUNT = 128


def compute_anchors_and_scores(module, variables, pixels, image_shapes):
    """Mock the detector network: one face per image, whose width is the image's grey level."""
    widths = pixels[:, 100, 100, 0].astype(jnp.float32)
    # Centre x, centre y, width, height, person score and face score.
    anchors = jnp.tile(jnp.array([200.0, 200, 0, 80, 0, 0.9]), (len(pixels), 1, 1))
    anchors = anchors.at[:, 0, 2].set(widths)
    return anchors, anchors[..., 4:].max(-1)


def main(directory):
    calls = {}
    architecture, variables = convert_tensors(reference_data.make_state_dict("detector/yolov8n"))
    yolo.read_detector = lambda path: (architecture, variables, ["person", "face"])
    yolo.get_batch_size = lambda platform: 8
    yolo._compute_anchors_and_scores = compute_anchors_and_scores
    detector = yolo.YoloDetector("unused.pt")
    compiled_apply = detector._compiled_apply

    def record_detector_call(*arguments):
        anchors, scores = compiled_apply(*arguments)
        calls["detector"].append((anchors.device.id, len(anchors)))
        return anchors, scores

    detector._compiled_apply = record_detector_call
    options.load_requested_detector = lambda arguments: detector

    runner.list_batch_sizes = lambda image_size, platform: (1, 16)
    run_on_device = runner.Runner._run_on_device

    def record_model_call(self, chunk, device):
        output = run_on_device(self, chunk, device)
        calls["model"].append((output.logits.device.id, len(chunk[0])))
        return output

    runner.Runner._run_on_device = record_model_call
    run.MAX_PREFETCH_BYTES = 2**20  # Limits the --draw buffer to far less than one batch.

    (directory / "images").mkdir()
    for index in range(IMAGE_COUNT):  # Landscape and portrait images alternate.
        shape = (640, 360, 3) if index % 2 else (360, 640, 3)
        pixels = np.full(shape, 20 + index, np.uint8)
        Image.fromarray(pixels).save(directory / f"images/{index:03}.png")
    model_directory = save_random_checkpoint(make_volo_spec(two_views=False), directory / "model")
    arguments = [
        "--model",
        model_directory,
        "--draw",
        directory / "annotated",
        "--output",
        directory / "a.jsonl",
    ]
    reading._MAX_IMAGES_WITHOUT_WORKERS = 0
    calls_per_run = []
    for worker_count in (0, 2):
        calls = {"detector": [], "model": []}
        reading.get_inference_worker_count = lambda device_count, count=worker_count: count
        assert run_command("predict", directory / "images", *arguments) == 0
        boxes = np.array([row["face_box"] for row in read_json_lines(directory / "a.jsonl")])
        np.testing.assert_array_equal(boxes[:, 2] - boxes[:, 0], 20 + np.arange(IMAGE_COUNT))
        calls_per_run.append(calls)
    print(json.dumps(calls_per_run))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
