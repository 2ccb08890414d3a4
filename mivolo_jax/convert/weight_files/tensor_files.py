"""Reading safetensors, `torch.save` and Flax msgpack files as named NumPy arrays."""

import json
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.convert.weight_files import saved_objects, torch_pickle, training_checkpoints
from mivolo_jax.errors import UserError
from mivolo_jax.files import read_json

StateDict = dict[str, np.ndarray]
# `mivolo export` stores the model's `Spec` (architecture, preprocessing and outputs) as JSON under
# this key, because the config keys of timm and transformers cannot express all of it.
SPEC_KEY = "mivolo_jax_spec"
SHARD_INDEX_SUFFIX = ".index.json"
# The prefixes that DataParallel, AveragedModel and torch.compile add to tensor names.
_WRAPPER_PREFIXES = re.compile(r"(?:^|(?<=\.))(?:module\.|_orig_mod\.)+")
# Buffers of loss functions, of feature distribution smoothing (fds) and of weight averaging.
_TRAINING_BUFFERS = re.compile(
    rf"(?:^|\.)(?:(?:fds|criterion|loss|loss_fn)\.|{training_checkpoints.AVERAGE_COUNTER_NAME}$)"
)


@dataclass
class TensorFile:
    """The contents of a weights file.

    Attributes:
        path: The file's path, or a description of an in-memory source.
        tensors: The arrays by name, in PyTorch's layouts.
        settings: The metadata saved with the tensors, and the contents of any config.json.
        module: The source module or state dict. If unpickled, it consists of `OpaqueObject`s.
        processor: The contents of any preprocessor_config.json.
        config: The contents of any config.json, or the equivalent settings read from `module`.
    """

    path: Path
    tensors: StateDict
    settings: dict[str, Any] = field(default_factory=dict)
    module: Any = None
    processor: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)


def read_tensor_file(path: Path, weights_choice: str | None = None) -> TensorFile:
    """Read a weights file or a shard index, and normalize its tensor names.

    Args:
        path: The weights file, or the JSON index of a model that is split into shards.
        weights_choice: "averaged", "raw", or None for the averaged weights if there are any.

    Raises:
        UserError: If the file is not a weights file, is corrupt, or lacks the requested tensors.
    """
    if path.name.endswith(SHARD_INDEX_SUFFIX):
        return normalize_tensor_names(_read_shards(path, weights_choice))
    return normalize_tensor_names(_read_single_file(path, weights_choice))


def normalize_tensor_names(file: TensorFile) -> TensorFile:
    """Drop the training buffers of `file`, and strip wrapper and common prefixes from its names.

    Returns:
        `file`, modified in place.
    """
    tensors = {}
    for name, tensor in file.tensors.items():
        unwrapped_name = _WRAPPER_PREFIXES.sub("", name)
        if not _TRAINING_BUFFERS.search(unwrapped_name):
            tensors[unwrapped_name] = tensor
    if not tensors:
        raise UserError(
            f"{file.path} contains no tensors, either at the top level or under one of the keys "
            f"{', '.join(training_checkpoints.RAW_KEYS)}."
        )
    module_paths = [name.split(".")[:-1] for name in tensors]
    prefix_depth = len(os.path.commonprefix(module_paths))  # noqa: RUF071
    file.tensors = {name.split(".", prefix_depth)[-1]: tensor for name, tensor in tensors.items()}
    return file


def read_shard_names(index_path: Path) -> list[str]:
    """Return the sorted file names that the model.safetensors.index.json at `index_path` lists."""
    weight_map = read_json(index_path).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    are_base_names = all(isinstance(name, str) and name == os.path.basename(name) for name in names)
    if not names or not are_base_names:
        raise UserError(
            f"{index_path} is not a valid shard index: its weight_map must map tensor names to "
            "files in the same directory."
        )
    return sorted(set(names))


def _read_shards(index_path: Path, weights_choice: str | None) -> TensorFile:
    tensors: StateDict = {}
    for name in read_shard_names(index_path):
        shard_path = index_path.with_name(name)
        if not shard_path.is_file():
            raise UserError(
                f"{index_path} lists {name}, which is missing from its directory. Download all "
                "shards."
            )
        tensors |= _read_single_file(shard_path, weights_choice).tensors
    return TensorFile(index_path, tensors)


def _read_single_file(path: Path, weights_choice: str | None) -> TensorFile:
    with path.open("rb") as stream:
        header = stream.read(512)
    if header.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", header, re.IGNORECASE):
        raise UserError(f"{path} is an HTML page, not the weights. Download the file it links to.")
    if not header:
        raise UserError(f"{path} is empty. Download it again.")
    if header[8:9] == b"{":  # safetensors starts with an 8-byte length, then a JSON header
        read_file = _read_safetensors
    elif path.suffix.lower() == ".msgpack":
        read_file = _read_flax_msgpack
    elif header.startswith((b"PK", b"\x80")):  # a zip archive or a pickle
        read_file = _read_torch_file
    else:
        raise UserError(
            f"{path} is not a weights file. Supported formats: safetensors, torch.save and Flax "
            "msgpack."
        )
    try:
        return read_file(path, weights_choice)
    except UserError:
        raise
    except torch_pickle.NestingLimitError:
        raise UserError(f"{path} is nested too deeply to be a weights file.") from None
    except Exception as error:  # arbitrary bytes can make a parser raise any exception
        cause = textwrap.shorten(str(error), 200, placeholder=" ...") or type(error).__name__
        raise UserError(f"{path} is truncated or corrupt ({cause}). Download it again.") from error


def _read_safetensors(path: Path, weights_choice: str | None) -> TensorFile:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        metadata = {name: _parse_metadata(text) for name, text in (file.metadata() or {}).items()}
    tensors = training_checkpoints.select_weights(tensors, path, weights_choice)
    return TensorFile(path, tensors, settings={"args": metadata})


def _parse_metadata(text: str) -> Any:
    """Parse `text` as JSON if possible: safetensors metadata values are always strings."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read_torch_file(path: Path, weights_choice: str | None) -> TensorFile:
    checkpoint = torch_pickle.load_file(path)
    selected_weights = training_checkpoints.select_weights(checkpoint, path, weights_choice)
    tensors = saved_objects.extract_state_dict(selected_weights)
    settings, config = training_checkpoints.extract_settings(checkpoint, selected_weights)
    return TensorFile(path, tensors, settings, module=selected_weights, config=config)


def _read_flax_msgpack(path: Path, weights_choice: str | None) -> TensorFile:
    """Read transformers' legacy flax_model.msgpack, and convert to PyTorch's names and layouts."""
    from flax import serialization, traverse_util

    tensors = {}
    tree: Any = serialization.msgpack_restore(path.read_bytes())
    for name, array in traverse_util.flatten_dict(tree, sep=".").items():
        kernel_axes = (3, 2, 0, 1) if array.ndim == 4 else None  # None transposes a dense kernel
        tensor = array.transpose(kernel_axes) if name.endswith(".kernel") else array
        tensors[re.sub(r"\.(kernel|scale)$", ".weight", name)] = tensor
    return TensorFile(path, training_checkpoints.select_weights(tensors, path, weights_choice))
