"""Fitting BEFiT's trait heads to stored embeddings, and the fusion weight between the spectra.

BEFiT is a model with one image encoder per *spectrum*: "visible" or "thermal". A *trait* is one
predicted property, such as age or weight.
A head's *scores* are its predicted values or class probabilities. The fusion weight `alpha`
combines the scores of the spectra as `alpha * visible + (1 - alpha) * thermal`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from mivolo_jax.errors import UserError
from mivolo_jax.models.befit import TraitHead, apply_activation, fuse_scores
from mivolo_jax.spec import Trait
from mivolo_jax.training.config import default_config
from mivolo_jax.training.losses import compute_regression_loss

# The default hyperparameters are tuned for ages in years and weights in kilograms, whose standard
# deviation is about 10. Every regression target is scaled to this standard deviation for training.
_TARGET_STANDARD_DEVIATION = 10


@dataclass(frozen=True)
class HeadRecipe:
    """The hyperparameters of head training: a config's `heads` section and its seed.

    Attributes:
        epochs: The number of passes over the training rows.
        batch_size: The number of rows per step.
        learning_rate: Adam's constant learning rate.
        hidden: The width of the hidden layer, or 0 for a linear head.
        loss: The regression loss: "mae", "mse" or "huber".
        huber_delta: The error at which "huber" becomes linear, in the trait's unit.
        alpha: By trait name, the visible score's weight in the fusion. The default is 0.5.
        seed: The seed of the initialization and the shuffling.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    hidden: int
    loss: str
    huber_delta: float
    alpha: Mapping[str, float]
    seed: int = 0

    @classmethod
    def from_config(cls, config: ConfigDict | None = None) -> Self:
        """Return the recipe in the training config `config`, or else the BEFiT paper's recipe."""
        config = config or default_config()
        return cls(**config.heads.to_dict(), seed=config.seed)


