"""A model with known predictions, for tests of the numbers in a report."""

import numpy as np
import pytest

from mivolo_jax.inference.model import Model
from mivolo_jax.models.layers import Output


@pytest.fixture
def brightness_model(tiny_model, monkeypatch):
    """An age model that predicts half of the largest pixel value in its input crops.

    This patches `Model.__call__`, so it also applies to the models that a command loads.
    """

    def predict_from_brightness(model, *inputs):
        brightness = np.max([crops.max(axis=(1, 2, 3)) for crops in inputs], axis=0)
        (age_output,) = [target for target in model.spec.outputs if target.name == "age"]
        logits = np.zeros((len(brightness), 3))  # two gender logits, then the normalized age
        logits[:, 2] = (brightness / 2 - age_output.offset) / age_output.scale
        return Output(logits, embedding=np.zeros((len(brightness), 1)))

    monkeypatch.setattr(Model, "__call__", predict_from_brightness)
    return tiny_model
