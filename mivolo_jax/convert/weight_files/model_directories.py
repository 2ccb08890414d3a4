"""Reading a weights file together with the config files beside it, on disk or on the hub."""

from pathlib import Path
from typing import Any

from mivolo_jax.convert.weight_files import hub
from mivolo_jax.convert.weight_files.tensor_files import (
    SHARD_INDEX_SUFFIX,
    TensorFile,
    read_shard_names,
    read_tensor_file,
)
from mivolo_jax.errors import UserError
from mivolo_jax.files import read_json

# The standard names of a hub model's weights file, in order of preference.
WEIGHTS_FILE_NAMES = (
    "model.safetensors",
    f"model.safetensors{SHARD_INDEX_SUFFIX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{SHARD_INDEX_SUFFIX}",
    "flax_model.msgpack",
)
MERGE_ADAPTER_ADVICE = (
    "Merge the adapter with PeftModel.from_pretrained(base_model, adapter).merge_and_unload(). "
    "Then load the merged module, or save it to a new directory with save_pretrained and load that"
)
_CONFIG_FILE_NAME = "config.json"
_PROCESSOR_FILE_NAME = "preprocessor_config.json"
# If this file has the key "image_processor", transformers ignores preprocessor_config.json.
_COMBINED_PROCESSOR_FILE_NAME = "processor_config.json"
_ADAPTER_FILE_NAMES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pth.tar", ".bin", ".pt", ".ckpt")
# The lowercase name of MiVOLO's image processor class. That class always letterboxes (resizes and
# pads), so only its normalization and size are read.
_MIVOLO_PROCESSOR_CLASS_NAME = "mivoloimageprocessor"
_MIVOLO_PROCESSOR_KEYS = ("mean", "std", "image_mean", "image_std", "input_size")


def read_model_files(path: Path, weights_choice: str | None) -> TensorFile:
    """Read a model's tensors and settings.

    Args:
        path: A model directory or a weights file. The config files beside a weights file are read
            only if its name is in `WEIGHTS_FILE_NAMES`; otherwise they may describe another model.
        weights_choice: "averaged", "raw", or None for the averaged weights if there are any.

    Returns:
        The contents of the files.

    Raises:
        UserError: If a file is invalid, or the directory has a LoRA or other PEFT adapter.
    """
    if not path.is_dir() and path.name not in WEIGHTS_FILE_NAMES:
        return read_tensor_file(path, weights_choice)
    directory = path if path.is_dir() else path.parent
    for name in _ADAPTER_FILE_NAMES:
        if (directory / name).exists():
            raise _make_adapter_error(directory, name)
    file = read_tensor_file(_find_weights_file(path) if path.is_dir() else path, weights_choice)
    if (directory / _CONFIG_FILE_NAME).is_file():
        file.config = read_json(directory / _CONFIG_FILE_NAME)
        file.settings |= file.config
    is_timm_model = "architecture" in file.config  # timm stores its preprocessing in config.json
    processor_config = {} if is_timm_model else _read_processor_config(directory)
    processor_class_name = str(processor_config.get("image_processor_type")).lower()
    has_mivolo_processor = processor_class_name == _MIVOLO_PROCESSOR_CLASS_NAME
    if has_mivolo_processor or file.config.get("model_type") == "mivolo":
        for key in _MIVOLO_PROCESSOR_KEYS:
            if key in processor_config:
                file.settings[key] = processor_config[key]
    else:
        file.processor = processor_config
    return file


def _make_adapter_error(source: object, file_name: str) -> UserError:
    return UserError(
        f"{source} has a LoRA or other PEFT adapter ({file_name}), which is not supported. "
        f"{MERGE_ADAPTER_ADVICE}. To load only the base model, use a directory without the adapter."
    )


def _read_processor_config(directory: Path) -> dict[str, Any]:
    if (directory / _COMBINED_PROCESSOR_FILE_NAME).is_file():
        config = read_json(directory / _COMBINED_PROCESSOR_FILE_NAME).get("image_processor")
        if isinstance(config, dict):
            return config
    path = directory / _PROCESSOR_FILE_NAME
    return read_json(path) if path.is_file() else {}


def _find_weights_file(directory: Path) -> Path:
    """Return the file with a standard name in `directory`, or else its only weights file."""
    for name in WEIGHTS_FILE_NAMES:
        if (directory / name).is_file():
            return directory / name
    candidates = [
        path
        for path in sorted(directory.iterdir())
        if path.name.lower().endswith(_WEIGHTS_SUFFIXES)
    ]
    expected_description = f"checkpoint and no weights file, such as {WEIGHTS_FILE_NAMES[0]}"
    return require_single_file(directory, candidates, "weights", expected_description)


def require_single_file(
    directory: Path, candidates: list[Path], file_type: str, expected_description: str
) -> Path:
    """Return the single candidate file of a directory.

    Args:
        directory: The directory that was searched.
        candidates: The files of the required type in `directory`.
        file_type: The name of that type, for the error message if there are several candidates.
        expected_description: The required file, for the error message if there is no candidate.
    """
    if not candidates:
        raise UserError(f"{directory} has no {expected_description}.")
    if len(candidates) > 1:
        names = ", ".join(path.name for path in candidates)
        raise UserError(
            f"{directory} has several {file_type} files ({names}). Pass the path of one."
        )
    return candidates[0]


def fetch_model_files(repository_id: str) -> Path:
    """Fetch the files of the hub model `repository_id`, and return the path of its weights."""
    repository = hub.Repository(repository_id)
    # Probe for these optional files only before the first download of the weights. Another program
    # may have cached the weights without them, and loading a cached model must work offline.
    if not repository.is_cached(*WEIGHTS_FILE_NAMES):
        if repository.probe_file(_ADAPTER_FILE_NAMES[0]):
            raise _make_adapter_error(repository_id, _ADAPTER_FILE_NAMES[0])
        repository.probe_file(_COMBINED_PROCESSOR_FILE_NAME)
        repository.probe_file(_PROCESSOR_FILE_NAME)
    weights_path = repository.fetch_file(*WEIGHTS_FILE_NAMES)
    if weights_path.name.endswith(SHARD_INDEX_SUFFIX):
        for shard_name in read_shard_names(weights_path):
            repository.fetch_file(shard_name)
    config_path = repository.fetch_optional_file(_CONFIG_FILE_NAME)
    # Only transformers' built-in models need the processor file. A timm config has no model_type,
    # so the default value skips the download for timm models too.
    if config_path and read_json(config_path).get("model_type", "mivolo") != "mivolo":
        repository.fetch_optional_file(_PROCESSOR_FILE_NAME)
    return weights_path
