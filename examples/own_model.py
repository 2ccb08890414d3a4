"""Use the Outlooker, VOLO's local attention block, as a layer in your own Flax model.

Usage: python examples/own_model.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from mivolo_jax import Outlooker


class Segmenter(nn.Module):
    """Maps images [n, height, width, 3] to logits [n, height / 4, width / 4, class_count]."""

    class_count: int

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(32, (4, 4), strides=4)(images)
        x = Outlooker(heads=4)(x)  # [n, height, width, channels], for any height and width
        return nn.Dense(self.class_count)(x)


model = Segmenter(class_count=5)
images = jnp.ones((2, 36, 52, 3))


def compute_loss(variables):
    """Return the mean squared logit under `variables`, as a placeholder for a real loss."""
    return jnp.square(model.apply(variables, images)).mean()


variables = model.init(jax.random.key(0), images)
gradients = jax.jit(jax.grad(compute_loss))(variables)
logits_shape = jax.eval_shape(model.apply, variables, images).shape
print(logits_shape, sorted(gradients["params"]))
