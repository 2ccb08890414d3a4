"""The streamed inputs of `mivolo predict` (lists, standard input, archives), and its formats.

`--crops` treats each image as one face, and runs no detector.
"""

import csv
import json
import os
import sys
import tarfile
import tracemalloc
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mivolo_jax as mj
from mivolo_jax.cli import options
from mivolo_jax.files import escape_surrogates, unescape_surrogates
from mivolo_jax.inference.io import path_set, record_files
from mivolo_jax.inference.io.archives import read_archive
from mivolo_jax.inference.io.inputs import Input, InputFailure
from mivolo_jax.inference.io.listing import InputListing
from mivolo_jax.inference.io.path_set import PathSet
from mivolo_jax.inference.jobs.selection import InputSelector
from mivolo_jax.inference.jobs.shards import Shard
from tests.support import jobs
from tests.support.commands import run_command
from tests.support.random_images import make_random_image, save_random_image

IMAGE_PATHS = ["b.jpg", "x/a b.jpg", "x/é.png"]


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in IMAGE_PATHS:
        save_random_image(tmp_path / name)


@pytest.fixture
def run_predict(tiny_model, monkeypatch, capsys):
    """A function that runs the command, and returns its records and its standard error."""
    monkeypatch.setattr(options, "load_requested_model", lambda arguments: tiny_model)

    def run_and_capture(*arguments, expected_status=0):
        status = run_command("predict", *arguments)
        stdout, stderr = capsys.readouterr()
        assert status == expected_status, stderr
        return [json.loads(line) for line in stdout.splitlines()], stderr

    return run_and_capture


def list_members(path):
    """Return the data of each image in the archive `path` by name, and the failure messages."""
    entries = list(read_archive(Input(path, path)))
    messages = [entry.message for entry in entries if isinstance(entry, InputFailure)]
    return {entry.path: entry.data for entry in entries if isinstance(entry, Input)}, messages


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(IMAGE_PATHS),
        "\ufeff" + "\r\n".join(IMAGE_PATHS) + "\r\n",
        "\r".join(IMAGE_PATHS),
        # Concatenated files, each with a byte order mark.
        "".join(f"\ufeff{name}\n" for name in IMAGE_PATHS),
        "\n \n".join(f" {name}\t" for name in IMAGE_PATHS),
        "\n".join(f'"{name}"' for name in IMAGE_PATHS),
        "b.jpg\n./b.jpg\nx\nx/a b.jpg\n",  # Duplicates, and a directory.
    ],
)
def test_list_gives_same_records_as_arguments(run_predict, text):
    Path("list.txt").write_text(text, newline="")
    actual, _ = run_predict("@list.txt", "--crops")
    expected, _ = run_predict(*IMAGE_PATHS, "--crops")
    assert actual == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("b.jpg".encode("utf-16"), "not UTF-16"),
        (b"b.jpg\0x\0", "-print0"),
        (b"\n\n", "list.txt is empty"),
        (b"b.jpg\n" + b"x" * 9000, "line 2 has over 8,192 characters"),
    ],
)
def test_invalid_list_is_rejected_before_any_output(run_predict, content, expected_message):
    Path("list.txt").write_bytes(content)
    records, stderr = run_predict("@list.txt", "--crops", expected_status=1)
    assert not records
    assert expected_message in stderr


def test_invalid_list_entries_fail_individually(run_predict):
    Path("list.txt").write_text("missing.jpg\ncamera:0\nmemory://a.jpg\nmissing.tar\nb.jpg\n")
    records, stderr = run_predict("@list.txt", "--crops", expected_status=1)
    assert [record["image"] for record in records] == ["b.jpg"]
    assert "4 of 5 inputs failed" in stderr
    _, stderr = run_predict("@no.txt", expected_status=1)
    assert "list file no.txt does not exist" in stderr


def test_existing_file_takes_precedence_over_list_syntax(run_predict):
    save_random_image(Path("@user.jpg"))
    (record,), _ = run_predict("@user.jpg", "--crops")
    assert record["image"] == "@user.jpg"


