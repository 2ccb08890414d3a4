"""configs/smoke.py with a one-block transformer, for tests that do not depend on the model."""

import mivolo_jax as mj


def get_config():
    config = mj.config("smoke")
    # `image_size=0` keeps the architecture's resolution. `two_views` would add a body input.
    config.model.update(variant="beit_base", two_views=False, image_size=0)
    config.model.architecture = {"width": 16, "layers": 1, "heads": 2, "mlp_width": 32}
    config.model.architecture.unlock().update(image_size=32)
    return config
