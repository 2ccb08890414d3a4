"""A training run's `checkpoints/STEP` directories, and `best.json`, which names the best of them.

A checkpoint is *committed* once Orbax has finished writing it, which Orbax's path functions detect.
Orbax's `Checkpointer` is not used, because constructing one creates the directory and waits for all
hosts, whereas a single host must be able to list the checkpoints of a read-only run.
"""

from dataclasses import asdict, dataclass, field

from etils import epath
from orbax.checkpoint.path import step as orbax_step

from mivolo_jax.checkpoint.paths import discard_cached_listings, resolve_path, write_json_file
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, read_json

CHECKPOINTS_DIRECTORY = "checkpoints"

_BEST_FILE_NAME = "best.json"
# The key in `best.json` of each field of `BestCheckpoint`. The keys are part of the file format.
_JSON_KEY_BY_FIELD = {
    "step": "step",
    "score": "score",
    "validation_fingerprint": "validation",
    "last_validated_step": "last_validated",
    "metrics": "figures",
    "initial_metrics": "start_figures",
    "last_metrics": "last_figures",
}
_FIELD_BY_JSON_KEY = {key: name for name, key in _JSON_KEY_BY_FIELD.items()}


@dataclass(frozen=True)
class BestCheckpoint:
    """The contents of a run's `best.json`.

    Attributes:
        step: The step of the checkpoint with the highest score.
        score: That checkpoint's validation score. Higher is better.
        validation_fingerprint: Identifies the validation set on which all metrics were computed.
        last_validated_step: The most recent step that was validated.
        metrics: The metrics at `step`, by name.
        initial_metrics: The metrics at step 0, if that step was validated.
        last_metrics: The metrics at `last_validated_step`.
    """

    step: int
    score: float
    validation_fingerprint: str
    last_validated_step: int
    metrics: dict[str, float] = field(default_factory=dict)
    initial_metrics: dict[str, float] = field(default_factory=dict)
    last_metrics: dict[str, float] = field(default_factory=dict)


def get_step_directory(run_directory: epath.Path, step: int) -> epath.Path:
    """Return the path of the checkpoint of `step` in `run_directory`, which need not exist."""
    return run_directory / CHECKPOINTS_DIRECTORY / str(step)


def list_finished_steps(run_directory: epath.Path) -> list[int]:
    """Return the steps of the committed checkpoints in `run_directory`, in ascending order."""
    discard_cached_listings(run_directory)
    checkpoints_directory = run_directory / CHECKPOINTS_DIRECTORY
    if not checkpoints_directory.is_dir():
        return []
    return sorted(
        int(path.name)
        for path in checkpoints_directory.iterdir()
        if path.name.isdigit() and orbax_step.is_path_finalized(path)
    )


def get_last_trained_step(run_directory: epath.Path) -> int:
    """Return the step of the latest checkpoint in `run_directory`, or 0 if it has none."""
    return max(list_finished_steps(run_directory), default=0)


def remove_unfinished_checkpoints(run_directory: epath.Path) -> None:
    """Delete the uncommitted checkpoints that a killed process left in `run_directory`.

    The caller must hold the run's lock, because a save in progress is also uncommitted.
    """
    for temporary_path in orbax_step.all_temporary_paths(run_directory / CHECKPOINTS_DIRECTORY):
        # In a bucket, Orbax classifies every directory without a commit file as temporary.
        if temporary_path.get_final().name.isdigit():
            temporary_path.get().rmtree()


def remove_initial_checkpoint(run_directory: epath.Path) -> None:
    """Delete `best.json` and the step 0 checkpoint from a `run_directory` with no later step."""
    best_file = run_directory / _BEST_FILE_NAME
    if best_file.exists():
        best_file.unlink()
    initial_checkpoint = get_step_directory(run_directory, 0)
    if initial_checkpoint.exists():
        initial_checkpoint.rmtree()


def read_best_checkpoint(run_directory: epath.Path) -> BestCheckpoint | None:
    """Return the best committed checkpoint in `run_directory`, or None if none has a score."""
    steps = list_finished_steps(run_directory)
    best_file = run_directory / _BEST_FILE_NAME
    if not best_file.exists():
        return _read_legacy_best_checkpoint(run_directory, steps)
    fields = {
        _FIELD_BY_JSON_KEY.get(key, key): value for key, value in read_json(best_file).items()
    }
    try:
        best = BestCheckpoint(**fields)
    except TypeError as error:
        raise UserError(
            f"{best_file} is corrupt: expected the keys {', '.join(_FIELD_BY_JSON_KEY)}. Restore "
            "the file, or delete it to discard the record of the best checkpoint."
        ) from error
    return best if best.step in steps else None


def _read_legacy_best_checkpoint(
    run_directory: epath.Path, steps: list[int]
) -> BestCheckpoint | None:
    """Return the best of `steps` for release 0.1.0, which stored a score in each checkpoint."""
    scored_steps = []
    for step in steps:
        metrics_file = get_step_directory(run_directory, step) / "metrics" / "metrics"
        if metrics_file.exists():
            scored_steps.append((read_json(metrics_file)["score"], step))
    if not scored_steps:
        return None
    score, step = max(scored_steps)
    return BestCheckpoint(step, score, validation_fingerprint="", last_validated_step=step)


def write_best_checkpoint(run_directory: epath.Path, best: BestCheckpoint) -> None:
    """Atomically write `best` to `best.json` in `run_directory`."""
    content = {_JSON_KEY_BY_FIELD[name]: value for name, value in asdict(best).items()}
    write_json_file(run_directory / _BEST_FILE_NAME, content)


def find_checkpoint(path: PathLike) -> epath.Path | None:
    """Resolve a model path to a checkpoint directory, without modifying any file.

    Args:
        path: A checkpoint, a run directory for its latest checkpoint, or `RUN/best` for the best.

    Returns:
        The absolute path or URL of the checkpoint, or None if `path` is none of these.

    Raises:
        UserError: If `path` refers to a run that does not have the requested checkpoint.
    """
    directory = resolve_path(path)
    if (directory / "variables").is_dir():
        return directory
    is_best_requested = directory.name == "best" and not directory.exists()
    run_directory = directory.parent if is_best_requested else directory
    if not (run_directory / CHECKPOINTS_DIRECTORY).is_dir():
        return None

    if is_best_requested:
        best = read_best_checkpoint(run_directory)
        if best is None:
            raise UserError(
                f"{run_directory} has no validated checkpoint. Omit /best to load the latest one."
            )
        return get_step_directory(run_directory, best.step)

    last_step = get_last_trained_step(run_directory)
    if last_step == 0:
        raise UserError(
            f"{run_directory} has no finished checkpoint past step 0. Train until one is saved."
        )
    return get_step_directory(run_directory, last_step)
