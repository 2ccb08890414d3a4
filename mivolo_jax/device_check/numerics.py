"""Checking a model's outputs and gradients on each local device against a CPU reference."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mivolo_jax import runtime
from mivolo_jax.convert.modules import build_module
from mivolo_jax.device_check import cases
from mivolo_jax.device_check.results import (
    GRADIENT_TOLERANCES,
    OUTPUT_TOLERANCES,
    CheckResult,
    compare_trees,
)
from mivolo_jax.inference.implementation import (
    get_kernel_unavailable_reason,
    resolve_kernel_choices,
)
from mivolo_jax.models import ops
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.numerics.recording import make_cotangent
from mivolo_jax.spec import Spec

_BATCH_SIZE = 2


class ComputeConfig(NamedTuple):
    """One configuration in which a model is checked.

    Attributes:
        label: The configuration's name in the report.
        dtype: The name of the compute dtype.
        choices: Which operations use GPU kernels instead of XLA.
    """

    label: str
    dtype: str
    choices: KernelChoices


def list_compute_configs(spec: Spec) -> list[ComputeConfig]:
    """Return the configurations to check for `spec`.

    XLA is checked in each dtype. If the Triton kernels are available, they are checked with their
    default configurations, and also with those that `mivolo tune` stored, if any.
    """
    configs = [ComputeConfig(dtype, dtype, KernelChoices()) for dtype in OUTPUT_TOLERANCES]
    default_dtype = runtime.resolve_dtype()
    if not get_kernel_unavailable_reason(default_dtype):
        dtype_name = np.dtype(default_dtype).name
        configs.append(ComputeConfig("kernels", dtype_name, KernelChoices(forces_kernels=True)))
        tuned_choices = resolve_kernel_choices(spec, default_dtype, "auto")
        if tuned_choices.is_fused:
            configs.append(ComputeConfig("tuned", dtype_name, tuned_choices))
    return configs


def run_reference_on_cpu(function: Callable, *arguments: Any) -> Any:
    """Return `function(*arguments)` as NumPy arrays, computed on the CPU.

    The operations use their reference implementations, without custom gradients.
    """
    cpu_arguments = jax.device_put(arguments, jax.local_devices(backend="cpu")[0])
    with ops.target("portable"):
        return jax.device_get(jax.jit(function)(*cpu_arguments))


def compute_expected_values(spec: Spec) -> dict[str, Any]:
    """Return the float32 reference "outputs" and "gradients" of `spec`, on seeded arguments."""
    function = functools.partial(_compute_outputs_and_gradients, spec, "float32")
    return run_reference_on_cpu(function, *_make_arguments(spec))


def check_model(
    model_name: str, spec: Spec, config: ComputeConfig, expected_future: Future[Any]
) -> list[CheckResult]:
    """Compare a model's outputs and gradients on each local device with the CPU reference.

    Args:
        model_name: The model's name in the report.
        spec: The model's description.
        config: The dtype and kernels to run the model with.
        expected_future: Resolves to `compute_expected_values(spec)`. It is a future so that the
            reference and the device program compile concurrently.

    Returns:
        Two results per device, for outputs and gradients. If the computation raises an error, a
        single failed result.
    """
    label, dtype, choices = config
    devices = jax.local_devices()
    if runtime.get_backend() == "cpu":
        devices = devices[:1]  # all virtual CPU devices are the same processor
    # With everything replicated, one compiled program runs the full computation on every device.
    replicated_sharding = NamedSharding(Mesh(np.array(devices), ("copies",)), PartitionSpec())
    function = bind_kernel_choices(
        functools.partial(_compute_outputs_and_gradients, spec, dtype), choices
    )
    jitted_function = ops.jit_for(function, devices[0], out_shardings=replicated_sharding)
    try:
        arguments = jax.device_put(_make_arguments(spec), replicated_sharding)
        replicated_values = jax.block_until_ready(jitted_function(*arguments))
    except Exception as error:  # any device error is reported as a failed check
        return [CheckResult.from_exception(f"{model_name}, {label}", error)]

    expected = expected_future.result()
    tolerances = {"outputs": OUTPUT_TOLERANCES[dtype], "gradients": GRADIENT_TOLERANCES[dtype]}
    results = []
    for device in devices:
        actual = jax.tree.map(functools.partial(_get_replica, device), replicated_values)
        for result_name, tolerance in tolerances.items():
            title = f"{model_name}, {label} {result_name}"
            result = compare_trees(title, actual[result_name], expected[result_name], tolerance)
            results.append(result._replace(detail=f"{result.detail} on {device}"))
    return results


def _make_arguments(spec: Spec) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the `variables` and `images_by_view` of `_compute_outputs_and_gradients`."""
    return cases.make_random_weights(spec).variables, cases.make_random_views(spec, _BATCH_SIZE)


def _compute_outputs_and_gradients(
    spec: Spec, dtype: str, variables: Any, images_by_view: dict[str, Any]
) -> dict[str, Any]:
    module = build_module(spec, getattr(jnp, dtype))
    inputs = [images_by_view[name] for name in spec.views]

    # Differentiate the embedding. VOLO's logits contain a maximum over tokens, and rounding can
    # change the argmax, which changes the gradient discontinuously.
    def compute_objective(params: Any) -> jax.Array:
        output_and_state: Any = module.apply(
            {**variables, "params": params}, *inputs, train=True, mutable=["batch_stats"]
        )
        output, _ = output_and_state
        embedding = output.embedding
        return (embedding * make_cotangent(embedding.shape).astype(np.float32)).sum()

    # Devices use the custom gradients, as training does. The reference uses JAX's autodiff.
    is_reference = ops.target.value == "portable"
    with ops.own_gradients(not is_reference):
        gradients = jax.grad(compute_objective)(variables["params"])
    return {"outputs": module.apply(variables, *inputs), "gradients": gradients}


def _get_replica(device: Any, array: jax.Array) -> np.ndarray:
    shard = next(shard for shard in array.addressable_shards if shard.device == device)
    return np.asarray(shard.data)
