"""Compares arrays and pytrees."""

import jax
import numpy as np


def compute_relative_error(actual, expected):
    """Return the L2 norm of `actual - expected`, divided by that of `expected`."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_tree(actual, expected):
    """Assert that the pytrees `actual` and `expected` have equal structures, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaf_pairs:
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)
