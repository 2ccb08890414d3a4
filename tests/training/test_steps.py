"""The train and evaluation step functions."""

import jax
import numpy as np
import optax
import pytest

from mivolo_jax.convert.modules import build_module, get_abstract_inputs, get_abstract_variables
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.models import ops
from mivolo_jax.models.platforms import cudnn
from mivolo_jax.spec import AgeScale, Preprocessing, Spec, make_age_outputs, variant
from mivolo_jax.training import step_builder
from mivolo_jax.training.config import default_config
from mivolo_jax.training.config.loading import load_config
from mivolo_jax.training.distributed.sharding import make_parallel_strategy
from mivolo_jax.training.optimizer import make_schedule
from mivolo_jax.training.steps import StepFunctions
from mivolo_jax.training.tasks import make_task
from tests.support.assertions import assert_same_tree
from tests.support.files import REPOSITORY_ROOT
from tests.support.small_models import AGE_SCALE, make_beit_spec, make_volo_spec

DATASET = make_synthetic_dataset(16)


def run_steps(spec, step_count=1, module=None, **step_options):
    """Return the initial state and the state after each SGD step on one batch."""
    task = make_task(default_config(), spec, DATASET, validation_set=None)
    examples = [
        task.transform(record, DATASET.read_image, rng=None) for record in DATASET.records[:8]
    ]
    batch = jax.tree.map(lambda *rows: np.stack(rows), *examples)
    module = module or build_module(spec)
    step_functions = StepFunctions(module, spec.views, task.loss, optax.sgd(0.1), **step_options)
    states = [step_functions.make_initial_state(make_random_weights(spec).variables)]
    train_step = jax.jit(step_functions.train_step)
    for _ in range(step_count):
        next_state, _ = train_step(states[-1], batch)
        states.append(next_state)
    return states


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-6), actual, expected)


@pytest.mark.slow
def test_gradient_accumulation_and_rematerialisation_do_not_change_update():
    spec = make_beit_spec(outputs=2)  # no BatchNorm, whose statistics are per microbatch
    assert_trees_close(run_steps(spec, microbatch_count=4)[-1], run_steps(spec)[-1])
    spec = make_volo_spec()
    remat_module = build_module(spec, remat=True)
    assert_trees_close(run_steps(spec, module=remat_module)[-1], run_steps(spec)[-1])


@pytest.mark.slow
def test_frozen_stem_is_unchanged_and_ema_decay_warms_up():
    spec = make_volo_spec()
    initial_state, first_state, second_state = run_steps(
        spec, step_count=2, frozen_paths=("stem",), ema_decay=0.15
    )
    for collection, initial_tree in initial_state.variables.items():
        assert_same_tree(second_state.variables[collection]["stem"], initial_tree["stem"])
        assert_same_tree(second_state.ema_variables[collection]["stem"], initial_tree["stem"])
        body_stem = second_state.variables[collection]["body_stem"]
        has_changed = jax.tree.map(
            lambda new, old: (new != old).any(), body_stem, initial_tree["body_stem"]
        )
        assert all(jax.tree.leaves(has_changed))

    def compute_ema(decay, previous, current):
        return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, previous, current)

    # The decay is min(ema_decay, (1 + step) / (10 + step)): 0.1 at step 0, and 0.15 at step 1.
    assert_trees_close(
        first_state.ema_variables,
        compute_ema(0.1, initial_state.ema_variables, first_state.variables),
    )
    checkpoint_variables, _ = second_state.to_checkpoint_items()
    assert_trees_close(
        checkpoint_variables, compute_ema(0.15, first_state.ema_variables, second_state.variables)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "variant_name"), [("tpu", "d1"), ("cuda", "d1"), ("cuda", "beit_base")]
)
def test_bfloat16_steps_lower_for_accelerators(platform, variant_name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

    # Report an H100 to JAX, so that it validates the cuDNN calls.
    monkeypatch.setattr(cudnn, "get_compute_capability", lambda: 9.0)
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda minimum: float(minimum) <= 9)
    config = load_config(
        str(REPOSITORY_ROOT / "configs/mivolo_imdb.py"), ["--config.dtype=bfloat16"]
    )
    config.model.freeze_face_stem = variant_name == "d1"
    architecture_fields = {"two_views": True} if variant_name == "d1" else {}
    architecture = variant(variant_name, outputs=3, **architecture_fields)
    spec = Spec(architecture, Preprocessing(224), make_age_outputs(AgeScale(**AGE_SCALE)))
    step_functions = step_builder.make_step_functions(
        config,
        spec,
        make_task(config, spec, DATASET, validation_set=None).loss,
        make_schedule(config.optimizer, step_count=99),
        make_parallel_strategy("data"),
    )
    state = jax.eval_shape(step_functions.make_initial_state, get_abstract_variables(spec))
    batch = dict(zip(spec.views, get_abstract_inputs(spec, 192), strict=True))
    batch |= {"age": np.zeros((192, 2), np.float32), "gender": np.zeros(192, np.int32)}
    # `jax.export` rejects these custom calls unless their safety checks are disabled.
    custom_calls = ["__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax", "CustomSPMDPartitioning"]
    disabled_checks = [
        jax.export.DisabledSafetyCheck.custom_call(name + suffix)
        for name in custom_calls
        for suffix in ("", "Backward")
    ]
    for function, first_argument in (
        (step_functions.train_step, state),
        (step_functions.evaluation_step, state.variables),
    ):
        with ops.target(platform):
            exported = jax.export.export(
                jax.jit(function), platforms=[platform], disabled_checks=disabled_checks
            )(first_argument, batch)
        mlir_text = exported.mlir_module()
        assert exported.platforms == (platform,)
        assert "bf16" in mlir_text
        assert ("cudnn$fmha" in mlir_text) == (platform == "cuda")  # cuDNN's fused attention
