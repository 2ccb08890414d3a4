"""Checking that a run resumes on the images that it started with.

`Dataset.fingerprint` covers image names, labels and boxes, but not the content of the images.
`TrainingDigests.images` has a digest (hash) of each training record's image. `inherited_images` has
the digests of images from earlier training, such as that of the model `config.model.init`.
"""

import math

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.data.digests import compute_image_digests
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.training_digests import (
    TRAINING_DIGESTS_FILE,
    TrainingDigests,
    list_record_image_names,
    read_training_digests,
)
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.training.distillation.teacher_cache import CACHE_FILE, TeacherTargets

_SAMPLE_SIZE = 256  # the maximum number of images to compare, unless all must be checked


def check_training_images(
    config: ConfigDict, run_directory: PathLike, dataset: Dataset, is_resuming: bool
) -> TrainingDigests | None:
    """Compare the training images with the digests in the run directory. Only host 0 calls this.

    A few files may change, because the user may repair corrupt ones during a run. On resume, a
    change is an error if:

    - more than half of the compared images have changed;
    - a changed image was passed in memory, not as a file; or
    - the distillation teacher's cached targets were computed from a changed image.

    A run that restarts from step 0 raises no error, and deletes a stale teacher cache.

    Args:
        config: The run's config.
        run_directory: A local or remote directory, whose lock is held.
        dataset: The training set.
        is_resuming: Whether the run resumes from a trained checkpoint.

    Returns:
        The digests to write to `run_directory`, or None if there is nothing to write.

    Raises:
        UserError: If `is_resuming`, and the images are not those of the run.
    """
    directory = resolve_path(run_directory)
    has_teacher = bool(config.distill.teacher)
    should_check_all_images = has_teacher or bool(dataset.image_digests)
    # A classifier's data set can be too large to read before the first step.
    if not dataset.has_record_list or (config.task == "classes" and not should_check_all_images):
        if not is_resuming:
            (directory / TRAINING_DIGESTS_FILE).unlink(missing_ok=True)
        return None

    stored_digests = TrainingDigests.read(directory)
    if stored_digests is None or len(stored_digests.images) != len(dataset):
        return TrainingDigests.from_dataset(dataset, _read_inherited_digests(config, is_resuming))
    image_names = list_record_image_names(dataset.records)
    if not is_resuming:
        current_digests = TrainingDigests.from_dataset(
            dataset, _read_inherited_digests(config, is_resuming)
        )
        changed_indices = np.flatnonzero(current_digests.images != stored_digests.images)
        if has_teacher and _is_teacher_cache_stale(directory, changed_indices):
            (directory / CACHE_FILE).unlink()
        return current_digests

    stride = 1 if should_check_all_images else math.ceil(len(image_names) / _SAMPLE_SIZE)
    digests = compute_image_digests(dataset, image_names[::stride])
    changed_indices = np.flatnonzero(digests != stored_digests.images[::stride]) * stride
    if not len(changed_indices):
        return None
    problem = (
        f"{run_directory} contains a run that was trained on different images: "
        f"{len(changed_indices):,} of the {len(digests):,} that were compared have changed, such "
        f"as {image_names[changed_indices[0]]}."
    )
    has_changed_in_memory_image = any(
        image_names[index] in dataset.image_digests for index in changed_indices
    )
    if has_changed_in_memory_image or len(changed_indices) > len(digests) / 2:
        raise UserError(f"{problem} Choose a new run directory, or restore the images to resume.")
    if has_teacher and _is_teacher_cache_stale(directory, changed_indices):
        raise UserError(
            f"{problem} Restore them, or delete {directory / CACHE_FILE} to compute the teacher's "
            "targets again."
        )
    updated_digests = stored_digests.images.copy()
    updated_digests[::stride] = digests
    # The model was also trained on the replaced images, so their digests are retained.
    inherited_digests = np.union1d(
        stored_digests.inherited_images, stored_digests.images[changed_indices]
    )
    return TrainingDigests(updated_digests, inherited_digests, stored_digests.subjects)


def _read_inherited_digests(config: ConfigDict, is_resuming: bool) -> TrainingDigests | None:
    """Return the training digests of `config.model.init`, or None if there are none.

    If `is_resuming`, the result is None, because that model may no longer exist.
    """
    return (
        read_training_digests(config.model.init) if config.model.init and not is_resuming else None
    )


def _is_teacher_cache_stale(directory: epath.Path, changed_indices: np.ndarray) -> bool:
    """Return whether the cache has targets for any record in the sorted `changed_indices`."""
    path = directory / CACHE_FILE
    if not (len(changed_indices) and path.exists()):
        return False
    return bool(changed_indices[0] < TeacherTargets.read_file(path).record_count)
