"""DINOv2-base on UTKFace, with the split of Cao et al. (ages 21 to 60).

    python train.py --config configs/dinov2_utk.py --workdir runs/utk \\
        --config.data.path=UTKFACE --config.data.annotations=UTK_TRAIN_CSV_DIRECTORY
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(epochs=6, batch_size=32, dtype="bfloat16", ema=0.998, checkpoint_every=390)
    config.model.update(init="facebook/dinov2-base", image_size=112, drop_path=0.1)
    config.model.update(min_age=21, max_age=60)
    # There is no validation split, so 5% of the training split is held out. Selecting a checkpoint
    # on the test split would bias the test results.
    config.data.update(name="utkface", split="train", val_share=0.05)
    config.augment.update(randaugment=3, jitter=0.05, zoom_in=0.1, zoom_out=0.1, flip=0.5)
    # A Huber loss with a delta of 2 years, without label distribution smoothing (LDS).
    config.loss.update(age="huber", huber_years=2, lds=False, gender_weight=0.2)
    config.optimizer.update(
        learning_rate=3e-5,
        layer_decay=0.9,
        head_rate=10,  # multiplies the output layers' learning rate
        weight_decay=0.05,
        warmup_share=0.05,  # fraction of the steps
        decay="linear",
        clip_norm=1,
    )
    return config
