"""examples/ray_data.py, on a Ray cluster of one node on the loopback interface."""

import importlib.util
import shutil
import tempfile

import pandas as pd
import pytest

import mivolo_jax as mj
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import save_random_image

pytestmark = pytest.mark.cluster


def test_ray_data_example_matches_estimator(
    sandbox, tiny_model_directory, sample_directory, yunet_path, tmp_path
):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray: make test-ray")
    image_directory = tmp_path / "images"
    save_random_image(image_directory / "no_people.png")
    (image_directory / "corrupt.jpg").write_text("not an image")
    shutil.copy(REPOSITORY_ROOT / "examples/astronaut.jpg", image_directory)
    shutil.copy(sample_directory / "data/photos/three_astronauts.jpg", image_directory)
    # Without this file in HOME, Ray queries cloud metadata services even with usage statistics off.
    (sandbox.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    arguments = f"{image_directory} {tmp_path}/out {tiny_model_directory} {yunet_path}"
    with tempfile.TemporaryDirectory() as ray_directory:  # Socket paths must be short.
        sandbox.run_command(
            f"python examples/ray_data.py {arguments}",
            RAY_TMPDIR=ray_directory,
            RAY_USAGE_STATS_ENABLED=0,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,  # Use 127.0.0.1, without looking for a route.
        )
    results = mj.Estimator(tiny_model_directory, yunet_path).predict(
        image_directory, allow_unreadable=True
    )
    expected = pd.DataFrame(mj.rows(results))[["image", "age", "gender"]]
    assert len(expected) == 4
    rows = pd.read_parquet(tmp_path / "out")
    actual = rows.sort_values("image", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-3)
