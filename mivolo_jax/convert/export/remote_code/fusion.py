"""MiVOLO's additions to VOLO in PyTorch: a face stem, a body stem, and their cross-attention.

Attribute names match the original MiVOLO's state dict.

Axes: B is the batch, C the channels, and H and W the height and width of the token grid.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class RelativePositionBias(nn.Module):
    """Attention logits from learned embeddings of the row and column offset from query to key.

    Args:
        width: The number of channels, C.
        grid_size: The number of tokens along H and along W.
    """

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.height_rel = nn.Parameter(torch.randn(2 * grid_size - 1, width) * width**-0.5)
        self.width_rel = nn.Parameter(torch.randn(2 * grid_size - 1, width) * width**-0.5)

    def forward(self, query: Tensor) -> Tensor:
        """Map `query` [B, H, W, C] to a logit for each (query, key) pair, [B, H * W, H * W]."""
        grid_size = query.shape[1]
        indices = torch.arange(grid_size, device=query.device)
        offsets = indices[None, :] - indices[:, None] + grid_size - 1
        # h and w are the row and column of the query, and y and x are those of the key.
        row_logits = torch.einsum("bhwc,hyc->bhwy", query, self.height_rel[offsets])
        column_logits = torch.einsum("bhwc,wxc->bhwx", query, self.width_rel[offsets])
        logits = row_logits[..., :, None] + column_logits[..., None, :]
        return logits.reshape(-1, grid_size**2, grid_size**2)


class Fusion(nn.Module):
    """Cross-attention between the face and body tokens, in both directions.

    Args:
        width: The number of channels, C.
        grid_size: The number of tokens along H and along W.
    """

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.qkv_f = nn.Conv2d(width, 3 * width, 1, bias=False)  # face
        self.qkv_p = nn.Conv2d(width, 3 * width, 1, bias=False)  # person (body)
        self.pos_embed = RelativePositionBias(width, grid_size)
        self.norm = nn.LayerNorm([2 * width, grid_size, grid_size])
        hidden_layer = nn.Conv2d(2 * width, 4 * width, 1)
        output_layer = nn.Conv2d(4 * width, width, 1)
        self.mlp = nn.Sequential(OrderedDict(fc1=hidden_layer, act=nn.GELU(), fc2=output_layer))

    def forward(self, face: Tensor, body: Tensor) -> Tensor:
        """Fuse `face` and `body`, each [B, C, H, W], into one feature map [B, C, H, W]."""
        face_query, face_key, face_value = self.qkv_f(face).permute(0, 2, 3, 1).chunk(3, -1)
        body_query, body_key, body_value = self.qkv_p(body).permute(0, 2, 3, 1).chunk(3, -1)
        face_output = self._compute_attention(face_query, body_key, body_value)
        body_output = self._compute_attention(body_query, face_key, face_value)
        features = torch.cat([face_output, body_output], -1)
        return self.mlp(self.norm(features.permute(0, 3, 1, 2)))

    def _compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        logits = query.flatten(1, 2) @ key.flatten(1, 2).transpose(1, 2) * query.shape[-1] ** -0.5
        weights = (logits + self.pos_embed(query)).softmax(-1)
        return (weights @ value.flatten(1, 2)).reshape(query.shape)


class TwoViewPatchEmbedding(nn.Module):
    """One convolutional stem for each input (face and body), followed by `Fusion`.

    Args:
        face_stem: The stem for the face, with the submodules `conv` and `proj`.
        body_stem: The stem for the body.
        width: The number of output channels, C.
        grid_size: The number of tokens along H and along W.
    """

    def __init__(
        self, face_stem: nn.Module, body_stem: nn.Module, width: int, grid_size: int
    ) -> None:
        super().__init__()
        self.conv1, self.conv2 = face_stem.conv, body_stem.conv
        self.proj1, self.proj2 = face_stem.proj, body_stem.proj
        self.map = Fusion(width, grid_size)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [B, 6, size, size], the face's channels first, to tokens [B, C, H, W]."""
        face = self.proj1(self.conv1(images[:, :3]))
        body = self.proj2(self.conv2(images[:, 3:]))
        return self.map(face, body)
