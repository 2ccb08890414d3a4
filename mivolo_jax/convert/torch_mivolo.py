"""VOLO and MiVOLO in PyTorch: timm's VOLO, plus MiVOLO's fusion of face and body features.

This is the reference for `mj.compare`, the parity tests and the benchmarks. Attribute names match
the original MiVOLO's state dict. Importing this module requires the `torch` extra.
"""

import timm.models.volo
from torch import nn

from mivolo_jax.convert.export.remote_code.fusion import TwoViewPatchEmbedding
from mivolo_jax.spec import VoloArchitecture


def build(architecture: VoloArchitecture) -> nn.Module:
    """Build a randomly initialized VOLO or MiVOLO.

    Args:
        architecture: The hyperparameters. If `two_views` is true, the model is MiVOLO.

    Returns:
        A module in evaluation mode. It maps normalized images [batch, 3, size, size] to logits
        [batch, outputs]. MiVOLO's input has 6 channels: the face, then the body.
    """
    transformer_stage_count = len(architecture.stages)
    outlooker_width, transformer_width = architecture.widths
    outlooker_head_count, transformer_head_count = architecture.heads
    is_outlooker_stage = (True,) + (False,) * transformer_stage_count
    model = timm.models.volo.VOLO(
        layers=(architecture.outlookers, *architecture.stages),
        embed_dims=(outlooker_width,) + (transformer_width,) * transformer_stage_count,
        num_heads=(outlooker_head_count,) + (transformer_head_count,) * transformer_stage_count,
        downsamples=is_outlooker_stage,
        outlook_attention=is_outlooker_stage,
        mlp_ratio=architecture.mlp_ratio,
        stem_hidden_dim=architecture.stem_width,
        img_size=architecture.image_size,
        num_classes=architecture.outputs,
    )
    if architecture.two_views:
        body_stem = timm.models.volo.PatchEmbed(
            stem_conv=True,
            stem_stride=2,
            hidden_dim=architecture.stem_width,
            embed_dim=outlooker_width,
        )
        grid_size = architecture.image_size // 8  # a stem outputs one token per 8 x 8 pixels
        model.patch_embed = TwoViewPatchEmbedding(
            model.patch_embed, body_stem, outlooker_width, grid_size
        )
    return model.eval()
