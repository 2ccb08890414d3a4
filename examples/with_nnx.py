"""Use a loaded model inside a Flax NNX module, as a frozen encoder with a new head.

Usage: python examples/with_nnx.py
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mivolo_jax as mj


class LinearProbe(nnx.Module):
    """Predicts one number per face from a frozen encoder's embedding."""

    def __init__(self, encoder, embedding_width, rngs):
        # An `mj.Model` is a pytree. nnx.Variable keeps it frozen, and nnx.Param would train it.
        self.encoder = nnx.Variable(encoder)
        self.head = nnx.Linear(embedding_width, 1, rngs=rngs)

    def __call__(self, faces):
        return self.head(self.encoder.get_value()(faces).embedding)[:, 0]


@nnx.jit
def run_train_step(probe, optimizer, faces, labels):
    """Update `probe` in place on uint8 `faces` and their `labels` [n], and return the loss."""

    def compute_loss(probe):
        return jnp.square(probe(faces) - labels).mean()

    loss, gradients = nnx.value_and_grad(compute_loss)(probe)
    optimizer.update(probe, gradients)
    return loss


encoder = mj.load("starter")  # the small pretrained face model that ships in the package
# Synthetic data: random images, enlarged to 64 x 64 pixels and labelled with their mean brightness.
small_images = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
faces = small_images.repeat(8, axis=1).repeat(8, axis=2)
labels = faces.mean(axis=(1, 2, 3)) / 255

embedding_width = encoder(faces).embedding.shape[1]
probe = LinearProbe(encoder, embedding_width, nnx.Rngs(0))
optimizer = nnx.Optimizer(probe, optax.adam(1e-2), wrt=nnx.Param)
losses = [run_train_step(probe, optimizer, faces, labels) for _ in range(50)]
print(f"Loss before and after: {losses[0]:.4f} {losses[-1]:.4f}")
