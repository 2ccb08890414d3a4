"""`Estimator.predict`, its results, and the error messages for invalid calls."""

import csv
import io
import itertools
import pickle
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image, ImageSequence

import mivolo_jax as mj
from mivolo_jax.cli import options
from mivolo_jax.inference import batching
from mivolo_jax.vision import video
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import make_random_image, save_random_image

IMAGE = make_random_image("scene", 330, 120)


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("a.png")


def detect_two_people(image):
    """Return two people, or none for a black image.

    The first face's score is the mean of channel 0, so that tests can check the channel order.
    """
    if not image.any():
        return mj.Detections()
    faces, bodies = [[5, 6, 40, 50], [80, 6, 110, 50]], [[0, 0, 70, 190]]
    return mj.Detections(
        faces, bodies, face_scores=[image[..., 0].mean() / 255, 0.5], body_scores=[0.75]
    )


@pytest.fixture
def estimator(tiny_model):
    return mj.Estimator(tiny_model, detect_two_people)


def test_all_input_types_give_results_in_order(tmp_path, estimator):
    (tmp_path / "album").mkdir()
    Image.fromarray(np.zeros_like(IMAGE)).save("album/empty.png")
    pillow_image = Image.fromarray(IMAGE)
    pillow_image.save("album/pages.tif", save_all=True, append_images=[pillow_image])
    with video.open_video_writer(tmp_path / "clip.mp4") as write_frame:
        for time in (0, 0.5):
            write_frame(video.Frame(IMAGE, time))
    png_bytes = (tmp_path / "a.png").read_bytes()
    inputs = ["a.png", pillow_image, IMAGE, "clip.mp4", "album", png_bytes, "a.png"]
    results = list(estimator.predict(inputs))
    actual = [(result.source, result.frame, result.time, len(result.people)) for result in results]
    assert actual == [
        ("a.png", None, None, 2),
        ("<input 1>", None, None, 2),
        ("<input 2>", None, None, 2),
        ("clip.mp4", 0, 0, 2),
        ("clip.mp4", 1, 0.5, 2),
        ("album/empty.png", None, None, 0),
        ("album/pages.tif", 0, None, 2),
        ("album/pages.tif", 1, None, 2),
        ("<input 5>", None, None, 2),
        ("a.png", None, None, 2),
    ]
    expected_ages = [person.age for person in estimator.from_image(IMAGE)]
    for result in results[:3] + results[6:]:  # all but the lossy video and the black image
        assert [person.age for person in result.people] == pytest.approx(expected_ages, abs=1e-3)
        np.testing.assert_array_equal(result.image, IMAGE)
    scores = [(person.face_score, person.body_score) for person in results[0].people]
    assert scores == [(IMAGE[..., 0].mean() / 255, 0.75), (0.5, None)]

    path_array = np.array(["a.png"])
    for source in (tmp_path / "a.png", pillow_image, IMAGE, png_bytes, IMAGE[None], path_array):
        (result,) = estimator.predict(source)
        assert len(result.people) == 2


def test_rows_and_annotated_images_match_command(
    tmp_path, estimator, tiny_model_directory, monkeypatch
):
    with video.open_video_writer(tmp_path / "b.mp4") as write_frame:
        write_frame(video.Frame(IMAGE, 0))
    (tmp_path / "c.jpg").write_text("not an image")
    save_random_image(tmp_path / "d.png", 340, 120)
    results = list(estimator.predict(".", allow_unreadable=True))
    monkeypatch.setattr(options, "load_requested_detector", lambda arguments: detect_two_people)
    arguments = ("--model", tiny_model_directory, "--output", "output.csv", "--draw", "annotated")
    assert run_command("predict", ".", *arguments) == 1
    with open("output.csv") as file:
        csv_rows = [list(row.items()) for row in csv.DictReader(file)]
    assert len(csv_rows) == 6
    assert csv_rows == [
        [(key, "" if value is None else str(value)) for key, value in row.items()]
        for row in mj.rows(results)
    ]
    assert mj.rows(results[0])[1]["face_score"] == 0.5
    for result in results[::2]:  # a.png and d.png
        np.testing.assert_array_equal(result.draw(), mj.read_image(f"annotated/{result.source}"))
        assert (result.draw() != result.image).any()


def test_archive_members_give_results_that_decode_on_demand(estimator):
    with tarfile.open("shard.tar", "w") as archive:
        archive.add("a.png")
    (result,) = estimator.predict("shard.tar")
    assert (result.source, len(result.people), result.nbytes) == ("shard.tar/a.png", 2, 0)
    np.testing.assert_array_equal(result.image, IMAGE)


