"""The official pretrained weights, compared with PyTorch and with published values.

Run these tests with `make test-official`. A test is skipped if a file that it needs is unavailable.
"""

import os

import numpy as np
import pytest
import torch

import mivolo_jax as mj
from mivolo_jax.spec import AgeScale
from mivolo_jax.vision.crops import resize_to_model_input
from tests.support.files import REPOSITORY_ROOT
from tests.support.torch_parity import skip_if_download_fails

pytestmark = pytest.mark.official

BEIT_HUB_ID = "microsoft/beit-base-patch16-224"
IMAGE = mj.read_image(REPOSITORY_ROOT / "examples/astronaut.jpg")
# Boxes in `IMAGE`, as [x0, y0, x1, y1] in pixels.
FACE_BOX = [178, 62, 268, 175]
BODY_BOX = [20, 14, 366, 511]


def get_path_or_skip(variable_name, file_description):
    """Return the path in an environment variable, or skip the test if the variable is unset."""
    if not os.environ.get(variable_name):
        pytest.skip(f"set {variable_name} to the path of {file_description}")
    return os.environ[variable_name]


@pytest.mark.parametrize(
    "hub_id", ["iitolstykh/mivolo_v2", "timm/volo_d1_224.sail_in1k", f"{BEIT_HUB_ID}-pt22k-ft22k"]
)
def test_official_model_matches_pytorch(hub_id):
    x0, y0, x1, y1 = FACE_BOX
    with skip_if_download_fails():
        result = mj.compare(hub_id, images=[IMAGE, IMAGE[y0:y1, x0:x1]])
    assert result.passed, str(result)


def test_mivolo_v2_predicts_age_and_gender():
    with skip_if_download_fails():
        model = mj.load("iitolstykh/mivolo_v2")
    assert (model.spec.age_scale, model.spec.preprocessing.size) == (AgeScale(0, 122, 61), 384)
    (person,) = mj.Estimator(model).from_boxes(IMAGE, [FACE_BOX], [BODY_BOX])
    assert person.gender == "female"
    assert 30 < person.age < 55


def test_default_detector_finds_face_and_body():
    with skip_if_download_fails():
        detector = mj.load_detector()
    detections = detector(IMAGE)
    assert detector.classes == ["person", "face"]
    assert len(detections.bodies) >= 1
    np.testing.assert_allclose(detections.faces[0], FACE_BOX, atol=20)


@pytest.mark.parametrize(
    ("hub_id", "expected_logits", "expected_class_index"),
    [
        (BEIT_HUB_ID, [-1.2385, -1.0987, -1.0108], 281),
        (f"{BEIT_HUB_ID}-pt22k-ft22k", [2.2288, 2.4671, 0.7395], 2397),
    ],
)
def test_beit_matches_published_logits(hub_id, expected_logits, expected_class_index):
    image = mj.read_image(get_path_or_skip("MIVOLO_COCO_39769", "COCO val2017's image 39769"))
    with skip_if_download_fails():
        model = mj.load(hub_id, "float32")
    logits = model(resize_to_model_input(image, model.spec.preprocessing)[None]).logits[0]
    np.testing.assert_allclose(logits[:3], expected_logits, atol=1e-3)
    assert logits.argmax() == expected_class_index


def test_imdb_face_model_matches_published_logits():
    path = get_path_or_skip("MIVOLO_IMDB_FACE", "the face-only IMDB age and gender .pth.tar")
    model = mj.load(path, "float32")
    torch.manual_seed(0)  # the expected logits are for this random input
    pixels = torch.randn(1, 3, 224, 224).permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose(
        model.module.apply(model.variables, pixels).logits[0],
        [0.018213, -0.072361, -0.116727],
        atol=1e-4,
    )
