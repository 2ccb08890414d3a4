"""The PyTorch reference modules that `mj.compare` runs for BEiT, ViT and DINOv2.

`Spec.origin` names the implementation that the weights came from: "timm", "timm_vit", or a
transformers model type such as "vit" or "dinov2".
"""

import copy
import math
import types
from pathlib import Path
from typing import Any

from mivolo_jax.convert.families import library_configs
from mivolo_jax.convert.family import run_torch_module
from mivolo_jax.convert.weight_files.tensor_files import StateDict
from mivolo_jax.errors import import_optional
from mivolo_jax.spec import Spec


def build_module(spec: Spec, directory: Path, tensors: StateDict) -> Any:
    """Load the reference module with timm or transformers.

    Args:
        spec: The model's spec.
        directory: The model directory.
        tensors: Unused, because the weights are read from `directory`.

    Returns:
        The PyTorch module, in evaluation mode.
    """
    module = library_configs.load_torch_model(directory, has_head=bool(spec.outputs))
    # transformers' DINOv2 and timm's ViT interpolate their position embeddings in float32, even in
    # a float64 model. The rounding error would fail a float64 comparison, so both are patched.
    if spec.origin.startswith("dinov2"):
        embeddings = module.base_model.embeddings
        embeddings.interpolate_pos_encoding = types.MethodType(_resize_dinov2_positions, embeddings)
    elif getattr(module, "dynamic_img_size", False):
        module._pos_embed = types.MethodType(_add_timm_positions, module)
    return module


def run_module(module: Any, spec: Spec, images: Any) -> Any:
    """Run `module` on `images` as `run_torch_module` does, except if `spec.origin` is "vit".

    transformers' ViT interpolates its position embeddings only on request, and its pooler has a
    dense layer that is not part of the embedding.
    """
    if spec.origin != "vit" or not hasattr(module, "config"):
        return run_torch_module(module, spec, images)
    output = module(images, interpolate_pos_encoding=True)
    return output.last_hidden_state[:, 0] if spec.task == "embedding" else output.logits


def _resize_positions(positions: Any, grid_shape: tuple[int, int], antialias: bool) -> Any:
    """Interpolate `positions` [1, tokens, width] bicubically, except for a class token's entry."""
    torch = import_optional("torch", "torch")
    grid_size = math.isqrt(positions.shape[1])
    patch_count = grid_size**2
    class_position = positions[:, :-patch_count]  # empty if the class token has no entry
    patch_positions = positions[:, -patch_count:]
    grid = patch_positions.unflatten(1, (grid_size, grid_size)).movedim(-1, 1)
    grid = grid.to(torch.promote_types(positions.dtype, torch.float32))
    grid = torch.nn.functional.interpolate(grid, grid_shape, mode="bicubic", antialias=antialias)
    return torch.cat([class_position, grid.flatten(2).mT.to(positions.dtype)], 1)


def _resize_dinov2_positions(embeddings: Any, tokens: Any, height: int, width: int) -> Any:
    """Replace transformers' `interpolate_pos_encoding`, for images of `height` by `width`."""
    patch_size = embeddings.patch_embeddings.projection.stride[0]
    grid_shape = (height // patch_size, width // patch_size)
    antialias = hasattr(embeddings, "register_tokens")  # only DINOv2 with registers antialiases
    return _resize_positions(embeddings.position_embeddings, grid_shape, antialias)


def _add_timm_positions(module: Any, tokens: Any) -> Any:
    """Call timm's `_pos_embed` on a shallow copy of `module` with a pre-resized `pos_embed`."""
    positions = _resize_positions(module.pos_embed, tokens.shape[1:3], antialias=True)
    resized_module = copy.copy(module)
    resized_module._parameters = module._parameters | {"pos_embed": positions}
    resized_module.dynamic_img_size = False
    return type(module)._pos_embed(resized_module, tokens.flatten(1, 2))
