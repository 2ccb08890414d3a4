"""BEFiT (Mirabet-Herranz et al.): one embedding per spectrum, trait heads, and score fusion.

A spectrum is "visible" or "thermal". A trait is one predicted attribute, such as age or weight.

Axes: B batch, H height, W width, C channels.
"""

import re
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mivolo_jax.models import ops
from mivolo_jax.models.beit import BEiT
from mivolo_jax.models.layers import Dense, Output
from mivolo_jax.models.precision import DType, get_accumulation_dtype
from mivolo_jax.spec import BefitArchitecture, Trait


class TraitHead(nn.Module):
    """An MLP that predicts one trait from the embedding of one spectrum.

    Attributes:
        output_count: The number of logits.
        hidden_width: The number of hidden channels, or 0 for no hidden layer.
        dtype: The model's compute dtype. The head runs in the matching accumulation dtype.
    """

    output_count: int = 1
    hidden_width: int = 64
    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, embedding: Array) -> Array:
        """Map `embedding` [B, C] to logits [B, output_count], the input of `apply_activation`."""
        dense_options = {
            "dtype": get_accumulation_dtype(self.dtype),
            "kernel_init": nn.initializers.glorot_uniform(),
        }
        if self.hidden_width:
            embedding = nn.relu(
                Dense(self.hidden_width, name="hidden_head", **dense_options)(embedding)
            )
        return Dense(self.output_count, name="head", **dense_options)(embedding)


def apply_activation(logits: Array, trait: Trait) -> Array:
    """Convert `logits` [B, output_count] to the scores of `trait`, with the same shape.

    The activation is a softmax for multiclass, a sigmoid for binary, and a ReLU for regression.
    """
    if trait.output_count > 1:
        return nn.softmax(logits)
    return nn.sigmoid(logits) if trait.classes else nn.relu(logits)


def fuse_scores(visible: ArrayLike, thermal: ArrayLike, alpha: float) -> Array:
    """Return `alpha` * `visible` + (1 - `alpha`) * `thermal`, elementwise.

    NaN marks an absent spectrum. Where one score is NaN, the result is the other score.
    """
    visible_scores = jnp.where(jnp.isnan(visible), thermal, visible)
    thermal_scores = jnp.where(jnp.isnan(thermal), visible, thermal)
    return alpha * visible_scores + (1 - alpha) * thermal_scores


class BEFiT(nn.Module):
    """An encoder per spectrum, and a head per trait and spectrum, whose scores are fused.

    Attributes:
        architecture: The spectra, the encoder's architecture and the traits.
        mean: The mean of each input channel, on a scale of 0 to 1.
        std: The standard deviation of each input channel, on the same scale.
        dtype: The compute dtype, in which matrices are multiplied.
        encoder: The module class that implements `architecture.encoder`.
    """

    architecture: BefitArchitecture
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    dtype: DType = jnp.float32
    encoder: Any = BEiT

    @nn.compact
    def __call__(self, *images: Array | None) -> Output:
        """Predict every trait.

        Args:
            *images: One batch [B, H, W, 3] of uint8 pixels or z-scores for each spectrum in
                `architecture.spectra`. None or a black image marks an absent spectrum.

        Returns:
            An `Output` whose `logits` concatenate the fused scores of the traits: a regression
            value, the probability of the second of two classes, or one probability per class. A
            trait is NaN if all of its spectra are absent. `embedding` concatenates the embeddings
            of the spectra, with zeros for an absent one.
        """
        architecture = self.architecture
        embeddings, is_present = {}, {}
        for spectrum, x in zip(architecture.spectra, images, strict=True):
            if x is not None:
                encoder = self.encoder(
                    architecture.encoder, self.mean, self.std, dtype=self.dtype, name=spectrum
                )
                embeddings[spectrum] = encoder(x).embedding
                is_present[spectrum] = ~_is_absent(x, self.mean, self.std)[:, None]
        zero_embedding = jnp.zeros_like(next(iter(embeddings.values())))

        fused_scores = []
        for trait in architecture.traits:
            # Adding to a column of zeros broadcasts the row, and keeps the sharding of the batch.
            nan_row = jnp.full((1, trait.output_count), jnp.nan, zero_embedding.dtype)
            nan_scores = zero_embedding[:, :1] + nan_row
            scores = {"visible": nan_scores, "thermal": nan_scores}
            for spectrum in sorted(set(trait.spectra) & set(embeddings)):
                name = get_head_name(trait.name, spectrum)
                head = TraitHead(trait.output_count, trait.hidden, self.dtype, name=name)
                score = apply_activation(head(embeddings[spectrum]), trait)
                scores[spectrum] = jnp.where(is_present[spectrum], score, nan_scores)
            fused_scores.append(fuse_scores(scores["visible"], scores["thermal"], trait.alpha))

        masked_embeddings = dict.fromkeys(architecture.spectra, zero_embedding)
        for spectrum, embedding in embeddings.items():
            masked_embeddings[spectrum] = jnp.where(is_present[spectrum], embedding, zero_embedding)
        logits = jnp.concatenate(fused_scores, -1)
        return Output(logits, jnp.concatenate(list(masked_embeddings.values()), -1))


def _is_absent(images: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """Return a mask [B] of the `images` [B, H, W, 3] that are black or all zero."""
    is_zero = jnp.abs(images.astype(jnp.float32)).max((1, 2, 3)) == 0
    if not jnp.issubdtype(images.dtype, jnp.floating):
        return is_zero
    # Float inputs are z-scores, in which black is not zero.
    black_z_scores = ops.normalize(jnp.zeros((1, 1, 1, 3), jnp.uint8), mean, std, images.dtype)
    distances = jnp.abs(images.astype(black_z_scores.dtype) - black_z_scores)
    return is_zero | (distances < 1e-4).all((1, 2, 3))


def get_head_name(trait_name: str, spectrum: str) -> str:
    """Return the module name of the head for `trait_name` and `spectrum`."""
    # A trait is named after a CSV column, so characters that are invalid in checkpoint keys
    # must be escaped.
    escaped_name = re.sub("[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):x}_", trait_name)
    return f"{spectrum}_{escaped_name}"
