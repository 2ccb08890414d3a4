"""Verify and time the XLA and Triton implementations of each layer, and store the fastest.

Later commands, and mj.load, use the stored results for every model of the same architecture and
image size. Run this command once for each type of GPU, and again after upgrading JAX or Triton.

examples:
  mivolo tune
  mivolo tune --model runs/mine --train-batch-size 96
  mivolo tune --variant d2 --image-size 384 --two-views
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from mivolo_jax.cli import options
from mivolo_jax.errors import UserError
from mivolo_jax.runtime import enable_cpu_backend
from mivolo_jax.spec import DEFAULT_MODEL, VARIANTS, VoloArchitecture

if TYPE_CHECKING:
    from mivolo_jax.spec import Spec


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo tune` to `parser`."""
    model_or_variant = parser.add_mutually_exclusive_group()
    model_or_variant.add_argument(
        "--model", help=f"{options.MODEL_SOURCES_HELP} (default: {DEFAULT_MODEL})"
    )
    model_or_variant.add_argument(
        "--variant",
        choices=VARIANTS,
        help="a published architecture to tune, instead of a model file",
    )
    parser.add_argument(
        "--image-size",
        type=options.parse_positive_integer,
        metavar="PIXELS",
        help="the input height and width (default: the model's)",
    )
    parser.add_argument(
        "--two-views",
        action="store_true",
        help="with --variant, use two inputs, a face and a body, as MiVOLO does",
    )
    parser.add_argument(
        "--train-batch-size",
        type=options.parse_positive_integer,
        metavar="N",
        help="also tune training, for N samples per GPU in one forward pass",
    )
    options.add_dtype_option(parser)


def run_command(arguments: Namespace) -> int:
    """Run `mivolo tune` with the parsed `arguments`, and return its exit status."""
    enable_cpu_backend()

    from mivolo_jax.inference.implementation import require_kernels
    from mivolo_jax.runtime import resolve_dtype
    from mivolo_jax.tuning.run import get_inference_batch_sizes, tune_model

    is_volo_variant = isinstance(VARIANTS.get(arguments.variant), VoloArchitecture)
    if arguments.two_views and not is_volo_variant:
        raise UserError("--two-views needs --variant with one of d1 to d5.")
    require_kernels(resolve_dtype(arguments.dtype), "Tuning")  # fail before downloading a model
    spec = _get_requested_spec(arguments)
    if arguments.train_batch_size and spec.architecture.family == "befit":
        raise UserError(
            "--train-batch-size does not apply to a BEFiT model, whose encoders are trained "
            "separately. Pass an encoder's run directory as --model."
        )
    print(tune_model(spec, get_inference_batch_sizes(spec), dtype=arguments.dtype), flush=True)
    if train_batch_size := arguments.train_batch_size:
        report = tune_model(spec, [train_batch_size], is_training=True, dtype=arguments.dtype)
        print(f"\n{report}")
    return 0


def _get_requested_spec(arguments: Namespace) -> "Spec":
    """Return the description of --model or --variant, resized to --image-size."""
    from mivolo_jax.convert.loading import read_weights
    from mivolo_jax.convert.resizing import resize_spec
    from mivolo_jax.spec import Preprocessing, Spec, variant

    if arguments.variant:
        overrides = {"two_views": True} if arguments.two_views else {}
        architecture = variant(arguments.variant, outputs=3, **overrides)
        spec = Spec(architecture, Preprocessing(architecture.image_size))
    else:
        spec = read_weights(arguments.model or DEFAULT_MODEL).spec
    return resize_spec(spec, arguments.image_size or spec.preprocessing.size)
