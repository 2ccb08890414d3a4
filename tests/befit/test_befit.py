"""Training BEFiT's trait heads on stored embeddings, and fusing the two spectra.

A *trait* is one predicted property, such as weight. A *spectrum* is "visible" or "thermal". `alpha`
is the weight of the visible prediction in their fusion.
"""

import json

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.befit import heads
from mivolo_jax.befit.embeddings import Embeddings
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.files import write_csv
from mivolo_jax.models.befit import fuse_scores
from mivolo_jax.spec import SPECTRA, Trait
from mivolo_jax.vision.images import write_image
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.files import read_json_lines
from tests.support.small_models import make_beit_spec


def test_fusion_and_fitted_alpha_match_known_values():
    visible_scores = np.array([80.0, np.nan, 60.0, np.nan])
    thermal_scores = np.array([70.0, 50.0, np.nan, np.nan])
    fused_scores = fuse_scores(visible_scores, thermal_scores, alpha=0.7)
    np.testing.assert_allclose(fused_scores, [77, 50, 60, np.nan], rtol=1e-6)

    # Errors of +1 and -3 cancel at alpha = 0.75.
    targets = np.arange(50.0, 90.0)
    visible_scores, thermal_scores = targets[:, None] + 1, targets[:, None] - 3
    alpha = heads.fit_alpha(Trait("weight", SPECTRA), visible_scores, thermal_scores, targets)
    assert alpha == 0.75


@pytest.mark.parametrize("target_scale", [0.001, 1, 1000])
def test_regression_head_learns_linear_function_at_any_target_scale(target_scale):
    embeddings = np.random.default_rng(0).normal(size=(6000, 8)).astype(np.float32)
    targets = (75 + 10 * embeddings[:, 0]) * target_scale
    trait = Trait("weight", ("visible",))
    recipe = heads.HeadRecipe.from_config()
    params = heads.fit_head(trait, embeddings[:5000], targets[:5000], recipe)
    predictions = heads.compute_head_scores(trait, params, embeddings[5000:])[:, 0]
    assert np.abs(predictions - targets[5000:]).mean() < 0.5 * target_scale


def test_unrelated_or_truncated_npz_is_rejected_as_embeddings(tmp_path):
    path = tmp_path / "other.npz"
    np.savez(path, images=np.ones(3))
    with pytest.raises(mj.UserError, match=r"not an embeddings file.*mivolo embed"):
        Embeddings.load(path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(mj.UserError, match=r"not a valid \.npz file.*mivolo embed"):
        Embeddings.load(path)


def write_paired_dataset():
    """Write pairs.csv and two image pairs per subject, whose colour encodes the traits."""
    rows = []
    for index in range(120):
        subject = index // 2
        colour = [40 + 3 * subject, 60 + 120 * (subject % 2), 40 + 80 * (subject % 3)]
        for spectrum in SPECTRA:
            write_image(f"{spectrum}/{index}.png", np.full((20, 20, 3), colour, np.uint8))
        thermal_path = f"thermal/{index}.png" if index > 0 else ""  # row 0 has no thermal image
        hair_colour = ["red", "Fair", "dark"][subject % 3]
        traits = [20 + subject, "MF"[subject % 2], 50 + subject, hair_colour]
        rows.append([f"visible/{index}.png", thermal_path, f"s{subject}", *traits])
    header = ["visible", "thermal", "subject", "age", "gender", "weight", "Hair colour"]
    write_csv("pairs.csv", header, rows)


@pytest.mark.slow
def test_embed_heads_predict_and_eval_commands_with_two_spectra(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_paired_dataset()
    for seed, spectrum in enumerate(SPECTRA):
        encoder_directory = f"{spectrum}_encoder"
        save_checkpoint(encoder_directory, make_random_weights(make_beit_spec(), seed))
        options = ["--model", encoder_directory, "--output", f"{spectrum}.npz"]
        assert run_command("embed", spectrum, *options) == 0
    assert np.load("visible.npz")["embeddings"].shape == (120, 32)

    heads_command = ["heads", "--data", ".", "--visible", "visible.npz", "--epochs", 300]
    options = ["--thermal", "thermal.npz", "--model", "visible_encoder"]
    options += ["--traits", "gender,age,weight", "--output", "befit"]
    assert run_command(*heads_command, *options) == 1
    assert "thermal embeddings come from another encoder" in capsys.readouterr().err
    assert run_command(*heads_command, *options, "--thermal-model", "thermal_encoder") == 0
    held_out_metrics = json.loads(capsys.readouterr().out)
    assert held_out_metrics["gender"]["fused"]["gender_accuracy"] == 100
    assert held_out_metrics["weight"]["fused"]["weight_mae"] < 5

    # Adding a trait for the visible spectrum leaves the existing parameters unchanged.
    options = ["--model", "befit", "--traits", "hair colour", "--output", "extended"]
    assert run_command(*heads_command, *options) == 0
    base_params = mj.load("befit").variables["params"]
    extended_params = mj.load("extended").variables["params"]
    assert_same_tree({name: extended_params[name] for name in base_params}, base_params)

    image = mj.read_image("visible/20.png")
    visible_person, thermal_person, fused_person = mj.Estimator(mj.load("extended")).from_crops(
        [image, None, image], thermal=[None, image, image]
    )
    # The default alpha is 0.2 for age and 0.7 for weight.
    assert fused_person.age == pytest.approx(
        0.2 * visible_person.age + 0.8 * thermal_person.age, abs=1e-3
    )
    assert fused_person.traits["weight"] == pytest.approx(
        0.7 * visible_person.traits["weight"] + 0.3 * thermal_person.traits["weight"], abs=1e-3
    )
    assert fused_person.traits["hair_colour"] == "fair"
    assert "hair_colour" not in thermal_person.traits

    options = ["--boxes", "pairs.csv", "--model", "extended", "--output", "fused.jsonl"]
    assert run_command("predict", ".", *options) == 0
    assert read_json_lines("fused.jsonl")[20]["age"] == pytest.approx(fused_person.age, abs=1e-3)
    options = ["--crops", "--spectrum", "thermal", "--model", "extended", "--output", "thermal.csv"]
    assert run_command("predict", "thermal/20.png", *options) == 0
    truncated_age = f"{thermal_person.age:.4f}"[:-2]  # the last two decimals may differ
    assert f",{truncated_age}" in (tmp_path / "thermal.csv").read_text()

    options = ["--model", "extended", "--data", "pairs.csv", "--output", "report"]
    assert run_command("eval", *options) == 0
    report = json.loads((tmp_path / "report/metrics.json").read_text())
    sample_counts = {view: metrics["count"] for view, metrics in report.items()}
    assert sample_counts == {"visible": 120, "thermal": 119, "fused": 120}
    # pap is the percentage of acceptable predictions (relative error below 10%), rho the Pearson
    # correlation, and deviation the standard deviation of the error.
    expected_keys = {"weight_pap", "weight_rmse", "weight_rho", "age_deviation"}
    assert expected_keys | {"hair_colour_accuracy"} < set(report["fused"])
