"""Converting a Pillow image to sRGB in the same way as mivolo_jax's image reader."""

import io

import numpy as np
from PIL import Image, ImageCms, ImageOps

# An ICC profile is skipped if it changes no pixel value by more than this many 8-bit levels. The
# sRGB profiles of different vendors differ only by such rounding.
_SRGB_TOLERANCE_LEVELS = 2


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Convert the 8-bit `image` to sRGB, apply its EXIF orientation, and composite it on white."""
    image = ImageOps.exif_transpose(image)
    rgb_image = _apply_icc_profile(image) or image.convert("RGBA").convert("RGB")
    if not image.has_transparency_data:
        return rgb_image
    rgb_image.putalpha(image.convert("RGBA").getchannel("A"))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgb_image).convert("RGB")


def _apply_icc_profile(image: Image.Image) -> Image.Image | None:
    """Return `image` in sRGB, or None if its profile is missing, unusable or equivalent to sRGB."""
    profile = image.info.get("icc_profile")
    if not profile:
        return None
    mode = {"CMYK": "CMYK", "P": "RGB", "PA": "RGB"}.get(image.mode, Image.getmodebase(image.mode))
    try:
        srgb_profile = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb_profile, mode, "RGB")
    except ImageCms.PyCMSError:  # image viewers also ignore an invalid profile
        return None
    # Measure the effect of the transform on every grey level and on a 6 x 6 x 6 grid of colors.
    greys = np.arange(256).repeat(3).reshape(-1, 3)
    colors = 40 * (1 + np.indices((6, 6, 6)).reshape(3, -1).T)
    test_image = Image.fromarray(np.vstack([greys, colors])[None].astype(np.uint8)).convert(mode)
    transformed_pixels = np.asarray(transform.apply(test_image), int)
    differences = transformed_pixels - np.asarray(test_image.convert("RGB"))
    if mode != "CMYK" and np.abs(differences).max() <= _SRGB_TOLERANCE_LEVELS:
        return None
    return transform.apply(image.convert(mode))
