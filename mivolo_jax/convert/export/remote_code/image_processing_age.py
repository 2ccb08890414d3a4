"""The preprocessing of an age model from mivolo_jax, for transformers' `AutoImageProcessor`."""

import json
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature

from .pillow_images import convert_to_srgb
from .resizing import resize_crop


class MivoloImageProcessor(BaseImageProcessor):
    """Resizes and normalizes face and body crops in the same way as mivolo_jax.

    Args:
        mivolo_jax_spec: The model's architecture, preprocessing and outputs, as a JSON string.
        **settings: The other keys of the config file. They are stored, and have no effect.
    """

    def __init__(self, mivolo_jax_spec: str, **settings: Any) -> None:
        super().__init__(**settings)
        self.mivolo_jax_spec = mivolo_jax_spec

    def to_dict(self) -> dict[str, Any]:
        """Return the config file's keys, preserving its original `image_processor_type`.

        That key names the built-in processor that transformers uses without `trust_remote_code`.
        """
        settings = super().to_dict()
        stored_type = getattr(self, "image_processor_type", settings["image_processor_type"])
        return settings | {"image_processor_type": stored_type}

    def __call__(self, *crops: Any, **options: Any) -> BatchFeature:
        """Call `preprocess`. Unlike in the base class, `images` is optional."""
        return self.preprocess(*crops, **options)

    def preprocess(
        self,
        images: Any = None,
        bodies: Any = None,
        *,
        faces: Any = None,
        return_tensors: str | None = "pt",
    ) -> BatchFeature:
        """Convert crops to the model's input.

        Args:
            images: One face crop, or a sequence with one per person. A crop is a Pillow image or an
                RGB uint8 array [height, width, 3] of any size, or None if it is missing.
            bodies: The body crops, in the same form and order. A face-only model does not use them.
            faces: An alternative name for `images`.
            return_tensors: "pt" for a PyTorch tensor, or "np" for a NumPy array.

        Returns:
            `pixel_values`, as float32 [people, 3, size, size], or for a face and body model
            [people, 6, size, size], face first. A missing crop is a normalized black image.

        Raises:
            ValueError: If there are no crops, the sequences differ in length, or a crop is invalid.
        """
        if images is not None and faces is not None:
            raise ValueError("images and faces are two names for the face crops. Pass only one.")
        arguments = {"faces": images if faces is None else faces, "bodies": bodies}
        crops_by_name = {
            name: _list_crops(value) for name, value in arguments.items() if value is not None
        }
        lengths = {name: len(crops) for name, crops in crops_by_name.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise ValueError(
                f"faces and bodies must have one entry per person, but have lengths {lengths}. "
                "Pass at least one person, with None for a missing crop."
            )

        spec = json.loads(self.mivolo_jax_spec)
        preprocessing = spec["preprocessing"]
        input_names = ("faces", "bodies") if spec["architecture"].get("two_views") else ("faces",)
        size = preprocessing["size"]
        person_count = max(lengths.values())
        pixels = np.zeros((person_count, len(input_names), size, size, 3), np.float32)
        for input_index, name in enumerate(input_names):
            for person_index, crop in enumerate(crops_by_name.get(name, ())):
                if crop is not None:
                    rgb_crop = _to_rgb_array(crop, f"{name}[{person_index}]")
                    pixels[person_index, input_index] = resize_crop(rgb_crop, preprocessing)
        pixels /= 255
        pixels -= np.array(preprocessing["mean"], np.float32)
        pixels /= np.array(preprocessing["std"], np.float32)
        pixel_values = np.ascontiguousarray(np.moveaxis(pixels, -1, 2))
        pixel_values = pixel_values.reshape(person_count, -1, size, size)
        return BatchFeature({"pixel_values": pixel_values}, tensor_type=return_tensors)


def _list_crops(crops: Any) -> list[Any]:
    is_sequence = isinstance(crops, list | tuple) or getattr(crops, "ndim", 0) == 4
    return list(crops) if is_sequence else [crops]


def _to_rgb_array(crop: Any, argument_name: str) -> np.ndarray:
    """Return `crop` as uint8 [height, width, 3], or raise `ValueError` with `argument_name`."""
    if isinstance(crop, Image.Image):
        if crop.mode.startswith(("I", "F")):
            raise ValueError(
                f"{argument_name} has the mode {crop.mode}, with more than 8 bits per pixel. "
                "Rescale it to uint8 first."
            )
        crop = convert_to_srgb(crop)
    array = np.asarray(crop)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] != 3 or not array.size:
        raise ValueError(
            f"{argument_name} must be a Pillow image or an RGB uint8 array [height, width, 3], not "
            f"a {type(crop).__name__} of dtype {array.dtype} and shape {list(array.shape)}. For a "
            "file, pass PIL.Image.open(path)."
        )
    return array
