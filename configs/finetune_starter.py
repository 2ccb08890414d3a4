"""Fine-tune the small bundled model, "starter", on a data set of a few thousand faces.

    python train.py --config configs/finetune_starter.py --workdir runs/face \\
        --config.data.path=IMAGES --config.data.annotations=BOXES.csv
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(epochs=10, batch_size=64, ema=0.99, checkpoint_every=200)
    config.model.update(init="starter", drop_path=0.1)
    config.data.update(name="csv", split="train", val_share=0.1)  # 10% for validation
    config.augment.update(jitter=0.1, randaugment=5, flip=0.5)
    # A Huber loss with a delta of 2 years, without label distribution smoothing (LDS).
    config.loss.update(age="huber", huber_years=2, lds=False, gender_weight=0.2)
    config.optimizer.update(
        name="muon",
        learning_rate=1e-3,
        head_rate=0.15,  # multiplies the output layers' learning rate
        weight_decay=0.05,
        decay="linear",
        clip_norm=1,
    )
    return config
