"""Video frames are converted as their colour tags, display matrix and crop declare."""

import gc
import struct

import av
import numpy as np
import pytest

from mivolo_jax.errors import UserError
from mivolo_jax.vision.video import Frame, open_video_writer, read_frames
from tests.support import colors
from tests.support.colors import BT709, BT2020, compute_mean_error

SRGB_IMAGE = colors.make_color_patches()
BT601 = 6  # like BT709 and BT2020, a code point of ITU-T H.273
LIMITED_RANGE, FULL_RANGE = 1, 2  # values of FFmpeg's `color_range`
LUMA_WEIGHTS = {
    BT601: np.array([0.299, 0.587, 0.114]),
    BT709: np.array([0.2126, 0.7152, 0.0722]),
    BT2020: colors.BT2020_LUMA_WEIGHTS,
}


def encode_yuv(signal, matrix, is_full_range, bit_depth):
    """Return the planes [3, height, width] of the RGB `signal`, whose range is 0 to 1."""
    weights = LUMA_WEIGHTS[matrix]
    luma = signal @ weights
    blue, red = ((signal[..., index] - luma) / (2 - 2 * weights[index]) for index in (2, 0))
    black_level, luma_range, chroma_range = (0, 255, 255) if is_full_range else (16, 219, 224)
    planes = [black_level + luma_range * luma, 128 + chroma_range * blue, 128 + chroma_range * red]
    dtype = np.uint8 if bit_depth == 8 else np.uint16
    return np.rint(np.stack(planes) * 2 ** (bit_depth - 8)).astype(dtype)


def write_tagged_video(path, signal, matrix, primaries, transfer, is_full_range=False, bit_depth=8):
    """Write the RGB `signal` as one lossless 4:2:0 frame with these colour tags. Return `path`."""
    pixel_format = "yuv420p" if bit_depth == 8 else "yuv420p10le"
    luma, *chroma = encode_yuv(signal, matrix, is_full_range, bit_depth)
    frame = av.VideoFrame(*luma.shape[::-1], pixel_format)
    subsampled_chroma = [values[::2, ::2] for values in chroma]
    for plane, values in zip(frame.planes, [luma, *subsampled_chroma], strict=True):
        rows = np.frombuffer(plane, values.dtype).reshape(plane.height, -1)
        rows[:, : plane.width] = values
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, pixel_format
        for target in (codec, frame):
            target.colorspace = matrix
            target.color_range = FULL_RANGE if is_full_range else LIMITED_RANGE
            target.color_primaries, target.color_trc = primaries, transfer
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def read_first_frame(path):
    return next(read_frames(str(path))).image


def assert_patches_match(actual, expected, tolerance):
    """Compare the centres of the patches, which chroma interpolation does not affect."""
    assert actual.shape == expected.shape
    assert compute_mean_error(actual[8::16, 8::16], expected[8::16, 8::16]) < tolerance


@pytest.mark.parametrize("bit_depth", [8, 10])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix", [BT601, BT709, BT2020])
def test_yuv_matrix_and_range_are_applied(tmp_path, matrix, is_full_range, bit_depth):
    path = write_tagged_video(
        tmp_path / "a.mp4", SRGB_IMAGE / 255, matrix, BT709, BT709, is_full_range, bit_depth
    )
    assert_patches_match(read_first_frame(path), SRGB_IMAGE, tolerance=2)


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
@pytest.mark.parametrize(
    ("primaries", "transfer"),
    [(BT2020, colors.PQ), (BT2020, colors.HLG), (BT2020, BT709), (colors.DISPLAY_P3, BT709)],
)
def test_hdr_and_wide_gamut_become_srgb(tmp_path, primaries, transfer, suffix, is_full_range):
    signal = colors.encode_cicp(SRGB_IMAGE, primaries, transfer)
    path = write_tagged_video(
        tmp_path / f"a{suffix}", signal, BT2020, primaries, transfer, is_full_range, bit_depth=10
    )
    assert_patches_match(read_first_frame(path), SRGB_IMAGE, tolerance=1.5)


def test_unsupported_transfer_function_is_rejected(tmp_path):
    path = write_tagged_video(
        tmp_path / "a.mp4", SRGB_IMAGE / 255, BT709, BT709, colors.LOGARITHMIC
    )
    with pytest.raises(UserError, match=r"a\.mp4.*transfer 9"):
        read_first_frame(path)


