"""Small models and tuning tables for the tests of fused operations.

A tuning table's entries are {operation key: {batch size as a string: implementation name}}.
"""

import contextlib
import dataclasses
from unittest import mock

import jax.numpy as jnp

from mivolo_jax.inference.implementation import list_operation_calls
from mivolo_jax.models.fused import dispatch
from mivolo_jax.models.fused.choices import XLA
from tests.support.small_models import make_volo_spec

# A non-default implementation that needs no Triton: space-to-depth on 2x2 cells, then convolution.
XLA_SPACE_TO_DEPTH = "xla space-to-depth"


def make_triton_compatible_spec():
    """Return a MiVOLO spec with the smallest widths that every Triton kernel supports."""
    spec = make_volo_spec()
    architecture = dataclasses.replace(spec.architecture, stem_width=16, stages=(1,))
    return dataclasses.replace(spec, architecture=architecture)


def make_table_entries(spec, is_training=False, stem_implementation=XLA_SPACE_TO_DEPTH):
    """Return table entries that need no Triton.

    The first convolution uses `stem_implementation`, and every other operation uses "xla".
    """
    return {
        call.key: {"1": stem_implementation if call.operation.name == "pixel_convolution" else XLA}
        for call in list_operation_calls(spec, jnp.float32, 1, is_training)
    }


@contextlib.contextmanager
def record_implementations():
    """Yield a set that collects the (operation, implementation) pair of each traced operation."""
    implementations, select_implementation_name = (
        set(),
        dispatch.OperationCall.select_implementation_name,
    )

    def select_and_record(call, choices):
        name = select_implementation_name(call, choices)
        implementations.add((call.operation.name, name))
        return name

    with mock.patch.object(dispatch.OperationCall, "select_implementation_name", select_and_record):
        yield implementations


def get_triton_operations(implementations):
    """Return the operations in a `record_implementations` set that used a Triton kernel."""
    return {operation for operation, name in implementations if name.startswith("triton")}
