"""Reproducible random images. Each seed is derived from a name."""

import zlib

import numpy as np
from PIL import Image


def make_named_rng(seed_name):
    """Return a random number generator whose seed is derived from `seed_name`."""
    # Unlike `Generator`, `RandomState` produces the same values in every NumPy release.
    return np.random.RandomState(zlib.crc32(seed_name.encode()))


def make_random_image(seed_name, height, width):
    """Return uint8 [height, width, 3] of noisy tiles, none black, determined by `seed_name`."""
    rng = make_named_rng(seed_name)
    base_color = rng.randint(1, 128, 3)
    tile_height, tile_width = 13, 17
    tile_colors = rng.randint(0, 64, (height // tile_height + 1, width // tile_width + 1, 3))
    tiles = tile_colors[np.arange(height)[:, None] // tile_height, np.arange(width) // tile_width]
    noise = rng.randint(0, 64, (height, width, 3))
    return (base_color + tiles + noise).astype(np.uint8)


def make_random_crops(count, size=32, seed_name="crop"):
    """Return random uint8 [count, size, size, 3], whose seed is derived from `seed_name`."""
    return np.stack(
        [make_random_image(f"{seed_name}{index}", size, size) for index in range(count)]
    )


def save_random_image(path, height=48, width=40):
    """Write a random image, whose seed is derived from the file name, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_random_image(path.name, height, width)).save(path)
    return path
