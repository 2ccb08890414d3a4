"""A script that is equivalent to `mivolo export --format torch`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch("export", "--format=torch")
