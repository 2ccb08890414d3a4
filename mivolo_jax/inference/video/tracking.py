"""Tracking people across video frames, and aggregating the predictions of each track."""

import collections
import itertools
import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax.errors import import_optional
from mivolo_jax.inference.person import Person, PersonBoxes, select_boxes
from mivolo_jax.metrics import compute_winsorized_mean
from mivolo_jax.vision.boxes import Detections, compute_iou, pair_faces_with_bodies

# An unmatched track ends when both timeouts have passed. At a low frame rate, the timeout in
# frames is the longer one.
_TRACK_TIMEOUT_SECONDS = 1.5
_TRACK_TIMEOUT_FRAMES = 2

# The search radius around a tracked box, in units of the box's size.
_MIN_SEARCH_RADIUS = 0.5
_SEARCH_RADIUS_PER_SECOND = 8.0  # A walking person's face moves this many box sizes per second.
_MAX_SEARCH_RADIUS = 3.0
# With a larger radius, a track would jump to a false detection after its person leaves the frame.
_MAX_LOW_CONFIDENCE_SEARCH_RADIUS = 1.0

# Above this IoU with a higher-scoring box, a low-confidence box is dropped as a duplicate.
_DUPLICATE_IOU_THRESHOLD = 0.5
_NO_MATCH_COST = 2.0  # Norfair's distance threshold; see `_compute_match_cost`.
# With this many age predictions, a track's mean is winsorized: its outliers are clipped.
_MIN_WINSORIZED_AGE_COUNT = 10


@dataclass(repr=False)
class Track:
    """One person across the frames of a video. It is updated until `ended` is True.

    Attributes:
        number: The identifier in `Person.track`: 1, 2, ... in order of first appearance.
        first_frame: The index of the first frame that contains the person.
        last_frame: The index of the last frame so far that contains the person.
        frames: The number of processed frames that contain the person.
        ended: Whether the track is complete.
    """

    number: int
    first_frame: int
    last_frame: int = 0
    frames: int = 0
    ended: bool = False
    # A histogram with bins of 0.01 years, so that memory does not grow with the video's length.
    _age_counts: collections.Counter[float] = field(default_factory=collections.Counter)
    _gender_counts: collections.Counter[str] = field(default_factory=collections.Counter)

    def add_observation(self, frame: int, person: Person, is_confident: bool = True) -> None:
        """Extend the track by one frame.

        Args:
            frame: The frame's index in the video.
            person: The predictions for that frame.
            is_confident: Whether the predictions count towards `age` and `gender`. Pass False for
                a low-confidence box, which often contains the back of a head.
        """
        self.last_frame = frame
        self.frames += 1
        if is_confident and person.age is not None:
            self._age_counts[round(person.age, 2)] += 1
        if is_confident and person.gender is not None:
            self._gender_counts[person.gender] += 1

    @property
    def age(self) -> float | None:
        """The mean predicted age in years, or None if there is no prediction.

        With ten or more predictions, each is first clipped to their median ± 6 years.
        """
        if not self._age_counts:
            return None
        ages = np.repeat(list(self._age_counts), list(self._age_counts.values()))
        if len(ages) >= _MIN_WINSORIZED_AGE_COUNT:
            return compute_winsorized_mean(ages)
        return float(ages.mean())

    @property
    def gender(self) -> str | None:
        """The most frequently predicted gender, or None if there is no prediction."""
        if not self._gender_counts:
            return None
        return self._gender_counts.most_common(1)[0][0]

    def summary(self) -> dict[str, Any]:
        """Return a dict of "track", "first_frame", "last_frame", "frames", "age" and "gender"."""
        return {
            "track": self.number,
            "first_frame": self.first_frame,
            "last_frame": self.last_frame,
            "frames": self.frames,
            "age": self.age,
            "gender": self.gender,
        }

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.summary().items())
        return f"Track({fields})"


_BoxKey = tuple[str, int]  # ("face" or "body", the object id from that box type's `_BoxTracker`)


class _TrackedPerson(NamedTuple):
    """One person's `boxes` in a frame, and the `box_keys` that identify them across frames."""

    boxes: PersonBoxes
    box_keys: list[_BoxKey]


