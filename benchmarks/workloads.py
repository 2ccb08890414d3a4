"""The benchmark workloads: the description (`Spec`) of each model by name, and its train step."""

from typing import Any

import jax
import jax.numpy as jnp

from mivolo_jax.models.yolo import YoloArchitecture
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, make_age_outputs, variant
from mivolo_jax.training import step_builder
from mivolo_jax.training.config import default_config
from mivolo_jax.training.distributed.sharding import make_parallel_strategy
from mivolo_jax.training.optimizer import make_schedule
from mivolo_jax.training.steps import StepFunctions


def _make_d1_spec(image_size: int, two_views: bool) -> Spec:
    architecture = variant("d1", image_size=image_size, outputs=3, two_views=two_views)
    age_scale = AgeScale(min_age=1, max_age=95, avg_age=48)
    return Spec(architecture, Preprocessing(image_size), make_age_outputs(age_scale))


MAIN_WORKLOAD = "MiVOLO-D1 224"
SPECS = {
    MAIN_WORKLOAD: _make_d1_spec(224, two_views=True),
    "MiVOLO-D1 384": _make_d1_spec(384, two_views=True),
    "VOLO-D1 face": _make_d1_spec(224, two_views=False),
    # `origin` selects the PyTorch tensor names: here, those of transformers' BEiT.
    "BEiT-base": Spec(
        variant("beit_base", outputs=3), Preprocessing(224, "stretch"), origin="beit"
    ),
}
DETECTOR_WORKLOAD = "YOLOv8x 640x480"
YOLOV8X = YoloArchitecture(
    widths=(80, 160, 320, 640, 640),
    depths=(3, 6, 6, 3, 3),
    box_width=80,
    class_width=320,
    class_count=2,
)


def _compute_mean_square_loss(logits: jax.Array, batch: Any) -> jax.Array:
    return jnp.square(logits).mean(1)


def make_train_steps(spec: Spec, dtype: str, batch_size: int) -> StepFunctions:
    """Return the steps that `mivolo train` compiles for `spec`, `dtype` and `batch_size`.

    The steps use the default config, and a loss that needs no labels.
    """
    config = default_config()
    config.update(dtype=dtype, batch_size=batch_size)
    step_count = 1000  # affects only the learning rate schedule
    schedule = make_schedule(config.optimizer, step_count)
    strategy = make_parallel_strategy("data")
    return step_builder.make_step_functions(
        config, spec, _compute_mean_square_loss, schedule, strategy
    )
