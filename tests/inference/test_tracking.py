"""The tracker, and the video options of `Estimator.predict` and `mivolo predict`.

A track is one person's sequence of boxes in a video. A box is confident if its score exceeds the
detector's confidence, 0.7 here; a low-confidence box can continue a track but cannot start one.
`follow_confidence` is the minimum score of such a box. `min_track` is a track's minimum number of
frames.
"""

import weakref

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.cli import options
from mivolo_jax.inference.detectors.base import ScoredDetector
from mivolo_jax.inference.video.tracking import Track, Tracker
from mivolo_jax.vision import video
from tests.support.commands import run_command
from tests.support.files import read_json_lines
from tests.support.random_images import save_random_image


def make_face_box(left):
    return [left, 0, left + 20, 20]


def make_face_detections(scores_by_left):
    """Return one 20-pixel face box per entry of {left edge: score}."""
    boxes = [make_face_box(left) for left in scores_by_left]
    return mj.Detections(boxes, face_scores=list(scores_by_left.values()))


def track_faces(frames):
    """Map each frame's {left edge: score} to {left edge: track number}, at 10 frames per second."""
    tracker = Tracker(confidence=0.7)
    assignments = []
    for index, scores_by_left in enumerate(frames):
        boxes_by_track = tracker.assign_tracks(make_face_detections(scores_by_left), index / 10)
        assignments.append(
            {boxes.face_box[0]: track_number for track_number, boxes in boxes_by_track.items()}
        )
    return assignments


def test_track_aggregates_age_and_gender():
    track = Track(number=1, first_frame=0)
    for frame, age in enumerate([30] * 8 + [75]):
        track.add_observation(frame, mj.Person(age, "male" if frame < 4 else "female"))
    assert (track.age, track.gender) == (35, "female")
    track.add_observation(9, mj.Person(30))  # The tenth observation enables outlier clipping.
    assert track.age == pytest.approx(30.6)
    for frame in (10, 11):
        track.add_observation(frame, mj.Person(90, "male"), is_confident=False)
    assert (track.age, track.gender, track.frames) == (pytest.approx(30.6), "female", 12)


def test_track_continues_while_face_or_body_is_detected():
    tracker = Tracker()
    stationary_face = make_face_box(300)
    assignments = set()  # (whether the box is the stationary face, track number)
    # A second person moves right, with a face until frame 7 and a body from frame 4.
    for frame in range(30):
        left = 4 * frame
        faces = [stationary_face]
        if frame < 8:
            faces.append(make_face_box(left))
        if frame % 2:
            faces.reverse()
        bodies = [[left, 0, left + 40, 90]] if frame > 3 else []
        detections = mj.Detections() if frame in (1, 2, 15) else mj.Detections(faces, bodies)
        for track_number, boxes in tracker.assign_tracks(detections, frame / 10).items():
            assignments.add((boxes.face_box == stationary_face, track_number))
    assert assignments == {(True, 1), (False, 2)}


def test_low_confidence_boxes_continue_but_do_not_start_tracks():
    low_confidence_frames = [{2 * index: 0.4, 300: 0.6} for index in range(1, 30)]
    assignments = track_faces([{300: 0.6}, {0: 0.9}, *low_confidence_frames, {60: 0.9}])
    assert assignments == [{}, *({2 * index: 1} for index in range(31))]


def test_confident_box_has_priority_over_nearer_low_confidence_box():
    assert track_faces([{0: 0.9}, {0: 0.5, 15: 0.9}])[1] == {15: 1}


def test_track_does_not_move_to_nearby_low_confidence_box():
    assert track_faces([{0: 0.9, 40: 0.5}] + [{40: 0.5}] * 10)[1:] == [{}] * 10


def test_unmatched_low_confidence_box_is_not_matched_to_later_boxes():
    assert track_faces([{0: 0.9}, {0: 0.9, 15: 0.5}, {10: 0.9}])[2] == {10: 1}


def test_duplicate_box_does_not_continue_another_track():
    assert track_faces([{0: 0.9, 15: 0.9}, {0: 0.9, 3: 0.5}])[1] == {0: 1}


def test_unpaired_low_confidence_body_does_not_start_track():
    tracker = Tracker(confidence=0.7)
    body = [0, 10, 60, 200]
    tracker.assign_tracks(mj.Detections([make_face_box(45)], [body]), 0)
    detections = mj.Detections([make_face_box(62)], [body], face_scores=[0.9], body_scores=[0.5])
    ((track_number, boxes),) = tracker.assign_tracks(detections, 0.1).items()
    assert (track_number, boxes.face_box, boxes.body_box) == (1, make_face_box(62), None)


class FakeDetector(ScoredDetector):
    """Returns fixed boxes for each frame of `video_path`, whose index it derives from brightness.

    One person is in every frame, with a low score in frames 5 to 24. Another is in frames 2 and 3.
    """

    confidence = 0.7

    def detect_batch(self, images):
        results = []
        for image in images:
            frame = round((image.mean() - 20) / 5)
            scores = {0: 0.4 if 5 <= frame < 25 else 0.9, 100: 0.8 if frame in (2, 3) else 0}
            scores = {left: score for left, score in scores.items() if score > self.confidence}
            results.append(make_face_detections(scores))
        return results


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """40 frames in four seconds. Every pixel of frame n has the value 20 + 5n."""
    path = tmp_path_factory.mktemp("video") / "clip.mp4"
    with video.open_video_writer(path) as write_frame:
        for index in range(40):
            write_frame(video.Frame(np.full((32, 128, 3), 20 + 5 * index, np.uint8), index / 10))
    return path


