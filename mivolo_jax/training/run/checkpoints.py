"""A run's checkpoints: asynchronous saves, tracking of the best one, and removal of old ones."""

import dataclasses
from concurrent import futures
from typing import Any, NamedTuple

import jax

from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.checkpoint.runs import (
    BestCheckpoint,
    get_last_trained_step,
    get_step_directory,
    list_finished_steps,
    read_best_checkpoint,
    remove_initial_checkpoint,
    remove_unfinished_checkpoints,
    write_best_checkpoint,
)
from mivolo_jax.checkpoint.storage import restore_checkpoint, save_checkpoint_async
from mivolo_jax.files import PathLike


class _PendingSave(NamedTuple):
    step: int
    future: futures.Future[None]


class RunCheckpoints:
    """The checkpoints in a run directory.

    All hosts must make the same calls. Only host 0 removes checkpoints and writes `best.json`.

    A checkpoint is saved before it is validated, so that a signal during a long validation loses no
    steps. Its score is therefore added later, by `record_score`.

    On construction, a checkpoint of step 0 is deleted if no later one exists, because such a run
    restarts and its config may have changed.

    Args:
        run_directory: A local or remote directory.
        keep_all: Whether to keep every checkpoint, not only the latest and the best.

    Attributes:
        best: The checkpoint with the highest validation score, or None if none has a score.
    """

    def __init__(self, run_directory: PathLike, keep_all: bool = False) -> None:
        self._directory = resolve_path(run_directory)
        self._keep_all = keep_all
        self._is_primary_host = jax.process_index() == 0
        is_resuming = get_last_trained_step(self._directory) > 0
        self._saved_steps = list_finished_steps(self._directory) if is_resuming else []
        self.best = read_best_checkpoint(self._directory) if is_resuming else None
        self._best_on_disk = self.best
        self._pending_save: _PendingSave | None = None
        if self._is_primary_host:
            remove_unfinished_checkpoints(self._directory)
            if not is_resuming:
                remove_initial_checkpoint(self._directory)

    @property
    def latest_step(self) -> int | None:
        """The step of the newest checkpoint that is known to be complete, or None."""
        return max(self._saved_steps, default=None)

    @property
    def has_failed_save(self) -> bool:
        """Whether the pending save has raised an exception on this host."""
        if self._pending_save is None:
            return False
        future = self._pending_save.future
        return future.done() and future.exception() is not None

    def restore_items(self, step: int, **abstract_items: Any) -> dict[str, Any]:
        """Restore items (named pytrees) from the checkpoint of `step`, and return them by name.

        Each keyword in `abstract_items` names an item, `variables` or `training`, and its value is
        a pytree of `ShapeDtypeStruct`s.
        """
        return restore_checkpoint(get_step_directory(self._directory, step), abstract_items)

    def start_save(self, step: int, weights: Weights, training_state: Any) -> None:
        """Start saving `weights` and the pytree `training_state` as the checkpoint of `step`.

        The previous save must have been completed with `finish_save` or `poll_save`.
        """
        step_directory = get_step_directory(self._directory, step)
        future = save_checkpoint_async(step_directory, weights, training_state)
        self._pending_save = _PendingSave(step, future)

    def record_score(
        self, step: int, score: float, validation_fingerprint: str, metrics: dict[str, float]
    ) -> None:
        """Update `best` with a validation result.

        Args:
            step: The checkpoint's step.
            score: Higher is better. On a tie, this checkpoint becomes the best, unless the current
                best is the checkpoint of step 0.
            validation_fingerprint: Identifies the validation set. A best score from another set is
                not comparable, and is replaced.
            metrics: All validation metrics, by name.
        """
        candidate = BestCheckpoint(
            step,
            score,
            validation_fingerprint,
            last_validated_step=step,
            metrics=metrics,
            initial_metrics=metrics if step == 0 else {},
            last_metrics=metrics,
        )
        best = self.best
        if best is None or best.validation_fingerprint != validation_fingerprint:
            self.best = candidate
        elif score > best.score or (score == best.score and best.step > 0):
            self.best = dataclasses.replace(candidate, initial_metrics=best.initial_metrics)
        else:
            self.best = dataclasses.replace(best, last_validated_step=step, last_metrics=metrics)

    def poll_save(self, timeout_seconds: float = 0) -> bool:
        """Wait up to `timeout_seconds` for the pending save, and return whether it has ended.

        If the save has ended, or none is pending, this also calls `finish_save`.
        """
        pending_save = self._pending_save
        if pending_save and not futures.wait([pending_save.future], timeout_seconds).done:
            return False
        self.finish_save()
        return True

    def finish_save(self) -> None:
        """Wait for the pending save, then write `best.json` and remove old checkpoints.

        An exception from the save is re-raised.
        """
        if self._pending_save:
            self._pending_save.future.result()
            self._saved_steps.append(self._pending_save.step)
            self._pending_save = None
        if self._is_primary_host and self.best and self.best != self._best_on_disk:
            write_best_checkpoint(self._directory, self.best)
        self._best_on_disk = self.best
        if not self._keep_all:
            self._remove_old_checkpoints()

    def _remove_old_checkpoints(self) -> None:
        retained_steps = {self.latest_step}
        if self.best:
            retained_steps.add(self.best.step)
        obsolete_steps = [step for step in self._saved_steps if step not in retained_steps]
        for step in obsolete_steps:
            if self._is_primary_host:
                get_step_directory(self._directory, step).rmtree()
            self._saved_steps.remove(step)
