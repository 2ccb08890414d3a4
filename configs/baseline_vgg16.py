"""The BEFiT paper's baseline for gender and age: a frozen ImageNet VGG16, with dense heads.

To follow the paper, train one head per attribute and spectrum (visible or thermal), and fuse the
two spectra's scores. PAIRS is a CSV file that pairs the visible and thermal images in FACES.

    mivolo embed FACES --model timm/vgg16.tv_in1k --spectrum visible --boxes PAIRS --output v.npz
    mivolo embed FACES --model timm/vgg16.tv_in1k --spectrum thermal --boxes PAIRS --output t.npz
    mivolo heads --config baseline_vgg16 --model timm/vgg16.tv_in1k --visible v.npz \\
        --thermal t.npz --data FACES --annotations PAIRS --traits gender,age --output vgg16

To fine-tune VGG16's dense layers instead, for one attribute and spectrum:

    python train.py --config configs/baseline_vgg16.py --workdir runs/vgg16_age \\
        --config.data.path=FACES --config.targets=age
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import baseline_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = baseline_recipe()
    config.update(targets="gender", epochs=20)
    config.model.update(init="timm/vgg16.tv_in1k", freeze="conv_*")
    config.optimizer.learning_rate = 1e-3
    # The settings of `mivolo heads`.
    config.heads.update(epochs=20, learning_rate=1e-3, loss="mse")
    return config
