"""Export a model for PyTorch, StableHLO or ONNX.

With --format torch, the suffix of OUT selects the layout:
  .pth.tar   a file in the format of the original MiVOLO code
  no suffix  a Hugging Face model directory with a model card; for an age model, transformers'
             AutoModel and AutoImageProcessor can load it

StableHLO and ONNX graphs take uint8 crops, and return ages in years and class probabilities.

examples:
  mivolo export runs/mine/best exported --format torch --evaluation report
  mivolo export runs/mine mine.onnx --format onnx
"""

from argparse import ArgumentParser, Namespace

from mivolo_jax.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo export` to `parser`."""
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_SOURCES_HELP)
    parser.add_argument("output", metavar="OUT", help="a new file or directory")
    parser.add_argument("--format", required=True, choices=["torch", "stablehlo", "onnx"])
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="the compute dtype; bfloat16 requires --format stablehlo",
    )
    options.add_weights_option(parser)
    parser.add_argument(
        "--evaluation",
        dest="evaluations",
        action="append",
        default=[],
        metavar="DIRECTORY",
        help="an output directory of `mivolo eval`, whose metrics are added to the model card; can "
        "be repeated (default: the evaluations of these weights inside the run directory)",
    )
    parser.add_argument(
        "--run",
        dest="run_directory",
        metavar="RUN",
        help="the directory of the training run to describe in the model card; needed only if "
        "MODEL was copied out of that directory",
    )


def run_command(arguments: Namespace) -> None:
    """Load `arguments.model`, and write it to `arguments.output` in `arguments.format`."""
    from mivolo_jax.publishing.workflow import export

    export(
        arguments.model,
        arguments.output,
        format=arguments.format,
        dtype=arguments.dtype,
        weights=arguments.weights,
        run=arguments.run_directory,
        evaluations=arguments.evaluations,
    )
