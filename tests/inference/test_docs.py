"""Runs the Python examples in docs/predict.md, and the example notebook."""

import re
import shutil

import nbclient
import nbformat
import pytest

import mivolo_jax as mj
from mivolo_jax.inference import estimator
from mivolo_jax.inference.detectors import loading
from mivolo_jax.vision.video import Frame, open_video_writer
from tests.support.assertions import compute_relative_error
from tests.support.files import REPOSITORY_ROOT

ASTRONAUT_PATH = REPOSITORY_ROOT / "examples/astronaut.jpg"


@pytest.fixture
def image_directory(tmp_path, sample_directory):
    """Two images with four people in total, in photos/, which the documented code reads."""
    directory = tmp_path / "photos"
    directory.mkdir()
    for path in (ASTRONAUT_PATH, sample_directory / "data/photos/three_astronauts.jpg"):
        shutil.copy(path, directory)
    return directory


def test_predict_page_examples_run(tmp_path, image_directory, tiny_model, yunet_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_locate_detector", {"yunet": yunet_path}.get)
    # "starter" is the small pretrained model in the package. The notebook test runs the real one.
    monkeypatch.setattr(estimator, "load", {"starter": tiny_model}.get)
    image = mj.read_image(shutil.copy(ASTRONAUT_PATH, "holiday.jpg"))
    with open_video_writer(tmp_path / "clip.mp4") as write_frame:
        for index in range(8):
            left = 5 * index
            write_frame(Frame(image[:256, left : left + 320], index / 10))

    page = (REPOSITORY_ROOT / "docs/predict.md").read_text().partition("## The bare model")[0]
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert len(namespace["rows"]) == 4
    summaries = namespace["summaries"]
    assert [(summary["first_frame"], summary["frames"]) for summary in summaries] == [(2, 3)]
    # Below the face, the annotated image equals the input except for JPEG compression.
    assert compute_relative_error(mj.read_image("annotated.jpg")[300:], image[300:]) < 0.05


@pytest.mark.slow
def test_example_notebook_runs(tmp_path, image_directory, yunet_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(REPOSITORY_ROOT / "examples/photos.ipynb", as_version=4)
    (parameters_cell,) = (
        cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]
    )
    parameters_cell.source += (
        f"\nIMAGE_DIRECTORY, DETECTOR = {str(image_directory)!r}, {str(yunet_path)!r}"
    )
    nbclient.NotebookClient(notebook, timeout=300).execute()
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    image_outputs, table_outputs, plot_outputs = (cell.outputs for cell in code_cells[-3:])
    assert "three_astronauts.jpg" in image_outputs[-1].data["text/plain"]
    assert image_outputs[-1].data["image/png"]
    assert table_outputs[0].text == "People: 4. Images: 2.\n"
    assert table_outputs[-1].data["text/html"].count("<td>male</td>") == 3
    assert plot_outputs[-1].data["image/png"]
