"""The reader for the `folder` layout, which has one directory per class."""

from pathlib import Path

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.image_files import list_images, select_split_images
from mivolo_jax.data.readers.path_splits import find_path_splits
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.readers.splits import SplitSelection
from mivolo_jax.data.records import Record
from mivolo_jax.errors import UserError

# This text is written to skipped.csv. "folder" is the name of the layout.
_NO_CLASS_REASON = "not in a class folder"


def read_class_directories(request: ReadRequest) -> ReadResult:
    """Read `request` from images in CLASS/, CLASS/SPLIT/ or SPLIT/CLASS/ directories."""
    root = request.root
    directories = [
        path
        for path in sorted(root.iterdir())
        if path.is_dir() and not path.name.startswith((".", "_"))
    ]
    if not any(_is_split_directory(directory, request) for directory in directories):
        image_names, non_image_rows = list_images(root)
        class_names = {directory.name for directory in directories}
        split_by_image = find_path_splits(image_names, class_names)
        image_names, selection = select_split_images(
            image_names, split_by_image, root, request.split
        )
        rows = [_make_class_row(name, path_in_split=name) for name in image_names]
        return ReadResult(rows + non_image_rows, root, annotation_files=(), split=selection)

    if request.split.normalized_name == splits.ALL_SPLITS:
        image_names, non_image_rows = list_images(root)
        rows = [_make_class_row(name, path_in_split=name.partition("/")[2]) for name in image_names]
        return ReadResult(rows + non_image_rows, root, annotation_files=(), split=SplitSelection())

    directory_names = [directory.name for directory in directories]
    selected_names, selection = splits.select_split(request.split, directory_names, root)
    if len(selected_names) > 1:
        raise UserError(
            f"{root} has several directories for one split: {', '.join(sorted(selected_names))}. "
            "Use one of them as the data directory."
        )
    image_root = root / selection.name
    image_names, non_image_rows = list_images(image_root)
    rows = [_make_class_row(name, path_in_split=name) for name in image_names]
    return ReadResult(rows + non_image_rows, image_root, annotation_files=(), split=selection)


def _is_split_directory(directory: Path, request: ReadRequest) -> bool:
    is_requested = splits.normalize_split_name(directory.name) == request.split.normalized_name
    if not (is_requested or splits.get_split_roles(directory.name)):
        return False
    # A split directory contains class directories. A train/ directory without subdirectories is a
    # class, as in a data set of vehicles.
    return any(path.is_dir() for path in directory.iterdir())


def _make_class_row(image_name: str, path_in_split: str) -> ParsedRow:
    """Return the row for `image_name`, labelled with the first directory of `path_in_split`.

    A row is a record and its skip reason, which is "" if the record is usable.
    """
    label, separator, _ = path_in_split.partition("/")
    if not separator:
        return Record(image_name), _NO_CLASS_REASON
    return Record(image_name, label=label), ""
