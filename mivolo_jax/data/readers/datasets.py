"""The entry points for reading a data set in any supported *layout* (directory format)."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers import splits
from mivolo_jax.data.readers.grouping import group_by_image
from mivolo_jax.data.readers.layouts import LAYOUTS
from mivolo_jax.data.readers.missing_images import remove_missing_images
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult
from mivolo_jax.data.readers.splits import SplitRequest
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.data.records import (
    Dataset,
    DirectoryFetcher,
    SkippedRow,
    collect_class_names,
    count_skip_reasons,
)
from mivolo_jax.data.traits import make_label_predicate
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike

log = logging.getLogger(__name__)


def read_dataset(
    name: str,
    path: PathLike,
    annotations: PathLike | None = None,
    split: str = "",
    *,
    preferred_splits: tuple[str, ...] = splits.EVALUATION_SPLITS,
    allow_missing: bool = False,
    traits: Sequence[str] = (),
    gender_codes: GenderCodes = GenderCodes(),
    keep_unlabelled: bool = False,
    missing_values: Sequence[str] | None = None,
) -> Dataset:
    """Read the labels of one split of a data set, without decoding any image.

    Args:
        name: The layout: a key of `LAYOUTS`, "prepared", "tfds:NAME" or "synthetic".
        path: The data directory, or an annotation file in it.
        annotations: The annotation file or its directory. By default, `path` is searched.
        split: A split name, "all" for every row, or "" to use `preferred_splits`.
        preferred_splits: The split names to try, in order, if `split` is "".
        allow_missing: Whether to skip records whose image file does not exist, instead of raising.
        traits: Columns that count as labels, in addition to age, gender and label.
        gender_codes: The meaning of numeric genders.
        keep_unlabelled: Whether to keep records that have no label.
        missing_values: The words that denote a missing value. See `traits.infer_classes`.

    Returns:
        The data set. It is empty only if `allow_missing` is True and all images are missing.

    Raises:
        UserError: An option does not apply to the layout, or the data is invalid or ambiguous.
    """
    _check_layout_options(name, annotations, gender_codes)
    split_request = SplitRequest(split, preferred_splits)
    if name == "synthetic":
        _check_split_exists(split_request, selected_split="", source_name="The synthetic data")
        return make_synthetic_dataset()
    if name not in LAYOUTS:
        from mivolo_jax.data.readers.tfds_reader import read_tfds_dataset  # TFDS is slow to import

        dataset = read_tfds_dataset(name, os.fspath(path), split_request, gender_codes)
        dataset = dataclasses.replace(dataset, missing_values=missing_values)
        # The output of `mivolo prepare` has the name of the layout that it was prepared from.
        is_prepared = dataset.name != name
        if keep_unlabelled or not is_prepared:
            return dataset
        return _remove_unlabelled(dataset, traits, os.fspath(path))

    root, annotation_path = _resolve_paths(name, path, annotations)
    request = ReadRequest(root, annotation_path, split_request, gender_codes)
    result = LAYOUTS[name].read_rows(request)
    return _build_dataset(
        name, request, result, allow_missing, traits, keep_unlabelled, missing_values
    )


def read_splits(
    name: str,
    path: PathLike,
    annotations: PathLike | None,
    split_names: Sequence[str],
    **options: Any,
) -> list[Dataset]:
    """Read several splits of a data set.

    Args:
        name: As for `read_dataset`.
        path: As for `read_dataset`.
        annotations: As for `read_dataset`.
        split_names: The splits to read. If empty, every split that the data has.
        **options: Keyword arguments for `read_dataset`, except `preferred_splits`.

    Returns:
        One data set per split.
    """
    if split_names:
        return [read_dataset(name, path, annotations, split, **options) for split in split_names]
    first_dataset = read_dataset(
        name, path, annotations, preferred_splits=splits.NO_PREFERENCE, **options
    )
    datasets = [first_dataset]
    for split in first_dataset.available_splits:
        if splits.normalize_split_name(split) != splits.normalize_split_name(first_dataset.split):
            datasets.append(read_dataset(name, path, annotations, split, **options))
    return datasets


def _check_layout_options(
    layout_name: str, annotations: PathLike | None, gender_codes: GenderCodes
) -> None:
    layout = LAYOUTS.get(layout_name)
    is_tfds = layout_name.startswith("tfds:")
    if not (layout or is_tfds or layout_name in ("prepared", "synthetic")):
        supported_layouts = ", ".join([*LAYOUTS, "prepared", "tfds:NAME", "synthetic"])
        raise UserError(
            f"Unknown data set layout {layout_name!r}. Choose from: {supported_layouts}."
        )
    if annotations and not (layout and layout.supports_annotations):
        raise UserError(
            f"annotations is {os.fspath(annotations)!r}, but the layout {layout_name!r} has no "
            "annotation files. Omit annotations, or use the layout 'csv'."
        )
    if gender_codes.is_specified and not (is_tfds or (layout and layout.supports_gender_codes)):
        raise UserError(
            f"The layout {layout_name!r} has a fixed gender encoding, but "
            f"male={gender_codes.male} and female={gender_codes.female} were specified. Omit both."
        )


def _resolve_paths(
    layout_name: str, path: PathLike, annotations: PathLike | None
) -> tuple[Path, Path | None]:
    """Return the data directory and the annotation path, after checking that they exist."""
    if not os.fspath(path):
        raise UserError(f"path is empty. Set it to the directory of the {layout_name} data set.")
    root = Path(path)
    if not annotations and root.is_file():
        return root.parent, root
    if not root.exists():
        raise UserError(f"The data path {root} does not exist.")
    if not annotations:
        return root, None
    if not Path(annotations).exists():
        raise UserError(f"The annotations path {annotations} does not exist.")
    return root, Path(annotations)


def _check_split_exists(request: SplitRequest, selected_split: str, source_name: str) -> None:
    if request.is_explicit and not selected_split:
        raise UserError(
            f"{source_name} has no split {request.name!r} in a column, a file name or a directory "
            "name. Omit the split to use every row."
        )


def _build_dataset(
    layout_name: str,
    request: ReadRequest,
    result: ReadResult,
    allow_missing: bool,
    traits: Sequence[str],
    keep_unlabelled: bool,
    missing_values: Sequence[str] | None,
) -> Dataset:
    """Return a data set of the rows of `result` that have labels and images, and log its size."""
    split = result.split
    _check_split_exists(request.split, split.name, result.source_name)

    records, skipped_rows = group_by_image(result.rows)
    dataset = Dataset(
        layout_name,
        records,
        DirectoryFetcher(str(result.image_root)),
        skipped=skipped_rows,
        sources=tuple(map(str, result.annotation_files)),
        split=split.name,
        available_splits=split.available_names,
        missing_values=missing_values,
    )
    if not (keep_unlabelled and records):
        dataset = _remove_unlabelled(dataset, traits, result.source_name)
    records, missing_rows = remove_missing_images(
        list(dataset.records), request, result, allow_missing
    )
    skipped_rows = dataset.skipped + missing_rows

    summary = f"{len(records):,} {'rows' if keep_unlabelled else 'labelled rows'}"
    if split.name and split.available_names:
        summary += f" in the split {split.name} (of {', '.join(split.available_names)})"
    log.info("%s: %s%s", result.source_name, summary, _format_skip_counts(skipped_rows))
    return dataclasses.replace(
        dataset, records=records, skipped=skipped_rows, classes=collect_class_names(records)
    )


def _remove_unlabelled(dataset: Dataset, traits: Sequence[str], source_name: str) -> Dataset:
    """Return `dataset` with its unlabelled records skipped, or raise if none has a label."""
    has_label = make_label_predicate(dataset.records, traits, dataset.missing_values)
    records = []
    skipped_rows = list(dataset.skipped)
    for record in dataset.records:
        if has_label(record):
            records.append(record)
        else:
            skipped_rows.append(SkippedRow(record.image, record.line, "no label"))
    if not records:
        split_text = f" in the split {dataset.split!r}" if dataset.split else ""
        raise UserError(
            f"{source_name} has no labelled images{split_text}{_format_skip_counts(skipped_rows)}."
        )
    return dataclasses.replace(dataset, records=records, skipped=skipped_rows)


def _format_skip_counts(skipped_rows: Sequence[SkippedRow]) -> str:
    counts = count_skip_reasons(skipped_rows)
    return "".join(f"; {count:,} skipped: {reason}" for reason, count in counts.items())