def _get_valid_mask(trait: Trait, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the mask [n] of the rows that have both a label and `features` that are not NaN."""
    has_label = targets >= 0 if trait.classes else ~np.isnan(targets)
    return ~np.isnan(features[:, 0]) & has_label


def fit_head(trait: Trait, embeddings: np.ndarray, targets: np.ndarray, recipe: HeadRecipe) -> Any:
    """Train a `TraitHead` on the rows that have both an embedding and a label.

    Args:
        trait: The trait that the head predicts.
        embeddings: The inputs [n, channels], with NaN in missing rows.
        targets: The labels [n]: class indices, -1 if missing; or numbers, NaN if missing.
        recipe: The hyperparameters.

    Returns:
        The head's Flax parameters. A regression head predicts in the unit of `targets`.
    """
    valid_mask = _get_valid_mask(trait, embeddings, targets)
    embeddings, targets = embeddings[valid_mask], targets[valid_mask].astype(np.float32)
    _check_targets(trait, targets)
    target_scale = 1.0 if trait.classes else float(targets.std()) / _TARGET_STANDARD_DEVIATION
    head = TraitHead(trait.output_count, trait.hidden)
    optimizer = optax.adam(recipe.learning_rate)
    params = head.init(jax.random.key(recipe.seed), embeddings[:1])["params"]
    if not trait.classes:
        # Start at the median target, because a ReLU output below zero gets no gradient.
        params["head"]["bias"] += float(np.median(targets)) / target_scale

    def compute_loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        logits: Any = head.apply({"params": params}, inputs)
        if trait.output_count > 1:  # more than two classes
            indices = labels.astype(int)
            return optax.softmax_cross_entropy_with_integer_labels(logits, indices).mean()
        if trait.classes:  # two classes share one logit
            return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels).mean()
        error = apply_activation(logits, trait)[:, 0] - labels / target_scale
        return compute_regression_loss(error, recipe.loss, recipe.huber_delta / target_scale).mean()

    @jax.jit
    def train_head(
        params: Any, inputs: jax.Array, labels: jax.Array, batch_indices: jax.Array
    ) -> Any:
        def train_step(carry: Any, rows: jax.Array) -> Any:
            params, optimizer_state = carry
            gradients = jax.grad(compute_loss)(params, inputs[rows], labels[rows])
            updates, optimizer_state = optimizer.update(gradients, optimizer_state)
            return (optax.apply_updates(params, updates), optimizer_state), None

        (params, _), _ = jax.lax.scan(train_step, (params, optimizer.init(params)), batch_indices)
        return params

    batch_indices = _make_batch_indices(len(targets), recipe)
    params = jax.device_get(train_head(params, embeddings, targets, batch_indices))
    # Undo the scaling of the targets in the output layer.
    return params | {"head": {name: value * target_scale for name, value in params["head"].items()}}


def _check_targets(trait: Trait, targets: np.ndarray) -> None:
    distinct_count = len(np.unique(targets))
    if distinct_count < 2:
        raise UserError(
            f"The trait {trait.name!r} needs at least 2 distinct values in the training rows; got "
            f"{distinct_count}."
        )
    if not trait.classes and targets.min() < 0:
        raise UserError(
            f"The trait {trait.name!r} has negative values, down to {targets.min():g}, which "
            "BEFiT's ReLU output cannot predict. Add an offset to the column."
        )


def _make_batch_indices(row_count: int, recipe: HeadRecipe) -> np.ndarray:
    """Return the row indices of every step, [steps, batch size], reshuffled in each epoch."""
    rng = np.random.default_rng(recipe.seed)
    indices = np.concatenate([rng.permutation(row_count) for _ in range(recipe.epochs)])
    batch_size = min(recipe.batch_size, row_count)
    step_count = len(indices) // batch_size
    return indices[: step_count * batch_size].reshape(step_count, batch_size)


def compute_head_scores(trait: Trait, params: Any, embeddings: np.ndarray) -> np.ndarray:
    """Apply the head of `trait` with `params` to `embeddings` [n, channels].

    Returns:
        Values or probabilities, [n, trait.output_count], with NaN where the embedding is NaN.
    """
    head = TraitHead(trait.output_count, trait.hidden)
    logits: Any = head.apply({"params": params}, np.nan_to_num(embeddings))
    return np.where(np.isnan(embeddings[:, :1]), np.nan, apply_activation(logits, trait))


def fit_alpha(
    trait: Trait, visible_scores: np.ndarray, thermal_scores: np.ndarray, targets: np.ndarray
) -> float:
    """Return the fusion weight of the visible score, a multiple of 0.05, with the lowest error.

    Args:
        trait: The trait that the scores predict.
        visible_scores: The visible head's scores [n, trait.output_count].
        thermal_scores: The thermal head's scores. Only rows that have both scores are used.
        targets: The labels [n], as for `fit_head`.
    """
    valid_mask = _get_valid_mask(trait, visible_scores, targets)
    valid_mask &= _get_valid_mask(trait, thermal_scores, targets)
    if not valid_mask.any():
        raise UserError(
            f"Fitting the fusion weight of {trait.name!r} requires a held-out row with that label "
            "and both spectra. Hold out more subjects, or omit fit_fusion (--fit-alpha)."
        )
    visible_scores, thermal_scores = visible_scores[valid_mask], thermal_scores[valid_mask]
    if trait.output_count == 1:
        expected_scores = targets[valid_mask, None]
    else:  # one-hot
        expected_scores = np.eye(trait.output_count)[targets[valid_mask].astype(int)]

    def compute_error(alpha: float) -> float:
        fused_scores = np.asarray(fuse_scores(visible_scores, thermal_scores, alpha))
        errors = np.abs(fused_scores - expected_scores)
        # Probabilities use the Brier score, which unlike the absolute error rewards calibration.
        return float(np.mean(errors**2 if trait.classes else errors))

    alphas = np.linspace(0, 1, 21).round(2).tolist()
    return alphas[int(np.argmin([compute_error(alpha) for alpha in alphas]))]
