"""Add a body input to the model that configs/finetune_starter.py writes to runs/face.

    python train.py --config configs/two_views_from_face.py --workdir runs/two \\
        --config.data.path=IMAGES --config.data.annotations=BOXES.csv
"""

from ml_collections import ConfigDict

import mivolo_jax as mj


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = mj.config("finetune_starter")  # fine-tunes the bundled pretrained face model
    config.epochs = 16
    config.model.update(init="./runs/face", two_views=True, freeze_face_stem=True)
    config.augment.update(face_dropout=0.35, body_dropout=0.2)
    config.loss.gender_weight = 0.4
    config.optimizer.learning_rate = 3e-4  # higher rates trade face accuracy for body accuracy
    # Training on body-only samples reduces face accuracy. Distilling the face model limits that.
    # `share` is the weight of the teacher's predictions in the loss. Labels get 1 - share.
    config.distill.update(teacher="./runs/face", share=0.5, embedding_weight=0.3)
    return config
