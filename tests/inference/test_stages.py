"""The stages of `predict`: worker processes, full batches, bounded memory and failures.

The stages decode, detect, crop and run the model. An `Item` carries one image through them.
"""

import contextlib
import io
import itertools
import os
import pickle
import resource
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.data.loading import pool
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.views import Views
from mivolo_jax.inference.dataset_detection import detect_in_dataset
from mivolo_jax.inference.io.inputs import Input, InputFailure
from mivolo_jax.inference.person import PersonBoxes
from mivolo_jax.inference.pipeline import Cropper
from mivolo_jax.inference.predict import embed_inputs, predict_inputs
from mivolo_jax.inference.stages import batches, host_jobs, reading, run
from mivolo_jax.inference.stages.items import Item
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.inference.video.options import VideoOptions
from tests.support.assertions import assert_same_tree
from tests.support.commands import start_python, wait_for_exit
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import make_random_image, save_random_image
from tests.support.small_models import make_volo_spec

IMAGE = make_random_image("scene", 120, 160)
VIEWS = Views.of(make_volo_spec())  # the face and body inputs, and how they are cropped
ASTRONAUT_PATH = REPOSITORY_ROOT / "examples/astronaut.jpg"


def encode_image(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def make_boxes(count):
    """Return (face, body) for `count` overlapping people, some of them with missing crops."""
    boxes = []
    for index in range(count):
        left = 7 * index
        face, body = [left, 5, left + 20, 30], [left, 0, left + 60, 110]
        if index == 4:
            face, body = None, [0, 0, 9, 9]  # The body is too small, so there is no crop at all.
        elif index % 3 == 0:
            body = None
        boxes.append((face, body))
    return boxes


def run_stages_with_identity_model(items, batch_size, worker_count):
    """Run the stages with a model that returns its inputs. Return the items and the batch sizes."""
    batch_sizes = []

    def copy_rows(arrays):
        batch_sizes.append(len(arrays["face"]))
        rows = []
        for row_index, view_mask in enumerate(arrays[host_jobs.PRESENT_MASK_KEY]):
            present_views = itertools.compress(VIEWS.names, view_mask)
            rows.append({view: arrays[view][row_index].copy() for view in present_views})
        return rows

    model_call = run.ModelCall(
        copy_rows, VIEWS, black_is_missing=True, batch_size=batch_size, device_count=1
    )
    outputs = run.run_stages(
        items,
        detection=None,
        model_call=model_call,
        worker_count=worker_count,
        meter=ThroughputMeter(),
    )
    return list(outputs), batch_sizes


def assert_crops_match_direct_cropping(person_counts, batch_size, worker_count):
    """Crop one image per entry of `person_counts` in both ways. Return the stages' batch sizes."""
    images = [np.roll(IMAGE, index, 1) for index in range(len(person_counts))]
    items = []
    for index, (image, count) in enumerate(zip(images, person_counts, strict=True)):
        if index % 3 == 0:
            source = host_jobs.DecodedImage(image)
        else:
            source = host_jobs.EncodedImage("image", data=encode_image(image))
        items.append(Item(index, source, make_boxes(count)))
    outputs, batch_sizes = run_stages_with_identity_model(items, batch_size, worker_count)
    assert outputs == items
    for item, image in zip(outputs, images, strict=True):
        # `cut(image, thermal image, person, other people)` crops, and `fit` resizes the crops.
        expected = [
            VIEWS.fit(VIEWS.cut(image, None, person, item.boxes[:i] + item.boxes[i + 1 :]))
            for i, person in enumerate(item.boxes)
        ]
        assert_same_tree(item.outputs, expected)
        assert (item.shape, item.image) == (image.shape, None)
    return batch_sizes


@settings(max_examples=25)
@given(st.lists(st.integers(0, 12), max_size=8), st.integers(2, 9))
def test_crops_match_direct_cropping_and_batches_are_full(person_counts, batch_size):
    batch_sizes = assert_crops_match_direct_cropping(person_counts, batch_size, worker_count=0)
    full_batch_count, remainder = divmod(sum(person_counts), batch_size)
    expected_sizes = [batch_size] * full_batch_count
    if remainder:
        expected_sizes.append(remainder)
    assert sorted((size for size in batch_sizes if size > 0), reverse=True) == expected_sizes


def test_worker_processes_make_the_same_crops():
    assert_crops_match_direct_cropping(
        [1, 12, 0, 3, 7, 1, 0, 0, 9] * 4, batch_size=5, worker_count=2
    )


@pytest.fixture
def started_workers(monkeypatch):
    """The worker processes that a test starts."""
    started_workers = []

    class RecordedWorker(pool.Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            started_workers.append(self)

    monkeypatch.setattr(pool, "Worker", RecordedWorker)
    return started_workers


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def predict_entries(model, entries, worker_count, keep_images=False):
    cropper = Cropper(Views.of(model.spec), detector=None, worker_count=worker_count)
    return predict_inputs(
        model, cropper, entries, VideoOptions(), inputs_are_crops=True, keep_images=keep_images
    )


@pytest.mark.parametrize(
    ("image_count", "expected_count"), [(1, 0), (256, 0), (257, 3), (10**9, 3)]
)
def test_workers_are_used_only_for_many_files(monkeypatch, image_count, expected_count):
    monkeypatch.setattr(reading, "get_inference_worker_count", lambda device_count: 3)
    items = (Item(index, host_jobs.EncodedImage("a", "a")) for index in range(image_count))
    worker_count, items = reading.choose_worker_count(items, requested_count=None, device_count=1)
    assert worker_count == expected_count
    contexts = [item.context for item in itertools.islice(items, 300)]
    assert contexts == list(range(min(image_count, 300)))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_invalid_input_does_not_affect_other_inputs(
    tiny_model, image_path, started_workers, worker_count
):
    face = PersonBoxes([5, 6, 40, 50])
    entries = [
        Input(image_path, "a", [face]),
        Input("missing.png", "b", [face] * 200),
        Input("shard.tar/c.png", "c", [face], data=encode_image(IMAGE)),
        Input("shard.tar/d.png", "d", [face], data=b"invalid"),
        Input(image_path, "e", [face, PersonBoxes([900, 900, 950, 950])]),
        InputFailure(Input("f", "f"), "f was not listed."),
        Input(image_path, "g", []),
        Input(image_path, "h", [face]),
    ]
    outcomes = list(predict_entries(tiny_model, entries, worker_count))
    assert [outcome.input.name for outcome in outcomes] == list("abcdefgh")
    failures = {
        outcome.input.name: outcome for outcome in outcomes if isinstance(outcome, InputFailure)
    }
    assert list(failures) == list("bdef")
    assert all(failure.input.path in failure.message for failure in failures.values())
    (expected,) = mj.Estimator(tiny_model).from_boxes(IMAGE, [face.face_box])
    for _, result in (outcomes[0], outcomes[2], outcomes[7]):  # a, c and h
        assert [person.age for person in result.people] == [pytest.approx(expected.age, abs=1e-3)]
        assert result.nbytes == 0
        np.testing.assert_array_equal(result.image, IMAGE)
    assert bool(started_workers) == bool(worker_count)
    assert all(worker._process.returncode is not None for worker in started_workers)


def test_cropping_error_names_the_input(tiny_model, image_path, monkeypatch):
    original_method = Views.cut

    def reject_large_image(self, image, *arguments):
        if len(image) > 100:
            raise mj.UserError("The box does not fit.")
        return original_method(self, image, *arguments)

    monkeypatch.setattr(Views, "cut", reject_large_image)
    entries = [Input(image_path, "a"), Input("", "b", pixels=IMAGE[:50])]
    failure, embedding_result = embed_inputs(tiny_model, Cropper(VIEWS, detector=None), entries)
    assert failure.message == f"{image_path}: The box does not fit."
    assert (embedding_result.shape, embedding_result.embeddings[0].shape) == ((50, 160, 3), (32,))


def test_pipes_are_read_once_with_worker_processes(tiny_model, tmp_path):
    data = encode_image(IMAGE[:40, :40])
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as file:
        file.write(data)
    face = PersonBoxes([5, 6, 30, 30])
    entries = [Input(f"/dev/fd/{read_descriptor}", "descriptor")]
    for name, person_count in (("one", 1), ("several batches", 150)):
        os.mkfifo(tmp_path / name)
        threading.Thread(target=(tmp_path / name).write_bytes, args=[data], daemon=True).start()
        entries.append(Input(str(tmp_path / name), name, [face] * person_count))
    outcomes = list(predict_entries(tiny_model, entries, worker_count=2))
    os.close(read_descriptor)
    assert [len(result.people) for _, result in outcomes] == [1, 1, 150]
    for _, result in outcomes:
        np.testing.assert_array_equal(result.image, IMAGE[:40, :40])


@pytest.mark.parametrize("worker_count", [0, 1])
def test_keep_images_does_not_reduce_batch_size(tiny_model, image_path, monkeypatch, worker_count):
    monkeypatch.setattr(run, "MAX_PREFETCH_BYTES", 3 * IMAGE.nbytes)
    row_counts = []
    call_model = mj.Model.__call__

    def record_call(self, faces, bodies):
        row_counts.append(len(faces))
        return call_model(self, faces, bodies)

    monkeypatch.setattr(mj.Model, "__call__", record_call)
    entries = [Input(image_path, "a")] * tiny_model.batch_size
    outcomes = list(predict_entries(tiny_model, entries, worker_count, keep_images=True))
    assert row_counts == [tiny_model.batch_size // 2] * 2
    os.remove(image_path)
    for _, result in outcomes:
        np.testing.assert_array_equal(result.image, IMAGE)


def test_encoded_inputs_are_read_ahead_within_the_memory_limit(tiny_model, monkeypatch):
    data = encode_image(IMAGE).ljust(2**20, b"\0")
    monkeypatch.setattr(run, "MAX_PREFETCH_BYTES", 4 * len(data))
    counter = itertools.count()
    entries = (Input("shard.tar/a.png", "a", data=data) for _ in counter)
    with contextlib.closing(predict_entries(tiny_model, entries, worker_count=0)) as outcomes:
        assert len(list(itertools.islice(outcomes, 30))) == 30
        assert next(counter) <= 30 + 4 * batches.BUFFER_COUNT


def test_worker_ignores_sigterm_and_sigint_but_sigkill_raises_error(
    tiny_model, image_path, started_workers
):
    outcomes = predict_entries(tiny_model, itertools.repeat(Input(image_path, "a")), worker_count=1)
    next(outcomes)
    (worker,) = started_workers
    os.kill(worker.pid, signal.SIGTERM)
    os.kill(worker.pid, signal.SIGINT)
    assert len(list(itertools.islice(outcomes, 300))) == 300
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(mj.UserError, match=r"status -9.*--workers"):
        for outcome in outcomes:
            assert not isinstance(outcome, InputFailure)


def test_file_size_limit_falls_back_to_threads(tiny_model, image_path, started_workers, caplog):
    # The limit also applies to the shared memory that worker processes need.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, hard_limit))
    try:
        ((_, result),) = predict_entries(tiny_model, [Input(image_path, "a")], worker_count=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert (len(result.people), started_workers) == (1, [])
    assert "Decoding in threads" in caplog.text


def test_custom_detector_runs_in_this_process_in_order(tiny_model, tmp_path):
    heights = []

    def record_height(image):
        heights.append(len(image))
        return mj.Detections([[5, 6, 30, 30]])

    paths = [save_random_image(tmp_path / f"{index}.png", 40 + index) for index in range(70)]
    results = list(mj.Estimator(tiny_model, record_height, workers=2).predict(paths))
    assert heights == list(range(40, 110))
    assert [len(result.people) for result in results] == [1] * 70


@pytest.mark.slow
def test_yunet_in_workers_matches_threads(
    tiny_model, yunet_path, tmp_path, started_workers, monkeypatch
):
    image = mj.read_image(ASTRONAUT_PATH)
    inputs = [ASTRONAUT_PATH, image, encode_image(IMAGE), b"invalid", encode_image(image[:300])] * 2

    def predict_rows(worker_count):
        estimator = mj.Estimator(tiny_model, yunet_path, workers=worker_count)
        return mj.rows(estimator.predict(inputs, allow_unreadable=True))

    expected = predict_rows(worker_count=0)
    actual = predict_rows(worker_count=2)
    assert started_workers
    assert len(expected) == 6
    assert actual == [pytest.approx(row, abs=1e-3) for row in expected]

    detector = pickle.loads(pickle.dumps(mj.load_detector(yunet_path)))
    (tmp_path / "a.jpg").write_bytes(ASTRONAUT_PATH.read_bytes())
    (tmp_path / "b.jpg").write_text("invalid")
    (tmp_path / "labels.csv").write_text("file,age\na.jpg,20\nb.jpg,30\n")
    monkeypatch.setattr(reading, "_MAX_IMAGES_WITHOUT_WORKERS", 0)
    monkeypatch.setattr(reading, "get_inference_worker_count", lambda device_count: 1)
    started_workers.clear()
    detection_result, error = detect_in_dataset(
        read_dataset("csv", tmp_path), ["a.jpg", "b.jpg"], detector
    )
    assert (len(started_workers), detection_result.shape) == (1, image.shape)
    np.testing.assert_allclose(detection_result.detections.faces, detector(image).faces, atol=1e-3)
    assert "b.jpg is not an image" in str(error)


@pytest.mark.slow
def test_script_without_main_guard_runs_once(tiny_model_directory, image_path, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import mivolo_jax as mj\n"
        f"estimator = mj.Estimator({str(tiny_model_directory)!r}, workers=2)\n"
        f"results = estimator.predict([{image_path!r}] * 999, crops=True)\n"
        "print(len(next(results).people))\n"  # The script exits with workers running.
    )
    assert wait_for_exit(start_python(script)) == "1\n"


@pytest.mark.parametrize("worker_count", [-1, 1.5, "2"])
def test_invalid_worker_count_is_rejected(tiny_model, worker_count):
    with pytest.raises(mj.UserError, match="workers must be a non-negative integer"):
        mj.Estimator(tiny_model, workers=worker_count)
