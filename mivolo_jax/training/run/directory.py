"""Reading and writing `run.json`, which records the settings and model spec of a training run.

The stored settings prevent a different run from resuming or overwriting the run directory.
"""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mivolo_jax import integrity
from mivolo_jax.checkpoint.paths import resolve_path, write_json_file
from mivolo_jax.checkpoint.runs import CHECKPOINTS_DIRECTORY, get_last_trained_step
from mivolo_jax.convert.registry import parse_spec
from mivolo_jax.data.readers.splits import ALL_SPLITS
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.training_digests import RUN_FILE
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, read_json
from mivolo_jax.spec import Spec
from mivolo_jax.training.config import default_config, flatten_config, get_target_columns
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.run.logs import METRICS_FILE

_MAX_REPORTED_DIFFERENCE_COUNT = 5
# Prefixes of the config keys whose values may change when a run resumes.
_MUTABLE_KEY_PREFIXES = (
    "steps",
    "epochs",
    "parallel",
    "remat",
    "implementation",
    "log_every",
    "checkpoint_every",
    "distributed.",
    "heads.",
    # How the data is read may change, because its content is compared by data.fingerprint.
    "data.workers",
    "data.buffer_gib",
    "data.allow_missing",
    "data.path",
    "data.annotations",
    "data.val_annotations",
    "data.male",
    "data.female",
    "data.spectrum",
)


def _to_json_values(config: ConfigDict) -> dict[str, Any]:
    """Return the flattened config as it reads back from JSON, with lists for tuples."""
    return json.loads(json.dumps(flatten_config(config)))


def collect_run_settings(
    config: ConfigDict, dataset: Dataset, custom_loss: Any = None, custom_optimizer: Any = None
) -> dict[str, Any]:
    """Return the settings that identify a run, as stored under "config" in `run.json`.

    They are the flattened `config`, the fingerprint of the training `dataset`, and a flag each for
    `custom_loss` and `custom_optimizer`, whose code cannot be compared.
    """
    settings = _to_json_values(config)
    settings["data.fingerprint"] = dataset.compute_fingerprint(get_target_columns(config))
    # "own" means custom. These two keys are part of the file format.
    if custom_loss:
        settings["own loss"] = True
    if custom_optimizer:
        settings["own optimizer"] = True
    return settings


def compute_settings_checksum(settings: Mapping[str, Any]) -> int:
    """Return a checksum of those `settings` that must not change when a run resumes."""
    return integrity.compute_json_checksum(
        {key: value for key, value in settings.items() if not key.startswith(_MUTABLE_KEY_PREFIXES)}
    )


def check_no_unrelated_files(run_directory: PathLike) -> None:
    """Raise `UserError` if `run_directory` has no `run.json` but has files that a run writes."""
    directory = resolve_path(run_directory)
    if directory.exists() and not directory.is_dir():
        raise UserError(f"The run directory {run_directory} is a file. Choose another path.")
    if (directory / RUN_FILE).exists():
        return
    for name in (CHECKPOINTS_DIRECTORY, METRICS_FILE, "variables"):
        if (directory / name).exists():
            raise UserError(
                f"{run_directory} already contains {name!r}, and is not a run directory (it has no "
                f"{RUN_FILE}). Choose a new run directory."
            )


def read_matching_spec(run_directory: PathLike, settings: Mapping[str, Any]) -> Spec | None:
    """Return the model spec stored in `run_directory` if its run has the same `settings`.

    Returns:
        The spec. It is None if the directory has no run, or has a run with other settings that
        never completed a step.

    Raises:
        UserError: If the directory contains a run with other settings that has started training.
    """
    directory = resolve_path(run_directory)
    if not (directory / RUN_FILE).exists():
        return None
    stored_run = read_json(directory / RUN_FILE)
    if "config" not in stored_run:
        raise UserError(
            f"{run_directory} already contains a {RUN_FILE} that training did not write. Choose a "
            "new run directory."
        )
    differences = _list_differences(stored_run["config"], settings)
    if not differences:
        return parse_spec(stored_run["spec"])
    metrics_path = directory / METRICS_FILE
    has_logged_loss = metrics_path.exists() and '"loss"' in metrics_path.read_text()
    if not has_logged_loss and not get_last_trained_step(directory):
        return None  # that run failed before its first step, so overwriting it loses nothing
    summary = "; ".join(differences[:_MAX_REPORTED_DIFFERENCE_COUNT])
    raise UserError(
        f"{run_directory} contains a different run: {summary}. Choose a new run directory, or "
        "restore those settings to resume."
    )


def fill_default_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_settings`, with the default of each key that was added after its run started.

    A new key's default reproduces the behaviour from before the key existed.
    """
    return _to_json_values(default_config()) | dict(stored_settings)


def _list_differences(stored_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    previous_settings = fill_default_settings(stored_settings)
    ignored_prefixes: tuple[str, ...] = _MUTABLE_KEY_PREFIXES
    # With model.init, the variant and architecture keys have no effect on the stored spec.
    if settings["model.init"]:
        ignored_prefixes += ("model.variant", "model.architecture.")
    # To select the same rows, a run of an earlier release may need a new data.split or
    # data.missing_values. data.fingerprint verifies that the rows are unchanged.
    if settings["data.split"] == ALL_SPLITS:
        ignored_prefixes += ("data.split",)
    if "data.missing_values" not in stored_settings:
        ignored_prefixes += ("data.missing_values",)
    # keep_all_checkpoints may be enabled on resume. Disabling it would delete retained checkpoints.
    if not previous_settings["keep_all_checkpoints"]:
        ignored_prefixes += ("keep_all_checkpoints",)
    return [
        f"{key} was {previous_settings.get(key)!r} and is now {settings.get(key)!r}"
        for key in sorted(previous_settings.keys() | settings.keys())
        if previous_settings.get(key) != settings.get(key) and not key.startswith(ignored_prefixes)
    ]


def read_run_file(run_directory: PathLike) -> dict[str, Any]:
    """Return the content of `run.json` in `run_directory`."""
    return read_json(resolve_path(run_directory) / RUN_FILE)


def read_stored_fingerprint(run_directory: PathLike) -> str | None:
    """Return the fingerprint of the training set of the run in `run_directory`, if there is one."""
    if not (resolve_path(run_directory) / RUN_FILE).exists():
        return None
    return read_run_file(run_directory).get("config", {}).get("data.fingerprint")


def write_run_file(
    run_directory: PathLike,
    settings: Mapping[str, Any],
    spec: Spec,
    implementations_json: Mapping[str, Any],
) -> None:
    """Write `run.json`. Call it before writing checkpoints or logs to `run_directory`.

    Args:
        run_directory: A local or remote directory.
        settings: From `collect_run_settings`.
        spec: The model's architecture, preprocessing and outputs.
        implementations_json: The JSON form from `select_shared_implementations`.
    """
    content = {"config": settings, "spec": spec.to_json(), "choices": implementations_json}
    write_json_file(resolve_path(run_directory) / RUN_FILE, content)


def check_directory_is_shared(run_directory: PathLike, step: int) -> None:
    """Raise `UserError` unless all hosts find `run.json` and have the same start `step`.

    All hosts must call this. Each host writes its shard of a checkpoint, so `run_directory` must be
    on shared storage.
    """
    local_status = str(step) if (resolve_path(run_directory) / RUN_FILE).exists() else "no run"
    if len(set(collectives.all_gather_strings(local_status))) > 1:
        raise UserError(
            f"The content of {run_directory} differs between hosts. Choose a run directory on a "
            "shared file system or in a bucket."
        )
