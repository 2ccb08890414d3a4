"""Box validation, face-body pairing, cropping and resizing."""

import hashlib
import platform

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.errors import UserError
from mivolo_jax.spec import Preprocessing
from mivolo_jax.vision import boxes, crops
from tests.support import reference_data
from tests.support.random_images import make_random_image

# The reference hashes depend on the OpenCV version and the CPU architecture.
IS_REFERENCE_PLATFORM = cv2.__version__.startswith("5.") and platform.machine() == "x86_64"

box_strategy = st.builds(
    lambda x, y, width, height: (x, y, x + width, y + height),
    st.integers(-50, 250),
    st.integers(-50, 250),
    st.integers(0, 300),
    st.integers(0, 300),
)
person_strategy = st.tuples(st.none() | box_strategy, st.none() | box_strategy)
rules_strategy = st.sampled_from(list(crops.CROP_RULES.values()))


def assert_crop_matches_reference(crop, reference):
    """Assert that `crop`, letterboxed to 224 pixels, has the statistics in `reference`."""
    assert (crop is None) == (reference is None)
    if reference is None:
        return
    resized = crops.letterbox(crop, 224)
    assert (resized.max(-1) == 0).sum() == reference["black_pixels"]
    assert resized.mean() == pytest.approx(reference["mean"], abs=0.01)
    if IS_REFERENCE_PLATFORM:
        assert hashlib.sha256(resized.tobytes()).hexdigest()[:16] == reference["sha256"]


@pytest.mark.parametrize(
    "scene", reference_data.read_manifest("crops/from_detections"), ids=lambda scene: scene["name"]
)
def test_pairs_and_crops_match_original_demo(scene):
    # Each scene has the boxes of one image, and the results of the original MiVOLO code for them.
    image = make_random_image(scene["name"], scene["height"], scene["width"])
    detections = boxes.Detections(scene["faces"], scene["bodies"])
    index_pairs = boxes.pair_faces_with_bodies(detections.faces, detections.bodies)
    people = boxes.get_paired_boxes(detections)
    reference_by_index_pair = {(pair["face"], pair["body"]): pair for pair in scene["pairs"]}
    assert set(index_pairs) == set(reference_by_index_pair)
    for index, index_pair in enumerate(index_pairs):
        other_people = people[:index] + people[index + 1 :]
        face, body = crops.crop_person(image, people[index], other_people, crops.DETECTION_RULES)
        assert_crop_matches_reference(face, reference_by_index_pair[index_pair]["face_crop"])
        assert_crop_matches_reference(body, reference_by_index_pair[index_pair]["body_crop"])


def test_trim_removes_erased_border_but_not_erased_interior():
    image = make_random_image("trim", 200, 200)
    person = (120, 90, 140, 110), (0, 0, 200, 200)  # the face is erased in the body's interior
    neighbours = [(None, (-100, 0, 110, 200))]  # erases the first 110 columns
    _, untrimmed = crops.crop_person(image, person, neighbours, crops.ANNOTATION_RULES)
    _, trimmed = crops.crop_person(image, person, neighbours, crops.ANNOTATION_RULES, trim=True)
    np.testing.assert_array_equal(trimmed, untrimmed[:, 110:])
    assert not trimmed[90:110, 10:30].any()


@given(person_strategy, st.lists(person_strategy, max_size=3), rules_strategy, st.booleans())
def test_arbitrary_boxes_give_valid_crop_or_none(person, neighbours, rules, trim):
    image = np.full((180, 220, 3), 7, np.uint8)
    for crop in crops.crop_person(image, person, neighbours, rules, trim):
        assert crop is None or crop.any()
        assert crops.resize_to_model_input(crop, Preprocessing(32)).shape == (32, 32, 3)
    assert (image == 7).all()  # the input is not modified


@given(
    st.integers(1, 3000),
    st.integers(1, 60),
    st.sampled_from(["letterbox", "crop", "stretch"]),
    st.integers(20, 40),
)
def test_any_aspect_ratio_is_resized_to_input_shape(long_side, short_side, resize_mode, resize):
    for shape in ((long_side, short_side, 3), (short_side, long_side, 3)):
        resized = crops.resize_to_model_input(
            np.full(shape, 9, np.uint8), Preprocessing(32, fit=resize_mode, resize=resize)
        )
        assert resized.shape == (32, 32, 3)
        assert resized[15, 15, 0] == 9


@given(st.lists(box_strategy, max_size=5), st.lists(box_strategy, max_size=5))
def test_pairing_uses_every_box_once(faces, bodies):
    pairs = boxes.pair_faces_with_bodies(boxes.as_boxes(faces), boxes.as_boxes(bodies))
    assert sorted(face for face, _ in pairs if face is not None) == list(range(len(faces)))
    assert sorted(body for _, body in pairs if body is not None) == list(range(len(bodies)))


@pytest.mark.parametrize("faces", [[1, 2, 3, 4], [[5, 5, 1, 9]], [[0, 0, np.nan, 1]], [["a"] * 4]])
def test_invalid_boxes_are_rejected(faces):
    with pytest.raises(UserError, match="x0, y0, x1, y1"):
        boxes.Detections(faces)


@given(st.lists(person_strategy, max_size=6), rules_strategy)
def test_neighbours_give_same_crop_as_all_other_people(people, rules):
    image = np.full((180, 220, 3), 7, np.uint8)
    for index, neighbours in enumerate(crops.find_neighbours(people)):
        other_people = people[:index] + people[index + 1 :]
        _, actual = crops.crop_person(image, people[index], neighbours, rules)
        _, expected = crops.crop_person(image, people[index], other_people, rules)
        np.testing.assert_array_equal(actual, expected)


def test_only_overlapping_people_are_neighbours():
    # A row of bodies, each of which overlaps the next by 10 pixels.
    people = [(None, (50 * index, 0, 50 * index + 60, 100)) for index in range(1000)]
    neighbour_counts = [len(neighbours) for neighbours in crops.find_neighbours(people)]
    assert neighbour_counts == [1] + [2] * 998 + [1]
