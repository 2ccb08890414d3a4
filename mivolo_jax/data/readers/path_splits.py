"""Finding the splits that image paths declare, as in train/1.jpg or test_0001.jpg."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from mivolo_jax.data.readers.splits import (
    declares_split,
    is_unambiguous_split_name,
    mixes_training_and_other_splits,
)

# A directory beside a split directory, such as holdout/ beside train/, is a split of that name. The
# images get `_OTHER_SPLIT` instead if they are in no such directory, or if there are too many.
_OTHER_SPLIT = "other"
_MAX_SIBLING_SPLITS = 8
_FILE_NAME_PREFIX_PATTERN = re.compile(r"([A-Za-z]+)[_ -]?\d")


def find_path_splits(
    image_names: Iterable[str], class_names: Collection[str] = ()
) -> dict[str, str]:
    """Return the split of each image, or {} if the paths declare none.

    Args:
        image_names: Normalized paths with forward slashes, relative to the data directory.
        class_names: The names of the classes and people. A directory with such a name is not
            evidence of a split: train/ can be a class of vehicles, and Val/ a person.
    """
    directory_by_image = {name: name.rpartition("/")[0] for name in image_names}
    components_by_directory = {path: path.split("/") for path in directory_by_image.values()}
    levels = zip(*components_by_directory.values(), strict=False)
    common_levels = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    common_prefix = [names[0] for names in common_levels]

    # First try the directories below the common prefix, then the file names, then the prefix.
    suffix_by_directory = {
        directory: components[len(common_prefix) :]
        for directory, components in components_by_directory.items()
    }
    if split_by_directory := _find_directory_splits(suffix_by_directory, class_names):
        return {name: split_by_directory[path] for name, path in directory_by_image.items()}
    if split_by_image := _find_file_name_splits(directory_by_image):
        return split_by_image
    # Directories outside the data directory, such as /home/dev, do not describe the data.
    is_outside_data_directory = common_prefix[:1] == [".."]
    if not is_outside_data_directory and (split := _find_split_component(common_prefix[::-1])):
        return dict.fromkeys(directory_by_image, split)
    return {}


def _find_split_component(components: Sequence[str]) -> str:
    """Return the first of `components` that declares a split, or "".

    Names that satisfy `is_unambiguous_split_name` take precedence.
    """
    names = [name for name in components if declares_split(name)]
    return max(names, key=is_unambiguous_split_name, default="")


def _find_directory_splits(
    components_by_directory: Mapping[str, list[str]], class_names: Collection[str]
) -> dict[str, str]:
    """Return the split of each directory from its path components, or {} if they declare none."""
    split_by_directory = {
        directory: _find_split_component(components)
        for directory, components in components_by_directory.items()
    }
    split_names = set(split_by_directory.values())
    if "" not in split_names:
        return split_by_directory
    has_unambiguous_name = any(map(is_unambiguous_split_name, split_names.difference(class_names)))
    if not (has_unambiguous_name or mixes_training_and_other_splits(split_names)):
        return {}

    # The remaining directories are assigned by their component at the depth of the split names.
    split_depth = min(
        components_by_directory[directory].index(split)
        for directory, split in split_by_directory.items()
        if split
    )
    sibling_splits = {}
    for directory, components in components_by_directory.items():
        if not split_by_directory[directory]:
            sibling_name = components[split_depth] if split_depth < len(components) else ""
            sibling_splits[directory] = sibling_name or _OTHER_SPLIT
    if len(set(sibling_splits.values())) > _MAX_SIBLING_SPLITS:
        sibling_splits = dict.fromkeys(sibling_splits, _OTHER_SPLIT)
    return split_by_directory | sibling_splits


def _find_file_name_splits(image_names: Iterable[str]) -> dict[str, str]:
    """Map each image to its file name prefix, if the prefixes name training and other splits."""
    split_by_image = {}
    for name in image_names:
        match = _FILE_NAME_PREFIX_PATTERN.match(name.rpartition("/")[2])
        if not match:
            return {}
        split_by_image[name] = match[1]
    prefixes = set(split_by_image.values())
    if all(map(is_unambiguous_split_name, prefixes)) and mixes_training_and_other_splits(prefixes):
        return split_by_image
    return {}
