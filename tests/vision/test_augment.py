"""Training augmentation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.vision import augment
from tests.support.random_images import make_random_image


@pytest.mark.parametrize("name", augment.RANDAUGMENT_OPERATIONS)
def test_operation_changes_pixels_and_preserves_shape_and_dtype(name):
    image = make_random_image("augment", 32, 32)
    for strength in (-1.0, 0.73):
        augmented = augment.RANDAUGMENT_OPERATIONS[name](image, strength)
        assert (augmented.shape, augmented.dtype) == (image.shape, np.uint8)
        assert augmented.any()
        assert (augmented != image).any()


@given(st.integers(0, 10**6))
def test_views_receive_identical_augmentation(seed):
    image = make_random_image("augment", 32, 32)
    augmentation = augment.Augmentation(randaugment=22, erase=0.5, flip=0.5)
    rng = np.random.default_rng(seed)
    face, body = augment.augment_views([image, image.copy()], augmentation, rng)
    np.testing.assert_array_equal(face, body)
    np.testing.assert_array_equal(image, make_random_image("augment", 32, 32))
