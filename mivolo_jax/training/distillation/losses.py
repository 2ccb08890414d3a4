"""The distillation losses, and the batch keys of the teacher's targets."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

EMBEDDING_KEY = "teacher_embedding"


def get_teacher_key(output_name: str) -> str:
    """Return the batch key that holds the teacher's targets for the output `output_name`."""
    return f"teacher/{output_name}"


def compute_soft_target_loss(logits: Array, targets: Array, temperature: float) -> Array:
    """Return the distillation loss of Hinton et al. (2015) per sample, [n].

    Args:
        logits: The student's logits, [n, classes].
        targets: The teacher's log-probabilities, [n, classes]. A row of NaN has a loss of 0.
        temperature: Divides `logits` and `targets` before the softmax.
    """
    teacher_logits = jnp.nan_to_num(targets).astype(logits.dtype)
    teacher_log_probs = jax.nn.log_softmax(teacher_logits / temperature)
    student_log_probs = jax.nn.log_softmax(logits / temperature)
    divergence = optax.losses.kl_divergence_with_log_targets(student_log_probs, teacher_log_probs)
    return jnp.where(jnp.isnan(targets[:, 0]), 0, temperature**2 * divergence)


def compute_embedding_loss(embeddings: Array, targets: Array) -> Array:
    """Return 1 minus the Pearson correlation across channels, per sample, [n].

    Correlation ignores offset and scale, so a student whose last layer is a normalization or a ReLU
    can still match the targets.

    Args:
        embeddings: The student's embeddings, [n, channels].
        targets: The teacher's projected embeddings, [n, channels]. A row of NaN has a loss of 0.
    """
    finite_targets = jnp.nan_to_num(targets).astype(embeddings.dtype)
    distance = optax.losses.cosine_distance(
        embeddings - embeddings.mean(1, keepdims=True),
        finite_targets - finite_targets.mean(1, keepdims=True),
        epsilon=1e-12,
    )
    return jnp.where(jnp.isnan(targets[:, 0]), 0, distance)
