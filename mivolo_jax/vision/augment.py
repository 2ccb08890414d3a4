"""Training augmentation of RGB uint8 crops.

A view is one of the crops that a model takes for a person: the face or the body.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mivolo_jax.vision.boxes import Box

Generator = np.random.Generator

_PIXEL_VALUES = np.arange(256, dtype=np.uint8)
_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_MAX_WINDOW_ATTEMPTS = 10
_RANDAUGMENT_OPERATION_COUNT = 2
_RANDAUGMENT_MAX_MAGNITUDE = 30
_ERASE_AREA_RANGE = (0.02, 1 / 3)  # as fractions of the image
_ERASE_MAX_ASPECT_RATIO = 3.3


@dataclass(frozen=True)
class Augmentation:
    """The `augment` section of a training config. The defaults disable every augmentation.

    The field names are the config's keys.

    Attributes:
        randaugment: The RandAugment magnitude, from 0 to 30.
        jitter: The `magnitude` of `jitter_box`, which randomly translates and scales each box.
        erase: The probability of replacing a random rectangle with noise.
        flip: The probability of a horizontal flip.
        face_dropout: The probability of dropping the face crop of a sample that has both crops.
        body_dropout: The probability of dropping the body crop of such a sample.
        whole_image: The probability of using the full image instead of the face box.
        zoom_in: The face box is scaled by a random factor of at least `1 - zoom_in`.
        zoom_out: The random scale factor of the face box is at most `1 + zoom_out`.
        min_area: The minimum area fraction of a random resized crop. 1 disables it.
        trim: Whether to remove the borders of a body crop where other people were erased.
    """

    randaugment: float = 0.0
    jitter: float = 0.0
    erase: float = 0.0
    flip: float = 0.0
    face_dropout: float = 0.0
    body_dropout: float = 0.0
    whole_image: float = 0.0
    zoom_in: float = 0.0
    zoom_out: float = 0.0
    min_area: float = 1.0
    trim: bool = False


def jitter_box(box: Any, magnitude: float, rng: Generator) -> Any:
    """Randomly translate and scale a box.

    Args:
        box: x0, y0, x1, y1 in pixels, or None.
        magnitude: Along each axis, the centre and the side length each change by up to
            `magnitude / 2` times the side length.
        rng: The random number generator.

    Returns:
        The new box, which may extend beyond the image, or None if `box` is None.
    """
    if box is None or not magnitude:
        return box
    changes = rng.uniform(-magnitude / 2, magnitude / 2, 4).tolist()
    x_shift, y_shift, width_change, height_change = changes
    width, height = box[2] - box[0], box[3] - box[1]
    x0 = box[0] + (x_shift - width_change / 2) * width
    y0 = box[1] + (y_shift - height_change / 2) * height
    return x0, y0, x0 + (1 + width_change) * width, y0 + (1 + height_change) * height


def crop_with_zoom(
    image: np.ndarray, box: Any, augmentation: Augmentation, rng: Generator
) -> np.ndarray:
    """Crop a box that is randomly scaled about its centre, to simulate different detectors.

    Args:
        image: uint8 [height, width, 3].
        box: x0, y0, x1, y1 in pixels.
        augmentation: Provides `zoom_in` and `zoom_out`.
        rng: The random number generator.

    Returns:
        The crop at its original resolution. Outside the image, the edge pixels are replicated.
    """
    height, width = image.shape[:2]
    corners = np.reshape(box, (2, 2)).clip(0, (width, height))
    scale = rng.uniform(1 - augmentation.zoom_in, 1 + augmentation.zoom_out)
    size = np.maximum(np.rint(scale * (corners[1] - corners[0])), 1)
    x0, y0 = np.rint(corners.mean(0) - size / 2)
    translation = np.array([[1, 0, -x0], [0, 1, -y0]])
    crop_size = int(size[0]), int(size[1])
    return cv2.warpAffine(
        image, translation, crop_size, flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
    )


def _sample_window(
    height: int,
    width: int,
    area_range: tuple[float, float],
    max_aspect_ratio: float,
    rng: Generator,
) -> Box:
    """Sample a box whose area fraction is in `area_range`, or fall back to the full image."""
    for _ in range(_MAX_WINDOW_ATTEMPTS):
        area = rng.uniform(*area_range) * height * width
        aspect_ratio = max_aspect_ratio ** rng.uniform(-1, 1)
        window_width = round((area * aspect_ratio) ** 0.5)
        window_height = round((area / aspect_ratio) ** 0.5)
        if 0 < window_width <= width and 0 < window_height <= height:
            x0 = int(rng.integers(width - window_width + 1))
            y0 = int(rng.integers(height - window_height + 1))
            return x0, y0, x0 + window_width, y0 + window_height
    return 0, 0, width, height


def random_resized_crop(
    image: np.ndarray, size: int, min_area: float, rng: Generator
) -> np.ndarray:
    """Crop a random window with an aspect ratio between 3/4 and 4/3, and resize it to a square.

    Args:
        image: uint8 [height, width, 3].
        size: The output height and width, in pixels.
        min_area: The minimum area of the window, as a fraction of the image.
        rng: The random number generator.

    Returns:
        uint8 [size, size, 3].
    """
    x0, y0, x1, y1 = _sample_window(image.shape[0], image.shape[1], (min_area, 1), 4 / 3, rng)
    interpolation = cv2.INTER_AREA if min(x1 - x0, y1 - y0) > size else cv2.INTER_LINEAR
    return cv2.resize(image[y0:y1, x0:x1], (size, size), interpolation=interpolation)


def augment_views(
    views: list[np.ndarray], augmentation: Augmentation, rng: Generator
) -> list[np.ndarray]:
    """Apply a flip, RandAugment and random erasing, with the same random values for every view.

    Args:
        views: The crops of one sample, each uint8 [size, size, 3]. They are not modified.
        augmentation: Provides `flip`, `randaugment` and `erase`.
        rng: The random number generator.

    Returns:
        The augmented crops, with unchanged shapes.
    """
    if rng.random() < augmentation.flip:
        views = [cv2.flip(view, 1) for view in views]
    if augmentation.randaugment:
        views = _apply_randaugment(views, augmentation.randaugment, rng)
    if views and rng.random() < augmentation.erase:
        views = _erase_random_window(views, rng)
    return views


def _apply_randaugment(
    views: list[np.ndarray], magnitude: float, rng: Generator
) -> list[np.ndarray]:
    """Apply each of two random operations with probability 0.5, identically to all `views`."""
    for _ in range(_RANDAUGMENT_OPERATION_COUNT):
        if rng.random() < 0.5:
            name = _OPERATION_NAMES[rng.integers(len(_OPERATION_NAMES))]
            operation = RANDAUGMENT_OPERATIONS[name]
            sign = 1 if rng.random() < 0.5 else -1
            strength = magnitude / _RANDAUGMENT_MAX_MAGNITUDE * sign
            views = [operation(view, strength) for view in views]
    return views


def _erase_random_window(views: list[np.ndarray], rng: Generator) -> list[np.ndarray]:
    size = len(views[0])
    x0, y0, x1, y1 = _sample_window(size, size, _ERASE_AREA_RANGE, _ERASE_MAX_ASPECT_RATIO, rng)
    noise = np.frombuffer(rng.bytes((y1 - y0) * (x1 - x0) * 3), np.uint8)
    erased_views = [view.copy() for view in views]
    for view in erased_views:
        view[y0:y1, x0:x1] = noise.reshape(y1 - y0, x1 - x0, 3)
    return erased_views


def _warp_affine(image: np.ndarray, matrix: Any) -> np.ndarray:
    return cv2.warpAffine(image, np.asarray(matrix, np.float64), (image.shape[1], image.shape[0]))


def _blend_images(image: np.ndarray, baseline: np.ndarray, strength: float) -> np.ndarray:
    """Move `image` towards `baseline` if `strength` is negative, and away from it if positive."""
    return cv2.addWeighted(image, 1 + 0.9 * strength, baseline, -0.9 * strength, 0)


def _to_greyscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _apply_lookup_table(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _maximize_contrast(image: np.ndarray, strength: float) -> np.ndarray:
    channels: list[Any] = [
        cv2.normalize(channel, np.empty_like(channel), 0, 255, cv2.NORM_MINMAX)
        for channel in cv2.split(image)
    ]
    return cv2.merge(channels)


def _equalize_histogram(image: np.ndarray, strength: float) -> np.ndarray:
    return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])


def _invert_image(image: np.ndarray, strength: float) -> np.ndarray:
    return cv2.bitwise_not(image)


def _posterize_image(image: np.ndarray, strength: float) -> np.ndarray:
    cleared_bit_count = min(4 + int(4 * abs(strength)), 7)
    return image & np.uint8((0xFF << cleared_bit_count) & 0xFF)


def _solarize_image(image: np.ndarray, strength: float) -> np.ndarray:
    threshold = 256 * (1 - abs(strength))
    table = np.where(threshold > _PIXEL_VALUES, _PIXEL_VALUES, 255 - _PIXEL_VALUES)
    return _apply_lookup_table(image, table)


def _brighten_dark_pixels(image: np.ndarray, strength: float) -> np.ndarray:
    increments = np.where(_PIXEL_VALUES < 128, int(110 * abs(strength)), 0)
    return _apply_lookup_table(image, _PIXEL_VALUES + increments)


def _adjust_saturation(image: np.ndarray, strength: float) -> np.ndarray:
    return _blend_images(image, cv2.cvtColor(_to_greyscale(image), cv2.COLOR_GRAY2RGB), strength)


def _adjust_contrast(image: np.ndarray, strength: float) -> np.ndarray:
    mean_luminance = cv2.mean(_to_greyscale(image))[0]
    table = _PIXEL_VALUES * (1 + 0.9 * strength) - 0.9 * strength * mean_luminance
    return _apply_lookup_table(image, table)


def _adjust_brightness(image: np.ndarray, strength: float) -> np.ndarray:
    return _apply_lookup_table(image, _PIXEL_VALUES * (1 + 0.9 * strength))


def _adjust_sharpness(image: np.ndarray, strength: float) -> np.ndarray:
    return _blend_images(image, cv2.filter2D(image, -1, _SMOOTHING_KERNEL), strength)


def _rotate_image(image: np.ndarray, strength: float) -> np.ndarray:
    centre = (image.shape[1] - 1) / 2, (image.shape[0] - 1) / 2
    return _warp_affine(image, cv2.getRotationMatrix2D(centre, 30 * strength, 1))


def _shear_x(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0.3 * strength, -0.15 * strength * len(image)], [0, 1, 0]])


def _shear_y(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0], [0.3 * strength, 1, -0.15 * strength * len(image)]])


def _translate_x(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0.45 * strength * len(image)], [0, 1, 0]])


def _translate_y(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0], [0, 1, 0.45 * strength * len(image)]])


# The RandAugment operations. Each takes a square image and a strength in [-1, 1]; some ignore the
# strength or its sign. The constants in the functions, such as 30 degrees of rotation, are the
# effects at full strength. Operations are sampled by index, so reordering them changes the results
# for a given seed.
RANDAUGMENT_OPERATIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "autocontrast": _maximize_contrast,
    "equalize": _equalize_histogram,
    "invert": _invert_image,
    "posterize": _posterize_image,
    "solarize": _solarize_image,
    "solarize_add": _brighten_dark_pixels,
    "saturation": _adjust_saturation,
    "contrast": _adjust_contrast,
    "brightness": _adjust_brightness,
    "sharpness": _adjust_sharpness,
    "rotate": _rotate_image,
    "shear_x": _shear_x,
    "shear_y": _shear_y,
    "translate_x": _translate_x,
    "translate_y": _translate_y,
}
_OPERATION_NAMES = list(RANDAUGMENT_OPERATIONS)
