"""Convert a data set to TFDS ArrayRecord files, which are fast to read from network storage.

Use the result with --dataset prepared --data OUTPUT.

example:
  mivolo prepare --dataset fairface --data fairface --split train,val --output fairface_tfds
"""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mivolo_jax.cli import options

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo prepare` to `parser`."""
    options.add_multi_split_options(parser)
    parser.add_argument(
        "--output", required=True, type=Path, help="the output directory, which must not exist"
    )


def run_command(arguments: Namespace) -> None:
    """Run `mivolo prepare` with the parsed `arguments`."""
    from mivolo_jax.data.readers.prepared_format import make_tfds_split_name, prepare_dataset
    from mivolo_jax.data.records import Dataset
    from mivolo_jax.errors import UserError
    from mivolo_jax.files import check_path_is_new

    check_path_is_new(arguments.output)  # before reading, which can take minutes
    datasets_by_split: dict[str, Dataset] = {}
    # Keep unlabelled rows: training may use another column as the label, or use distillation.
    for dataset in options.read_requested_splits(arguments, keep_unlabelled=True):
        if len(dataset) == 0:
            raise UserError(
                f"None of the images named in {', '.join(dataset.sources)} is in {arguments.data}. "
                "Set --data to the directory that the image names are relative to."
            )
        tfds_name = make_tfds_split_name(dataset.split)
        existing_split = datasets_by_split.setdefault(tfds_name, dataset).split
        if existing_split != dataset.split:
            raise UserError(
                f"The splits {existing_split!r} and {dataset.split!r} would both be stored as "
                f"{tfds_name!r}, because TFDS allows only ASCII letters, digits and underscores. "
                "Rename one of them."
            )
    prepare_dataset(datasets_by_split, arguments.output)
    log.info("Wrote %s with the splits %s", arguments.output, ", ".join(datasets_by_split))
