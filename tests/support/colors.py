"""Encodes sRGB test images in other colour spaces, with matrices from the standards."""

import struct

import numpy as np
from PIL import Image

from tests.support.files import REPOSITORY_ROOT

# From linear sRGB to linear light with other primaries.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_DISPLAY_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_ADOBE_RGB = np.array([[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
TO_D50_XYZ = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.714]])
BT2020_LUMA_WEIGHTS = np.array([0.2627, 0.678, 0.0593])
D50_WHITE = (0.9642, 1, 0.8249)  # in CIE XYZ
# Code points of ITU-T H.273 (CICP): colour primaries, then transfer functions.
BT709, BT2020, DISPLAY_P3 = 1, 9, 12
LOGARITHMIC, SRGB_CURVE, PQ, HLG = 9, 13, 16, 18


def make_color_patches():
    """Return RGB uint8 [48, 64, 3]: random 16 x 16 patches, too dark for tone mapping to alter."""
    patches = np.random.default_rng(0).integers(40, 200, (3, 4, 3), np.uint8)
    return patches.repeat(16, axis=0).repeat(16, axis=1)


def read_example_image():
    """Return the example photograph as RGB uint8 [512, 512, 3]."""
    with Image.open(REPOSITORY_ROOT / "examples/astronaut.jpg") as image:
        return np.asarray(image)


def compute_mean_error(actual, expected):
    """Return the mean absolute difference of two images of equal shape, in 8-bit levels."""
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def decode_srgb(pixels):
    """Return the linear light of the sRGB uint8 `pixels`."""
    signal = pixels / 255
    return np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)


def encode_linear_light(linear, transfer):
    """Return the signal from 0 to 1 for the H.273 `transfer`. For HDR, 1.0 is 203 nits."""
    if transfer == PQ:
        luminance = (linear * 0.0203) ** (1305 / 8192)
        return ((107 + 2413 * luminance) / (128 + 2392 * luminance)) ** (2523 / 32)
    if transfer == HLG:
        display_light = linear * 0.203
        scene_light = display_light / (display_light @ BT2020_LUMA_WEIGHTS + 1e-12)[..., None] ** (
            1 / 6
        )
        logarithm = np.log(np.maximum(12 * scene_light, 1) - 0.28466892)
        return np.where(
            scene_light > 1 / 12, 0.17883277 * logarithm + 0.55991073, (3 * scene_light) ** 0.5
        )
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def encode_cicp(pixels, primaries, transfer):
    """Return the sRGB uint8 `pixels` as a signal from 0 to 1 in an H.273 colour space."""
    matrix = {BT709: np.eye(3), BT2020: TO_BT2020, DISPLAY_P3: TO_DISPLAY_P3}[primaries]
    return encode_linear_light(decode_srgb(pixels) @ matrix.T, transfer)


def encode_gamma(pixels, matrix, gamma):
    """Return the sRGB uint8 `pixels` as a Pillow image with other primaries and a power curve."""
    return to_pillow((decode_srgb(pixels) @ matrix.T) ** (1 / gamma))


def to_pillow(signal):
    """Return the 8-bit Pillow image of `signal`, whose range is 0 to 1."""
    return Image.fromarray(np.rint(255 * signal).astype(np.uint8))


def _pack_fixed_point(values):
    return np.rint(np.multiply(values, 2**16)).astype(">i4").tobytes()


def _pack_gamma_curve(gamma):
    return struct.pack(">4s4xIH2x", b"curv", 1, round(256 * gamma))


def _pack_profile(header_signatures, tags):
    """Return an ICC profile: a 128-byte header, a tag count, 12 bytes per tag, and the tag data.

    Args:
        header_signatures: The device class, colour space and connection space, 4 bytes each.
        tags: The data of each tag, by tag signature.
    """
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + _pack_fixed_point(D50_WHITE)}
    profile = bytearray(132 + 12 * len(tags))
    for index, (signature, data) in enumerate(tags.items()):
        struct.pack_into(">4sII", profile, 132 + 12 * index, signature, len(profile), len(data))
        profile += data
    struct.pack_into(">I4xB3x12s12x4s", profile, 0, len(profile), 2, header_signatures, b"acsp")
    struct.pack_into(">12s48xI", profile, 68, _pack_fixed_point(D50_WHITE), len(tags))
    return bytes(profile)


def build_rgb_profile(matrix, gamma, cicp=None):
    """Return the ICC profile that matches `encode_gamma`. `cicp` is (primaries, transfer)."""
    tags = {b"cicp": struct.pack("4s4x4B", b"cicp", *cicp, 0, 1)} if cicp else {}
    for channel, xyz in zip("rgb", (TO_D50_XYZ @ np.linalg.inv(matrix)).T, strict=True):
        tags[f"{channel}XYZ".encode()] = b"XYZ " + bytes(4) + _pack_fixed_point(xyz)
        tags[f"{channel}TRC".encode()] = _pack_gamma_curve(gamma)
    return _pack_profile(b"mntrRGB XYZ ", tags)


def build_grey_profile(gamma):
    """Return a greyscale ICC profile with the exponent `gamma`."""
    return _pack_profile(b"mntrGRAYXYZ ", {b"kTRC": _pack_gamma_curve(gamma)})


def build_cmyk_profile():
    """Return an ICC profile in which only K matters: lightness falls linearly from 100 to 0."""
    identity_curve = bytes(range(256))
    lab_grid = bytes([255, 128, 128, 0, 128, 128]) * 8  # (white, black) for each C, M and Y
    # An 8-bit lookup table with 4 input channels, 3 output channels and 2 grid points per axis.
    header = struct.pack("4s4x3Bx", b"mft1", 4, 3, 2) + _pack_fixed_point(np.eye(3))
    table = header + 4 * identity_curve + lab_grid + 3 * identity_curve
    return _pack_profile(b"prtrCMYKLab ", {b"A2B0": table})
