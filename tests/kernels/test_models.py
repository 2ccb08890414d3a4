"""Whole models through the kernels, in Triton's interpreter."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mivolo_jax as mj
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from tests.support import fused, runs
from tests.support.assertions import compute_relative_error
from tests.support.commands import run_command, start_python, wait_for_exit
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec, make_reference_weights

pytestmark = pytest.mark.kernels


def test_full_size_mivolo_predictions_match_xla(tmp_path, sample_directory, yunet_path, capsys):
    image_path = sample_directory / "data/photos/three_astronauts.jpg"
    rows = ["image,face_x0,face_y0,face_x1,face_y1,person_x0,person_y0,person_x1,person_y1"]
    image = mj.read_image(image_path)
    for x0, y0, x1, y1 in mj.load_detector(yunet_path)(image).faces.astype(int):
        # The body box is three faces wide, and extends to the bottom of the image.
        body = (max(2 * x0 - x1, 0), y0, min(2 * x1 - x0, image.shape[1]), image.shape[0])
        rows.append(",".join(map(str, [image_path, x0, y0, x1, y1, *body])))
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    save_checkpoint(tmp_path / "model", make_reference_weights("mivolo_d1_224"))

    def predict_ages(implementation):
        options = ["--boxes", tmp_path / "boxes.csv", "--model", tmp_path / "model"]
        assert run_command("predict", image_path, *options, "--implementation", implementation) == 0
        people = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert len(people) == 3 and all(person["body_box"] for person in people)
        return [person["age"] for person in people]

    with fused.record_implementations() as implementations:
        expected = predict_ages("xla")
        assert not implementations
        actual = predict_ages("triton")
    assert len(fused.get_triton_operations(implementations)) == 9  # all but the two norm kernels
    assert all(name.startswith("triton") for _, name in implementations)
    assert len(set(expected)) == 3
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "spec",
    [fused.make_triton_compatible_spec(), make_beit_spec(outputs=2)],
    ids=["volo", "beit"],
)
def test_jax_transforms_match_xla(spec):
    weights, pixels = make_random_weights(spec), make_random_crops(2) / np.float32(255)

    def apply_transforms(implementation):
        model = mj.Model(weights, "float32", implementation)

        def estimate(x):
            return jnp.sin(jax.tree.leaves(model.estimate(x, pixel_range=(0, 1)))[0]).sum()

        return [
            estimate(pixels),
            jax.jit(jax.vmap(jax.value_and_grad(jax.checkpoint(estimate))))(pixels[:, None]),
            jax.jit(jax.vmap(estimate))(pixels[:, None]),
            jax.jit(jax.hessian(lambda scale: estimate(scale * pixels)))(0.9),
            jax.lax.map(estimate, pixels[:, None]),
        ]

    with fused.record_implementations() as implementations:
        actual = apply_transforms("triton")
    assert {"attention", "mlp"} <= fused.get_triton_operations(implementations)
    for x, y in zip(*map(jax.tree.leaves, (actual, apply_transforms("xla"))), strict=True):
        assert compute_relative_error(x, y) < 1e-3


def test_inputs_sharded_by_caller_use_xla():
    script = """
import jax, mivolo_jax as mj
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.support import fused
from mivolo_jax.device_check.cases import make_random_weights
from tests.support.assertions import compute_relative_error
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec

model = mj.Model(make_random_weights(make_beit_spec(outputs=2)), "float32", "triton")
pixels = make_random_crops(4)
expected = model(pixels).logits
apply = lambda x: model(x).logits
with fused.record_implementations() as implementations:
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis_type,))
        rows = jax.device_put(pixels, NamedSharding(mesh, P("rows")))
        print(compute_relative_error(jax.jit(apply)(rows), expected))
    mapped = jax.shard_map(apply, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    print(compute_relative_error(jax.jit(mapped)(rows), expected))
assert not implementations
"""
    errors = list(map(float, wait_for_exit(start_python("-c", script, device_count=2)).split()))
    assert len(errors) == 3 and max(errors) < 1e-5


@pytest.mark.parametrize(
    "spec",
    [fused.make_triton_compatible_spec(), make_beit_spec(outputs=2)],
    ids=["volo", "beit"],
)
def test_training_gradients_and_statistics_match_xla(spec):
    variables, views = (
        make_random_weights(spec).variables,
        [make_random_crops(5, seed_name=x) for x in spec.views],
    )
    module = build_module(spec, drop_path=0.5, remat=True)

    def compute_loss(params):
        output, statistics = module.apply(
            variables | {"params": params},
            *views,
            train=True,
            mutable=["batch_stats"],
            rngs={"dropout": jax.random.key(1)},
        )
        return jnp.sin(output.embedding).sum(), statistics

    def compute_flat_results(choices):
        with ops.own_gradients(True):  # enables the custom VJPs
            gradient = bind_kernel_choices(jax.grad(compute_loss, has_aux=True), choices)
            return jax.tree.leaves(jax.jit(gradient)(variables["params"]))

    with fused.record_implementations() as implementations:
        actual, expected = map(
            compute_flat_results, (KernelChoices(forces_kernels=True), KernelChoices())
        )
    assert {"attention", "residual_norm", "mlp"} <= fused.get_triton_operations(implementations)
    min_norm = 1e-3 * max(map(np.linalg.norm, expected))
    for x, y in zip(actual, expected, strict=True):
        assert np.linalg.norm(x - y) < 1e-4 * max(np.linalg.norm(y), min_norm)


def test_check_covers_kernels_in_each_parallel_mode():
    output = wait_for_exit(start_python("-m", "mivolo_jax", "check", "--quick", device_count=2))
    assert "Triton kernels: checked" in output and "PASSED: all 21 checks" in output
    errors = [float(line.split()[-3]) for line in output.splitlines() if ", kernels " in line]
    assert len(errors) == 7 and max(errors) < 1e-4


def test_training_with_frozen_stem_matches_xla(tmp_path):
    options = ["--config.steps=2", "--config.batch_size=4", "--config.model.freeze_face_stem"]
    options += ["--config.data.val_share=0", "--config.accumulate=2"]
    with fused.record_implementations() as implementations:
        for name in ("xla", "triton"):
            assert (
                runs.run_training(tmp_path / name, *options, f"--config.implementation={name}") == 0
            )
    assert {"batch_norm", "outlook_attention"} <= fused.get_triton_operations(implementations)
    assert runs.read_logged_metric(tmp_path / "triton") == pytest.approx(
        runs.read_logged_metric(tmp_path / "xla"), 1e-3
    )
