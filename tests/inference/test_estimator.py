"""Calling a `Model`, and the `Estimator` methods that take pixels.

A view is a face crop or a body crop; a black or None view is missing. The logits of `tiny_model`
are (male, female, age), and its age in years is 48 + 94 * logit. A `Picture` wraps one in-memory
image and its (face, body) boxes; (None, None) selects the full image.
"""

import jax
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.decode import decode_logits
from mivolo_jax.inference import runner
from mivolo_jax.vision import crops
from tests.support.random_images import make_random_crops, make_random_image
from tests.support.small_models import make_volo_spec


@pytest.mark.slow
def test_missing_views_and_chunking_match_flax_module(tiny_model):
    faces, bodies = make_random_crops(19), make_random_crops(19, seed_name="body")
    faces[1:8] = 0
    bodies[8:16] = 0
    bodies[0] = 0
    apply_module = jax.jit(tiny_model.module.apply)
    for actual, module_inputs in (
        (tiny_model(faces, bodies), (faces, bodies)),
        (tiny_model(bodies=bodies), (np.zeros_like(faces), bodies)),
    ):
        expected = apply_module(tiny_model.variables, *module_inputs)
        np.testing.assert_allclose(actual.logits, expected.logits, atol=2e-6)
        np.testing.assert_allclose(actual.embedding, expected.embedding, atol=1e-5)
    device_array_output = tiny_model(jax.device_put(faces), jax.device_put(bodies))
    np.testing.assert_allclose(
        device_array_output.logits, tiny_model(faces, bodies).logits, atol=2e-6
    )
    assert tiny_model(faces[:0], None).logits.shape == (0, 3)


def test_varying_row_counts_compile_bounded_number_of_shapes(tiny_model):
    runner._get_programs.cache_clear()
    model = mj.Model(tiny_model.weights)
    for row_count in range(1, 20):
        model(make_random_crops(row_count), make_random_crops(row_count))
    # `trunk` is the jitted function for the layers after the stems.
    assert model._runner._programs.trunk._cache_size() <= len(runner.list_batch_sizes(32, "cpu"))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ((make_random_crops(1) / 255, None), "uint8"),
        ((make_random_crops(1).transpose(0, 3, 1, 2), None), "height, width, 3"),
        ((make_random_crops(1, size=48), None), "takes 32x32"),
        ((make_random_crops(1), make_random_crops(2)), "different lengths"),
        ((None, None), "Every view is None"),
        ((make_random_crops(1),) * 3, "face, body"),
    ],
)
def test_invalid_model_inputs_are_rejected(tiny_model, views, message):
    with pytest.raises(mj.UserError, match=message):
        tiny_model(*views)


def test_logits_decode_to_years_and_probabilities():
    decoded = decode_logits(make_volo_spec(), np.array([[2.0, 0.0, 0.25], [0.0, 1.0, -3.0]]))
    np.testing.assert_allclose(decoded["age"], [48 + 0.25 * 94, 0])
    np.testing.assert_allclose(decoded["gender"][:, 0], [0.880797, 0.268941], atol=1e-6)


def test_from_crops_matches_model_logits(tiny_model):
    face, body = make_random_image("face", 50, 41), make_random_image("body", 130, 60)
    people = mj.Estimator(tiny_model).from_crops(
        faces=[face, None, None], bodies=[body, body, None]
    )
    face_batch, body_batch = crops.letterbox(face, 32)[None], crops.letterbox(body, 32)[None]
    model_inputs = [(face_batch, body_batch), (None, body_batch)]
    for person, inputs in zip(people[:2], model_inputs, strict=True):
        male_logit, female_logit, age_logit = tiny_model(*inputs).logits[0]
        assert person.age == pytest.approx(age_logit * 94 + 48, abs=1e-3)
        assert person.gender == ("male" if male_logit > female_logit else "female")
        expected_probability = 1 / (1 + np.exp(-abs(male_logit - female_logit)))
        assert person.gender_probability == pytest.approx(expected_probability, abs=1e-5)
    assert people[2] == mj.Person()
    with pytest.raises(mj.UserError, match="uint8"):
        mj.Estimator(tiny_model).from_crops([face.astype(float)])


def test_from_boxes_matches_from_crops_and_custom_detector(tiny_model):
    image = make_random_image("scene", 200, 300)
    faces = [[210, 10, 240, 40], [20, 10, 50, 40]]
    bodies = [[0, 0, 80, 190], [200, 0, 280, 190], [120, 0, 130, 20]]
    people = mj.Estimator(tiny_model).from_boxes(image, faces, bodies)
    assert [(person.face_box, person.body_box) for person in people] == [
        (faces[0], bodies[1]),
        (faces[1], bodies[0]),
        (None, bodies[2]),
    ]
    body_crop = image[:190, :80].copy()
    body_crop[10:40, 20:50] = 0  # The face is erased from the body crop.
    (expected,) = mj.Estimator(tiny_model).from_crops([image[10:40, 20:50]], [body_crop])
    assert people[1].age == pytest.approx(expected.age, abs=1e-3)
    assert people[2].age is None  # The body box is too small to crop.
    estimator_with_detector = mj.Estimator(tiny_model, lambda _: mj.Detections(faces, bodies))
    assert estimator_with_detector.from_image(image) == people
    assert mj.Estimator(tiny_model, lambda _: mj.Detections()).from_image(image) == []
    with pytest.raises(mj.UserError, match="needs a detector"):
        mj.Estimator(tiny_model).from_image(image)


def test_stream_preserves_tag_and_stores_detected_boxes(tiny_model):
    estimator = mj.Estimator(tiny_model)
    estimator.detector = lambda image: mj.Detections([[5, 6, 40, 50]], face_scores=[0.5])
    tag = object()
    picture = mj.Picture(make_random_image("scene", 60, 60), tag=tag)
    ((returned_picture, (person,)),) = estimator.stream([picture])
    assert returned_picture is picture
    assert picture.tag is tag
    assert (picture.boxes, picture.scores) == ([([5, 6, 40, 50], None)], [(0.5, None)])
    assert (person.face_box, person.face_score) == ([5, 6, 40, 50], 0.5)


def test_stream_prefetch_is_bounded(tiny_model):
    consumed_indices = []

    def generate_pictures():
        for index in range(10**6):
            consumed_indices.append(index)
            yield mj.Picture(make_random_crops(1)[0], [(None, None)])

    next(mj.Estimator(tiny_model).stream(generate_pictures()))
    assert len(consumed_indices) < 600
