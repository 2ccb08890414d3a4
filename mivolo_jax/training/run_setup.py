"""Starting or resuming a run: everything that happens before the training loop.

Every host (JAX process) must make the same collective calls in the same order. Code that can fail
on a single host is wrapped in `propagate_errors`, so that the other hosts do not block at the next
collective call.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from ml_collections import ConfigDict

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.lock import RunLock
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.checkpoint.runs import get_last_trained_step
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.data.records import Dataset
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.training import model_spec, step_builder, warm_start
from mivolo_jax.training.config.validation import check_config
from mivolo_jax.training.distillation.teacher import Teacher
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.inputs import datasets
from mivolo_jax.training.inputs.input_pipeline import InputPipeline
from mivolo_jax.training.program import TrainingProgram, build_program
from mivolo_jax.training.run import directory
from mivolo_jax.training.run.checkpoints import RunCheckpoints
from mivolo_jax.training.run.image_check import check_training_images
from mivolo_jax.training.run.implementations import select_shared_implementations
from mivolo_jax.training.run.logs import RunLog
from mivolo_jax.training.run.reporter import LogCallback, Reporter
from mivolo_jax.training.run.saver import StateSaver
from mivolo_jax.training.steps import TrainState
from mivolo_jax.training.tasks import Loss
from mivolo_jax.training.validation import Validator, make_validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The components that the training loop uses.

    Attributes:
        config: The run's config.
        program: The model spec, step functions and shardings.
        implementations: The implementation of each fused operation.
        training_set: The training data.
        input_pipeline: Loads the batches.
        teacher: Provides the distillation targets, or None.
        validator: Computes the validation metrics, or None without a validation set.
        checkpoints: The checkpoints on disk, and which of them is the best.
        saver: Saves the train state to `checkpoints`.
        reporter: Writes the logs.
        start_step: The number of steps that are already complete.
        start_state: The train state at `start_step`. The first train step donates its buffers.
    """

    config: ConfigDict
    program: TrainingProgram
    implementations: KernelChoices
    training_set: Dataset
    input_pipeline: InputPipeline
    teacher: Teacher | None
    validator: Validator | None
    checkpoints: RunCheckpoints
    saver: StateSaver
    reporter: Reporter
    start_step: int
    start_state: TrainState


