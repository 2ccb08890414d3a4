"""Grouping the records of a data set by image."""

from collections.abc import Iterable

from mivolo_jax.data.csv.csv_layout import ParsedRow
from mivolo_jax.data.identifiers import unify_unicode_forms
from mivolo_jax.data.records import Record, SkippedRow

OTHER_SPLIT_REASON = "in another split"


def group_by_image(rows: Iterable[ParsedRow]) -> tuple[list[Record], list[SkippedRow]]:
    """Make the records of each image consecutive.

    Also sets `Record.people_boxes` (the boxes of all people in the image) and
    `Record.person_index` (the index of the record's boxes in that list).

    Args:
        rows: (record, skip reason) pairs. A row with `OTHER_SPLIT_REASON` is not returned, but its
            boxes are added to `people_boxes`, to be erased from other people's body crops.

    Returns:
        The records without a skip reason, and the skipped rows.
    """
    records_by_image: dict[str, list[Record]] = {}
    skipped_rows = []
    other_split_records = []
    for record, skip_reason in rows:
        if skip_reason == OTHER_SPLIT_REASON:
            other_split_records.append(record)
        elif skip_reason:
            skipped_rows.append(SkippedRow(record.image, record.line, skip_reason))
        else:
            records_by_image.setdefault(record.image or record.thermal, []).append(record)
    records = [record for image_records in records_by_image.values() for record in image_records]
    unify_unicode_forms(records)

    for record in other_split_records:
        if record.image in records_by_image and (record.face or record.body):
            records_by_image[record.image].append(record)
    for image_records in records_by_image.values():
        if len(image_records) > 1:
            people_boxes = [(record.face, record.body) for record in image_records]
            for index, record in enumerate(image_records):
                record.people_boxes = people_boxes
                record.person_index = index
    return records, skipped_rows
