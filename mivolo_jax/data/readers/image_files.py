"""Finding the image files of a data set on disk."""

import os
from collections.abc import Mapping
from pathlib import Path

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.identifiers import list_unicode_forms
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.splits import SplitRequest, SplitSelection
from mivolo_jax.data.records import Record
from mivolo_jax.vision.directories import list_directory


def find_image_root(root: Path, *subdirectory_names: str, max_depth: int = 1) -> Path:
    """Descend into the directory that a data set's archive unpacks to.

    Args:
        root: The directory to start from.
        *subdirectory_names: The possible subdirectories, in order of precedence.
        max_depth: How many times to descend. Some copies nest the directory inside itself.

    Returns:
        The innermost such subdirectory, or `root` if there is none.
    """
    for _ in range(max_depth):
        candidates = [root / name for name in subdirectory_names]
        root = next((path for path in candidates if path.is_dir()), root)
    return root


def list_images(root: Path) -> tuple[list[str], list[ParsedRow]]:
    """Return the relative paths of the images in `root`, and a skipped row for each other file."""
    # Slicing is much faster than `Path.relative_to` on a large directory.
    prefix_length = 0 if root == Path() else len(os.path.join(root, ""))
    image_paths, other_paths = list_directory(root)
    image_names = [path.as_posix()[prefix_length:] for path in image_paths]
    other_names = [path.as_posix()[prefix_length:] for path in other_paths]
    return image_names, [(Record(name), "not an image") for name in other_names]


def select_split_images(
    image_names: list[str], split_by_image: Mapping[str, str], root: Path, request: SplitRequest
) -> tuple[list[str], SplitSelection]:
    """Select the images of a split.

    Args:
        image_names: Image paths relative to `root`.
        split_by_image: The result of `find_path_splits` for `image_names`.
        root: The image directory, for error messages.
        request: The split to select.

    Returns:
        The image names in the split, and the `SplitSelection`. If `split_by_image` is empty, all
        of `image_names` are returned.
    """
    if not split_by_image:
        return image_names, SplitSelection()
    selected_splits, selection = splits.select_split(request, split_by_image.values(), root)
    return [name for name in image_names if split_by_image[name] in selected_splits], selection


def find_stored_file_name(root: str, name: str) -> str | None:
    """Return `name` as the file system stores it under `root`, or None if there is no such file.

    The result can differ from `name` in Unicode normalization: macOS decomposes accented letters.
    """
    forms = list_unicode_forms(name)
    return next((form for form in forms if os.path.isfile(os.path.join(root, form))), None)
