"""Loading a model from a hub id, a file, a directory, a training run or an in-memory object.

The result is `Weights`: the Flax variables and the `Spec`, which defines the architecture, the
preprocessing and the outputs. For a PyTorch model, the spec is inferred from the tensors, from the
settings (the metadata and config files stored with them) and from the caller's `Hints`.
"""

import dataclasses
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.runs import find_checkpoint
from mivolo_jax.checkpoint.storage import load_checkpoint, load_training_state
from mivolo_jax.convert import registry
from mivolo_jax.convert.family import TorchForm
from mivolo_jax.convert.modules import get_abstract_variables
from mivolo_jax.convert.settings import checks, declared_settings
from mivolo_jax.convert.settings.allow_list import format_value
from mivolo_jax.convert.weight_files import hub, in_memory, model_directories, processors
from mivolo_jax.convert.weight_files.hints import Hints, get_attention_head_count
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY, TensorFile
from mivolo_jax.convert.weight_files.training_checkpoints import check_weights_choice
from mivolo_jax.errors import UserError
from mivolo_jax.spec import DEFAULT_MODEL, Spec

# The settings with which the original MiVOLO converts its age output to years.
_AGE_SCALE_KEYS = ("min_age", "max_age", "avg_age")
_OFFLINE_ADVICE = (
    "Without network access, use the smaller and less accurate bundled model: "
    'mj.load("starter") in Python, or `--model starter` on the command line.'
)
_SUPPORTED_MODELS_TEXT = "Supported models: VOLO, MiVOLO, BEiT, ViT, DINOv2, ResNet and VGG"
# The exceptions that spec inference can raise if a setting has the wrong type or range.
_INVALID_SETTINGS_ERRORS = (
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    IndexError,
    ArithmeticError,
    RecursionError,
)
# Variants that resemble a supported model, keyed by a substring of one of their tensor names.
_UNSUPPORTED_VARIANTS = {
    "dist_token": "DeiT with a distillation token",
    "distillation_token": "DeiT with a distillation token",
    "mlp.weights_in": "DINOv2 with SwiGLU layers (as in DINOv2 giant)",
    "attn_pool.": "a ViT with attention pooling (as in SigLIP)",
    "norm_pre.": "a ViT with a LayerNorm before its first block (as in CLIP)",
}


def read_weights(source: Any, weights: str | None = None, **hints: Any) -> Weights:
    """Load a model's spec and variables, converting them from PyTorch if necessary.

    Args:
        source: Any source that `mivolo_jax.load` accepts.
        weights: "averaged" or "raw", to select the weights of a checkpoint that has both. None
            selects the averaged weights if there are any.
        **hints: Fields of `Hints`, for a file that does not store them.

    Returns:
        The spec and the Flax variables.

    Raises:
        UserError: If `source` cannot be read, is not supported, or conflicts with a hint.
    """
    return as_weights(read_source(source, weights), source, **hints).without_stale_calibration()


def as_weights(contents: Weights | TensorFile, source: object, **hints: Any) -> Weights:
    """Convert the result of `read_source` to `Weights`.

    Args:
        contents: A PyTorch file to convert, or weights to return unchanged.
        source: The argument of `read_source`, for error messages.
        **hints: Fields of `Hints`. They are valid only for a PyTorch file.

    Returns:
        The spec and the Flax variables.
    """
    if isinstance(contents, TensorFile):
        return convert_tensor_file(contents, **hints)
    default_hints = vars(Hints())
    specified_hints = [
        f"{name}={value!r}"
        for name, value in vars(Hints(**hints)).items()
        if value != default_hints[name]
    ]
    if specified_hints:
        raise UserError(
            f"{source} is a mivolo_jax checkpoint, which stores its spec and takes no hints. "
            f"Remove {', '.join(specified_hints)}."
        )
    return contents


