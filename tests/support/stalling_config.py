"""The config of quick_config.py, with a loader that blocks forever on one image.

The environment variable STALLED_IMAGE names the image. The file STALL_MARKER_PATH is created when
the loader reaches it.
"""

import os
import threading
from pathlib import Path

from mivolo_jax.data.readers import synthetic

_render_image = synthetic.render_synthetic_image
is_trainer_process = False  # the trainer reads every image once before it starts its loader


def render_or_block(name):
    """Render the synthetic image `name`. In a loader process, block if it is STALLED_IMAGE."""
    if name == os.environ["STALLED_IMAGE"] and not is_trainer_process:
        Path(os.environ["STALL_MARKER_PATH"]).touch()
        threading.Event().wait()
    return _render_image(name)


def get_config():
    # Import this file as a module, so that loader processes can unpickle `render_or_block`.
    from tests.support import quick_config, stalling_config

    synthetic.render_synthetic_image = stalling_config.render_or_block
    stalling_config.is_trainer_process = True
    config = quick_config.get_config()
    config.data.workers = 2
    return config
