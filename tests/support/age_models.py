"""Small age models of every backbone and tensor naming scheme, and calibrations for them.

A `Spec` describes a model without its weights: the architecture, preprocessing and outputs. Its
`origin` is the tensor naming scheme. A *trait* is a predicted attribute, such as body weight.
"""

import dataclasses

from mivolo_jax import integrity
from mivolo_jax.age_intervals import Calibration, ViewCalibration
from mivolo_jax.models.resnet import ResNetArchitecture
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, Target, make_age_outputs
from tests.support.small_models import (
    AGE_SCALE,
    make_beit_spec,
    make_resnet_spec,
    make_vgg_spec,
    make_volo_spec,
)

_VIT_FIELDS = {
    "relative_bias": "none",
    "absolute_positions": True,
    "key_bias": True,
    "pooling": "class",
}


def make_age_spec(base_spec, size=None, has_gender=True):
    """Return the spec of `base_spec` after fine-tuning for age at `size` pixels."""
    base_preprocessing = base_spec.preprocessing
    logit_count = 3 if has_gender else 1  # the age, and two gender logits
    return Spec(
        dataclasses.replace(base_spec.architecture, outputs=logit_count),
        Preprocessing(
            size or base_preprocessing.size,
            mean=base_preprocessing.mean,
            std=base_preprocessing.std,
        ),
        make_age_outputs(AgeScale(**AGE_SCALE), has_gender),
        base_spec.origin,
    )


def make_trait_spec(base_spec, preprocessing):
    """Return a spec with the backbone of `base_spec` that predicts weight, age and hair colour."""
    outputs = (
        Target("weight", scale=60.0, offset=70.0),
        Target("age", scale=90.0, offset=45.0, floor=0.0),  # `floor` is the minimum value
        Target("hair", "classes", ("black", "grey", "red")),
    )
    architecture = dataclasses.replace(base_spec.architecture, outputs=5)
    return Spec(architecture, preprocessing, outputs, base_spec.origin)


def add_calibration(weights, views):
    """Return `weights` with age intervals that differ by age and by input view, such as "face"."""
    view_calibrations = tuple(
        ViewCalibration(
            view,
            ages=(20.0, 45.0, 52.0),
            lower=(-30.0, -4.0 - index, -9.0),
            upper=(3.0, 7.0, 12.0 + index),
            sample_count=500,
        )
        for index, view in enumerate(sorted(views))
    )
    calibration = Calibration(0.9, view_calibrations, integrity.compute_checksum(weights.variables))
    spec = dataclasses.replace(weights.spec, calibration=calibration)
    return dataclasses.replace(weights, spec=spec)


_BASIC_BLOCK_RESNET_SPEC = Spec(
    ResNetArchitecture(
        depths=(2, 1), widths=(4, 8), inner_widths=(), stem_width=4, image_size=16, outputs=2
    ),
    Preprocessing(16),
)
SPECS = {
    "mivolo": make_volo_spec(),
    "volo": make_volo_spec(two_views=False, outputs=1, size=48),
    "volo_traits": make_trait_spec(make_volo_spec(), Preprocessing(32)),
    "beit": make_age_spec(make_beit_spec()),
    "beit_resized": make_age_spec(make_beit_spec(absolute_positions=True), size=48),
    "beit_timm": make_age_spec(make_beit_spec("timm", relative_bias="shared"), size=24),
    "vit": make_age_spec(make_beit_spec("vit", layer_scale=False, **_VIT_FIELDS), has_gender=False),
    "vit_timm": make_age_spec(
        make_beit_spec(
            "timm_vit",
            epsilon=1e-6,
            registers=2,
            class_position=False,
            position_resizing="antialiased",
            **_VIT_FIELDS,
        ),
        size=24,
    ),
    "dinov2": make_age_spec(make_beit_spec("dinov2", **_VIT_FIELDS), size=44),
    "dinov2_traits": make_trait_spec(
        make_beit_spec("dinov2", **_VIT_FIELDS | {"pooling": "both"}),
        Preprocessing(32, "crop", resize=37, interpolation="bicubic"),
    ),
    "resnet": make_age_spec(make_resnet_spec("resnet")),
    "resnet_timm": make_age_spec(dataclasses.replace(_BASIC_BLOCK_RESNET_SPEC, origin="timm")),
    "vgg": make_age_spec(make_vgg_spec()),
}
