"""DINOv2-small fine-tuned on FairFace: the distillation teacher for configs/starter.py.

That config trains "starter", the small face model that ships in the package.

    mivolo annotate --dataset fairface --data FAIRFACE --split train --detector yunet \\
        --output FAIRFACE/boxes_train.csv
    python train.py --config configs/starter_teacher.py --workdir runs/teacher \\
        --config.data.path=FAIRFACE
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(epochs=2.0, batch_size=32, ema=0.998, checkpoint_every=600)
    config.model.update(init="facebook/dinov2-small", image_size=112, drop_path=0.05)
    config.model.update(min_age=0, max_age=100)
    # boxes_train.csv is the output of `mivolo annotate`. 2% of the rows are for validation.
    config.data.update(name="csv", split="boxes_train", val_share=0.02)
    # With probability 0.6, a sample is the whole image instead of the detector's face box.
    config.augment.update(whole_image=0.6, jitter=0.15, randaugment=3, flip=0.5)
    # The age loss is a Huber loss with a delta of 2 years, without label distribution smoothing.
    # FairFace's ages are ranges, and range_inset=0.7 shrinks each to its central 30%.
    config.loss.update(age="huber", huber_years=2, range_inset=0.7, lds=False, gender_weight=0.15)
    config.optimizer.update(
        learning_rate=5e-5,
        layer_decay=0.88,
        head_rate=5,  # multiplies the output layers' learning rate
        weight_decay=0.05,
        warmup_share=0.05,  # fraction of the steps
        decay="linear",
        clip_norm=1,
    )
    return config