@contextlib.contextmanager
def open_run(
    config: ConfigDict,
    run_directory: PathLike,
    loss: Loss | None = None,
    data: Sequence[Any] | None = None,
    validation: Sequence[Any] | None = None,
    optimizer: Any = None,
    on_log: LogCallback | None = None,
) -> Iterator[Run]:
    """Yield a new or resumed run.

    The run directory's lock, the input pipeline and the log files stay open until the context
    exits. `training.loop.train` documents the arguments.
    """
    check_config(config)
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise UserError(
            f"optimizer has type {type(optimizer).__name__}. It must be an Optax transformation, "
            "such as optax.adam(1e-3)."
        )
    collectives.initialize_distributed(**config.distributed)
    is_primary_host = jax.process_index() == 0
    with contextlib.ExitStack() as resources:
        with collectives.propagate_errors():
            directory.check_no_unrelated_files(run_directory)
            training_set, validation_set = datasets.read_datasets(
                config, data, validation, directory.read_stored_fingerprint(run_directory)
            )
        lock = None
        with collectives.propagate_errors():
            if is_primary_host:
                lock = resources.enter_context(contextlib.closing(RunLock(run_directory)))

        # Determine the model. `run.json` is not written until the config is known to be valid.
        with collectives.propagate_errors():
            settings = directory.collect_run_settings(config, training_set, loss, optimizer)
            stored_spec = directory.read_matching_spec(run_directory, settings)
            is_resuming = (
                stored_spec is not None and get_last_trained_step(resolve_path(run_directory)) > 0
            )
            training_digests = None
            if is_primary_host:
                training_digests = check_training_images(
                    config, run_directory, training_set, is_resuming
                )
        with collectives.propagate_errors():  # by now, host 0 has removed any stale teacher cache
            teacher = None
            if config.distill.teacher:
                settings_checksum = directory.compute_settings_checksum(settings)
                teacher = Teacher(
                    config, run_directory, training_set, settings_checksum, is_resuming
                )
            if stored_spec is None:
                pretrained_weights = _read_pretrained_weights(config)
                spec = model_spec.build_spec(
                    config,
                    pretrained_weights.spec if pretrained_weights else None,
                    training_set,
                    has_custom_loss=bool(loss),
                    teacher_spec=teacher.spec if teacher else None,
                )
            else:
                pretrained_weights = None
                spec = model_spec.apply_crop_settings(stored_spec, config)
            distilled_outputs = teacher.list_distilled_outputs(spec) if teacher else []
            program = build_program(
                config, spec, training_set, validation_set, distilled_outputs, loss, optimizer
            )
            stored_run = directory.read_run_file(run_directory) if is_resuming else None
        implementations, implementations_json = select_shared_implementations(
            config, spec, stored_run
        )
        input_pipeline = InputPipeline(config, program.task.transform)
        resources.callback(input_pipeline.close)
        validator = make_validator(config, program, validation_set, input_pipeline, implementations)

        # Write `run.json`, and open the checkpoints and logs.
        run_log = None
        with collectives.propagate_errors():
            if is_primary_host:
                directory.write_run_file(run_directory, settings, spec, implementations_json)
                if training_digests:
                    training_digests.write(resolve_path(run_directory))
                log.info(
                    "%s", step_builder.describe_launch(config, input_pipeline.loader.process_count)
                )
            checkpoints = RunCheckpoints(run_directory, config.keep_all_checkpoints)
            start_step = checkpoints.latest_step or 0
            if is_primary_host:
                run_log = RunLog(run_directory, start_step)
                resources.callback(run_log.close)
                run_log.add_skipped_rows(training_set.skipped)
        directory.check_directory_is_shared(run_directory, start_step)

        if start_step > 0:
            state = _restore_state(program, checkpoints, start_step)
        else:
            state = _initialize_state(config, program, pretrained_weights)
        _precompile_save_checks(state)
        state = program.strategy.from_global_arrays(state)
        del pretrained_weights  # otherwise this generator would keep them in memory
        yield Run(
            config=config,
            program=program,
            implementations=implementations,
            training_set=training_set,
            input_pipeline=input_pipeline,
            teacher=teacher,
            validator=validator,
            checkpoints=checkpoints,
            saver=StateSaver(checkpoints, spec, program.strategy, lock),
            reporter=Reporter(run_log, lock, input_pipeline, on_log),
            start_step=start_step,
            start_state=state,
        )


def _read_pretrained_weights(config: ConfigDict) -> Weights | None:
    return read_weights(config.model.init) if config.model.init else None


def _restore_state(program: TrainingProgram, checkpoints: RunCheckpoints, step: int) -> TrainState:
    if jax.process_index() == 0:
        log.info("Resuming at step %d of %d", step, program.step_count)
    variables, training_state = program.abstract_state.to_checkpoint_items()
    items = checkpoints.restore_items(step, variables=variables, training=training_state)
    return TrainState.from_checkpoint_items(items["variables"], items["training"])


def _initialize_state(
    config: ConfigDict, program: TrainingProgram, pretrained_weights: Weights | None
) -> TrainState:
    """Return the state at step 0, reading `config.model.init` if `pretrained_weights` is None."""
    pretrained_weights = pretrained_weights or _read_pretrained_weights(config)
    variables = warm_start.make_initial_variables(
        program.spec, pretrained_weights, config.model.new_heads, config.seed
    )
    shardings = program.strategy.get_shardings(program.abstract_state)
    make_initial_state = jax.jit(program.step_functions.make_initial_state, out_shardings=shardings)
    return make_initial_state(jax.device_get(variables))


def _precompile_save_checks(state: TrainState) -> None:
    """Compile the finiteness check and checksum for checkpoints, to save quickly on SIGTERM."""
    if jax.device_count() > 1:
        integrity.find_non_finite_leaf(state)
        for item in state.to_checkpoint_items():
            integrity.compute_checksum(item)
