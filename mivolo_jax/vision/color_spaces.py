"""Converts wide-gamut and HDR pixels to sRGB, for both still images and video frames.

PQ and HLG are the two HDR transfer functions of ITU-R BT.2100. CICP (ITU-T H.273) assigns integer
code points to primaries and transfer functions.
"""

import functools
from typing import NamedTuple

import cv2
import numpy as np

# The CIE x and y of the white point and of the red, green and blue primaries.
Chromaticities = tuple[float, ...]

_D65_WHITE = (0.3127, 0.3290)
_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB_CHROMATICITIES: Chromaticities = (*_D65_WHITE, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)

# These tables are keyed by ITU-T H.273 (CICP) code point. As in video players, unspecified and
# standard-definition primaries, and all gamma-like transfer functions, are treated as sRGB.
_CICP_CHROMATICITIES = dict.fromkeys((0, 1, 2, 3, 4, 5, 6, 7, 22), SRGB_CHROMATICITIES) | {
    9: (*_D65_WHITE, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *_P3_PRIMARIES),  # DCI-P3
    12: (*_D65_WHITE, *_P3_PRIMARIES),  # Display P3
}
CICP_HDR_TRANSFERS = {16: "pq", 18: "hlg"}
_CICP_TRANSFERS: dict[int, str | float] = {
    **dict.fromkeys((0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 14, 15), "srgb"),
    8: 1.0,  # linear
    **CICP_HDR_TRANSFERS,
}
_CICP_UNSPECIFIED = 2
_CICP_BT2020 = 9

# Maps CIE XYZ to the LMS cone responses in which Bradford chromatic adaptation is computed.
_BRADFORD_MATRIX = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408; this is 1.0 in linear light
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE_WEIGHTS = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
_TONE_CURVE_KNEE = 0.6  # linear light below this level, which includes skin, is not compressed
# Rows are converted in strips of this size, so that the float32 temporaries fit in the CPU cache.
_STRIP_PIXEL_COUNT = 2**15


class ColorSpace(NamedTuple):
    """An RGB colour space. The default is sRGB.

    Attributes:
        chromaticities: The white point and the primaries.
        transfer: "srgb", "pq", "hlg", or the exponent that converts a value to linear light.
    """

    chromaticities: Chromaticities = SRGB_CHROMATICITIES
    transfer: str | float = "srgb"

    @property
    def is_hdr(self) -> bool:
        """Whether values can exceed the reference white."""
        return self.transfer in CICP_HDR_TRANSFERS.values()


