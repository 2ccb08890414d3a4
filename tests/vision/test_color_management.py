"""Still images are converted to sRGB as their metadata declares; sRGB images are unchanged.

Most tests encode `SRGB_IMAGE` in another colour space, and expect `read_image` to restore it.
"""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from mivolo_jax.errors import UserError
from mivolo_jax.vision import color_spaces, rgb_conversion
from mivolo_jax.vision.images import read_image
from tests.support import colors
from tests.support.colors import compute_mean_error

SRGB_IMAGE = colors.make_color_patches()
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
WIDE_GAMUT_PROFILE = colors.build_rgb_profile(colors.TO_BT2020, gamma=1.75)
WIDE_GAMUT_IMAGE = colors.encode_gamma(SRGB_IMAGE, colors.TO_BT2020, gamma=1.75)
EXIF_SRGB, EXIF_UNCALIBRATED = 1, 0xFFFF  # values of the ColorSpace tag
SAVE_OPTIONS = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "HEIF": {"quality": -1, "chroma": 444},
}


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    options |= SAVE_OPTIONS.get(image_format, {})
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_png(image, **chunks):
    metadata = PngImagePlugin.PngInfo()
    for chunk_type, data in chunks.items():
        metadata.add(chunk_type.encode(), data)
    return encode_image(image, "PNG", pnginfo=metadata)


def encode_with_cicp(image, image_format, primaries, transfer):
    """Return a file that declares the ITU-T H.273 code points `primaries` and `transfer`."""
    if image_format == "PNG":
        return encode_png(image, cICP=bytes([primaries, transfer, 0, 1]))
    if image_format == "JPEG":
        profile = colors.build_rgb_profile(colors.TO_BT2020, gamma=2.2, cicp=(primaries, transfer))
        return encode_image(image, "JPEG", icc_profile=profile)
    data = bytearray(encode_image(image, image_format))
    struct.pack_into(">HH", data, data.index(b"nclx") + 4, primaries, transfer)
    return bytes(data)


def open_with_pillow(data):
    is_heic = data[4:11] == b"ftyphei"
    open_file = pillow_heif.HeifImageFile if is_heic else Image.open
    return open_file(io.BytesIO(data))


def read_from_bytes_and_from_pillow(data):
    """Assert that `data` and its Pillow image, read twice, give equal pixels, and return them."""
    pixels = read_image(data)
    image = open_with_pillow(data)
    for _ in range(2):
        np.testing.assert_array_equal(read_image(image), pixels)
    return pixels


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_rgb_profile_is_applied(image_format):
    assert compute_mean_error(np.asarray(WIDE_GAMUT_IMAGE), SRGB_IMAGE) > 10
    data = encode_image(WIDE_GAMUT_IMAGE, image_format, icc_profile=WIDE_GAMUT_PROFILE)
    assert compute_mean_error(read_from_bytes_and_from_pillow(data), SRGB_IMAGE) < 2


def test_profile_in_several_jpeg_segments_is_applied():
    padded_profile = WIDE_GAMUT_PROFILE + bytes(100_000)  # a JPEG segment holds at most 64 KiB
    data = encode_image(WIDE_GAMUT_IMAGE, "JPEG", icc_profile=padded_profile)
    assert compute_mean_error(read_image(data), SRGB_IMAGE) < 1.5


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_profile_is_combined_with_palette_transparency_and_rotation(monkeypatch, mode):
    monkeypatch.setattr(rgb_conversion, "_STRIP_PIXEL_COUNT", 500)  # forces several strips
    expected = SRGB_IMAGE.copy()
    expected[:16, :16] = 255
    rgba_pixels = np.array(WIDE_GAMUT_IMAGE.convert("RGBA"))
    rgba_pixels[:16, :16, 3] = 0
    image, options = Image.fromarray(rgba_pixels), {}
    if mode == "P":
        image = WIDE_GAMUT_IMAGE.quantize(12)
        options["transparency"] = image.getpixel((0, 0))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise
    data = encode_image(image, "PNG", icc_profile=WIDE_GAMUT_PROFILE, exif=exif, **options)
    assert compute_mean_error(read_image(data), np.rot90(expected, -1)) < 1


@pytest.mark.parametrize(("image_format", "mode"), [("JPEG", "L"), ("TIFF", "L"), ("PNG", "LA")])
def test_grey_profile_is_applied(image_format, mode):
    expected = SRGB_IMAGE[..., [1, 1, 1]]
    image = colors.encode_gamma(expected, np.eye(3), 1.5).convert(mode)
    data = encode_image(image, image_format, icc_profile=colors.build_grey_profile(1.5))
    assert compute_mean_error(read_from_bytes_and_from_pillow(data), expected) < 1


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_cmyk_profile_is_applied(image_format):
    image = Image.new("CMYK", (16, 16), (200, 0, 0, 128))
    data = encode_image(image, image_format, icc_profile=colors.build_cmyk_profile())
    expected = np.full((16, 16, 3), 118)  # the sRGB value of L* = 49.8
    assert compute_mean_error(read_from_bytes_and_from_pillow(data), expected) < 1.5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(
    "profile",
    [None, SRGB_PROFILE, WIDE_GAMUT_PROFILE[:150], b"not a profile", colors.build_cmyk_profile()],
    ids=["untagged", "srgb", "truncated", "invalid", "cmyk profile in rgb image"],
)
def test_pixels_are_exact_without_applicable_profile(image_format, profile):
    data = encode_image(
        Image.fromarray(colors.read_example_image()), image_format, icc_profile=profile
    )
    np.testing.assert_array_equal(read_image(data), open_with_pillow(data))


