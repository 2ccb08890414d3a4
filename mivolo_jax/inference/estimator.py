"""`Estimator`: the Python interface for prediction on files, images, boxes and crops.

`mj.Picture` wraps one in-memory image together with its optional boxes and thermal counterpart.
"""

import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mivolo_jax.data import spectra
from mivolo_jax.data.views import Crops, Views
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.batching import get_thread_count, prefetch_map
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.detectors.loading import load_detector
from mivolo_jax.inference.io import box_files, input_normalization
from mivolo_jax.inference.io.inputs import InputOrFailure
from mivolo_jax.inference.model import Model, load
from mivolo_jax.inference.model_stage import (
    build_people,
    create_model_call,
    embed_rows,
    predict_crops,
    predict_rows,
)
from mivolo_jax.inference.outcomes import unwrap_results
from mivolo_jax.inference.person import Person, build_person
from mivolo_jax.inference.pipeline import (
    MISSING_DETECTOR_MESSAGE,
    Cropper,
    Picture,
    convert_to_item,
    copy_boxes_to_input,
)
from mivolo_jax.inference.predict import needs_detector, predict_inputs
from mivolo_jax.inference.results import Result
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.stages.run import run_stages
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.inference.video.options import VideoOptions
from mivolo_jax.vision.boxes import Detections, get_paired_boxes
from mivolo_jax.vision.images import as_rgb_array, check_channel_order


