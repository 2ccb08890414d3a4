"""Add face and body boxes to a data set that has only labels.

If a row has only a face box or only a body box, the missing box is added. A row with neither is
matched to the face nearest the image centre. Other detected people become rows without labels.

example:
  mivolo annotate --dataset utkface --data UTKFace --detector yunet --output boxes.csv
"""

import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mivolo_jax.cli import options

if TYPE_CHECKING:
    from mivolo_jax.data.records import Record, SkippedRow

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo annotate` to `parser`."""
    options.add_multi_split_options(parser)
    options.add_detector_options(parser)
    options.add_dtype_option(parser)
    parser.add_argument("--output", required=True, type=Path, help="the CSV file to write")


def run_command(arguments: Namespace) -> None:
    """Annotate the data set in `arguments`, and write its rows and its skipped rows as CSV."""
    from mivolo_jax.files import check_outputs_differ_from_inputs
    from mivolo_jax.inference.annotate import annotate_dataset, count_images, list_output_records
    from mivolo_jax.inference.throughput import ThroughputMeter

    datasets = options.read_requested_splits(arguments)
    output_path = arguments.output
    skipped_path = output_path.with_suffix(".skipped.csv")
    image_roots = [getattr(dataset.fetch, "root", arguments.data) for dataset in datasets]
    for dataset, image_root in zip(datasets, image_roots, strict=True):
        image_paths = [os.path.join(image_root, record.files[0]) for record in dataset.records]
        check_outputs_differ_from_inputs(
            [output_path, skipped_path], [*dataset.sources, *image_paths]
        )
    detector = options.load_requested_detector(arguments)

    annotated_images = []
    skipped_rows = []
    with ThroughputMeter(sum(map(count_images, datasets))) as meter:
        for dataset, image_root in zip(datasets, image_roots, strict=True):
            # Write image paths relative to --data, so that the same --data can read the output.
            subdirectory = "."
            if os.path.isdir(arguments.data):
                subdirectory = os.path.relpath(image_root, arguments.data)
            skipped_rows += dataset.skipped
            for annotated_image in annotate_dataset(
                dataset, detector, arguments.allow_missing, meter
            ):
                skipped_rows += annotated_image.skipped
                for record in annotated_image.records + annotated_image.neighbours:
                    _prefix_image_paths(record, subdirectory)
                    if len(datasets) > 1:
                        record.columns = record.columns | {"split": dataset.split}
                annotated_images.append(annotated_image)
        _write_outputs(
            list_output_records(annotated_images), skipped_rows, output_path, skipped_path
        )


def _prefix_image_paths(record: "Record", subdirectory: str) -> None:
    """Prepend `subdirectory` to the non-empty image paths of `record`, in place."""
    if subdirectory == ".":
        return
    if record.image:
        record.image = f"{subdirectory}/{record.image}"
    if record.thermal:
        record.thermal = f"{subdirectory}/{record.thermal}"


def _write_outputs(
    records: list["Record"], skipped_rows: list["SkippedRow"], output_path: Path, skipped_path: Path
) -> None:
    from mivolo_jax.data.csv.csv_layout import write_rows
    from mivolo_jax.data.records import count_skip_reasons, write_skipped
    from mivolo_jax.errors import UserError

    if not records:
        skip_reasons = ", ".join(count_skip_reasons(skipped_rows))
        raise UserError(f"Every row is skipped ({skip_reasons}), so {output_path} is not written.")
    write_rows(output_path, records)
    missing_face_count = sum(not record.face for record in records)
    log.info(
        "Wrote %d rows to %s; %d have no face box", len(records), output_path, missing_face_count
    )
    if skipped_rows:
        write_skipped(skipped_path, skipped_rows)
        example_names = ", ".join(row.image for row in skipped_rows[:5])
        log.warning(
            "Skipped %d rows, such as %s: see %s", len(skipped_rows), example_names, skipped_path
        )
