"""A toy backbone whose only feature is an image's mean colour, so that it trains in a second."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import mivolo_jax as mj
from mivolo_jax.convert import registry
from mivolo_jax.models.layers import classify
from mivolo_jax.models.ops import normalize
from mivolo_jax.spec import Architecture


@dataclasses.dataclass(frozen=True)
class ToyArchitecture(Architecture):
    family: ClassVar[str] = "toy"
    width: int = 16
    image_size: int = 8
    outputs: int = 0


class Toy(nn.Module):
    architecture: ToyArchitecture
    mean: tuple
    std: tuple
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, images, *, train=False):
        mean_color = normalize(images, self.mean, self.std, self.dtype).mean((1, 2))
        embedding = nn.Dense(self.architecture.width, name="body")(mean_color)
        return classify(embedding, self.architecture.outputs, self.dtype)


def register_toy_family(monkeypatch):
    """Register the toy model family for the current test, and return a config that trains it."""
    monkeypatch.setattr(registry, "FAMILIES", list(registry.FAMILIES))
    mj.register_family(
        mj.Family(ToyArchitecture, lambda architecture: Toy, variants={"toy": ToyArchitecture()})
    )
    config = mj.config("smoke")
    config.update(steps=150, checkpoint_every=150, log_every=50)
    # The model has one input, the face crop. image_size=0 keeps the architecture's image size.
    config.model.update(variant="toy", two_views=False, image_size=0)
    config.model.architecture = {}
    config.augment.update(randaugment=0, jitter=0, erase=0)
    config.optimizer.learning_rate = 0.02
    return config


def generate_records(count=40):
    """Yield `count` records: "weight", "age" and "hat" depend on red, green and blue."""
    for index, (red, green) in enumerate(np.random.default_rng(0).integers(20, 220, (count, 2))):
        image = np.full((8, 8, 3), (red, green, 200 * (index % 2)), np.uint8)
        hat = "yes" if index % 2 else "no"
        yield {"image": image, "weight": red / 2, "age": green // 4, "hat": hat}
