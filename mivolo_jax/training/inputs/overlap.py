"""Checking that a validation set shares no row with the training set."""

import os
from collections.abc import Sequence

from mivolo_jax.data.digests import UNREADABLE_DIGEST, compute_image_digests
from mivolo_jax.data.readers.layouts import LAYOUTS
from mivolo_jax.data.readers.user_records import USER_RECORDS_LAYOUT
from mivolo_jax.data.records import Dataset, DirectoryFetcher, Record
from mivolo_jax.data.training_digests import list_record_image_names
from mivolo_jax.errors import UserError

_OVERLAP_HINT = (
    "Use disjoint sets, or set config.data.val_share in place of the validation set (the argument "
    "validation, config.data.val_split or config.data.val_annotations)."
)


def check_disjoint(training_set: Dataset, validation_set: Dataset) -> None:
    """Raise `UserError` if `training_set` and `validation_set` share a person in the same image.

    Files are compared by path, not content, because public benchmarks have a few duplicate images
    in different splits. If either set was passed as Python records and the images are not all
    files, they are compared by their pixels.
    """
    datasets = (training_set, validation_set)
    are_all_files = all(isinstance(dataset.fetch, DirectoryFetcher) for dataset in datasets)
    has_user_records = USER_RECORDS_LAYOUT in (training_set.name, validation_set.name)
    if not (are_all_files or has_user_records) and training_set.split == validation_set.split:
        raise UserError(
            f"The validation set shares rows with the training set: both are the split "
            f"{training_set.split!r}. {_OVERLAP_HINT}"
        )
    if not (
        training_set.has_record_list and validation_set.has_record_list
    ):  # the records are read lazily
        return
    image_ids: list[Sequence[object]]  # for each data set, an identifier of each record's image
    if are_all_files:
        image_ids = [_resolve_paths(dataset) for dataset in datasets]
    elif has_user_records:
        image_ids = [
            compute_image_digests(
                dataset, list_record_image_names(dataset.records), decode=True
            ).tolist()
            for dataset in datasets
        ]
    elif training_set.name in LAYOUTS and training_set.name != "folder":
        # The sets were written by `mivolo prepare`. Their image names are comparable across splits,
        # except in the directory format "folder", where they are relative to the split's directory.
        image_ids = [list_record_image_names(dataset.records) for dataset in datasets]
    else:
        return

    training_image_ids, validation_image_ids = image_ids
    training_records_by_image: dict[object, list[Record]] = {}
    for image_id, record in zip(training_image_ids, training_set.records, strict=True):
        training_records_by_image.setdefault(image_id, []).append(record)
    training_records_by_image.pop(UNREADABLE_DIGEST, None)
    for image_id, record in zip(validation_image_ids, validation_set.records, strict=True):
        for training_record in training_records_by_image.get(image_id, ()):
            if _is_same_person(record, training_record):
                raise UserError(
                    f"The validation set shares rows with the training set, such as "
                    f"{record.files[0]} (in the training set, {training_record.files[0]}). "
                    f"{_OVERLAP_HINT}"
                )


def _resolve_paths(dataset: Dataset) -> list[str]:
    root = getattr(dataset.fetch, "root", "")
    names = list_record_image_names(dataset.records)
    return [os.path.realpath(os.path.join(root, name)) for name in names]


def _is_same_person(first: Record, second: Record) -> bool:
    """Return whether two records of one image share a box, or either has no box."""
    if not (first.face or first.body) or not (second.face or second.body):
        return True
    has_same_face = first.face is not None and first.face == second.face
    return has_same_face or (first.body is not None and first.body == second.body)
