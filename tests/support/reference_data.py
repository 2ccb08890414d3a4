"""Regenerates the random weights and inputs from which the files in tests/reference were made."""

import json
from pathlib import Path

import numpy as np

from tests.support.random_images import make_named_rng, make_random_image

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


def read_manifest(name):
    """Return the contents of the file `name`.json in tests/reference."""
    return json.loads((REFERENCE_DIRECTORY / f"{name}.json").read_text())


def make_state_dict(name):
    """Return uniform random tensors with the keys, shapes and ranges in the manifest `name`."""
    state_dict = {}
    for key, (shape, low, high) in read_manifest(name)["tensors"].items():
        dtype = np.float32 if shape else np.int64  # scalars are batch norm step counters
        state_dict[key] = np.asarray(make_named_rng(key).uniform(low, high, shape), dtype)
    return state_dict


def make_inputs(view_count, size):
    """Return `view_count` batches of uint8 [4, size, size, 3].

    The views are the face and the body. With both, sample 1 has a black body crop and
    sample 2 a black face crop, which means that the crop is missing.
    """
    batches = [
        np.stack([make_random_image(f"{view}{index}", size, size) for index in range(4)])
        for view in ("face", "body")[:view_count]
    ]
    if view_count == 2:
        faces, bodies = batches
        bodies[1] = 0
        faces[2] = 0
    return batches


def sample_tensor(tensor, count=1024):
    """Return `count` elements of `tensor` at fixed random indices, or all if it has no more."""
    values = np.ravel(tensor)
    if values.size <= count:
        return values
    return values[np.random.RandomState(0).randint(0, values.size, count)]
