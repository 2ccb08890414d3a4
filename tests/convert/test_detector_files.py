"""Loading detectors: the layer settings of Ultralytics YOLOv8 files, and model directories."""

import shutil

import jax
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.convert.families.yolo import read_detector
from mivolo_jax.inference.detectors.yunet import YuNet
from mivolo_jax.models.yolo import Activation, YOLOv8
from tests.support import reference_data, yolo_files
from tests.support.random_images import make_random_image
from tests.support.yolo_files import make_layer

# The attributes of each activation in tests/reference/detector/activations.npz.
ACTIVATION_ATTRIBUTES = {"LeakyReLU": {"negative_slope": 0.1}, "Hardswish": {}}


@pytest.mark.slow
@pytest.mark.parametrize("case_name", ["SPPF", *ACTIVATION_ATTRIBUTES])
def test_activations_match_reference(tmp_path, case_name):
    if case_name == "SPPF":  # the pooling block, layer 9, has no activation after its first conv
        model = yolo_files.make_model()
        yolo_files.set_layer(model, "model.9.cv1.act", make_layer("Identity"))
    else:
        activation = make_layer(case_name, **ACTIVATION_ATTRIBUTES[case_name])
        model = yolo_files.make_model(activation=activation)
    architecture, variables, _ = read_detector(yolo_files.save_model(model, tmp_path / "a.pt"))
    image = make_random_image("photo", 64, 96)
    with jax.enable_x64(True):  # the reference outputs were computed in float64
        apply_model = jax.jit(YOLOv8(architecture, np.float64).apply)
        (actual,) = np.asarray(apply_model(variables, image[None]))
    expected = np.load(reference_data.REFERENCE_DIRECTORY / "detector/activations.npz")[case_name]
    # The first 4 columns are box coordinates in pixels, and the others are class scores.
    np.testing.assert_allclose(actual[:, :4], expected[:, :4], atol=1e-4, rtol=0)
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], atol=1e-6, rtol=0)


def test_activations_and_image_size_are_read(tmp_path):
    model = yolo_files.make_model()
    yolo_files.set_layer(model, "model.0.act", make_layer("ELU", alpha=0.5))
    yolo_files.set_layer(model, "model.22.cv3.1.0.act", make_layer("Mish"))
    path = yolo_files.save_model(model, tmp_path / "a.pt", imgsz=900, lr0=0.01, conf=0.9)
    architecture, _, _ = read_detector(path)
    assert dict(architecture.activations) == {
        "layer_0": Activation("ELU", (0.5,)),
        "layer_22/cv3_1_0": Activation("Mish"),
    }
    assert architecture.image_size == 928  # imgsz, rounded up to a multiple of 32


@pytest.mark.parametrize(
    ("layer_name", "replacement", "expected_message"),
    [
        ("9.cv1.act", make_layer("Softsign"), "activation Softsign"),
        ("0.act", make_layer("GELU", approximate="tanh"), "approximate='tanh'"),
        ("9.m", make_layer("AvgPool2d"), "AvgPool2d"),
        ("10", make_layer("PixelShuffle"), "PixelShuffle"),
        ("9.m", {"kernel_size": 7}, "kernel_size=7"),
        ("9", {"add": True}, "add=True"),
        ("9", {"n": 2}, "n=2"),
        ("10", {"mode": "bilinear"}, "mode='bilinear'"),
        ("14", {"f": [-1, 3]}, r"f=\[-1, 3\]"),
        ("2.m.0", {"add": False}, "add=False"),
        ("12.m.0", {"add": True}, "add=True"),
        ("3.conv", {"dilation": (2, 2)}, "dilation"),
        ("0.conv", {"stride": (1, 1)}, "stride"),
        ("0.bn", {"eps": 1e-5}, "eps=1e-05"),
        ("22", {"stride": np.float32([4, 8, 16])}, "stride"),
        ("4", {"gain": 2}, "gain=2"),
    ],
)
@pytest.mark.slow
def test_unsupported_layer_is_rejected_by_name(tmp_path, layer_name, replacement, expected_message):
    """`replacement` is either a new layer, or a dict of attributes to set on the existing layer."""
    model = yolo_files.make_model()
    if isinstance(replacement, dict):
        vars(yolo_files.get_layer(model, f"model.{layer_name}")).update(replacement)
    else:
        yolo_files.set_layer(model, f"model.{layer_name}", replacement)
    with pytest.raises(mj.UserError, match=rf"a\.pt .*{expected_message}.* model\.{layer_name}"):
        read_detector(yolo_files.save_model(model, tmp_path / "a.pt"))


def test_downloaded_yunet_directory_loads(tmp_path, monkeypatch, yunet_path):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "opencv/face_detection_yunet"
    directory.mkdir(parents=True)
    shutil.copy(yunet_path, directory)
    (directory / "face_detection_yunet_2023mar_int8.onnx").write_text("a quantized variant")
    assert isinstance(mj.load_detector("opencv/face_detection_yunet"), YuNet)
    assert isinstance(mj.load_detector(directory), YuNet)


@pytest.mark.slow
def test_directory_must_have_one_detector(tmp_path):
    with pytest.raises(mj.UserError, match=r"has no \.pt or \.onnx file"):
        mj.load_detector(tmp_path)
    yolo_files.save_model(yolo_files.make_model(), tmp_path / "best.pt")
    (tmp_path / "best.onnx").write_text("an export of best.pt")
    assert mj.load_detector(tmp_path).classes == ["person", "face"]
    (tmp_path / "last.pt").touch()
    with pytest.raises(mj.UserError, match=r"several detector files \(best\.pt, last\.pt\)"):
        mj.load_detector(tmp_path)
