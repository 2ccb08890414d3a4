"""The bundled starter model: a small face-only VOLO, trained from scratch on FairFace.

It is distilled from the teacher model that configs/starter_teacher.py writes to runs/teacher.

    python train.py --config configs/starter.py --workdir runs/starter --config.data.path=FAIRFACE
    mivolo convert runs/starter runs/starter_model
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import default_config


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = default_config()
    config.update(epochs=45, batch_size=128, ema=0.999, log_every=100)
    config.model.update(image_size=64, min_age=0, max_age=100, drop_path=0.1)
    # A VOLO with two outlook attention blocks and four transformer blocks.
    config.model.architecture.update(
        outlookers=2, stages=(4,), widths=(96, 160), heads=(3, 5), stem_width=32
    )
    # boxes_train.csv has the face boxes that a detector found. 2% of the rows are for validation.
    config.data.update(name="csv", split="boxes_train", val_share=0.02)
    # Half of the samples use the detector's face box, as prediction on a full photograph does. The
    # others use the whole image, as benchmarks of pre-cropped faces do.
    config.augment.update(whole_image=0.5, randaugment=9, erase=0.25, flip=0.5)
    # Detectors differ in how tightly they crop a face.
    config.augment.update(jitter=0.15, zoom_in=0.45, zoom_out=0.3)
    # `share` is the weight of the teacher's predictions in the loss. Labels get 1 - share.
    config.distill.update(teacher="./runs/teacher", share=0.7, embedding_weight=4)
    # The teacher gets the whole image. Unlabelled rows are excluded because they are background
    # faces, and the teacher would predict for the image's main person instead.
    config.distill.update(whole_image=True, unlabelled=False)
    # The age loss is a Huber loss with a delta of 2 years, without label distribution smoothing.
    # FairFace's ages are ranges. range_inset=0.7 shrinks each to its central 30%, so that
    # predictions do not cluster at the boundaries.
    config.loss.update(age="huber", huber_years=2, range_inset=0.7, lds=False, gender_weight=0.4)
    config.loss.label_smoothing = 0.05
    config.optimizer.update(
        name="muon",
        learning_rate=3e-3,
        weight_decay=0.1,
        warmup_share=0.03,  # fraction of the steps
        decay="linear",
        clip_norm=1,
    )
    # One year is only 0.01 in the age output, so the output layers need a lower learning rate.
    config.optimizer.head_rate = 0.15  # multiplies their learning rate
    return config
