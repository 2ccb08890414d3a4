"""The MiVOLO paper's face-only VOLO-D1, for age and gender, on IMDB-clean.

    python train.py --config configs/volo_face_imdb.py --workdir runs/volo_face_imdb \\
        --config.data.path=IMDB_CLEAN
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import paper_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = paper_recipe()
    config.model.update(init="timm/volo_d1_224.sail_in1k", min_age=1, max_age=95)
    config.data.update(name="imdb", split="train", val_split="valid")
    return config