class Estimator:
    """Detects people, crops their faces and bodies, and runs a model on the crops.

    Args:
        model: A `Model`, or any source that `mj.load` takes, such as "starter", the small
            pretrained face model that ships in the package.
        detector: A name or a path that `mj.load_detector` takes, such as "yunet", or any callable
            from an RGB image to `Detections`. Not needed for crops, or for images with boxes.
        rules: The cropping rules: "detections" (those of the original MiVOLO's demo) or
            "annotations" (those of its evaluation).
        trim: Whether to remove the borders of a body crop that are mostly empty once other people
            are erased from it. By default, as in the model's training.
        spectrum: "visible" or "thermal": the type of the images that are not part of a
            visible/thermal pair. By default, that of the model's first input.
        workers: The number of processes in which `predict` decodes and crops files, or 0 to use
            threads. By default, one per available core if a call has more than 256 inputs.

    Attributes:
        model: The loaded `Model`.
    """

    def __init__(
        self,
        model: Any,
        detector: Detector | PathLike | None = None,
        *,
        rules: str = "detections",
        trim: bool | None = None,
        spectrum: str | None = None,
        workers: int | None = None,
    ) -> None:
        if workers is not None and (not isinstance(workers, numbers.Integral) or workers < 0):
            raise UserError(f"workers must be a non-negative integer or None, not {workers!r}.")
        if isinstance(detector, str | os.PathLike):
            detector = load_detector(detector)
        elif isinstance(detector, Model) or not (detector is None or callable(detector)):
            raise UserError(
                f"detector must be a name, a path or a detector, not a {type(detector).__name__}. "
                'The signature is mj.Estimator(model, detector): mj.Estimator("starter", "yunet").'
            )
        self.model = model if isinstance(model, Model) else load(model)
        views = Views.of(self.model.spec, spectrum, rules, trim)
        self._cropper = Cropper(views, detector, workers)
        self._rules = rules
        self._spectrum = spectrum

    @property
    def detector(self) -> Detector | None:
        """The loaded detector, or None."""
        return self._cropper.detector

    @detector.setter
    def detector(self, detector: Detector | None) -> None:
        self._cropper.detector = detector

    def __repr__(self) -> str:
        options = f"rules={self._rules!r}, trim={self._cropper.views.trim}"
        if self._spectrum:
            options += f", spectrum={self._spectrum!r}"
        return f"Estimator({self.model!r}, {self.detector!r}, {options})"

    def predict(
        self,
        inputs: Any,
        *,
        channels: str = "rgb",
        crops: bool = False,
        boxes: PathLike | None = None,
        stride: int = 1,
        start: float = 0.0,
        end: float | None = None,
        min_track: int = 1,
        follow_confidence: float | None = None,
        keep_images: bool = False,
        allow_unreadable: bool = False,
    ) -> Iterator[Result]:
        """Run on images and videos, as `mivolo predict` does.

        Args:
            inputs: The path of an image, a directory, a tar archive or a video; "camera:0"; a
                Pillow image; a uint8 array [height, width, 3]; an image file's bytes; or any
                iterable of these.
            channels: The channel order of arrays: "rgb", or "bgr" for arrays from OpenCV.
            crops: Whether each image is one face, so that no detector is needed.
            boxes: The path of a CSV or JSON Lines file with the boxes in the images.
            stride: In a video, process every `stride`-th frame.
            start: In a video, the time of the first frame to process, in seconds.
            end: In a video, process only the frames before this time, in seconds.
            min_track: In a video, omit people who appear in fewer processed frames than this.
            follow_confidence: In a video, the minimum score of a box that continues an existing
                track. By default, half of the detector's confidence.
            keep_images: Whether results for files hold their pixels. If False, a list of results
                uses little memory, and `Result.draw` reads the file again.
            allow_unreadable: Whether to log unreadable inputs as warnings. If False, the iterator
                raises a `UserError` that lists them, after the results of all other inputs.

        Returns:
            A lazy iterator with one `Result` per image or video frame, in input order.
        """
        check_channel_order(channels)
        video_options = VideoOptions(stride, start, end, min_track, follow_confidence)
        video_options.check_detector(self.detector)
        spec = self.model.spec
        if self.detector is None and needs_detector(spec, crops, has_box_file=bool(boxes)):
            raise UserError(MISSING_DETECTOR_MESSAGE)
        entries: Iterable[InputOrFailure]
        if boxes:
            paths = input_normalization.normalize_paths(inputs)
            entries = box_files.list_box_file_inputs(paths, boxes, require_boxes=not crops)
            entries = box_files.select_input_spectrum(entries, spec, self._spectrum, boxes)
        else:
            entries = input_normalization.normalize_inputs(inputs, channels, allow_videos=not crops)
        outcomes = predict_inputs(
            self.model, self._cropper, entries, video_options, crops, keep_images
        )
        return unwrap_results(outcomes, allow_unreadable)

    def from_crops(
        self,
        faces: Sequence[np.ndarray | None] | None = None,
        bodies: Sequence[np.ndarray | None] | None = None,
        *,
        thermal: Sequence[np.ndarray | None] | None = None,
        channels: str = "rgb",
    ) -> list[Person]:
        """Run the model on crops, without a detector.

        Args:
            faces: One face crop per person: a uint8 array [height, width, 3] of any size, a Pillow
                image, or None if it is missing.
            bodies: The body crops, in the same form and order.
            thermal: Thermal crops of the same faces, in the same form and order, for a model that
                takes thermal images, such as BEFiT.
            channels: The channel order of arrays: "rgb", or "bgr" for arrays from OpenCV.

        Returns:
            One `Person` per index of the lists, without boxes.
        """
        if any(map(_is_single_image, (faces, bodies, thermal))):
            raise UserError(
                "from_crops takes lists of crops, not a single image or path: from_crops([face]). "
                "For files, call estimator.predict(paths, crops=True)."
            )
        views = self._cropper.views  # the model's named inputs; the main view takes the face
        argument_by_view = {views.main_view: faces, "body": bodies}
        if thermal is not None:
            # A single-spectrum model takes either `faces` or `thermal` as its main input.
            selected_spectrum = spectra.select_input_spectrum(
                self.model.spec, self._spectrum, "The call"
            )
            if selected_spectrum == "thermal":
                argument_by_view[views.main_view] = thermal
            elif not selected_spectrum:  # The model has an encoder for each spectrum.
                argument_by_view["thermal"] = thermal
        crops_by_view = {
            view: crops for view, crops in argument_by_view.items() if crops is not None
        }
        lengths = {view: len(crops) for view, crops in crops_by_view.items()}
        if len(set(lengths.values())) != 1:
            raise UserError(
                f"from_crops needs one or more lists of equal length, but got lengths {lengths}. "
                "Use None for a missing crop."
            )

        def resize_row(row: Sequence[np.ndarray | None]) -> Crops:
            rgb_crops = {
                view: as_rgb_array(crop, f"Each {view} crop", channels=channels)
                for view, crop in zip(crops_by_view, row, strict=True)
                if crop is not None
            }
            return views.fit(rgb_crops)  # resizes to the model's input size

        rows = map(resize_row, zip(*crops_by_view.values(), strict=True))
        people: list[Person] = []
        for batch in itertools.batched(rows, self.model.batch_size):
            people.extend(map(build_person, predict_crops(self.model, batch)))
        return people

    def from_boxes(
        self, image: np.ndarray, faces: Any = None, bodies: Any = None, *, channels: str = "rgb"
    ) -> list[Person]:
        """Run the model on boxes in one image, without a detector.

        Args:
            image: A uint8 array [height, width, 3] or a Pillow image.
            faces: The face boxes [n, 4], each [x0, y0, x1, y1] in pixels.
            bodies: The body boxes [m, 4], in any order: they are paired with faces by overlap.
            channels: The channel order of an array: "rgb", or "bgr" for an array from OpenCV.

        Returns:
            One `Person` per face, followed by one per unpaired body.
        """
        image = as_rgb_array(image, "The image", channels=channels)
        return self.from_picture(Picture(image, get_paired_boxes(Detections(faces, bodies))))

    def from_image(self, image: np.ndarray, *, channels: str = "rgb") -> list[Person]:
        """Run the detector and the model on one image.

        Args:
            image: A uint8 array [height, width, 3] or a Pillow image.
            channels: The channel order of an array: "rgb", or "bgr" for an array from OpenCV.

        Returns:
            One `Person` per detected face, followed by one per unpaired body.
        """
        return self.from_picture(Picture(as_rgb_array(image, "The image", channels=channels)))

    def from_picture(self, picture: Picture, *, channels: str = "rgb") -> list[Person]:
        """Run on one `mj.Picture`. Unlike `stream`, this does not wait to fill a batch.

        Args:
            picture: The image, with or without boxes.
            channels: The channel order of its arrays: "rgb", or "bgr" for arrays from OpenCV.

        Returns:
            One `Person` per entry of `picture.boxes`.
        """
        item = convert_to_item(picture, channels)
        item.outputs = predict_crops(self.model, self._cropper.crop_item(item))
        copy_boxes_to_input(item)
        return build_people(item)

    def stream(
        self, pictures: Iterable[Picture], keep_images: bool = True, *, channels: str = "rgb"
    ) -> Iterator[tuple[Picture, list[Person]]]:
        """Run on many images, with batches that span images and stages that run concurrently.

        Args:
            pictures: Any iterable of `mj.Picture`. It is read in advance to fill batches.
            keep_images: If False, `picture.image` and `picture.thermal` are set to None after
                cropping, to save memory.
            channels: The channel order of arrays: "rgb", or "bgr" for arrays from OpenCV.

        Yields:
            (picture, people) in input order, with one `Person` per entry of `picture.boxes`.
        """
        for item in self._run_stages(predict_rows, pictures, keep_images, channels):
            yield copy_boxes_to_input(item), build_people(item)

    def embed(
        self, pictures: Iterable[Picture], *, channels: str = "rgb"
    ) -> Iterator[tuple[Picture, list[np.ndarray | None]]]:
        """Compute each person's embedding, batched as in `stream` with `keep_images=False`.

        Args:
            pictures: Any iterable of `mj.Picture`.
            channels: The channel order of arrays: "rgb", or "bgr" for arrays from OpenCV.

        Yields:
            (picture, embeddings) in input order. For each entry of `picture.boxes`, `embeddings`
            has an array [embedding width], or None if the person has no usable crop.
        """
        for item in self._run_stages(embed_rows, pictures, keep_images=False, channels=channels):
            yield copy_boxes_to_input(item), item.outputs

    def detect(self, images: Sequence[Any], detector: Detector | None = None) -> list[Detections]:
        """Run only the detector.

        Args:
            images: RGB uint8 arrays [height, width, 3].
            detector: A detector to use instead of `self.detector`.

        Returns:
            The `Detections` in each image.
        """
        return self._cropper.detect_boxes(images, detector)

    def _run_stages(
        self,
        process_rows: Callable[..., list[Any]],
        image_inputs: Iterable[Picture],
        keep_images: bool,
        channels: str,
    ) -> Iterator[Item[Picture]]:
        """Detect, crop and apply `process_rows`, which is `predict_rows` or `embed_rows`."""
        if not isinstance(image_inputs, Iterable):
            image_inputs = [image_inputs]
        cropper = self._cropper

        def create_item(image_input: Picture) -> Item[Picture]:
            item = convert_to_item(image_input, channels)
            if item.needs_detection and cropper.detector is None:
                raise UserError(MISSING_DETECTOR_MESSAGE)
            # `Picture.keep` requests that this input's pixels are retained.
            item.keeps_image = keep_images or image_input.keep
            if not item.keeps_image:
                image_input.image = image_input.thermal = None
            return item

        thread_count = get_thread_count()
        items = prefetch_map(
            create_item,
            map(_check_input_type, image_inputs),
            thread_count,
            prefetch_depth=thread_count,
            get_byte_count=lambda image_input: image_input.nbytes,
        )
        detection = None if cropper.detector is None else cropper.create_detection_stage()
        model_call = create_model_call(process_rows, self.model, cropper.views)
        meter = ThroughputMeter()
        for item in run_stages(items, detection, model_call, worker_count=0, meter=meter):
            if item.error:
                raise item.error
            yield item


def _is_single_image(crops: object) -> bool:
    return isinstance(crops, str | os.PathLike | Image.Image) or getattr(crops, "ndim", 0) == 3


def _check_input_type(image_input: object) -> Picture:
    if not isinstance(image_input, Picture):
        raise UserError(
            "Each item of pictures must be an mj.Picture(image), not a "
            f"{type(image_input).__name__}. For paths, arrays and Pillow images, call "
            "estimator.predict."
        )
    return image_input
