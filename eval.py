"""Launcher script, equivalent to `mivolo eval`."""

from mivolo_jax.cli import launch

if __name__ == "__main__":
    launch("eval")
