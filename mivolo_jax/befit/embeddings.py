"""A model's encoder, the embeddings that it computes, and the `.npz` file that stores them.

A BEFiT model has one encoder per spectrum ("visible" or "thermal"), and heads on their embeddings.
"""

import logging
import os
import zlib
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import read_arrays
from mivolo_jax.convert.modules import get_head_paths, is_in_subtree
from mivolo_jax.data.digests import compute_file_digests
from mivolo_jax.data.records import Dataset, DirectoryFetcher
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, write_atomically
from mivolo_jax.spec import BefitArchitecture, Spec

log = logging.getLogger(__name__)

_WHOLE_IMAGE_BOX = (-1, -1, -1, -1)  # the stored box of an image that was embedded without one
_SKIPPED_ROW = -1  # the row index of a face that could not be embedded

# (image path, face box or None, embedding). The embedding is None if there is no usable face.
EmbeddedFace = tuple[str, Sequence[float] | None, np.ndarray | None]


def extract_encoder(weights: Weights, spectrum: str | None = None) -> Weights:
    """Return a model's encoder for one spectrum.

    Args:
        weights: A BEFiT model, or any other model, which is then the encoder for either spectrum.
        spectrum: "visible" or "thermal". By default, the model's first spectrum.
    """
    spec, architecture = weights.spec, weights.spec.architecture
    if not isinstance(architecture, BefitArchitecture):
        return Weights(replace(spec, spectrum=spectrum or spec.spectrum), weights.variables)
    if spectrum not in (None, *architecture.spectra):
        raise UserError(
            f"This model has no {spectrum} encoder. Its spectra are: "
            f"{', '.join(architecture.spectra)}."
        )
    spectrum = spectrum or architecture.spectra[0]
    encoder_spec = Spec(
        architecture.encoder, spec.preprocessing, origin=spec.origin, spectrum=spectrum
    )
    variables = {
        collection: tree[spectrum]
        for collection, tree in weights.variables.items()
        if spectrum in tree
    }
    return Weights(encoder_spec, variables)


def get_backbone_variables(encoder: Weights) -> dict[str, Any]:
    """Return the Flax collections of `encoder` without its output heads."""
    head_paths = get_head_paths(encoder.spec)
    variables = flatten_dict(encoder.variables)
    backbone_variables = {
        (collection, *path): value
        for (collection, *path), value in variables.items()
        if not is_in_subtree(path, head_paths)
    }
    return unflatten_dict(backbone_variables)


def compute_encoder_fingerprint(encoder: Weights) -> str:
    """Return the hexadecimal CRC-32 of the preprocessing and backbone weights of `encoder`.

    The fingerprint is stored with embeddings, to detect those that another encoder computed.
    """
    checksum = zlib.crc32(repr(encoder.spec.preprocessing).encode())
    for leaf in jax.tree.leaves(get_backbone_variables(encoder)):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return f"{checksum:08x}"


