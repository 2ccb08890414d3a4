"""Sampling and augmentation of training examples. A view is the face input or the body input."""

import contextlib

import numpy as np
import pytest

from mivolo_jax.data.examples import LabelledTransform
from mivolo_jax.data.loading import sampler
from mivolo_jax.data.loading.loader import Loader
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.data.records import Record
from mivolo_jax.vision import augment
from mivolo_jax.vision.augment import Augmentation
from tests.support.assertions import assert_same_tree
from tests.support.small_models import make_volo_spec

RECORD_COUNT = 16


def load_training_batches(augmentation, steps, shard=sampler.HostShard(), batch_size=8):
    transform = LabelledTransform(make_volo_spec(), augmentation)
    plan = sampler.plan_training_batches(RECORD_COUNT, batch_size, steps, seed=3, shard=shard)
    with (
        contextlib.closing(Loader(transform, process_count=0)) as loader,
        loader.prefetch_batches(make_synthetic_dataset(RECORD_COUNT), plan) as batches,
    ):
        return [batch.arrays for batch in batches]


def concatenate_batches(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def test_batch_depends_on_step_and_not_on_host_count():
    augmentation = Augmentation(randaugment=22, jitter=0.45, erase=0.5, flip=0.5, trim=True)
    global_batches = load_training_batches(augmentation, range(4))
    local_batches = [
        load_training_batches(augmentation, range(3, 4), sampler.HostShard(index, count=2))[0]
        for index in range(2)
    ]
    assert_same_tree(concatenate_batches(local_batches), global_batches[3])

    # Each synthetic record has a different age, so the ages identify the records.
    first_epoch_ages = concatenate_batches(global_batches[:2])["age"][:, 0]
    second_epoch_ages = concatenate_batches(global_batches[2:])["age"][:, 0]
    assert len(set(first_epoch_ages)) == RECORD_COUNT
    assert sorted(first_epoch_ages) == sorted(second_epoch_ages)
    assert list(first_epoch_ages) != list(second_epoch_ages)


def test_view_dropout_never_drops_both_views():
    augmentation = Augmentation(face_dropout=0.5, body_dropout=0.1, erase=1, randaugment=30)
    (batch,) = load_training_batches(augmentation, range(1), batch_size=600)
    # A dropped view is black.
    is_face_dropped = ~batch["face"].any(axis=(1, 2, 3))
    is_body_dropped = ~batch["body"].any(axis=(1, 2, 3))
    assert not (is_face_dropped & is_body_dropped).any()
    assert (is_face_dropped.mean(), is_body_dropped.mean()) == pytest.approx((0.5, 0.1), abs=0.06)


def test_last_remaining_view_is_not_dropped_and_example_without_views_has_no_labels():
    dataset = make_synthetic_dataset(1)
    (record,) = dataset.records
    rng = np.random.default_rng(0)
    transform = LabelledTransform(make_volo_spec(), Augmentation(face_dropout=1))
    record.body = (0, 0, 20, 20)  # below the minimum body size
    assert transform(record, dataset.read_image, rng)["face"].any()
    record.face = None
    assert transform(record, dataset.read_image, rng)["gender"] == -1  # -1 is a missing label


def test_zoom_is_centred_on_box_and_replicates_image_edge():
    y, x = np.mgrid[:100, :120].astype(np.uint8)
    image = np.dstack([x, y, x])  # each pixel holds its coordinates
    augmentation = Augmentation(zoom_in=0.5, zoom_out=0.5)
    # The image's right edge clips the box to 60 by 40 pixels, centred at (90, 40).
    box = (60, 20, 130, 60)
    widths = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        crop = augment.crop_with_zoom(image, box, augmentation, rng)
        height, width, _ = crop.shape
        assert abs(height - width * 40 / 60) < 1
        left, top = crop[0, 0, :2].tolist()
        assert abs(left + width / 2 - 90) <= 0.5
        assert abs(top + height / 2 - 40) <= 0.5
        np.testing.assert_array_equal(crop[0, :, 0], np.minimum(left + np.arange(width), 119))
        widths.append(width)
    # The widths cover the range from 0.5 to 1.5 times the box width.
    assert 30 <= min(widths) < 33
    assert 87 < max(widths) <= 90


def test_transform_applies_zoom_to_face_view():
    image = np.zeros((100, 100, 3), np.uint8)
    image[25:75, 25:75] = 255
    transform = LabelledTransform(make_volo_spec(two_views=False), Augmentation(zoom_in=0.5))
    faces = [
        transform(Record("a"), lambda _: image, np.random.default_rng(seed))["face"]
        for seed in range(50)
    ]
    white_fractions = np.mean(faces, axis=(1, 2, 3)) / 255
    # The white square fills a quarter of the unzoomed image, and all of it at the maximum zoom.
    assert 0.24 < white_fractions.min() < 0.3
    assert white_fractions.max() > 0.85
