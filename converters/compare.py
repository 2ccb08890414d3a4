"""A script that is equivalent to `mivolo compare`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch("compare")
