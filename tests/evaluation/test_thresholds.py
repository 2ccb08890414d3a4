"""The error rates at an age threshold, and their intervals.

An age check accepts a person whose predicted age is at least `challenge`. A false positive is an
accepted person whose true age is below `threshold`, and a false negative is a rejected person whose
true age is not. `reports.make_face(age)` is an image for which `brightness_model` predicts `age`.
"""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

import mivolo_jax as mj
from mivolo_jax import metrics
from mivolo_jax.data.records import Record
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.evaluation.thresholds import AgeThreshold
from mivolo_jax.metrics import FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE
from tests.support import reports
from tests.support.small_models import make_resnet_spec


def count_errors(people, threshold, challenge):
    """Return `rate_counts` for `people`, which are (true age, predicted age) pairs."""
    minor_errors = [
        predicted_age >= challenge for true_age, predicted_age in people if true_age < threshold
    ]
    adult_errors = [
        predicted_age < challenge for true_age, predicted_age in people if true_age >= threshold
    ]
    errors_by_rate = {FALSE_POSITIVE_RATE: minor_errors, FALSE_NEGATIVE_RATE: adult_errors}
    return {
        name: {"errors": sum(error_flags), "samples": len(error_flags)}
        for name, error_flags in errors_by_rate.items()
        if error_flags
    }


def assert_rates_match(summary, expected_counts):
    """Check the counts and rates in `summary`, and compare its intervals with SciPy's."""
    assert summary["rate_counts"] == expected_counts
    for name, counts in expected_counts.items():
        assert summary[name] == pytest.approx(100 * counts["errors"] / counts["samples"])
        result = stats.binomtest(counts["errors"], counts["samples"])
        expected_interval = 100 * np.array(result.proportion_ci(method="wilson"))
        assert summary["intervals"][name] == pytest.approx(expected_interval, abs=1e-9)


@hypothesis.given(st.lists(st.tuples(st.integers(15, 20), st.sampled_from([3, 24.99, 25, 25.01]))))
def test_scores_match_direct_count_near_threshold_and_challenge_age(people):
    records = [Record("a.png", (true_age, true_age)) for true_age, _ in people]
    predicted_ages = np.array([predicted_age for _, predicted_age in people], np.float32)
    scores = AgeThreshold(threshold=18, challenge=25).compute_scores(records, predicted_ages)
    # Scores are percentages: 100 for a misclassified sample, and otherwise 0.
    actual = {
        name: {"errors": total / 100, "samples": count}
        for name, (total, count) in metrics.sum_scores(scores).items()
        if count
    }
    assert actual == count_errors(people, 18, 25)


def test_rates_match_direct_count_overall_by_group_by_age_and_by_challenge(brightness_model):
    rng = np.random.default_rng(0)
    true_ages = rng.integers(10, 35, 300)
    predicted_ages = (true_ages + rng.integers(-6, 14, 300) + 0.5).tolist()
    sites = rng.choice(["north", "south"], 300)
    people = list(zip(true_ages.tolist(), predicted_ages, strict=True))
    records = [
        {"image": reports.make_face(predicted_age), "age": true_age, "site": site}
        for (true_age, predicted_age), site in zip(people, sites, strict=True)
    ]
    records.append({"image": reports.make_face(40), "gender": "male"})  # no age label: not counted
    summaries = mj.evaluate(brightness_model, records, threshold=18, challenge=25, group_by="site")
    face_summary = summaries["face"]

    assert_rates_match(face_summary, count_errors(people, 18, 25))
    assert face_summary["age_mean_error"] == pytest.approx(np.mean(predicted_ages - true_ages))
    for site in ("north", "south"):
        site_people = [people[index] for index in np.flatnonzero(sites == site)]
        assert_rates_match(face_summary["groups"]["site"][site], count_errors(site_people, 18, 25))
    assert list(face_summary["threshold"]["by_age"]) == [str(age) for age in range(10, 35)]
    for age, summary in face_summary["threshold"]["by_age"].items():
        people_of_age = [
            (true_age, predicted_age) for true_age, predicted_age in people if true_age == int(age)
        ]
        assert_rates_match(summary, count_errors(people_of_age, 18, 25))
    curve = face_summary["threshold"]["by_challenge"]
    # The curve extends 25 years beyond the threshold.
    assert [point["challenge"] for point in curve] == list(range(18, 18 + 25 + 1))
    for point in curve:
        assert_rates_match(point, count_errors(people, 18, point["challenge"]))