@dataclass
class Embeddings:
    """One encoder's embeddings of n faces. The field names are the keys in the `.npz` file.

    Attributes:
        images: The image paths as they were passed, [n].
        paths: The resolved absolute paths, [n].
        boxes: The face boxes (x0, y0, x1, y1) in pixels, [n, 4]. All -1 for a whole image.
        embeddings: The encoder's outputs, [n, channels].
        encoder: The result of `compute_encoder_fingerprint`, as a scalar array.
        digests: The digest of each image file, uint64 [n], by which rows are matched to labels.
            Empty in files from before 0.3.0, which are matched by `paths`.
        detector: The name of the detector that found `boxes`, or "", as a scalar array.
        skipped_images: The paths of m images that have no detected face, or an unusable box.
        skipped_digests: The digests of the skipped images, [m].
        skipped_boxes: The boxes of the skipped images, [m, 4].
    """

    images: np.ndarray
    paths: np.ndarray
    boxes: np.ndarray
    embeddings: np.ndarray
    encoder: np.ndarray
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    detector: np.ndarray = field(default_factory=lambda: np.array(""))
    skipped_images: np.ndarray = field(default_factory=lambda: np.zeros(0, str))
    skipped_digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    skipped_boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), int))

    @classmethod
    def from_files(
        cls, faces: Sequence[EmbeddedFace], encoder: Weights, detector: str = ""
    ) -> Self:
        """Collect the embeddings in `faces`, and compute the digests of their image files.

        Args:
            faces: The embedded faces. If `detector` is set, their order matters: a labelled record
                without a box is later matched to the first face of its image.
            encoder: The encoder that computed the embeddings.
            detector: The name of the detector that found the boxes, or "".
        """
        images = np.array([path for path, _, _ in faces], str)
        digests = compute_file_digests(DirectoryFetcher(""), images.tolist())
        boxes = np.array([_WHOLE_IMAGE_BOX if box is None else box for _, box, _ in faces], int)
        is_embedded = np.array([embedding is not None for _, _, embedding in faces])
        return cls(
            images=images[is_embedded],
            paths=np.array([os.path.realpath(path) for path in images[is_embedded]]),
            boxes=boxes[is_embedded],
            embeddings=np.array([embedding for _, _, embedding in faces if embedding is not None]),
            encoder=np.array(compute_encoder_fingerprint(encoder)),
            digests=digests[is_embedded],
            detector=np.array(detector),
            skipped_images=images[~is_embedded],
            skipped_digests=digests[~is_embedded],
            skipped_boxes=boxes[~is_embedded],
        )

    def save(self, path: PathLike) -> None:
        """Write the `.npz` file at `path`, atomically."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: PathLike) -> "Embeddings":
        """Read the `.npz` file at `path`. Raises `UserError` if it is not an embeddings file."""
        hint = "Create it with `mivolo embed`."
        arrays = read_arrays(Path(path), hint)
        required_keys = [
            dataclass_field.name
            for dataclass_field in fields(cls)
            if dataclass_field.default_factory is MISSING
        ]
        supported_keys = {dataclass_field.name for dataclass_field in fields(cls)}
        if not set(required_keys) <= arrays.keys() <= supported_keys:
            raise UserError(
                f"{path} is not an embeddings file: it has the arrays {list(arrays)}, and "
                f"{required_keys} are expected. {hint}"
            )
        return cls(**arrays)

    def look_up_records(self, dataset: Dataset, image_names: Sequence[str]) -> np.ndarray:
        """Return the embedding of each record's face.

        Args:
            dataset: Provides the face boxes and the image files.
            image_names: Each record's image in the embedded spectrum, or "" if it has none.

        Returns:
            float32 [len(dataset), channels], with NaN where the image name is empty or the
            record has no usable face.

        Raises:
            UserError: If a record's image or box was not embedded.
        """
        row_by_key = self._build_row_index()
        record_indices = [record_index for record_index, name in enumerate(image_names) if name]
        image_keys = self._compute_image_keys(
            dataset, [image_names[record_index] for record_index in record_indices]
        )
        embeddings = np.full((len(dataset), self.embeddings.shape[1]), np.nan, np.float32)
        skipped_count = 0
        for record_index, image_key in zip(record_indices, image_keys, strict=True):
            box = dataset.records[record_index].face or _WHOLE_IMAGE_BOX
            row = row_by_key.get((image_key, box))
            if row is None:
                path = os.path.join(getattr(dataset.fetch, "root", ""), image_names[record_index])
                raise self._make_missing_embedding_error(path, image_key, box)
            if row == _SKIPPED_ROW:
                skipped_count += 1
            else:
                embeddings[record_index] = self.embeddings[row]
        if skipped_count:
            log.warning("Skipped %d of %d rows: no usable face", skipped_count, len(record_indices))
        return embeddings

    @property
    def _stored_image_keys(self) -> list[Any]:
        """The identifier of each row's image: its digest, or its path in files before 0.3.0."""
        return (self.digests if len(self.digests) else self.paths).tolist()

    def _build_row_index(self) -> dict[tuple[Any, tuple[int, ...]], int]:
        """Map each (image key, box) to its row in `embeddings`, or to `_SKIPPED_ROW`."""
        row_by_key: dict[tuple[Any, tuple[int, ...]], int] = {}
        has_detector = str(self.detector) != ""
        embedded_faces = zip(self._stored_image_keys, self.boxes.tolist(), strict=True)
        for row, (image_key, box) in enumerate(embedded_faces):
            row_by_key[image_key, tuple(box)] = row
            if has_detector:  # a record without a box gets the first face of its image
                row_by_key.setdefault((image_key, _WHOLE_IMAGE_BOX), row)
        for image_key, box in zip(
            self.skipped_digests.tolist(), self.skipped_boxes.tolist(), strict=True
        ):
            row_by_key.setdefault((image_key, tuple(box)), _SKIPPED_ROW)
            if has_detector:
                row_by_key.setdefault((image_key, _WHOLE_IMAGE_BOX), _SKIPPED_ROW)
        return row_by_key

    def _compute_image_keys(self, dataset: Dataset, names: Sequence[str]) -> list[Any]:
        if len(self.digests):
            return compute_file_digests(dataset.fetch, names).tolist()
        if not isinstance(dataset.fetch, DirectoryFetcher):
            raise UserError(
                "These embeddings are from a release before 0.3.0 and are matched by file path, "
                "which prepared and TFDS data sets do not have. Run `mivolo embed` again."
            )
        return [os.path.realpath(os.path.join(dataset.fetch.root, name)) for name in names]

    def _make_missing_embedding_error(self, path: str, image_key: Any, box: Any) -> UserError:
        if box != _WHOLE_IMAGE_BOX:
            hint = "with --boxes, since its row has a box"
        elif image_key in self._stored_image_keys:
            hint = "without --boxes, since its row has no box"
        else:
            hint = "on that image"
        reason = ""
        if not len(self.digests):
            reason = ": embeddings from before 0.3.0 match only the paths at which they were made"
        elif image_key not in self._stored_image_keys and os.path.realpath(path) in self.paths:
            reason = ": the file has changed since it was embedded"
        return UserError(f"There is no embedding of {path}{reason}. Run `mivolo embed` {hint}.")
