"""Checking a train step and a checkpoint round trip in each parallel mode, across all devices."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

from mivolo_jax import runtime
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.storage import restore_checkpoint, save_checkpoint_async
from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check import cases
from mivolo_jax.device_check.numerics import run_reference_on_cpu
from mivolo_jax.device_check.results import GRADIENT_TOLERANCES, CheckResult, compare_trees
from mivolo_jax.inference.implementation import get_kernel_unavailable_reason
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.spec import Spec
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.distributed.sharding import MeshParallel, make_parallel_strategy
from mivolo_jax.training.steps import StepFunctions, TrainState

PARALLEL_MODES = ("data", "fsdp", "pmap")
_SAMPLES_PER_DEVICE = 2


def check_parallel_modes(spec: Spec, directory: epath.Path) -> Iterator[list[CheckResult]]:
    """Check each of `PARALLEL_MODES`. All processes must call this with the same arguments.

    Args:
        spec: The description of a MiVOLO model with 3 logits.
        directory: An empty directory that all hosts can access, for the checkpoints.

    Yields:
        One mode's results: a train step's gradients against the CPU reference, an exact checkpoint
        round trip and, if all hosts can run the GPU kernels, a train step that uses them.
    """
    variables = _make_variables(spec)
    global_batch = _make_batch(spec, _SAMPLES_PER_DEVICE * jax.device_count())
    expected_gradients = _compute_expected_gradients(spec, variables, global_batch)
    local_batch = {
        name: np.split(array, jax.process_count())[jax.process_index()]
        for name, array in global_batch.items()
    }
    dtype = runtime.resolve_dtype()
    tolerance = GRADIENT_TOLERANCES[np.dtype(dtype).name]
    unavailable_reasons = collectives.all_gather_strings(get_kernel_unavailable_reason(dtype) or "")
    all_hosts_have_kernels = not unavailable_reasons

    for mode in PARALLEL_MODES:
        results = []
        check_name = f"Train step, {mode}"  # updated before each check, for the error handler
        try:
            strategy = make_parallel_strategy(mode)
            state = _run_train_step(strategy, spec, variables, local_batch, KernelChoices())
            host_state = _gather_state(strategy, state)
            gradients = _get_gradients(host_state)
            results.append(compare_trees(check_name, gradients, expected_gradients, tolerance))

            check_name = f"Save and restore, {mode}"
            restored_state = _save_and_restore_state(strategy, spec, state, directory / mode)
            restored_host_state = _gather_state(strategy, restored_state)
            results.append(
                compare_trees(check_name, restored_host_state, host_state, tolerance=0.0)
            )

            if all_hosts_have_kernels:
                check_name = f"Train step, {mode}, kernels"
                choices = KernelChoices(forces_kernels=True)
                state = _run_train_step(strategy, spec, variables, local_batch, choices)
                gradients = _get_gradients(_gather_state(strategy, state))
                results.append(compare_trees(check_name, gradients, expected_gradients, tolerance))
        except Exception as error:  # any device error is reported as a failed check
            results.append(CheckResult.from_exception(check_name, error))
        yield results


def _make_variables(spec: Spec) -> Any:
    variables = cases.make_random_weights(spec).variables
    # VOLO's auxiliary head takes a maximum over tokens. Rounding can change the argmax, which
    # changes the gradient discontinuously. A zero kernel keeps that gradient from earlier layers.
    # "trunk" holds VOLO's layers after the stem.
    aux_head = variables["params"]["trunk"]["aux_head"]
    aux_head["kernel"] = np.zeros_like(aux_head["kernel"])
    return variables


def _make_batch(spec: Spec, sample_count: int) -> dict[str, np.ndarray]:
    """Return random images for each model input, and a random "target" for the 3 logits."""
    batch = cases.make_random_views(spec, sample_count)
    batch["target"] = np.random.default_rng(2).normal(1, 1, (sample_count, 3)).astype(np.float32)
    return batch


def _compute_loss(logits: jax.Array, batch: Any) -> jax.Array:
    return jnp.square(logits - batch["target"]).sum(-1)


def _build_steps(
    spec: Spec, dtype: Any, axis_name: str | None = None, gather_sharding: Any = None
) -> StepFunctions:
    module = build_module(spec, dtype, axis_name=axis_name)
    optimizer = optax.sgd(1e-3, momentum=0.9)
    return StepFunctions(
        module,
        spec.views,
        _compute_loss,
        optimizer,
        axis_name=axis_name,
        gather_sharding=gather_sharding,
    )


def _get_gradients(state: TrainState) -> Any:
    """Return SGD's momentum buffer, which equals the gradients after exactly one step."""
    return state.optimizer_state[0].trace


def _compute_expected_gradients(spec: Spec, variables: Any, global_batch: Any) -> Any:
    steps = _build_steps(spec, jnp.float32)

    def compute_gradients(variables: Any, batch: Any) -> Any:
        state, _ = steps.train_step(steps.make_initial_state(variables), batch)
        return _get_gradients(state)

    return run_reference_on_cpu(compute_gradients, variables, global_batch)


def _run_train_step(
    strategy: MeshParallel, spec: Spec, variables: Any, local_batch: Any, choices: KernelChoices
) -> TrainState:
    steps = _build_steps(
        spec, runtime.resolve_dtype(), strategy.axis_name, strategy.gather_sharding
    )
    shardings = strategy.get_shardings(jax.eval_shape(steps.make_initial_state, variables))
    state = strategy.from_global_arrays(
        jax.jit(steps.make_initial_state, out_shardings=shardings)(variables)
    )
    train_step = strategy.compile_train_step(steps.train_step, state, choices)
    state, _ = train_step(state, strategy.shard_batch(local_batch))
    return strategy.to_global_arrays(state)


def _gather_state(strategy: MeshParallel, state: TrainState) -> TrainState:
    """Return the full, unsharded `state` as NumPy arrays on this host."""
    return jax.device_get(jax.device_put(state, strategy.replicated_sharding))


def _save_and_restore_state(
    strategy: MeshParallel, spec: Spec, state: TrainState, directory: epath.Path
) -> TrainState:
    variables, training_state = state.to_checkpoint_items()
    save_checkpoint_async(directory, Weights(spec, variables), training_state).result()
    abstract_state = strategy.make_abstract_state(state)
    abstract_variables, abstract_training_state = abstract_state.to_checkpoint_items()
    restored = restore_checkpoint(
        directory, {"variables": abstract_variables, "training": abstract_training_state}
    )
    return TrainState.from_checkpoint_items(restored["variables"], restored["training"])
