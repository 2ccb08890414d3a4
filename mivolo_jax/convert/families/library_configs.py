"""Converting between a model's `Spec` and the config files of timm and transformers.

These functions are shared by the model families. An age scale is the `min_age`, `max_age` and
`avg_age` with which the original MiVOLO converts its age output to years. Hints are the
arguments of `mivolo_jax.load` that supply metadata which a weights file lacks.
"""

import dataclasses
from pathlib import Path
from typing import Any

from mivolo_jax.convert.family import JsonFiles
from mivolo_jax.convert.settings import declared_settings
from mivolo_jax.convert.weight_files import output_types, processors
from mivolo_jax.convert.weight_files.hints import Hints
from mivolo_jax.convert.weight_files.tensor_files import StateDict, TensorFile
from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.files import read_json
from mivolo_jax.spec import Architecture, Preprocessing, Spec

# transformers' `problem_type`, by the set of `Target.kind` values in a spec. The kind "quantity" is
# a regression output, and "labels" is a multi-label output.
_PROBLEM_TYPES = {
    frozenset({"quantity"}): "regression",
    frozenset({"labels"}): "multi_label_classification",
}


def build_spec(
    architecture: Architecture,
    preprocessing: Preprocessing,
    file: TensorFile,
    hints: Hints,
    origin: str = "",
) -> Spec:
    """Build the spec of a model that has no age scale.

    Args:
        architecture: The inferred architecture.
        preprocessing: The inferred preprocessing.
        file: The weights file, whose settings specify the labels and the output types.
        hints: The user's hints.
        origin: The PyTorch naming scheme of `file`, which an export of the model also uses.

    Returns:
        The spec, with the outputs that the settings define.
    """
    settings = declared_settings.get_output_settings(file)
    outputs = output_types.parse_outputs(settings, architecture.outputs, hints.classifier)
    return Spec(architecture, preprocessing, outputs, origin)


def infer_timm_preprocessing(
    file: TensorFile, size: int, hints: Hints, **defaults: Any
) -> Preprocessing:
    """Infer the preprocessing of a model from its image processor, or else its timm settings.

    Args:
        file: The weights file. Its settings take precedence over `hints` and `defaults`.
        size: The input size in pixels.
        hints: The user's hints. `normalization` sets the default mean and standard deviation.
        **defaults: Default values for timm's preprocessing settings, such as `crop_pct`. A setting
            that is omitted has torchvision's ImageNet value.

    Returns:
        The preprocessing.
    """
    if file.processor:
        preprocessing = processors.from_transformers(file.processor, default_processor="ViT")
        if preprocessing.size != size:
            raise UserError(
                f"has an image processor with the size {preprocessing.size}, but its tensors are "
                f"for inputs of {size} pixels"
            )
        return preprocessing
    mean, std = processors.NORMALIZATIONS[hints.normalization or "imagenet"]
    config = {"crop_pct": 0.875, "interpolation": "bilinear", "mean": mean, "std": std} | defaults
    return processors.from_timm(config | declared_settings.get_data_config(file), size)


def build_age_settings(spec: Spec) -> dict[str, Any]:
    """Return the original MiVOLO's checkpoint keys for `spec`, or {} if it has no age scale."""
    if spec.age_scale is None:
        return {}
    flags = {
        "no_gender": spec.architecture.outputs == 1,
        "with_persons_model": "body" in spec.views,
    }
    return dataclasses.asdict(spec.age_scale) | flags


def build_timm_files(
    spec: Spec, model_name: str, fixed_input_size: bool = True, **model_arguments: Any
) -> JsonFiles:
    """Build the JSON files of a timm model directory.

    Args:
        spec: The model's spec.
        model_name: A model name that timm has registered.
        fixed_input_size: Whether timm passes the input size to the model's constructor.
        **model_arguments: Constructor arguments that override those of `model_name`.

    Returns:
        The contents of config.json, by file name.
    """
    output_count = spec.architecture.outputs
    config = {
        "architecture": model_name,
        "num_classes": output_count,
        "model_args": model_arguments,
    }
    config["pretrained_cfg"] = processors.to_timm(spec.preprocessing) | {
        "num_classes": output_count,
        "fixed_input_size": fixed_input_size,
    }
    if spec.labels:
        config["label_names"] = spec.labels
    return {"config.json": config | build_age_settings(spec)}


def build_transformers_files(spec: Spec, config: dict[str, Any], processor_name: str) -> JsonFiles:
    """Build the JSON files of a transformers model directory.

    Args:
        spec: The model's spec, which supplies the labels, problem type and preprocessing.
        config: The architecture's keys for config.json.
        processor_name: The prefix of the image processor's class name, such as "ViT".

    Returns:
        The contents of config.json and preprocessor_config.json, by file name.
    """
    config = config | build_age_settings(spec)
    if output_count := spec.architecture.outputs:
        labels = spec.labels or [str(index) for index in range(output_count)]
        config["id2label"] = dict(enumerate(labels))
    problem_type = _PROBLEM_TYPES.get(frozenset(target.kind for target in spec.outputs))
    if problem_type and spec.task != "age":
        config["problem_type"] = problem_type
    processor_config = processors.to_transformers(
        spec.preprocessing, f"{processor_name}ImageProcessor"
    )
    return {"config.json": config, "preprocessor_config.json": processor_config}


def load_torch_model(directory: Path, has_head: bool) -> Any:
    """Load a model directory with the library, timm or transformers, that defines its config.json.

    Args:
        directory: The model directory.
        has_head: Whether transformers loads a classifier instead of the base model.

    Returns:
        The PyTorch module, in evaluation mode.
    """
    if "model_type" not in read_json(directory / "config.json"):
        timm = import_optional("timm", "torch")
        return timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transformers = import_optional("transformers", "torch")
    model_class = (
        transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    )
    return model_class.from_pretrained(directory, trust_remote_code=False, dtype="float32").eval()


def load_state_dict(module: Any, tensors: StateDict) -> Any:
    """Load `tensors` as float32 into the PyTorch `module`, and return it in evaluation mode."""
    torch = import_optional("torch", "torch")
    state_dict = {name: torch.tensor(array.astype("float32")) for name, array in tensors.items()}
    module.load_state_dict(state_dict)
    return module.eval()
