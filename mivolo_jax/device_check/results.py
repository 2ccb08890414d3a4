"""The result of one device check, with its error metric and tolerances."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mivolo_jax.numerics.comparison import compute_relative_error

# Tolerances by compute dtype, on the relative L2 error of any output or any parameter's gradient.
OUTPUT_TOLERANCES = {"float32": 5e-5, "bfloat16": 3e-2}
GRADIENT_TOLERANCES = {"float32": 2e-2, "bfloat16": 0.4}

_MAX_DETAIL_LENGTH = 500


class CheckResult(NamedTuple):
    """One row of the report.

    Attributes:
        name: The row's title.
        error: The relative L2 error; infinity if the check raised an exception or produced NaN.
        tolerance: The largest `error` that passes.
        detail: The path of the tensor with the largest error, or the exception's message.
    """

    name: str
    error: float
    tolerance: float
    detail: str = ""

    @property
    def passed(self) -> bool:
        """Whether `error` is at most `tolerance`."""
        return self.error <= self.tolerance

    @classmethod
    def from_exception(cls, name: str, exception: Exception) -> "CheckResult":
        """Return a failed result for the check `name`, with `exception` as a one-line detail."""
        message = " ".join(str(exception).split())[:_MAX_DETAIL_LENGTH]
        return cls(name, np.inf, 0.0, f"{type(exception).__name__}: {message}")


def compare_trees(name: str, actual: Any, expected: Any, tolerance: float) -> CheckResult:
    """Compare two pytrees of arrays leaf by leaf.

    Args:
        name: The check's title.
        actual: The tree under test.
        expected: The reference tree, with the same structure and shapes.
        tolerance: The largest relative L2 error that passes.

    Returns:
        The largest relative L2 error of any leaf, with that leaf's path as the detail.
    """
    expected_leaves = jax.tree.leaves(expected)
    # Some gradients are zero except for rounding, so their relative error is meaningless. Their
    # error is divided by `min_norm` instead of by their norm.
    min_norm = 1e-3 * max(float(np.linalg.norm(leaf)) for leaf in expected_leaves)
    errors = {}
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), expected_leaves, strict=True
    ):
        error = compute_relative_error(
            np.asarray(actual_leaf, float), np.asarray(expected_leaf, float), min_norm
        )
        leaf_name = jax.tree_util.keystr(path, simple=True, separator="/")
        errors[leaf_name] = np.inf if np.isnan(error) else error
    worst_leaf_name = max(errors, key=lambda leaf_name: errors[leaf_name])
    return CheckResult(name, errors[worst_leaf_name], tolerance, worst_leaf_name)


def select_worst_results(results: list[CheckResult]) -> list[CheckResult]:
    """Reduce `results` to the largest error per name, in order of first occurrence."""
    worst_results: dict[str, CheckResult] = {}
    for result in results:
        if result.name not in worst_results or result.error > worst_results[result.name].error:
            worst_results[result.name] = result
    return list(worst_results.values())
