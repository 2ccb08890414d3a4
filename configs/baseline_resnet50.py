"""The BEFiT paper's ResNet50 baseline, which estimates body weight from a face.

It trains the whole network for ten epochs, then only the last layer for ten more.

The paper starts from a ResNet50 trained on UTKFace, which is not public: pass yours as
--config.model.init. Train one model per spectrum (visible and thermal), run `mivolo embed` with
each model to write v.npz and t.npz, then fit the last layers with `mivolo heads`:

    python train.py --config configs/baseline_resnet50.py --workdir runs/resnet_thermal \\
        --config.data.path=FACES --config.data.spectrum=thermal
    mivolo heads --config baseline_resnet50 --model runs/resnet_visible --visible v.npz \\
        --thermal-model runs/resnet_thermal --thermal t.npz --data FACES --traits weight \\
        --output resnet
"""

from ml_collections import ConfigDict

from mivolo_jax.training.config import baseline_recipe


def get_config() -> ConfigDict:
    """Return the training config. docs/training.md explains each key."""
    config = baseline_recipe()
    config.update(targets="weight", epochs=10)
    config.model.init = "timm/resnet50.a1_in1k"
    # These keys apply to any regression target. Here, the Huber delta is in the weight's unit.
    config.loss.update(age="huber", huber_years=1.0)
    config.optimizer.learning_rate = 1e-2
    # The settings of `mivolo heads`. With hidden=0, a head is one linear layer.
    config.heads.update(epochs=10, learning_rate=1e-2, hidden=0, loss="huber", huber_delta=1.0)
    return config
