"""`mivolo report` and the bootstrap intervals, on evaluations with synthetic predictions.

A *view* is the set of model inputs that was scored, such as "face". A *subject* is one person, who
may have several samples.
"""

import dataclasses
import json
import re

import numpy as np
import pytest
from scipy import stats

from mivolo_jax import metrics
from mivolo_jax.data.records import Record
from mivolo_jax.data.traits import get_trait_value
from mivolo_jax.evaluation import storage
from mivolo_jax.evaluation.groups import GroupColumn, Grouping
from mivolo_jax.evaluation.intervals import Bootstrap
from mivolo_jax.evaluation.report.html import format_metric_title
from mivolo_jax.evaluation.report.largest_errors import find_largest_errors
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.scoring import ViewResult
from tests.support.commands import run_command

# Unless it is escaped, this is an HTML tag followed by an invalid Matplotlib formula.
MARKUP_TEXT = "<script>$\\x$"
CLASSES = {"gender": ("male", "female"), "class": ("a", "b", MARKUP_TEXT)}
AGE_CLASS_EDGES = (0, 20, 30)
PROVENANCE = {
    "model": {"source": MARKUP_TEXT, "step": None, "parameters": 1},
    "data": {"annotations": [MARKUP_TEXT], "age_classes": list(AGE_CLASS_EDGES)},
    "options": {"group_by": [MARKUP_TEXT]},
    "version": "1",
}


def make_records(record_count=12, records_per_subject=2):
    """Return labelled records. Record i has the age 20 + i % 40 and the weight 50 + i."""
    return [
        Record(
            f"{index:04}.jpg",
            age=(20 + index % 40, 20 + index % 40),
            gender=index % 2,
            label=CLASSES["class"][index % 3],
            face=(0, 0, 9, 9),
            columns={
                "subject": f"s{index // records_per_subject}",
                "weight": str(50 + index),
                "town": MARKUP_TEXT if index % 2 else "",
            },
        )
        for index in range(record_count)
    ]


def make_samples(records, group_by=(), view="face", **predictions):
    """Score `predictions`, keyed by output name, on `records`. By default, every age is 30."""
    predictions = predictions or {"age": np.full(len(records), 30.0)}
    labels = {
        "age": np.array([record.age or (-1, -1) for record in records], np.float32),
        "gender": np.array([record.gender for record in records]),
        "label": np.array([CLASSES["class"].index(record.label) for record in records]),
        "weight": np.array([get_trait_value(record, "weight", ()) for record in records]),
    }
    result = ViewResult(
        scores=metrics.compute_sample_scores(predictions, labels, AGE_CLASS_EDGES),
        true_values={name: labels["label" if name == "class" else name] for name in predictions},
        predicted_values={
            name: values if values.ndim == 1 else values.argmax(1)
            for name, values in predictions.items()
        },
        probabilities={
            name: values.max(1) for name, values in predictions.items() if values.ndim == 2
        },
        records=records,
    )
    groupings = [Grouping((GroupColumn(column),)) for column in group_by]
    return Samples.from_view_result(view, result, CLASSES, groupings)


def make_modified_views(**record_fields):
    """Return {"face": samples} for `make_records()`, with `record_fields` replaced in 0003.jpg."""
    records = make_records()
    records[3] = dataclasses.replace(records[3], **record_fields)
    return {"face": make_samples(records, ["town"])}


def save_evaluation(directory, provenance=PROVENANCE, **views):
    """Write `views`, samples by view name, as an evaluation. Return `directory`."""
    directory.mkdir()
    storage.save_samples(directory / storage.SAMPLES_FILE_NAME, provenance, views)
    return directory