def read_source(source: Any, weights: str | None = None) -> Weights | TensorFile:
    """Read a model without converting it, downloading it first if necessary.

    Args:
        source: Any source that `mivolo_jax.load` accepts.
        weights: "averaged", "raw" or None, as in `read_weights`.

    Returns:
        `Weights` for a mivolo_jax checkpoint, and a `TensorFile` for any other format.
    """
    if weights not in (None, "averaged", "raw"):
        raise UserError(f"weights must be 'averaged' or 'raw', not {weights!r}.")
    if in_memory.is_in_memory(source):
        return in_memory.to_tensor_file(source, weights)
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"Cannot load a model from an object of type {type(source).__name__}. Pass mj.load a "
            "hub id, a path, 'starter', a state dict or a PyTorch module."
        )
    path_or_hub_id = os.fspath(source)
    if source == "starter":  # the small pretrained face model that ships in the package
        path_or_hub_id = str(resources.files("mivolo_jax") / "starter")
    if checkpoint_directory := find_checkpoint(path_or_hub_id):
        return _read_checkpoint(checkpoint_directory, source, weights)
    path = Path(path_or_hub_id).expanduser()
    if not path.exists():
        if not (isinstance(source, str) and hub.is_hub_id(path_or_hub_id)):
            raise UserError(
                f"{path_or_hub_id} does not exist. Pass a file, a directory, a hub id or 'starter'."
            )
        try:
            path = model_directories.fetch_model_files(path_or_hub_id)
        except UserError as error:
            if path_or_hub_id.lower() != DEFAULT_MODEL:
                raise
            raise UserError(f"{error} {_OFFLINE_ADVICE}") from error
    return model_directories.read_model_files(path, weights)


def _read_checkpoint(directory: Any, source: object, weights_choice: str | None) -> Weights:
    """Read a mivolo_jax checkpoint. A training checkpoint can have averaged and raw weights."""
    stored_weights = load_checkpoint(directory, registry.parse_spec)
    if weights_choice is None:
        return stored_weights
    training_state = load_training_state(directory)
    if training_state is None:
        raise UserError(
            f"{source} stores one set of weights, which may be averaged or raw. Remove "
            f"weights={weights_choice!r} in Python, or --weights {weights_choice} on the command "
            "line."
        )
    variables_by_choice = {"raw": stored_weights.variables}
    if "variables" in training_state:  # stored separately only if the run averages its weights
        variables_by_choice = {
            "averaged": stored_weights.variables,
            "raw": training_state["variables"],
        }
    check_weights_choice(weights_choice, variables_by_choice, source)
    return dataclasses.replace(stored_weights, variables=variables_by_choice[weights_choice])


def convert_tensor_file(file: TensorFile, **hint_values: Any) -> Weights:
    """Infer the spec of a PyTorch model, and convert its tensors to Flax variables.

    Args:
        file: The model's tensors and settings.
        **hint_values: Fields of `Hints`.

    Returns:
        The weights, with float32 variables.

    Raises:
        UserError: If the model is not supported, or its tensors do not match its architecture.
    """
    hints = Hints(**hint_values)
    try:
        file = checks.remove_settings(file, hints.ignore_settings)
        if hints.age_scale is not None:
            file.settings |= dict(zip(_AGE_SCALE_KEYS, hints.age_scale, strict=True))
        torch_form = _find_torch_form(file)
        spec = _infer_spec(torch_form, file, hints)
        hints.check_applied(spec)
        _check_age_scale_applied(file, spec, hints)
        abstract_variables = get_abstract_variables(spec)
        variables, passthrough_tensors = torch_form.name_table(spec).to_flax(
            torch_form.table_names(file), abstract_variables
        )
        return Weights(spec, variables, passthrough_tensors)
    except UserError as error:  # the message starts with a verb, and the path is its subject
        raise UserError(f"{file.path} {str(error).rstrip('.')}.") from error
    except _INVALID_SETTINGS_ERRORS as error:
        raise UserError(f"{file.path} has invalid settings: {error!r}.") from error


