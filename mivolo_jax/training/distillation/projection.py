"""Projecting the teacher's embedding to the student's width, with a fixed, untrained linear map."""

from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from mivolo_jax.convert.modules import build_module, get_abstract_inputs, get_abstract_variables
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec

# At 0 the variances are unchanged, and at 1 every principal component has the same variance.
_WHITENING_EXPONENT = 0.7
# Variances are clamped to this fraction of the largest, so that whitening does not amplify rounding
# noise.
_MIN_RELATIVE_VARIANCE = 1e-4


@dataclass(frozen=True)
class Projection:
    """PCA with partial whitening, then a random rotation that spreads variance across channels.

    Whitening is needed because a fine-tuned teacher has most of its variance in a few components,
    and the student already learns those from the teacher's predictions.

    Attributes:
        mean: The mean teacher embedding, [teacher channels].
        matrix: The projection matrix, [teacher channels, student channels].
    """

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, student_spec: Spec) -> Self:
        """Fit the projection to a sample of teacher embeddings.

        Args:
            embeddings: [n, teacher channels]. Rows with NaN are ignored.
            student_spec: Determines the number of output channels.
        """
        embeddings = embeddings[np.isfinite(embeddings).all(1)].astype(np.float64)
        if len(embeddings) < 2:
            raise UserError(
                "config.distill.embedding_weight above 0 requires at least 2 records with a valid "
                f"teacher crop; got {len(embeddings)}."
            )
        student_width = _get_embedding_width(student_spec)
        variances, components = np.linalg.eigh(np.cov(embeddings.T))  # in ascending order
        relative_variances = variances / max(variances[-1], 1e-30)
        relative_stds = np.sqrt(np.maximum(relative_variances, _MIN_RELATIVE_VARIANCE))
        top_components = (components / relative_stds**_WHITENING_EXPONENT)[:, -student_width:]
        gaussian_matrix = np.random.default_rng(0).normal(
            size=(student_width, top_components.shape[1])
        )
        rotation, _ = np.linalg.qr(gaussian_matrix)
        return cls(embeddings.mean(0), top_components @ rotation.T)

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        """Project `embeddings` [n, teacher channels] to unit vectors [n, student channels].

        The result is float16, since every host keeps one row per training record in memory.
        """
        projected_embeddings = (embeddings - self.mean) @ self.matrix
        norms = np.linalg.norm(projected_embeddings, axis=1, keepdims=True)
        return (projected_embeddings / np.maximum(norms, 1e-30)).astype(np.float16)


def _get_embedding_width(spec: Spec) -> int:
    module = build_module(spec)
    variables = get_abstract_variables(spec)
    output = jax.eval_shape(module.apply, variables, *get_abstract_inputs(spec))
    return output.embedding.shape[1]
