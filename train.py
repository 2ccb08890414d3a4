"""Train a model. This script is equivalent to the command `mivolo train`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch("train")
