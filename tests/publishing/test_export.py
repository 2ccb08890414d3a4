"""`mj.export`, and the parts of an exported age model that do not need PyTorch."""

import ast
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.convert.export.remote_code.resizing import resize_crop
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.spec import PILLOW_FILTERS, Preprocessing
from mivolo_jax.vision.crops import resize_to_model_input
from tests.support import age_models
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.small_models import make_resnet_spec


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("spec_name", ["mivolo", "volo_traits", "dinov2", "resnet_timm"])
def test_calibrated_model_reloads_without_running_exported_code(tmp_path, spec_name):
    weights = make_random_weights(age_models.SPECS[spec_name])
    weights = age_models.add_calibration(weights, ["face"])
    mj.export(mj.Model(weights), tmp_path, format="torch")
    module_paths = list(tmp_path.glob("*.py"))
    assert module_paths
    for path in module_paths:
        path.write_text("raise SystemExit('the exported code was run')")
    loaded_weights = read_weights(tmp_path)
    assert loaded_weights.spec == weights.spec
    assert_same_tree(loaded_weights.variables, weights.variables)


def test_exported_code_imports_only_documented_dependencies(tmp_path, tiny_model):
    mj.export(tiny_model, tmp_path, format="torch")
    imported_packages = set()
    for path in tmp_path.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported_packages |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level:  # a relative import
                assert (tmp_path / f"{node.module}.py").is_file()
            elif isinstance(node, ast.ImportFrom):
                imported_packages.add(node.module.partition(".")[0])
    assert imported_packages - sys.stdlib_module_names == {"PIL", "numpy", "torch", "transformers"}


def test_classifier_has_model_card_and_no_code(tmp_path):
    weights = make_random_weights(make_resnet_spec())
    mj.export(mj.Model(weights), tmp_path, format="torch")
    assert set(read_directory(tmp_path)) == {"README.md", "config.json", "model.safetensors"}
    assert "trust_remote_code" not in (tmp_path / "README.md").read_text()


def test_function_and_command_write_identical_files(tmp_path, tiny_model, tiny_model_directory):
    mj.export(tiny_model, tmp_path / "function", format="torch")
    output = tmp_path / "command"
    assert run_command("export", tiny_model_directory, output, "--format", "torch") == 0
    assert read_directory(tmp_path / "function") == read_directory(output)


def test_calibration_of_replaced_variables_is_not_exported(tmp_path, tiny_model):
    model = mj.Model(age_models.add_calibration(tiny_model.weights, ["face"]))
    model.variables = make_random_weights(model.spec, seed=1).variables
    mj.export(model, tmp_path, format="torch")
    # "sample_count" is a key of every stored calibration.
    assert "sample_count" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("output", "options", "expected_message"),
    [
        ("out", {"format": "keras"}, "Choose from: torch, stablehlo, onnx"),
        ("out", {"format": "onnx", "dtype": "bfloat16"}, "supports only float32, not"),
        ("out", {"format": "stablehlo", "dtype": "float64"}, "only float32 and bfloat16"),
        ("out", {"format": "onnx", "run": "run"}, "only for the model card"),
        ("out.pt", {"format": "torch", "evaluations": "report"}, "only for the model card"),
        ("out", {"format": "torch", "evaluations": ["report"]}, "report does not exist"),
        ("out", {"format": "torch", "run": "run"}, "run is not a run directory"),
        ("out", {"format": "torch", "weights": "raw"}, "does not apply to a loaded Model"),
        ("memory://bucket/out", {"format": "torch"}, "Export to a local path"),
    ],
)
def test_invalid_argument_writes_nothing(
    tmp_path, monkeypatch, tiny_model, output, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mj.UserError, match=expected_message):
        mj.export(tiny_model, output, **options)
    assert not list(tmp_path.iterdir())


LETTERBOX_PREPROCESSING = st.builds(Preprocessing, size=st.sampled_from([16, 33, 64]))
STRETCH_OR_CROP_PREPROCESSING = st.builds(
    Preprocessing,
    size=st.just(16),
    fit=st.sampled_from(["stretch", "crop"]),
    resize=st.none() | st.integers(11, 23),
    interpolation=st.sampled_from(PILLOW_FILTERS),
    round_offset=st.booleans(),
)


@given(
    height=st.integers(1, 300),
    width=st.integers(1, 300),
    preprocessing=LETTERBOX_PREPROCESSING | STRETCH_OR_CROP_PREPROCESSING,
)
@example(height=448, width=300, preprocessing=Preprocessing(224))
@example(height=1211, width=517, preprocessing=Preprocessing(384))
@example(height=37, width=41, preprocessing=Preprocessing(384))
def test_exported_resizing_equals_library_resizing(height, width, preprocessing):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    np.testing.assert_array_equal(
        resize_crop(image, vars(preprocessing)),
        resize_to_model_input(image, preprocessing),
        strict=True,
    )
