"""The files and config keys with which transformers' auto classes load an exported age model.

The auto classes, such as `AutoModel`, run the Python files in a model directory ("remote code") if
they are given `trust_remote_code=True`. The `remote_code` package contains those files.
"""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from mivolo_jax.convert.family import JsonFiles
from mivolo_jax.convert.registry import get_torch_form
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY, StateDict
from mivolo_jax.spec import Spec

_TENSOR_TABLE_KEY = "mivolo_jax_tensors"
_IMPLEMENTED_FAMILIES = ("volo", "beit", "resnet", "vgg")
_PROCESSOR_CLASS_NAME = "MivoloImageProcessor"


def has_auto_classes(spec: Spec) -> bool:
    """Return whether the model predicts age in years, and `remote_code` implements its family."""
    predicts_age = any(target.name == "age" and not target.classes for target in spec.outputs)
    return predicts_age and spec.architecture.family in _IMPLEMENTED_FAMILIES


def add_auto_class_keys(spec: Spec, tensors: StateDict, json_files: JsonFiles) -> JsonFiles:
    """Add the config keys, such as `auto_map`, that transformers needs to load the remote code.

    The existing keys are unchanged, so timm and transformers' own classes still load the directory.

    Args:
        spec: The model's spec.
        tensors: The state dict, under the names in the file.
        json_files: The family's JSON files. Its config.json must already contain `SPEC_KEY`.

    Returns:
        The contents of config.json and preprocessor_config.json, by file name.
    """
    config = dict(json_files["config.json"])
    processor_map = {"AutoImageProcessor": f"image_processing_age.{_PROCESSOR_CLASS_NAME}"}
    # For a local directory in timm's layout, transformers reads the processor from config.json.
    config["auto_map"] = {"AutoModel": "modeling_age.MivoloModel", **processor_map}
    # For any other model_type, transformers has a built-in config class.
    if config.get("model_type", "mivolo") == "mivolo":
        config["auto_map"]["AutoConfig"] = "configuration_age.MivoloConfig"
    if spec.architecture.family != "volo":
        config[_TENSOR_TABLE_KEY] = json.dumps(_build_tensor_table(spec, tensors))
    processor_config = {
        "image_processor_type": _PROCESSOR_CLASS_NAME,
        **json_files.get("preprocessor_config.json", {}),
        "auto_map": processor_map,
        SPEC_KEY: config[SPEC_KEY],
    }
    return {"config.json": config, "preprocessor_config.json": processor_config}


def _build_tensor_table(spec: Spec, tensors: StateDict) -> dict[str, Any]:
    """Return the shape, dtype and Flax paths of each tensor, for `remote_code.tensor_table`."""
    torch_form = get_torch_form(spec)
    entries = torch_form.name_table(spec).entries
    paths_by_table_name: Any = {name: entry.paths for name, entry in entries.items()}
    # `file_names` renames the keys from the `NameTable` names to the names in the weights file.
    paths_by_name = torch_form.file_names(spec, paths_by_table_name)
    return {
        name: {
            "shape": tensor.shape,
            "dtype": tensor.dtype.name,
            "paths": paths_by_name.get(name, ()),
        }
        for name, tensor in tensors.items()
    }


def copy_remote_code(directory: Path) -> None:
    """Copy the modules of `remote_code` into `directory`, without importing them."""
    for source_file in (resources.files(__package__) / "remote_code").iterdir():
        if source_file.name.endswith(".py") and source_file.name != "__init__.py":
            (directory / source_file.name).write_bytes(source_file.read_bytes())
