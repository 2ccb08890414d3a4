"""A generated data set with learnable labels, for testing a setup without real data."""

import cv2
import numpy as np

from mivolo_jax.data.records import Dataset, Record

_IMAGE_SHAPE = (160, 128, 3)
_FACE_BOX = (40, 8, 88, 56)
_BODY_BOX = (8, 4, 120, 156)


def _compute_age_and_gender(index: int) -> tuple[int, int]:
    """Return an age from 5 to 84 years, distinct among 80 consecutive indices, and a gender."""
    return 5 + index * 37 % 80, index % 2


def render_synthetic_image(name: str) -> bytes:
    """Return the JPEG for `name`, "INDEX.jpg". Brightness encodes the age and hue the gender."""
    index = int(name.removesuffix(".jpg"))
    age, gender = _compute_age_and_gender(index)
    image = np.random.default_rng(index).integers(20, 60, _IMAGE_SHAPE, np.uint8)
    brightness = 70 + 2 * age
    colour = (brightness, brightness, 40) if gender else (40, brightness, brightness)
    cv2.rectangle(image, (24, 60), (104, 150), colour, cv2.FILLED)  # the body
    cv2.circle(image, (64, 32), 22, colour, cv2.FILLED)  # the face
    _, encoded_image = cv2.imencode(".jpg", image)
    return encoded_image.tobytes()


def make_synthetic_dataset(record_count: int = 256) -> Dataset:
    """Return `record_count` records with an age, a gender, both boxes and the gender as a class."""
    records = []
    for index in range(record_count):
        age, gender = _compute_age_and_gender(index)
        record = Record(
            f"{index}.jpg", (age, age), gender, label=str(gender), face=_FACE_BOX, body=_BODY_BOX
        )
        records.append(record)
    return Dataset("synthetic", records, render_synthetic_image, classes=("0", "1"))
