"""Exporting a model for PyTorch, in the format of the original MiVOLO, timm or transformers."""

import io
import json
from pathlib import Path

import safetensors.numpy

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export import auto_classes
from mivolo_jax.convert.families.library_configs import build_age_settings
from mivolo_jax.convert.registry import get_torch_form
from mivolo_jax.convert.weight_files.model_directories import WEIGHTS_FILE_NAMES
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY, StateDict
from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.files import PathLike, check_path_is_new, write_atomically, write_json, write_text
from mivolo_jax.spec import Spec


def build_state_dict(weights: Weights) -> StateDict:
    """Return the variables of `weights` as NumPy arrays, with PyTorch's names and layouts."""
    spec, torch_form = weights.spec, get_torch_form(weights.spec)
    name_table = torch_form.name_table(spec)
    tensors = name_table.to_torch(
        weights.variables, passthrough_tensors=weights.passthrough_tensors
    )
    return torch_form.file_names(spec, tensors)  # renames the tensors for their original library


def is_checkpoint_file_name(output: Path) -> bool:
    """Return whether `export_torch` writes `output` with `torch.save`, and not as a directory."""
    return output.name.lower().endswith((".pth.tar", ".pth", ".pt"))


def export_torch(weights: Weights, output: PathLike, model_card: str = "") -> None:
    """Write a model for PyTorch.

    Args:
        weights: The model.
        output: A new path. With the suffix .pth.tar, .pth or .pt, it becomes a `torch.save` file,
            which requires the `torch` extra. Otherwise it becomes a Hugging Face model directory,
            which for an age model includes the code for transformers' auto classes.
        model_card: The text of the README.md in a model directory, or "" to write none.

    Raises:
        UserError: If the model's family has no PyTorch conversion, or `output` exists or has the
            suffix of another file format.
    """
    output, tensors = Path(output), build_state_dict(weights)
    check_path_is_new(output)
    if is_checkpoint_file_name(output):
        _write_checkpoint_file(weights.spec, tensors, output)
    elif output.suffix.lower() in (".safetensors", ".bin", ".tar", ".onnx"):
        raise UserError(
            f"The output {output} has the suffix {output.suffix}, which the PyTorch export does "
            "not write. Pass a .pth.tar file or a directory."
        )
    else:
        _write_model_directory(weights.spec, tensors, output, model_card)


def _write_checkpoint_file(spec: Spec, tensors: StateDict, path: Path) -> None:
    torch = import_optional("torch", "torch")
    checkpoint = {
        "state_dict": {name: torch.tensor(array) for name, array in tensors.items()},
        **build_age_settings(spec),
        SPEC_KEY: json.dumps(spec.to_json()),
    }
    buffer = io.BytesIO()  # torch.save reports a full disk as RuntimeError instead of OSError
    torch.save(checkpoint, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def _write_model_directory(
    spec: Spec, tensors: StateDict, directory: Path, model_card: str
) -> None:
    tensors, json_files = get_torch_form(spec).export(spec, tensors)
    json_files["config.json"][SPEC_KEY] = json.dumps(spec.to_json())
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        if auto_classes.has_auto_classes(spec):
            json_files = auto_classes.add_auto_class_keys(spec, tensors, json_files)
            auto_classes.copy_remote_code(temporary_directory)
        if model_card:
            write_text(temporary_directory / "README.md", model_card)
        weights_path = temporary_directory / WEIGHTS_FILE_NAMES[0]
        weights_path.write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        for name, contents in json_files.items():
            write_json(temporary_directory / name, contents)
