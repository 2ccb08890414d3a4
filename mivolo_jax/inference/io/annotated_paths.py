"""Choosing the output paths of annotated copies: the inputs with their boxes drawn (--draw)."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mivolo_jax.files import check_outputs_differ_from_inputs
from mivolo_jax.inference.io.inputs import Input
from mivolo_jax.inference.io.path_set import PathSet
from mivolo_jax.vision.images import is_annotated_image
from mivolo_jax.vision.video import is_annotated_video


class AnnotatedPaths:
    """Assigns each input a path in `directory`, with the suffix -2, -3, ... if names conflict.

    The paths are distinct even on a case-insensitive file system. An existing file's path is never
    assigned, unless that file is an annotated copy from an earlier run.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._reserved_paths = PathSet()
        # The last numeric suffix that was tried, by lowercase preferred path.
        self._last_suffix_numbers: dict[str, int] = {}
        self._assigned_paths: dict[Input, Path] = {}

    def get_preferred_path(self, input_file: Input) -> Path:
        """Return the path in the directory that `input_file` gets if no name conflicts."""
        parts = input_file.name.replace(":", "_").split("/")
        path = self._directory.joinpath(*(part for part in parts if part != ".."))
        if input_file.frame is not None:
            path = path.with_stem(f"{path.stem}-frame{input_file.frame}")
        if input_file.is_video:
            return path.with_suffix(".mp4")
        if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            return path.with_suffix(".png")
        return path

    def reserve_path(self, input_file: Input) -> Path:
        """Return an unused path for `input_file`, which no later input receives."""
        path = preferred_path = self.get_preferred_path(input_file)
        key = str(preferred_path).lower()
        while not (_is_safe_to_write(path) and self._reserved_paths.add_if_new(str(path).lower())):
            suffix_number = self._last_suffix_numbers.get(key, 1) + 1
            self._last_suffix_numbers[key] = suffix_number
            path = preferred_path.with_stem(f"{preferred_path.stem}-{suffix_number}")
        return path

    def assign_path(self, input_file: Input) -> None:
        """Reserve a path for `input_file`, and store it for `pop_path`.

        Raises:
            UserError: If the annotated copy's path is that of `input_file` itself.
        """
        path = self.reserve_path(input_file)
        check_outputs_differ_from_inputs(
            [self.get_preferred_path(input_file), path], [input_file.path]
        )
        self._assigned_paths[input_file] = path

    def pop_path(self, input_file: Input) -> Path:
        """Remove and return the path that `assign_path` stored for `input_file`."""
        return self._assigned_paths.pop(input_file)


def iterate_annotated_paths(directory: Path, inputs: Iterable[Input]) -> Iterator[Path]:
    """Yield the preferred and the assigned path in `directory` for each of `inputs`."""
    annotated_paths = AnnotatedPaths(directory)
    for input_file in inputs:
        yield annotated_paths.get_preferred_path(input_file)
        yield annotated_paths.reserve_path(input_file)


def _is_safe_to_write(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    return is_annotated_video(path) if path.suffix == ".mp4" else is_annotated_image(path)
