"""Saves and loads one checkpoint with Orbax.

A checkpoint is a directory of *items*, each of which is a named pytree of arrays:

- `variables`: the Flax collections that inference uses.
- `carried`, in a converted model: `Weights.passthrough_tensors`.
- `training`, in a training run: the additional state for resuming, such as the optimizer state.

The JSON metadata has the format version, the model's `Spec` and, since format 2, a checksum of the
spec and of each item.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.errors import (
    make_corruption_error,
    translate_read_errors,
    translate_write_errors,
)
from mivolo_jax.checkpoint.paths import is_remote, resolve_path
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, check_path_is_new, write_atomically
from mivolo_jax.spec import Spec

FORMAT_VERSION = 3


def _build_metadata(spec: Spec, items: dict[str, Any]) -> dict[str, Any]:
    spec_json = spec.to_json()
    checksums = {name: integrity.compute_checksum(tree) for name, tree in items.items()}
    checksums["spec"] = integrity.compute_json_checksum(spec_json)
    return {"format_version": FORMAT_VERSION, "spec": spec_json, "checksums": checksums}


def _build_items(weights: Weights) -> dict[str, Any]:
    items = {"variables": weights.variables}
    if weights.passthrough_tensors:
        items["carried"] = weights.passthrough_tensors
    return items


def save_checkpoint(path: PathLike, weights: Weights) -> None:
    """Write a checkpoint atomically. In a multi-host program, every host must call this.

    Args:
        path: A local or remote directory that is empty or does not exist.
        weights: The model to store.

    Raises:
        UserError: If `path` is not empty, a variable is not finite, or the write fails.
    """
    directory = resolve_path(path)
    check_path_is_new(directory)
    items = _build_items(weights)
    items["variables"] = jax.tree.map(np.asarray, weights.variables)
    if non_finite_path := integrity.find_non_finite_leaf(items["variables"]):
        raise UserError(f"The weights {non_finite_path} are not finite, so {path} was not written.")
    metadata = _build_metadata(weights.spec, items)
    with translate_write_errors(directory):
        if is_remote(path) or jax.process_count() > 1:
            # Every host must pass the same directory, so this relies on Orbax's atomic commit.
            ocp.save_checkpointables(os.fspath(directory), items, custom_metadata=metadata)
        else:
            with write_atomically(directory) as temporary_path:
                ocp.save_checkpointables(os.fspath(temporary_path), items, custom_metadata=metadata)


def save_checkpoint_async(
    directory: epath.Path, weights: Weights, training_state: Any
) -> Future[None]:
    """Copy the arrays to the host, then write them in the background. Every host must call this.

    Args:
        directory: The absolute path or URL of the new checkpoint.
        weights: The model to store.
        training_state: The additional pytree for resuming, such as the optimizer state and step.

    Returns:
        A future that completes when the checkpoint is committed, or raises `UserError` if the
        write fails.
    """
    future: Future[None] = Future()

    def wait_for_commit(response: Any) -> None:
        try:
            with translate_write_errors(directory):
                response.result()
            future.set_result(None)
        except UserError as error:
            future.set_exception(error)

    items = _build_items(weights) | {"training": training_state}
    metadata = _build_metadata(weights.spec, items)
    try:
        with translate_write_errors(directory):
            response = ocp.save_checkpointables_async(directory, items, custom_metadata=metadata)
        threading.Thread(target=wait_for_commit, args=[response], daemon=True).start()
    except UserError as error:
        future.set_exception(error)
    return future


def _check_entries_are_readable(directory: epath.Path) -> None:
    """Read `directory` to expose access errors, which Orbax would report as missing metadata."""
    with translate_read_errors(directory):
        for path in directory.iterdir():
            if path.is_dir():
                list(path.iterdir())
            else:
                path.read_bytes()


def _read_metadata(directory: epath.Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the validated JSON metadata, and each item's tree of array shapes and dtypes."""
    with translate_read_errors(directory):
        orbax_metadata = ocp.checkpointables_metadata(directory)
    metadata = orbax_metadata.custom_metadata
    if not isinstance(metadata, dict) or not isinstance(metadata.get("format_version"), int):
        _check_entries_are_readable(directory)
        raise make_corruption_error(directory, "its metadata has no format_version")
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{directory} has format version {metadata['format_version']}, but this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade mivolo_jax."
        )
    if "spec" not in metadata:
        raise make_corruption_error(directory, "its metadata has no spec")
    if _has_checksums(metadata):
        spec_checksum = integrity.compute_json_checksum(metadata["spec"])
        if spec_checksum != metadata.get("checksums", {}).get("spec"):
            raise make_corruption_error(directory, "its spec does not match its checksum")
    item_metadata = orbax_metadata.metadata
    if any(tree is None for tree in item_metadata.values()):
        _check_entries_are_readable(directory)
    return metadata, item_metadata


