"""Cropping a model's inputs from an image, shared by training, evaluation and prediction.

A *view* is one named input of a model, such as "face", "body" or "thermal".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mivolo_jax.data import spectra
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Preprocessing, Spec
from mivolo_jax.vision import crops
from mivolo_jax.vision.boxes import is_outside_image
from mivolo_jax.vision.crops import BoxPair

Crops = dict[str, np.ndarray]  # RGB uint8 crops by view name; a missing view has no entry


@dataclass(frozen=True)
class Views:
    """The inputs of a model and how to crop them.

    Create an instance with `Views.of(spec)`. `cut` crops the views of one person from an image,
    and `fit` resizes those crops to the model's input size.

    Attributes:
        names: The view names, in the order of the model's inputs.
        main_view: The view that receives the face crop, or the full image if there are no boxes.
        preprocessing: How a crop is resized to the input size.
        rules: The minimum box sizes, and how other people are erased from a body crop.
        trim: Whether to remove erased borders from a body crop.
    """

    names: tuple[str, ...]
    main_view: str
    preprocessing: Preprocessing
    rules: crops.CropRules
    trim: bool

    @classmethod
    def of(
        cls,
        spec: Spec,
        spectrum: str | None = None,
        rules: str | None = None,
        trim: bool | None = None,
    ) -> "Views":
        """Create the views of a model.

        Args:
            spec: The description of the model.
            spectrum: The spectrum of unpaired images, "visible" or "thermal".
            rules: The crop rules, "detections" or "annotations". By default, `spec.rules`.
            trim: Whether to remove erased borders from a body crop. By default, `spec.trim`.

        Returns:
            The views.
        """
        rules = rules or spec.rules
        if rules not in crops.CROP_RULES:
            raise UserError(f"rules must be {' or '.join(crops.CROP_RULES)}, not {rules!r}.")
        main_view = spectra.get_main_view(spec, spectrum)
        trim = spec.trim if trim is None else trim
        return cls(spec.views, main_view, spec.preprocessing, crops.CROP_RULES[rules], trim)

    def cut(
        self,
        image: np.ndarray | None,
        thermal: np.ndarray | None,
        person_boxes: BoxPair,
        others: Sequence[BoxPair],
        main_view_box: Any = None,
    ) -> Crops:
        """Crop the views of one person, without resizing.

        Args:
            image: An RGB uint8 array of shape [height, width, 3], or None.
            thermal: The paired thermal image in the same format, or None.
            person_boxes: The (face, body) boxes, each (x0, y0, x1, y1) in pixels or None. With
                neither box and no `main_view_box`, the full image is the face.
            others: The (face, body) boxes of other people, which are erased from the body crop.
            main_view_box: A box to crop for the main view instead of the face box. The face box is
                still the region that is erased from the body crop.

        Returns:
            The crops by view name. A view is omitted if its box is missing, is too small, or is
            mostly outside the image.
        """
        face_box, body_box = person_boxes
        if main_view_box is None:
            main_view_box = face_box
        view_crops: dict[str, np.ndarray | None] = {}
        for view, source_image in ((self.main_view, image), ("thermal", thermal)):
            if source_image is None or view not in self.names:
                continue
            if main_view_box is None and body_box is None:
                view_crops[view] = source_image
            elif not _is_outside(face_box, source_image):
                view_crops[view], _ = crops.crop_person(
                    source_image, (main_view_box, None), neighbours=(), rules=self.rules
                )
        has_body = "body" in self.names and body_box is not None
        if has_body and image is not None and not _is_outside(body_box, image):
            _, view_crops["body"] = crops.crop_person(
                image, person_boxes, others, self.rules, self.trim
            )
        return {view: crop for view, crop in view_crops.items() if crop is not None}

    def fit(self, view_crops: Mapping[str, Any]) -> Crops:
        """Resize crops to the model's input size.

        Args:
            view_crops: RGB uint8 crops of any size, by view name. None values and views that the
                model does not have are ignored.

        Returns:
            RGB uint8 arrays of shape [size, size, 3], by view name.
        """
        return {
            view: crops.resize_to_model_input(np.asarray(crop), self.preprocessing)
            for view, crop in view_crops.items()
            if crop is not None and view in self.names
        }

    def fill_missing_views(self, resized_crops: Crops) -> Crops:
        """Return `resized_crops` with a black image for each view that it does not have."""
        black_image = crops.resize_to_model_input(None, self.preprocessing)
        return {view: resized_crops.get(view, black_image) for view in self.names}


def _is_outside(box: Any, image: np.ndarray) -> bool:
    return box is not None and is_outside_image(box, image.shape[1], image.shape[0])
