"""The selection of the compute dtype."""

import jax.numpy as jnp
import numpy as np
import pytest

from mivolo_jax.runtime import resolve_dtype


@pytest.mark.parametrize("dtype", ["float64", np.float64, jnp.float64, np.dtype("float64")])
def test_every_form_of_float64_resolves_to_float64(dtype):
    assert resolve_dtype(dtype) is jnp.float64


def test_default_dtype_on_cpu_is_float32():
    assert resolve_dtype(None) is resolve_dtype("") is jnp.float32
