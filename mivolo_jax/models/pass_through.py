"""Initialize MiVOLO's fusion to pass the face tokens through, to warm-start from a face model.

The fusion is the cross-attention module that merges the face and body tokens. It has no residual
connection, so with random weights the pretrained layers after it (the trunk) would receive noise.
These weights make the fusion's output approximately equal to the face tokens:

- One channel of the body tokens is set to a constant. Every body query then has the same
  relative-position logits, which peak at offset 0. Each body query therefore attends to the face
  token at its own position, and copies that token.
- Each face query copies a body token in the same way, but only approximately. The face tokens must
  not change, so their constant is a linear combination of channels that is fitted to equal 1.
- The value projection of the body amplifies the constant channel until that channel dominates the
  variance in the layer norm. The norm then divides every image by the same value.
- The MLP copies the face tokens, using gelu(x) - gelu(-x) = x. Its other hidden units encode the
  body tokens. Their output weights are zero, but receive a gradient from the first training step.

Axes: T tokens, C channels.
"""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mivolo_jax.models.mivolo import MiVOLO

# The two channels of the body tokens that are overwritten, with a constant and with zero.
_CONSTANT_CHANNEL = 0
_ZERO_CHANNEL = 1
_STEM_CONSTANT_RATIO = 20  # the constant channel's value, relative to the RMS of the tokens
_NORM_VARIANCE_RATIO = 100  # the constant channel's variance in the norm, relative to the tokens'
_ATTENTION_LEAKAGE = 1e-3  # the fraction of a query's attention that goes to other positions
_RIDGE_PENALTY = 0.01  # relative to the mean square of the tokens
_SAMPLE_IMAGE_COUNT = 16


def initialize_pass_through(
    module: MiVOLO, variables: dict[str, Any], new_module_names: Collection[str]
) -> dict[str, Any]:
    """Set the fusion's weights so that `module` predicts what its face-only source model did.

    Args:
        module: The model with a face and a body input.
        variables: The variables of `module`. The trunk and both stems must already have the weights
            of the source model.
        new_module_names: The names of the submodules that the source model did not provide.

    Returns:
        The updated variables, or `variables` itself if "fusion" is not in `new_module_names`.
    """
    if "fusion" not in new_module_names:
        return variables
    params = {path: np.array(x) for path, x in flatten_dict(variables["params"], sep="/").items()}
    tokens = _compute_sample_tokens(module, variables)
    channels = tokens.shape[-1]
    token_rms = np.sqrt(np.square(tokens).mean())
    stem_constant = _STEM_CONSTANT_RATIO * token_rms
    norm_constant = token_rms * np.sqrt(2 * channels * _NORM_VARIANCE_RATIO)
    params["body_stem/projection/kernel"][..., _CONSTANT_CHANNEL] = 0
    params["body_stem/projection/bias"][_CONSTANT_CHANNEL] = stem_constant

    def get_kernel(name: str) -> np.ndarray:
        return params[f"fusion/{name}/kernel"]

    # With zero keys, attention uses only the position logits. Channel 0 of every query is set to 1,
    # so those logits come from column 0 of the position tables.
    identity = np.eye(channels)
    get_kernel("face_k")[:] = 0
    get_kernel("body_k")[:] = 0
    get_kernel("body_q")[_CONSTANT_CHANNEL] = 0
    get_kernel("body_q")[:, 0] = identity[_CONSTANT_CHANNEL] / stem_constant
    get_kernel("face_q")[:, 0] = _fit_weights_to_constant(tokens)
    for table in (params["fusion/rows"], params["fusion/columns"]):
        table[:] = 0
        table[len(table) // 2, 0] = np.log(len(table) / _ATTENTION_LEAKAGE)
    get_kernel("face_v")[:] = identity
    get_kernel("body_v")[:] = identity
    get_kernel("body_v")[_CONSTANT_CHANNEL, _CONSTANT_CHANNEL] = norm_constant / stem_constant
    get_kernel("body_v")[_ZERO_CHANNEL, _ZERO_CHANNEL] = 0

    # Set the norm's scale so that its output is its centered input divided by `token_rms`.
    norm_channels = 2 * channels
    variance = (
        norm_constant**2 / norm_channels - (norm_constant / norm_channels) ** 2 + token_rms**2
    )
    params["fusion/norm/scale"][:] = np.sqrt(variance) / token_rms
    params["fusion/norm/scale"][..., _CONSTANT_CHANNEL] = 0

    # The norm subtracts the mean from every channel. Subtracting the zero channel, which now holds
    # minus the mean, reverses that.
    body_selector, face_selector = np.split(np.eye(norm_channels), 2, axis=1)
    body_selector[_ZERO_CHANNEL] -= 1
    face_selector[_ZERO_CHANNEL] -= 1
    get_kernel("mlp/hidden")[:] = np.hstack(
        [face_selector, -face_selector, body_selector, -body_selector]
    )
    zeros = np.zeros_like(identity)
    get_kernel("mlp/out")[:] = token_rms * np.vstack([identity, -identity, zeros, zeros])
    return variables | {"params": unflatten_dict(params, sep="/")}


def _compute_sample_tokens(module: MiVOLO, variables: dict[str, Any]) -> np.ndarray:
    """Return face-stem tokens [T, C] of black images and of multi-scale noise images."""
    rng = np.random.default_rng(0)
    image_size = module.architecture.image_size
    images = np.zeros((_SAMPLE_IMAGE_COUNT, image_size, image_size, 3))
    # The noise has equal power per octave, as natural images do. The constants are pixel values.
    for resolution in (1, 2, 4, 8, 16, 32):
        shape = (_SAMPLE_IMAGE_COUNT, resolution, resolution)
        luminance = rng.normal(0, 22, (*shape, 1))
        color = rng.normal(0, 8, (*shape, 3))
        images += np.asarray(jax.image.resize(luminance + color, images.shape, "linear"))
    images = (images + 120).clip(0, 255).astype(np.uint8)
    images[:2] = 0  # black images, which represent missing crops
    apply_stem = jax.jit(lambda variables, x: module.apply(variables, "face", x, method="tokens"))
    tokens = np.asarray(apply_stem(variables, images), np.float64)
    return tokens.reshape(-1, tokens.shape[-1])


def _fit_weights_to_constant(tokens: np.ndarray) -> np.ndarray:
    """Return the weights [C] of a ridge regression from `tokens` [T, C] to the constant 1."""
    second_moments = tokens.T @ tokens / len(tokens)
    penalty = _RIDGE_PENALTY * np.trace(second_moments) / len(second_moments)
    return np.linalg.solve(second_moments + penalty * np.eye(len(second_moments)), tokens.mean(0))
