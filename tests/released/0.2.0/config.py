from mivolo_jax.training.config import default_config


def get_config():
    config = default_config()
    config.update(steps=4, batch_size=4, log_every=1, checkpoint_every=4, ema=0.9)
    config.model.update(variant="beit_base", drop_path=0.1)
    config.model.architecture.update(
        width=8, layers=2, heads=2, mlp_width=16, patch=4, image_size=8
    )
    config.data.update(name="prepared", path="prepared", split="train", val_split="test")
    config.augment.update(flip=0.5, jitter=0.1)
    config.distill.update(teacher="mivolo", embedding_weight=0.1)
    config.optimizer.update(learning_rate=1e-2, decay="constant", warmup_share=0)
    return config
