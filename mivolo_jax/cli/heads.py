"""Train BEFiT's trait heads on stored embeddings, and save them with their encoders as one model.

A trait is an attribute to predict, such as age or weight, and the embeddings come from
`mivolo embed`. If --model already has heads, they are kept. Prints the metrics on the subjects
(people) that are held out for validation.

example:
  mivolo heads --model facebook/dinov2-small --visible faces.npz --data faces \\
      --annotations labels.csv --traits gender,age,weight --output befit
"""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

from mivolo_jax.cli import options
from mivolo_jax.spec import SPECTRA


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo heads` to `parser`."""
    parser.add_argument(
        "--config",
        help="a config whose `heads` section has the hyperparameters (default: the BEFiT paper's)",
    )
    parser.add_argument(
        "--model", required=True, help="the encoder, or a BEFiT model to add heads to"
    )
    parser.add_argument("--thermal-model", help="the thermal encoder, if it differs from --model")
    parser.add_argument("--visible", metavar="NPZ", help="embeddings of the visible images")
    parser.add_argument("--thermal", metavar="NPZ", help="embeddings of the thermal images")
    options.add_dataset_options(parser)
    parser.add_argument(
        "--traits",
        required=True,
        type=options.parse_names,
        help="the annotation columns to predict, comma-separated",
    )
    parser.add_argument(
        "--subject",
        metavar="COLUMN",
        help="the column that identifies the person (default: `subject`, or else `label`)",
    )
    parser.add_argument(
        "--missing-values",
        metavar="WORDS",
        help="which of the words none, NA, null and unknown mark a missing value in a categorical "
        "column, comma-separated; pass '' to treat all four as class names",
    )
    parser.add_argument(
        "--val-share",
        type=float,
        default=0.2,
        help="the fraction of subjects to hold out (default: 0.2)",
    )
    parser.add_argument(
        "--fit-alpha",
        action="store_true",
        help="fit the weights that fuse the visible and thermal scores, on the held-out pairs",
    )
    parser.add_argument(
        "--epochs",
        type=options.parse_positive_integer,
        help="the number of epochs (default: the config's, or 20)",
    )
    parser.add_argument("--seed", type=int, help="the random seed (default: the config's, or 0)")
    parser.add_argument("--output", required=True, help="a new directory for the model")


def run_command(arguments: Namespace) -> None:
    """Run `mivolo heads` with the parsed `arguments`."""
    from mivolo_jax.befit.embeddings import Embeddings
    from mivolo_jax.befit.heads import HeadRecipe
    from mivolo_jax.befit.train import train_befit
    from mivolo_jax.checkpoint.paths import resolve_path
    from mivolo_jax.checkpoint.storage import save_checkpoint
    from mivolo_jax.convert.loading import read_weights
    from mivolo_jax.data.csv.csv_table import normalize_column_name
    from mivolo_jax.data.readers.splits import TRAINING_SPLITS
    from mivolo_jax.errors import UserError
    from mivolo_jax.files import check_path_is_new
    from mivolo_jax.training.config import parse_optional_list
    from mivolo_jax.training.config.loading import load_config

    check_path_is_new(resolve_path(arguments.output))
    traits = list(map(normalize_column_name, arguments.traits))
    config = load_config(arguments.config) if arguments.config else None
    recipe = HeadRecipe.from_config(config)
    if arguments.epochs is not None:
        recipe = dataclasses.replace(recipe, epochs=arguments.epochs)
    if arguments.seed is not None:
        if not 0 <= arguments.seed < 2**31:
            raise UserError(f"--seed is {arguments.seed}. It must be from 0 to {2**31 - 1}.")
        recipe = dataclasses.replace(recipe, seed=arguments.seed)
    embedding_paths = {spectrum: getattr(arguments, spectrum) for spectrum in SPECTRA}
    weights, metrics = train_befit(
        read_weights(arguments.model),
        {spectrum: Embeddings.load(path) for spectrum, path in embedding_paths.items() if path},
        options.read_requested_dataset(
            arguments,
            preferred_splits=TRAINING_SPLITS,
            traits=traits,
            missing_values=parse_optional_list(arguments.missing_values),
        ),
        traits,
        thermal_encoder=read_weights(arguments.thermal_model) if arguments.thermal_model else None,
        subject_column=arguments.subject,
        validation_fraction=arguments.val_share,
        fit_fusion=arguments.fit_alpha,
        recipe=recipe,
    )
    save_checkpoint(arguments.output, weights)
    print(json.dumps(metrics, indent=2))
