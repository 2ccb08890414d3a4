"""Train a model, or resume the run in a run directory.

Any key of the config can be set as --config.KEY=VALUE. --list-keys prints them all, and
docs/training.md explains each.

examples:
  mivolo train --list-keys
  mivolo train --config smoke --workdir runs/smoke --config.steps=50
"""

import logging
from argparse import ArgumentParser, Namespace

from mivolo_jax.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo train` to `parser`."""
    parser.add_argument(
        "--config", help="a bundled config's name, or a Python file with get_config()"
    )
    workdir_or_list_keys = parser.add_mutually_exclusive_group(required=True)
    workdir_or_list_keys.add_argument("--workdir", help="the run directory, local or gs://")
    workdir_or_list_keys.add_argument(
        "--list-keys",
        action="store_true",
        help="print every config key, with its value in --config or else its default",
    )


def run_command(arguments: Namespace) -> int:
    """Run `mivolo train` with the parsed `arguments`, and return its exit status."""
    from mivolo_jax.training.config import default_config
    from mivolo_jax.training.config.loading import list_bundled_configs, load_config
    from mivolo_jax.training.config.validation import describe_keys

    if arguments.config:
        config = load_config(
            arguments.config, arguments.overrides, validate=not arguments.list_keys
        )
    elif arguments.list_keys and not arguments.overrides:
        config = default_config()
    else:
        bundled_names = ", ".join(list_bundled_configs())
        raise UserError(f"--config is required. Pass a Python file, or one of: {bundled_names}.")
    if arguments.list_keys:
        print(describe_keys(config))
        return 0

    from mivolo_jax.training.distributed import collectives
    from mivolo_jax.training.distributed.interrupts import Interrupted
    from mivolo_jax.training.loop import complete_run
    from mivolo_jax.training.run_setup import open_run

    try:
        with open_run(config, arguments.workdir) as training_run:
            complete_run(training_run)
    except Interrupted as interruption:
        logging.getLogger(__name__).warning("%s", interruption)
        return 143  # 128 + SIGTERM, so that a scheduler does not treat the run as complete
    except UserError as error:
        logging.getLogger(__name__).error("mivolo train: %s", error)
        collectives.abort_if_distributed(1)
        return 1
    return 0
