"""Entry point of `python -m mivolo_jax`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch()