SRGB = ColorSpace()
ADOBE_RGB = ColorSpace((*_D65_WHITE, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256)


def parse_cicp(primaries: int, transfer: int) -> ColorSpace:
    """Return the colour space with the ITU-T H.273 code points `primaries` and `transfer`.

    Raises:
        ValueError: If a code point is unsupported, for example a logarithmic transfer function.
    """
    if primaries == _CICP_UNSPECIFIED and transfer in CICP_HDR_TRANSFERS:
        primaries = _CICP_BT2020  # BT.2100 defines PQ and HLG with these primaries only
    if primaries not in _CICP_CHROMATICITIES or transfer not in _CICP_TRANSFERS:
        raise ValueError(
            f"the colour space (H.273 primaries {primaries}, transfer {transfer}) is not "
            "supported. Export the file as sRGB or BT.709"
        )
    return ColorSpace(_CICP_CHROMATICITIES[primaries], _CICP_TRANSFERS[transfer])


def convert_to_srgb(pixels: np.ndarray, color_space: ColorSpace) -> np.ndarray:
    """Convert an image to sRGB. HDR is tone-mapped, and colours outside the gamut are clipped.

    Args:
        pixels: Full-range RGB uint8 or uint16 [height, width, 3].
        color_space: The colour space of `pixels`.

    Returns:
        RGB uint8 [height, width, 3].
    """
    linear_table = _build_linear_table(color_space.transfer, np.iinfo(pixels.dtype).max)
    gamut_matrix = _compute_gamut_matrix(color_space.chromaticities)
    srgb_table = _build_srgb_table()
    output = np.empty(pixels.shape, np.uint8)
    strip_height = max(_STRIP_PIXEL_COUNT // pixels.shape[1], 1)
    for top in range(0, len(pixels), strip_height):
        rows = slice(top, top + strip_height)
        linear = cv2.LUT(pixels[rows], linear_table)
        if color_space.transfer == "hlg":
            linear = _apply_hlg_system_gamma(linear)
        linear = cv2.transform(linear, gamut_matrix)
        if color_space.is_hdr:
            linear = _compress_highlights(linear)
        indices = (linear.clip(0, 1) * (len(srgb_table) - 1) + 0.5).astype(np.uint16)
        output[rows] = cv2.LUT(indices, srgb_table)
    return output


@functools.lru_cache(16)
def _build_linear_table(transfer: str | float, max_value: int) -> np.ndarray:
    """Return the linear light of each value from 0 to `max_value`.

    For HLG, the light is that of the scene, before `_apply_hlg_system_gamma`.
    """
    signal = np.linspace(0, 1, max_value + 1)
    if transfer == "pq":  # the constants are from the PQ signal-to-light formula in BT.2100
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        linear = ratio ** (8192 / 1305) * _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS
    elif transfer == "hlg":  # the inverse of the HLG light-to-signal formula in BT.2100
        upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, upper_segment)
    elif transfer == "srgb":
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        linear = signal ** float(transfer)
    return linear.astype(np.float32)


@functools.cache
def _build_srgb_table() -> np.ndarray:
    """Return the nearest 8-bit sRGB value to each of 2**16 levels of linear light."""
    thresholds = _build_linear_table("srgb", 2 * 255)[1::2]  # halfway between the 8-bit values
    return np.searchsorted(thresholds, np.linspace(0, 1, 2**16)).astype(np.uint8)


def _compute_cone_matrix(chromaticities: Chromaticities) -> np.ndarray:
    """Return the matrix from linear RGB to Bradford cone responses, relative to those of white."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    responses = _BRADFORD_MATRIX @ np.stack([x, y, 1 - x - y])
    white, primaries = responses[:, 0], responses[:, 1:]
    return primaries * np.linalg.solve(primaries, white) / white[:, None]


@functools.lru_cache(16)
def _compute_gamut_matrix(chromaticities: Chromaticities) -> np.ndarray:
    """Return the matrix from linear RGB with `chromaticities` to linear sRGB."""
    srgb_matrix = _compute_cone_matrix(SRGB_CHROMATICITIES)
    return np.linalg.solve(srgb_matrix, _compute_cone_matrix(chromaticities))


def _scale_pixels(linear: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Multiply `linear` [height, width, 3] by `gain` [height, width], faster than broadcasting."""
    return linear * cv2.merge([gain] * 3)


def _apply_hlg_system_gamma(scene_light: np.ndarray) -> np.ndarray:
    """Return the light that the reference HLG display emits for `scene_light`."""
    luminance = cv2.transform(scene_light, _BT2020_LUMINANCE_WEIGHTS)
    peak_level = _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
    return _scale_pixels(scene_light, peak_level * cv2.pow(luminance, _HLG_SYSTEM_GAMMA - 1))


def _compress_highlights(linear: np.ndarray) -> np.ndarray:
    """Compress levels above `_TONE_CURVE_KNEE` to less than 1, with a Reinhard curve.

    The largest channel determines one gain per pixel, which preserves hue. The curve does not
    depend on the image content, so a face has the same colour in every frame.
    """
    red, green, blue = cv2.split(linear)
    level = np.maximum(np.maximum(red, green), np.maximum(blue, _TONE_CURVE_KNEE))
    excess, headroom = level - _TONE_CURVE_KNEE, 1 - _TONE_CURVE_KNEE
    compressed_level = _TONE_CURVE_KNEE + headroom * excess / (excess + headroom)
    return _scale_pixels(linear, compressed_level / level)