DEFAULT_TRACKS = [(0, 39, 40), (2, 3, 2)]  # (first frame, last frame, frame count)


@pytest.mark.parametrize(
    ("video_options", "expected_frames", "expected_tracks"),
    [
        ({}, range(40), DEFAULT_TRACKS),
        ({"follow_confidence": 0.7}, range(40), [(0, 4, 5), (2, 3, 2), (25, 39, 15)]),
        ({"min_track": 2}, range(40), DEFAULT_TRACKS),
        ({"min_track": 3}, range(40), DEFAULT_TRACKS[:1]),
        ({"min_track": 41}, range(40), []),
        ({"stride": 4}, range(0, 40, 4), [(0, 36, 10)]),
        ({"start": 0.3, "end": 1.2, "stride": 3}, [3, 6, 9], [(3, 9, 3), (3, 3, 1)]),
    ],
)
def test_video_options_in_python_and_command(
    tmp_path,
    video_path,
    tiny_model,
    tiny_model_directory,
    monkeypatch,
    video_options,
    expected_frames,
    expected_tracks,
):
    results = list(mj.Estimator(tiny_model, FakeDetector()).predict(video_path, **video_options))
    assert [result.frame for result in results] == list(expected_frames)
    expected_times = [frame / 10 for frame in expected_frames]
    assert [result.time for result in results] == pytest.approx(expected_times)
    tracks = {}
    for result in results:
        tracks |= result.tracks
    spans = [(track.first_frame, track.last_frame, track.frames) for track in tracks.values()]
    assert spans == expected_tracks
    expected_person_count = sum(frame_count for _, _, frame_count in expected_tracks)
    assert sum(len(result.people) for result in results) == expected_person_count

    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: FakeDetector())
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in video_options.items()]
    arguments += ["--output", tmp_path / "output.jsonl", "--draw", tmp_path]
    command = ("predict", video_path, "--model", tiny_model_directory)
    assert run_command(*command, *arguments) == 0
    records = read_json_lines(tmp_path / "output.jsonl")
    assert [(record["frame"], record["track"], record["age"]) for record in records] == [
        (row["frame"], row["track"], row["age"]) for row in mj.rows(results)
    ]
    assert read_json_lines(tmp_path / "output.tracks.jsonl") == [
        {"image": str(video_path), **track.summary()} for track in tracks.values()
    ]
    annotated_times = [frame.time for frame in video.read_frames(str(tmp_path / "clip.mp4"))]
    first_frame = expected_frames[0]
    assert annotated_times == pytest.approx(
        [(frame - first_frame) / 10 for frame in expected_frames]
    )


def test_track_age_uses_only_confident_observations(video_path, tiny_model):
    results = list(mj.Estimator(tiny_model, FakeDetector()).predict(video_path))
    ages = [result.people[0].age for result in results]
    confident_mean = np.mean(ages[:5] + ages[25:])
    assert results[0].tracks[1].age == pytest.approx(confident_mean, abs=0.01)
    assert abs(np.mean(ages) - confident_mean) > 0.05


def test_results_hold_no_pixels_and_read_frames_in_any_order(video_path, tiny_model):
    results = list(mj.Estimator(tiny_model, FakeDetector()).predict(video_path, stride=2))
    frames = list(video.read_frames(str(video_path)))
    assert not any(result.nbytes for result in results)
    for index in (3, 3, 10, 0, 19):
        np.testing.assert_array_equal(results[index].image, frames[2 * index].image)


def test_ended_track_is_garbage_collected(video_path, tiny_model):
    results = mj.Estimator(tiny_model, FakeDetector()).predict(video_path)
    track_reference = next(
        weakref.ref(result.tracks[2]) for result in results if 2 in result.tracks
    )
    next(result for result in results if result.frame == 30)  # long after track 2 has ended
    assert track_reference() is None


@pytest.mark.parametrize(
    ("video_options", "message"),
    [
        ({"stride": 0}, "stride must be a positive integer"),
        ({"min_track": 1.5}, "min_track must be a positive integer"),
        ({"start": "0:30"}, "number of seconds"),
        ({"start": 2, "end": 2}, "greater than start=2"),
        ({"start": 9}, "the last frame is at 3.90"),
        ({"start": 0.11, "end": 0.12}, "the next frame is at 0.20"),
        ({"follow_confidence": 0}, "between 0 and 1"),
        ({"follow_confidence": 0.8}, "exceeds the detector's confidence, 0.7"),
    ],
)
def test_invalid_video_options_are_rejected(video_path, tiny_model, video_options, message):
    with pytest.raises(mj.UserError, match=message):
        list(mj.Estimator(tiny_model, FakeDetector()).predict(video_path, **video_options))


def test_video_options_without_video_are_rejected(tmp_path, capsys):
    assert run_command("predict", save_random_image(tmp_path / "a.jpg"), "--min-track", 3) == 1
    assert "--min-track is for videos" in capsys.readouterr().err


def test_real_person_is_tracked_while_facing_away(sample_directory, yunet_path, tiny_model):
    path = sample_directory / "data/photos/one-by-one-person-detection.mp4"
    estimator = mj.Estimator(tiny_model, yunet_path)

    def get_track_numbers(**video_options):
        results = estimator.predict(path, start=25.8, end=28, stride=3, **video_options)
        return [row["track"] for row in mj.rows(results)]

    assert get_track_numbers() == [1] * 8
    assert get_track_numbers(follow_confidence=0.7) == [1]
