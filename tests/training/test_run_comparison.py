"""`mivolo report` on run directories."""

import json
import shutil

import pytest

from mivolo_jax import plots
from tests.support import reports
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT

RELEASED_DIRECTORY = REPOSITORY_ROOT / "tests/released"  # files that earlier releases wrote


def test_curves_are_overlaid_with_one_color_per_run():
    runs = {
        "A": [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0}],
        "B": [{"step": 0, "val_age_mae": 9.0}, {"step": 5, "loss": 1.0}],
    }
    loss_panel, validation_panel = plots.plot_curves(runs).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in loss_panel.lines}
    assert lines == {"A": [[1, 3], [2, 2]], "B": [[5, 1]]}
    (validation_line,) = validation_panel.lines
    assert validation_line.get_color() == loss_panel.lines[1].get_color()
    assert plots.plot_curves({"A": []}) is None


@pytest.mark.slow
def test_report_compares_old_release_run_with_unfinished_diverged_run(tmp_path, capsys):
    old_run = RELEASED_DIRECTORY / "0.1.0/run"
    new_run = tmp_path / "<b>"  # the HTML report must escape this name and "<script>"
    new_run.mkdir()
    run_file_content = reports.read_json(old_run / "run.json")
    # The old run lacks this key, and the new run has its default, so it is not a difference.
    assert "keep_all_checkpoints" not in run_file_content["config"]
    run_file_content["config"] |= {
        "keep_all_checkpoints": False,
        "seed": 7,
        "data.path": "<script>",
    }
    (new_run / "run.json").write_text(json.dumps(run_file_content))
    # The log has a NaN loss, and ends in a truncated row.
    (new_run / "metrics.jsonl").write_text('{"step": 1, "loss": NaN}\n{"step": 2, "lo')

    assert run_command("report", old_run, new_run, "--output", tmp_path / "output") == 0
    assert "seed: A 0, B 7\n" in capsys.readouterr().out
    summary = reports.read_json(tmp_path / "output/report.json")
    assert summary["config_differences"] == {
        "data.path": {"A": "prepared", "B": "<script>"},
        "seed": {"A": 0, "B": 7},
    }
    old_summary, new_summary = summary["runs"].values()
    assert old_summary["curves"]["val_age_mae"]["steps"] == [2, 4]
    assert old_summary["best"]["step"] == 4
    assert new_summary["curves"] == {"loss": {"steps": [1], "values": ["NaN"]}}
    assert (new_summary["last_step"], new_summary["best"]) == (1, None)
    page = (tmp_path / "output/report.html").read_text()
    assert "<script" not in page and "<b>" not in page and page.count("data:image/png") == 1


def test_report_rejects_mixed_and_corrupt_directories(tmp_path, capsys):
    def run_failing_report(*arguments):
        assert run_command("report", *arguments, "--output", tmp_path / "output") == 1
        assert not (tmp_path / "output").exists()
        return capsys.readouterr().err

    run, evaluation = (RELEASED_DIRECTORY / "0.2.0" / name for name in ("run", "evaluation"))
    assert "only runs, or only evaluations" in run_failing_report(evaluation, run)
    assert "applies to evaluations" in run_failing_report(run, "--shared-samples")
    shutil.copy(run / "run.json", tmp_path)
    (tmp_path / "metrics.jsonl").write_text("[]\n")
    assert "metrics.jsonl" in run_failing_report(run, tmp_path)
    (tmp_path / "run.json").write_text("{}")
    assert "training did not write" in run_failing_report(run, tmp_path)
