"""Convert PyTorch weights to a checkpoint. PyTorch need not be installed.

If SOURCE is a training run's directory, only the model is copied, without the optimizer state.

example:
  mivolo convert model_imdb_cross_person_4.22_99.46.pth.tar mivolo_imdb
"""

import logging
from argparse import ArgumentParser, Namespace

from mivolo_jax.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo convert` to `parser`."""
    parser.add_argument("source", metavar="SOURCE", help=options.MODEL_SOURCES_HELP)
    parser.add_argument("output", metavar="OUT", help="a new directory")
    options.add_weights_option(parser)
    options.add_conversion_options(parser)


def run_command(arguments: Namespace) -> None:
    """Load `arguments.source`, and save it as a checkpoint in `arguments.output`."""
    from mivolo_jax.checkpoint.paths import resolve_path
    from mivolo_jax.checkpoint.storage import save_checkpoint
    from mivolo_jax.convert.loading import read_weights
    from mivolo_jax.files import check_path_is_new

    check_path_is_new(resolve_path(arguments.output))
    weights = read_weights(
        arguments.source, arguments.weights, **options.get_conversion_options(arguments)
    )
    save_checkpoint(arguments.output, weights)
    logging.getLogger(__name__).info("Wrote %s: %s", arguments.output, weights.spec.architecture)
