"""Fine-tune MiVOLO v2 on the images in a CSV file, holding out 10% of them for validation.

    python train.py --config configs/finetune_mivolo_v2.py --workdir runs/finetune_mivolo_v2 \\
        --config.data.path=IMAGES --config.data.annotations=labels.csv
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import paper_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = paper_recipe()
    config.update(epochs=20, batch_size=32, ema=0.999, checkpoint_every=200)
    config.model.update(init="iitolstykh/mivolo_v2", dropout=0.1, drop_path=0.1)
    config.data.update(name="csv", val_share=0.1)  # 10% for validation
    config.augment.update(
        randaugment=9, jitter=0.2, erase=0.25, face_dropout=0.25, body_dropout=0.1
    )
    # The released model keeps the black borders left by erasing other people from a body crop.
    config.augment.trim = False
    config.optimizer.update(learning_rate=1e-5, clip_norm=1)
    config.optimizer.warmup_share = 0.05  # fraction of the steps
    return config
