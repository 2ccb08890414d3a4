"""Matching the class names of a data set to the outputs of a classifier."""

import re
from collections.abc import Sequence

from mivolo_jax.data.identifiers import normalize_name
from mivolo_jax.data.records import Dataset
from mivolo_jax.errors import UserError

_WORDNET_ID_PATTERN = re.compile(r"n\d{8}")
_INDEX_PATTERN = re.compile(r"(\d{1,9})(?:\.0)?")


def match_class_names(
    dataset: Dataset, model_classes: Sequence[str], output_count: int
) -> dict[str, int]:
    """Return the output index of each class name.

    Classes are matched by name. If the model has no class names, classes that are integers are
    used as output indices, and other classes are assigned to the outputs in sorted order, provided
    that this order is unambiguous. WordNet ids (ImageNet's directory names) are always assigned in
    sorted order, because published models do not use them as class names.

    Args:
        dataset: The data set.
        model_classes: The names of the model's outputs, or () if it has none.
        output_count: The number of outputs.

    Raises:
        UserError: The classes cannot be matched.
    """
    class_names = dataset.classes
    index_by_name = {name: index for index, name in enumerate(model_classes)}
    index_by_normalized_name = {
        normalize_name(name): index for name, index in index_by_name.items()
    }
    unknown_names = [
        name for name in class_names if normalize_name(name) not in index_by_normalized_name
    ]
    if class_names and not unknown_names:
        matches = {name: index_by_normalized_name[normalize_name(name)] for name in class_names}
        return matches | index_by_name

    # The transformers library names the outputs LABEL_0, LABEL_1, ... if they have no class names.
    has_unnamed_outputs = all(name == f"LABEL_{index}" for index, name in enumerate(model_classes))
    if has_unnamed_outputs and (parsed_indices := _parse_indices(class_names, output_count)):
        return parsed_indices
    are_wordnet_ids = all(map(_WORDNET_ID_PATTERN.fullmatch, class_names))
    if len(class_names) == output_count and (not model_classes or are_wordnet_ids):
        return {name: index for index, name in enumerate(_order_class_names(dataset))}
    message = (
        f"The data set's {len(class_names)} classes do not match the model's {output_count} outputs"
    )
    if unknown_names:
        message += f": the model has no class {unknown_names[0]!r}"
    raise UserError(f"{message}.")


def _parse_indices(names: Sequence[str], output_count: int) -> dict[str, int]:
    """Parse each of `names` as an output index. Return {} if any is not a valid index."""
    indices = {name: int(match[1]) for name in names if (match := _INDEX_PATTERN.fullmatch(name))}
    distinct_indices = set(indices.values())
    if len(distinct_indices) < len(names) or not distinct_indices:
        return {}
    if distinct_indices == set(range(1, output_count + 1)):  # the classes count from 1
        return {name: index - 1 for name, index in indices.items()}
    # Without a class 0, a subset of the classes could count from either 0 or 1.
    return indices if min(distinct_indices) == 0 and max(distinct_indices) < output_count else {}


def _order_class_names(dataset: Dataset) -> Sequence[str]:
    if dataset.name.startswith("tfds:"):  # the TFDS metadata defines the order
        return dataset.classes
    lexicographic_order = sorted(dataset.classes)
    natural_order = sorted(lexicographic_order, key=_get_natural_sort_key)
    for torchvision_name, timm_name in zip(lexicographic_order, natural_order, strict=True):
        if torchvision_name != timm_name:
            raise UserError(
                "The model has no class names, and the order of the data set's classes is "
                f"ambiguous: torchvision sorts {torchvision_name!r} before {timm_name!r}, and timm "
                "does the reverse. Name each class after the index of its output, from 0 to "
                f"{len(lexicographic_order) - 1}."
            )
    return lexicographic_order


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that ignores letter case, and compares runs of digits by their value."""
    parts = re.split(r"(\d+)", name.lower())  # the digits are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
