"""The baselines of `benchmarks.host`, which decode and crop images with OpenCV.

They are in a separate module so that `DataLoader` workers do not import JAX.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.images import BODY_BOX, FACE_BOX

CROP_SIZE = 224


def _decode_image(path: Path) -> np.ndarray:
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)


def _slice_box(image: np.ndarray, box: Sequence[int]) -> np.ndarray:
    left, top, right, bottom = box
    return image[top:bottom, left:right]


def decode_and_resize(paths: Sequence[Path]) -> None:
    """Decode each of `paths` and resize its face and body boxes, with no other processing."""
    for path in paths:
        image = _decode_image(path)
        for box in (FACE_BOX, BODY_BOX):
            cv2.resize(_slice_box(image, box), (CROP_SIZE, CROP_SIZE))


def _letterbox(crop: np.ndarray) -> np.ndarray:
    scale = CROP_SIZE / max(crop.shape[:2])
    height, width = (round(side * scale) for side in crop.shape[:2])
    top, left = (CROP_SIZE - height) // 2, (CROP_SIZE - width) // 2
    output = np.zeros((CROP_SIZE, CROP_SIZE, 3), np.uint8)
    output[top : top + height, left : left + width] = cv2.resize(crop, (width, height))
    return output


class FaceBodyDataset(torch.utils.data.Dataset):
    """Yields the crops that `mivolo predict` makes: the face, and the body with the face erased."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image = _decode_image(self.paths[index])
        face = _letterbox(_slice_box(image, FACE_BOX))
        _slice_box(image, FACE_BOX)[:] = 0
        return face, _letterbox(_slice_box(image, BODY_BOX))


def disable_opencv_threads(worker_index: int) -> None:
    """Make OpenCV single-threaded. Pass it as a `DataLoader`'s `worker_init_fn`."""
    cv2.setNumThreads(0)