def test_intervals_match_scipy_bootstrap_over_subjects():
    rng, subject_count = np.random.default_rng(1), 120
    records = make_records(5 * subject_count, records_per_subject=5)
    del records[:200:3]  # so that the subjects have different numbers of samples
    all_rows = np.arange(len(records))
    subject_ids = np.array([int(record.subject[1:]) for record in records])
    rows_by_subject = [np.flatnonzero(subject_ids == index) for index in range(subject_count)]
    true_ages = np.array([record.age[0] for record in records], float)
    # The errors of one subject are correlated.
    subject_bias = rng.normal(0, 6, subject_count)[subject_ids]
    baseline_ages = true_ages + subject_bias + rng.normal(0, 1, len(records))
    candidate_ages = baseline_ages + rng.normal(0.5, 1.5, subject_count)[subject_ids]
    evaluations = [make_samples(records, age=ages) for ages in (baseline_ages, candidate_ages)]
    metric_names = ("age_mae", "age_cs5", "age_mean_error", "age_rmse", "age_deviation", "age_rho")

    def compute_metrics(predicted_ages, expected_ages):
        errors = predicted_ages - expected_ages
        # `cs5`, the cumulative score, is the percentage of errors of at most 5 years.
        mae, cs5 = np.abs(errors).mean(), 100 * (np.abs(errors) <= 5).mean()
        rmse, rho = np.sqrt((errors**2).mean()), np.corrcoef(predicted_ages, expected_ages)[0, 1]
        return np.array([mae, cs5, errors.mean(), rmse, errors.std(), rho])

    def compute_baseline_and_difference(subjects):
        rows = np.concatenate([rows_by_subject[subject] for subject in subjects])
        baseline_metrics = compute_metrics(baseline_ages[rows], true_ages[rows])
        candidate_metrics = compute_metrics(candidate_ages[rows], true_ages[rows])
        return np.concatenate([baseline_metrics, candidate_metrics - baseline_metrics])

    all_subjects = np.arange(subject_count)
    expected_intervals = stats.bootstrap(
        [all_subjects],
        compute_baseline_and_difference,
        n_resamples=3000,
        method="percentile",
        random_state=rng,
    ).confidence_interval
    subject_bootstrap = Bootstrap(evaluations, evaluations[0].subjects).compute_resampled_metrics(
        all_rows
    )
    summaries = subject_bootstrap.summarize_metrics(0), subject_bootstrap.summarize_difference(1, 0)
    values = [summary[name] for summary in summaries for name in metric_names]
    intervals = [summary["intervals"][name] for summary in summaries for name in metric_names]
    assert values == pytest.approx(compute_baseline_and_difference(all_subjects))
    for interval, low, high in zip(intervals, *expected_intervals, strict=True):
        assert interval == pytest.approx([low, high], abs=0.08 * (high - low))

    # Without subjects, the bootstrap ignores that correlation, and its intervals are too narrow.
    no_subjects = np.full(len(records), "", object)
    sample_bootstrap = Bootstrap(evaluations, no_subjects).compute_resampled_metrics(all_rows)
    assert subject_bootstrap.subject_count == subject_count
    assert sample_bootstrap.subject_count is None
    width_by_sample = np.ptp(sample_bootstrap.summarize_metrics(0)["intervals"]["age_mae"])
    width_by_subject = np.ptp(subject_bootstrap.summarize_metrics(0)["intervals"]["age_mae"])
    assert width_by_sample < 0.6 * width_by_subject


def test_rows_without_subject_or_of_single_subject_are_resampled_individually():
    subjects = np.array(["x", "x", "x", "", "", "y"], object)
    bootstrap = Bootstrap([make_samples(make_records(6))], subjects)
    assert (
        bootstrap.compute_resampled_metrics(np.arange(6)).subject_count == 4
    )  # "x", "y" and two unnamed
    # The first three rows have one subject, and errors of 10, 9 and 8 years.
    summary = bootstrap.compute_resampled_metrics(np.arange(3)).summarize_metrics(0)
    assert (summary["subjects"], summary["intervals"]["age_mae"]) == (None, [8, 10])
    assert "age_rho" not in summary  # constant predictions have no correlation


