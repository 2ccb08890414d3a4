"""Distil MiVOLO v2 into the small bundled model, "starter". The images need no labels.

    python train.py --config configs/distill_mivolo_v2.py --workdir runs/small \\
        --config.data.path=IMAGES --config.data.annotations=BOXES.csv
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(epochs=30, batch_size=128, ema=0.999)
    config.model.update(init="starter", drop_path=0.1)
    # `share` is the weight of the teacher's predictions in the loss. Labels get 1 - share.
    config.distill.update(teacher="iitolstykh/mivolo_v2", share=0.7, embedding_weight=4)
    # `jitter` randomly translates and scales each box, and `zoom_*` scale the face box.
    config.augment.update(jitter=0.15, zoom_in=0.3, zoom_out=0.3, randaugment=5, flip=0.5)
    # A Huber loss with a delta of 2 years, without label distribution smoothing (LDS).
    config.loss.update(age="huber", huber_years=2, lds=False, gender_weight=0.4)
    config.optimizer.update(
        name="muon",
        learning_rate=1e-3,
        head_rate=0.15,  # multiplies the output layers' learning rate
        weight_decay=0.1,
        warmup_share=0.03,  # fraction of the steps
        decay="linear",
        clip_norm=1,
    )
    return config
