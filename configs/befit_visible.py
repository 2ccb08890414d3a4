"""BEFiT-V, the visible-light encoder: BEiT-base, fine-tuned to identify the people in CelebA.

This command writes the encoder to runs/befit_visible/best:

    python train.py --config configs/befit_visible.py --workdir runs/befit_visible \\
        --config.data.path=CELEBA
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import befit_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = befit_recipe()
    config.model.init = "microsoft/beit-base-patch16-224-pt22k-ft22k"
    config.data.update(name="celeba", spectrum="visible")
    config.checkpoint_every = 5000
    return config
