"""MiVOLO, VOLO and BEFiT in JAX and Flax. Public names are imported lazily, on first use.

`load` returns a `Model`, which runs on crops. An `Estimator` adds detection and cropping, and takes
files, arrays, or `Picture` objects, each an in-memory image with optional boxes. `rows` converts
its results to table rows. `config` loads a training configuration for `train`.
"""

from etils import epy

with epy.lazy_api_imports(globals()):
    from mivolo_jax.convert.family import Family
    from mivolo_jax.convert.registry import register_family
    from mivolo_jax.errors import UserError
    from mivolo_jax.evaluation.workflow import evaluate
    from mivolo_jax.inference.detectors.loading import load_detector
    from mivolo_jax.inference.estimator import Estimator
    from mivolo_jax.inference.io.rows import rows
    from mivolo_jax.inference.model import Model, load
    from mivolo_jax.inference.person import Person
    from mivolo_jax.inference.pipeline import Picture
    from mivolo_jax.inference.results import Result
    from mivolo_jax.inference.video.tracking import Track
    from mivolo_jax.models.outlooker import OutlookAttention, Outlooker
    from mivolo_jax.numerics.workflow import compare
    from mivolo_jax.publishing.workflow import export
    from mivolo_jax.training.config.loading import config
    from mivolo_jax.training.loop import train
    from mivolo_jax.vision.boxes import Detections
    from mivolo_jax.vision.images import read_image

__version__ = "0.3.0.dev0"
__all__ = [
    "Detections",
    "Estimator",
    "Family",
    "Model",
    "OutlookAttention",
    "Outlooker",
    "Person",
    "Picture",
    "Result",
    "Track",
    "UserError",
    "compare",
    "config",
    "evaluate",
    "export",
    "load",
    "load_detector",
    "read_image",
    "register_family",
    "rows",
    "train",
]
