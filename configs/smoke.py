"""Train a tiny face-and-body model in under a minute, by default on synthetic images.

python train.py --config configs/smoke.py --workdir runs/smoke
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(steps=40, batch_size=16, log_every=1, checkpoint_every=20)
    config.model.update(image_size=32, two_views=True)
    # A VOLO with one outlook attention block and one transformer block.
    config.model.architecture.update(
        outlookers=1, stages=(1,), widths=(16, 32), heads=(2, 2), stem_width=8
    )
    config.data.update(name="synthetic", val_share=0.1)  # 10% for validation
    # `trim` removes the black borders left by erasing other people from a body crop.
    config.augment.update(randaugment=5, jitter=0.1, erase=0.25, flip=0.5, trim=True)
    config.augment.update(face_dropout=0.25, body_dropout=0.1)
    config.loss.gender_weight = 0.2
    config.optimizer.update(learning_rate=1e-3, clip_norm=1)
    return config
