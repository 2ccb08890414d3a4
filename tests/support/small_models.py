"""Small models with random weights.

A `Spec` describes a model without its weights: the architecture, preprocessing and outputs. Its
`origin` selects the library whose PyTorch tensor names the model uses, such as "timm".
"""

from pathlib import Path

from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.convert.loading import convert_tensor_file
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.models.resnet import ResNetArchitecture
from mivolo_jax.models.vgg import VggArchitecture
from mivolo_jax.spec import (
    AgeScale,
    BeitArchitecture,
    Preprocessing,
    Spec,
    VoloArchitecture,
    make_age_outputs,
)
from tests.support import reference_data

AGE_SCALE = {"min_age": 1, "max_age": 95, "avg_age": 48.0}


def make_volo_spec(*, two_views=True, outputs=3, size=32):
    """Return the spec of a small VOLO or MiVOLO.

    Args:
        two_views: Whether the model takes a body crop in addition to the face crop.
        outputs: The logit count: 1 for age, 3 for gender and age, and any other for a classifier.
        size: The input height and width, in pixels.
    """
    architecture = VoloArchitecture(
        outlookers=1,
        stages=(1, 1),
        widths=(16, 32),
        heads=(2, 2),
        mlp_ratio=2,
        stem_width=8,
        image_size=size,
        outputs=outputs,
        two_views=two_views,
    )
    if outputs in (1, 3):
        age_outputs = make_age_outputs(AgeScale(**AGE_SCALE), has_gender=outputs == 3)
        return Spec(architecture, Preprocessing(size), age_outputs)
    preprocessing = Preprocessing(
        size, "crop", resize=size + 4, interpolation="bicubic", round_offset=True
    )
    return Spec(architecture, preprocessing)


def make_beit_spec(origin="beit", **fields):
    """Return a small BEiT spec with the tensor naming `origin` and extra architecture `fields`."""
    architecture = BeitArchitecture(
        width=32, layers=2, heads=2, mlp_width=64, patch=8, image_size=32, **fields
    )
    preprocessing = Preprocessing(32, "stretch", mean=(0.5,) * 3, std=(0.5,) * 3)
    return Spec(architecture, preprocessing, origin=origin)


def make_resnet_spec(origin="timm"):
    """Return the spec of a small two-class ResNet with the tensor naming `origin`."""
    architecture = ResNetArchitecture(
        depths=(1, 1), widths=(8, 16), inner_widths=(2, 4), stem_width=4, image_size=16, outputs=2
    )
    return Spec(architecture, Preprocessing(16), origin=origin)


def make_vgg_spec():
    """Return the spec of a small two-class VGG."""
    architecture = VggArchitecture(
        depths=(2, 1), widths=(4, 6), dense_widths=(12, 8), image_size=28, outputs=2
    )
    return Spec(architecture, Preprocessing(28), origin="timm")


def make_reference_weights(name):
    """Return the converted weights of the model `name` in tests/reference/models."""
    state_dict = reference_data.make_state_dict(f"models/{name}")
    return convert_tensor_file(TensorFile(Path(name), state_dict, AGE_SCALE))


def save_random_checkpoint(spec, directory, seed=0):
    """Save weights for `spec`, generated from `seed`, and return `directory`."""
    save_checkpoint(directory, make_random_weights(spec, seed))
    return directory
