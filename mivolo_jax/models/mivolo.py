"""MiVOLO (Kuprashevich and Tolstykh), which estimates age and gender from a face and a body crop.

Each of these two inputs, called a view, has its own stem. Cross-attention fuses their tokens, and
VOLO's trunk (its layers after the stem) processes the result.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mivolo_jax.models import ops
from mivolo_jax.models.attention_maps import (
    compute_grid_attention_weights,
    record_attention_weights,
)
from mivolo_jax.models.layers import Dense, LayerNorm, Mlp, Output
from mivolo_jax.models.precision import DType
from mivolo_jax.models.volo import VOLO

# The fusion has no residual connection, so `DEFAULT_INIT` would attenuate both views.
_FUSION_INIT = nn.initializers.lecun_normal()


class Fusion(nn.Module):
    """The paper's feature enhancer: cross-attention in both directions, a layer norm and an MLP.

    Attributes:
        dtype: The compute dtype.
    """

    dtype: DType = jnp.float32

    @nn.compact
    def __call__(self, face: Array, body: Array) -> Array:
        """Merge the tokens `face` and `body`, each [B, H, W, C], into [B, H, W, C]."""
        _, height, width, channels = face.shape
        # Relative position embeddings, one for each vertical and each horizontal offset.
        position_init = nn.initializers.normal(channels**-0.5)
        row_embeddings = self.param("rows", position_init, (2 * height - 1, channels), jnp.float32)
        column_embeddings = self.param(
            "columns", position_init, (2 * width - 1, channels), jnp.float32
        )
        tokens_by_view = {"face": face, "body": body}

        def project_view(view: str, projection: str) -> Array:
            layer = Dense(
                channels,
                use_bias=False,
                dtype=self.dtype,
                kernel_init=_FUSION_INIT,
                name=f"{view}_{projection}",
            )
            return layer(tokens_by_view[view])

        def cross_attend(query_view: str, key_view: str) -> Array:
            q = project_view(query_view, "q")
            k, v = project_view(key_view, "k"), project_view(key_view, "v")
            row_logits, column_logits = ops.compute_position_logits(
                q, row_embeddings, column_embeddings, self.dtype
            )
            record_attention_weights(
                self,
                lambda: compute_grid_attention_weights(q, k, row_logits, column_logits),
                name=f"{query_view}_map",
            )
            return ops.attend_on_grid(q, k, v, row_logits, column_logits, self.dtype)

        x = jnp.concatenate([cross_attend("face", "body"), cross_attend("body", "face")], -1)
        x = LayerNorm(axis_count=3, name="norm")(x)
        return Mlp(4 * channels, channels, self.dtype, _FUSION_INIT, name="mlp")(x)


class MiVOLO(VOLO):
    """VOLO with two input views, a face and a body. It has the same attributes as `VOLO`."""

    def setup(self) -> None:
        """Add the body stem and the fusion to VOLO's submodules."""
        super().setup()
        self.body_stem = self._make_stem()
        fusion_class = nn.remat(Fusion) if self.remat else Fusion
        self.fusion = fusion_class(self.dtype)

    def __call__(self, faces: Array, bodies: Array, *, train: bool = False) -> Output:  # type: ignore[override]
        """Run the forward pass.

        Args:
            faces: [B, image_size, image_size, 3], as uint8 pixels or float z-scores. A black image
                marks an absent view.
            bodies: The body crops, in the same format.
            train: Whether to run in training mode: see `VOLO.__call__`.

        Returns:
            The logits, and the normalized class token as the embedding.
        """
        face = self.tokens("face", faces, train)
        body = self.tokens("body", bodies, train)
        return self.from_tokens(face, body, train)

    @nn.nowrap
    def tokens(self, view: str, images: Array, train: bool = False) -> Array:
        """Apply one view's stem. Calling the stems separately lets a caller skip absent crops.

        Args:
            view: "face" or "body".
            images: [B, H, W, 3], as uint8 pixels or float z-scores.
            train: Whether to run in training mode.

        Returns:
            Tokens [B, H/8, W/8, C], for `from_tokens`.
        """
        stem = self.stem if view == "face" else self.body_stem
        return stem(images, train)

    @nn.nowrap
    def from_tokens(self, face: Array, body: Array, train: bool = False) -> Output:
        """Apply the fusion and the trunk to `face` and `body`, two results of `tokens`.

        `train` and the result are as in `__call__`.
        """
        return self._apply_trunk(self.fusion(face, body), train)
