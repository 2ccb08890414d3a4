"""Runs the demo, the files in examples/, and the code in docs/extending.md.

"starter" is the small pretrained face model that ships in the package.
"""

import json
import subprocess

import pytest

import mivolo_jax as mj
from mivolo_jax.files import write_csv
from mivolo_jax.vision.video import Frame, open_video_writer
from tests.support import documentation
from tests.support.commands import (
    make_launch_script_without,
    run_example,
    start_python,
    wait_for_exit,
)
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import save_random_image
from tests.support.small_models import make_beit_spec, save_random_checkpoint


def run_python(*arguments, **options):
    """Run Python in a subprocess, assert that it succeeds, and return its output."""
    return wait_for_exit(start_python(*arguments, **options))


@pytest.mark.slow
def test_demo_runs_without_pytorch_and_tensorflow(tmp_path):
    script = make_launch_script_without("torch", "tensorflow")
    inputs = ("examples/astronaut.jpg", "--boxes", "examples/astronaut.csv")
    options = ("--model", "starter", "--draw", tmp_path)
    output = run_python("-c", script, "predict", *inputs, *options, stderr=subprocess.DEVNULL)
    person = json.loads(output)
    assert person["gender"] == "female"
    assert 20 < person["age"] < 60
    assert mj.read_image(tmp_path / "astronaut.jpg").shape == (512, 512, 3)


def test_starter_model_is_smaller_than_8_megabytes():
    paths = (REPOSITORY_ROOT / "mivolo_jax/starter").rglob("*")
    assert sum(path.stat().st_size for path in paths) < 8_000_000


@pytest.mark.slow
def test_custom_model_example_prints_output_shape():
    output = run_python("examples/own_model.py")
    assert "(2, 9, 13, 5) ['Conv_0', 'Dense_0', 'Outlooker_0']" in output


@pytest.mark.slow
def test_add_trait_example_predicts_new_trait(tmp_path):
    rows = []
    for index in range(10):
        path = save_random_image(tmp_path / f"faces/{index}.png")
        rows.append((path.name, "yes" if index % 2 else "no"))
    write_csv(tmp_path / "labels.csv", ["file", "glasses"], rows)
    encoder = save_random_checkpoint(make_beit_spec(), tmp_path / "encoder")
    run_example(
        "add_trait.sh", encoder, tmp_path / "faces", tmp_path / "labels.csv", "glasses", tmp_path
    )
    header, *lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert "glasses,glasses_probability" in header
    assert len(lines) == 10


@pytest.mark.slow
def test_annotate_video_example_writes_track_and_video(tmp_path, yunet_path):
    image = mj.read_image(REPOSITORY_ROOT / "examples/astronaut.jpg")
    with open_video_writer(tmp_path / "pan.mp4") as write_frame:
        for left in range(0, 120, 10):
            write_frame(Frame(image[:300, left : left + 380], left / 100))
    options = ("--model", "starter", "--detector", yunet_path)
    run_example("annotate_video.sh", tmp_path / "pan.mp4", tmp_path / "out", *options)
    _header, track_row = (tmp_path / "out/frames.tracks.csv").read_text().splitlines()
    assert ",1,0,11,12," in track_row  # track 1, from frame 0 to frame 11, in 12 frames
    assert (tmp_path / "out/pan.mp4").stat().st_size > 10_000


@pytest.mark.slow
def test_age_loss_example_reaches_target_age():
    initial_age, final_age = map(float, run_python("examples/age_loss.py").split()[-2:])
    assert initial_age < 45
    assert abs(final_age - 60) < 2  # the example's target age is 60


@pytest.mark.slow
def test_saliency_example_highlights_image_centre(tmp_path):
    run_python("examples/saliency.py", tmp_path / "saliency.png")
    # The output has the 256-pixel image on the left, and its saliency map on the right.
    saliency = mj.read_image(tmp_path / "saliency.png")[:, 256:, 0]
    assert saliency[:, 64:192].mean() > 1.3 * saliency[:, :32].mean()


@pytest.mark.slow
def test_nnx_example_reduces_loss():
    initial_loss, final_loss = map(float, run_python("examples/with_nnx.py").split()[-2:])
    assert final_loss < initial_loss / 4


@pytest.mark.slow
def test_code_in_extending_page_trains_two_runs(tmp_path):
    (tmp_path / "page.py").write_text(
        "\n".join(documentation.read_code_blocks("extending.md", "python"))
    )
    run_python("page.py", cwd=tmp_path)
    assert len(list((tmp_path / "runs").glob("*/checkpoints"))) == 2
