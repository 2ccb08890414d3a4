"""Fine-tune the FairFace model of configs/starter_teacher.py, in runs/teacher, on UTKFace.

    python train.py --config configs/dinov2_utk_staged.py --workdir runs/staged \\
        --config.data.path=UTKFACE --config.data.annotations=UTK_TRAIN_CSV_DIRECTORY
"""

from ml_collections import ConfigDict

import mivolo_jax as mj


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = mj.config("dinov2_utk")
    config.update(epochs=7, dtype="float32")
    # The output layers are already trained: max_age=0 keeps their age scale, and their learning
    # rate multiplier, head_rate, is lower than in dinov2_utk.
    config.model.update(init="./runs/teacher", min_age=0, max_age=0)
    config.optimizer.update(learning_rate=4e-5, head_rate=4)
    return config