def test_pixels_are_exact_with_vendor_srgb_metadata(sample_directory):
    for name in ("pil_sample_rgb.jpg", "hopper.png"):  # an ICC profile; gAMA and cHRM chunks
        with Image.open(sample_directory / "data/formats/pillow" / name) as image:
            np.testing.assert_array_equal(read_image(image.filename), image)


@pytest.mark.parametrize("image_format", ["PNG", "AVIF", "HEIF", "JPEG"])
@pytest.mark.parametrize("transfer", [colors.PQ, colors.HLG])
def test_hdr_image_is_tone_mapped(image_format, transfer):
    image = colors.to_pillow(colors.encode_cicp(SRGB_IMAGE, colors.BT2020, transfer))
    data = encode_with_cicp(image, image_format, colors.BT2020, transfer)
    assert compute_mean_error(np.asarray(image), SRGB_IMAGE) > 10
    # Linearization amplifies the rounding errors of 8-bit YUV.
    assert compute_mean_error(read_from_bytes_and_from_pillow(data), SRGB_IMAGE) < 4


@pytest.mark.parametrize("image_format", ["PNG", "AVIF", "HEIF"])
def test_display_p3_code_points_are_applied(image_format):
    image = colors.to_pillow(colors.encode_cicp(SRGB_IMAGE, colors.DISPLAY_P3, colors.SRGB_CURVE))
    data = encode_with_cicp(image, image_format, colors.DISPLAY_P3, colors.SRGB_CURVE)
    assert compute_mean_error(np.asarray(image), SRGB_IMAGE) > 5
    assert compute_mean_error(read_image(data), SRGB_IMAGE) < 1.5


def test_unsupported_transfer_function_is_rejected():
    data = encode_with_cicp(WIDE_GAMUT_IMAGE, "PNG", colors.BT709, colors.LOGARITHMIC)
    with pytest.raises(UserError, match=r"log\.png.*transfer 9.*Export the file as sRGB"):
        read_image(data, "log.png")


def test_png_gamma_and_chromaticities_are_applied_unless_srgb_is_declared():
    # The values of the wide-gamut image, BT.2020 and 1 / 1.75, multiplied by 100,000.
    chromaticities = (31270, 32900, 70800, 29200, 17000, 79700, 13100, 4600)
    chunks = {"gAMA": struct.pack(">I", 57143), "cHRM": struct.pack(">8I", *chromaticities)}
    assert compute_mean_error(read_image(encode_png(WIDE_GAMUT_IMAGE, **chunks)), SRGB_IMAGE) < 1
    actual = read_image(encode_png(WIDE_GAMUT_IMAGE, sRGB=b"\0", **chunks))
    np.testing.assert_array_equal(actual, WIDE_GAMUT_IMAGE)


@pytest.mark.parametrize(
    ("exif_color_space", "is_converted"), [(EXIF_UNCALIBRATED, True), (EXIF_SRGB, False)]
)
def test_camera_adobe_rgb_tag_is_applied(exif_color_space, is_converted):
    image = colors.encode_gamma(SRGB_IMAGE, colors.TO_ADOBE_RGB, gamma=2.2)
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: exif_color_space,
        ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"},  # Adobe RGB
    }
    actual = read_from_bytes_and_from_pillow(encode_image(image, "JPEG", exif=exif))
    assert compute_mean_error(actual, SRGB_IMAGE if is_converted else np.asarray(image)) < 1.5


def test_srgb_conversion_is_identity():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8)
    np.testing.assert_array_equal(color_spaces.convert_to_srgb(pixels, color_spaces.SRGB), pixels)


@pytest.mark.parametrize("transfer", [colors.PQ, colors.HLG])
def test_tone_curve_is_monotonic_and_retains_highlight_detail(transfer):
    nits = np.array([0, 5, 50, 100, 203, 400, 1000])
    grey_pixels = np.repeat(nits[None, :, None] / 203, 3, -1)  # 203 nits is the reference white
    signal = colors.encode_linear_light(grey_pixels, transfer)
    color_space = color_spaces.parse_cicp(colors.BT2020, transfer)
    levels = color_spaces.convert_to_srgb((65535 * signal).astype(np.uint16), color_space)[0]
    assert np.ptp(levels, axis=1).max() == 0  # grey remains grey
    assert levels[:, 0].tolist() == pytest.approx([0, 43, 136, 186, 231, 245, 251], abs=1)
