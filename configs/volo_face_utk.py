"""The MiVOLO paper's face-only VOLO-D1 on UTKFace, with the split of Cao et al. (ages 21 to 60).

    python train.py --config configs/volo_face_utk.py --workdir runs/volo_face_utk \\
        --config.data.path=UTKFACE --config.data.annotations=UTK_TRAIN_CSV_DIRECTORY
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import paper_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = paper_recipe()
    config.model.update(init="timm/volo_d1_224.sail_in1k", min_age=21, max_age=60)
    # There is no validation split, so 5% of the training split is held out. Selecting a checkpoint
    # on the test split would bias the test results.
    config.data.update(name="utkface", split="train", val_share=0.05)
    return config
