"""Tuning tables: JSON files that store the implementation which `mivolo tune` chose per operation.

A table is valid for one environment: a GPU model and a set of library versions.
"""

import functools
import logging
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from mivolo_jax import integrity, runtime
from mivolo_jax.errors import UserError
from mivolo_jax.files import read_json, write_json
from mivolo_jax.models.fused.choices import Entries, KernelChoices

log = logging.getLogger(__name__)

# Increment this after any change to what a kernel computes or how it is launched. That invalidates
# every tuning table, since they were verified against the old code.
KERNEL_REVISION = 1
SHIPPED_DIRECTORY = Path(__file__).parent / "tables"


def get_user_directory() -> Path:
    """Return the directory in which `mivolo tune` stores its tables."""
    return Path(
        os.environ.get("MIVOLO_TUNING_DIRECTORY") or runtime.get_cache_directory() / "tuning"
    )


def describe_environment() -> dict[str, str]:
    """Return the GPU model and the versions for which a table is valid."""
    versions = {name: _get_version(name) for name in ("jax", "jaxlib", "triton", "jax-triton")}
    return {
        "device": jax.local_devices()[0].device_kind,
        **versions,
        "kernels": str(KERNEL_REVISION),
    }


@functools.cache
def _get_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "absent"


def _get_file_prefix(environment: dict[str, str]) -> str:
    return re.sub(r"\W+", "-", environment["device"])


def get_table_path(directory: Path, environment: dict[str, str]) -> Path:
    """Return the table's path in `directory`. Each `environment` has a separate file."""
    return (
        directory
        / f"{_get_file_prefix(environment)}.{integrity.compute_json_checksum(environment):08x}.json"
    )


def parse_record(record: Any) -> tuple[dict[str, str], KernelChoices]:
    """Return the environment and the choices in a result of `make_record`.

    Raises:
        ValueError: If `record` is malformed or its checksum does not match.
    """
    try:
        content = {"environment": dict(record["environment"]), "operations": record["operations"]}
        choices, checksum = KernelChoices.from_entries(content["operations"]), record["checksum"]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its structure is wrong ({error!r})") from error
    if checksum != integrity.compute_json_checksum(content):
        raise ValueError("its checksum does not match its content")
    if any(batch_size < 1 for _, batch_size, _ in choices.entries):
        raise ValueError("it has a batch size below 1")
    return content["environment"], choices


def make_record(environment: dict[str, str], entries: Entries) -> dict[str, Any]:
    """Return `entries` as JSON data, with the `environment` they are valid for and a checksum."""
    content = {"environment": environment, "operations": entries}
    return content | {"checksum": integrity.compute_json_checksum(content)}


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def read_table(path: Path, environment: dict[str, str]) -> Entries:
    """Return the entries at `path`. For a corrupt or stale table, warn and return no entries."""
    if not os.path.lexists(path):
        return {}
    try:
        stored_environment, choices = parse_record(read_json(path))
    except (UserError, OSError, ValueError) as error:
        _warn_once(f"Ignoring the corrupt tuning table {path}: {str(error).rstrip('.')}.")
        return {}
    differences = [
        f"{name} {stored_environment.get(name)} (now {value})"
        for name, value in environment.items()
        if stored_environment.get(name) != value
    ]
    if differences:
        _warn_once(f"Ignoring the stale tuning table {path}: it is for {', '.join(differences)}.")
        return {}
    return choices.to_entries()


def load_entries() -> Entries:
    """Return this environment's entries. The user's table overrides the one in the package."""
    environment, directory = describe_environment(), get_user_directory()
    user_path = get_table_path(directory, environment)
    if not user_path.exists():  # pick a table for other versions, to warn that it is stale
        stale_paths = sorted(directory.glob(f"{_get_file_prefix(environment)}.*.json"))
        user_path = stale_paths[-1] if stale_paths else user_path
    shipped_entries = read_table(get_table_path(SHIPPED_DIRECTORY, environment), environment)
    return {**shipped_entries, **read_table(user_path, environment)}


def store_entries(entries: Entries) -> Path:
    """Add `entries` to the user's table for this environment, and return its path."""
    environment = describe_environment()
    path = get_table_path(get_user_directory(), environment)
    merged_entries = {**read_table(path, environment), **entries}
    write_json(path, make_record(environment, dict(sorted(merged_entries.items()))))
    return path
