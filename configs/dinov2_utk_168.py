"""Fine-tune the model of configs/dinov2_utk.py, in runs/utk, for three epochs at 168 pixels.

    python train.py --config configs/dinov2_utk_168.py --workdir runs/utk_168 \\
        --config.data.path=UTKFACE --config.data.annotations=UTK_TRAIN_CSV_DIRECTORY
"""

from ml_collections import ConfigDict

import mivolo_jax as mj


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = mj.config("dinov2_utk")
    config.update(epochs=3, ema=0.997)
    config.seed = 1  # a new seed, so that the batches differ from those of the first run
    config.model.update(init="./runs/utk", image_size=168)
    config.optimizer.learning_rate = 1.5e-5
    config.optimizer.head_rate = 4  # multiplies the output layers' learning rate
    return config
