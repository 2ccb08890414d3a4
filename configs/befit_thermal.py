"""BEFiT-T, the thermal encoder: the visible encoder, fine-tuned to identify thermal faces.

TUFTS_THERMAL is the thermal part of the Tufts Face Database, with one subdirectory per person.
configs/befit_visible.py trains the visible encoder.

    python train.py --config configs/befit_thermal.py --workdir runs/befit_thermal \\
        --config.data.path=TUFTS_THERMAL
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import befit_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = befit_recipe()
    config.model.init = "./runs/befit_visible/best"
    config.data.update(name="folder", spectrum="thermal")  # one directory per identity
    config.checkpoint_every = 100
    return config
