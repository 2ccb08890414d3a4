"""The test cases of the device checks: model descriptions (`Spec`), random weights and images.

All random values are generated from fixed seeds.
"""

from typing import Any

import jax
import numpy as np

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.modules import get_abstract_variables, get_head_paths, is_in_subtree
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, make_age_outputs, variant

_NARROW_VOLO_FIELDS = {"widths": (16, 32), "heads": (2, 2), "stem_width": 8}
_NARROW_BEIT_FIELDS = {"width": 32, "heads": 2, "mlp_width": 64, "patch": 8}
_SHALLOW_VOLO_FIELDS = {"outlookers": 1, "stages": (1,)}


def _make_mivolo_spec(image_size: int, **overrides: Any) -> Spec:
    architecture = variant("d1", image_size=image_size, outputs=3, two_views=True, **overrides)
    age_scale = AgeScale(min_age=1, max_age=95, avg_age=48)
    return Spec(architecture, Preprocessing(image_size), make_age_outputs(age_scale))


def _make_beit_spec(image_size: int, **overrides: Any) -> Spec:
    architecture = variant("beit_base", image_size=image_size, layers=2, outputs=3, **overrides)
    return Spec(architecture, Preprocessing(image_size, fit="stretch"))


def make_numerics_specs(is_quick: bool) -> dict[str, Spec]:
    """Return the models whose outputs and gradients are checked, keyed by their report names.

    Unless `is_quick` is set, the blocks have the published models' dimensions, so they use the same
    GPU kernels. The models are shallow, because repeated blocks only add compilation time.
    """
    if is_quick:
        return {
            "MiVOLO 32": _make_mivolo_spec(32, **_SHALLOW_VOLO_FIELDS, **_NARROW_VOLO_FIELDS),
            "BEiT 32": _make_beit_spec(32, **_NARROW_BEIT_FIELDS),
        }
    return {
        "MiVOLO 224": _make_mivolo_spec(224, **_SHALLOW_VOLO_FIELDS),
        "MiVOLO 384": _make_mivolo_spec(384, **_SHALLOW_VOLO_FIELDS),
        "BEiT 224": _make_beit_spec(224),
    }


def make_training_spec(is_quick: bool) -> Spec:
    """Return the model whose train step is checked; `is_quick` selects a narrower one.

    The image size is small, because each host's CPU computes the reference for the global batch.
    """
    if is_quick:
        return _make_mivolo_spec(32, **_SHALLOW_VOLO_FIELDS, **_NARROW_VOLO_FIELDS)
    return _make_mivolo_spec(64, **_SHALLOW_VOLO_FIELDS)


def make_throughput_spec(is_quick: bool) -> tuple[str, Spec]:
    """Return the report name and spec of the model to time; `is_quick` selects a tiny one."""
    if is_quick:
        return "a tiny MiVOLO", make_training_spec(is_quick)
    return "MiVOLO-D1 224", _make_mivolo_spec(224)


def make_random_weights(spec: Spec, seed: int = 0) -> Weights:
    """Return float32 weights for `spec`, generated from `seed`.

    Biases and normalisation statistics are random too, so that dropping or swapping any tensor
    changes the output.
    """
    rng = np.random.default_rng(seed)
    head_paths = get_head_paths(spec)

    def make_tensor(path: Any, abstract_tensor: Any) -> np.ndarray:
        name, shape = path[-1].key, abstract_tensor.shape
        if name in ("scale", "var"):
            return rng.uniform(0.6, 1.4, shape).astype(np.float32)
        if name in ("kernel", "filter", "k", "v"):  # weight matrices and convolution kernels
            fan_in = np.prod(shape[:-1])
            std = fan_in**-0.5
        else:
            std = 0.2
        if is_in_subtree(path[1:], head_paths):  # path[0] is the Flax collection
            std *= 0.2  # keeps the logits small
        return rng.normal(0, std, shape).astype(np.float32)

    return Weights(spec, jax.tree.map_with_path(make_tensor, get_abstract_variables(spec)))


def make_random_views(spec: Spec, row_count: int) -> dict[str, np.ndarray]:
    """Return random uint8 images [row_count, size, size, 3] for each input name in `spec.views`.

    Each image is a 4 x 4 grid of random colours plus per-pixel noise.
    """
    rng = np.random.default_rng(1)
    cell_size = spec.preprocessing.size // 4
    views = {}
    for name in spec.views:
        cell_colors = rng.integers(0, 192, (row_count, 4, 4, 3), np.uint8)
        pixels = cell_colors.repeat(cell_size, axis=1).repeat(cell_size, axis=2)
        views[name] = pixels + rng.integers(0, 64, pixels.shape, np.uint8)
    return views