def test_crops_and_boxes_need_no_detector(tmp_path, tiny_model):
    estimator = mj.Estimator(tiny_model)
    (result,) = estimator.predict("a.png", crops=True)
    assert result.people == estimator.from_crops([IMAGE])
    (tmp_path / "boxes.csv").write_text("file,x,y,w,h\na.png,5,6,30,40\n")
    (result,) = estimator.predict(".", boxes="boxes.csv")
    assert result.people == estimator.from_boxes(IMAGE, [[5, 6, 35, 46]])
    assert "face_score" not in mj.rows(result)[0]


def test_infinite_input_is_read_lazily_with_bounded_prefetch(estimator):
    counter = itertools.count()
    results = estimator.predict(IMAGE for _ in counter)
    assert next(counter) == 0
    next(results)
    assert next(counter) < 600


def test_exit_handler_closes_unfinished_result_iterator(estimator):
    results = estimator.predict(itertools.repeat(IMAGE))
    next(results)
    thread_count = threading.active_count()
    batching._close_generators()
    assert threading.active_count() < thread_count
    assert not list(results)


def test_reused_input_buffer_is_copied(estimator):
    def generate_into_one_buffer():
        buffer = np.empty_like(IMAGE)
        for level in (10, 20, 30):
            buffer[:] = level
            yield buffer

    results = estimator.predict(generate_into_one_buffer())
    assert [result.image.max() for result in results] == [10, 20, 30]

    frames = [Image.fromarray(buffer.copy()) for buffer in generate_into_one_buffer()]
    frames[0].save("b.png", save_all=True, append_images=frames[1:])
    with Image.open("b.png") as animation:
        results = estimator.predict(ImageSequence.Iterator(animation))
        assert [result.image.max() for result in results] == [10, 20, 30]


def test_result_holds_no_pixels_and_rejects_changed_file(estimator, monkeypatch):
    (result,) = estimator.predict("a.png")
    (result_with_pixels,) = estimator.predict("a.png", keep_images=True)
    assert len(pickle.dumps(result)) < IMAGE.nbytes / 20
    with monkeypatch.context() as patch:
        patch.chdir("..")
        annotated_image = pickle.loads(pickle.dumps(result)).draw()
    Image.fromarray(IMAGE[:200]).save("a.png")
    with pytest.raises(mj.UserError, match=r"a\.png has changed"):
        result.draw()
    np.testing.assert_array_equal(result_with_pixels.draw(), annotated_image)


def test_draw_preserves_size_and_notebook_image_is_rescaled(estimator):
    small_result, large_result = estimator.predict([IMAGE[:100], np.tile(IMAGE, (6, 1, 1))])
    assert small_result.draw().shape == (100, 120, 3)
    assert small_result.draw().flags.writeable
    sizes = [
        Image.open(io.BytesIO(result._repr_png_())).size for result in (small_result, large_result)
    ]
    assert sizes == [(360, 300), (58, 960)]  # enlarged three times, and reduced to 960 pixels
    assert repr(small_result).startswith("Result(source='<input 0>'")
    assert "array" not in repr(small_result)


def test_unreadable_inputs_raise_after_other_results(tmp_path, estimator, caplog):
    for name in ("bad.jpg", "bad.mp4"):
        (tmp_path / name).write_text("invalid")
    inputs = ["bad.jpg", "missing.jpg", "bad.mp4", b"invalid", "a.png"]
    sources = []
    message = r"bad.jpg.*missing.jpg.*bad.mp4.*<input 3>.*allow_unreadable"
    with pytest.raises(mj.UserError, match=message):
        for result in estimator.predict(iter(inputs)):
            sources.append(result.source)
    assert sources == ["a.png"]
    assert not caplog.records
    assert len(list(estimator.predict(iter(inputs), allow_unreadable=True))) == 1
    assert len(caplog.records) == 4


def test_error_lists_ten_unreadable_inputs_and_counts_the_others(estimator):
    with pytest.raises(mj.UserError, match=r"<input 9>[^<]* 2 more inputs failed"):
        list(estimator.predict([b"invalid"] * 12))


