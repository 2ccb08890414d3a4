"""Building a run's step functions from its config."""

from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from mivolo_jax.convert.modules import build_module, get_abstract_variables, is_in_subtree
from mivolo_jax.data.records import Dataset
from mivolo_jax.errors import UserError
from mivolo_jax.runtime import resolve_dtype
from mivolo_jax.spec import Spec
from mivolo_jax.training.config import parse_list
from mivolo_jax.training.distributed.sharding import MeshParallel
from mivolo_jax.training.optimizer import make_optimizer
from mivolo_jax.training.steps import StepFunctions
from mivolo_jax.training.tasks import Loss


def count_steps(config: ConfigDict, training_set: Dataset) -> int:
    """Return `config.steps`, or if that is 0, the steps in `config.epochs` of `training_set`."""
    return config.steps or max(1, round(config.epochs * len(training_set) / config.batch_size))


def describe_launch(config: ConfigDict, worker_count: int) -> str:
    """Return a run's first log line: its devices, `config`, and the loader's `worker_count`."""
    device = jax.devices()[0]
    dtype = np.dtype(resolve_dtype(config.dtype)).name
    return (
        f"Training on platform {device.platform}: devices {jax.device_count()} "
        f"({device.device_kind}), hosts {jax.process_count()}, parallel {config.parallel}, "
        f"dtype {dtype}, loader workers {worker_count} per host, global batch {config.batch_size}"
    )


def make_step_functions(
    config: ConfigDict,
    spec: Spec,
    loss: Loss,
    schedule: Any,
    strategy: MeshParallel,
    custom_optimizer: Any = None,
) -> StepFunctions:
    """Return the uncompiled train and evaluation steps.

    Args:
        config: The run's config.
        spec: The model's architecture, preprocessing and outputs.
        loss: Maps logits [n, outputs] and a batch to one loss per sample, [n].
        schedule: The learning rate by step.
        strategy: The parallelism strategy that will compile the steps.
        custom_optimizer: An Optax transformation that replaces `config.optimizer` and `schedule`.
    """
    batch_size_multiple = jax.device_count() * config.accumulate
    if config.batch_size % batch_size_multiple:
        raise UserError(
            f"config.batch_size={config.batch_size} must be a multiple of {batch_size_multiple}: "
            f"{jax.device_count()} devices times config.accumulate={config.accumulate}."
        )
    module = build_module(
        spec,
        resolve_dtype(config.dtype),
        dropout=config.model.dropout,
        drop_path=config.model.drop_path,
        remat=config.remat,
        axis_name=strategy.axis_name,
    )
    return StepFunctions(
        module,
        spec.views,
        loss,
        custom_optimizer or make_optimizer(config.optimizer, schedule, spec),
        seed=config.seed,
        microbatch_count=config.accumulate,
        ema_decay=config.ema,
        frozen_paths=_get_frozen_paths(config.model, spec),
        embedding_weight=config.distill.embedding_weight if config.distill.teacher else 0.0,
        axis_name=strategy.axis_name,
        gather_sharding=strategy.gather_sharding,
    )


def _get_frozen_paths(model_config: ConfigDict, spec: Spec) -> tuple[str, ...]:
    if model_config.freeze_face_stem and len(spec.views) < 2:
        raise UserError("config.model.freeze_face_stem=True requires config.model.two_views=True.")
    patterns = parse_list(model_config.freeze)
    if patterns:
        parameter_paths = list(flatten_dict(get_abstract_variables(spec)["params"]))
        for pattern in patterns:
            if not any(is_in_subtree(path, [pattern]) for path in parameter_paths):
                top_level_names = ", ".join(dict.fromkeys(path[0] for path in parameter_paths))
                raise UserError(
                    f"config.model.freeze contains {pattern!r}, which matches no parameter. This "
                    f"model's parameter paths start with: {top_level_names}."
                )
    if model_config.freeze_face_stem:
        patterns.append("stem")
    return tuple(patterns)
