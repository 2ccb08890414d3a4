"""The `prepared` format that `mivolo prepare` writes, and other TensorFlow Datasets (TFDS)."""

import dataclasses
import json
import pickle
import sys

import pytest
import tensorflow_datasets as tfds

from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.data.readers import prepared_format
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.files import touch_files, write_table
from tests.support.random_images import save_random_image
from tests.support.small_models import make_volo_spec


def evaluate_model(model, layout, data_directory, output_directory):
    """Run `mivolo eval` and return the contents of metrics.json."""
    options = ["--dataset", layout, "--data", data_directory, "--output", output_directory]
    assert run_command("eval", "--model", model, *options) == 0
    return json.loads((output_directory / "metrics.json").read_text())


def write_csv_dataset(directory):
    """Write four images in different formats, each with a labelled and an unlabelled person."""
    lines = [
        "img_name,age,gender,face_x0,face_y0,face_x1,face_y1,"
        "person_x0,person_y0,person_x1,person_y1,town"
    ]
    for index, name in enumerate(["a.jpg", "b.png", "c.tif", "\u00e9.webp"]):
        save_random_image(directory / name, 150, 200)
        lines.append(f"{name},{20 + index},F,5,5,40,40,0,0,140,150,Oslo")
        lines.append(f"{name},-1,-1,90,5,120,40,-1,-1,-1,-1,")
    (directory / "x_test.csv").write_text("\n".join(lines))


@pytest.mark.slow
def test_prepared_dataset_equals_source_dataset(tmp_path, tiny_model_directory):
    source_directory = tmp_path / "source"
    prepared_directory = tmp_path / "prepared"
    write_csv_dataset(source_directory)
    command = ("prepare", "--data", source_directory, "--output", prepared_directory)
    assert run_command(*command) == 0
    assert run_command(*command) == 1  # the output now exists

    source = read_dataset("csv", source_directory)
    prepared = pickle.loads(pickle.dumps(read_dataset("prepared", prepared_directory)))
    expected_records = list(map(dataclasses.astuple, source.records))
    assert list(map(dataclasses.astuple, prepared.records)) == expected_records
    assert (prepared.fingerprint, prepared.skipped) == (source.fingerprint, source.skipped)
    for record in source.records:
        assert prepared.fetch(record.image) == source.fetch(record.image)

    expected = evaluate_model(tiny_model_directory, "csv", source_directory, tmp_path / "expected")
    actual = evaluate_model(
        tiny_model_directory, "prepared", prepared_directory, tmp_path / "actual"
    )
    for view_metrics in (*expected.values(), *actual.values()):
        del view_metrics["data"]["path"], view_metrics["data"]["annotations"]
    assert actual == expected
    assert "tensorflow" not in sys.modules

    (labels_path,) = prepared_directory.rglob("labels_test.json")
    labels_path.write_text(json.dumps(json.loads(labels_path.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        read_dataset("prepared", prepared_directory)


def test_prepare_streams_images_into_several_shards(tmp_path, monkeypatch):
    # TFDS's builder imports TensorFlow once its buffer is full, so this test fails if it is used.
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setattr(prepared_format, "_EXAMPLES_PER_SHARD", 3)
    write_csv_dataset(tmp_path / "source")
    source = read_dataset("csv", tmp_path / "source")
    prepared_format.prepare_dataset({"test": source}, tmp_path / "prepared")
    assert len(list((tmp_path / "prepared").rglob("*.array_record-*"))) == 2
    prepared = read_dataset("prepared", tmp_path / "prepared")
    names = [record.image for record in source.records]
    assert list(map(prepared.fetch, names)) == list(map(source.fetch, names))


@pytest.mark.slow
@pytest.mark.parametrize("file_size_limit_bytes", [100, 20_000])
def test_prepare_on_full_disk_prints_one_message_and_removes_partial_output(
    tmp_path, file_size_limit_bytes
):
    write_csv_dataset(tmp_path / "source")
    # The file size limit simulates a full disk.
    script = (
        "import resource; from mivolo_jax.cli import launch; "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({file_size_limit_bytes},) * 2); launch()"
    )
    options = ("--data", tmp_path / "source", "--output", tmp_path / "prepared")
    process = start_python("-B", "-c", script, "prepare", *options)
    output = wait_for_exit(process, 1)  # expects the exit status 1
    _, message = output.splitlines()  # the first line reports the row count
    assert message.startswith(
        f"mivolo prepare: {tmp_path / 'prepared'} cannot be written: File too large"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("options", [{}, {"traits": ["weight"]}, {"keep_unlabelled": True}])
def test_prepared_dataset_keeps_rows_labelled_only_in_extra_column(tmp_path, options):
    touch_files(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    write_table(tmp_path / "x.csv", "file,age,weight", "a.jpg,1,", "b.jpg,,70", "c.jpg,,")
    assert run_command("prepare", "--data", tmp_path, "--output", tmp_path / "out") == 0
    prepared = read_dataset("prepared", tmp_path / "out", **options)
    source = read_dataset("csv", tmp_path, **options)
    assert (prepared.records, prepared.skipped) == (source.records, source.skipped)


def test_prepare_rejects_splits_with_same_tfds_name(tmp_path, capsys):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    # TFDS split names are ASCII, so both of these two-character Japanese names become "__".
    write_table(
        tmp_path / "x.csv", "file,age,split", "a.jpg,1,\u8a13\u7df4", "b.jpg,2,\u8a55\u4fa1"
    )
    assert run_command("prepare", "--data", tmp_path, "--output", tmp_path / "out") == 1
    assert "would both be stored as '__'" in capsys.readouterr().err


def build_pets_dataset(data_directory):
    """Build the TFDS data set "pets": 3 cat images of height 10, and 3 dog images of height 11."""

    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "pets"
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=["cat", "dog"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, download_manager):
            return {"validation": self._generate_examples()}

        def _generate_examples(self):
            for index in range(6):
                label = index % 2
                path = save_random_image(data_directory / f"{index}.png", 10 + label)
                yield index, {"image": path.read_bytes(), "label": label}

    Pets(data_dir=data_directory, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def test_generic_tfds_dataset_is_read_by_name(tmp_path):
    build_pets_dataset(tmp_path)
    dataset = read_dataset("tfds:pets", tmp_path)
    labels_and_heights = [
        (record.label, len(dataset.read_image(record.image))) for record in dataset.records
    ]
    assert sorted(labels_and_heights) == [("cat", 10)] * 3 + [("dog", 11)] * 3

    spec = make_volo_spec(two_views=False, outputs=2)
    save_checkpoint(tmp_path / "model", make_random_weights(spec))
    metrics = evaluate_model(tmp_path / "model", "tfds:pets", tmp_path, tmp_path / "out")["image"]
    assert (metrics["count"], metrics["top5"]) == (6, 100)
    with pytest.raises(UserError, match="tfds build birds"):
        read_dataset("tfds:birds", tmp_path)