def _has_checksums(metadata: dict[str, Any]) -> bool:
    return metadata["format_version"] >= 2


def _load_items(
    directory: epath.Path, abstract_items: dict[str, Any], metadata: dict[str, Any]
) -> dict[str, Any]:
    """Load the items in `abstract_items`, and verify their checksums and finiteness."""
    with translate_read_errors(directory):
        items = ocp.load_checkpointables(directory, abstract_items)
    if _has_checksums(metadata):
        for name, tree in items.items():
            if integrity.compute_checksum(tree) != metadata["checksums"].get(name):
                raise make_corruption_error(directory, f"`{name}` does not match its checksum")
    if non_finite_path := integrity.find_non_finite_leaf(items.get("variables")):
        raise make_corruption_error(directory, f"{non_finite_path} is not finite")
    return items


def load_checkpoint(directory: epath.Path, parse_spec: Callable[[dict[str, Any]], Spec]) -> Weights:
    """Load a model as NumPy arrays, regardless of the devices that it was saved from.

    Args:
        directory: The absolute path or URL of the checkpoint.
        parse_spec: The inverse of `Spec.to_json`.

    Raises:
        UserError: If the checkpoint is corrupt, cannot be accessed, or has a newer format.
    """
    metadata, item_metadata = _read_metadata(directory)
    try:
        spec = parse_spec(metadata["spec"])
    except (KeyError, TypeError) as error:  # a field is missing or unknown
        raise UserError(
            f"The spec in {directory} cannot be parsed ({error!r}). Load it with the version of "
            "mivolo_jax, and of any custom model family, that saved it."
        ) from error
    model_metadata = {
        name: item_metadata[name] for name in ("variables", "carried") if name in item_metadata
    }
    abstract_items = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), model_metadata)
    items = _load_items(directory, abstract_items, metadata)
    return Weights(spec, items["variables"], passthrough_tensors=items.get("carried", {}))


def load_training_state(directory: epath.Path) -> dict[str, Any] | None:
    """Return the item `training` of the checkpoint `directory` as NumPy arrays, or None."""
    metadata, item_metadata = _read_metadata(directory)
    if "training" not in item_metadata:
        return None
    abstract_state = jax.tree.map(
        lambda leaf: np.empty(leaf.shape, leaf.dtype), item_metadata["training"]
    )
    return _load_items(directory, {"training": abstract_state}, metadata)["training"]


def restore_checkpoint(directory: epath.Path, abstract_items: dict[str, Any]) -> dict[str, Any]:
    """Load selected items of a checkpoint onto devices. Every host must call this.

    Args:
        directory: The absolute path or URL of the checkpoint.
        abstract_items: For each item to load, by name, a pytree that gives the shape, dtype and
            sharding of its arrays.

    Returns:
        The loaded pytrees, with the keys and structure of `abstract_items`.

    Raises:
        UserError: If the checkpoint is corrupt, cannot be accessed, has a newer format, or does not
            match `abstract_items`.
    """
    metadata, _ = _read_metadata(directory)
    return _load_items(directory, abstract_items, metadata)
