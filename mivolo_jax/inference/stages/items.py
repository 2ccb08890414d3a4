"""`Item`: the state of one image in the inference pipeline.

The pipeline's stages read an image, detect its people, crop them, and run the model on the crops.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from mivolo_jax.errors import UserError
from mivolo_jax.inference.person import PersonBoxes, ScorePair
from mivolo_jax.inference.results import ImageFileReference
from mivolo_jax.inference.stages.host_jobs import DecodedImage, EncodedImage, ImageInfo
from mivolo_jax.vision.crops import BoxPair


@dataclass(slots=True, eq=False)
class Item[T]:
    """One image, and what the stages have computed for it.

    Attributes:
        context: Any value that the caller needs with the result, such as the input file.
        image: The encoded or decoded image. Cropping sets it to None, unless `keeps_image` is set.
        boxes: One (face, body) pair per person, or None until the detector has run.
        scores: The detector's scores for each entry of `boxes`, if available.
        keeps_image: Whether to retain a decoded `image` until the item leaves the last stage.
        error: Why the image cannot be processed. Later stages skip an item that has an error.
        shape: The image's (height, width, 3), once it is decoded.
        reload_source: The file or the bytes from which the image can be decoded again.
        worker_index: The index of the worker process that decoded the image for the detector.
        detections: The detector's output, if the stage does not pair faces with bodies.
        outputs: The model's output for each entry of `boxes`.
        cache_key: The image's key in a worker's cache. It is never reused, unlike `id(item)`.
    """

    context: T
    image: EncodedImage | DecodedImage | None
    boxes: Sequence[BoxPair] | None = None
    scores: Sequence[ScorePair] = ()
    keeps_image: bool = False
    error: UserError | None = None
    shape: tuple[int, ...] = ()
    reload_source: ImageFileReference | bytes | None = None
    worker_index: int | None = None
    detections: Any = None
    outputs: list[Any] = field(default_factory=list)
    cache_key: int = field(default_factory=itertools.count().__next__, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.image, EncodedImage):
            self.reload_source = self.image.data
        elif self.image is not None:
            self.shape = getattr(self.image.main_image, "shape", ())

    @property
    def nbytes(self) -> int:
        """The memory that `image` occupies in this process."""
        return 0 if self.image is None else self.image.nbytes

    @property
    def needs_detection(self) -> bool:
        """Whether the item has no boxes, and has an image that is not thermal-only."""
        return self.boxes is None and self.image is not None and not self.image.is_thermal_only

    def set_people(self, people: Collection[PersonBoxes]) -> None:
        """Set `boxes` and `scores` to those of `people`."""
        self.boxes = [(person.face_box, person.body_box) for person in people]
        self.scores = [(person.face_score, person.body_score) for person in people]

    def set_image_info(self, info: ImageInfo | None) -> None:
        """Store `info`, the metadata from decoding the image, unless it is None."""
        if info is None:
            return
        self.shape = info.shape
        if info.reload_source is not None:
            self.reload_source = info.reload_source
        if isinstance(info.reload_source, bytes) and isinstance(self.image, EncodedImage):
            self.image = self.image._replace(data=info.reload_source)

    def set_error(self, error: UserError) -> None:
        """Mark the item as failed with `error`, and release its image."""
        self.error = error
        self.image = None
