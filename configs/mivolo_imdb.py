"""The MiVOLO paper's face-and-body model, MiVOLO-D1, on IMDB-clean with body boxes.

Training starts from the face-only model that configs/volo_face_imdb.py writes.

    python train.py --config configs/mivolo_imdb.py --workdir runs/mivolo_imdb \\
        --config.data.path=IMDB_CLEAN --config.data.annotations=CSV_DIRECTORY
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import paper_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = paper_recipe()
    config.epochs = 400
    # `two_views` gives the model two inputs: a face crop and a body crop.
    config.model.update(init="./runs/volo_face_imdb", two_views=True, freeze_face_stem=True)
    config.data.update(name="csv", split="train", val_split="valid")
    config.augment.update(face_dropout=0.5, body_dropout=0.1)  # probability of dropping each crop
    config.optimizer.update(learning_rate=1e-5, warmup_share=25 / 400)  # 25 of 400 epochs
    return config
