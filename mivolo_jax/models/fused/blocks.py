"""The models' blocks, reimplemented with fused operations on the same parameters.

`bind_kernel_choices` substitutes them through a Flax interceptor, so the model code is unchanged.
The last input of `linear_residual` and `mlp` is the stochastic depth scale, or None for no scaling.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from mivolo_jax.models import ops
from mivolo_jax.models.folding import get_folded_weights
from mivolo_jax.models.fused import dispatch, operations
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.models.layers import ConvNorm, LayerNorm, PatchEmbedding, TransformerBlock
from mivolo_jax.models.mivolo import Fusion
from mivolo_jax.models.outlooker import Outlooker
from mivolo_jax.models.volo import STEM_LAYERS, Stem

_LOGIT_ALIGNMENT = 64  # outlook logits are padded to a multiple of the largest BLOCK_COLUMNS


def bind_kernel_choices(
    function: Callable, choices: KernelChoices, mesh: Mesh | None = None
) -> Callable:
    """Wrap `function` so that the Flax modules it applies use the implementations in `choices`.

    Args:
        function: Any function that applies Flax modules.
        choices: The implementation of each fused operation.
        mesh: The one-axis mesh over which `jax.jit` shards the batch, if it does.
    """

    def run_with_choices(*arguments: Any) -> Any:
        if not (choices.is_fused or dispatch.is_recording()):
            return function(*arguments)
        with (
            dispatch.active_choices(choices),
            dispatch.active_mesh(mesh),
            nn.intercept_methods(_substitute_block),
        ):
            return function(*arguments)

    return run_with_choices


def _substitute_block(method: Callable, arguments: Any, keywords: Any, context: Any) -> Any:
    module = context.module
    run_fused = _FUSED_BLOCKS.get(type(module)) if context.method_name == "__call__" else None
    # Only the original layers can create parameters and record intermediate values.
    if not run_fused or module.is_initializing() or module.is_mutable_collection("intermediates"):
        return method(*arguments, **keywords)
    output = run_fused(module, *arguments, **keywords)
    return method(*arguments, **keywords) if output is None else output


def _concatenate_dense(layers: list[Any]) -> dict[str, Array]:
    """Merge dense layers that read the same input."""
    weights = {"kernel": jnp.concatenate([layer["kernel"] for layer in layers], 1)}
    if any("bias" in layer for layer in layers):
        zeros = jnp.zeros(layers[0]["kernel"].shape[1], jnp.float32)
        weights["bias"] = jnp.concatenate([layer.get("bias", zeros) for layer in layers])
    return weights


def _scale_dense(layer: Any, scale: Array | None) -> dict[str, Array]:
    """Fold a layer scale [O] into the dense layer before it."""
    if scale is None:
        return dict(layer)
    return {name: x * ops.broadcast_channels(scale, x) for name, x in layer.items()}


def _run_transformer_block(block: TransformerBlock, x: Array, bias: Array | None = None) -> Any:
    token_count = x.shape[1]
    is_bias_supported = bias is None or bias.shape == (block.heads, token_count, token_count)
    if x.dtype != jnp.float32 or not is_bias_supported:
        return None
    params = block.variables["params"]

    def fold_weights() -> dict[str, Any]:
        attention, mlp = params["attention"], params["mlp"]
        qkv = _concatenate_dense([attention[name] for name in "qkv"])
        mlp_out = _scale_dense(mlp["out"], params.get("scale2"))
        return {
            "qkv": {"norm": params["norm1"], **qkv},
            "out": _scale_dense(attention["out"], params.get("scale1")),
            "mlp": {"norm": params["norm2"], "hidden": mlp["hidden"], "out": mlp_out},
        }

    def sample_drop_path_scale() -> Array | None:
        """Sample the stochastic depth scale of each sample.

        Training returns an array even at rate 0, so that the kernel selection, which is keyed by
        the input shapes, does not depend on the rate.
        """
        if not (block.drop_path or ops.own_gradients.value):  # training enables these custom VJPs
            return None
        dropout = nn.Dropout(block.drop_path, deterministic=False)
        return dropout(jnp.ones((len(x), 1, 1), x.dtype)).reshape(len(x))

    weights, dtype = get_folded_weights(block, fold_weights), block.dtype
    x, qkv = operations.norm_linear(
        (x,), weights["qkv"], epsilon=block.epsilon, gelu=False, dtype=dtype
    )
    position_bias = {} if bias is None else {"bias": bias}
    attended = operations.attention((qkv,), position_bias, heads=block.heads, dtype=dtype)
    x = operations.linear_residual(
        (attended, x, sample_drop_path_scale()), weights["out"], dtype=dtype
    )
    return operations.mlp(
        (x, sample_drop_path_scale()), weights["mlp"], epsilon=block.epsilon, dtype=dtype
    )


def _run_outlooker(block: Outlooker, x: Array) -> Any:
    if x.dtype != jnp.float32 or x.shape[1] % 2 or x.shape[2] % 2:
        return None
    params, heads, dtype = block.variables["params"], block.heads, block.dtype

    def reorder_logits(columns: Array) -> Array:
        """Reorder, scale and pad the columns of the logits' dense layer.

        Each head has 81 logits, one for each pair (P, Q) of a 3x3 window's positions. Changing
        their order from (head, P, Q) to (P, Q, head) makes the kernel's reads coalesced.
        """
        columns = columns.reshape(*columns.shape[:-1], heads, 81).mT.reshape(columns.shape)
        padding = [(0, 0)] * (columns.ndim - 1) + [(0, -81 * heads % _LOGIT_ALIGNMENT)]
        return jnp.pad(columns * (x.shape[-1] // heads) ** -0.5, padding)

    def fold_weights() -> dict[str, Any]:
        attention = params["attention"]
        logits = {name: reorder_logits(value) for name, value in attention["weights"].items()}
        return {
            "projection": {"norm": params["norm1"], "values": attention["v"], "logits": logits},
            "out": attention["out"],
            "mlp": {"norm": params["norm2"], **params["mlp"]},
        }

    weights, epsilon = get_folded_weights(block, fold_weights), LayerNorm.epsilon
    x, values, logits = operations.outlook_projection(
        (x,), weights["projection"], epsilon=epsilon, dtype=dtype
    )
    attended = operations.outlook_attention((values, logits), {}, heads=heads, dtype=dtype)
    x = operations.linear_residual((attended, x, None), weights["out"], dtype=dtype)
    return operations.mlp((x, None), weights["mlp"], epsilon=epsilon, dtype=dtype)


def _run_fusion(fusion: Fusion, face: Array, body: Array) -> Any:
    if ops.own_gradients.value:  # `grid_attention` has no backward pass
        return None
    params, dtype = fusion.variables["params"], fusion.dtype

    def fold_weights() -> dict[str, Any]:
        return {
            view: _concatenate_dense([params[f"{view}_{name}"] for name in "qkv"])
            for view in ("face", "body")
        }

    weights = get_folded_weights(fusion, fold_weights)
    projected = tuple(
        operations.apply_dense(x, weights[view], dtype).astype(dtype)
        for view, x in (("face", face), ("body", body))
    )
    tables = {name: params[name] for name in ("rows", "columns")}
    attended = operations.grid_attention(projected, tables, dtype=dtype)
    x = LayerNorm(axis_count=3, name="norm")(attended.astype(jnp.float32)).astype(dtype)
    return operations.mlp((x, None), params["mlp"], epsilon=LayerNorm.epsilon, dtype=dtype)


class _ConvNormRelu(ConvNorm):
    """`ConvNorm` and ReLU, with results in `dtype`. `operation` computes the convolution."""

    operation: Callable = operations.convolution

    @nn.nowrap
    def convolve(self, x: Array, weights: dict[str, Array]) -> Array:
        return self.operation((x,), weights, dtype=self.dtype)

    @nn.nowrap
    def normalize_batch(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        options = {"epsilon": self.epsilon, "axis_name": self.axis_name, "dtype": self.dtype}
        return operations.batch_norm((x,), {"scale": scale, "bias": bias}, **options)


def _run_stem(stem: Stem, images: Array, train: bool = False) -> Array:
    convolve_pixels = functools.partial(operations.pixel_convolution, mean=stem.mean, std=stem.std)
    x = images
    for i, (size, stride) in enumerate(STEM_LAYERS):
        layer = _ConvNormRelu(
            stem.architecture.stem_width,
            size,
            stride,
            axis_name=stem.axis_name,
            dtype=stem.dtype,
            operation=operations.convolution if i else convolve_pixels,
            name=f"conv_{i}",
        )
        x = layer(x, train)
    projection = PatchEmbedding(stem.architecture.widths[0], 4, stem.dtype, name="projection")
    return projection(x.astype(jnp.float32))


# Each function takes the module and its arguments, and returns None if they are unsupported.
_FUSED_BLOCKS: dict[type, Callable] = {
    TransformerBlock: _run_transformer_block,
    Outlooker: _run_outlooker,
    Fusion: _run_fusion,
    Stem: _run_stem,
}
