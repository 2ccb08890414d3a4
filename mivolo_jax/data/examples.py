"""Converting a record to an *example*: the arrays that make up one row of a batch.

A *view* is one named input of a model, such as "face" or "body". `Views.cut` crops a person's views
from an image, and `Views.fit` resizes them to the model's input size. The *main view* is the
one that receives the face crop. A *trait* is a labelled attribute, such as gender or weight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from mivolo_jax.data.class_matching import match_class_names
from mivolo_jax.data.csv.csv_table import parse_number
from mivolo_jax.data.records import Dataset, Record
from mivolo_jax.data.traits import get_trait_value
from mivolo_jax.data.views import Crops, Views
from mivolo_jax.errors import UserError
from mivolo_jax.spec import RESERVED_NAMES, Spec
from mivolo_jax.vision import augment
from mivolo_jax.vision.boxes import Box

Example = dict[str, np.ndarray]
ImageReader = Callable[[str], np.ndarray]  # maps a name to an RGB uint8 array [height, width, 3]


class ExampleTransform(Protocol):
    """The transform that a loader applies to each record. It must be picklable."""

    def __call__(
        self, record: Record, read_image: ImageReader, rng: np.random.Generator | None
    ) -> Example:
        """Convert a record to an example.

        Args:
            record: The record.
            read_image: Decodes an image by name.
            rng: The generator for augmentation, or None for no augmentation.

        Returns:
            Arrays with the same keys, shapes and dtypes as `make_padding_example()`.
        """

    def make_padding_example(self) -> Example:
        """Return the padding example, which has no views or labels and so affects no loss."""


def get_class_indices(spec: Spec, dataset: Dataset) -> dict[str, int]:
    """Map the class names of a data set to the outputs of a classifier.

    `match_class_names` describes the rules.

    Args:
        spec: The description of the model.
        dataset: The data set.

    Returns:
        The output index of each class name. Empty if the model is not a classifier.

    Raises:
        UserError: The classes cannot be matched.
    """
    if spec.task != "classes":
        return {}
    return match_class_names(dataset, spec.labels, spec.architecture.outputs)


def collect_extra_columns(dataset: Dataset) -> Example:
    """Find the values that a custom loss can use in addition to the labels.

    Args:
        dataset: The data set. Its first record determines the candidate names.

    Returns:
        A zero-filled array for each entry of `Record.arrays`, and a float32 zero for each numeric
        column, by name. Empty if the records are not in memory.
    """
    if not dataset.has_record_list:
        return {}
    first_record = dataset.records[0]
    zeros_by_name = {
        name: np.zeros_like(array) for name, array in (first_record.arrays or {}).items()
    }
    for column in first_record.columns:
        if _is_numeric_column(dataset.records, column):
            zeros_by_name[column] = np.zeros((), np.float32)
    return {name: zeros for name, zeros in zeros_by_name.items() if name not in RESERVED_NAMES}


def _is_numeric_column(records: Sequence[Record], column: str) -> bool:
    try:
        numbers = [parse_number(record.columns.get(column, "")) for record in records]
    except ValueError:
        return False
    return any(number is not None for number in numbers)


class InputTransform:
    """An `ExampleTransform` without labels or augmentation.

    An example has one image per view and the `present` mask, as `LabelledTransform` describes.
    """

    def __init__(self, views: Views, use_full_image: bool = False) -> None:
        """Create a transform for `views`. With `use_full_image`, the main view is not cropped."""
        self._views = views
        self._use_full_image = use_full_image

    def make_padding_example(self) -> Example:
        """Return the padding example, in which no view is present."""
        return _make_input_arrays(self._views, {})

    def __call__(
        self, record: Record, read_image: ImageReader, rng: np.random.Generator | None
    ) -> Example:
        """Return the input arrays of `record`, decoded with `read_image`. `rng` is ignored."""
        crops = _make_unaugmented_crops(self._views, record, read_image, self._use_full_image)
        return _make_input_arrays(self._views, crops)


def _make_unaugmented_crops(
    views: Views, record: Record, read_image: ImageReader, use_full_image: bool = False
) -> Crops:
    image = read_image(record.image) if record.image else None
    thermal_image = (
        read_image(record.thermal) if record.thermal and "thermal" in views.names else None
    )
    main_view_box = _get_full_image_box(image) if use_full_image and image is not None else None
    crops = views.cut(
        image, thermal_image, (record.face, record.body), record.other_people_boxes, main_view_box
    )
    return views.fit(crops)


def _get_full_image_box(image: np.ndarray) -> Box:
    return 0, 0, image.shape[1], image.shape[0]


def _make_input_arrays(views: Views, resized_crops: Crops) -> Example:
    is_present = np.array([view in resized_crops for view in views.names])
    return views.fill_missing_views(resized_crops) | {"present": is_present}


class LabelledTransform:
    """The `ExampleTransform` for training and evaluation. An example has these arrays:

    - One uint8 [size, size, 3] per view, which is black if the view is missing.
    - `present`: bool [views], False for a missing view.
    - `age`: float32 [2], the minimum and maximum in years, or -1 if missing.
    - `gender` and `label`: int32 class indices, or -1 if missing.
    - One scalar per other output of the model: an int32 class index (-1 if missing), or a float32
      (NaN if missing).
    - One array per entry of `extra_columns`, with NaN for a missing number.

    A record with no usable crop produces the padding example.
    """

    def __init__(
        self,
        spec: Spec,
        augmentation: augment.Augmentation | None = None,
        class_indices: Mapping[str, int] | None = None,
        extra_columns: Example | None = None,
        views: Views | None = None,
    ) -> None:
        """Create the transform for a model.

        Args:
            spec: The description of the model.
            augmentation: Applied when the transform is called with a random generator.
            class_indices: The result of `get_class_indices`.
            extra_columns: The result of `collect_extra_columns`.
            views: The inputs to crop. By default, `Views.of(spec)`.
        """
        # `spec` is not stored: unpickling its architecture could import JAX in a worker process.
        self._views = views or Views.of(spec)
        self._column_targets = [
            target for target in spec.outputs if target.name not in ("age", "gender", "class")
        ]
        self._augmentation = augmentation or augment.Augmentation()
        self._class_indices = class_indices or {}
        self._extra_columns = extra_columns or {}

    def make_padding_example(self) -> Example:
        """Return the padding example, in which all views and labels are missing."""
        return self._extra_columns | self._make_example({}, Record(""))

    def __call__(
        self, record: Record, read_image: ImageReader, rng: np.random.Generator | None
    ) -> Example:
        """Return the example for `record`, decoded with `read_image` and augmented with `rng`."""
        if rng is not None and record.image:
            crops = self._make_augmented_crops(read_image(record.image), record, rng)
        else:
            crops = _make_unaugmented_crops(self._views, record, read_image)
        if not crops:
            return self.make_padding_example()
        extra_values = {name: self._get_extra_value(record, name) for name in self._extra_columns}
        return extra_values | self._make_example(crops, record)

    def _make_example(self, resized_crops: Crops, record: Record) -> Example:
        example = _make_input_arrays(self._views, resized_crops) | {
            "age": np.array(record.age or (-1, -1), np.float32),
            "gender": np.array(-1 if record.gender is None else record.gender, np.int32),
            "label": np.array(self._class_indices.get(record.label, -1), np.int32),
        }
        for target in self._column_targets:
            value = get_trait_value(record, target.name, target.classes)
            example[target.label_key] = np.array(value, np.int32 if target.classes else np.float32)
        return example

    def _get_extra_value(self, record: Record, name: str) -> np.ndarray:
        expected_shape = self._extra_columns[name].shape
        if expected_shape == ():
            number = parse_number(record.columns.get(name, ""))
            return np.array(np.nan if number is None else number, np.float32)
        array = (record.arrays or {}).get(name)
        if array is None or array.shape != expected_shape:
            actual_description = "no such array" if array is None else f"shape {list(array.shape)}"
            raise UserError(
                f"Record {record.line} must have an array {name!r} of shape "
                f"{list(expected_shape)}, like the first record; it has {actual_description}."
            )
        return array

    def _make_augmented_crops(
        self, image: np.ndarray, record: Record, rng: np.random.Generator
    ) -> Crops:
        # Changing the order of the draws from `rng` would change the batches of a resumed run.
        augmentation = self._augmentation
        views = self._views
        body_box = augment.jitter_box(record.body, augmentation.jitter, rng)
        face_box = record.face
        # `whole_image` is the probability of using the full image as the face.
        if not (face_box or body_box) or rng.random() < augmentation.whole_image:
            face_box = _get_full_image_box(image)
        main_view_box = augment.jitter_box(face_box, augmentation.jitter, rng)
        crops = views.cut(
            image, None, (record.face, body_box), record.other_people_boxes, main_view_box
        )
        if (augmentation.zoom_in or augmentation.zoom_out) and views.main_view in crops:
            crops[views.main_view] = augment.crop_with_zoom(image, main_view_box, augmentation, rng)

        if len(crops) == 2:
            # One random number decides for both views, so that at most one is dropped.
            dropout_sample = rng.random()
            if dropout_sample < augmentation.face_dropout:
                del crops["face"]
            elif dropout_sample < augmentation.face_dropout + augmentation.body_dropout:
                del crops["body"]

        if augmentation.min_area < 1:
            size = views.preprocessing.size
            resized_crops = [
                augment.random_resized_crop(crop, size, augmentation.min_area, rng)
                for crop in crops.values()
            ]
        else:
            resized_crops = list(views.fit(crops).values())
        augmented_crops = augment.augment_views(resized_crops, augmentation, rng)
        return dict(zip(crops, augmented_crops, strict=True))
