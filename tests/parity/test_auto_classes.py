"""Exported age models, loaded by transformers in an environment without JAX or this package."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sysconfig
import venv
from pathlib import Path

import click
import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub.cli.hf import app as hf_app
from PIL import ExifTags, Image, ImageCms

import mivolo_jax as mj
from mivolo_jax.convert.export.remote_code.image_processing_age import MivoloImageProcessor
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.numerics.torch_reference import run_torch_reference
from mivolo_jax.vision.crops import resize_to_model_input
from tests.support import age_models, documentation
from tests.support.assertions import assert_same_tree
from tests.support.random_images import make_random_image, save_random_image
from tests.support.small_models import make_volo_spec

pytestmark = pytest.mark.parity

EXCLUDED_PACKAGES = ("jax", "flax", "mivolo", "cv2", "opencv", "timm", "torchvision")
# By model name, the combinations of input crops for which the model has age intervals.
CALIBRATED_VIEWS = {"mivolo": ["face", "face+body"], "dinov2": ["face"]}
FACE, BODY = make_random_image("face", 71, 53), make_random_image("body", 190, 64)
SMALL_FACE, BLACK_IMAGE = make_random_image("small", 9, 14), np.zeros((20, 30, 3), np.uint8)
DARK_FACE = np.full((40, 40, 3), (0, 1, 0), np.uint8)  # almost black, but not a missing crop
# One entry per person. None and an entirely black image both mean that the crop is missing.
FACES = [FACE, SMALL_FACE, None, None, FACE, DARK_FACE]
BODIES = [BODY, None, BODY, None, BLACK_IMAGE, None]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED_TAGS = {b"rXYZ": b"bXYZ", b"bXYZ": b"rXYZ"}  # the red and blue primaries of an ICC profile
ICC_PROFILES = {
    "none": None,
    "srgb": SRGB_PROFILE,
    "swapped_primaries": re.sub(rb"[rb]XYZ", lambda match: SWAPPED_TAGS[match[0]], SRGB_PROFILE),
    "truncated": SRGB_PROFILE[:100],
}

ISOLATION_CHECK = """
import importlib.util
for package in ("jax", "jaxlib", "flax", "mivolo_jax", "cv2", "timm"):
    assert importlib.util.find_spec(package) is None, package
"""
PREDICTION_SCRIPT = """
import pathlib, pickle, torch
from transformers import AutoImageProcessor, AutoModel

faces, bodies = pickle.loads(pathlib.Path("crops.pickle").read_bytes())
results = {}
for directory in pathlib.Path("exported").iterdir():
    processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=True)
    model, loading_info = AutoModel.from_pretrained(
        directory, trust_remote_code=True, output_loading_info=True
    )
    assert not any(loading_info.values()), (directory, loading_info)
    inputs = processor(faces, bodies=bodies, return_tensors="pt")
    with torch.no_grad():
        output = dict(model(**inputs))
    output |= output.pop("traits", {})
    results[directory.name] = {name: value.numpy() for name, value in output.items()}

    saved_directory = f"saved/{directory.name}"
    model.save_pretrained(saved_directory)
    processor.save_pretrained(saved_directory)
    processor = AutoImageProcessor.from_pretrained(saved_directory, trust_remote_code=True)
    model = AutoModel.from_pretrained(saved_directory, trust_remote_code=True)
    with torch.no_grad():
        torch.testing.assert_close(model(**processor(faces, bodies)).logits, output["logits"])
        bfloat16_output = model.bfloat16()(**inputs.to(torch.bfloat16))
    # The last person is excluded, because DARK_FACE can round to black in bfloat16.
    assert torch.equal(bfloat16_output.age.isnan()[:5], output["age"].isnan()[:5]), directory
