"""Synthetic JPEG files with labels and boxes, for end-to-end benchmarks."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mivolo_jax.data.csv import csv_layout
from mivolo_jax.data.records import Record

# (left, top, right, bottom), in pixels.
FACE_BOX = (250, 40, 370, 190)
BODY_BOX = (150, 20, 480, 470)
_UNIQUE_IMAGE_COUNT = 64  # the remaining files are hard links to these images


def write_labelled_images(directory: Path, image_count: int) -> Path:
    """Create `directory` with `image_count` JPEG files and a labels.csv, and return it.

    Each image is 640x480 pixels and about 70 kB, and has one face box and one body box.
    """
    directory.mkdir()
    rng = np.random.default_rng(0)
    records = []
    for index in range(image_count):
        path = directory / f"{index}.jpg"
        if index < _UNIQUE_IMAGE_COUNT:
            background = cv2.resize(rng.integers(0, 230, (30, 40, 3), np.uint8), (640, 480))
            noise = rng.integers(0, 25, background.shape, np.uint8)
            Image.fromarray(background + noise).save(path, quality=85)
        else:
            os.link(directory / f"{index % _UNIQUE_IMAGE_COUNT}.jpg", path)
        age, gender = 20 + index % 50, index % 2
        age_range = (age, age)
        records.append(Record(path.name, age_range, gender, face=FACE_BOX, body=BODY_BOX))
    csv_layout.write_rows(directory / "labels.csv", records)
    return directory
