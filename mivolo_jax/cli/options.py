"""Command-line options that several commands share, and the functions that read their values."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

from mivolo_jax.spec import DEFAULT_MODEL, IMPLEMENTATIONS

if TYPE_CHECKING:
    from mivolo_jax.data.labels import GenderCodes
    from mivolo_jax.data.records import Dataset
    from mivolo_jax.inference.model import Model

# 'starter' is the small pretrained face model that ships in the package.
MODEL_SOURCES_HELP = (
    "a Hugging Face Hub id, a weights file, a model or training run directory, or 'starter'"
)


def parse_positive_integer(text: str) -> int:
    """Return `text` as an integer above 0, or raise `ArgumentTypeError`."""
    if not text.isdigit() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_names(text: str) -> list[str]:
    """Return the comma-separated names in `text`, in order, without duplicates or empty names."""
    names = (name.strip() for name in text.split(","))
    return list(dict.fromkeys(name for name in names if name))


def add_dtype_option(parser: ArgumentParser) -> None:
    """Add `--dtype` to `parser`."""
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="compute dtype (default: bfloat16 on a GPU or TPU, float32 on the CPU)",
    )


def add_weights_option(parser: ArgumentParser) -> None:
    """Add `--weights` to `parser`."""
    parser.add_argument(
        "--weights",
        choices=["averaged", "raw"],
        help="for a training checkpoint or run, the moving average of the weights or the raw "
        "weights (default: averaged, if available)",
    )


def add_model_options(parser: ArgumentParser, default: str | None = DEFAULT_MODEL) -> None:
    """Add `--model`, `--weights`, `--dtype` and `--implementation`.

    Args:
        parser: The command's parser.
        default: The default of `--model`. None makes the option required.
    """
    help_text = MODEL_SOURCES_HELP
    if default:
        help_text += f" (default: {default})"
    parser.add_argument("--model", default=default, required=not default, help=help_text)
    add_weights_option(parser)
    add_dtype_option(parser)
    parser.add_argument(
        "--implementation",
        choices=IMPLEMENTATIONS,
        default="auto",
        help="how to compute the layers (default: auto, which uses the Triton kernels that "
        "`mivolo tune` has verified, and otherwise XLA)",
    )


def load_requested_model(arguments: Namespace) -> "Model":
    """Load the model that `arguments` selects through the options of `add_model_options`."""
    from mivolo_jax.inference.model import load

    return load(
        arguments.model,
        arguments.dtype,
        implementation=arguments.implementation,
        weights=arguments.weights,
    )


def add_detector_options(
    parser: ArgumentParser,
    detector_group: Any = None,
    default_description: str = "the MiVOLO paper's YOLOv8, licensed under AGPL-3.0",
) -> None:
    """Add `--detector` and `--confidence`.

    Args:
        parser: The command's parser.
        detector_group: An argument group of `parser` that receives `--detector`, or None.
        default_description: The description of the default detector in `--help`.
    """
    (detector_group or parser).add_argument(
        "--detector",
        help="a YOLOv8 .pt file, a YuNet .onnx file, a directory that contains either, 'yunet', or "
        f"a Hugging Face Hub id (default: {default_description})",
    )
    parser.add_argument(
        "--confidence",
        type=float,
        help="minimum detection score (default: 0.4 for YOLOv8, 0.7 for YuNet)",
    )


def load_requested_detector(arguments: Namespace) -> Any:
    """Load the detector that `arguments` selects through the options of `add_detector_options`."""
    from mivolo_jax.inference.detectors.loading import DEFAULT_DETECTOR, load_detector

    source = arguments.detector or DEFAULT_DETECTOR
    return load_detector(source, arguments.confidence, arguments.dtype)


def add_dataset_options(parser: ArgumentParser) -> None:
    """Add the options that select one split of a dataset to `parser`."""
    _add_dataset_location_options(parser)
    parser.add_argument("--split", default="", help="the split name, such as train, test or all")


def add_multi_split_options(parser: ArgumentParser) -> None:
    """Add the options that select several splits of a dataset to `parser`."""
    _add_dataset_location_options(parser)
    parser.add_argument(
        "--split",
        type=parse_names,
        default=[],
        help="comma-separated split names, such as train,val (default: every split)",
    )


def _add_dataset_location_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dataset",
        default="csv",
        help="the format: csv (default), lagenda, imdb, utkface, fairface, adience, agedb, cacd, "
        "celeba, folder, prepared, or tfds:NAME",
    )
    parser.add_argument("--data", required=True, help="the image directory")
    parser.add_argument(
        "--annotations", help="the annotation file or its directory, if it is outside --data"
    )
    parser.add_argument(
        "--allow-missing", action="store_true", help="skip missing and unreadable images"
    )
    add_gender_code_options(parser)


def add_gender_code_options(parser: ArgumentParser) -> None:
    """Add `--male` and `--female` to `parser`."""
    parser.add_argument(
        "--male", type=int, metavar="N", help="the code for male, if gender labels are integers"
    )
    parser.add_argument(
        "--female",
        type=int,
        metavar="N",
        help="the code for female (default: whichever of 0 and 1 is not --male)",
    )


def get_gender_codes(arguments: Namespace) -> "GenderCodes":
    """Return the values of `--male` and `--female` in `arguments`."""
    from mivolo_jax.data.labels import GenderCodes

    return GenderCodes(arguments.male, arguments.female)


def read_requested_dataset(arguments: Namespace, **reader_options: Any) -> "Dataset":
    """Read the split that is selected through the options of `add_dataset_options`.

    Args:
        arguments: The parsed command line.
        reader_options: Additional keyword arguments for `read_dataset`.
    """
    from mivolo_jax.data.readers.datasets import read_dataset

    return read_dataset(split=arguments.split, **_get_reader_arguments(arguments), **reader_options)


def read_requested_splits(arguments: Namespace, **reader_options: Any) -> list["Dataset"]:
    """Read one dataset per split that is selected through the options of `add_multi_split_options`.

    Args:
        arguments: The parsed command line.
        reader_options: Additional keyword arguments for `read_splits`.
    """
    from mivolo_jax.data.readers.datasets import read_splits

    return read_splits(
        split_names=arguments.split, **_get_reader_arguments(arguments), **reader_options
    )


def _get_reader_arguments(arguments: Namespace) -> dict[str, Any]:
    return {
        "name": arguments.dataset,
        "path": arguments.data,
        "annotations": arguments.annotations,
        "allow_missing": arguments.allow_missing,
        "gender_codes": get_gender_codes(arguments),
    }


def add_conversion_options(parser: ArgumentParser) -> None:
    """Add options to `parser` for the settings that cannot be inferred from a state dict."""
    parser.add_argument(
        "--age-scale",
        nargs=3,
        type=float,
        metavar=("MIN", "MAX", "AVG"),
        help="the age normalization in years, if the weights file does not store it",
    )
    parser.add_argument(
        "--classifier",
        action="store_true",
        help="treat a model with 1 or 3 outputs as a classifier, not as an age and gender model",
    )
    parser.add_argument(
        "--heads",
        type=parse_positive_integer,
        help="the number of attention heads, if the width matches no published variant",
    )
    parser.add_argument(
        "--normalization",
        choices=["imagenet", "half"],
        help="pixel normalization: half (mean and std 0.5) for BEiT, imagenet for BEiT v2",
    )
    parser.add_argument(
        "--ignore-settings",
        type=parse_names,
        default=(),
        metavar="NAMES",
        help="comma-separated settings in the weights file to ignore instead of rejecting them as "
        "unsupported; name only settings that do not affect the predictions",
    )


def get_conversion_options(arguments: Namespace) -> dict[str, Any]:
    """Return the options of `add_conversion_options` in `arguments`, as keywords for `mj.load`."""
    names = ("age_scale", "classifier", "heads", "normalization", "ignore_settings")
    return {name: getattr(arguments, name) for name in names}


def add_spectrum_option(parser: ArgumentParser) -> None:
    """Add `--spectrum` to `parser`."""
    parser.add_argument(
        "--spectrum",
        choices=["visible", "thermal"],
        help="the spectrum of the images; for visible and thermal pairs, the one to use",
    )


def add_trim_and_spectrum_options(parser: ArgumentParser) -> None:
    """Add `--trim` and `--spectrum` to `parser`."""
    parser.add_argument(
        "--trim",
        action=BooleanOptionalAction,
        help="cut off the black borders that remain in a body crop after other people are erased "
        "(default: the setting that the model was trained with)",
    )
    add_spectrum_option(parser)
