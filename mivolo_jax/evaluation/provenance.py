"""An evaluation's provenance: its model, data, options and library version."""

import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax

from mivolo_jax import integrity
from mivolo_jax.checkpoint.runs import CHECKPOINTS_DIRECTORY, find_checkpoint
from mivolo_jax.evaluation.scoring import Evaluation
from mivolo_jax.inference.model import Model


def describe_model(model: Model, source: Any) -> dict[str, Any]:
    """Return the `model` entry of metrics.json.

    Args:
        model: The evaluated model.
        source: The path or name from which the evaluation loaded `model`, or `model` itself if the
            caller had already loaded it. A relative path is recorded unchanged.
    """
    if isinstance(source, str | os.PathLike):
        source_name = os.fspath(source)
        step = _find_checkpoint_step(source_name)
    else:  # training may have continued since the model was loaded, so the step is unknown
        source_name, step = model.source or repr(model), None
    return {
        "source": source_name,
        "step": step,
        "family": model.spec.architecture.family,
        "image_size": model.spec.preprocessing.size,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"])),
        "checksum": f"{integrity.compute_checksum(model.variables):08x}",
    }


def build_provenance(
    model_description: Mapping[str, Any],
    evaluation: Evaluation,
    data_path: str | None,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Describe how an evaluation was produced.

    Args:
        model_description: The result of `describe_model`.
        evaluation: The result of `run.evaluate`.
        data_path: The data directory as it was passed, or None for records in memory.
        options: The options to record, as JSON values.

    Returns:
        The `model`, `data`, `options` and `version` entries of metrics.json.
    """
    spec, dataset = evaluation.spec, evaluation.dataset
    other_output_names = [
        target.name for target in spec.outputs if target.name not in ("age", "gender", "class")
    ]
    return {
        "model": dict(model_description),
        "data": {
            "layout": dataset.name,
            "path": data_path,
            "annotations": list(dataset.sources),
            "split": dataset.split,
            "fingerprint": dataset.compute_fingerprint(other_output_names),
            "age_classes": list(evaluation.age_class_edges),
        },
        "options": dict(options),
        "version": get_package_version(),
    }


def _find_checkpoint_step(source: str) -> int | None:
    """Return the training step that `source` resolves to, or None if it is not part of a run.

    The step is recorded because a run directory and its `best` path resolve to later checkpoints
    as training continues.
    """
    if source == "starter":  # the bundled model
        return None
    directory = find_checkpoint(source)
    if directory and directory.parent.name == CHECKPOINTS_DIRECTORY and directory.name.isdigit():
        return int(directory.name)
    return None


def get_package_version() -> str:
    """Return the installed version of this library, or "unknown"."""
    try:
        return metadata.version("mivolo_jax")
    except metadata.PackageNotFoundError:  # running from a clone that is not installed
        return "unknown"
