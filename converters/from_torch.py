"""A script that is equivalent to `mivolo convert`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch("convert")
