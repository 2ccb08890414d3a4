"""Pairing the samples that evaluations share, including evaluations of earlier releases."""

import dataclasses
import json
import shutil

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.data.records import Record
from mivolo_jax.evaluation.matching import find_shared_rows
from mivolo_jax.evaluation.pairing import load_paired_evaluations
from mivolo_jax.evaluation.samples import ANNOTATED_BOXES_COLUMN
from tests.evaluation.test_comparison import PROVENANCE, make_records, make_samples, save_evaluation
from tests.support import reports
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT


def make_person(index, box_shift_pixels=0, age=30):
    """Return the record of person `index`. Each image has three people with equal labels.

    `Record.line` is `index`, which identifies the person in assertions.
    """
    x0 = 100 * (index % 3) + box_shift_pixels
    return Record(
        f"{index // 3}.jpg",
        age=(age, age),
        gender=0,
        label="a",
        face=(x0, 0, x0 + 40, 40),
        line=index,
    )


@hypothesis.given(st.lists(st.sets(st.integers(0, 11), min_size=1), min_size=2, max_size=3))
def test_shared_rows_are_intersection_despite_shifted_boxes(index_sets):
    evaluations = [
        make_samples([make_person(index, box_shift_pixels=9 * position) for index in indices])
        for position, indices in enumerate(index_sets)
    ]
    shared_lines = [
        [samples.records[row].line for row in rows]
        for samples, rows in zip(evaluations, find_shared_rows(evaluations), strict=True)
    ]
    assert sorted(shared_lines[0]) == sorted(set.intersection(*index_sets))
    assert all(lines == shared_lines[0] for lines in shared_lines)


def test_row_is_shared_when_detectors_choose_different_faces():
    # An empty `ANNOTATED_BOXES_COLUMN` means that a detector added the record's box.
    first_samples, second_samples = (
        make_samples(
            [dataclasses.replace(make_person(index), columns={ANNOTATED_BOXES_COLUMN: ""})]
        )
        for index in range(2)
    )
    shared_rows = find_shared_rows([first_samples, second_samples])
    assert [rows.tolist() for rows in shared_rows] == [[0], [0]]


@pytest.mark.slow
def test_report_recomputes_metrics_on_shared_samples(tmp_path, capsys):
    records = make_records(30)
    true_ages = np.array([record.age[0] for record in records])
    # A has rows 0 to 19, and B has rows 5 to 29. On the shared rows, A's error is +4 and B's is -1.
    whole_image_records = [dataclasses.replace(record, face=None) for record in records[:20]]
    whole_image_ages = true_ages[:20] + np.where(np.arange(20) < 5, 50.0, 4.0)
    whole_image_directory = save_evaluation(
        tmp_path / "whole", face=make_samples(whole_image_records, age=whole_image_ages)
    )
    crop_directory = save_evaluation(
        tmp_path / "crops", face=make_samples(records[5:], age=true_ages[5:] - 1.0)
    )
    command = ["report", whole_image_directory, crop_directory, "--output", tmp_path / "output"]
    assert run_command(*command) == 1
    assert "pass --shared-samples" in capsys.readouterr().err

    assert run_command(*command, "--shared-samples") == 0
    output = capsys.readouterr().out
    assert "not shared: 5 of A, 10 of B" in output
    assert "face, A: count 15, scored on whole images" in output
    assert "face, B: count 15, scored on annotated boxes" in output
    assert "age_mae -3.000 (-3.000 to -3.000)" in output and "age_mean_error -5.000" in output
    summary = reports.read_json(tmp_path / "output/report.json")
    assert summary["unpaired"] == {"face": {"A": 5, "B": 10}}
    assert "Omitted: 5 of A, 10 of B." in (tmp_path / "output/report.html").read_text()


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        (make_person(0, box_shift_pixels=2, age=31), "age labels differ"),
        (dataclasses.replace(make_person(0, age=31), face=None), "age labels differ"),
        (make_person(3), r"no sample in common: .* has 0\.jpg, and .* has 1\.jpg"),
    ],
)
def test_conflicting_labels_and_disjoint_samples_are_rejected(tmp_path, record, expected_message):
    first_directory = save_evaluation(tmp_path / "first", face=make_samples([make_person(0)]))
    second_directory = save_evaluation(tmp_path / "second", face=make_samples([record]))
    with pytest.raises(mj.UserError, match=expected_message):
        load_paired_evaluations([first_directory, second_directory], shared_samples=True)


def test_different_challenge_ages_are_rejected(tmp_path):
    """The challenge age is the minimum estimated age that passes an age check."""
    directories = [
        save_evaluation(
            tmp_path / str(challenge),
            PROVENANCE | {"options": {"threshold": 18, "challenge": challenge}},
            face=make_samples(make_records()),
        )
        for challenge in (21, 25)
    ]
    with pytest.raises(mj.UserError, match=r"--challenge 21.*--challenge 25"):
        load_paired_evaluations(directories)


@pytest.mark.slow
def test_report_reads_earlier_releases_and_computes_their_mean_error(tmp_path, capsys):
    directory_0_2_0 = REPOSITORY_ROOT / "tests/released/0.2.0/evaluation"
    # Release 0.1.0 wrote the same predictions.csv, but no samples.npz and no provenance.
    directory_0_1_0 = tmp_path / "release_0_1_0"
    directory_0_1_0.mkdir()
    shutil.copy(directory_0_2_0 / "predictions.csv", directory_0_1_0)
    shutil.copy(directory_0_2_0 / "metrics.json", directory_0_1_0)
    command = ["report", directory_0_1_0, directory_0_2_0, "--output", tmp_path / "output"]
    assert run_command(*command, "--shared-samples") == 1
    assert "has no samples.npz" in capsys.readouterr().err
    # Without its provenance, metrics.json is recognized as that of release 0.1.0.
    (directory_0_1_0 / "metrics.json").write_text(json.dumps({"face": {"count": 8}}))
    assert run_command(*command) == 1
    assert "0.1.0 did not record them. To compare" in capsys.readouterr().err

    assert run_command(*command, "--shared-samples") == 0
    # In report.json, "figures" is the key of the metrics.
    actual = reports.read_json(tmp_path / "output/report.json")["views"]["face"]["figures"]
    expected = reports.read_json(directory_0_2_0 / "metrics.json")["face"]
    errors = [
        float(row["age"]) - float(row["true_age"])
        for row in reports.read_predictions(directory_0_2_0)
    ]
    for summary in actual.values():
        assert summary["age_mean_error"] == pytest.approx(np.mean(errors), abs=1e-4)
        for name, interval in expected["intervals"].items():
            assert summary[name] == pytest.approx(expected[name], abs=1e-3)
            assert summary["intervals"][name] == pytest.approx(interval, abs=1e-3)

    (directory_0_1_0 / "predictions.csv").write_text(
        "image,line,view,age,true_age\n0.jpg,2,face,x,3\n"
    )
    assert run_command(*command, "--shared-samples") == 1
    assert "predictions.csv cannot be read" in capsys.readouterr().err
