"""Converts a decoded video frame to the upright sRGB image that a player displays."""

import struct
from typing import Any

import numpy as np
from PIL import Image

from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.vision import color_spaces
from mivolo_jax.vision.color_metadata import find_icc_transform
from mivolo_jax.vision.orientation import UPRIGHT, apply_orientation, parse_display_matrix
from mivolo_jax.vision.rgb_conversion import convert_to_rgb_array

# The margins that the container's metadata crops from each frame: top, bottom, left and right, in
# pixels before the correction of the pixel aspect ratio.
_CROP_MARGINS = struct.Struct("<4I")


class FrameConverter:
    """Converts the frames of the PyAV video `stream`. `path` is used in error messages."""

    def __init__(self, path: str, stream: Any) -> None:
        self._av = import_optional("av", "video")
        self._path = path
        self._pixel_aspect_ratio = stream.sample_aspect_ratio or 1
        packed_margins = stream.codec_context.coded_side_data.get("frame_cropping")
        self._crop_margins = (
            _CROP_MARGINS.unpack(packed_margins) if packed_margins else (0, 0, 0, 0)
        )

    def convert_frame(self, frame: Any) -> np.ndarray:
        """Return the PyAV `frame` as upright RGB uint8 [height, width, 3] with square pixels."""
        try:
            # `frame.side_data` would create a reference cycle, which delays freeing the frame.
            side_data = self._av.sidedata.sidedata.SideDataContainer(frame)
            matrix = side_data.get("DISPLAYMATRIX")
            orientation = UPRIGHT if matrix is None else parse_display_matrix(bytes(matrix))
            icc_profile = bytes(side_data.get("ICC_PROFILE", b""))
            pixels = self._convert_colors(frame, icc_profile)
            return apply_orientation(self._remove_margins(pixels), orientation)
        except (self._av.FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(
                f"{self._path} has a frame that cannot be converted to RGB: {cause}."
            ) from error

    def _remove_margins(self, pixels: np.ndarray) -> np.ndarray:
        top, bottom, left, right = self._crop_margins
        left, right = (round(margin * self._pixel_aspect_ratio) for margin in (left, right))
        height, width = pixels.shape[:2]
        if top + bottom >= height or left + right >= width:
            raise ValueError("the crop margins in the container's metadata cover the whole frame")
        return pixels[top : height - bottom, left : width - right]

    def _convert_colors(self, frame: Any, icc_profile: bytes) -> np.ndarray:
        """Convert `frame` to sRGB. FFmpeg alone would ignore its primaries and transfer curve."""
        output_size = {
            "width": round(frame.width * self._pixel_aspect_ratio),
            "height": frame.height,
        }
        color_space = color_spaces.parse_cicp(frame.color_primaries, frame.color_trc)
        if color_space != color_spaces.SRGB:
            pixels = frame.to_ndarray(format="rgb48le", **output_size)
            return color_spaces.convert_to_srgb(pixels, color_space)
        transform = find_icc_transform(icc_profile, "RGB")
        has_alpha = any(component.is_alpha for component in frame.format.components)
        pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", **output_size)
        if transform or has_alpha:
            return convert_to_rgb_array(Image.fromarray(pixels), transform).copy()
        return pixels
