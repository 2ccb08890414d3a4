"""Adding face and body boxes to a data set that has only labels."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mivolo_jax.data.readers.grouping import OTHER_SPLIT_REASON, group_by_image
from mivolo_jax.data.records import UNREADABLE_IMAGE_REASON, Dataset, Record, SkippedRow
from mivolo_jax.errors import UnreadableImage, UserError
from mivolo_jax.inference.dataset_detection import detect_in_dataset
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.label_matching import assign_boxes
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.vision.boxes import get_paired_boxes, is_outside_image
from mivolo_jax.vision.crops import BoxPair

NO_FACE_REASON = "no face detected"
OUTSIDE_BOX_REASON = "box outside the image"


class AnnotatedImage(NamedTuple):
    """The records of one image, after detection.

    Attributes:
        records: The input records with their boxes. An unmatched record may have no box.
        neighbours: An unlabelled record for each other person in the image.
        skipped: The input records whose image is unreadable, or whose box is outside it.
    """

    records: list[Record]
    neighbours: list[Record]
    skipped: list[SkippedRow]


def count_images(dataset: Dataset) -> int:
    """Return the number of entries that `annotate_dataset` yields for `dataset`."""
    if not dataset.has_record_list:
        # Such a data set has one record per image, and iterating would read all of its data.
        return len(dataset)
    return len({record.files[0] for record in dataset.records})


def detect_dataset_boxes(
    dataset: Dataset, detector: Detector, allow_unreadable: bool = False
) -> Dataset:
    """Add detected boxes to a data set in memory, as `mivolo annotate` does on disk.

    Args:
        dataset: As for `annotate_dataset`.
        detector: As for `annotate_dataset`.
        allow_unreadable: As for `annotate_dataset`.

    Returns:
        A copy of `dataset` whose records have boxes, and whose `Record.people_boxes` lists the
        boxes of everyone in the image. A record that receives no box moves to `Dataset.skipped`, so
        the result can have no records.
    """
    records = []
    skipped_rows = list(dataset.skipped)
    with ThroughputMeter(count_images(dataset)) as meter:
        for image in annotate_dataset(dataset, detector, allow_unreadable, meter):
            # Each record is paired with the reason to skip it, or with "" to keep it.
            records_with_reasons = [
                (record, "" if record.face or record.body else NO_FACE_REASON)
                for record in image.records
            ]
            # `group_by_image` uses a record with this reason only for `Record.people_boxes`.
            records_with_reasons += [(record, OTHER_SPLIT_REASON) for record in image.neighbours]
            image_records, boxless_rows = group_by_image(records_with_reasons)
            records += image_records
            skipped_rows += image.skipped + boxless_rows
    return dataclasses.replace(dataset, records=records, skipped=skipped_rows)


def annotate_dataset(
    dataset: Dataset,
    detector: Detector,
    allow_unreadable: bool = False,
    meter: ThroughputMeter | None = None,
) -> Iterator[AnnotatedImage]:
    """Detect the people in each image of `dataset`, and match them to its records.

    Args:
        dataset: The labelled records, in which an image's records are adjacent. Not modified.
        detector: A callable from an RGB image to `Detections`.
        allow_unreadable: Whether to skip an unreadable image instead of raising a `UserError`.
        meter: Counts the images and times the stages.

    Yields:
        One entry per image, in the order of `dataset.records`.
    """
    grouped_records = itertools.groupby(dataset.records, lambda record: record.files[0])
    records_per_image = [list(records) for _, records in grouped_records]
    image_names = (records[0].files[0] for records in records_per_image)
    outcomes = detect_in_dataset(dataset, image_names, detector, meter)
    for outcome, records in zip(outcomes, records_per_image, strict=True):
        if not isinstance(outcome, UnreadableImage):
            yield _annotate_image(records, get_paired_boxes(outcome.detections), outcome.shape)
        elif allow_unreadable:
            yield AnnotatedImage([], [], _skip_records(records, UNREADABLE_IMAGE_REASON))
        else:
            raise UserError(
                f"{outcome} To skip it, pass --allow-missing (in Python, allow_missing=True)."
            ) from outcome


def list_output_records(images: Sequence[AnnotatedImage]) -> list[Record]:
    """Return the records and neighbours of `images`, with one row per person.

    An image that is in several splits is annotated once per split, so a person who is labelled in
    one split is a neighbour in the others. Such duplicates are dropped, because cropping would
    treat a duplicate as another person, and erase its box from the body crop.
    """

    def get_person_key(record: Record) -> tuple[object, ...]:
        return record.files[0], record.face, record.body

    listed_keys = {get_person_key(record) for image in images for record in image.records}
    records = []
    for image in images:
        records += image.records
        records += [
            record for record in image.neighbours if get_person_key(record) not in listed_keys
        ]
        listed_keys.update(map(get_person_key, image.neighbours))
    return records


def _annotate_image(
    records: list[Record], people: Sequence[BoxPair], image_shape: tuple[int, ...]
) -> AnnotatedImage:
    height, width = image_shape[:2]

    def has_only_outside_boxes(record: Record) -> bool:
        boxes = [box for box in (record.face, record.body) if box]
        return bool(boxes) and all(is_outside_image(box, width, height) for box in boxes)

    inside_records = list(itertools.filterfalse(has_only_outside_boxes, records))
    assigned_records = assign_boxes(inside_records, people, image_shape) if inside_records else []
    record_count = len(inside_records)  # The neighbours follow the labelled records.
    neighbours = list(
        itertools.filterfalse(has_only_outside_boxes, assigned_records[record_count:])
    )
    skipped_rows = _skip_records(list(filter(has_only_outside_boxes, records)), OUTSIDE_BOX_REASON)
    return AnnotatedImage(assigned_records[:record_count], neighbours, skipped_rows)


def _skip_records(records: list[Record], reason: str) -> list[SkippedRow]:
    return [SkippedRow(record.files[0], record.line, reason) for record in records]
