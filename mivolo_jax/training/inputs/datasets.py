"""Reading a run's training and validation sets, and checking that they are disjoint and usable."""

import dataclasses
import logging
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mivolo_jax.data import spectra
from mivolo_jax.data.examples import ExampleTransform
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.user_records import as_dataset, check_single_split
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.traits import is_classification_column, make_label_predicate
from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.spec import Spec
from mivolo_jax.training.config import get_target_columns, parse_optional_list
from mivolo_jax.training.inputs.overlap import check_disjoint

log = logging.getLogger(__name__)

_MAX_SAMPLED_RECORD_COUNT = 1000


def read_datasets(
    config: ConfigDict,
    training_records: Any = None,
    validation_records: Any = None,
    stored_fingerprint: str | None = None,
) -> tuple[Dataset, Dataset | None]:
    """Read the data sets that `config.data` describes.

    Args:
        config: The run's config.
        training_records: The `data` argument of `train`, which replaces the configured set.
        validation_records: The `validation` argument of `train`, which replaces the configured set.
        stored_fingerprint: The fingerprint of the training set of the run to resume, or None.

    Returns:
        The training set, and the validation set or None. The sources of the validation set, in
        order of precedence, are `validation_records`; `val_split` or `val_annotations`; and
        `val_share`, the fraction of the training set to hold out.
    """
    data_config = config.data
    if training_records is None and not data_config.path and data_config.name != "synthetic":
        raise UserError(
            f"config.data.path is empty. Set it to the directory of the {data_config.name} data "
            "set."
        )
    if data_config.path and data_config.name == "synthetic":
        log.warning(
            "config.data.name is 'synthetic', so training uses generated images and ignores "
            "config.data.path=%s",
            data_config.path,
        )

    if training_records is None:
        keep_unlabelled = bool(config.distill.teacher and config.distill.unlabelled)
        training_set = _read_split(
            config,
            data_config.annotations,
            data_config.split,
            splits.TRAINING_SPLITS,
            keep_unlabelled,
        )
    else:
        training_set = _convert_user_records(config, training_records, "data")
        check_single_split(training_set)

    if validation_records is not None:
        validation_set = _convert_user_records(config, validation_records, "validation")
        check_disjoint(training_set, validation_set)
        return training_set, validation_set
    if data_config.val_split or data_config.val_annotations:
        annotations = data_config.val_annotations or data_config.annotations
        validation_set = _read_split(config, annotations, data_config.val_split, ("val", "test"))
        check_disjoint(training_set, validation_set)
        return training_set, validation_set
    if data_config.val_share:
        return _hold_out_validation_set(config, training_set, stored_fingerprint)
    return training_set, None


def _convert_user_records(config: ConfigDict, records: Any, argument_name: str) -> Dataset:
    gender_codes = GenderCodes(config.data.male, config.data.female)
    dataset = as_dataset(records, gender_codes, argument_name)
    dataset = dataclasses.replace(
        dataset, missing_values=parse_optional_list(config.data.missing_values)
    )
    # Of each pair of visible and thermal images, keep the one in the requested spectrum.
    return spectra.select_spectrum(dataset, spec=None, requested_spectrum=config.data.spectrum)


def _read_split(
    config: ConfigDict,
    annotations: str,
    split: str,
    preferred_splits: tuple[str, ...],
    keep_unlabelled: bool = False,
) -> Dataset:
    data_config = config.data
    dataset = read_dataset(
        data_config.name,
        data_config.path,
        annotations,
        split,
        preferred_splits=preferred_splits,
        allow_missing=data_config.allow_missing,
        gender_codes=GenderCodes(data_config.male, data_config.female),
        traits=get_target_columns(config),
        keep_unlabelled=keep_unlabelled,
        missing_values=parse_optional_list(data_config.missing_values),
    )
    if not len(dataset):
        raise UserError(
            f"None of the annotated images exists in config.data.path={data_config.path}. Set it "
            "to the directory that the image paths are relative to."
        )
    return spectra.select_spectrum(dataset, spec=None, requested_spectrum=data_config.spectrum)


def _hold_out_validation_set(
    config: ConfigDict, dataset: Dataset, stored_fingerprint: str | None
) -> tuple[Dataset, Dataset]:
    fraction = config.data.val_share
    if not dataset.has_record_list:
        raise UserError(
            f"config.data.val_share={fraction} is not supported for a TFDS data set. Set it to 0, "
            "and set config.data.val_split."
        )
    target_columns = get_target_columns(config)
    label_columns = ["label"] if config.task == "classes" else []
    # Before release 0.3.0, the hold-out could take every row of a class. If that method reproduces
    # the stored fingerprint, the run resumes on its original split.
    if stored_fingerprint:
        training_set, validation_set = hold_out_subjects(
            dataset, fraction, label_columns, keep_every_class=False
        )
        if training_set.compute_fingerprint(target_columns) == stored_fingerprint:
            return training_set, validation_set

    class_columns = [
        name for name in target_columns if is_classification_column(dataset.records, name)
    ]
    training_set, validation_set = hold_out_subjects(
        dataset, fraction, class_columns if target_columns else label_columns
    )
    has_label = make_label_predicate(dataset.records, target_columns, dataset.missing_values)
    if config.distill.teacher and not any(map(has_label, validation_set.records)):
        raise UserError(
            f"The rows that config.data.val_share={fraction} holds out have no labels to validate "
            "on. Set it to 0, or set config.data.val_annotations to a file of labelled rows."
        )
    return training_set, validation_set


def check_has_usable_sample(
    dataset: Dataset, make_example: ExampleTransform, spec: Spec, needs_labels: bool
) -> None:
    """Raise `UserError` if no record in a random sample contributes to the loss.

    Records without a crop or a label are masked, so such a run would silently have a loss of 0.

    Args:
        dataset: The data set to check.
        make_example: Converts a record to arrays.
        spec: The model, whose outputs determine the labels.
        needs_labels: Whether a usable record needs a label as well as a crop.
    """
    padding_example = make_example.make_padding_example()
    example_keys = [target.label_key for target in spec.outputs] if needs_labels else ["present"]
    failure_reason = "none has both a usable crop and a label for this task"
    sampled_indices = np.random.default_rng(0).permutation(len(dataset))[:_MAX_SAMPLED_RECORD_COUNT]
    for index in sampled_indices:
        try:
            example = make_example(dataset.records[int(index)], dataset.read_image, rng=None)
        except UnreadableImage as error:
            failure_reason = str(error).rstrip(".")
            continue
        # An unusable record has the same values as a padding example.
        for key in example_keys:
            if not np.array_equal(example[key], padding_example[key], equal_nan=True):
                return
    raise UserError(
        f"No sample of {', '.join(dataset.sources) or 'the data'} can be used: {failure_reason}. "
        "Check that the box coordinates are in pixels of these images."
    )
