"""Resizing a crop to a model's input size, with the same pixels as mivolo_jax."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

_MAX_ASPECT_RATIO = 16  # a more elongated image is cropped before resizing, to limit memory use
_WEIGHT_SCALE = 2048  # OpenCV's interpolation weights have 11 fractional bits


def resize_crop(image: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Resize a crop.

    Args:
        image: uint8 [height, width, 3].
        preprocessing: The fields of mivolo_jax's `Preprocessing`. "fit" is the resizing mode, and
            "resize" is the side length before the centre crop, or None for "size".

    Returns:
        uint8 [size, size, 3].
    """
    if preprocessing["fit"] == "letterbox":
        return _resize_and_pad(image, preprocessing["size"])
    return _resize_and_crop(image, preprocessing)


def _resize_and_pad(image: np.ndarray, size: int) -> np.ndarray:
    scale = size / max(image.shape[:2])
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    output = np.zeros((size, size, 3), np.uint8)
    output[top : top + height, left : left + width] = _resize_bilinearly(image, height, width)
    return output


def _resize_bilinearly(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Reproduce the fixed-point arithmetic of OpenCV's INTER_LINEAR, without importing OpenCV.

    Pillow antialiases and PyTorch rounds differently, so either would change the predictions.
    """
    source_rows = _compute_source_pixels(image.shape[0], height)
    source_columns = _compute_source_pixels(image.shape[1], width)
    (left_columns, left_weights), (right_columns, right_weights) = source_columns
    # The shifts by 4, 16 and 2 remove the 22 fractional bits of the two weights. Starting the sum
    # at 2 makes the last shift round to the nearest integer.
    total = np.full((height, width, 3), 2, np.int32)
    for rows, row_weights in source_rows:
        weighted_rows = image[np.ix_(rows, left_columns)] * left_weights[:, None]
        weighted_rows += image[np.ix_(rows, right_columns)] * right_weights[:, None]
        total += ((weighted_rows >> 4) * row_weights[:, None, None]) >> 16
    return (total >> 2).astype(np.uint8)


def _compute_source_pixels(length: int, new_length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (indices, integer weights) of the two source pixels of each output pixel."""
    step = 1 / (new_length / length)  # rounds as OpenCV does, unlike length / new_length
    positions = ((np.arange(new_length) + 0.5) * step - 0.5).astype(np.float32)
    starts = np.floor(positions)
    fractions = positions - starts
    return [
        (indices.clip(0, length - 1).astype(int), np.rint(weights * _WEIGHT_SCALE).astype(np.int32))
        for indices, weights in ((starts, 1 - fractions), (starts + 1, fractions))
    ]


def _resize_and_crop(image: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    size = preprocessing["size"]
    height = width = resize_size = preprocessing["resize"] or size
    if preprocessing["fit"] == "crop":
        shorter_side = min(image.shape[:2])
        max_length = _MAX_ASPECT_RATIO * shorter_side
        top, left = (max(side - max_length, 0) // 2 for side in image.shape[:2])
        image = image[top : top + max_length, left : left + max_length]
        height, width = (int(resize_size * side / shorter_side) for side in image.shape[:2])
    resample = Image.Resampling[preprocessing["interpolation"].upper()]
    resized_image = Image.fromarray(image).resize((width, height), resample)
    top, left = (
        _get_crop_offset(side - size, preprocessing["round_offset"]) for side in (height, width)
    )
    return np.asarray(resized_image.crop((left, top, left + size, top + size)))


def _get_crop_offset(excess_pixels: int, round_offset: bool) -> int:
    """Return the offset of a centre crop from a side that is `excess_pixels` longer than the crop.

    The offset is rounded as in torchvision if `round_offset`, and otherwise as in transformers.
    """
    if not round_offset:
        return excess_pixels // 2
    if excess_pixels < 0:  # the image is padded, and torchvision rounds toward zero
        return -(-excess_pixels // 2)
    return round(excess_pixels / 2)
