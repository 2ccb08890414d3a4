"""Converts logits to years and probabilities, either in NumPy or in a traced JAX function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mivolo_jax.spec import Spec, Target


def _softmax(logits: Any, xp: Any) -> Any:
    exponentials = xp.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def decode_logits(spec: Spec, logits: Any, xp: Any = np) -> dict[str, Any]:
    """Decode every output of a model.

    Args:
        spec: The model's description, which defines its outputs.
        logits: The module's output, [n, logit_count].
        xp: The array namespace, `numpy` or `jax.numpy`.

    Returns:
        The result of `decode_target` for each output, by name. "age" is in years.
    """
    predictions = {
        target.name: decode_target(target, logits[:, columns], xp)
        for target, columns in spec.output_slices
    }
    if spec.task == "age":  # gender comes first in the logits, but reports list age first
        return {"age": predictions.pop("age"), **predictions}
    return predictions


def decode_with_intervals(
    spec: Spec, logits: Any, inputs: Sequence[Any], xp: Any = np
) -> dict[str, Any]:
    """Decode every output, and add "age_interval" [n, 2], in years, for a calibrated model.

    Args:
        spec: The model's description, which defines its outputs.
        logits: The module's output, [n, logit_count].
        inputs: One uint8 batch [n, size, size, 3] per input name in `spec.views`. A missing crop is
            all zeros.
        xp: The array namespace, `numpy` or `jax.numpy`.

    Returns:
        The result of `decode_logits`, plus the intervals. An interval is NaN if its row has a
        combination of inputs that was not calibrated.
    """
    predictions = decode_logits(spec, logits, xp)
    if spec.calibration:
        present = {
            view: crops.max((1, 2, 3)) > 0 for view, crops in zip(spec.views, inputs, strict=True)
        }
        ages = predictions["age"]
        predictions["age_interval"] = spec.calibration.compute_intervals(ages, present)
    return predictions


def decode_target(target: Target, logits: Any, xp: Any = np) -> Any:
    """Decode one output.

    Args:
        target: The definition of the output.
        logits: The output's columns of the logits, [n, target.logit_count].
        xp: The array namespace, `numpy` or `jax.numpy`.

    Returns:
        For regression, values [n] in the unit of the labels. Otherwise, probabilities
        [n, class_count].
    """
    if target.kind == "scores":  # the module's outputs are already probabilities
        return xp.concatenate([1 - logits, logits], -1) if target.logit_count == 1 else logits
    if target.kind == "classes":
        return _softmax(logits, xp)
    if target.kind == "labels":  # multi-label classification
        return (1 + xp.tanh(logits / 2)) / 2  # the sigmoid, in a form that cannot overflow
    values = logits[:, 0] * target.scale + target.offset
    return values if target.floor is None else xp.maximum(values, target.floor)


def get_class_names(spec: Spec) -> dict[str, tuple[str, ...]]:
    """Return the class names, in column order, of each output of `spec` that has classes."""
    return {target.name: target.classes for target in spec.outputs if target.classes}
