"""Export, resizing and training of tiny models of each family, and the bundled training configs."""

import json

import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import export_torch
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.training.config.loading import list_bundled_configs
from tests.support.assertions import assert_same_tree
from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT, write_table
from tests.support.random_images import make_random_crops, save_random_image
from tests.support.small_models import (
    make_beit_spec,
    make_resnet_spec,
    make_vgg_spec,
    make_volo_spec,
    save_random_checkpoint,
)

VIT_ARCHITECTURE_FIELDS = {
    "relative_bias": "none",
    "absolute_positions": True,
    "key_bias": True,
    "pooling": "class",
    "epsilon": 1e-6,
    "position_resizing": "antialiased",
    "registers": 2,
    "outputs": 2,
}
SPECS = {
    "resnet in timm": make_resnet_spec(),
    "resnet in transformers": make_resnet_spec("resnet"),
    "vgg": make_vgg_spec(),
    "vit in timm": make_beit_spec("timm_vit", class_position=False, **VIT_ARCHITECTURE_FIELDS),
    "dinov2 with registers": make_beit_spec(
        "dinov2_with_registers", **VIT_ARCHITECTURE_FIELDS | {"pooling": "both"}
    ),
}


@pytest.mark.parametrize("model_name", SPECS)
def test_export_loads_without_stored_spec(tmp_path, model_name):
    weights = make_random_weights(SPECS[model_name])
    export_torch(weights, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config[SPEC_KEY]
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded_weights = read_weights(tmp_path)
    assert loaded_weights.spec.architecture == weights.spec.architecture
    assert_same_tree(loaded_weights.variables, weights.variables)


def test_face_only_volo_can_be_resized_but_mivolo_cannot(tmp_path, tiny_model_directory):
    weights = make_random_weights(make_volo_spec(two_views=False))
    # Every token gets the same 32-channel position embedding, which interpolation must preserve.
    weights.variables["params"]["trunk"]["positions"][:] = np.arange(32)
    mj.Model(weights).save(tmp_path / "volo")
    model = mj.load(tmp_path / "volo", image_size=48)
    positions = model.variables["params"]["trunk"]["positions"]
    np.testing.assert_allclose(positions, np.broadcast_to(np.arange(32), (1, 3, 3, 32)), atol=1e-4)
    assert model(make_random_crops(1, size=48)).logits.shape == (1, 3)
    with pytest.raises(mj.UserError, match="has a fixed resolution"):
        mj.load(tiny_model_directory, image_size=48)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config_name", "spec", "traits", "expected_alphas"),
    [
        ("baseline_vgg16", make_vgg_spec(), "gender,age", [0.5, 0.1]),
        ("baseline_resnet50", make_resnet_spec(), "weight", [0.7]),
    ],
)
def test_baselines_train_and_work_as_befit_encoders(
    tmp_path, monkeypatch, config_name, spec, traits, expected_alphas
):
    """Fine-tune a thermal encoder, then train BEFiT heads on visible and thermal embeddings.

    A trait is a predicted attribute. Its alpha is the weight of the visible prediction; the thermal
    one has 1 - alpha.
    """
    monkeypatch.chdir(tmp_path)
    rows = []
    for index in range(12):
        save_random_image(tmp_path / f"v{index}.png")
        save_random_image(tmp_path / f"t{index}.png")
        age, gender, weight = 20 + index, "MF"[index % 2], 60 + index
        rows.append(f"v{index}.png,t{index}.png,{age},{gender},{weight}")
    pairs_csv = write_table(tmp_path / "pairs.csv", "visible,thermal,age,gender,weight", *rows)
    checkpoint = save_random_checkpoint(spec, tmp_path / "checkpoint")
    settings = [f"model.init={checkpoint}", "data.path=.", "data.spectrum=thermal", "steps=2"]
    overrides = [f"--config.{setting}" for setting in settings]
    assert run_command("train", "--config", config_name, "--workdir", "run", *overrides) == 0

    for source, spectrum in ((checkpoint, "visible"), ("run", "thermal")):
        options = ("--model", source, "--boxes", pairs_csv, "--spectrum", spectrum)
        assert run_command("embed", ".", *options, "--output", f"{spectrum}.npz") == 0
    encoder_options = ("--model", checkpoint, "--thermal-model", "run")
    data_options = ("--visible", "visible.npz", "--thermal", "thermal.npz", "--data", pairs_csv)
    head_options = ("--config", config_name, "--traits", traits, "--output", "fused")
    assert run_command("heads", *head_options, *encoder_options, *data_options) == 0
    model, crops = mj.load("fused"), make_random_crops(2, spec.preprocessing.size)
    assert [trait.alpha for trait in model.spec.architecture.traits] == expected_alphas
    expected = np.hstack([mj.load(source)(crops).embedding for source in (checkpoint, "run")])
    np.testing.assert_allclose(model(crops, crops).embedding, expected, atol=1e-5)


def test_bundled_configs_load_by_name():
    expected_names = {path.stem for path in (REPOSITORY_ROOT / "configs").glob("*.py")}
    assert set(list_bundled_configs()) == expected_names
    assert mj.config("smoke").to_dict() == mj.config(REPOSITORY_ROOT / "configs/smoke.py").to_dict()
    with pytest.raises(mj.UserError, match=r"smoek does not exist.*smoke"):  # a misspelling
        mj.config("smoek")


@pytest.mark.parametrize("spec", [make_beit_spec("timm", epsilon=1e-6), SPECS["vit in timm"]])
def test_export_preserves_changed_image_size(tmp_path, spec):
    model = mj.load(save_random_checkpoint(spec, tmp_path / "checkpoint"), image_size=48)
    export_torch(model.weights, tmp_path / "exported")
    assert mj.load(tmp_path / "exported").spec == model.spec
