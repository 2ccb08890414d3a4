"""Estimate age and gender in images, directories, videos or a camera stream.

Writes one record per person. For an image classifier, a record has the top five classes.

examples:
  mivolo predict holiday.jpg --draw annotated
  mivolo predict faces/ --crops --model starter --output ages.csv
  mivolo predict clip.mp4 camera:0 --detector yunet --output frames.jsonl
  mivolo predict clip.mp4 --start 30 --end 90 --stride 5 --min-track 3
  mivolo predict @paths.txt shards/*.tar --output-directory ages --shard 0/4
"""

import itertools
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from mivolo_jax.cli import options
from mivolo_jax.errors import UserError, import_optional

if TYPE_CHECKING:
    from mivolo_jax.inference.detectors.base import Detector
    from mivolo_jax.inference.io.inputs import Input, InputOrFailure
    from mivolo_jax.inference.io.listing import InputListing
    from mivolo_jax.inference.jobs.settings import JobSettings
    from mivolo_jax.inference.jobs.shards import Shard
    from mivolo_jax.inference.jobs.task import PredictionTask
    from mivolo_jax.inference.video.options import VideoOptions
    from mivolo_jax.spec import Spec

    # A list if the inputs come from the --boxes file, and otherwise a lazy `InputListing`.
    _Inputs = InputListing | list[InputOrFailure]

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo predict` to `parser`."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an image, a video, a directory, a tar archive, camera:N, @FILE with one path per "
        "line, or - for such a list on standard input",
    )
    options.add_model_options(parser)
    crops_or_detector = parser.add_mutually_exclusive_group()
    crops_or_detector.add_argument(
        "--crops", action="store_true", help="treat each image as one face, and run no detector"
    )
    parser.add_argument(
        "--boxes",
        metavar="FILE",
        help="a CSV file that lists boxes or pairs of visible and thermal images, or an earlier "
        "output file of this command",
    )
    options.add_detector_options(parser, crops_or_detector)
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "--output", help="a .jsonl, .csv or .parquet file (default: standard output)"
    )
    output_group.add_argument(
        "--output-directory",
        metavar="DIR",
        help="write Parquet files to this directory or gs:// URL; rerun the same command to resume "
        "after an interruption",
    )
    parser.add_argument(
        "--shard",
        metavar="INDEX/COUNT",
        help="split the inputs into COUNT shards, and process shard INDEX, from 0 (default with "
        "--output-directory: one shard per srun task and job array element)",
    )
    parser.add_argument(
        "--workers",
        type=_parse_worker_count,
        metavar="N",
        help="the number of processes that decode and crop images; 0 uses threads (default: one "
        "per available core, up to 14 per device)",
    )
    parser.add_argument(
        "--draw",
        type=Path,
        metavar="DIR",
        help="draw the results on copies of the images and videos, in this directory",
    )
    parser.add_argument(
        "--rules",
        choices=["detections", "annotations"],
        default="detections",
        help="the cropping rules of the original MiVOLO's demo (detections, the default) or of its "
        "evaluation (annotations)",
    )
    options.add_trim_and_spectrum_options(parser)
    video_group = parser.add_argument_group("video")
    video_group.add_argument(
        "--stride", type=options.parse_positive_integer, metavar="N", help="process every Nth frame"
    )
    video_group.add_argument("--start", type=float, metavar="SECONDS", help="start at this time")
    video_group.add_argument("--end", type=float, metavar="SECONDS", help="stop before this time")
    video_group.add_argument(
        "--min-track",
        type=options.parse_positive_integer,
        metavar="N",
        help="omit people who appear in fewer than N processed frames",
    )
    video_group.add_argument(
        "--follow-confidence",
        type=float,
        metavar="SCORE",
        help="the minimum score of a box that continues a track (default: half of --confidence)",
    )


def _parse_worker_count(text: str) -> int:
    return 0 if text == "0" else options.parse_positive_integer(text)


def run_command(arguments: Namespace) -> None:
    """Predict on the inputs in `arguments`. If any failed, raise a `UserError` at the end."""
    from mivolo_jax.inference.io.record_files import parse_record_path

    if arguments.output_directory is not None:
        _check_output_directory_arguments(arguments)
        task = _prepare_task(arguments, output_path=None)
        task.write_parts(arguments.output_directory, _get_job_settings(arguments, task))
        return
    output_path = parse_record_path(arguments.output)
    try:
        _prepare_task(arguments, output_path).write_records(output_path)
    except (KeyboardInterrupt, SystemExit):
        if output_path:
            log.warning(
                "Interrupted: nothing was written to %s. For a job that keeps its progress and "
                "resumes, pass --output-directory DIR instead of --output.",
                output_path,
            )
        raise


def _prepare_task(arguments: Namespace, output_path: Path | None) -> "PredictionTask":
    """Check the inputs and options, and then load the model and the detector."""
    from mivolo_jax.data.views import Views
    from mivolo_jax.inference.io.box_files import select_input_spectrum
    from mivolo_jax.inference.jobs.task import PredictionTask
    from mivolo_jax.inference.pipeline import Cropper

    shard = _choose_shard(arguments)
    inputs = _list_requested_inputs(arguments)
    video_options = _get_video_options(arguments, inputs)

    model = options.load_requested_model(arguments)
    spec = model.spec
    if isinstance(inputs, list):
        inputs = select_input_spectrum(inputs, spec, arguments.spectrum, arguments.boxes)
    _check_inputs_are_not_overwritten(arguments, inputs, output_path)
    detector = _load_detector_if_needed(arguments, spec, inputs)
    video_options.check_detector(detector)
    views = Views.of(spec, arguments.spectrum, arguments.rules, arguments.trim)
    cropper = Cropper(views, detector, worker_count=arguments.workers)
    return PredictionTask(
        inputs, shard, model, cropper, video_options, arguments.crops, arguments.draw
    )


def _check_output_directory_arguments(arguments: Namespace) -> None:
    from mivolo_jax.vision.video import parse_camera_index

    if not arguments.output_directory:
        raise UserError("--output-directory is empty. Pass a local path or a gs:// URL.")
    for source in arguments.inputs:
        if parse_camera_index(source) is not None:
            raise UserError(f"{source} is a camera, which cannot resume. Pass --output instead.")
    directory = Path(arguments.output_directory).resolve()
    if arguments.draw and arguments.draw.resolve().is_relative_to(directory):
        raise UserError(
            f"--draw {arguments.draw} is inside --output-directory, where Parquet readers would "
            "fail on the images. Choose a directory outside it."
        )


def _choose_shard(arguments: Namespace) -> "Shard":
    from mivolo_jax.inference.jobs.shards import Shard, detect_slurm_shard, parse_shard

    if arguments.shard is not None:
        return parse_shard(arguments.shard)
    # With --output, each Slurm task usually has separate inputs, so the default is no sharding.
    if arguments.output_directory is None:
        return Shard()
    shard = detect_slurm_shard()
    if shard.count > 1:
        log.info("This Slurm task takes shard %s of the inputs.", shard)
    return shard


def _get_job_settings(arguments: Namespace, task: "PredictionTask") -> "JobSettings":
    """Return the settings that must not change when an --output-directory job is resumed."""
    from mivolo_jax.inference.jobs.settings import collect_job_settings

    values = asdict(task.video_options) | {
        "crops": arguments.crops,
        "rules": arguments.rules,
        "trim": task.cropper.views.trim,
        "spectrum": arguments.spectrum,
        "draw": arguments.draw and str(arguments.draw),
    }
    values_by_option = {_format_option_name(name): value for name, value in values.items()}
    return collect_job_settings(
        task.model, arguments.model, task.cropper.detector, arguments.boxes, values_by_option
    )


def _format_option_name(attribute_name: str) -> str:
    return "--" + attribute_name.replace("_", "-")


def _list_requested_inputs(arguments: Namespace) -> "_Inputs":
    from mivolo_jax.inference.io.archives import is_archive
    from mivolo_jax.inference.io.box_files import list_box_file_inputs
    from mivolo_jax.inference.io.listing import InputListing, expand_list_arguments

    if not arguments.boxes:
        listing = InputListing(arguments.inputs, allow_videos=not arguments.crops)
        if not listing.list_paths and all(
            input_file.is_video for input_file in _iterate_named_inputs(listing)
        ):
            import_optional("norfair", "video")  # Fail before the model is loaded.
        return listing
    if arguments.detector:
        raise UserError("Pass --boxes or --detector, not both.")
    paths = expand_list_arguments(arguments.inputs)
    if archive := next(filter(is_archive, paths), None):
        raise UserError(f"--boxes cannot name the images in the archive {archive}. Extract it.")
    return list_box_file_inputs(paths, arguments.boxes, require_boxes=not arguments.crops)


def _iterate_named_inputs(inputs: "_Inputs") -> Iterator["Input"]:
    """Iterate over `inputs` without consuming it. @FILE lists and archives are not expanded."""
    from mivolo_jax.inference.io.inputs import expand_frames, get_input

    if isinstance(inputs, list):
        return map(get_input, inputs)
    return map(get_input, expand_frames(inputs.iterate_named_files(), inputs.allow_videos))


def _get_video_options(arguments: Namespace, inputs: "_Inputs") -> "VideoOptions":
    from mivolo_jax.inference.video.options import VideoOptions

    values = {field.name: getattr(arguments, field.name) for field in fields(VideoOptions)}
    overrides = {name: value for name, value in values.items() if value is not None}
    # An @FILE list is read lazily, so it may still name a video.
    may_contain_video = not isinstance(inputs, list) and inputs.allow_videos and inputs.list_paths
    if overrides and not may_contain_video and not _has_video(inputs):
        option = _format_option_name(next(iter(overrides)))
        raise UserError(f"{option} is for videos, but no input is read as a video. Omit it.")
    return VideoOptions(**overrides)


def _has_video(inputs: "_Inputs") -> bool:
    if isinstance(inputs, list) or not inputs.allow_videos:
        return False
    return inputs.has_listed_video or any(
        input_file.is_video for input_file in _iterate_named_inputs(inputs)
    )


def _check_inputs_are_not_overwritten(
    arguments: Namespace, inputs: "_Inputs", output_path: Path | None
) -> None:
    from mivolo_jax.files import check_outputs_differ_from_inputs
    from mivolo_jax.inference.io.annotated_paths import iterate_annotated_paths
    from mivolo_jax.inference.io.writers import get_tracks_path

    output_paths: Iterable[Path] = (
        [output_path, get_tracks_path(output_path)] if output_path else []
    )
    if arguments.draw and arguments.draw.exists():
        annotated_paths = iterate_annotated_paths(arguments.draw, _iterate_named_inputs(inputs))
        output_paths = itertools.chain(output_paths, annotated_paths)
    if isinstance(inputs, list):
        input_files = _iterate_named_inputs(inputs)
        list_paths = [arguments.boxes]
    else:
        input_files = inputs.iterate_named_files()
        list_paths = inputs.list_paths
    media_paths = itertools.chain.from_iterable(
        (input_file.path, input_file.thermal_path) for input_file in input_files
    )
    check_outputs_differ_from_inputs(output_paths, itertools.chain(list_paths, media_paths))


def _load_detector_if_needed(
    arguments: Namespace, spec: "Spec", inputs: "_Inputs"
) -> "Detector | None":
    from mivolo_jax.inference.predict import needs_detector

    is_detector_needed = needs_detector(spec, arguments.crops, has_box_file=bool(arguments.boxes))
    if is_detector_needed or arguments.detector or _has_video(inputs):
        return options.load_requested_detector(arguments)
    if arguments.confidence is not None:
        raise UserError("--confidence is a detector option, but no detector is used. Omit it.")
    return None