@pytest.mark.parametrize("argument", ["-", "@-"])
def test_standard_input_is_list_or_archive(run_predict, monkeypatch, argument):
    Path("list.txt").write_text("\n".join(IMAGE_PATHS))
    jobs.write_archive("a.tar", [("0.jpg", Path("b.jpg").read_bytes())])
    for path, expected_names in (("list.txt", IMAGE_PATHS), ("a.tar", ["<stdin>/0.jpg"])):
        read_descriptor, write_descriptor = os.pipe()
        with open(write_descriptor, "wb") as pipe:
            pipe.write(Path(path).read_bytes())
        with open(read_descriptor) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            records, _ = run_predict(argument, "--crops")
        assert [record["image"] for record in records] == expected_names


def test_list_selects_rows_of_box_file(run_predict):
    Path("list.txt").write_text("b.jpg")
    Path("boxes.csv").write_text("file,x,y,w,h\nb.jpg,0,0,20,20\nx/é.png,0,0,20,20\n")
    (record,), _ = run_predict("@list.txt", "--boxes", "boxes.csv")
    assert record["face_box"] == [0, 0, 20, 20]


def test_listing_needs_under_20_bytes_per_name():
    def measure_peak_bytes(name_count):
        Path("list.txt").write_text("".join(f"x/{index:040}.jpg\n" for index in range(name_count)))
        tracemalloc.start()
        selector = InputSelector(Shard(), finished_paths=PathSet(), annotated_paths=None)
        listing = InputListing(["@list.txt"], allow_videos=True)
        assert sum(1 for _ in selector.select_inputs(listing)) == name_count
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path_set, "_BUCKET_BYTES", 1)  # So that 2,000 names use all hash buckets.
        assert measure_peak_bytes(8000) - measure_peak_bytes(2000) < 6000 * 20


def test_path_set_treats_equivalent_paths_as_equal(tmp_path):
    paths = PathSet()
    equivalent_paths = [
        "x/a.jpg",
        "./x//a.jpg",
        f"{tmp_path}/x/a.jpg",
        f"../{tmp_path.name}/x/a.jpg",
    ]
    assert [paths.add_if_new(path) for path in equivalent_paths] == [True, False, False, False]
    assert paths.add_if_new("x/link/../a.jpg")  # may differ, if "link" is a symbolic link
    assert len(paths) == 2


@pytest.mark.parametrize(("archive_name", "mode"), [("a.tar", "w"), ("a.TAR.GZ", "w:gz")])
def test_archive_gives_same_predictions_as_files(run_predict, tmp_path, archive_name, mode):
    members = [(f"./{path}", Path(path).read_bytes()) for path in IMAGE_PATHS]
    # These members are not images, or are metadata, and must be ignored.
    members += [("b.json", b"{}"), ("b.cls", b"1"), ("x/._b.jpg", b"?"), ("__meta__/c.jpg", b"?")]
    jobs.write_archive(archive_name, members, mode)
    files_before = set(tmp_path.rglob("*"))
    records, _ = run_predict(archive_name, "--crops")
    assert set(tmp_path.rglob("*")) == files_before
    expected, _ = run_predict(*IMAGE_PATHS, "--crops")
    assert records == [
        record | {"image": f"{archive_name}/{record['image']}"} for record in expected
    ]


def test_archive_in_bucket_is_read(run_predict):
    jobs.write_archive("a.tar", [("0.jpg", Path("b.jpg").read_bytes())])
    fsspec.filesystem("memory").put_file("a.tar", "/streams/a.tar")
    (record,), _ = run_predict("memory://streams/a.tar", "--crops")
    assert record["image"] == "memory://streams/a.tar/0.jpg"


@pytest.mark.parametrize("byte_count", [0, 100, 1024, 1100, 1540, 2048])
def test_truncated_archive_is_reported(byte_count):
    # Each member takes 1,024 bytes: one block for its header and one for its data.
    path = jobs.write_archive(Path("a.tar"), [("0.jpg", b"0" * 9), ("1.jpg", b"1" * 9)])
    path.write_bytes(path.read_bytes()[:byte_count])
    members, (message,) = list_members("a.tar")
    assert "a.tar is truncated" in message
    assert len(members) == byte_count // 1024


def test_corrupt_header_is_reported():
    path = jobs.write_archive(Path("a.tar"), [(f"{index}.jpg", b"x") for index in range(3)])
    path.write_bytes(path.read_bytes().replace(b"1.jpg", b"?.jpg"))
    members, (message,) = list_members("a.tar")
    assert list(members) == ["a.tar/0.jpg"]
    assert "bad checksum" in message


