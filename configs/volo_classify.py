"""Fine-tune VOLO-D1 as a classifier, on a directory with one subdirectory per class.

    python train.py --config configs/volo_classify.py --workdir runs/volo_classify \\
        --config.data.path=DIRECTORY
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(task="classes", epochs=30, batch_size=128, ema=0.999)
    config.model.update(init="timm/volo_d1_224.sail_in1k", drop_path=0.1)
    # The layout "folder" has one directory per class. 10% of the images are for validation.
    config.data.update(name="folder", val_share=0.1)
    config.augment.update(min_area=0.08, flip=0.5, randaugment=27, erase=0.25)
    config.loss.label_smoothing = 0.1
    config.optimizer.update(learning_rate=1e-4, weight_decay=0.05, clip_norm=1)
    config.optimizer.head_rate = 10  # multiplies the output layers' learning rate
    return config
