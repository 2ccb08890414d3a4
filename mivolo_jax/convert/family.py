"""The dataclasses that describe a model family: how to build, train, load and export its models.

A spec is a `Spec`: a model's architecture, preprocessing and output definitions.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.name_mapping import NameTable
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.spec import Architecture, Spec

JsonFiles = dict[str, dict[str, Any]]  # the contents of JSON files, by file name


def run_torch_module(module: Any, spec: Spec, images: Any) -> Any:
    """Run a timm or transformers model: the default `TorchForm.run_peer`.

    Args:
        module: The PyTorch module.
        spec: The model's spec.
        images: A normalized tensor [batch, channels, height, width].

    Returns:
        The logits [batch, outputs], or for a model with no head, the embedding [batch, width].
    """
    output = module(images)
    if not hasattr(output, "keys"):  # timm returns a tensor, and transformers a mapping
        return output
    return output.pooler_output.flatten(1) if spec.task == "embedding" else output.logits


def _replace_image_size(architecture: Any, size: int) -> Any:
    return dataclasses.replace(architecture, image_size=size)


@dataclass(frozen=True)
class TorchForm:
    """The functions that load, export and compare a family's PyTorch weights.

    A family's `NameTable` maps PyTorch tensor names ("table names") to Flax variable paths. A file
    may use another library's names for the same tensors. The "peer" is the PyTorch reference
    module with which `mj.compare` compares the Flax model.

    Attributes:
        recognise: `recognise(file)` returns whether a `TensorFile` contains a model of this family.
        identify: `identify(file, hints)` infers the model's `Spec`, or raises a `UserError`. The
            caller prepends the file's path to the message, which therefore starts with a verb.
        name_table: `name_table(spec)` returns the model's `NameTable`.
        export: `export(spec, tensors)` returns the tensors to write to a Hugging Face model
            directory, and the directory's JSON files by name.
        peer: `peer(spec, directory, tensors)` builds the reference module, from either the model
            directory or the tensors.
        run_peer: `run_peer(module, spec, images)` runs the reference module on normalized images
            [batch, channels, height, width]. It returns logits, or embeddings if there is no head.
        table_names: `table_names(file)` returns the file's tensors, keyed by their table names.
        file_names: `file_names(spec, tensors)` renames tensors from their table names to the names
            in a weights file: the inverse of `table_names`.
        table_name: `table_name(spec, name)` returns the table name of one submodule or parameter
            of the reference module.
    """

    recognise: Callable[[TensorFile], bool]
    identify: Callable[[TensorFile, Hints], Spec]
    name_table: Callable[[Spec], NameTable]
    export: Callable[[Spec, StateDict], tuple[StateDict, JsonFiles]]
    peer: Callable[[Spec, Path, StateDict], Any]
    run_peer: Callable[[Any, Spec, Any], Any] = run_torch_module
    table_names: Callable[[TensorFile], StateDict] = lambda file: file.tensors
    file_names: Callable[[Spec, StateDict], StateDict] = lambda spec, tensors: tensors
    table_name: Callable[[Spec, str], str] = lambda spec, name: name


@dataclass(frozen=True)
class Family:
    """A model family, such as VOLO or ResNet. docs/extending.md shows how to add one.

    A path identifies a Flax parameter or module, as in "trunk/block_0". A warm start is a training
    run that initializes its weights from another model, the source model.

    Attributes:
        architecture: The frozen dataclass of hyperparameters, a subclass of `spec.Architecture`.
        module: `module(architecture)` returns the Flax module class. The class is instantiated with
            `(architecture, mean, std, dtype=...)`, plus `dropout`, `drop_path`, `remat` and
            `axis_name` if it has such fields. An instance is called with one batch of images per
            input (such as face and body) and the keyword `train`, and returns an `Output`.
        heads: `heads(architecture)` returns the paths of the output layers. These stay in float32,
            have a separate learning rate, and are reinitialized when the model's targets change.
        variants: Architectures by name, for `config.model.variant`.
        stages: `stages(architecture)` returns groups of paths, ordered from the input to the
            output. `config.optimizer.layer_decay` gives each group one learning rate.
        at_size: `at_size(architecture, size)` returns the architecture for inputs of `size` pixels.
        resize: `resize(path, value, shape)` interpolates a variable, such as a position embedding,
            to the shape that it has at another input size.
        stand_ins: Fallback modules for a warm start, by top-level module name. For example,
            {"body_stem": "stem"} initializes "body_stem" from the source model's "stem" if the
            source model has no "body_stem".
        connect: `connect(module, variables, new_module_names)` is called in a warm start. It
            returns `variables` with the top-level modules that the source model lacks initialized
            so that the predictions equal the source model's.
        torch: The family's PyTorch conversion functions, if it has any.
    """

    architecture: type[Architecture]
    module: Callable[[Any], Callable[..., nn.Module]]
    heads: Callable[[Any], Sequence[str]] = lambda architecture: ("head",)
    variants: Mapping[str, Architecture] = field(default_factory=dict)
    stages: Callable[[Any], Sequence[Sequence[str]]] | None = None
    at_size: Callable[[Any, int], Any] = _replace_image_size
    resize: Callable[[str, np.ndarray, tuple[int, ...]], np.ndarray] | None = None
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    connect: Callable[[Any, Any, Collection[str]], Any] = lambda module, variables, names: variables
    torch: TorchForm | None = None
