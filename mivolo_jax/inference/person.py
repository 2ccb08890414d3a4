"""`Person`, and the functions that build one from detected boxes and model predictions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mivolo_jax.vision.boxes import Detections, pair_faces_with_bodies
from mivolo_jax.vision.crops import BoxPair

TOP_CLASS_COUNT = 5
# The predictions that are attributes of `Person`. All others are entries of `Person.traits`.
PREDICTION_ATTRIBUTES = ("age", "age_interval", "gender", "gender_probability")

ScorePair = tuple[float | None, float | None]  # (face score, body score)
Predictions = dict[str, Any]  # One person's predictions by name, such as {"age": 31.5}.


@dataclass
class Person:
    """The boxes and the predictions for one person.

    Attributes:
        age: In years. None if the person has no usable crop.
        gender: "male" or "female". None if the person has no usable crop, or the model has no
            gender output.
        gender_probability: The probability of `gender`, from 0.5 to 1.
        face_box: [x0, y0, x1, y1] in pixels, or None.
        body_box: [x0, y0, x1, y1] in pixels, or None.
        traits: The model's other outputs by name. For an image classifier, "classes" lists the
            five most probable classes, each as a dict of "label" and "probability".
        face_score: The detector's confidence in `face_box`, from 0 to 1, or None if the box did
            not come from a detector. Ignored by `==`.
        body_score: The detector's confidence in `body_box`, as for `face_score`.
        track: In a video, the `Track.number` that identifies this person across frames.
        age_interval: [low, high] in years from a calibrated model. None if `age` is None, or the
            model was not calibrated for this person's combination of crops (face, body or both).
    """

    age: float | None = None
    gender: str | None = None
    gender_probability: float | None = None
    face_box: list[float] | None = None
    body_box: list[float] | None = None
    traits: dict[str, Any] = field(default_factory=dict)
    face_score: float | None = field(default=None, compare=False)
    body_score: float | None = field(default=None, compare=False)
    track: int | None = None
    age_interval: list[float] | None = None


class PersonBoxes(NamedTuple):
    """One person's location, from a detector or a box file. The fields are those of `Person`."""

    face_box: list[float] | None = None
    body_box: list[float] | None = None
    face_score: float | None = None
    body_score: float | None = None


def select_boxes(
    detections: Detections, face_index: int | None, body_index: int | None
) -> PersonBoxes:
    """Return the face at `face_index` and the body at `body_index`. Either index may be None."""
    face_box = body_box = face_score = body_score = None
    if face_index is not None:
        face_box = detections.faces[face_index].tolist()
        face_score = float(detections.face_scores[face_index])
    if body_index is not None:
        body_box = detections.bodies[body_index].tolist()
        body_score = float(detections.body_scores[body_index])
    return PersonBoxes(face_box, body_box, face_score, body_score)


def pair_detections(detections: Detections) -> list[PersonBoxes]:
    """Pair the faces in `detections` with their bodies, and return one entry per person."""
    return [
        select_boxes(detections, face_index, body_index)
        for face_index, body_index in pair_faces_with_bodies(detections.faces, detections.bodies)
    ]


def build_person(
    predictions: Predictions,
    boxes: BoxPair = (None, None),
    scores: ScorePair = (None, None),
    track_number: int | None = None,
) -> Person:
    """Return the `Person` with these `predictions`, (face, body) `boxes` and `scores`."""
    face_box, body_box = boxes
    face_score, body_score = scores
    traits = dict(predictions)
    return Person(
        age=traits.pop("age", None),
        age_interval=traits.pop("age_interval", None),
        gender=traits.pop("gender", None),
        gender_probability=traits.pop("gender_probability", None),
        face_box=None if face_box is None else list(map(float, face_box)),
        body_box=None if body_box is None else list(map(float, body_box)),
        traits=traits,
        face_score=face_score,
        body_score=body_score,
        track=track_number,
    )