def test_largest_errors_are_ranked_for_each_output_type():
    records = make_records(4)
    records[0].age = (20, 29)
    records[1].age = (60, 69)
    records[3].age = None
    female_probability = np.array([0.6, 0.99, 0.9, 0.7])
    samples = make_samples(
        records,
        gender=np.stack([1 - female_probability, female_probability], 1),
        age=np.array([29.0, 50, 40, 99]),
        weight=np.array([50.0, 50, np.nan, 40]),
    )
    actual = {
        name: [(error.row, error.label, error.prediction) for error in errors]
        for name, errors in find_largest_errors(samples).items()
    }
    assert actual == {
        "gender": [(2, "male", "female (90.0%)"), (0, "male", "female (60.0%)")],
        "age": [(2, "22", "40.00"), (1, "60-69", "50.00")],
        "weight": [(3, "53", "40.00"), (1, "51", "50.00")],
    }


@pytest.mark.slow
def test_report_pairs_reordered_rows_for_each_output_type_and_escapes_text(tmp_path, capsys):
    rng, records = np.random.default_rng(0), make_records(40)
    for record in records[::4]:
        record.age = (20, 29)
        record.image = MARKUP_TEXT + record.image
    predictions = {"age": rng.uniform(20, 60, 40), "weight": 100 + rng.uniform(0, 9, 40)}
    for name, class_names in CLASSES.items():
        predictions[name] = rng.dirichlet(np.ones(len(class_names)), 40)
    # The candidate has the same predictions in reverse order, but each weight is 2 higher.
    reversed_predictions = {name: values[::-1] for name, values in predictions.items()}
    reversed_predictions["weight"] = reversed_predictions["weight"] + 2
    records_without_subjects = [
        dataclasses.replace(record, columns=record.columns | {"subject": ""}) for record in records
    ]
    baseline = save_evaluation(
        tmp_path / "<i>", face=make_samples(records_without_subjects, **predictions)
    )
    candidate = save_evaluation(
        tmp_path / "candidate",
        face=make_samples(records[::-1], ["town"], **reversed_predictions),
        body=make_samples(records[:1]),
    )
    assert run_command("report", baseline, candidate, "--output", tmp_path / "output") == 0
    assert "face, B - A: weight_mae +2.000 (+2.000 to +2.000)\n" in capsys.readouterr().out

    views = json.loads((tmp_path / "output/report.json").read_text())["views"]
    differences, groups = views["face"]["differences"]["B - A"], views["face"]["groups"]
    for name in ("age_mae", "age_accuracy", "gender_accuracy", "top1", "top5"):
        value_and_interval = [differences[name], *differences["intervals"][name]]
        assert value_and_interval == pytest.approx([0, 0, 0], abs=1e-9)
    assert differences["subjects"] == 20
    # In report.json, "figures" has the metrics of the baseline (A) and the candidate (B).
    sample_counts = {
        name: group["figures"]["A"]["count"] for name, group in groups["true age"].items()
    }
    assert sample_counts == {"20-29": 17, "30-39": 8, "40-49": 7, "50-59": 8}
    assert list(groups["town"]) == ["(none)", MARKUP_TEXT]
    assert (list(views["body"]["figures"]), views["body"]["differences"]) == (["B"], {})

    html = (tmp_path / "output/report.html").read_text()
    assert "<script" not in html and "<i>" not in html and "&lt;script&gt;" in html
    assert '<td class="significant">+2.000' in html
    assert not re.search(r'"significant">[-+]?0\.0+<', html)
    assert format_metric_title("top1") in html and html.count("data:image/png") == 3