def test_fractional_ages_are_not_rounded_up_to_threshold(brightness_model):
    records = [{"image": reports.make_face(30), "age": age} for age in (17.6, 17.99, 18, 18.4)]
    face_summary = mj.evaluate(brightness_model, records, threshold=18, group_by="age:18")["face"]
    assert_rates_match(face_summary, count_errors([(17, 30)] * 2 + [(18, 30)] * 2, 18, 18))
    assert list(face_summary["threshold"]["by_age"]) == ["17", "18"]
    assert face_summary["groups"]["age:18"]["0-17"]["count"] == 2


def test_age_range_labels_are_accepted_unless_they_span_threshold(brightness_model):
    people = [("3-9", 30), ("10-19", 12), ("10-19", 15), ("20-29", 12), ("70+", 60)]
    records = [
        {"image": reports.make_face(predicted_age), "age": age} for age, predicted_age in people
    ]
    with pytest.raises(mj.UserError, match=r"2 of the labels .* such as 10-19"):
        mj.evaluate(brightness_model, records, threshold=18)
    face_summary = mj.evaluate(brightness_model, records, threshold=20, challenge=25.5)["face"]
    assert face_summary["rate_counts"] == {
        FALSE_POSITIVE_RATE: {"errors": 1, "samples": 3},
        FALSE_NEGATIVE_RATE: {"errors": 1, "samples": 2},
    }


def test_rate_without_samples_is_omitted(brightness_model, caplog):
    records = [{"image": reports.make_face(20), "age": 30}]
    face_summary = mj.evaluate(brightness_model, records, threshold=18, challenge=25)["face"]
    assert FALSE_POSITIVE_RATE not in face_summary and face_summary[FALSE_NEGATIVE_RATE] == 100
    assert f"{FALSE_POSITIVE_RATE} is undefined" in caplog.text


@pytest.mark.parametrize("error_count", [0, 3, 20])
def test_repeating_each_subject_does_not_narrow_rate_interval(error_count):
    is_error, subject_ids = np.arange(20) < error_count, np.arange(20)
    expected = metrics.compute_wilson_interval(is_error, subject_ids)
    actual = metrics.compute_wilson_interval(is_error.repeat(7), subject_ids.repeat(7))
    assert actual == pytest.approx(expected)
    low, high = actual
    assert high - low > 10


def test_rate_interval_covers_true_rate_of_correlated_subjects():
    rng = np.random.default_rng(0)
    covered_count = naive_covered_count = 0
    for _ in range(1000):
        subject_ids = np.arange(80).repeat(rng.integers(1, 12, 80))
        # Each of the 80 subjects has its own error rate. The mean rate is 10%.
        is_error = rng.random(len(subject_ids)) < rng.beta(0.2, 1.8, 80)[subject_ids]
        low, high = metrics.compute_wilson_interval(is_error, subject_ids)
        covered_count += low <= 10 <= high
        # The naive interval treats every sample as independent.
        low, high = metrics.compute_wilson_interval(is_error, np.arange(len(is_error)))
        naive_covered_count += low <= 10 <= high
    assert 920 <= covered_count <= 980 and naive_covered_count < 850


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"challenge": 25}, "requires threshold"),
        ({"threshold": 25, "challenge": 18}, "from the threshold, 25, to 130, not 18"),
        ({"threshold": 18, "challenge": float("nan")}, "not nan"),
        ({"threshold": 17.5}, "must be an integer"),
        ({"threshold": "18"}, "must be an integer"),
        ({"threshold": 18}, "requires age labels"),
    ],
)
def test_invalid_threshold_is_rejected(tiny_model, options, expected_message):
    with pytest.raises(mj.UserError, match=expected_message):
        mj.evaluate(tiny_model, [{"image": reports.make_face(9), "gender": "F"}], **options)


def test_threshold_requires_age_model():
    classifier = mj.Model(make_random_weights(make_resnet_spec()))
    with pytest.raises(mj.UserError, match="predicts an age"):
        mj.evaluate(classifier, [{"image": reports.make_face(9), "age": 9}], threshold=18)
