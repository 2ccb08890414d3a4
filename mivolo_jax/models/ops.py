"""The operations that the models call. Each selects an implementation from `platforms`.

Axes: B batch; H, W grid size (Y, X for keys); T, S query and key tokens; N heads; D channels per
head; C, O input and output channels; K kernel size. `dtype` is the compute dtype, and results are
in the accumulation dtype (at least float32) unless a docstring says otherwise.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mivolo_jax.models.platforms import cpu, cuda, cudnn, onnx, reference, winograd
from mivolo_jax.models.precision import DType, get_accumulation_dtype

# By default, implementations are selected when the computation is lowered. `with target("cuda"):`
# selects them during tracing, so other platforms' implementations are never traced. "portable"
# selects the reference implementations, and "onnx" those for ONNX export.
target = jax.make_user_context(None)

# `with own_gradients(True):` enables custom VJPs and fused backward passes. They are faster, but
# support only first-order reverse-mode differentiation, so they are disabled by default.
own_gradients = jax.make_user_context(False)

# These have one implementation for all platforms.
broadcast_channels = reference.broadcast_channels
reshape_samples = reference.reshape_samples

_TENSOR_CORE_CHANNEL_MULTIPLE = 8
_WINOGRAD_MIN_CHANNELS = 128


def get_target_name(device: Any) -> str:
    """Return the `target` value for the JAX device `device`: "cpu", "cuda", "tpu", ..."""
    return "cuda" if "NVIDIA" in device.device_kind else device.platform


def specialize_for_device(function: Callable, device: Any) -> Callable:
    """Wrap `function` to trace only the implementations for `device`, unless `target` is set."""

    def run_with_target(*arguments: Any) -> Any:
        with target(target.value or get_target_name(device)):
            return function(*arguments)

    return run_with_target


def jit_for(function: Callable, device: Any, **options: Any) -> Any:
    """Apply `jax.jit` with the implementations and compiler options for one type of device.

    Args:
        function: The function to compile. It is called with positional arguments only.
        device: A JAX device of the type that will run `function`.
        **options: Passed to `jax.jit`.

    Returns:
        The jitted function.
    """
    compiler_options = None
    if get_target_name(device) == "cuda":
        # XLA would autotune a Triton kernel for every matmul, and on an H100 cuBLASLt is faster.
        compiler_options = {"xla_gpu_enable_triton_gemm": False}
    specialized = specialize_for_device(function, device)
    return jax.jit(specialized, compiler_options=compiler_options, **options)


def select_by_platform(*arrays: Any, default: Callable, **implementations: Callable) -> Any:
    """Return the result of the current platform's implementation on `arrays`.

    `implementations` maps `target` values to functions. Other platforms call `default`.
    """
    if target.value:
        return implementations.get(target.value, default)(*arrays)
    implementations.pop("onnx", None)  # not a lowering platform: only `target` selects it
    if not implementations:
        return default(*arrays)
    return lax.platform_dependent(*arrays, default=default, **implementations)


def _rematerialize(function: Callable) -> Callable:
    """Under `own_gradients`, recompute a cheap `function` in the backward pass to save memory."""
    if not own_gradients.value:
        return function
    return partial(
        select_by_platform, default=jax.checkpoint(function), cpu=cpu.rematerialize(function)
    )


def matmul(subscripts: str, a: Array, b: Array, dtype: DType) -> Array:
    """Return `einsum(subscripts, a, b)`, multiplied in `dtype`."""
    if dtype != jnp.bfloat16:
        return reference.matmul(subscripts, a, b, dtype)
    return select_by_platform(
        a,
        b,
        default=partial(reference.matmul, subscripts, dtype=dtype),
        cpu=partial(cpu.matmul, subscripts, dtype=dtype),
    )


@partial(jax.jit, static_argnames=("dtype", "residual"), inline=True)
def linear(
    x: Array, kernel: Array, bias: Array | None, dtype: DType, residual: bool = False
) -> Array:
    """Return `x` [..., C] @ `kernel` [C, O] + `bias` [O], multiplied in `dtype`.

    Set `residual` if the result is added directly to a residual: a GPU then fuses the addition.
    """
    default = partial(reference.linear, dtype=dtype)
    if dtype != jnp.bfloat16:
        return select_by_platform(x, kernel, bias, default=default, onnx=onnx.linear)
    cpu_implementation = partial(cpu.bfloat16_linear, use_custom_vjp=own_gradients.value)
    gpu_implementation = partial(
        cuda.bfloat16_linear, residual=residual, use_custom_vjp=own_gradients.value
    )
    return select_by_platform(
        x, kernel, bias, default=default, cpu=cpu_implementation, cuda=gpu_implementation
    )


@partial(jax.jit, static_argnames="dtype", inline=True)
def project_patches(x: Array, kernel: Array, bias: Array, dtype: DType) -> Array:
    """Convolve `x` [B, H, W, C] with `kernel` [K, K, C, O] at stride K, and add `bias` [O].

    Returns [B, H // K, W // K, O].
    """

    def apply_linear(x: Array, kernel: Array, bias: Array) -> Array:
        patches = reference.extract_patches(x, len(kernel))
        return linear(patches, kernel.reshape(-1, kernel.shape[-1]), bias, dtype)

    if x.shape[-1] % _TENSOR_CORE_CHANNEL_MULTIPLE:  # 3 channels would underuse the tensor cores
        return apply_linear(x, kernel, bias)
    convolution = partial(reference.convolve_patches, dtype=dtype)
    return select_by_platform(
        x, kernel, bias, default=apply_linear, cuda=convolution, onnx=convolution
    )


@partial(jax.jit, static_argnames=("stride", "dtype"), inline=True)
def convolve(x: Array, kernel: Array, stride: int, dtype: DType) -> Array:
    """Convolve `x` [B, H, W, C], zero-padded by K // 2 on every side, at `stride`.

    `kernel` is [K, K, C, O] with an odd K, or a result of `prepare_kernel`.
    Returns [B, ceil(H / stride), ceil(W / stride), O].
    """
    if kernel.ndim == 3:  # `prepare_kernel` applied the Winograd transform
        return winograd.convolve(x, kernel)
    if kernel.shape[0] == 1:
        return linear(x[:, ::stride, ::stride], kernel[0, 0], None, dtype)
    return select_by_platform(
        x,
        kernel,
        default=partial(reference.convolve, stride=stride, dtype=dtype),
        cpu=partial(cpu.convolve, stride=stride, dtype=dtype, use_custom_vjp=own_gradients.value),
    )


def prepare_kernel(kernel: Any, stride: int, tile_size: int, dtype: DType, platform: str) -> Any:
    """Return a constant `kernel` [K, K, C, O] in the form that is fastest on `platform`.

    Pass the result to `convolve` with the same `stride` and `dtype`. `tile_size` is the Winograd
    tile size, 2 or 4: the larger needs fewer multiplications and more memory.
    """
    size, _, channels, features = kernel.shape
    if platform != "cpu" or size == 1 or dtype == jnp.float64:
        return kernel.astype(dtype)
    if (size, stride) == (3, 1) and min(channels, features) >= _WINOGRAD_MIN_CHANNELS:
        return winograd.transform_kernel(kernel, tile_size)
    return kernel


@partial(jax.jit, static_argnames=("scale", "dtype"), inline=True)
def attend(q: Array, k: Array, v: Array, bias: Array | None, scale: float, dtype: DType) -> Array:
    """Return softmax(`scale` * q k^T + `bias`) v for each head, as [B, T, N, Dv].

    `q` is [B, T, N, D], `k` is [B, S, N, D], `v` is [B, S, N, Dv], and `bias` is [N, T, S] or None.
    """
    default = _rematerialize(partial(reference.attend, scale=scale, dtype=dtype))
    if dtype != jnp.bfloat16:
        return select_by_platform(
            q, k, v, bias, default=default, onnx=partial(onnx.attend, scale=scale)
        )
    implementations = {"cpu": _rematerialize(partial(cpu.attend, scale=scale, dtype=dtype))}
    if cudnn.supports_head_dim(q.shape[-1]):
        implementations["cuda"] = partial(
            cudnn.attend, scale=scale, use_custom_vjp=own_gradients.value
        )
    return select_by_platform(q, k, v, bias, default=default, **implementations)


def compute_position_logits(
    q: Array, rows: Array, columns: Array, dtype: DType
) -> tuple[Array, Array]:
    """Return the relative-position logits of the queries `q` [B, H, W, C].

    `rows` [2H - 1, C] and `columns` [2W - 1, C] embed each offset from a query to a key. The
    results are each query's logits for every key row [B, H, W, H] and key column [B, H, W, W].
    """
    row_logits = matmul("BHWC,HYC->BHWY", q, _index_by_position(rows), dtype)
    column_logits = matmul("BHWC,WXC->BHWX", q, _index_by_position(columns), dtype)
    return row_logits, column_logits


def _index_by_position(table: Array) -> Array:
    """Expand `table` [2n - 1, C], indexed by offset, to [query position, key position, C]."""
    positions = np.arange((len(table) + 1) // 2)
    return jnp.asarray(table)[positions[None, :] - positions[:, None] + len(positions) - 1]


@partial(jax.jit, static_argnames="dtype", inline=True)
def attend_on_grid(
    q: Array, k: Array, v: Array, row_logits: Array, column_logits: Array, dtype: DType
) -> Array:
    """Return single-head attention between the grids `q`, `k` and `v`, all [B, H, W, C].

    `row_logits` and `column_logits`, from `compute_position_logits`, are added to the logits.
    """
    inputs = (q, k, v, row_logits, column_logits)
    default = partial(reference.attend_with_one_hot_positions, partial(attend, dtype=dtype))
    _, height, width, channels = q.shape
    # The default implementation appends H + W channels, which can exceed cuDNN's head size limit.
    needs_bias = cudnn.supports_head_dim(channels) and not cudnn.supports_head_dim(
        channels + height + width
    )
    if dtype != jnp.bfloat16 or not needs_bias:
        return default(*inputs)
    gpu_implementation = partial(
        cudnn.attend_with_position_bias, use_custom_vjp=own_gradients.value
    )
    return select_by_platform(*inputs, default=default, cuda=gpu_implementation)


@partial(jax.jit, static_argnames="dtype", inline=True)
def mix_windows(weights: Array, values: Array, dtype: DType) -> Array:
    """Unfold `values` into 3x3 windows at stride 2 with padding 1, apply `weights`, and fold.

    `weights` [B, H/2, W/2, N, P, Q] map position Q of each window to position P. `values` and the
    result are [B, H, W, N, D], with even H and W. Overlapping windows are summed.
    """
    default = (
        reference.mix_windows_with_custom_vjp if own_gradients.value else reference.mix_windows
    )
    gpu_implementation = partial(cuda.mix_windows, dtype=dtype, use_custom_vjp=own_gradients.value)
    return select_by_platform(
        weights, values, default=default, cuda=gpu_implementation, onnx=onnx.mix_windows
    )


def store_activation(x: Array, dtype: DType) -> Array:
    """Return `x`. On a GPU with `dtype` bfloat16, it is written to memory in bfloat16."""
    if dtype != jnp.bfloat16:
        return x
    return select_by_platform(x, default=lambda x: x, cuda=cuda.store_as_bfloat16)


def sum_cells(x: Array) -> Array:
    """Sum each 2x2 cell of `x` [B, H, W, C], with even H and W. Returns [B, H/2, W/2, C]."""
    _, height, width, channels = x.shape
    cells = reshape_samples(x, height // 2, 2, width // 2, 2, channels)
    return reduce(jnp.add, [cells[:, :, i, :, j] for i in range(2) for j in range(2)])


@partial(jax.jit, static_argnames="dtype", inline=True)
def gelu(x: Array, dtype: DType) -> Array:
    """Return the exact GELU of `x`, or its tanh approximation on a GPU with `dtype` bfloat16."""
    default = _rematerialize(reference.gelu)
    if dtype != jnp.bfloat16:
        return select_by_platform(x, default=default, onnx=onnx.gelu)
    gpu_implementation = partial(cuda.bfloat16_gelu, rematerialize=own_gradients.value)
    return select_by_platform(x, default=default, cuda=gpu_implementation)


@partial(jax.jit, static_argnames="epsilon", inline=True)
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Standardize `x` over its last `scale.ndim` axes, then apply `scale` and `bias`.

    `epsilon` is added to the variance.
    """
    norm = reference.layer_norm_with_custom_vjp if own_gradients.value else reference.layer_norm
    default = partial(norm, epsilon=epsilon)
    onnx_implementation = partial(onnx.layer_norm, epsilon=epsilon)
    return select_by_platform(
        x, scale, bias, default=default, cpu=_rematerialize(default), onnx=onnx_implementation
    )


def batch_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, axis_name: str | None, dtype: DType
) -> tuple[Array, Array, Array]:
    """Standardize `x` [B, H, W, C] with its batch statistics, then apply `scale` and `bias` [C].

    `epsilon` is added to the variance. The statistics also span the `pmap` axis `axis_name`, if
    any. Returns the output [B, H, W, C], the mean [C] and the biased variance [C].
    """

    def compute_mean(x: Array) -> Array:
        mean = x.mean((0, 1, 2))
        return lax.pmean(mean, axis_name) if axis_name else mean

    def compute_variance(x: Array, mean: Array) -> Array:
        return compute_mean(jnp.square(x - broadcast_channels(mean, x)))

    mean = compute_mean(x)
    if dtype == jnp.bfloat16:
        # The one-pass variance reads `x` less often, forward and backward. Its cancellation error
        # is below the rounding error of bfloat16.
        variance = jnp.maximum(compute_mean(jnp.square(x)) - jnp.square(mean), 0)
    else:
        variance = _rematerialize(compute_variance)(x, mean)
    gain = scale * lax.rsqrt(variance + epsilon)
    return (
        x * broadcast_channels(gain, x) + broadcast_channels(bias - mean * gain, x),
        mean,
        variance,
    )


def softmax(x: Array) -> Array:
    """Return the softmax of `x` over its last axis."""
    return select_by_platform(x, default=jax.nn.softmax, onnx=onnx.softmax)


def normalize(
    images: Array, mean: tuple[float, ...], std: tuple[float, ...], dtype: DType
) -> Array:
    """Convert pixels to z-scores.

    Args:
        images: [..., 3] uint8 pixels. Floats are assumed to be z-scores, and are only cast.
        mean: The mean of each channel, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        dtype: The compute dtype.

    Returns:
        The z-scores [..., 3]: float64 if `dtype` is float64, and float32 otherwise.
    """
    x = images.astype(get_accumulation_dtype(dtype))
    if jnp.issubdtype(images.dtype, jnp.floating):
        return x
    return compute_z_scores(x, mean, std)


def compute_z_scores(x: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """Return (`x` / 255 - `mean`) / `std` for float pixels `x` [..., 3] in the range 0 to 255."""
    channel_mean = broadcast_channels(jnp.asarray(mean, x.dtype), x)
    channel_std = broadcast_channels(jnp.asarray(std, x.dtype), x)
    return (x / 255.0 - channel_mean) / channel_std
