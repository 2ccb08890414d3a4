"""Trains on eight CPU devices, patched to look like two GPU nodes and then like a TPU v5e-8.

Usage: python -m tests.support.topologies OUTPUT_DIRECTORY TRAIN_OPTIONS...
"""

import sys
from unittest import mock

import jax

from mivolo_jax.cli import main


def patch_device_attributes(**getters):
    """Return a context in which each named attribute of a device is `getter(device)`."""
    properties = {name: property(getter) for name, getter in getters.items()}
    return mock.patch.multiple(jax.Device, create=True, **properties)


def run_training(name):
    """Train in the subdirectory `name` of the output directory."""
    assert main(["train", "--workdir", f"{sys.argv[1]}/{name}", *sys.argv[2:]]) == 0


# JAX gives the GPUs of each node their own `slice_index`.
with patch_device_attributes(slice_index=lambda device: device.id // 4):
    assert {device.slice_index for device in jax.devices()} == {0, 1}
    run_training("two_slices")

with patch_device_attributes(
    device_kind=lambda device: "TPU v5 lite",
    coords=lambda device: (device.id % 2, device.id // 2, 0),
    core_on_chip=lambda device: 0,
):
    # Confirm that the patch takes effect: JAX arranges these TPUs in a ring.
    assert jax.make_mesh((8,), ("x",)).device_ids.tolist() == [0, 1, 2, 3, 7, 6, 5, 4]
    run_training("tpu")
