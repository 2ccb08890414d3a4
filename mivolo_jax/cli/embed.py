"""Store the embedding of each face, for `mivolo heads` or for other programs.

The .npz file has the arrays `images` (the paths), `boxes` and `embeddings`.

examples:
  mivolo embed faces/ --model facebook/dinov2-small --output faces.npz
  mivolo embed photos/ --model facebook/dinov2-small --detector yunet --output faces.npz
"""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mivolo_jax.cli import options
from mivolo_jax.errors import UserError

if TYPE_CHECKING:
    from mivolo_jax.befit.embeddings import EmbeddedFace
    from mivolo_jax.inference.io.inputs import InputOrFailure
    from mivolo_jax.inference.predict import InputEmbeddings

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo embed` to `parser`."""
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an image or a directory")
    options.add_model_options(parser, default=None)
    parser.add_argument("--output", required=True, type=Path, help="the .npz file to write")
    boxes_or_detector = parser.add_mutually_exclusive_group()
    boxes_or_detector.add_argument(
        "--boxes", metavar="CSV", help="embed only the images or boxes in this file"
    )
    options.add_detector_options(
        parser, boxes_or_detector, default_description="none; the entire image is embedded"
    )
    options.add_spectrum_option(parser)


def run_command(arguments: Namespace) -> None:
    """Embed the inputs in `arguments`. If any failed, raise a `UserError` at the end."""
    from mivolo_jax.befit.embeddings import Embeddings, extract_encoder
    from mivolo_jax.convert.loading import read_weights
    from mivolo_jax.data.views import Views
    from mivolo_jax.evaluation.detection import resolve_detector
    from mivolo_jax.inference.io.box_files import select_input_spectrum
    from mivolo_jax.inference.io.inputs import InputFailure
    from mivolo_jax.inference.model import Model
    from mivolo_jax.inference.outcomes import FailureLog
    from mivolo_jax.inference.pipeline import Cropper
    from mivolo_jax.inference.predict import embed_inputs
    from mivolo_jax.inference.throughput import ThroughputMeter

    if arguments.output.suffix.lower() != ".npz":
        raise UserError(f"--output must end in .npz, not {arguments.output}.")
    inputs = _list_requested_inputs(arguments)
    detector, _ = resolve_detector(arguments.detector, arguments.confidence, arguments.dtype)
    weights = read_weights(arguments.model, weights=arguments.weights)
    encoder = extract_encoder(weights, arguments.spectrum)
    inputs = select_input_spectrum(inputs, encoder.spec, arguments.spectrum, arguments.boxes)
    model = Model(encoder, arguments.dtype, arguments.implementation)
    # Crop with the rules for annotated boxes, even if the boxes come from `detector`.
    cropper = Cropper(Views.of(model.spec, arguments.spectrum, rules="annotations"), detector)

    failure_log = FailureLog()
    faces: list[EmbeddedFace] = []
    with ThroughputMeter(expected_image_count=len(inputs)) as meter:
        for outcome in embed_inputs(model, cropper, inputs, meter):
            if isinstance(outcome, InputFailure):
                failure_log.add_failure(outcome)
            else:
                faces += _list_detected_faces(outcome) if detector else _list_faces(outcome)
        if all(embedding is None for _, _, embedding in faces):
            reason = "No face was detected" if detector and faces else "No input could be embedded"
            raise UserError(f"{reason}, so {arguments.output} is not written.")
        Embeddings.from_files(faces, encoder, arguments.detector or "").save(arguments.output)
        _log_counts(faces, uses_detector=detector is not None)
    failure_log.raise_if_failed(len(inputs))


def _list_faces(result: "InputEmbeddings") -> list["EmbeddedFace"]:
    """Return (image path, face box, embedding) for each person in `result`."""
    people = zip(result.boxes, result.embeddings, strict=True)
    return [(result.input.source, face_box, embedding) for (face_box, _), embedding in people]


def _list_detected_faces(result: "InputEmbeddings") -> list["EmbeddedFace"]:
    """Return the detected faces in `result`, or one entry without an embedding if there are none.

    The face nearest the image centre comes first, because the image's labels are taken to describe
    that face.
    """
    from mivolo_jax.data.records import Record
    from mivolo_jax.inference.label_matching import assign_boxes

    source = result.input.source
    central_box = assign_boxes([Record(source)], result.boxes, result.shape)[0].face
    faces: list[EmbeddedFace] = [
        (source, tuple(map(int, box)), embedding)
        for _, box, embedding in _list_faces(result)
        if box is not None
    ]
    if not faces:
        return [(source, None, None)]

    def is_not_central(face: "EmbeddedFace") -> bool:
        _, box, _ = face
        return box != central_box

    return sorted(faces, key=is_not_central)


def _log_counts(faces: list["EmbeddedFace"], uses_detector: bool) -> None:
    """Log how many whole images or boxes were embedded, and how many were skipped."""
    boxes = [box for _, box, embedding in faces if embedding is not None]
    whole_image_count = sum(box is None for box in boxes)
    box_description = "detected boxes" if uses_detector else "annotated boxes"
    counts = {"whole images": whole_image_count, box_description: len(boxes) - whole_image_count}
    phrases = [f"{count:,} {description}" for description, count in counts.items() if count]
    log.info("Embedded %s", " and ".join(phrases))
    if skipped_paths := [source for source, _, embedding in faces if embedding is None]:
        reason = "no usable face was detected" if uses_detector else "no usable face crop"
        examples = ", ".join(skipped_paths[:5])
        log.warning("Skipped %d (%s), such as %s", len(skipped_paths), reason, examples)


def _list_requested_inputs(arguments: Namespace) -> list["InputOrFailure"]:
    """List the inputs, and check that --output would not overwrite one."""
    from mivolo_jax.files import check_outputs_differ_from_inputs
    from mivolo_jax.inference.io.box_files import list_box_file_inputs
    from mivolo_jax.inference.io.inputs import get_input, list_inputs

    if arguments.boxes:
        inputs = list_box_file_inputs(arguments.inputs, arguments.boxes, require_boxes=False)
    else:
        inputs = list(list_inputs(arguments.inputs, allow_videos=False))
    input_paths = []
    for image_input in map(get_input, inputs):
        input_paths += [image_input.path, image_input.thermal_path]
    check_outputs_differ_from_inputs([arguments.output], input_paths)
    return inputs
