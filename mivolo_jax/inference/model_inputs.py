"""Validating and converting the arrays that a `Model` is called with.

A view is one image input of the model, such as "face" or "body"; `Spec.views` lists them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mivolo_jax.errors import UserError
from mivolo_jax.models import ops
from mivolo_jax.models.precision import get_accumulation_dtype
from mivolo_jax.spec import Preprocessing, Spec
from mivolo_jax.vision.images import check_not_path, reorder_channels

_VIEW_BY_KEYWORD = {"faces": "face", "bodies": "body"}


def bind_views(
    spec: Spec,
    positional_batches: Sequence[Any],
    named_batches: dict[str, Any],
    convert_batch: Callable[[Any, str], Any],
) -> list[Any]:
    """Match the arguments of a call to `spec.views`, and validate their shapes.

    Args:
        spec: The model's spec.
        positional_batches: Batches of crops, or None, in the order of `spec.views`.
        named_batches: Batches of crops by view name, or by "faces", "bodies" or "images" (the first
            view).
        convert_batch: Takes a batch and its name for error messages, and returns an array
            [n, height, width, 3].

    Returns:
        An array [n, size, size, 3], or None, for each of `spec.views`.
    """
    view_count = len(spec.views)
    if all(crops is None for crops in positional_batches[view_count:]):
        positional_batches = positional_batches[:view_count]
    argument_count = len(positional_batches) + len(named_batches)
    view_by_keyword = _VIEW_BY_KEYWORD | {"images": spec.views[0]}
    argument_by_view = dict(zip(spec.views, positional_batches, strict=False))
    argument_by_view |= {
        view_by_keyword.get(keyword, keyword): crops for keyword, crops in named_batches.items()
    }
    has_extra_or_duplicate_argument = len(argument_by_view) < argument_count
    has_unknown_keyword = not set(argument_by_view) <= set(spec.views)
    if has_extra_or_duplicate_argument or has_unknown_keyword:
        raise UserError(
            f"This model takes one batch of crops for each of its views ({', '.join(spec.views)}), "
            f"but got {len(positional_batches)} positional arguments and the keywords "
            f"{list(named_batches)}."
        )

    batches = {
        view: convert_batch(crops, f"The {view} crops")
        for view, crops in argument_by_view.items()
        if crops is not None
    }
    if not batches:
        raise UserError(
            f"Every view is None. Pass crops for at least one of: {', '.join(spec.views)}."
        )
    size = spec.preprocessing.size
    for view, crops in batches.items():
        if crops.shape[1:3] != (size, size):
            raise UserError(
                f"The {view} crops are {crops.shape[1]}x{crops.shape[2]}, but this model takes "
                f"{size}x{size}. Estimator.from_crops takes crops of any size."
            )
    lengths = {view: len(crops) for view, crops in batches.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(
            f"The views have different lengths: {lengths}. Use a black image for a missing crop."
        )
    return [batches.get(view) for view in spec.views]


def normalize_pixels(
    pixels: Any,
    argument_name: str,
    *,
    preprocessing: Preprocessing,
    dtype: Any,
    pixel_range: tuple[float, float] | None,
    channels: str,
) -> jax.Array:
    """Convert a batch to a form that the Flax module takes. This is differentiable.

    Args:
        pixels: uint8 or floats [n, height, width, 3].
        argument_name: The batch's name in error messages.
        preprocessing: Provides the mean and the standard deviation of each channel.
        dtype: The model's compute dtype.
        pixel_range: For floats, the values of black and of white.
        channels: The channel order of `pixels`, "rgb" or "bgr".

    Returns:
        RGB [n, height, width, 3]: uint8 for uint8 `pixels`, which the module normalizes itself,
        and otherwise normalized floats.
    """
    check_not_path(pixels, argument_name)
    if not hasattr(pixels, "dtype"):
        pixels = np.asarray(pixels)
    if pixels.ndim != 4 or pixels.shape[-1] != 3:
        raise UserError(
            f"{argument_name} must be RGB [n, height, width, 3], not {list(pixels.shape)}."
        )
    pixels = reorder_channels(pixels, channels)
    if pixels.dtype == np.uint8:
        return pixels
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise UserError(f"{argument_name} must be uint8 or floats, not {pixels.dtype}.")
    if pixel_range is None:
        raise UserError(
            f"{argument_name} have dtype {pixels.dtype}, so pixel_range is required. Pass "
            "pixel_range=(min, max), for example (0, 1)."
        )
    black_value, white_value = pixel_range
    pixels = jnp.asarray(pixels).astype(get_accumulation_dtype(dtype))
    pixels_0_to_255 = (pixels - black_value) * (255 / (white_value - black_value))
    return ops.compute_z_scores(pixels_0_to_255, preprocessing.mean, preprocessing.std)


def fill_missing_views(inputs: list[Any]) -> list[Any]:
    """Replace each None in `inputs` with a batch of black uint8 images."""
    template = next(crops for crops in inputs if crops is not None)
    return [jnp.zeros_like(template, jnp.uint8) if crops is None else crops for crops in inputs]