def test_every_entry_point_accepts_bgr(estimator, tiny_model):
    """`stream` and `embed` take `mj.Picture`, a wrapper of one in-memory image and its boxes."""

    def predict_from_boxes(image, **kwargs):
        return estimator.from_boxes(image, [[5, 6, 40, 50]], **kwargs)

    def predict_from_crops(image, **kwargs):
        return estimator.from_crops([image], [image], **kwargs)

    def predict_people(image, **kwargs):
        return next(estimator.predict(image, **kwargs)).people

    def stream_people(image, **kwargs):
        _, people = next(estimator.stream([mj.Picture(image)], **kwargs))
        return people

    def compute_embedding(image, **kwargs):
        _, embeddings = next(estimator.embed([mj.Picture(image)], **kwargs))
        return embeddings[0].tolist()

    def compute_logits(image, **kwargs):
        return tiny_model([image[:32, :32]], **kwargs).logits.tolist()

    def estimate_ages(image, **kwargs):
        return tiny_model.estimate(image[None, :32, :32], **kwargs)["age"].tolist()

    people_calls = [
        estimator.from_image,
        predict_from_boxes,
        predict_from_crops,
        predict_people,
        stream_people,
    ]
    bgr_image = IMAGE[..., ::-1]
    for call in [*people_calls, compute_embedding, compute_logits, estimate_ages]:
        assert call(bgr_image, channels="bgr") == call(IMAGE) != call(bgr_image)
        with pytest.raises(mj.UserError, match='"rgb" or "bgr"'):
            call(bgr_image, channels="grb")

    pillow_image = Image.fromarray(IMAGE[:32, :32])  # `channels` does not apply to a Pillow image.
    for call in people_calls:
        assert call(pillow_image, channels="bgr") == call(IMAGE[:32, :32])
    np.testing.assert_array_equal(
        tiny_model([pillow_image], channels="bgr").logits, tiny_model([pillow_image]).logits
    )
    (result,) = estimator.predict(bgr_image, channels="bgr")
    assert result.people[0].face_score == IMAGE[..., 0].mean() / 255
    np.testing.assert_array_equal(result.draw(channels="bgr")[..., ::-1], result.draw())


def test_estimator_accepts_paths_and_has_informative_repr(
    tiny_model, tiny_model_directory, yunet_path
):
    estimator = mj.Estimator(str(tiny_model_directory), yunet_path)
    assert repr(tiny_model).startswith("<Model volo: face, body at 32x32 -> gender, age; ")
    # `rules` names the cropping rules, and `trim` removes the black borders of body crops.
    assert repr(estimator) == (
        f"Estimator({tiny_model!r}, <YuNet at confidence 0.7>, rules='detections', trim=False)"
    )
    image = mj.read_image(REPOSITORY_ROOT / "examples/astronaut.jpg")
    (person,) = estimator.from_image(image)
    assert estimator.detector(image[..., ::-1], channels="bgr").face_scores == [person.face_score]


# Maps a regular expression for the error message to a function of the estimator that raises it.
INVALID_CALLS = {
    r"estimator.predict\('x.jpg'\)": lambda estimator: estimator.from_image("x.jpg"),
    r"mj.read_image\('x.jpg'\)": lambda estimator: estimator.model(["x.jpg"]),
    "cv2.imread": lambda estimator: estimator.from_image(None),
    r"estimator.predict\(images\)": lambda estimator: estimator.from_image([IMAGE, IMAGE]),
    r"image\[None\]": lambda estimator: estimator.model(IMAGE[:32, :32]),
    "differ in size": lambda estimator: estimator.model([IMAGE, IMAGE[:9]]),
    r"from_crops\(\[face\]\)": lambda estimator: estimator.from_crops(IMAGE),
    r"mj.Picture\(image\)": lambda estimator: list(estimator.stream([IMAGE])),
    r"mj.rows\(estimator.predict": lambda estimator: mj.rows(estimator.from_image(IMAGE)),
    "missing.jpg does not exist": lambda estimator: estimator.predict(["a.png", "missing.jpg"]),
    "Input 1 must be RGB uint8": lambda estimator: estimator.predict(["a.png", IMAGE / 255]),
    "Input 0 is a dict": lambda estimator: estimator.predict({"a.png": 1}),
    r"file.read\(\)": lambda estimator: estimator.predict(io.BytesIO(b"")),
    "call estimator.from_boxes": lambda estimator: estimator.predict(IMAGE, boxes="boxes.csv"),
    "needs a detector from": lambda estimator: estimator.predict("a.png", follow_confidence=0.3),
    "crops=True": lambda estimator: mj.Estimator(estimator.model).predict("a.png"),
    r"mj.Estimator\(model, detector\)": lambda estimator: mj.Estimator(
        estimator.detector, estimator.model
    ),
    "directly to mj.Estimator": lambda estimator: mj.load_detector(estimator.detector),
    "already loaded": lambda estimator: mj.load(estimator.model),
    "Call mj.load": lambda estimator: mj.Model("starter"),
    "array to estimator.predict": lambda estimator: mj.read_image(IMAGE),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_error_names_cause_or_fix(estimator, message):
    with pytest.raises(mj.UserError, match=message):
        INVALID_CALLS[message](estimator)
