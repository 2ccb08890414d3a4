"""Inference with BEiT, ViT, DINOv2, ResNet and VGG in PyTorch.

Each encoder takes the weights by Flax path (from `tensor_table.collect_tensors`), the fields of the
mivolo_jax architecture class, and normalized images [B, 3, size, size]. It returns the embedding
[B, C]. A convolution kernel is named "filter" in the paths of ResNet and VGG.

Axes: B is the batch, C the channels, T the tokens and N the attention heads.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attention import compute_attention

Tensors = Mapping[str, Tensor]
Architecture = Mapping[str, Any]

# A relative bias table ends with 3 rows for attention that involves the class token: class to
# patch, patch to class, and class to class.
_CLASS_BIAS_ROW_COUNT = 3


def apply_dense(tensors: Tensors, path: str, x: Tensor) -> Tensor:
    """Apply the dense layer at `path`, which need not have a bias, to the last axis of `x`."""
    return functional.linear(x, tensors[f"{path}/kernel"].flatten(1), tensors.get(f"{path}/bias"))


def _resize_table(table: Tensor, size: int, new_size: int, method: str) -> Tensor:
    """Interpolate the square grid `table` [size², C] to [new_size², C]."""
    if size == new_size:
        return table
    grid = table.T.unflatten(1, (size, size))[None].float()
    mode = "bilinear" if method == "linear" else "bicubic"
    grid = functional.interpolate(grid, new_size, mode=mode, antialias=method == "antialiased")
    return grid[0].flatten(1).T.to(table.dtype)


def _expand_relative_bias(table: Tensor, stored_grid_size: int, grid_size: int) -> Tensor:
    """Return the attention bias [N, T, T] for the class token and `grid_size`² patches."""
    offset_rows, class_rows = table[:-_CLASS_BIAS_ROW_COUNT], table[-_CLASS_BIAS_ROW_COUNT:]
    offsets_per_axis = 2 * grid_size - 1
    offset_count = offsets_per_axis**2
    offset_rows = _resize_table(offset_rows, 2 * stored_grid_size - 1, offsets_per_axis, "linear")
    patch_indices = torch.arange(grid_size**2, device=table.device)
    # With `offsets_per_axis` as the row stride, the difference of two positions identifies their
    # (row, column) offset. The offset (0, 0) is the middle row of `offset_rows`.
    positions = patch_indices // grid_size * offsets_per_axis + patch_indices % grid_size
    row_indices = positions[:, None] - positions + offset_count // 2
    row_indices = functional.pad(row_indices, (1, 0, 1, 0))  # the class token comes first
    row_indices[0, :] = offset_count
    row_indices[:, 0] = offset_count + 1
    row_indices[0, 0] = offset_count + 2
    return torch.cat([offset_rows, class_rows]).T[:, row_indices]


def _embed_tokens(tensors: Tensors, architecture: Architecture, images: Tensor) -> Tensor:
    """Return the class token, any register tokens and the patches, as [B, T, C]."""
    patch_size = architecture["patch"]
    grid = functional.conv2d(images, tensors["patches/kernel"], tensors["patches/bias"], patch_size)
    class_token, patches = tensors["class_token"], grid.flatten(2).mT
    if architecture["absolute_positions"]:
        table, stored_grid_size = tensors["positions"][0], architecture["image_size"] // patch_size
        method = architecture["position_resizing"]
        patch_table = table[-(stored_grid_size**2) :]  # without any entry for the class token
        positions = _resize_table(patch_table, stored_grid_size, grid.shape[-1], method)
        patches = patches + positions
        if architecture["class_position"]:
            class_token = class_token + table[0]
    token_groups = [class_token.expand(len(images), -1, -1)]
    if architecture["registers"]:
        token_groups.append(tensors["registers"].expand(len(images), -1, -1))
    return torch.cat([*token_groups, patches], 1)


def encode_with_beit(tensors: Tensors, architecture: Architecture, images: Tensor) -> Tensor:
    """Run BEiT, ViT or DINOv2."""
    stored_grid_size = architecture["image_size"] // architecture["patch"]
    grid_size = images.shape[-1] // architecture["patch"]

    def normalize_tokens(path: str, x: Tensor) -> Tensor:
        scale, bias = tensors[f"{path}/scale"], tensors[f"{path}/bias"]
        return functional.layer_norm(x, scale.shape, scale, bias, architecture["epsilon"])

    x = _embed_tokens(tensors, architecture, images)
    for index in range(architecture["layers"]):
        block_path = f"block_{index}"
        bias = tensors.get(f"relative_bias_{index}", tensors.get("relative_bias"))
        if bias is not None:
            bias = _expand_relative_bias(bias, stored_grid_size, grid_size)
        y = normalize_tokens(f"{block_path}/norm1", x)
        query, key, value = (
            apply_dense(tensors, f"{block_path}/attention/{name}", y) for name in "qkv"
        )
        y = compute_attention(query, key, value, architecture["heads"], bias)
        y = apply_dense(tensors, f"{block_path}/attention/out", y)
        x = x + y * tensors.get(f"{block_path}/scale1", 1)
        y = normalize_tokens(f"{block_path}/norm2", x)
        y = apply_dense(tensors, f"{block_path}/mlp/hidden", y)
        y = apply_dense(tensors, f"{block_path}/mlp/out", functional.gelu(y))
        x = x + y * tensors.get(f"{block_path}/scale2", 1)

    first_patch_index = 1 + architecture["registers"]
    if architecture["pooling"] == "mean":
        return normalize_tokens("norm", x[:, first_patch_index:].mean(1))
    x = normalize_tokens("norm", x)
    if architecture["pooling"] == "class":
        return x[:, 0]
    return torch.cat([x[:, 0], x[:, first_patch_index:].mean(1)], -1)


def encode_with_resnet(tensors: Tensors, architecture: Architecture, images: Tensor) -> Tensor:
    """Run ResNet v1.5, with the running statistics of its batch norms."""

    def apply_conv_norm(path: str, x: Tensor, stride: int = 1) -> Tensor:
        kernel = tensors[f"{path}/filter"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        norm_tensors = (tensors[f"{path}/{name}"] for name in ("mean", "var", "scale", "bias"))
        return functional.batch_norm(x, *norm_tensors)

    x = functional.max_pool2d(apply_conv_norm("stem", images, 2).relu(), 3, stride=2, padding=1)
    for stage, depth in enumerate(architecture["depths"]):
        for index in range(depth):
            block_path = f"block_{stage}_{index}"
            stride = 2 if stage > 0 and index == 0 else 1
            if architecture["inner_widths"]:  # a bottleneck block
                y = apply_conv_norm(f"{block_path}/conv_0", x).relu()
                y = apply_conv_norm(f"{block_path}/conv_1", y, stride).relu()
                y = apply_conv_norm(f"{block_path}/conv_2", y)
            else:
                y = apply_conv_norm(f"{block_path}/conv_0", x, stride).relu()
                y = apply_conv_norm(f"{block_path}/conv_1", y)
            if f"{block_path}/shortcut/filter" in tensors:
                x = apply_conv_norm(f"{block_path}/shortcut", x, stride)
            x = (x + y).relu()
    return x.mean((2, 3))


def encode_with_vgg(tensors: Tensors, architecture: Architecture, images: Tensor) -> Tensor:
    """Run VGG."""
    x = images
    for stage, depth in enumerate(architecture["depths"]):
        for index in range(depth):
            path = f"conv_{stage}_{index}"
            x = functional.conv2d(x, tensors[f"{path}/filter"], tensors[f"{path}/bias"], padding=1)
            x = x.relu()
        x = functional.max_pool2d(x, 2)
    x = apply_dense(tensors, "dense_0", x.flatten(1)).relu()
    return apply_dense(tensors, "dense_1", x).relu()


ENCODERS = {"beit": encode_with_beit, "resnet": encode_with_resnet, "vgg": encode_with_vgg}
