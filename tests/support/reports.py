"""Images with known age predictions, and readers for the files that `mivolo eval` writes.

The `brightness_model` fixture of tests/evaluation predicts an age of half the grey level.
"""

import csv
import json

import cv2
import numpy as np
from PIL import Image

import mivolo_jax as mj


def make_face(predicted_age):
    """Return an image for which `brightness_model` gives `predicted_age`, a multiple of 0.5."""
    return np.full((16, 16, 3), round(2 * predicted_age), np.uint8)


def save_test_image(path, *faces):
    """Write a black 90 by 60 image with a 16-pixel square per (x0, predicted age) in `faces`."""
    image = np.zeros((60, 90, 3), np.uint8)
    for x0, predicted_age in faces:
        image[22:38, x0 : x0 + 16] = make_face(predicted_age)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def detect_squares(image):
    """Return the squares of `save_test_image` as faces."""
    _, _, statistics, _ = cv2.connectedComponentsWithStats(image.max(2))
    boxes = [[x, y, x + width, y + height] for x, y, width, height, _ in statistics[1:]]
    return mj.Detections(np.reshape(boxes, (-1, 4)))


def read_json(path):
    """Return the contents of the JSON file `path`."""
    return json.loads(path.read_text())


def read_predictions(output_directory):
    """Return the rows of the predictions.csv in `output_directory`, as dicts."""
    with open(output_directory / "predictions.csv", newline="") as file:
        return list(csv.DictReader(file))
