"""Finding the training run that produced a model, and the settings that can be published."""

from dataclasses import dataclass
from typing import Any

from etils import epath

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.runs import (
    CHECKPOINTS_DIRECTORY,
    find_checkpoint,
    get_step_directory,
    list_finished_steps,
)
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.files import PathLike
from mivolo_jax.training.run.directory import RUN_FILE, fill_default_settings, read_run_file
from mivolo_jax.training.run.logs import read_metric_rows

# The model card always lists these keys. It lists other keys only if they are not the default.
_ALWAYS_LISTED_KEYS = ("task", "batch_size", "seed", "optimizer.name", "optimizer.learning_rate")
# The key prefixes whose string values are published. Other strings may be paths or host names.
_PUBLIC_STRING_KEY_PREFIXES = (
    "task",
    "targets",
    "dtype",
    "model.variant",
    "model.freeze",
    "model.architecture.",
    "data.split",
    "data.val_split",
    "data.rules",
    "data.spectrum",
    "loss.",
    "optimizer.",
)
# These settings are never listed, because they do not affect the weights.
_UNLISTED_KEY_PREFIXES = (
    "log_every",
    "checkpoint_every",
    "keep_all_checkpoints",
    "remat",
    "data.workers",
    "data.buffer_gib",
    "distributed.",
    "heads.",  # the settings of a separate command, `mivolo heads`
)


@dataclass(frozen=True)
class TrainingRun:
    """The run that produced a set of weights.

    Attributes:
        directory: The run's directory.
        step: The step of the checkpoint that has the weights.
        settings: The flattened config in run.json, including its paths.
        validation_metrics: The validation metrics at `step`, by name. It may be empty.
    """

    directory: epath.Path
    step: int
    settings: dict[str, Any]
    validation_metrics: dict[str, float]

    def select_public_settings(self) -> dict[str, Any]:
        """Return the always listed and the non-default settings, except any that may be paths."""
        defaults = fill_default_settings({})
        return {
            key: value
            for key, value in self.settings.items()
            if (key in _ALWAYS_LISTED_KEYS or value != defaults.get(key))
            and not key.startswith(_UNLISTED_KEY_PREFIXES)
            and (_is_numeric(value) or key.startswith(_PUBLIC_STRING_KEY_PREFIXES))
        }


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)


def find_training_run(
    path: PathLike, weights: Weights, weights_variant: str | None
) -> TrainingRun | None:
    """Find the checkpoint of a run whose variables equal those of `weights`.

    Args:
        path: A run directory, its `best` path, one of its checkpoints, or any other model source.
        weights: The model.
        weights_variant: Which weights of each checkpoint to compare: "averaged", "raw", or None for
            the default of `mj.load`.

    Returns:
        The run, or None if `path` is not in a run directory or no checkpoint of the run matches.
    """
    checkpoint_directory = find_checkpoint(path)
    if not checkpoint_directory or checkpoint_directory.parent.name != CHECKPOINTS_DIRECTORY:
        return None
    run_directory = checkpoint_directory.parent.parent
    if not (run_directory / RUN_FILE).exists():
        return None
    checksum = integrity.compute_checksum(weights.variables)
    steps = list_finished_steps(run_directory)
    # Try the checkpoint that `path` resolves to first, then the others from newest to oldest.
    steps = sorted(steps, key=lambda step: (str(step) != checkpoint_directory.name, -step))
    for step in steps:
        stored_weights = read_weights(get_step_directory(run_directory, step), weights_variant)
        if integrity.compute_checksum(stored_weights.variables) == checksum:
            settings = read_run_file(run_directory).get("config", {})
            is_validated = weights_variant != "raw"  # validation uses the averaged weights
            metrics = _read_validation_metrics(run_directory, step) if is_validated else {}
            return TrainingRun(run_directory, step, settings, metrics)
    return None


def _read_validation_metrics(run_directory: epath.Path, step: int) -> dict[str, float]:
    return {
        name.removeprefix("val_"): value
        for row in read_metric_rows(run_directory)
        if row["step"] == step
        for name, value in row.items()
        if name.startswith("val_") and isinstance(value, int | float)
    }
