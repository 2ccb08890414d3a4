"""The learning-rate schedule and the optimizer."""

from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from mivolo_jax.convert.modules import get_head_paths, is_in_subtree
from mivolo_jax.convert.registry import get_family
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec

# "filter" is a convolution kernel, and "k" and "v" are class attention's key and value kernels.
_WEIGHT_MATRIX_NAMES = ("kernel", "filter", "k", "v")


def make_schedule(optimizer_config: ConfigDict, step_count: int) -> optax.Schedule:
    """Return the learning rate by step: a linear warm-up, then the configured decay.

    Args:
        optimizer_config: The `optimizer` section of the run's config.
        step_count: The total number of steps, including the warm-up.
    """
    peak_rate = optimizer_config.learning_rate
    # `warmup_share` is a fraction of `step_count`, and `warmup_from` the initial learning rate.
    warmup_steps = min(round(optimizer_config.warmup_share * step_count), step_count - 1)
    decay_steps = step_count - warmup_steps
    decay_schedule = {
        "cosine": optax.cosine_decay_schedule(peak_rate, decay_steps),
        "linear": optax.linear_schedule(peak_rate, 0, decay_steps),
        "constant": optax.constant_schedule(peak_rate),
    }[optimizer_config.decay]
    if not warmup_steps:
        return decay_schedule
    warmup_schedule = optax.linear_schedule(optimizer_config.warmup_from, peak_rate, warmup_steps)
    return optax.join_schedules([warmup_schedule, decay_schedule], [warmup_steps])


def _is_weight_matrix(path: Any) -> bool:
    """Return whether `path` is a dense or convolution weight, not a norm, bias or embedding."""
    return path[-1].key in _WEIGHT_MATRIX_NAMES


def make_optimizer(
    optimizer_config: ConfigDict, schedule: optax.Schedule, spec: Spec
) -> optax.GradientTransformation:
    """Return AdamW or Muon, with gradient clipping and per-layer learning-rate multipliers.

    Args:
        optimizer_config: The `optimizer` section of the run's config.
        schedule: The learning rate by step.
        spec: The model, which determines the paths of its heads and stages.
    """
    head_paths = get_head_paths(spec)

    def make_decay_mask(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: _is_weight_matrix(path), params)

    def make_head_mask(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: is_in_subtree(path, head_paths), params)

    def get_muon_axes(path: Any, leaf: jax.Array) -> Any:
        if not _is_weight_matrix(path) or is_in_subtree(path, head_paths):
            return None  # Adam updates this parameter
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    if optimizer_config.name == "muon":
        base_optimizer = optax.contrib.muon(
            schedule,
            weight_decay=optimizer_config.weight_decay,
            weight_decay_mask=make_decay_mask,
            muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(get_muon_axes, tree),
            consistent_rms=0.2,  # so that Muon and Adam can share one learning rate
        )
    else:
        base_optimizer = optax.adamw(
            schedule, weight_decay=optimizer_config.weight_decay, mask=make_decay_mask
        )
    transformations = [
        base_optimizer,
        # `head_rate` multiplies the learning rate of the output layers.
        optax.masked(optax.scale(optimizer_config.head_rate), make_head_mask),
    ]
    if optimizer_config.clip_norm:
        transformations.insert(0, optax.clip_by_global_norm(optimizer_config.clip_norm))
    if optimizer_config.layer_decay < 1:
        transformations.append(_scale_by_layer_decay(optimizer_config.layer_decay, spec))
    return optax.chain(*transformations)


def _scale_by_layer_decay(decay: float, spec: Spec) -> optax.GradientTransformation:
    """Return layer-wise learning-rate decay.

    A stage is a group of parameter paths at one depth of the network. The updates of stage `i` of
    `n`, counted from the input, are scaled by `decay ** (n - i)`. Other updates are unchanged.
    """
    list_stages = get_family(spec.architecture).stages
    if list_stages is None:
        raise UserError(
            f"config.optimizer.layer_decay={decay} requires a model family that defines `stages`. "
            "Set it to 1 for this model."
        )
    stages = list_stages(spec.architecture)

    def scale_update(path: Any, update: jax.Array) -> jax.Array:
        for index, stage_paths in enumerate(stages):
            if is_in_subtree(path, stage_paths):
                return update * decay ** (len(stages) - index)
        return update

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(scale_update, updates))
