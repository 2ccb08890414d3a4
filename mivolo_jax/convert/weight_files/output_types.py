"""Reading a model's class names and output types from a timm or transformers config.json."""

import re
from collections.abc import Mapping
from typing import Any

from mivolo_jax.errors import UserError
from mivolo_jax.spec import RESERVED_NAMES, Target, make_class_output

_SINGLE_LABEL = "single_label_classification"
_MULTI_LABEL = "multi_label_classification"
_REGRESSION = "regression"


def parse_labels(config: Mapping[str, Any], output_count: int) -> tuple[str, ...]:
    """Return the class names in `config`, or () unless there are exactly `output_count` of them."""
    names = config.get("label_names") or config.get("id2label") or ()
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return tuple(map(str, names)) if len(names) == output_count else ()


def parse_outputs(
    config: Mapping[str, Any], output_count: int, is_classifier: bool
) -> tuple[Target, ...]:
    """Return the value of `Spec.outputs` for a model's `problem_type`.

    Args:
        config: The contents of a config.json.
        output_count: The number of logits.
        is_classifier: Whether a model with one logit and no `problem_type` is a binary classifier.
            Otherwise it is a regression model.

    Returns:
        One target per regression output, or one for all classes of a classifier. Empty for a model
        with no head.

    Raises:
        UserError: If the `problem_type` is not supported. The message starts with a verb: the
            caller prepends the file's path.
    """
    if not output_count:
        return ()
    labels = parse_labels(config, output_count)
    problem_type = config.get("problem_type")
    if not problem_type and output_count == 1:  # a softmax over one logit would always be 1
        problem_type = _MULTI_LABEL if is_classifier else _REGRESSION
    if problem_type in (None, _SINGLE_LABEL):
        if output_count == 1:
            raise UserError(
                f"has the problem_type {problem_type!r} but only one class. Set it to "
                f"{_MULTI_LABEL} or {_REGRESSION}"
            )
        return (make_class_output(output_count, labels),)
    if problem_type == _MULTI_LABEL:  # the kind "labels" has an independent sigmoid per class
        return (make_class_output(output_count, labels, "labels"),)
    if problem_type != _REGRESSION:
        raise UserError(
            f"has the problem_type {problem_type!r}, which is not supported. Supported types: "
            f"{_SINGLE_LABEL}, {_MULTI_LABEL}, {_REGRESSION}"
        )
    titles = labels or ("",) * output_count
    names = _make_output_names(labels or tuple(map(str, range(output_count))))
    return tuple(Target(name, title=title) for name, title in zip(names, titles, strict=True))


def _make_output_names(labels: tuple[str, ...]) -> list[str]:
    """Convert `labels` to snake_case. A numeric, reserved or repeated name is "output_INDEX"."""
    names = [re.sub(r"\W+", "_", label.strip().lower()) for label in labels]
    reserved_names = (*RESERVED_NAMES, "gender", "gender_probability")
    output_names = []
    for index, name in enumerate(names):
        is_empty_or_numeric = re.fullmatch(r"(output_)?\d*", name)
        needs_generated_name = (
            is_empty_or_numeric or name in reserved_names or names.count(name) > 1
        )
        output_names.append(f"output_{index}" if needs_generated_name else name)
    return output_names
