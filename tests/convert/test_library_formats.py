"""Loading files in the formats of timm and transformers: outputs, preprocessing and tensor names.

A hint is an argument of `mj.load`, such as `heads`, that supplies metadata which a file lacks.
`Person.traits` holds the predictions other than age and gender.
"""

import argparse
import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import build_state_dict, export_torch
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.convert.weight_files.output_types import parse_outputs
from mivolo_jax.convert.weight_files.tensor_files import SPEC_KEY
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from mivolo_jax.spec import IMAGENET_MEAN, Preprocessing
from tests.support import torch_files
from tests.support.assertions import assert_same_tree
from tests.support.random_images import make_random_crops
from tests.support.small_models import AGE_SCALE, make_beit_spec, make_volo_spec

DELETE_KEY = object()
HALF_PER_CHANNEL = (0.5,) * 3  # the default mean and standard deviation of transformers' ViT
VIT_ARCHITECTURE_FIELDS = {
    "relative_bias": "none",
    "absolute_positions": True,
    "key_bias": True,
    "layer_scale": False,
}
VOLO_WEIGHTS = make_random_weights(make_volo_spec())
TIMM_BEIT_TENSORS = build_state_dict(make_random_weights(make_beit_spec("timm", epsilon=1e-6)))


def update_json_file(path, **changes):
    """Apply `changes` to the JSON object at `path`. The value `DELETE_KEY` deletes a key."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in settings.items() if value is not DELETE_KEY})
    )


def save_vit_directory(directory, output_count=2, **config):
    """Write a ViT to `directory` as transformers does, with `config` added to its config.json."""
    spec = make_beit_spec("vit", outputs=output_count, pooling="class", **VIT_ARCHITECTURE_FIELDS)
    export_torch(make_random_weights(spec), directory)
    update_json_file(directory / "config.json", **{SPEC_KEY: DELETE_KEY}, **config)
    return directory


def predict_one_crop(model):
    """Return the decoded `Person` and the raw logits that `model` predicts for one crop."""
    crops = make_random_crops(1)
    return mj.Estimator(model).from_crops(list(crops))[0], model(crops).logits[0]


def test_regression_outputs_are_named_and_preserved_by_export(tmp_path):
    labels = {0: "Age", 1: "body mass"}
    directory = save_vit_directory(tmp_path / "vit", problem_type="regression", id2label=labels)
    mj.load(directory).save(tmp_path / "checkpoint")
    export_torch(read_weights(tmp_path / "checkpoint"), tmp_path / "exported")
    config = json.loads((tmp_path / "exported/config.json").read_text())
    assert config["problem_type"] == "regression"
    person, logits = predict_one_crop(mj.load(tmp_path / "exported"))
    assert (person.age, person.traits) == (logits[0], {"body_mass": logits[1]})


def test_single_output_defaults_to_regression(tmp_path):
    person, logits = predict_one_crop(mj.load(save_vit_directory(tmp_path, output_count=1)))
    assert person.traits == {"output_0": logits[0]}


def test_multi_label_outputs_use_sigmoid(tmp_path):
    person, logits = predict_one_crop(
        mj.load(save_vit_directory(tmp_path, problem_type="multi_label_classification"))
    )
    probabilities = {entry["label"]: entry["probability"] for entry in person.traits["classes"]}
    assert [probabilities["0"], probabilities["1"]] == pytest.approx(1 / (1 + np.exp(-logits)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # Preprocessing(size, resizing mode, size before the centre crop, interpolation, mean, std)
        (
            {"size": [32, 32]},
            Preprocessing(32, "stretch", None, "bilinear", HALF_PER_CHANNEL, HALF_PER_CHANNEL),
        ),
        (
            {"image_mean": 0.25},
            Preprocessing(32, "stretch", None, "bilinear", (0.25,) * 3, HALF_PER_CHANNEL),
        ),
        (
            {"do_rescale": False, "image_mean": [127.5] * 3, "image_std": [127.5] * 3},
            Preprocessing(32, "stretch", None, "bilinear", HALF_PER_CHANNEL, HALF_PER_CHANNEL),
        ),
        (
            {
                "image_processor_type": "BitImageProcessorFast",
                "size": 40,
                "do_center_crop": DELETE_KEY,
            },
            Preprocessing(32, "crop", 40, "bilinear", HALF_PER_CHANNEL, HALF_PER_CHANNEL),
        ),
        ({"do_resize": False}, "do_resize"),
        ({"do_pad": True}, "do_pad"),
        ({"size": {"longest_edge": 32}}, "longest_edge"),
        ({"size": {"shortest_edge": 32}}, "do_center_crop=False"),
        ({"size": {"height": 32, "width": 48}}, "only a square"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "MobileViTImageProcessor"),
    ],
)
def test_processor_settings_are_applied_or_rejected(tmp_path, settings, expected):
    """`expected` is the resulting `Preprocessing`, or a substring of the error message."""
    update_json_file(save_vit_directory(tmp_path) / "preprocessor_config.json", **settings)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_weights(tmp_path)
    else:
        assert read_weights(tmp_path).spec.preprocessing == expected


def test_edited_processor_config_overrides_stored_spec(tmp_path):
    export_torch(make_random_weights(make_beit_spec()), tmp_path)
    update_json_file(tmp_path / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    assert read_weights(tmp_path).spec.preprocessing.mean == (0.1, 0.2, 0.3)


def test_mean_and_std_are_read_from_timm_training_arguments(tmp_path):
    arguments = argparse.Namespace(mean=[0.4], std=[0.1, 0.2, 0.3], crop_pct=None)
    checkpoint = {
        "state_dict": build_state_dict(VOLO_WEIGHTS),
        "args": arguments,
        **AGE_SCALE,
    }
    path = torch_files.save_torch_file(checkpoint, tmp_path / "a.pth")
    preprocessing = read_weights(path, heads=2).spec.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0.4,) * 3, (0.1, 0.2, 0.3))


def test_beit_normalization_is_not_inferred_from_file_name(tmp_path):
    path = torch_files.save_torch_file(TIMM_BEIT_TENSORS, tmp_path / "beitv2.pth")
    with pytest.raises(UserError, match=r"normalization=NAME to mj\.load.*--normalization"):
        read_weights(path)
    assert read_weights(path, normalization="half").spec.preprocessing.mean == HALF_PER_CHANNEL
    torch_files.save_torch_file(
        {"state_dict": TIMM_BEIT_TENSORS, "arch": "beitv2_base_patch16_224"}, path
    )
    assert read_weights(path).spec.preprocessing.mean == IMAGENET_MEAN


@pytest.mark.parametrize(
    "hint",
    [{"age_scale": (1, 95, 48)}, {"heads": 4}, {"normalization": "imagenet"}, {"classifier": True}],
)
def test_conflicting_hint_is_rejected(tmp_path, hint):
    directory = save_vit_directory(tmp_path, output_count=3, problem_type="regression")
    (hint_name,) = hint
    with pytest.raises(UserError, match=f"conflicts with the hint {hint_name}="):
        read_weights(directory, **hint)


@pytest.mark.parametrize("prefix", ["model.", "net.backbone.", "model._orig_mod.", "module.ema."])
def test_common_name_prefix_is_stripped(tmp_path, prefix):
    tensors = {prefix + name: tensor for name, tensor in build_state_dict(VOLO_WEIGHTS).items()}
    checkpoint = {
        "state_dict": tensors | {"criterion.weight": np.ones(2, np.float32)},
        **AGE_SCALE,
    }
    torch_files.save_torch_file(checkpoint, tmp_path / "last.ckpt")
    assert_same_tree(read_weights(tmp_path, heads=2).variables, VOLO_WEIGHTS.variables)


def test_sharded_safetensors_load_only_if_complete(tmp_path):
    unsharded_weights = read_weights(save_vit_directory(tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard_name in set(weight_map.values()):
        shard_tensors = {
            name: tensor for name, tensor in tensors.items() if weight_map[name] == shard_name
        }
        save_file(shard_tensors, tmp_path / shard_name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_tree(read_weights(tmp_path).variables, unsharded_weights.variables)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(
        UserError, match=r"model-1\.safetensors, which is missing from its directory"
    ):
        read_weights(tmp_path)


def test_original_beit_pretraining_checkpoint_loads(tmp_path):
    spec = make_beit_spec("timm", epsilon=1e-6, relative_bias="shared")
    weights = make_random_weights(spec)
    tensors = {
        name.replace("fc_norm", "norm"): tensor
        for name, tensor in build_state_dict(weights).items()
    }
    # The tensors that only pretraining uses.
    shapes = {"mask_token": (1, 1, 32), "lm_head.weight": (9, 32), "lm_head.bias": (9,)}
    shapes["cls_pt_layers.0.norm1.weight"] = (32,)
    tensors |= {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tensors["rel_pos_bias.relative_position_index"] = np.zeros((17, 17), np.int64)
    arguments = argparse.Namespace(imagenet_default_mean_and_std=True)
    loaded_weights = read_weights(
        torch_files.save_torch_file({"model": tensors, "args": arguments}, tmp_path / "a.pth")
    )
    assert loaded_weights.spec.architecture == spec.architecture
    assert loaded_weights.spec.preprocessing.mean == IMAGENET_MEAN
    assert_same_tree(
        loaded_weights.variables["params"]["block_1"], weights.variables["params"]["block_1"]
    )


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"model_type": "vit_mae"}, "type 'vit_mae', which is not supported. Supported.* ViT"),
        ({"qkv_bias": False}, "variant with qkv_bias=False"),
        ({"hidden_act": "quick_gelu"}, "variant with hidden_act='quick_gelu'"),
        ({"problem_type": "ranking"}, "problem_type 'ranking'"),
    ],
)
def test_unsupported_variant_is_named_in_error(tmp_path, config, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_weights(save_vit_directory(tmp_path, **config))


def test_unsupported_timm_pooling_is_rejected(tmp_path):
    classifier_spec = make_volo_spec(two_views=False, outputs=7)
    export_torch(make_random_weights(classifier_spec), tmp_path)
    update_json_file(tmp_path / "config.json", global_pool="avg")
    with pytest.raises(UserError, match="global_pool='avg'"):
        read_weights(tmp_path)


def test_invalid_architecture_field_is_rejected():
    with pytest.raises(UserError, match="relative_bias is 'layers'"):
        dataclasses.replace(make_beit_spec().architecture, relative_bias="layers")


def test_deeply_nested_config_is_rejected(tmp_path):
    (save_vit_directory(tmp_path) / "config.json").write_text('{"a":' * 10**5 + "1" + "}" * 10**5)
    with pytest.raises(UserError, match=r"config\.json is nested too deeply"):
        read_weights(tmp_path)


def test_empty_and_colliding_regression_labels_get_distinct_names():
    config = {"problem_type": "regression", "label_names": ["output_1", "7", "", "Mass"]}
    names = [target.name for target in parse_outputs(config, output_count=4, is_classifier=False)]
    assert names == ["output_0", "output_1", "output_2", "mass"]
