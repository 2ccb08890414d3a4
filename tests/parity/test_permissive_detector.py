"""examples/permissive_detector.py, with the published YuNet (face) and DETR (body) weights.

The example builds a detector from models that have permissive licences.
"""

import runpy
import sys

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.convert.weight_files import hub
from tests.support.files import REPOSITORY_ROOT
from tests.support.torch_parity import skip_if_download_fails

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def example_globals():
    """The example's global names. Skips if DETR cannot be downloaded."""
    module_globals = runpy.run_path(str(REPOSITORY_ROOT / "examples/permissive_detector.py"))
    with skip_if_download_fails():
        repository = hub.Repository(module_globals["BODY_MODEL"])
        for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
            repository.fetch_file(name)
    return module_globals


def test_each_face_is_paired_with_its_body(
    sample_directory, yunet_path, example_globals, tiny_model
):
    detector = example_globals["PermissiveDetector"](yunet_path)
    image = mj.read_image(sample_directory / "data/photos/three_astronauts.jpg")
    people = mj.Estimator(tiny_model, detector).from_image(image)
    assert len(people) == 3
    for person in people:
        # A box is reshaped to [[x0, y0], [x1, y1]].
        face_corners = np.reshape(person.face_box, (2, 2))
        body_corners = np.reshape(person.body_box, (2, 2))
        face_center, body_center = face_corners.mean(0), body_corners.mean(0)
        assert (body_corners[0] < face_center).all() and (face_center < body_corners[1]).all()
        assert face_corners[1, 1] < body_center[1]  # the face is in the upper half of the body
        assert person.age is not None

    blank_image = np.full((96, 128, 3), 128, np.uint8)
    detections = detector(blank_image)
    assert len(detections.faces) == len(detections.bodies) == 0


def test_script_prints_one_line_per_person(
    sample_directory, yunet_path, example_globals, monkeypatch, capsys
):
    path = sample_directory / "data/photos/three_astronauts.jpg"
    # "starter" is the small pretrained face model that ships in the package.
    arguments = [str(path), "--model", "starter", "--yunet", str(yunet_path)]
    monkeypatch.setattr(sys, "argv", ["permissive_detector.py", *arguments])
    example_globals["main"]()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    assert all("male" in line and "female" not in line for line in lines)
