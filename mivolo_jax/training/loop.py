"""The public `train` function, and the training loop."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from mivolo_jax import runtime
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.convert.modules import Variables
from mivolo_jax.files import PathLike
from mivolo_jax.inference.model import Model, load
from mivolo_jax.training.distributed.interrupts import (
    CoordinatedStop,
    Interrupted,
    StopRequest,
    catch_signals,
)
from mivolo_jax.training.run.reporter import LogCallback
from mivolo_jax.training.run_setup import Run, open_run
from mivolo_jax.training.step_metrics import StepMetrics
from mivolo_jax.training.tasks import Loss
from mivolo_jax.training.validation import compute_selection_score, format_validation_summary

log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    folder: PathLike,
    loss: Loss | None = None,
    data: Sequence[Any] | None = None,
    validation: Sequence[Any] | None = None,
    optimizer: Any = None,
    on_log: LogCallback | None = None,
) -> Model:
    """Train a model, or resume the run in `folder`. To resume, pass the same arguments.

    Args:
        config: A config from `mj.config`, optionally modified.
        folder: The run directory, local or gs://, for checkpoints and logs.
        loss: Replaces `config.loss`. `loss(logits, batch)` returns one value per sample, [n].
            `logits` is [n, outputs]. `batch` is a dict that has:
            - the uint8 crops of each view (model input), such as "face" and "body";
            - "age" [n, 2], the minimum and maximum in years;
            - "gender" (0 male, 1 female) and "label", both [n], with -1 for a missing label;
            - the records' other numbers and arrays, with NaN for a missing number;
            - under distillation, "teacher/NAME", the teacher's prediction for the output NAME, as
              a number or as log-probabilities.
        data: Training records, which replace `config.data`. Each is a mapping with an `image` (a
            path, a file's bytes, a Pillow image or an RGB uint8 array) and any of `age`, `gender`
            ("male" or "female"), `label`, `face` and `body` boxes, `subject`, and further keys.
        validation: Validation records in the same format. By default, the fraction
            `config.data.val_share` of the training records is held out.
        optimizer: An Optax transformation, which replaces `config.optimizer`.
        on_log: Called on host 0 with each logged row: a dict of metrics, with their `step`.

    Returns:
        The model of the last step. `mj.load(f"{folder}/best")` returns the model with the best
        validation score, or the initial model from `config.model.init` if training never improved
        that score.

    Raises:
        UserError: If the config or data is invalid, the loss diverges, or a write fails.
        Interrupted: After SIGTERM or SIGINT, once the current step is saved.
    """
    with open_run(config, folder, loss, data, validation, optimizer, on_log) as run:
        complete_run(run)
    return load(resolve_path(folder), config.dtype, implementation=config.implementation)


def complete_run(run: Run) -> None:
    """Train `run`, from `open_run`, to its last step. Raises the same exceptions as `train`."""
    with catch_signals() as stop_request:
        _TrainingLoop(run, stop_request).run_to_completion()
    best = run.checkpoints.best
    if jax.process_index() == 0 and best and best.last_metrics:
        has_improved = best.step > 0
        level = logging.INFO if has_improved else logging.WARNING
        log.log(level, "%s", format_validation_summary(best))


class _TrainingLoop:
    """Advances the train state, and decides when to log, save and validate.

    Many of the calls block until all hosts make them, so control flow must be the same on every
    host.
    """

    def __init__(self, run: Run, stop_request: StopRequest) -> None:
        self._run = run
        self._stop_request = stop_request
        self._step = run.start_step
        self._state = run.start_state
        self._step_metrics = StepMetrics(run.config.batch_size, run.program.schedule)

    def run_to_completion(self) -> None:
        """Train to the last step. If `stop_request` is set, save a checkpoint and raise."""
        run = self._run
        try:
            if self._step > 0:
                self._revalidate_on_resume()
            elif run.config.model.init and run.validator:
                self._save_and_validate()  # later checkpoints must improve on this score
            if self._step < run.program.step_count:
                self._train_remaining_steps()
            elif jax.process_index() == 0:
                log.info("This run has already completed its %d steps", self._step)
            run.saver.wait_for_save()
            self._stop_request.raise_deferred_errors()
        except CoordinatedStop as stop:
            raise self._handle_stop(stop.error_message) from None
        finally:
            run.reporter.finalize_logs(self._stop_request)
        if self._stop_request.error_message:
            raise run.saver.make_error(self._stop_request.error_message)

    def _train_remaining_steps(self) -> None:
        run, program, stop_request = self._run, self._run.program, self._stop_request
        if run.teacher:
            run.teacher.compute_missing_targets(program.spec, stop_request)
        implementations = run.implementations.filter_by_mode(is_training=True)
        train_step = program.strategy.compile_train_step(
            program.step_functions.train_step, self._state, implementations
        )
        # One queued step keeps an accelerator busy. On a CPU it would only delay a stop.
        max_steps_in_flight = 0 if runtime.get_backend() == "cpu" else 1
        batches = run.input_pipeline.iterate_training_batches(
            run.training_set, range(self._step, program.step_count), stop_request
        )
        progress_bar = tqdm(
            total=program.step_count,
            initial=self._step,
            unit="step",
            disable=jax.process_index() > 0,
            mininterval=1,
        )
        with contextlib.closing(batches), progress_bar:
            self._step_metrics.reset_window()
            for batch in self._step_metrics.measure_input_wait(batches):
                if self._step == 0:
                    views = [batch.arrays[view] for view in program.spec.views]
                    run.reporter.report_first_batch(views, stop_request)
                arrays = batch.arrays
                if run.teacher:
                    arrays = arrays | run.teacher.get_targets(batch)
                self._state, metrics = train_step(self._state, program.strategy.shard_batch(arrays))
                self._step += 1
                self._step_metrics.record_step(metrics, max_steps_in_flight)
                progress_bar.update()

                is_checkpoint_step = self._is_checkpoint_step(self._step)
                if is_checkpoint_step or self._step % run.config.log_every == 0:
                    mean_loss = self._report_step_metrics()["loss"]
                    progress_bar.set_postfix(loss=mean_loss, refresh=False)
                if is_checkpoint_step:
                    self._save_and_validate()
                    self._step_metrics.reset_window()
                with stop_request.defer_errors():
                    run.saver.poll_save()

    def _is_checkpoint_step(self, step: int) -> bool:
        return step % self._run.config.checkpoint_every == 0 or step == self._run.program.step_count

    def _report_step_metrics(self) -> dict[str, float]:
        steps_since_divergence = self._step_metrics.count_steps_since_divergence()
        if steps_since_divergence is not None:
            diverged_step = self._step - steps_since_divergence
            raise self._run.saver.make_divergence_error("The loss or its gradient", diverged_step)
        metrics = self._step_metrics.summarize_window(self._step)
        should_upload = self._is_checkpoint_step(self._step)
        self._run.reporter.report_metrics(
            self._step, metrics, self._stop_request, upload=should_upload
        )
        return metrics

    def _save_and_validate(self) -> None:
        self._run.saver.start_save(self._step, self._state)
        self._validate_checkpoint(self._step, self._state.inference_variables)

    def _validate_checkpoint(self, step: int, variables: Variables) -> None:
        run = self._run
        if run.validator is None:
            return
        metrics = run.validator.compute_metrics(variables, self._stop_request)
        logged_metrics = {}
        if step == self._step:  # the log is in step order, so an earlier checkpoint gets no row
            logged_metrics = {f"val_{name}": value for name, value in metrics.items()}
        should_upload = self._is_checkpoint_step(step)
        run.reporter.report_metrics(step, logged_metrics, self._stop_request, upload=should_upload)
        score = compute_selection_score(run.program.spec, metrics)
        if score is not None:
            run.checkpoints.record_score(step, score, run.validator.fingerprint, metrics)

    def _revalidate_on_resume(self) -> None:
        """Repeat the validations that were interrupted or used another validation set."""
        run = self._run
        if run.validator is None:
            return
        best = run.checkpoints.best
        if best and best.validation_fingerprint != run.validator.fingerprint:
            if jax.process_index() == 0:
                log.info("Scoring the best checkpoint, step %d, on this validation set", best.step)
            abstract_variables = run.program.abstract_state.inference_variables
            items = run.checkpoints.restore_items(best.step, variables=abstract_variables)
            self._validate_checkpoint(
                best.step, run.program.strategy.from_global_arrays(items["variables"])
            )
        best = run.checkpoints.best
        is_validated = best is not None and best.last_validated_step == self._step
        if self._is_checkpoint_step(self._step) and not is_validated:
            self._validate_checkpoint(self._step, self._state.inference_variables)

    def _handle_stop(self, error_message: str) -> Exception:
        """Save the current step if possible, and return the exception that ends the run."""
        saver = self._run.saver
        if saver.has_failed_on_any_host():
            return saver.make_error(error_message)
        if self._step_metrics.has_unreported_steps:
            self._report_step_metrics()
        if self._step > saver.last_requested_step:
            saver.start_save(self._step, self._state)
        saver.wait_for_save()
        if error_message:
            return saver.make_error(error_message)
        hint = "Repeat the same command or call to resume."
        if self._step == 0:
            return Interrupted(f"Stopped before the first step. {hint}")
        return Interrupted(f"Stopped and saved at step {self._step}. {hint}")
