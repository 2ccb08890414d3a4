"""What a training run computes: its task, step functions and shardings.

None of these depends on the run directory, which `run_setup` handles.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from mivolo_jax.convert.modules import get_abstract_variables
from mivolo_jax.data.records import Dataset
from mivolo_jax.spec import Spec
from mivolo_jax.training import step_builder
from mivolo_jax.training.distributed.sharding import MeshParallel, make_parallel_strategy
from mivolo_jax.training.inputs.datasets import check_has_usable_sample
from mivolo_jax.training.optimizer import make_schedule
from mivolo_jax.training.steps import StepFunctions, TrainState
from mivolo_jax.training.tasks import Loss, Task, make_task


@dataclass(frozen=True)
class TrainingProgram:
    """A run's model, task and step functions, with their shardings.

    Attributes:
        spec: The model's architecture, preprocessing and outputs.
        task: The example transform, the loss and the validation scorer.
        step_count: The total number of training steps.
        schedule: The learning rate by step, or None with a custom optimizer.
        strategy: The parallelism strategy.
        step_functions: The uncompiled step functions.
        abstract_state: The train state as `ShapeDtypeStruct`s with shardings.
    """

    spec: Spec
    task: Task
    step_count: int
    schedule: optax.Schedule | None
    strategy: MeshParallel
    step_functions: StepFunctions
    abstract_state: TrainState


def build_program(
    config: ConfigDict,
    spec: Spec,
    training_set: Dataset,
    validation_set: Dataset | None,
    distilled_outputs: Collection[str],
    custom_loss: Loss | None,
    custom_optimizer: Any,
) -> TrainingProgram:
    """Build a run's program, and check that its data sets have usable samples.

    Args:
        config: The run's config.
        spec: The model's architecture, preprocessing and outputs.
        training_set: The training data.
        validation_set: The validation data, or None.
        distilled_outputs: The names of the outputs that have teacher targets.
        custom_loss: Replaces `config.loss` unless it is None.
        custom_optimizer: An Optax transformation that replaces `config.optimizer`, or None.
    """
    task = make_task(config, spec, training_set, validation_set, custom_loss, distilled_outputs)
    needs_labels = not (custom_loss or distilled_outputs)
    check_has_usable_sample(training_set, task.transform, spec, needs_labels)
    if validation_set:
        check_has_usable_sample(validation_set, task.transform, spec, needs_labels=not custom_loss)
    strategy = make_parallel_strategy(config.parallel)
    step_count = step_builder.count_steps(config, training_set)
    schedule = make_schedule(config.optimizer, step_count)
    step_functions = step_builder.make_step_functions(
        config, spec, task.loss, schedule, strategy, custom_optimizer
    )
    state_shapes = jax.eval_shape(step_functions.make_initial_state, get_abstract_variables(spec))
    return TrainingProgram(
        spec=spec,
        task=task,
        step_count=step_count,
        schedule=None if custom_optimizer else schedule,
        strategy=strategy,
        step_functions=step_functions,
        abstract_state=strategy.make_abstract_state(state_shapes),
    )
