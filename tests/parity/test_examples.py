"""The example scripts that require PyTorch."""

import pytest
import torch

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import export_torch
from mivolo_jax.files import write_csv
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command, run_example, start_python, wait_for_exit
from tests.support.files import REPOSITORY_ROOT
from tests.support.random_images import save_random_image

pytestmark = pytest.mark.parity


def test_conversion_example_passes_comparison(tmp_path, tiny_model):
    torch_path, output_directory = tmp_path / "model.pth.tar", tmp_path / "out"
    export_torch(tiny_model.weights, torch_path)
    process = start_python("examples/port_and_prove.py", torch_path, output_directory)
    assert "PASSED" in wait_for_exit(process)
    assert_same_tree(mj.load(output_directory).variables, tiny_model.variables)


def test_fine_tune_example_resumes_evaluates_and_exports(
    tmp_path, tiny_model, tiny_model_directory
):
    rows = [
        (save_random_image(tmp_path / f"{index}.png").name, 20 + index, "MF"[index % 2])
        for index in range(20)
    ]
    train_csv, test_csv = tmp_path / "train.csv", tmp_path / "test.csv"
    write_csv(train_csv, ["file", "age", "gender"], rows[:15])
    write_csv(test_csv, ["file", "age", "gender"], rows[15:])
    output_directory = tmp_path / "out"
    overrides = [f"--config.model.init={tiny_model_directory}", "--config.batch_size=4"]
    # Train for 2 steps first, so that the example has a run to resume.
    exit_status = run_command(
        "train",
        "--config",
        REPOSITORY_ROOT / "configs/finetune_mivolo_v2.py",
        "--workdir",
        output_directory / "run",
        *overrides,
        f"--config.data.path={tmp_path}",
        f"--config.data.annotations={train_csv}",
        "--config.steps=2",
    )
    assert exit_status == 0
    log = run_example(
        "fine_tune.sh",
        tmp_path,
        train_csv,
        test_csv,
        output_directory,
        *overrides,
        "--config.steps=4",
    )
    assert "Resuming at step 2" in log
    exported_checkpoint = torch.load(output_directory / "model.pth.tar")
    assert exported_checkpoint["max_age"] == tiny_model.spec.age_scale.max_age
    for name in ("model.onnx", "report/report.html"):
        assert (output_directory / name).stat().st_size > 0
