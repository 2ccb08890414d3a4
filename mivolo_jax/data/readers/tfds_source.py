"""Random access to a TensorFlow Datasets (TFDS) split in ArrayRecord files, without TensorFlow."""

import functools
import time
from dataclasses import dataclass, field
from typing import Any

import tensorflow_datasets as tfds


@dataclass(frozen=True)
class TfdsSplit:
    """A picklable handle to one split. It is callable, so that it can serve as `Dataset.fetch`.

    Attributes:
        directory: The directory that contains dataset_info.json.
        name: The split name.
        image_key: The name of the image feature.
        created_at_ns: The creation time of this handle. It is part of the cache key of
            `_open_data_source`, so that a new handle opens a rebuilt directory again.
    """

    directory: str
    name: str
    image_key: str
    created_at_ns: int = field(default_factory=time.time_ns)

    def read_example(self, index: int) -> dict[str, Any]:
        """Return the features of the example at `index`, with the image as encoded bytes."""
        return _open_data_source(self)[index]

    def __call__(self, image_name: str) -> bytes:
        """Return the encoded image for `image_name`, which is an example index as text."""
        return self.read_example(int(image_name))[self.image_key]


# A worker process unpickles a new `TfdsSplit` with every job, so the cache is module-level.
@functools.lru_cache(maxsize=8)
def _open_data_source(split: TfdsSplit) -> Any:
    # Keep the images encoded, because TFDS's decoder ignores the EXIF orientation.
    decoders = {split.image_key: tfds.decode.SkipDecoding()}
    builder = tfds.builder_from_directory(split.directory)
    return builder.as_data_source(split.name, decoders=decoders)