def test_concatenated_archives_keep_repeated_names_distinct():
    archives = [
        jobs.write_archive(Path("a.tar"), [("0.jpg", data)]).read_bytes() for data in (b"a", b"b")
    ]
    Path("a.tar").write_bytes(b"".join(archives))
    assert list_members("a.tar") == ({"a.tar/0.jpg": b"a", "a.tar/0.jpg#2": b"b"}, [])


def test_links_resolve_only_inside_archive():
    os.link("b.jpg", "hard.jpg")
    os.symlink("../b.jpg", "x/soft.jpg")
    os.symlink(os.path.abspath(IMAGE_PATHS[1]), "outside.jpg")
    with tarfile.open("a.tar", "w") as archive:
        for name in ("x/soft.jpg", "b.jpg", "outside.jpg", "hard.jpg"):
            archive.add(name)
    members, (message,) = list_members("a.tar")
    assert list(members.values()) == [Path("b.jpg").read_bytes()] * 3
    assert "a.tar/outside.jpg is a link" in message


def test_annotated_copies_stay_inside_draw_directory(run_predict, tmp_path):
    jobs.write_archive("a.tar", [("../../up.jpg", Path("b.jpg").read_bytes())])
    Path("list.txt").write_text(f"../{tmp_path.name}/b.jpg\n")
    run_predict("a.tar", "@list.txt", "--crops", "--draw", "annotated")
    expected_paths = {Path("annotated/a/up.jpg"), Path("annotated", tmp_path.name, "b.jpg")}
    assert set(Path("annotated").rglob("*.jpg")) == expected_paths


def test_listed_input_is_not_overwritten_by_its_annotated_copy(run_predict):
    Path("list.txt").write_text("b.jpg")
    _, stderr = run_predict("@list.txt", "--crops", "--draw", ".", expected_status=1)
    assert "b.jpg is an input and would be overwritten" in stderr


def test_parquet_file_has_rows_of_csv_file(run_predict, monkeypatch):
    monkeypatch.setattr(record_files, "_ROWS_PER_BATCH", 2)
    monkeypatch.setattr(
        options,
        "load_requested_detector",
        lambda arguments: lambda image: mj.Detections([[1, 2, 30, 31]]),
    )
    first_page, second_page = (Image.fromarray(make_random_image(name, 40, 40)) for name in "ab")
    first_page.save("pages.tif", save_all=True, append_images=[second_page])
    Path("list.txt").write_text("\n".join([*IMAGE_PATHS, "pages.tif"]))
    for name in ("ages.csv", "ages.parquet"):
        run_predict("@list.txt", "--output", name)
    actual = pd.read_parquet("ages.parquet")
    pd.testing.assert_frame_equal(actual, pd.read_csv("ages.csv"))
    assert actual["frame"].tolist()[3:] == [0, 1]


def test_names_that_are_not_utf8_stay_distinct_in_every_format(run_predict):
    # Two Latin-1 names, and an ASCII name that looks like the escaped form of the second.
    names = [
        os.fsdecode(name) for name in (b"n/Ren\xe8.jpg", b"n/Ren\xe9.jpg", rb"n/Ren\udce9.jpg")
    ]
    os.mkdir("n")
    for name in names:
        Path(name).write_bytes(Path("b.jpg").read_bytes())
    Path("list.txt").write_bytes(os.fsencode("\n".join(names)))
    records, _ = run_predict("@list.txt", "--crops")
    assert [record["image"] for record in records] == names
    for output_option in ("--output=a.csv", "--output=a.parquet", "--output-directory=job"):
        run_predict("@list.txt", "--crops", output_option)
    run_predict("@list.txt", "--crops", "--output-directory=job")  # Resuming must add no rows.
    with open("a.csv", encoding="utf-8") as file:
        image_columns = [[row["image"] for row in csv.DictReader(file)]]
    image_columns += [pd.read_parquet(path)["image"].tolist() for path in ("a.parquet", "job")]
    assert image_columns == [[r"n/Ren\udce8.jpg", r"n/Ren\udce9.jpg", r"n/Ren\u005cudce9.jpg"]] * 3


@given(st.lists(st.sampled_from([b"\\", b"udce9", b"u005c", b"\xe9", b"\xc3", b"\xa9", b"a"])))
def test_escaped_name_is_valid_unicode_and_reversible(pieces):
    name = os.fsdecode(b"".join(pieces))
    assert unescape_surrogates(escape_surrogates(name).encode().decode()) == name