pathlib.Path("results.pickle").write_bytes(pickle.dumps(results))
"""


@pytest.fixture(scope="module")
def run_in_isolated_environment(tmp_path_factory):
    """A function that runs Python code in a virtual environment without `EXCLUDED_PACKAGES`."""
    environment_directory = tmp_path_factory.mktemp("environment")
    venv.create(environment_directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment_directory}))
    for path in Path(torch.__file__).parents[1].iterdir():
        if path.suffix != ".pth" and not any(name in path.name for name in EXCLUDED_PACKAGES):
            (site_packages / path.name).symlink_to(path)

    def run_code(source_code, directory):
        result = subprocess.run(
            [environment_directory / "bin/python", "-I", "-c", ISOLATION_CHECK + source_code],
            cwd=directory,
            env=os.environ | {"HF_HOME": str(environment_directory / "hub"), "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_code


@pytest.fixture(scope="module")
def models():
    """The bundled "starter" model and a tiny random age model of each family, by name."""
    models_by_name = {"starter": mj.load("starter", "float32")}
    for name, spec in age_models.SPECS.items():
        weights = make_random_weights(spec)
        if name in CALIBRATED_VIEWS:
            weights = age_models.add_calibration(weights, CALIBRATED_VIEWS[name])
        models_by_name[name] = mj.Model(weights, "float32")
    return models_by_name


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, models):
    """A directory with the PyTorch export of each of `models` in exported/NAME."""
    directory = tmp_path_factory.mktemp("exports")
    for name, model in models.items():
        mj.export(model, directory / "exported" / name, format="torch")
    return directory


@pytest.fixture(scope="module")
def predictions(working_directory, run_in_isolated_environment):
    """The outputs of transformers for `FACES` and `BODIES`, by model name.

    The script that computes them also saves each model to saved/NAME in `working_directory`.
    """
    (working_directory / "crops.pickle").write_bytes(pickle.dumps((FACES, BODIES)))
    run_in_isolated_environment(PREDICTION_SCRIPT, working_directory)
    return pickle.loads((working_directory / "results.pickle").read_bytes())


@pytest.mark.parametrize("name", ["starter", *age_models.SPECS])
def test_auto_model_matches_estimator(models, predictions, name):
    model, actual = models[name], predictions[name]
    people = mj.Estimator(model).from_crops(FACES, BODIES)

    def assert_close(actual_values, expected_values, tolerance):
        expected_array = np.array(expected_values, float)  # None becomes NaN
        np.testing.assert_allclose(actual_values, expected_array, rtol=0, atol=tolerance)

    assert np.nanstd(actual["age"]) > 0.05  # the ages differ by more than the tolerance below
    assert_close(actual["age"], [person.age for person in people], 0.01)
    assert ("gender" in actual) == (people[0].gender is not None)
    if "gender" in actual:
        assert_close(
            actual["gender"].max(1), [person.gender_probability for person in people], 1e-4
        )
        assert ("male", "female")[actual["gender"][0].argmax()] == people[0].gender
    if name.endswith("traits"):
        assert_close(actual["weight"], [person.traits.get("weight") for person in people], 0.01)
        assert_close(
            actual["hair"].max(1),
            [person.traits.get("hair_probability") for person in people],
            1e-4,
        )
    assert ("age_interval" in actual) == (name in CALIBRATED_VIEWS)
    if name in CALIBRATED_VIEWS:
        # The third person has only a body crop, for which no model is calibrated.
        assert people[0].age_interval and not people[2].age_interval
        assert_close(
            actual["age_interval"], [person.age_interval or [None] * 2 for person in people], 0.01
        )


@pytest.mark.parametrize("name", ["starter", *age_models.SPECS])
def test_model_saved_by_transformers_loads_unchanged(models, working_directory, predictions, name):
    loaded_weights = read_weights(working_directory / "saved" / name)
    assert loaded_weights.spec == models[name].spec
    assert_same_tree(loaded_weights.variables, models[name].variables)


@pytest.mark.parametrize("name", ["beit", "vit", "resnet", "vit_timm"])
def test_backbone_library_loads_export_without_remote_code(models, working_directory, name):
    directory, model = working_directory / "exported" / name, models[name]
    if name.endswith("timm"):
        module = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(directory)
        processor = transformers.AutoImageProcessor.from_pretrained(directory)
        assert type(processor).__module__.startswith("transformers.")
    crops = resize_to_model_input(FACE, model.spec.preprocessing)[None]
    with torch.no_grad():
        logits = run_torch_reference(module, model.spec, [crops])
    np.testing.assert_allclose(logits, model(crops).logits, rtol=0, atol=1e-5)


def test_documented_example_and_model_card_example_run(
    tmp_path, monkeypatch, run_in_isolated_environment
):
    monkeypatch.chdir(tmp_path)
    documentation.run_commands("sharing.md", "mivolo export")
    face, body = (
        mj.read_image(save_random_image(tmp_path / f"{view_name}.jpg"))
        for view_name in ("face", "body")
    )
    model_card = Path("exported/README.md").read_text()
    assert "By gender, for the view face" in model_card
    assert str(tmp_path) not in model_card
    (documented_example,) = documentation.read_code_blocks("sharing.md", "python")
    model_card_example = model_card.split("```python\n")[1].split("```")[0]
    script = documented_example + model_card_example.replace("MODEL", "exported")
    output = run_in_isolated_environment(script, tmp_path)
    documented_output, model_card_output, *_ = output.splitlines()
    estimator = mj.Estimator(mj.load("runs/mine/best", "float32"))
    people = estimator.from_crops([face, face, None], [body, None, body])
    actual_ages = np.array(documented_output.strip("[]").split(","), float)
    expected_ages = np.array([person.age for person in people], float)  # None becomes NaN
    np.testing.assert_allclose(actual_ages, expected_ages, rtol=0, atol=0.01)
    assert model_card_output.startswith("tensor(")


def test_documented_upload_command_parses():
    (code_block,) = [
        text for text in documentation.read_code_blocks("sharing.md", "sh") if "hf upload" in text
    ]
    _, *hf_arguments = shlex.split(code_block.splitlines()[-1])
    name, command, arguments = hf_app.resolve_command(click.Context(hf_app), hf_arguments)
    parameters = command.make_context(name, arguments).params  # does not run the command
    assert (parameters["local_path"], parameters["path_in_repo"]) == ("exported", ".")
    assert parameters["private"]


@pytest.fixture
def processor():
    return MivoloImageProcessor(json.dumps(make_volo_spec().to_json()))


@pytest.mark.parametrize("profile_name", ICC_PROFILES)
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "CMYK"])
def test_processor_converts_pillow_image_like_read_image(processor, mode, profile_name):
    image = Image.fromarray(np.dstack([FACE, FACE[::-1, :, 0]])).convert(mode)
    image.info["icc_profile"] = ICC_PROFILES[profile_name]
    image.getexif()[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    expected = processor(faces=[mj.read_image(image)]).pixel_values
    assert torch.equal(processor(images=image).pixel_values, expected)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "at least one person"),
        ({"faces": [FACE], "bodies": [BODY, BODY]}, "one entry per person"),
        ({"faces": FACE, "images": FACE}, "only one"),
        ({"faces": FACE / 255}, r"faces\[0\] must be .* dtype float64"),
        ({"bodies": [None, BODY.T]}, r"bodies\[1\] must be .* shape \[3, 64, 190\]"),
        ({"faces": "face.jpg"}, r"PIL\.Image\.open"),
        ({"faces": Image.new("I;16", (4, 4))}, "more than 8 bits"),
    ],
)
def test_processor_rejects_invalid_crops(processor, arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        processor(**arguments)