def _check_age_scale_applied(file: TensorFile, spec: Spec, hints: Hints) -> None:
    """Raise `UserError` if `file` has an age scale that `spec` would silently ignore."""
    has_age_scale = all(file.settings.get(key) is not None for key in _AGE_SCALE_KEYS)
    if has_age_scale and not (spec.age_scale or hints.classifier or SPEC_KEY in file.settings):
        raise UserError(
            f"has an age scale ({', '.join(_AGE_SCALE_KEYS)}), which is supported only for VOLO "
            "and MiVOLO. If the outputs are classes, pass classifier=True to mj.load, or run "
            "`mivolo convert --classifier`"
        )


def _find_torch_form(file: TensorFile) -> TorchForm:
    """Return the conversion functions of the first registered family that recognizes `file`."""
    if any("lora_" in name for name in file.tensors):
        raise UserError(
            f"has a LoRA adapter, which is not supported. {model_directories.MERGE_ADAPTER_ADVICE}"
        )
    for substring, description in _UNSUPPORTED_VARIANTS.items():
        if any(substring in name for name in file.tensors):
            raise UserError(f"is {description}, which is not supported. {_SUPPORTED_MODELS_TEXT}")
    for family in registry.FAMILIES:
        if family.torch and family.torch.recognise(file):
            return family.torch
    if model_type := file.settings.get("model_type") or file.settings.get("architecture"):
        raise UserError(
            f"has the model type {format_value(model_type)}, which is not supported. "
            f"{_SUPPORTED_MODELS_TEXT}"
        )
    raise UserError(
        f"has unrecognized tensor names, such as {format_value(next(iter(file.tensors)))}. "
        f"{_SUPPORTED_MODELS_TEXT}"
    )


def _infer_spec(torch_form: TorchForm, file: TensorFile, hints: Hints) -> Spec:
    """Infer the spec of `file`, and merge it with any spec that `mivolo export` stored in it."""
    if SPEC_KEY not in file.settings:
        return torch_form.identify(file, hints)
    stored_spec = registry.parse_spec(json.loads(file.settings[SPEC_KEY]))
    hints = dataclasses.replace(
        hints,
        heads=get_attention_head_count(stored_spec),
        classifier=hints.classifier or not stored_spec.age_scale,
        normalization="half",  # any valid value: `_merge_specs` restores the stored preprocessing
    )
    return _merge_specs(stored_spec, torch_form.identify(file, hints), file)


def _merge_specs(stored_spec: Spec, inferred_spec: Spec, file: TensorFile) -> Spec:
    """Combine the spec stored in an export with the one inferred from its tensors and config.

    The export may since have been fine-tuned or edited in timm or transformers, which do not update
    `stored_spec`. Where the two conflict, `inferred_spec` therefore takes precedence.
    """
    preprocessing = stored_spec.preprocessing
    has_data_config = file.processor or declared_settings.get_data_config(file)
    if has_data_config and not processors.are_equal_after_export(
        preprocessing, inferred_spec.preprocessing
    ):
        preprocessing = inferred_spec.preprocessing

    stored_output_types = {target.kind for target in stored_spec.outputs}
    inferred_output_types = {target.kind for target in inferred_spec.outputs}
    has_new_problem_type = (
        "problem_type" in file.settings and stored_output_types != inferred_output_types
    )
    has_new_head = stored_spec.architecture.outputs != inferred_spec.architecture.outputs
    if has_new_problem_type or has_new_head:
        return dataclasses.replace(inferred_spec, preprocessing=preprocessing)

    outputs = stored_spec.outputs
    if stored_spec.age_scale and inferred_spec.age_scale:
        outputs = inferred_spec.outputs
    elif stored_spec.task == "classes" and stored_spec.labels and inferred_spec.labels:
        outputs = (dataclasses.replace(outputs[0], classes=inferred_spec.labels),)
    merged_spec = dataclasses.replace(stored_spec, preprocessing=preprocessing, outputs=outputs)
    if merged_spec != stored_spec:
        merged_spec = dataclasses.replace(merged_spec, calibration=None)
    return dataclasses.replace(merged_spec, origin=inferred_spec.origin)
