"""Splitting off a validation set, so that no subject is in both sets.

A *subject* is a person who can appear in several images. A *group* is the set of records that must
stay together: those of one subject or, if the subject is unknown, those of one image.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from mivolo_jax.data.csv.csv_table import is_missing
from mivolo_jax.data.identifiers import fold_identifier
from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.data.traits import LABEL_COLUMNS, get_column_text
from mivolo_jax.errors import UserError


def hold_out_subjects(
    dataset: Dataset,
    fraction: float,
    class_columns: Sequence[str] = (),
    *,
    subject_column: str | None = None,
    label_is_subject: bool = False,
    keep_every_class: bool = True,
) -> tuple[Dataset, Dataset]:
    """Split `dataset` deterministically, by subject, or by image for records without a subject.

    Args:
        dataset: An in-memory data set.
        fraction: The fraction of subjects to hold out, between 0 and 1. At least one is held out.
        class_columns: The columns whose classes the model predicts. If one of these columns has
            a separate class for each subject, the split is by image.
        subject_column: The column that identifies the subject, in place of `Record.subject`.
        label_is_subject: Whether `Record.label` identifies the subject where `Record.subject` is
            empty, provided that the model does not predict the label.
        keep_every_class: Whether to keep a subject in the training set if holding it out would
            leave a class without training rows. False reproduces the split of releases before
            0.3.0.

    Returns:
        The training set and the held-out set.

    Raises:
        UserError: No subject can be held out.
    """
    label_is_subject = label_is_subject and set(class_columns).isdisjoint(LABEL_COLUMNS)

    def get_subject(record: Record) -> str:
        if subject_column:
            text = get_column_text(record, subject_column)
            return "" if is_missing(text) else text
        return record.subject or (record.label if label_is_subject else "")

    subjects = list(map(get_subject, dataset.records))
    classes_by_column = {
        column: [_get_class_name(record, column) for record in dataset.records]
        for column in class_columns
    }
    # A model that predicts the subject needs every subject in both sets. The gender does not count,
    # although it matches the subjects one to one in a data set of one man and one woman.
    if any(
        column != "gender" and _are_one_to_one(subjects, classes)
        for column, classes in classes_by_column.items()
    ):
        subjects = [""] * len(subjects)
    group_names = _get_group_names(dataset, subjects)

    classes_by_group: dict[str, set[tuple[str, str]]] = {group: set() for group in group_names}
    if keep_every_class:
        for column, classes in classes_by_column.items():
            for group, class_name in zip(group_names, classes, strict=True):
                if class_name:
                    classes_by_group[group].add((column, class_name))
    held_out_groups = _select_groups(classes_by_group, fraction)
    is_held_out = np.array([group in held_out_groups for group in group_names])
    training_set, held_out_set = (
        dataclasses.replace(dataset, records=list(itertools.compress(dataset.records, mask)))
        for mask in (~is_held_out, is_held_out)
    )
    return training_set, held_out_set


def _get_class_name(record: Record, column: str) -> str:
    """Return the class in `column`, lowercase unless it is the case-sensitive `Record.label`."""
    text = get_column_text(record, column)
    return text if column in LABEL_COLUMNS else text.lower()


def _are_one_to_one(subjects: Sequence[str], classes: Sequence[str]) -> bool:
    """Return whether each subject has exactly one class, and each class exactly one subject."""
    pairs = {
        (fold_identifier(subject), class_name)
        for subject, class_name in zip(subjects, classes, strict=True)
        if subject and class_name
    }
    subject_count = len({subject for subject, _ in pairs})
    class_count = len({class_name for _, class_name in pairs})
    return bool(pairs) and len(pairs) == subject_count == class_count


def _get_group_names(dataset: Dataset, subjects: Sequence[str]) -> list[str]:
    """Return the group name of each record: its subject, or its image name if it has no subject.

    Equivalent names, and in-memory images with equal pixels, all get the name that occurs first.
    """
    first_name_by_key: dict[str | int, str] = {}
    group_names = []
    for record, subject in zip(dataset.records, subjects, strict=True):
        name = subject or record.files[0]
        digest = None if subject else dataset.image_digests.get(name)
        key = digest or fold_identifier(name)
        group_names.append(first_name_by_key.setdefault(key, name))
    return group_names


def _select_groups(classes_by_group: dict[str, set[tuple[str, str]]], fraction: float) -> set[str]:
    """Select `fraction` of the groups with a fixed seed, but never the last group of a class.

    `classes_by_group` maps each group name to the (column, class name) pairs of its records.
    """
    groups = sorted(classes_by_group)
    held_out_count = max(1, round(fraction * len(groups)))
    if held_out_count >= len(groups):
        raise UserError(
            f"Holding out {fraction:.0%} of {len(groups)} distinct images or subjects leaves none "
            "for training. Use a smaller fraction or more data."
        )
    group_count_by_class = collections.Counter(
        itertools.chain.from_iterable(classes_by_group.values())
    )
    held_out_groups: set[str] = set()
    for index in np.random.RandomState(0).permutation(len(groups)):
        classes = classes_by_group[groups[index]]
        if all(group_count_by_class[class_key] > 1 for class_key in classes):
            group_count_by_class.subtract(classes)
            held_out_groups.add(groups[index])
            if len(held_out_groups) == held_out_count:
                break
    if not held_out_groups:
        raise UserError(
            f"None of the {len(groups)} images or subjects can be held out, because each is the "
            "only example of a class. Add examples, or set the fraction to 0 (--val-share in "
            "`mivolo heads`, config.data.val_share in training)."
        )
    return held_out_groups
