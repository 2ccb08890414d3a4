"""`mj.export`: writing a model for PyTorch, StableHLO or ONNX."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import is_remote
from mivolo_jax.convert.export.onnx import export_onnx
from mivolo_jax.convert.export.stablehlo import export_stablehlo
from mivolo_jax.convert.export.torch import export_torch, is_checkpoint_file_name
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, check_path_is_new
from mivolo_jax.inference.model import Model
from mivolo_jax.publishing.evaluations import EvaluationSource, find_evaluations, read_evaluation
from mivolo_jax.publishing.model_card import render_model_card
from mivolo_jax.publishing.training_run import TrainingRun, find_training_run
from mivolo_jax.runtime import resolve_dtype

_FORMATS = ("torch", "stablehlo", "onnx")


def export(
    model: Any,
    output: PathLike,
    *,
    format: str,
    dtype: Any = "float32",
    weights: str | None = None,
    run: PathLike | None = None,
    evaluations: EvaluationSource | Iterable[EvaluationSource] = (),
) -> None:
    """Write a model for another framework, as `mivolo export` does.

    Args:
        model: A `Model`, or any source that `mj.load` takes.
        output: A new local path. For "torch", the suffix .pth.tar, .pth or .pt selects a file in
            the original MiVOLO's format. Any other path becomes a directory with a model card
            and, for an age model, the code that transformers' `AutoModel` loads.
        format: "torch", "stablehlo" or "onnx".
        dtype: The compute dtype of the export: "float32", or for "stablehlo" also "bfloat16".
        weights: If `model` is a training checkpoint or a run, "averaged" or "raw", as in `mj.load`.
        run: For the model card, the directory of the run that trained these weights. By default,
            the run that `model` was loaded from, if any.
        evaluations: For the model card, output directories of `mivolo eval`, or results of
            `mj.evaluate`. By default, the evaluations of these weights inside the run's directory.

    Raises:
        UserError: If an argument is invalid, `output` exists, the model does not support `format`,
            or `run` or an evaluation belongs to other weights. In these cases, nothing is written.
    """
    if format not in _FORMATS:
        raise UserError(f"format is {format!r}. Choose from: {', '.join(_FORMATS)}.")
    dtype = _check_dtype(dtype, format)
    if is_remote(output):
        raise UserError(f"The output {output} is a URL. Export to a local path, and then copy it.")
    output = Path(output).expanduser()
    check_path_is_new(output)
    evaluation_sources = _list_evaluation_sources(evaluations)
    has_model_card = format == "torch" and not is_checkpoint_file_name(output)
    if (run is not None or evaluation_sources) and not has_model_card:
        raise UserError(
            f"A run and evaluations are used only for the model card, which the {format} file "
            f"{output} cannot contain. Omit them, or export a directory in the format torch."
        )

    model_weights, source = _read_model(model, weights)
    if format == "stablehlo":
        export_stablehlo(model_weights, output, dtype)
    elif format == "onnx":
        export_onnx(model_weights, output)
    elif has_model_card:
        training_run = _resolve_run(run, source, model_weights, weights)
        summaries = [
            read_evaluation(evaluation, model_weights) for evaluation in evaluation_sources
        ]
        if training_run and not summaries:
            summaries = find_evaluations(training_run.directory, model_weights)
        model_card = render_model_card(model_weights, source, training_run, summaries)
        export_torch(model_weights, output, model_card)
    else:
        export_torch(model_weights, output)


def _list_evaluation_sources(evaluations: Any) -> list[EvaluationSource]:
    if isinstance(evaluations, str | os.PathLike | Mapping):
        return [evaluations]
    return list(evaluations)


def _check_dtype(dtype: Any, format: str) -> Any:
    """Return `dtype` as a JAX dtype, or raise `UserError` if `format` does not support it."""
    supported_names = ("float32", "bfloat16") if format == "stablehlo" else ("float32",)
    resolved_dtype = resolve_dtype(dtype or "float32")
    if resolved_dtype not in map(resolve_dtype, supported_names):
        raise UserError(
            f"The format {format} supports only {' and '.join(supported_names)}, not the dtype "
            f"{dtype}. Omit the dtype, or use the format stablehlo for bfloat16."
        )
    return resolved_dtype


def _read_model(model: Any, weights_variant: str | None) -> tuple[Weights, str | None]:
    """Return the weights of `model`, and the path or name that they were read from, if any."""
    if not isinstance(model, Model):
        source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        return read_weights(model, weights_variant), source
    if weights_variant:
        raise UserError(
            f"weights={weights_variant!r} does not apply to a loaded Model. Pass it to mj.load, or "
            "pass the run directory to mj.export."
        )
    return model.weights.without_stale_calibration(), model.source


def _resolve_run(
    run_directory: PathLike | None,
    source: str | None,
    weights: Weights,
    weights_variant: str | None,
) -> TrainingRun | None:
    """Return the run in `run_directory`, or by default the run that contains `source`, if any."""
    if run_directory is None:
        if source is None or source == "starter":  # the bundled pretrained model has no run
            return None
        return find_training_run(source, weights, weights_variant)
    if run := find_training_run(run_directory, weights, weights_variant):
        return run
    raise UserError(
        f"{run_directory} is not a run directory with a checkpoint of the exported weights. Pass "
        "the run that trained them, or omit the run."
    )