class Tracker:
    """Assigns track numbers to the people in consecutive frames.

    Faces and bodies are tracked separately, so a track continues while either one is detected.

    Args:
        confidence: A box with a score at or below this is low-confidence: it can continue a track,
            but cannot start one.
    """

    def __init__(self, confidence: float = -math.inf) -> None:
        self._confidence = confidence
        self._face_tracker = _BoxTracker(confidence)
        self._body_tracker = _BoxTracker(confidence)
        self._track_number_by_box: dict[_BoxKey, int] = {}
        self._new_track_numbers = itertools.count(1)

    @property
    def active_track_numbers(self) -> set[int]:
        """The numbers of the tracks that a later frame can continue."""
        return set(self._track_number_by_box.values())

    def is_confident(self, person: Person | PersonBoxes) -> bool:
        """Return whether the face score or the body score of `person` exceeds `confidence`."""
        scores = (person.face_score, person.body_score)
        return any(score is not None and score > self._confidence for score in scores)

    def assign_tracks(self, detections: Detections, time: float) -> dict[int, PersonBoxes]:
        """Match the next frame's boxes to the tracks, and start tracks for new people.

        Args:
            detections: The frame's boxes, including the low-confidence ones.
            time: The frame's time, in seconds.

        Returns:
            Each person's boxes by track number. Low-confidence boxes that continue no track are
            omitted.
        """
        face_ids = self._face_tracker.match_boxes(detections.faces, detections.face_scores, time)
        body_ids = self._body_tracker.match_boxes(detections.bodies, detections.body_scores, time)
        self._remove_expired_boxes()
        people = _pair_tracked_boxes(detections, face_ids, body_ids)

        # If two people match the same track, the one with a confident box keeps it.
        priority_order = sorted(
            range(len(people)), key=lambda index: not self.is_confident(people[index].boxes)
        )
        track_number_by_index: dict[int, int] = {}  # The keys are indices into `people`.
        used_track_numbers: set[int] = set()
        for index in priority_order:
            boxes, box_keys = people[index]
            track_number = self._find_existing_track(box_keys, used_track_numbers)
            if track_number is None:
                if not self.is_confident(boxes):
                    continue
                track_number = next(self._new_track_numbers)
            track_number_by_index[index] = track_number
            used_track_numbers.add(track_number)
            self._track_number_by_box |= dict.fromkeys(box_keys, track_number)
        return {
            track_number_by_index[index]: person.boxes
            for index, person in enumerate(people)
            if index in track_number_by_index
        }

    def _remove_expired_boxes(self) -> None:
        active_keys = {("face", object_id) for object_id in self._face_tracker.active_ids}
        active_keys |= {("body", object_id) for object_id in self._body_tracker.active_ids}
        self._track_number_by_box = {
            key: track_number
            for key, track_number in self._track_number_by_box.items()
            if key in active_keys
        }

    def _find_existing_track(
        self, box_keys: list[_BoxKey], used_track_numbers: set[int]
    ) -> int | None:
        for key in box_keys:
            track_number = self._track_number_by_box.get(key)
            if track_number is not None and track_number not in used_track_numbers:
                return track_number
        return None


def _pair_tracked_boxes(
    detections: Detections, face_ids: dict[int, int], body_ids: dict[int, int]
) -> list[_TrackedPerson]:
    """Pair the faces and bodies that have an object id, and return each person's boxes and keys."""
    face_indices, body_indices = sorted(face_ids), sorted(body_ids)
    faces, bodies = detections.faces[face_indices], detections.bodies[body_indices]
    people = []
    for i, j in pair_faces_with_bodies(faces, bodies):
        face_index = None if i is None else face_indices[i]
        body_index = None if j is None else body_indices[j]
        box_keys = []
        if face_index is not None:
            box_keys.append(("face", face_ids[face_index]))
        if body_index is not None:
            box_keys.append(("body", body_ids[body_index]))
        people.append(_TrackedPerson(select_boxes(detections, face_index, body_index), box_keys))
    return people


class _DetectionData(NamedTuple):
    """The `data` attribute of a Norfair detection."""

    processed_index: int  # The frame's index among the frames that are processed.
    time: float
    box_index: int
    is_low_confidence: bool


