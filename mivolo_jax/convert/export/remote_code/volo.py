"""VOLO (Yuan et al.) and MiVOLO (Kuprashevich and Tolstykh) in PyTorch, with timm's tensor names.

Axes: B is the batch, C the channels, T the tokens, N the attention heads, D the channels per head,
and H and W the height and width of the token grid.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import compute_attention
from .fusion import TwoViewPatchEmbedding

_CLASS_BLOCK_COUNT = 2
_STEM_LAYERS = ((7, 2), (3, 1), (3, 1))  # (kernel size, stride) of each convolution
_WINDOW_OPTIONS = {"kernel_size": 3, "padding": 1, "stride": 2}
_WINDOW_AREA = 9


def build_stem(hidden_width: int, width: int) -> nn.Module:
    """Return convolutions of `hidden_width` channels that map images to [B, `width`, H, W]."""
    layers: list[nn.Module] = []
    input_width = 3
    for size, stride in _STEM_LAYERS:
        convolution = nn.Conv2d(input_width, hidden_width, size, stride, size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(hidden_width), nn.ReLU()]
        input_width = hidden_width
    projection = nn.Conv2d(hidden_width, width, 4, stride=4)
    return nn.Sequential(OrderedDict(conv=nn.Sequential(*layers), proj=projection))


class OutlookAttention(nn.Module):
    """Attention within 3x3 windows at stride 2, for `width` channels and `head_count` heads."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.v = nn.Linear(width, width, bias=False)
        self.attn = nn.Linear(width, head_count * _WINDOW_AREA**2)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [B, H, W, C] to [B, H, W, C]."""
        head_width = x.shape[-1] // self.head_count
        # One pooled token per window predicts all the attention weights within that window.
        pooled_tokens = functional.avg_pool2d(x.movedim(-1, 1), 2).flatten(2).mT
        logits = self.attn(pooled_tokens)
        logits = logits.unflatten(-1, (self.head_count, _WINDOW_AREA, _WINDOW_AREA))
        weights = (logits * head_width**-0.5).softmax(-1)
        windows = functional.unfold(self.v(x).movedim(-1, 1), **_WINDOW_OPTIONS)
        windows = windows.unflatten(1, (self.head_count, head_width, _WINDOW_AREA))
        # T counts the windows here. Q and K are the query and key positions within a window.
        output_windows = torch.einsum("BTNQK,BNDKT->BNDQT", weights, windows).flatten(1, 3)
        output = functional.fold(output_windows, x.shape[1:3], **_WINDOW_OPTIONS)
        return self.proj(output.movedim(1, -1))


class SelfAttention(nn.Module):
    """Attention between all tokens, for `width` channels and `head_count` heads."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [B, T, C] to [B, T, C]."""
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.proj(compute_attention(query, key, value, self.head_count))


class ClassAttention(nn.Module):
    """Attention from the first token to all tokens, for `width` channels and `head_count` heads."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.q = nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(width, 2 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [B, T, C] to [B, 1, C]."""
        key, value = self.kv(x).chunk(2, -1)
        return self.proj(compute_attention(self.q(x[:, :1]), key, value, self.head_count))


class Block(nn.Module):
    """A pre-norm block of attention and an MLP.

    Args:
        attention_class: `OutlookAttention`, `SelfAttention` or `ClassAttention`.
        width: The number of channels, C.
        head_count: The number of attention heads, N.
        mlp_ratio: The hidden width of the MLP, as a multiple of `width`.
    """

    def __init__(self, attention_class: Any, width: int, head_count: int, mlp_ratio: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = attention_class(width, head_count)
        hidden_layer = nn.Linear(width, mlp_ratio * width)
        output_layer = nn.Linear(mlp_ratio * width, width)
        self.mlp = nn.Sequential(OrderedDict(fc1=hidden_layer, act=nn.GELU(), fc2=output_layer))

    def forward(self, x: Tensor) -> Tensor:
        """Return the updated tokens of `x`. With class attention, return only the first token."""
        update = self.attn(self.norm1(x))
        x = x[:, : update.shape[1]] + update
        return x + self.mlp(self.norm2(x))


class Volo(nn.Module):
    """VOLO, or MiVOLO (with a face and a body input) if `architecture["two_views"]` is true.

    Args:
        architecture: The fields of mivolo_jax's `VoloArchitecture`.
    """

    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        outlooker_width, width = architecture["widths"]
        outlooker_head_count, head_count = architecture["heads"]
        image_size, stem_width = architecture["image_size"], architecture["stem_width"]

        def build_blocks(
            block_count: int, attention_class: Any, width: int, head_count: int
        ) -> nn.Sequential:
            blocks = [
                Block(attention_class, width, head_count, architecture["mlp_ratio"])
                for _ in range(block_count)
            ]
            return nn.Sequential(*blocks)

        self.patch_embed = build_stem(stem_width, outlooker_width)
        if architecture["two_views"]:
            body_stem = build_stem(stem_width, outlooker_width)
            self.patch_embed = TwoViewPatchEmbedding(
                self.patch_embed, body_stem, outlooker_width, image_size // 8
            )
        outlookers = build_blocks(
            architecture["outlookers"], OutlookAttention, outlooker_width, outlooker_head_count
        )
        downsample = nn.Sequential(OrderedDict(proj=nn.Conv2d(outlooker_width, width, 2, stride=2)))
        stages = [
            build_blocks(depth, SelfAttention, width, head_count)
            for depth in architecture["stages"]
        ]
        self.network = nn.ModuleList([outlookers, downsample, *stages])
        self.pos_embed = nn.Parameter(torch.zeros(1, image_size // 16, image_size // 16, width))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.post_network = build_blocks(_CLASS_BLOCK_COUNT, ClassAttention, width, head_count)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, architecture["outputs"])
        self.aux_head = nn.Linear(width, architecture["outputs"])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the forward pass.

        Args:
            images: Normalized [B, 3, size, size], or for MiVOLO [B, 6, size, size], face first.

        Returns:
            The logits [B, outputs], and the embedding [B, C].
        """
        outlookers, downsample, *stages = self.network
        grid = outlookers(self.patch_embed(images).movedim(1, -1))
        grid = downsample(grid.movedim(-1, 1)).movedim(1, -1) + self.pos_embed
        patches = grid.flatten(1, 2)
        for stage in stages:
            patches = stage(patches)
        class_token = self.cls_token.expand(len(patches), -1, -1)
        for block in self.post_network:
            class_token = block(torch.cat([class_token, patches], 1))
        embedding = self.norm(class_token[:, 0])
        logits = self.head(embedding) + 0.5 * self.aux_head(self.norm(patches)).amax(1)
        return logits, embedding
