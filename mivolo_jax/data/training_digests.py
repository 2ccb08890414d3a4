"""Recording the images and subjects (people) of a training set, to detect them in test data.

Both are stored as digests, which are 64-bit hashes. See `digests.py`.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from etils import epath

from mivolo_jax.checkpoint.paths import read_arrays, write_arrays
from mivolo_jax.checkpoint.runs import CHECKPOINTS_DIRECTORY, find_checkpoint
from mivolo_jax.data.digests import UNREADABLE_DIGEST, compute_digest, compute_image_digests
from mivolo_jax.data.hold_out import hold_out_subjects
from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.splits import TRAINING_SPLITS
from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, read_json

RUN_FILE = "run.json"
TRAINING_DIGESTS_FILE = "training_rows.npz"


@dataclass(frozen=True)
class TrainingDigests:
    """The content of a run's training_rows.npz. Each field is a uint64 array of digests.

    Attributes:
        images: The image of each training record, in order, from `compute_image_digests`.
        inherited_images: The distinct images of the runs that this run was initialized from.
        subjects: The distinct subjects of this run and of the runs that it was initialized from.
    """

    images: np.ndarray
    inherited_images: np.ndarray
    subjects: np.ndarray

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, inherited_digests: "TrainingDigests | None" = None
    ) -> Self:
        """Read every image of the training set `dataset`, and add `inherited_digests`."""
        images = compute_image_digests(dataset, list_record_image_names(dataset.records))
        records_with_subject = (record for record in dataset.records if record.subject)
        subjects = np.unique(_compute_subject_digests(records_with_subject))
        if inherited_digests is None:
            return cls(images, inherited_images=np.empty(0, np.uint64), subjects=subjects)
        return cls(
            images, inherited_digests.all_images, np.union1d(subjects, inherited_digests.subjects)
        )

    @classmethod
    def read(cls, run_directory: epath.Path) -> Self | None:
        """Return the digests that are stored in `run_directory`, or None if it has no such file."""
        path = run_directory / TRAINING_DIGESTS_FILE
        if not path.exists():
            return None
        hint = "Delete it, and repeat the training command to write it again."
        arrays = read_arrays(path, hint)
        if arrays.keys() != {field.name for field in fields(cls)}:
            raise UserError(f"{path} does not contain the digests of training rows. {hint}")
        return cls(**arrays)

    def write(self, run_directory: epath.Path) -> None:
        """Store the digests in `run_directory`, atomically."""
        write_arrays(run_directory / TRAINING_DIGESTS_FILE, vars(self))

    @property
    def all_images(self) -> np.ndarray:
        """The distinct readable images among `images` and `inherited_images`."""
        digests = np.union1d(self.images, self.inherited_images)
        return digests[digests != UNREADABLE_DIGEST]


class TrainingOverlap(NamedTuple):
    """The records of a data set that a model is known to have been trained on.

    Attributes:
        same_image_records: The records whose image is a training image.
        same_subject_records: The other records whose subject is also a training subject.
    """

    same_image_records: list[Record]
    same_subject_records: list[Record]


def list_record_image_names(records: Iterable[Record]) -> list[str]:
    """Return `image` for each of `records`, or `thermal` if `image` is empty."""
    return [record.files[0] for record in records]


def find_training_overlap(model_source: PathLike, dataset: Dataset) -> TrainingOverlap:
    """Find the records of `dataset` that a model was trained on.

    Args:
        model_source: The model, as for `mj.load`. Training rows are known only for a checkpoint
            in a run directory.
        dataset: An in-memory data set.
    """
    training_digests = read_training_digests(model_source)
    if training_digests is None:
        return TrainingOverlap([], [])
    records = dataset.records
    has_training_image = np.zeros(len(records), bool)
    # A run hashes either the file bytes or the decoded pixels, of the visible or the thermal image.
    visible_or_thermal_names = tuple(list_record_image_names(records))
    thermal_or_visible_names = tuple(record.thermal or record.image for record in records)
    for names in {visible_or_thermal_names, thermal_or_visible_names}:
        for decode in (False, True):
            digests = compute_image_digests(dataset, names, decode)
            has_training_image |= np.isin(digests, training_digests.all_images)
    has_training_subject = np.isin(_compute_subject_digests(records), training_digests.subjects)
    return TrainingOverlap(
        same_image_records=list(itertools.compress(records, has_training_image)),
        same_subject_records=list(
            itertools.compress(records, has_training_subject & ~has_training_image)
        ),
    )


def read_training_digests(model_source: PathLike) -> TrainingDigests | None:
    """Return the training rows of the model `model_source`, or None if they are unknown."""
    # "starter" is the pretrained model that ships in the package, without a run directory.
    checkpoint = None if model_source == "starter" else find_checkpoint(model_source)
    if checkpoint is None or checkpoint.parent.name != CHECKPOINTS_DIRECTORY:
        return None
    run_directory = checkpoint.parent.parent
    rows = TrainingDigests.read(run_directory)
    if rows is None and (run_directory / RUN_FILE).exists():
        settings = read_json(run_directory / RUN_FILE).get("config", {})
        # Classifiers are excluded: they predict no ages, and hashing their training set can take
        # longer than fine-tuning the model.
        if settings.get("task") != "classes" and (dataset := _recover_training_set(settings)):
            return TrainingDigests.from_dataset(dataset)
    return rows


def _recover_training_set(settings: Mapping[str, Any]) -> Dataset | None:
    """Read the training set of a run from before release 0.3.0, which has no training_rows.npz.

    `settings` is the run's flattened config. Returns None if the data has moved or changed.
    """
    try:
        dataset = read_dataset(
            settings["data.name"],
            settings["data.path"],
            settings["data.annotations"],
            settings["data.split"],
            preferred_splits=TRAINING_SPLITS,
            allow_missing=True,
            gender_codes=GenderCodes(settings.get("data.male", 0), settings.get("data.female")),
            keep_unlabelled=bool(settings.get("distill.teacher")),
        )
        candidates = [dataset]
        if settings["data.val_share"] and dataset.has_record_list:
            candidates.append(hold_out_subjects(dataset, settings["data.val_share"])[0])
        fingerprint = settings["data.fingerprint"]
    except (KeyError, UserError):
        return None
    for candidate in candidates:
        if fingerprint.startswith(candidate.fingerprint):
            return candidate
    return None


def _compute_subject_digests(records: Iterable[Record]) -> np.ndarray:
    keys = (record.subject_key.encode(errors="backslashreplace") for record in records)
    return np.fromiter(map(compute_digest, keys), np.uint64)
