"""A small model with fixed age intervals, and inputs for it.

A view is a combination of input crops. `lower` and `upper` are the offsets in years from each
predicted age in `ages` to the bounds of its interval.
"""

import dataclasses

from mivolo_jax import integrity
from mivolo_jax.age_intervals import Calibration, ViewCalibration
from mivolo_jax.device_check.cases import make_random_weights
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_volo_spec


def make_calibrated_weights():
    """Return MiVOLO weights with age intervals for "face" and "face+body", but not for "body"."""
    weights = make_random_weights(make_volo_spec())
    view_calibrations = (
        ViewCalibration(
            "face",
            ages=(0.0, 50.0, 200.0),
            lower=(-2.0, -7.0, -37.0),
            upper=(3.0, 8.0, 38.0),
            sample_count=400,
        ),
        ViewCalibration(
            "face+body", ages=(10.0, 11.0), lower=(-1.0, -1.0), upper=(2.0, 2.0), sample_count=300
        ),
    )
    calibration = Calibration(
        coverage=0.9,
        views=view_calibrations,
        weights_checksum=integrity.compute_checksum(weights.variables),
    )
    weights.spec = dataclasses.replace(weights.spec, calibration=calibration)
    return weights


def make_inputs_of_each_view():
    """Return face and body crops [3, 32, 32, 3] for 3 samples: both, face only and body only."""
    faces, bodies = make_random_crops(3), make_random_crops(3, seed_name="body")
    bodies[1] = faces[2] = 0  # a black crop means a missing one
    return faces, bodies