def test_annotated_video_is_tagged_with_the_matrix_that_encoded_it(tmp_path):
    with open_video_writer(tmp_path / "a.mp4") as write_frame:
        write_frame(Frame(SRGB_IMAGE, 0))
    with av.open(str(tmp_path / "a.mp4")) as container:
        frame = next(container.decode(video=0))
    tags = (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range)
    assert tags == (BT709, BT709, BT709, LIMITED_RANGE)
    expected_luma = encode_yuv(SRGB_IMAGE / 255, BT709, is_full_range=False, bit_depth=8)[0]
    assert_patches_match(frame.to_ndarray()[: frame.height], expected_luma, tolerance=1.5)
    assert_patches_match(read_first_frame(tmp_path / "a.mp4"), SRGB_IMAGE, tolerance=3)


def write_video_with_display_matrix(path, a, b, c, d):
    """Write a video with the matrix of `parse_display_matrix`. Return its untransformed frame."""
    write_tagged_video(path, SRGB_IMAGE / 255, BT709, BT709, BT709)
    stored_frame = read_first_frame(path)
    data = bytearray(path.read_bytes())
    fixed_point = [round(value * 2**16) for value in (a, b, c, d)]
    matrix_offset = data.index(b"tkhd") + 44  # in the MP4 track header
    struct.pack_into(">2i4x2i", data, matrix_offset, *fixed_point)
    path.write_bytes(data)
    return stored_frame


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
def test_display_matrix_maps_every_pixel(tmp_path, is_transposed, x_sign, y_sign):
    a, b, c, d = (0, y_sign, x_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    stored_frame = write_video_with_display_matrix(tmp_path / "a.mp4", a, b, c, d)
    y, x = np.indices(stored_frame.shape[:2])
    columns, rows = a * x + c * y, b * x + d * y
    actual = read_first_frame(tmp_path / "a.mp4")
    assert actual.size == stored_frame.size
    np.testing.assert_array_equal(actual[rows - rows.min(), columns - columns.min()], stored_frame)


def test_oblique_display_matrix_is_rejected(tmp_path):
    write_video_with_display_matrix(tmp_path / "a.mp4", 0.866, 0.5, -0.5, 0.866)
    with pytest.raises(UserError, match=r"a\.mp4.*30 degrees"):
        read_first_frame(tmp_path / "a.mp4")


def test_container_crop_is_applied(tmp_path):
    path = write_tagged_video(tmp_path / "a.mp4", SRGB_IMAGE / 255, BT709, BT709, BT709)
    uncropped_frame = read_first_frame(path)
    data = bytearray(path.read_bytes())
    # An MP4 crop ("clean aperture") of 40 x 32 pixels, 4 pixels to the right of the centre.
    crop_box = struct.pack(">I4s8i", 40, b"clap", 40, 1, 32, 1, 4, 1, 0, 1)
    movie_offset = data.rindex(b"moov")
    insertion_offset = data.index(b"avcC", movie_offset) - 4
    # Add the size of the new MP4 box to that of each box that encloses it.
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        size_offset = data.index(box_type, movie_offset) - 4
        (size,) = struct.unpack_from(">I", data, size_offset)
        struct.pack_into(">I", data, size_offset, size + len(crop_box))
    path.write_bytes(data[:insertion_offset] + crop_box + data[insertion_offset:])
    np.testing.assert_array_equal(read_first_frame(path), uncropped_frame[8:40, 16:56])


def test_transparent_video_pixels_become_white(tmp_path):
    pixels = np.dstack([SRGB_IMAGE, np.full(SRGB_IMAGE.shape[:2], 255, np.uint8)])
    pixels[:16, :, 3] = 0
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", 10)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 64, 48, "rgba"
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")), *stream.encode()]
        )
    actual = read_first_frame(tmp_path / "a.mov")
    assert actual[:16].min() == 255
    np.testing.assert_array_equal(actual[16:], SRGB_IMAGE[16:])


def test_converted_frames_are_freed_without_garbage_collection(tmp_path):
    def count_frames():
        return sum(type(item) is av.VideoFrame for item in gc.get_objects())

    with open_video_writer(tmp_path / "a.mp4") as write_frame:
        for seconds in range(30):
            write_frame(Frame(SRGB_IMAGE, seconds))
    gc.disable()
    try:
        initial_count = count_frames()
        assert len(list(read_frames(str(tmp_path / "a.mp4")))) == 30
        assert count_frames() < initial_count + 5
    finally:
        gc.enable()