def test_single_view_evaluations_are_paired_by_input_files(tmp_path, capsys):
    baseline = save_evaluation(
        tmp_path / "baseline", face=make_samples(make_records(), weight=np.zeros(12))
    )
    # The baseline's files are these records' thermal images, so only the view "thermal" matches.
    paired_records = [
        dataclasses.replace(record, image=f"visible_{record.image}", thermal=record.image)
        for record in make_records()
    ]
    for view, expected_status in (("thermal", 0), ("visible", 1), ("fused", 1)):
        samples = make_samples(paired_records, view=view, weight=np.ones(12))
        candidate = save_evaluation(tmp_path / view, **{view: samples})
        status = run_command("report", baseline, candidate, "--output", tmp_path / "output")
        assert status == expected_status
    assert "face / thermal, B - A: weight_mae -1.000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("views", "expected_message"),
    [
        pytest.param(
            {"face": make_samples(make_records()[1:])},
            "different samples (12 and 11 in total); the number of samples from the image 0000.jpg "
            "is 1 in the first evaluation and 0 in the second",
            id="missing_sample",
        ),
        pytest.param(
            make_modified_views(image="0004.jpg"),
            "different samples (12 and 12 in total); the number of samples from the image 0003.jpg",
            id="image",
        ),
        pytest.param(
            make_modified_views(age=(9, 9)),
            "age labels differ for 1 of 12 samples; 0003.jpg has 23 in",
            id="label",
        ),
        pytest.param(
            make_modified_views(face=(1, 0, 9, 9)),
            "boxes differ for 1 of 12 samples; 0003.jpg has face (0, 0",
            id="box",
        ),
        pytest.param(
            make_modified_views(columns={"subject": "s0", "town": MARKUP_TEXT}),
            "the subjects differ; 0003.jpg",
            id="subject",
        ),
        pytest.param(
            make_modified_views(columns={"subject": "s1"}), "the values of town differ", id="group"
        ),
        pytest.param(
            {"face": make_samples(make_records(), age=np.append(np.nan, np.ones(11)))},
            "only one of them has a score for 0000.jpg",
            id="missing_prediction",
        ),
        pytest.param(
            dict.fromkeys(["body", "both"], make_samples(make_records())),
            "no view in common: the first has face",
            id="views",
        ),
        pytest.param(
            {"face": make_samples(make_records(), weight=np.ones(12))},
            "no metric in common",
            id="metrics",
        ),
    ],
)
def test_report_rejects_mismatched_evaluations(tmp_path, capsys, views, expected_message):
    baseline = save_evaluation(tmp_path / "baseline", **make_modified_views())
    candidate = save_evaluation(tmp_path / "candidate", **views)
    assert run_command("report", baseline, candidate, "--output", tmp_path / "output") == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "output").exists()


def test_report_rejects_invalid_directories_and_files(tmp_path, capsys, monkeypatch):
    def get_report_error(*directories, output=tmp_path / "output"):
        assert run_command("report", *directories, "--output", output) == 1
        return capsys.readouterr().err

    views = make_modified_views(age=(20, 29))
    valid_directory = save_evaluation(tmp_path / "valid", **views)
    other_provenance = PROVENANCE | {"data": {"age_classes": [0, 5]}}
    invalid_directory = save_evaluation(tmp_path / "invalid", other_provenance, **views)
    assert "age classes start at [0, 20, 30]" in get_report_error(
        valid_directory, invalid_directory
    )
    assert "does not exist" in get_report_error(valid_directory, tmp_path / "missing")
    assert "not an evaluation directory" in get_report_error(valid_directory, tmp_path)
    (tmp_path / "metrics.json").write_text("{}")
    assert "release 0.1.0" in get_report_error(valid_directory, tmp_path)
    assert "would be overwritten" in get_report_error(valid_directory, output=tmp_path)
    assert "is a file" in get_report_error(valid_directory, output=tmp_path / "metrics.json")

    valid_data = (valid_directory / storage.SAMPLES_FILE_NAME).read_bytes()
    invalid_path = invalid_directory / storage.SAMPLES_FILE_NAME
    zeroed_data = valid_data[:100] + bytes(50) + valid_data[150:]
    # The offset of the compression method in the last entry of the ZIP central directory.
    method_offset = valid_data.rindex(b"PK\x01\x02") + 10
    unknown_compression_data = (
        valid_data[:method_offset] + b"\xff" + valid_data[method_offset + 1 :]
    )
    for corrupt_data in (b"", b"text", valid_data[:-40], zeroed_data, unknown_compression_data):
        invalid_path.write_bytes(corrupt_data)
        assert "is corrupt" in get_report_error(valid_directory, invalid_directory)
    np.savez(invalid_path, unrelated=np.zeros(1))
    assert "missing or invalid entry ('text')" in get_report_error(
        valid_directory, invalid_directory
    )
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    assert "a later release" in get_report_error(valid_directory)
