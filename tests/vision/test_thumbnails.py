"""A thumbnail or preview is never returned in place of a file's full image."""

import io
import struct

import pytest
from PIL import ExifTags, Image

from mivolo_jax.errors import UnreadableImage
from mivolo_jax.vision.images import ImageHeader, read_animation, read_header, read_image

TAG = ExifTags.Base
# NewSubfileType=1 and SubfileType=2 mark a thumbnail. SubIFDs is the offset of further images.
THUMBNAIL = Image.new("RGB", (16, 12), "red")
FULL_IMAGE = Image.new("RGB", (64, 48), "blue")


def encode_tiff(tags, **options):
    """Return a TIFF file of `THUMBNAIL` with the additional `tags`."""
    buffer = io.BytesIO()
    THUMBNAIL.save(buffer, "TIFF", tiffinfo=tags, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("big_tiff", [False, True])
@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({TAG.NewSubfileType: 1, TAG.DNGVersion: b"\1\4\0\0"}, r"raw file \(DNG\)"),
        ({TAG.NewSubfileType: 1, TAG.SubIFDs: 8}, "thumbnail"),
        ({TAG.SubfileType: 2, TAG.SubIFDs: 8}, "thumbnail"),
    ],
)
def test_tiff_based_raw_file_is_rejected(tags, cause, big_tiff):
    data = encode_tiff(tags, big_tiff=big_tiff)
    for source in (data, Image.open(io.BytesIO(data))):
        with pytest.raises(UnreadableImage, match=rf"a\.tif.*{cause}.*Export the full image"):
            read_image(source, "a.tif")


def test_tiff_with_raw_sensor_data_is_rejected():
    # The TIFF entry of tag 262, PhotometricInterpretation: 2 is RGB, and 32803 is sensor data.
    rgb_entry, sensor_data_entry = (struct.pack("<HHIH", 262, 3, 1, value) for value in (2, 32803))
    with pytest.raises(UnreadableImage, match="raw sensor data"):
        read_image(encode_tiff({}).replace(rgb_entry, sensor_data_entry))


@pytest.mark.parametrize(
    ("prefix", "format_name"),
    [
        (b"II*\0\x10\0\0\0CR\2\0", "CR2"),
        (b"\0\0\0\x18ftypcrx ", "CR3"),
        (b"FUJIFILMCCD-RAW 0201", "RAF"),
        (b"IIRO\x08\0\0\0", "ORF"),
        (b"IIU\0\x18\0\0\0", "RW2"),
    ],
)
def test_raw_format_is_named_in_error(prefix, format_name):
    with pytest.raises(UnreadableImage, match=rf"camera raw file \({format_name}\)"):
        read_image(prefix + bytes(100))


@pytest.mark.parametrize("is_thumbnail_first", [False, True])
def test_thumbnail_page_of_tiff_is_skipped(tmp_path, is_thumbnail_first):
    thumbnail, full_image = THUMBNAIL.copy(), FULL_IMAGE.copy()
    thumbnail.encoderinfo = {"tiffinfo": {TAG.NewSubfileType: 1}}
    pages = [thumbnail, full_image] if is_thumbnail_first else [full_image, thumbnail]
    path = tmp_path / "a.tif"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    assert read_image(path).shape == (48, 64, 3)
    assert read_header(path) == ImageHeader(48 * 64, frame_count=1, is_animated=False)
    if is_thumbnail_first:
        with Image.open(path) as image, pytest.raises(UnreadableImage, match=r"image\.seek"):
            read_image(image)


def test_pyramid_tiff_with_full_image_first_is_read():
    assert read_image(encode_tiff({TAG.NewSubfileType: 0, TAG.SubIFDs: 8})).shape == (12, 16, 3)


def test_preview_of_animated_png_is_skipped(tmp_path):
    preview, *frames = (Image.new("L", (8, 8), level) for level in (10, 100, 200))
    preview.save(tmp_path / "a.png", save_all=True, append_images=frames, default_image=True)
    assert [image.mean() for image, _ in read_animation(tmp_path / "a.png")] == [100, 200]
    assert read_image(tmp_path / "a.png", frame=0).mean() == 100
