"""Matching stored embeddings to labelled rows, and the rows that `mivolo heads` trains on.

`mivolo heads` trains a prediction head on the embeddings for each column in --traits. Each entry of
`faces` is (image path, face box or None, embedding). The embedding is None if there is no face.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.befit.embeddings import Embeddings
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.prepared_format import prepare_dataset
from mivolo_jax.data.records import Dataset, DirectoryFetcher, Record
from mivolo_jax.device_check.cases import make_random_weights
from tests.support.commands import run_command
from tests.support.files import write_table
from tests.support.random_images import save_random_image
from tests.support.small_models import make_beit_spec


@pytest.fixture(scope="module")
def encoder():
    return make_random_weights(make_beit_spec())


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_images(*names):
    """Write a distinct random image to each path in `names`, and return the paths."""
    return [str(save_random_image(Path(name))) for name in names]


def look_up_first_channel(embeddings, dataset):
    """Return channel 0 of each record's embedding, which identifies it in these tests."""
    image_names = [record.image for record in dataset.records]
    return embeddings.look_up_records(dataset, image_names)[:, 0].tolist()


def make_dataset(*records):
    return Dataset("csv", list(records), DirectoryFetcher(""))


def test_embeddings_match_moved_renamed_and_prepared_images(encoder):
    paths = save_images("old/a.png", "old/b.png")
    faces = [(path, None, np.full(2, index)) for index, path in enumerate(paths)]
    Embeddings.from_files(faces, encoder).save("old/faces.npz")
    shutil.move("old", "new")
    shutil.move("new/a.png", "new/c.png")
    dataset = read_dataset("csv", write_table(Path("new/x.csv"), "file,age", "b.png,1", "c.png,2"))
    embeddings = Embeddings.load("new/faces.npz")
    assert look_up_first_channel(embeddings, dataset) == [1, 0]  # c.png has the contents of a.png
    prepare_dataset({"whole": dataset}, "prepared")
    assert look_up_first_channel(embeddings, read_dataset("prepared", "prepared")) == [1, 0]


def test_lookup_fails_for_changed_image_or_missing_box(encoder):
    save_images("a.png")
    embeddings = Embeddings.from_files([("a.png", (1.5, 2, 30, 40), np.ones(2))], encoder)
    record = Record("a.png", face=(1, 2, 30, 40))
    assert look_up_first_channel(embeddings, make_dataset(record)) == [1]
    with pytest.raises(mj.UserError, match="without --boxes"):
        look_up_first_channel(embeddings, make_dataset(Record("a.png")))
    save_images("b.png")
    shutil.move("b.png", "a.png")
    with pytest.raises(mj.UserError, match=r"a\.png: the file has changed"):
        look_up_first_channel(embeddings, make_dataset(record))


def test_row_without_box_gets_first_detected_face_or_is_skipped(encoder):
    save_images("a.png", "b.png")
    faces = [
        ("a.png", (9, 9, 20, 20), np.full(2, 1)),
        ("a.png", (0, 0, 8, 8), np.full(2, 2)),
        ("b.png", None, None),
    ]
    Embeddings.from_files(faces, encoder, detector="yunet").save("faces.npz")
    dataset = make_dataset(Record("a.png"), Record("a.png", face=(0, 0, 8, 8)), Record("b.png"))
    np.testing.assert_array_equal(
        look_up_first_channel(Embeddings.load("faces.npz"), dataset), [1, 2, np.nan]
    )


@pytest.mark.slow
def test_embed_stores_path_of_thermal_only_row(encoder):
    save_checkpoint("encoder", encoder)
    save_images("data/a.png", "data/b.png", "data/c.png")
    write_table(Path("data/pairs.csv"), "visible,thermal", "a.png,b.png", ",c.png")
    options = ["--boxes", "data/pairs.csv", "--spectrum", "thermal", "--output", "thermal.npz"]
    assert run_command("embed", "data", "--model", "encoder", *options) == 0
    assert Embeddings.load("thermal.npz").images.tolist() == ["data/b.png", "data/c.png"]


@pytest.mark.slow
def test_heads_command_learns_classes_named_none_and_na(encoder, capsys):
    save_checkpoint("encoder", encoder)
    labels = list("abcde") * 10
    glasses = ["none", "sun", "NA", "none", "reading"] * 10
    paths = save_images(*(f"data/{index}.png" for index in range(50)))
    # Each embedding is the one-hot encoding of its label.
    faces = [
        (path, None, np.eye(32, dtype=np.float32)[index % 5]) for index, path in enumerate(paths)
    ]
    Embeddings.from_files(faces, encoder).save("faces.npz")
    rows = [f"{index}.png,{labels[index]},{glasses[index]}" for index in range(50)]
    write_table(Path("data/labels.csv"), "file,label,glasses", *rows)

    command = ["heads", "--model", "encoder", "--visible", "faces.npz", "--data", "data"]
    command += ["--traits", "label,glasses", "--epochs", 300, "--output", "model"]
    assert run_command(*command) == 1
    assert "'NA' could be a class or a missing value" in capsys.readouterr().err
    assert run_command(*command, "--missing-values", "") == 0
    assert json.loads(capsys.readouterr().out)["label"]["visible"]["label_accuracy"] == 100
    classes = [output.classes for output in mj.load("model").spec.outputs]
    assert classes == [tuple("abcde"), ("na", "none", "reading", "sun")]