class _BoxTracker:
    """Matches either face boxes or body boxes across frames, with the Norfair library.

    Norfair calls a box's track an object, and gives each object an id.
    """

    def __init__(self, confidence: float) -> None:
        self._norfair = import_optional("norfair", "video")
        self._confidence = confidence
        # Norfair warns about every distance function that is not one of its vectorized ones.
        logging.getLogger("norfair.tracker").setLevel(logging.ERROR)
        self._tracker = self._norfair.Tracker(
            _compute_match_cost,
            _NO_MATCH_COST,
            hit_counter_max=_TRACK_TIMEOUT_FRAMES,
            initialization_delay=0,
            past_detections_length=0,
        )
        self._processed_indices = itertools.count()

    @property
    def active_ids(self) -> list[int]:
        """The ids of the objects that a later frame can match."""
        return [tracked_object.id for tracked_object in self._tracker.tracked_objects]

    def match_boxes(self, boxes: np.ndarray, scores: np.ndarray, time: float) -> dict[int, int]:
        """Match the next frame's `boxes` [n, 4], which have `scores` [n], at `time` seconds.

        Returns:
            The object id by box index. A low-confidence box that matches no object is omitted.
        """
        processed_index = next(self._processed_indices)
        existing_ids = set(self.active_ids)
        self._apply_timeout(processed_index, time)

        is_low_confidence = scores <= self._confidence
        is_usable = ~is_low_confidence
        if existing_ids:
            is_overlapping = compute_iou(boxes, boxes) > _DUPLICATE_IOU_THRESHOLD
            is_duplicate = (is_overlapping & (scores[:, None] < scores)).any(1)
            is_usable |= ~is_duplicate
        detections = [
            self._norfair.Detection(
                boxes[index].reshape(2, 2).copy(),
                data=_DetectionData(processed_index, time, index, is_low_confidence[index]),
            )
            for index in np.flatnonzero(is_usable).tolist()
        ]
        self._tracker.update(detections)

        # Norfair creates an object for every unmatched box, including the low-confidence ones.
        self._tracker.tracked_objects = [
            tracked_object
            for tracked_object in self._tracker.tracked_objects
            if tracked_object.id in existing_ids
            or not tracked_object.last_detection.data.is_low_confidence
        ]
        return {
            tracked_object.last_detection.data.box_index: tracked_object.id
            for tracked_object in self._tracker.tracked_objects
            if tracked_object.last_detection.data.processed_index == processed_index
        }

    def _apply_timeout(self, processed_index: int, time: float) -> None:
        """Override Norfair's `hit_counter`, which counts frames, to get a timeout in seconds."""
        for tracked_object in self._tracker.tracked_objects:
            last_match = tracked_object.last_detection.data
            is_active = (
                time - last_match.time <= _TRACK_TIMEOUT_SECONDS
                or processed_index - last_match.processed_index <= _TRACK_TIMEOUT_FRAMES
            )
            # Norfair removes an object whose counter is negative.
            tracked_object.hit_counter = _TRACK_TIMEOUT_FRAMES if is_active else -1


def _compute_match_cost(detection: Any, tracked_object: Any) -> float:
    """Return a cost in [0, 1) for a confident box, or in [1, 2) for a low-confidence one.

    Norfair matches the lowest costs first, so confident boxes have priority. A box outside the
    search radius costs `_NO_MATCH_COST`.
    """
    distance = _compute_relative_distance(detection, tracked_object)
    if distance >= 1:
        return _NO_MATCH_COST
    return 1 + distance if detection.data.is_low_confidence else distance


def _compute_relative_distance(detection: Any, tracked_object: Any) -> float:
    """Return the mean displacement of the box's corners, as a fraction of the search radius.

    The displacement is from the box's last position or from its predicted one, whichever is nearer.
    Unlike IoU, it also matches small faces at low frame rates, when boxes do not overlap.
    """
    last_detection = tracked_object.last_detection
    elapsed_seconds = detection.data.time - last_detection.data.time
    max_radius = _MAX_SEARCH_RADIUS
    if detection.data.is_low_confidence:
        max_radius = _MAX_LOW_CONFIDENCE_SEARCH_RADIUS
    radius = min(_MIN_SEARCH_RADIUS + _SEARCH_RADIUS_PER_SECOND * elapsed_seconds, max_radius)
    box_size = np.ptp(detection.points, axis=0).mean()
    displacement = min(
        np.linalg.norm(detection.points - expected_corners, axis=1).mean()
        for expected_corners in (tracked_object.estimate, last_detection.points)
    )
    return displacement / (box_size * radius + 1e-9)
