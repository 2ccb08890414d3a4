"""`decode_srgb_jpeg`, the fast path for JPEG files, gives the same pixels and errors as Pillow."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from mivolo_jax.errors import UnreadableImage
from mivolo_jax.vision.images import ImageHeader, read_header, read_image
from mivolo_jax.vision.jpeg import decode_srgb_jpeg
from tests.support.random_images import make_random_image


def encode_jpeg(height=40, width=56, mode="RGB", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(make_random_image("jpeg", height, width)).convert(mode)
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def decode_with_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    mode=st.sampled_from(["RGB", "L"]),
    subsampling=st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
    progressive=st.booleans(),
    restart_marker_blocks=st.sampled_from([0, 3]),
    orientation=st.integers(0, 9),  # 0 and 9 are invalid values
)
def test_fast_decoder_gives_same_pixels_as_pillow(orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_jpeg(exif=exif, **options)
    actual = decode_srgb_jpeg(io.BytesIO(data))
    np.testing.assert_array_equal(actual, decode_with_pillow(data), strict=True)
    assert actual.flags.c_contiguous


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keep_rgb": True},
        {"xmp": b'<rdf:Description tiff:Orientation="6"/>'},
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
    ],
    ids=["untagged", "rgb", "xmp", "srgb"],
)
def test_ordinary_jpeg_is_not_opened_with_pillow(monkeypatch, options):
    data = encode_jpeg(**options) + b"trailing data, such as the video of a motion photo"
    expected = decode_with_pillow(data)
    monkeypatch.delattr(Image, "open")
    np.testing.assert_array_equal(read_image(data), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_rejected_at_any_length(capfd, progressive):
    data = encode_jpeg(progressive=progressive)
    for length in range(0, len(data) - 8, 7):
        with pytest.raises(UnreadableImage, match=r"a\.tar/b\.jpg"):
            read_image(data[:length], "a.tar/b.jpg")
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow warns about corrupt EXIF data
@pytest.mark.parametrize("progressive", [False, True])
def test_corrupt_jpeg_gives_same_result_as_pillow_and_prints_nothing(capfd, progressive):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    valid_data = encode_jpeg(progressive=progressive, exif=exif)
    rng = np.random.default_rng(0)
    for _ in range(400):
        data = bytearray(valid_data)
        data[rng.integers(len(data))] = rng.choice([0, 255, rng.integers(256)])
        try:
            expected = read_image(Image.open(io.BytesIO(data)))
        except (OSError, UnreadableImage):
            with pytest.raises(UnreadableImage):
                read_image(data)
        else:
            np.testing.assert_array_equal(read_image(data), expected)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
def test_header_and_pixels_are_read_from_buffer(buffer_type):
    data = buffer_type(encode_jpeg(40, 56))
    assert read_header(data, "a.tar/b.jpg") == ImageHeader(
        40 * 56, frame_count=1, is_animated=False
    )
    assert read_image(data).shape == (40, 56, 3)
    with pytest.raises(UnreadableImage, match=r"b\.jpg has no frame 1"):
        read_image(data, "b.jpg", frame=1)
