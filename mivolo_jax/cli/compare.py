"""Compare a model's results in JAX and in PyTorch, layer by layer.

The exit status is 1 if a layer's error exceeds its tolerance.

examples:
  mivolo compare iitolstykh/mivolo_v2 --gradients --plot errors.png
  mivolo compare model.pth.tar --save pytorch.npz      # on a machine with PyTorch
  mivolo compare model.pth.tar --against pytorch.npz   # on a machine without it
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mivolo_jax.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo compare` to `parser`."""
    parser.add_argument("source", metavar="SOURCE", help=options.MODEL_SOURCES_HELP)
    input_group = parser.add_mutually_exclusive_group()
    input_group.add_argument(
        "--images", nargs="+", help="image files or directories to use instead of random inputs"
    )
    input_group.add_argument(
        "--count",
        type=options.parse_positive_integer,
        default=4,
        help="the number of random inputs (default: 4)",
    )
    input_group.add_argument(
        "--against",
        type=Path,
        metavar="NPZ",
        help="read the inputs and PyTorch's results from a file written by --save",
    )
    parser.add_argument(
        "--save", type=Path, metavar="NPZ", help="write the inputs and PyTorch's results to a file"
    )
    parser.add_argument(
        "--dtype",
        type=options.parse_names,
        default="float64,float32,bfloat16",
        help="comma-separated dtypes to compare (default: float64,float32,bfloat16)",
    )
    parser.add_argument(
        "--gradients", action="store_true", help="also compare parameter gradients, in float64"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the errors as JSON")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="plot the relative error by layer")
    options.add_weights_option(parser)
    options.add_conversion_options(parser)


def run_command(arguments: Namespace) -> int:
    """Run `mivolo compare` with the parsed `arguments`, and return its exit status."""
    from mivolo_jax import plots
    from mivolo_jax.files import check_outputs_differ_from_inputs, write_json
    from mivolo_jax.inference.io.inputs import list_inputs
    from mivolo_jax.numerics.workflow import compare
    from mivolo_jax.vision.images import read_image

    image_paths = [
        image_input.path for image_input in list_inputs(arguments.images or (), allow_videos=False)
    ]
    input_paths = [arguments.source, *image_paths]
    if arguments.against:
        input_paths.append(arguments.against)
    output_paths = [path for path in (arguments.save, arguments.json, arguments.plot) if path]
    check_outputs_differ_from_inputs(output_paths, input_paths)
    comparison = compare(
        arguments.source,
        images=[read_image(path) for path in image_paths] if image_paths else None,
        count=arguments.count,
        dtypes=arguments.dtype,
        gradients=arguments.gradients,
        save=arguments.save,
        against=arguments.against,
        weights=arguments.weights,
        **options.get_conversion_options(arguments),
    )
    print(comparison)
    if arguments.json:
        write_json(arguments.json, comparison.to_json())
    if arguments.plot:
        plots.save_figure(arguments.plot, comparison.plot_errors())
    return 0 if comparison.passed else 1
