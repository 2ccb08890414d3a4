"""Matching the labelled people in one image to the people that a detector found."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mivolo_jax.data.records import Record
from mivolo_jax.vision.boxes import (
    as_boxes,
    compute_coverage,
    compute_iou,
    match_by_score,
    to_integer_box,
)
from mivolo_jax.vision.crops import BoxPair

# Above these IoUs, a detected box and a record's existing box are the same face or body.
_FACE_IOU_THRESHOLD = 0.3
_BODY_IOU_THRESHOLD = 0.5
# A face belongs to a body only if this fraction of the face's area is inside the body box.
_MIN_FACE_COVERAGE = 0.5
_EMPTY_BOX = (0, 0, 0, 0)  # Represents a missing box, and overlaps nothing.


def assign_boxes(
    records: Sequence[Record], people: Sequence[BoxPair], image_shape: tuple[int, ...]
) -> list[Record]:
    """Fill in the missing boxes of one image's records from the detections.

    A record that has a face or a body box keeps it, and receives the missing box from the detected
    person that it matches. A record with neither receives the boxes of the unmatched person whose
    face is nearest to the image centre.

    Args:
        records: The labelled records of the image. They are not modified.
        people: The (face, body) boxes of each detected person.
        image_shape: (height, width, ...).

    Returns:
        A copy of each of `records`, followed by an unlabelled record for each other person: first
        those in `Record.people_boxes` (the data set's own boxes for the image), and then the
        unmatched ones in `people`. The returned records have an empty `people_boxes`.
    """
    first_record = records[0]

    def make_unlabelled_record(boxes: BoxPair) -> Record:
        face, body = boxes
        return Record(first_record.image, face=face, body=body, thermal=first_record.thermal)

    output_records = [
        dataclasses.replace(record, people_boxes=(), person_index=0) for record in records
    ]
    labelled_indices = {record.person_index for record in records}
    for index, boxes in enumerate(first_record.people_boxes):
        if index not in labelled_indices and any(boxes):
            output_records.append(make_unlabelled_record(boxes))

    unmatched_people = {
        index: (to_integer_box(face), to_integer_box(body))
        for index, (face, body) in enumerate(people)
    }
    scores = _compute_match_scores(
        [(record.face, record.body) for record in output_records], people
    )
    for record_index, person_index in match_by_score(scores).items():
        record = output_records[record_index]
        face, body = unmatched_people.pop(person_index)
        record.face, record.body = record.face or face, record.body or body

    boxless_records = [record for record in output_records if not (record.face or record.body)]
    unmatched_faces = {index: face for index, (face, _) in unmatched_people.items() if face}
    distinct_labels = {
        (record.age, record.gender, record.label, record.subject) for record in boxless_records
    }
    # If the records without a box have different labels, it is unknown which has the central face.
    if unmatched_faces and len(distinct_labels) == 1:
        face_boxes = as_boxes(list(unmatched_faces.values()))
        height, width = image_shape[:2]
        offsets_from_centre = (face_boxes[:, :2] + face_boxes[:, 2:] - (width, height)) / 2
        central_index = list(unmatched_faces)[np.hypot(*offsets_from_centre.T).argmin()]
        boxless_records[0].face, boxless_records[0].body = unmatched_people.pop(central_index)
    return output_records + list(map(make_unlabelled_record, unmatched_people.values()))


def _compute_match_scores(
    labelled_people: Sequence[BoxPair], detected_people: Sequence[BoxPair]
) -> np.ndarray:
    """Return the match scores [labelled, detected], with 0 for two people who cannot match.

    A labelled person with a face box scores 4 + the face IoU, which outranks every other match. For
    other people, the score is twice the body IoU, plus up to 1 for the detected face's position.
    """
    labelled_faces, labelled_bodies = _stack_boxes(labelled_people)
    detected_faces, detected_bodies = _stack_boxes(detected_people)
    face_ious = compute_iou(labelled_faces, detected_faces)
    face_scores = np.where(face_ious > _FACE_IOU_THRESHOLD, 4 + face_ious, 0)

    body_ious = compute_iou(labelled_bodies, detected_bodies)
    body_scores = np.where(body_ious > _BODY_IOU_THRESHOLD, 2 * body_ious, 0)
    # A detected face that is outside the labelled body is another person's.
    is_face_in_body = compute_coverage(detected_faces, labelled_bodies).T >= _MIN_FACE_COVERAGE
    has_detected_face = detected_faces.any(1)
    body_scores = np.where(is_face_in_body | ~has_detected_face, body_scores, 0)
    head_scores = np.where(
        is_face_in_body, _compute_head_scores(labelled_bodies, detected_faces), 0
    )
    has_labelled_face = labelled_faces.any(1)[:, None]
    return np.where(has_labelled_face, face_scores, body_scores + head_scores)


def _stack_boxes(people: Sequence[BoxPair]) -> tuple[np.ndarray, np.ndarray]:
    """Return the faces and the bodies of `people`, each [n, 4], with zeros for a missing box."""
    boxes = [_EMPTY_BOX if box is None else box for person in people for box in person]
    array = as_boxes(boxes)
    return array[::2], array[1::2]


def _compute_head_scores(bodies: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Score, from 0 to 1, how near each face is to the top centre of each body, [bodies, faces].

    The distance is in face heights, so a small face in the background gets a lower score.
    """
    x0, y0, x1, y1 = bodies.T[..., None]
    x_offsets = (faces[:, 0] + faces[:, 2] - x0 - x1) / 2
    y_offsets = faces[:, 1] - y0
    distances = np.hypot(x_offsets, y_offsets) / np.maximum(faces[:, 3] - faces[:, 1], 1)
    # A face in the lower half of an upright body belongs to someone in front of it.
    is_in_upper_half = y_offsets < (y1 - y0) / 2
    is_upright = x1 - x0 <= y1 - y0
    return np.where(is_in_upper_half | ~is_upright, 1 / (1 + distances), 0)
