"""The mixed-precision policy.

`dtype`, the compute dtype, is the type in which matrices are multiplied. Everything else
(residuals, norms, softmax, heads) is computed in the accumulation dtype.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

DType = Any


def get_accumulation_dtype(dtype: DType) -> DType:
    """Return float64 if the compute dtype `dtype` is float64, and float32 otherwise."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def get_matmul_precision(dtype: DType) -> lax.Precision | None:
    """Return the `precision` argument for a matmul or convolution with operands in `dtype`."""
    # At the default precision, accelerators round float32 operands to TF32 or bfloat16.
    return None if dtype == jnp.bfloat16 else lax.Precision.HIGHEST
