"""Loading a built-in detector from a file or from the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from mivolo_jax.convert.weight_files import hub
from mivolo_jax.convert.weight_files.model_directories import require_single_file
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.detectors.yunet import YuNet

DEFAULT_DETECTOR = "iitolstykh/YOLO-Face-Person-Detector"
_YUNET_REPOSITORY = "opencv/face_detection_yunet"
_DEFAULT_YOLO_CONFIDENCE = 0.4
_DEFAULT_YUNET_CONFIDENCE = 0.7
_FILE_NAME_BY_REPOSITORY = {
    DEFAULT_DETECTOR.lower(): "yolov8x_person_face.pt",
    _YUNET_REPOSITORY: "face_detection_yunet_2023mar.onnx",
}


def load_detector(
    source: PathLike = DEFAULT_DETECTOR, confidence: float | None = None, dtype: Any = None
) -> Detector:
    """Load a face detector, or a face and body detector.

    Args:
        source: The path of a YOLOv8 `.pt` or YuNet `.onnx` file or of a directory that has one,
            "yunet", or a hub id.
        confidence: Only boxes with a higher score are returned. Between 0 and 1; by default 0.4
            for YOLOv8 and 0.7 for YuNet.
        dtype: YOLOv8's compute dtype, as in `mj.load`.

    Returns:
        A callable from an RGB uint8 image [height, width, 3] to `Detections`.
    """
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"source must be a name or a path, not a {type(source).__name__}. Pass a custom "
            "detector directly to mj.Estimator(model, detector)."
        )
    if confidence is not None and not 0 < confidence < 1:
        raise UserError(f"confidence must be between 0 and 1, not {confidence}.")
    path = _locate_detector(os.fspath(source))
    if path.suffix.lower() == ".onnx":
        return YuNet(path, confidence or _DEFAULT_YUNET_CONFIDENCE)
    # Imported here because it imports JAX, which is slow and which YuNet does not need.
    from mivolo_jax.inference.detectors.yolo import YoloDetector

    return YoloDetector(path, confidence or _DEFAULT_YOLO_CONFIDENCE, dtype)


def _locate_detector(source: str) -> Path:
    """Return the local file for `source`, downloading it if necessary."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    # A local directory named "yunet" may be unrelated, so it is used only if it has the model file.
    if source == "yunet":
        yunet_path = path / _FILE_NAME_BY_REPOSITORY[_YUNET_REPOSITORY]
        return yunet_path if yunet_path.is_file() else _download_detector(_YUNET_REPOSITORY)
    if path.is_dir():
        return _find_detector_file(path)
    if not hub.is_hub_id(source):
        raise UserError(
            f"The detector file {source} does not exist. {_format_alternatives(source)}"
        )
    return _download_detector(source)


def _find_detector_file(directory: Path) -> Path:
    """Return the only detector in `directory`, such as one that `hf download` has written."""
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    torch_paths = [path for path in paths if path.suffix.lower() == ".pt"]
    # An .onnx file with the same stem as a .pt file is a YOLO export, not a YuNet model.
    torch_stems = {path.stem for path in torch_paths}
    onnx_paths = [
        path for path in paths if path.suffix.lower() == ".onnx" and path.stem not in torch_stems
    ]
    yunet_path = directory / _FILE_NAME_BY_REPOSITORY[_YUNET_REPOSITORY]
    if yunet_path in onnx_paths:  # The YuNet repository also contains quantized variants.
        onnx_paths = [yunet_path]
    return require_single_file(directory, torch_paths + onnx_paths, "detector", ".pt or .onnx file")


def _download_detector(repository: str) -> Path:
    """Return the cached detector file of the hub `repository`, downloading it if necessary."""
    hint = _format_alternatives(repository)
    try:
        if file_name := _FILE_NAME_BY_REPOSITORY.get(repository.lower()):
            return hub.Repository(repository).fetch_file(file_name)
        paths = hub.Repository(repository).fetch_matching_files("*.pt")
    except UserError as error:
        raise UserError(f"{error} {hint}") from error
    if not paths:
        raise UserError(f"The hub repository {repository} has no .pt file. {hint}")
    if len(paths) > 1:
        raise UserError(
            f"The hub repository {repository} has {len(paths)} .pt files. Pass the path of one as "
            f"the detector: {', '.join(map(str, paths))}"
        )
    return paths[0]


def _format_alternatives(failed_repository: str) -> str:
    """Return a hint that lists the alternatives to the detector `failed_repository`."""
    alternatives = ["a local YOLOv8 .pt or YuNet .onnx file (--detector FILE; in Python, its path)"]
    if failed_repository != _YUNET_REPOSITORY:
        alternatives.append('YuNet, a 230 kB download (--detector yunet; in Python, "yunet")')
    alternatives.append("a box file (--boxes FILE; in Python, boxes=FILE)")
    alternatives.append("images that are already face crops (--crops; in Python, crops=True)")
    return f"Alternatives: {', '.join(alternatives)}."
