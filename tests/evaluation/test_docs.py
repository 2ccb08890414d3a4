"""The examples in docs/evaluation.md.

The `brightness_model` fixture predicts half of an image's largest pixel value as its age.
"""

import numpy as np
import pytest

from mivolo_jax.metrics import FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE
from tests.support import documentation, reports

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch):
    """A working directory with the examples' data sets. `detect_squares` replaces YuNet."""
    monkeypatch.chdir(tmp_path)
    for index, (age, predicted_age) in enumerate([(9, 12), (17, 26), (20, 24), (40, 38)]):
        reports.save_test_image(
            tmp_path / f"UTKFace/{age}_{index % 2}_0_2017.png", (37, predicted_age)
        )
    # Each face is a square, given as (x0, predicted age).
    reports.save_test_image(tmp_path / "photos/a.png", (2, 90), (40, 22))
    reports.save_test_image(tmp_path / "photos/b.png", (10, 34))
    reports.save_test_image(tmp_path / "photos/c.png")
    (tmp_path / "photos/labels.csv").write_text("file,age\na.png,20\nb.png,30\nc.png,40\n")
    monkeypatch.setattr(
        "mivolo_jax.evaluation.detection.load_detector", lambda *arguments: reports.detect_squares
    )


@pytest.mark.usefixtures("brightness_model")
def test_threshold_example(tmp_path):
    documentation.run_commands("evaluation.md", "--threshold")
    face_summary = reports.read_json(tmp_path / "report/metrics.json")["face"]
    # The example's check for age 18 accepts a predicted age of at least 25, so the 17-year-old is
    # accepted, and the 20-year-old is rejected.
    assert (face_summary[FALSE_POSITIVE_RATE], face_summary[FALSE_NEGATIVE_RATE]) == (50, 50)
    assert face_summary["groups"]["gender"]["female"][FALSE_POSITIVE_RATE] == 100


@pytest.mark.usefixtures("brightness_model")
def test_group_example(tmp_path):
    documentation.run_commands("evaluation.md", "--group-by race,gender")
    groups = reports.read_json(tmp_path / "report/metrics.json")["face"]["groups"]
    assert list(groups["race,gender"]) == ["0 & female", "0 & male"]
    assert list(groups["age:13,18,25"]) == ["0-12", "13-17", "18-24", "25+"]


@pytest.mark.usefixtures("brightness_model")
def test_detector_examples(tmp_path):
    documentation.run_commands("evaluation.md", "--output evals/detected")
    documentation.run_commands("evaluation.md", "--shared-samples")
    face_summary = reports.read_json(tmp_path / "comparison/report.json")["views"]["face"]
    assert face_summary["inputs"] == {"A": {"whole images": 2}, "B": {"detected boxes": 2}}
    # The errors are 70 and 4 years on whole images, and 2 and 4 years on the detected boxes.
    assert face_summary["differences"]["B - A"]["age_mae"] == pytest.approx(3 - 37)


def test_embed_example(tmp_path):
    documentation.run_commands("evaluation.md", "mivolo embed")
    with np.load(tmp_path / "faces.npz") as arrays:
        # The x0 of each face. The central face of a.png is first.
        assert arrays["boxes"][:, 0].tolist() == [40, 2, 10]


@pytest.mark.usefixtures("brightness_model")
def test_python_example(tmp_path, capsys):
    (code_block,) = documentation.read_code_blocks("evaluation.md", "python")
    exec(code_block, {})
    face_summary = reports.read_json(tmp_path / "report/metrics.json")["face"]
    assert str(face_summary["intervals"]["age_mae"]) in capsys.readouterr().out


def test_run_comparison_example(tmp_path):
    documentation.run_commands("evaluation.md", "runs/low_rate")
    summary = reports.read_json(tmp_path / "comparison/report.json")
    assert list(summary["config_differences"]) == ["optimizer.learning_rate"]
    assert all(run["best"]["metrics"]["age_mae"] > 0 for run in summary["runs"].values())
