"""One view's per-sample results in a canonical order, with the columns that identify a sample.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
A *sample* is one labelled person, scored in one view.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mivolo_jax.data.identifiers import normalize_name
from mivolo_jax.data.records import Record
from mivolo_jax.data.traits import get_column_text
from mivolo_jax.evaluation.groups import Grouping
from mivolo_jax.evaluation.scoring import PREDICTION_FIELDS, Arrays, Predictions, ViewResult

# The fields of `Samples` that hold strings.
TEXT_FIELDS = ("identity", "label_texts", "groups")
# The key in `Record.columns` of a record's boxes before detection. Normalized column names have no
# spaces, so it cannot collide with a user's column.
ANNOTATED_BOXES_COLUMN = "annotated boxes"


@dataclass
class Samples(Predictions):
    """One view's n samples, sorted so that bootstrap results do not depend on the input order.

    The arrays in `identity`, `label_texts` and `groups` hold strings [n], or "" if missing.

    Attributes:
        identity: The columns that identify a sample: `image`, `subject`, `boxes` and
            `annotated_boxes`. Release 0.2.0 did not store `annotated_boxes`, and release 0.1.0
            stored no boxes.
        label_texts: By output name, the labels as text. The key "gender" is always present.
        groups: By `Grouping.name`, the name of each sample's group.
        classes: By classification output name, the model's class names.
        records: The samples' records. They are not stored, so this is empty after loading.
    """

    identity: Arrays = field(default_factory=dict)
    label_texts: Arrays = field(default_factory=dict)
    groups: Arrays = field(default_factory=dict)
    classes: dict[str, Sequence[str]] = field(default_factory=dict)
    records: Sequence[Record] = ()

    def __len__(self) -> int:
        return len(self.subjects)

    @property
    def images(self) -> np.ndarray:
        """Each sample's image file name [n]. In the view "fused", it is "VISIBLE + THERMAL"."""
        return self.identity["image"]

    @property
    def subjects(self) -> np.ndarray:
        """Each sample's person identifier [n], from `Record.subject_key`, or "" if it has none."""
        return self.identity["subject"]

    @property
    def boxes(self) -> np.ndarray:
        """The boxes that were scored [n], from `format_boxes`, or "" if they are unknown."""
        return self.identity.get("boxes", np.full(len(self), "", object))

    @property
    def annotated_boxes(self) -> np.ndarray:
        """The boxes in the annotations [n], which exclude those that a detector added."""
        return self.identity.get("annotated_boxes", self.boxes)

    def count_input_types(self) -> dict[str, int]:
        """Return the number of samples of each input type, such as "detected boxes"."""
        if "boxes" not in self.identity:
            return {"unrecorded inputs": len(self)}
        return dict(collections.Counter(map(_get_input_type, self.boxes, self.annotated_boxes)))

    def select_rows(self, rows: np.ndarray) -> "Samples":
        """Return the samples at the integer indices `rows`, in that order."""
        fields: dict[str, Any] = {
            field_name: {name: values[rows] for name, values in getattr(self, field_name).items()}
            for field_name in (*PREDICTION_FIELDS, *TEXT_FIELDS)
        }
        records = [self.records[row] for row in rows] if self.records else ()
        return replace(self, **fields, records=records)

    @classmethod
    def from_view_result(
        cls,
        view: str,
        result: ViewResult,
        classes: Mapping[str, Sequence[str]],
        groupings: Sequence[Grouping],
    ) -> "Samples":
        """Return the samples of `result`, sorted by image, then boxes, then labels.

        Args:
            view: The view's name.
            result: The view's predictions and records.
            classes: By classification output name, the model's class names.
            groupings: The groupings to store in `groups`.
        """
        records = result.records
        boxes = [format_boxes(record) for record in records]
        identity = {
            "image": [_format_image_name(record, view) for record in records],
            "boxes": boxes,
            "annotated_boxes": [
                record.columns.get(ANNOTATED_BOXES_COLUMN, scored_boxes)
                for record, scored_boxes in zip(records, boxes, strict=True)
            ],
            "subject": [record.subject_key for record in records],
        }
        labels = {
            name: [format_label(get_column_text(record, name), name) for record in records]
            for name in sorted({"gender", *result.predicted_values})
        }
        groups = {
            grouping.name: [normalize_name(grouping.get_group(record)) for record in records]
            for grouping in groupings
        }
        samples = cls(
            **{name: getattr(result, name) for name in PREDICTION_FIELDS},
            identity=_to_object_arrays(identity),
            label_texts=_to_object_arrays(labels),
            groups=_to_object_arrays(groups),
            classes=dict(classes),
            records=records,
        )
        sort_keys = list(zip(identity["image"], boxes, *labels.values(), strict=True))
        order = sorted(range(len(records)), key=lambda row: sort_keys[row])
        return samples.select_rows(np.array(order, int))


def _to_object_arrays(columns: Mapping[str, list[str]]) -> Arrays:
    return {name: np.array(values, object) for name, values in columns.items()}


def get_view_files(record: Record, view: str) -> list[str]:
    """Return the files of `record` that `view` reads: its visible image, thermal image, or both."""
    if view == "fused":
        return record.files
    return record.files[-1:] if view == "thermal" else record.files[:1]


def _format_image_name(record: Record, view: str) -> str:
    return normalize_name(" + ".join(get_view_files(record, view)))


def format_label(text: str, output_name: str) -> str:
    """Normalize the label `text`. As in scoring, only the output "class" is case-sensitive."""
    return normalize_name(text if output_name == "class" else text.lower())


def format_boxes(record: Record) -> str:
    """Return the boxes of `record` as text, such as "face (0, 0, 9, 9)", or "" if it has none."""
    boxes = {"face": record.face, "body": record.body}
    return ", ".join(f"{name} {tuple(map(int, box))}" for name, box in boxes.items() if box)


def parse_boxes(text: str) -> np.ndarray:
    """Parse `text` from `format_boxes` into [face box, body box], [2, 4]. A missing box is NaN."""
    boxes = np.full((2, 4), np.nan)
    for name, coordinates in re.findall(r"(face|body) \((.*?)\)", text):
        box_index = 0 if name == "face" else 1
        boxes[box_index] = list(map(float, coordinates.split(",")))
    return boxes


def _get_input_type(boxes: str, annotated_boxes: str) -> str:
    if not boxes:
        return "whole images"
    if boxes == annotated_boxes:
        return "annotated boxes"
    return "annotated and detected boxes" if annotated_boxes else "detected boxes"
