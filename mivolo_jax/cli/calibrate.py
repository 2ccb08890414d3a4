"""Fit age intervals on labelled rows, and store them in a copy of the model.

The rows need exact ages, and the model must not have been trained on them. The intervals have the
requested coverage only on data from the same distribution as these rows.

example:
  mivolo calibrate --model starter --dataset utkface --data UTKFace --output calibrated
"""

from argparse import ArgumentParser, Namespace

from mivolo_jax.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo calibrate` to `parser`."""
    options.add_model_options(parser)
    options.add_dataset_options(parser)
    parser.add_argument("--output", required=True, help="a new directory for the calibrated model")
    parser.add_argument(
        "--coverage",
        type=float,
        default=0.9,
        help="the fraction of people whose interval should contain their age (default: 0.9)",
    )
    options.add_detector_options(
        parser, default_description="none; an image without boxes is not cropped"
    )
    options.add_trim_and_spectrum_options(parser)


def run_command(arguments: Namespace) -> None:
    """Run `mivolo calibrate` with the parsed `arguments`.

    Prints one line for each calibrated combination of inputs, such as "face" or "face+body".
    """
    from mivolo_jax.checkpoint.paths import resolve_path
    from mivolo_jax.evaluation.calibration.workflow import calibrate_model, check_coverage
    from mivolo_jax.evaluation.detection import resolve_detector
    from mivolo_jax.files import check_path_is_new

    check_coverage(arguments.coverage)
    check_path_is_new(resolve_path(arguments.output))
    model = options.load_requested_model(arguments)
    dataset = options.read_requested_dataset(arguments, traits=["age"])
    detector, _ = resolve_detector(arguments.detector, arguments.confidence, model.dtype)
    calibrated_model = calibrate_model(
        model,
        dataset,
        arguments.coverage,
        detector=detector,
        allow_missing=arguments.allow_missing,
        trim=arguments.trim,
        spectrum=arguments.spectrum,
    )
    calibrated_model.save(arguments.output)
    calibration = calibrated_model.spec.calibration
    assert calibration
    for view_calibration in calibration.views:
        offsets = zip(view_calibration.lower, view_calibration.upper, strict=True)
        widths = [upper - lower for lower, upper in offsets]
        print(
            f"{view_calibration.view}: {view_calibration.sample_count:,} rows, "
            f"{100 * calibration.coverage:g}% intervals "
            f"of {min(widths):.1f} to {max(widths):.1f} years"
        )
