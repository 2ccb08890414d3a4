"""Runs that start from pretrained weights, retained checkpoints, and the docs' examples of both."""

import json
import os
import shutil
import signal

import pytest

import mivolo_jax as mj
from mivolo_jax.checkpoint.runs import BestCheckpoint
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.training.validation import Validator, format_validation_summary
from tests.support import documentation, runs
from tests.support.assertions import assert_same_tree
from tests.support.runs import QUICK_CONFIG, read_logged_metric

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
# The learning rate is so high that fine-tuning makes the model worse.
DEGRADING_OPTIONS = (
    "--config.model.init=runs/smoke",
    "--config.optimizer.learning_rate=1",
    "--config.steps=4",
)


def run_quick_training(run_directory, *options):
    return runs.run_training(run_directory, *options, config=QUICK_CONFIG)


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    """The working directory after running the docs' example of `mivolo report`."""
    directory = tmp_path_factory.mktemp("comparison")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        documentation.run_commands("evaluation.md", "evals/early")
    return directory


@pytest.fixture
def pretrained_run(comparison_directory, tmp_path, monkeypatch):
    """A completed run with `keep_all_checkpoints`, at runs/smoke in the working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(comparison_directory / "runs/all", tmp_path / "runs/smoke")


@pytest.mark.slow
def test_report_compares_two_retained_checkpoints(comparison_directory):
    early_metrics, late_metrics = (
        json.loads((comparison_directory / f"evals/{name}/metrics.json").read_text())["face"]
        for name in ("early", "late")
    )
    assert (early_metrics["model"]["step"], late_metrics["model"]["step"]) == (20, 40)
    assert early_metrics["model"]["checksum"] != late_metrics["model"]["checksum"]
    report = json.loads((comparison_directory / "comparison/report.json").read_text())
    # The report labels the early evaluation A, and the late one B.
    face_comparison = report["views"]["face"]
    assert face_comparison["differences"]["B - A"]["age_mae"] == pytest.approx(
        late_metrics["age_mae"] - early_metrics["age_mae"]
    )
    metrics_by_letter = face_comparison["figures"]
    assert metrics_by_letter["B"]["intervals"]["age_mae"] == pytest.approx(
        late_metrics["intervals"]["age_mae"]
    )
    assert list(face_comparison["groups"]["gender"]) == ["female", "male"]


def test_resuming_without_keep_all_checkpoints_is_rejected(pretrained_run, capsys):
    assert run_quick_training(pretrained_run) == 1
    assert "keep_all_checkpoints was True" in capsys.readouterr().err
    assert sorted(os.listdir(pretrained_run / "checkpoints")) == ["20", "40"]
    best = json.loads((pretrained_run / "best.json").read_text())
    best_metrics = best["figures"]
    mae_by_step = dict(
        zip((20, 40), read_logged_metric(pretrained_run, "val_age_mae"), strict=True)
    )
    assert mae_by_step[best["step"]] == best_metrics["age_mae"] == min(mae_by_step.values())


@pytest.mark.slow
def test_degrading_fine_tune_keeps_initial_weights_as_best(pretrained_run, tmp_path, capsys):
    documentation.run_commands("training.md", "runs/tuned")
    run_directory = tmp_path / "runs/tuned"
    summary = capsys.readouterr().err.splitlines()[-1]
    initial_mae, final_mae = read_logged_metric(run_directory, "val_age_mae")
    pretrained_mae = read_logged_metric(pretrained_run, "val_age_mae")[-1]
    assert initial_mae == pytest.approx(pretrained_mae, abs=1e-4)
    assert initial_mae < final_mae
    assert summary.startswith(f"Validation at the start: age_mae {initial_mae:.2f}, ")
    assert f"; end, step 4: age_mae {final_mae:.2f}, " in summary
    assert "No checkpoint improved on step 0" in summary
    assert_same_tree(
        read_weights(run_directory / "best").variables, read_weights(pretrained_run).variables
    )

    shutil.rmtree(pretrained_run)  # resuming does not read model.init
    options = (*DEGRADING_OPTIONS, "--config.keep_all_checkpoints")
    assert run_quick_training(run_directory, *options) == 0
    assert capsys.readouterr().err.splitlines()[-1] == summary


@pytest.mark.slow
def test_run_stopped_at_step_0_restarts(pretrained_run, tmp_path, monkeypatch, capsys):
    run_directory = tmp_path / "run"
    compute_metrics = Validator.compute_metrics

    def signal_before_validation(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return compute_metrics(*arguments)

    def signal_after_validation(*arguments):
        metrics = compute_metrics(*arguments)
        signal.raise_signal(signal.SIGTERM)
        # The restart must discard this perfect score and this extra metric.
        return metrics | {"age_mae": 0.0, "stale": 1.0}

    cases = ((signal_before_validation, []), (signal_after_validation, [0]))
    for replacement, expected_logged_steps in cases:
        with monkeypatch.context() as patch:
            patch.setattr(Validator, "compute_metrics", replacement)
            exit_status = run_quick_training(run_directory, *DEGRADING_OPTIONS, "--config.seed=1")
        assert exit_status == SIGTERM_EXIT_STATUS
        assert "Stopped before the first step" in capsys.readouterr().err
        assert read_logged_metric(run_directory, "step") == expected_logged_steps
    with pytest.raises(mj.UserError, match="no finished checkpoint past step 0"):
        mj.load(run_directory)

    assert run_quick_training(run_directory, *DEGRADING_OPTIONS) == 0
    assert read_logged_metric(run_directory, "step") == [0, 1, 2, 3, 4]
    assert not read_logged_metric(run_directory, "val_stale")
    best = json.loads((run_directory / "best.json").read_text())
    initial_mae = read_logged_metric(run_directory, "val_age_mae")[0]
    initial_metrics = best["start_figures"]
    assert initial_metrics["age_mae"] == initial_mae > 0


@pytest.mark.parametrize(
    ("best_step", "initial_metrics", "expected"),
    [
        (4, {"top1": 1}, "start: top1 1.00; best, step 4: top1 3.00; end, step 8: top1 2.00."),
        (8, {"top1": 1}, "start: top1 1.00; end and best, step 8: top1 2.00."),
        (4, {}, "best, step 4: top1 3.00; end, step 8: top1 2.00."),
    ],
)
def test_validation_summary_lists_start_best_and_end(best_step, initial_metrics, expected):
    best = BestCheckpoint(
        best_step,
        score=3,
        validation_fingerprint="",
        last_validated_step=8,
        metrics={"top1": 3},
        initial_metrics=initial_metrics,
        last_metrics={"top1": 2},
    )
    assert format_validation_summary(best) == f"Validation at the {expected}"
