"""Use a frozen age model as the loss of an image generator.

Usage: python examples/age_loss.py
"""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import mivolo_jax as mj

TARGET_AGE = 60.0


class Generator(nn.Module):
    """A placeholder for your generator. Inputs and outputs are [n, height, width, 3] in [-1, 1]."""

    @nn.compact
    def __call__(self, images):
        residual = nn.Conv(3, (5, 5), kernel_init=nn.initializers.zeros)(images)
        residual += self.param("pixel_bias", nn.initializers.zeros, images.shape[1:])
        return jnp.clip(images + residual, -1, 1)


age_model = mj.load("starter")  # the small pretrained face model that ships in the package
input_size = age_model.spec.preprocessing.size
face = mj.read_image(Path(__file__).with_name("astronaut.jpg"))[55:180, 160:285]  # the face region
# A batch of one face, with pixel values in [-1, 1].
faces = jax.image.resize(face[None] / 127.5 - 1, (1, input_size, input_size, 3), "linear")

generator = Generator()
optimizer = optax.adam(5e-4)


def compute_age_loss(params, age_model):
    """Return the generated faces' mean absolute error from `TARGET_AGE`, and their mean age."""
    ages = age_model.estimate(generator.apply(params, faces), pixel_range=(-1, 1))["age"]
    return jnp.abs(ages - TARGET_AGE).mean(), ages.mean()


# `age_model` is an argument so that its weights are not compiled into the program as constants.
@jax.jit
def run_train_step(params, optimizer_state, age_model):
    """Return the updated `params` and `optimizer_state`, and the mean age before the update."""
    gradients, mean_age = jax.grad(compute_age_loss, has_aux=True)(params, age_model)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, mean_age


params = generator.init(jax.random.key(0), faces)
optimizer_state = optimizer.init(params)
age_history = []
for _ in range(60):
    params, optimizer_state, mean_age = run_train_step(params, optimizer_state, age_model)
    age_history.append(mean_age)
print(f"Age before and after: {age_history[0]:.1f} {age_history[-1]:.1f}")
