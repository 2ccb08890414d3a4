"""Selecting an implementation, XLA or a GPU kernel, for each fused operation of a training run.

Implementations round differently, so all hosts use host 0's selection, and a resumed run reuses the
selection that is stored under the key "choices" in `run.json`.
"""

import json
import logging
from typing import Any

import jax
from ml_collections import ConfigDict

from mivolo_jax.errors import UserError
from mivolo_jax.inference.implementation import check_implementation, resolve_kernel_choices
from mivolo_jax.models.fused import table
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.runtime import resolve_dtype
from mivolo_jax.spec import Spec
from mivolo_jax.training.distributed import collectives

log = logging.getLogger(__name__)


def select_shared_implementations(
    config: ConfigDict, spec: Spec, stored_run: dict[str, Any] | None
) -> tuple[KernelChoices, dict[str, Any]]:
    """Return the implementations that host 0 selects, and their JSON form for `run.json`.

    All hosts must call this.

    Args:
        config: The run's config.
        spec: The model's architecture, preprocessing and outputs.
        stored_run: The content of `run.json` when resuming from a trained checkpoint, else None.
    """
    dtype = resolve_dtype(config.dtype)
    environment = table.describe_environment()
    are_hosts_identical = len(set(collectives.all_gather_strings(json.dumps(environment)))) == 1
    entries_json = ""
    with collectives.propagate_errors():
        check_implementation(config.implementation, dtype)
        if jax.process_index() == 0:
            implementations = KernelChoices()
            if config.implementation == "auto" and are_hosts_identical:
                implementations = _select_implementations(config, spec, environment, stored_run)
            elif config.implementation == "auto":
                log.warning("The hosts differ in GPU model or library versions, so all use XLA.")
            entries_json = json.dumps(implementations.to_entries())
    # Empty strings are omitted, so the result has only host 0's.
    (primary_entries_json,) = collectives.all_gather_strings(entries_json)
    entries = json.loads(primary_entries_json)
    forces_kernels = config.implementation == "triton"
    implementations = KernelChoices(KernelChoices.from_entries(entries).entries, forces_kernels)
    return implementations, table.make_record(environment, entries)


def _select_implementations(
    config: ConfigDict, spec: Spec, environment: dict[str, str], stored_run: dict[str, Any] | None
) -> KernelChoices:
    """Return the selection in `stored_run` if it is valid in `environment`, or else a new one."""
    if stored_run is not None and stored_run["config"].get("implementation", "auto") == "auto":
        if "choices" not in stored_run:  # runs of format version 2 and earlier always used XLA
            return KernelChoices()
        try:
            stored_environment, implementations = table.parse_record(stored_run["choices"])
        except ValueError as error:
            raise UserError(
                f"The entry 'choices' in the run's run.json is corrupt: {error}. Restore the file, "
                "or resume with config.implementation='xla'."
            ) from error
        if stored_environment == environment or not implementations.is_fused:
            return implementations
        log.warning(
            "The run's kernels were verified for %s, and the current environment is %s. "
            "Selecting them again, so rounding may differ from an uninterrupted run.",
            stored_environment,
            environment,
        )
    return resolve_kernel_choices(spec, resolve_dtype(config.dtype), "auto", is_training=True)
