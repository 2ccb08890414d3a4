"""Reading and writing video files and animated images."""

import types

import av
import numpy as np
import pytest
from PIL import Image

from mivolo_jax.errors import UserError
from mivolo_jax.vision.video import (
    Frame,
    is_annotated_video,
    is_video,
    open_video_writer,
    read_frames,
)
from tests.support.random_images import make_random_image

CODEC_BY_SUFFIX = {
    ".mp4": "libx264",
    ".mov": "libx264",
    ".mkv": "libx264",
    ".avi": "mjpeg",
    ".MTS": "libx264",
    ".3gp": "libx264",
    ".webm": "libvpx",
    ".mpg": "mpeg2video",
}


def write_test_video(path, audio_seconds=0, pixel_aspect_ratio=None):
    """Write 50 frames at 25 fps. The container index is first, so a truncated copy still opens."""
    options = {"movflags": "+faststart"} if path.suffix in (".mp4", ".mov", ".3gp") else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(CODEC_BY_SUFFIX[path.suffix], 25)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.pix_fmt = "yuvj420p" if path.suffix == ".avi" else "yuv420p"
        if pixel_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = pixel_aspect_ratio
        audio_stream = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for index in range(50):
            frame = av.VideoFrame.from_ndarray(make_random_image(str(index), 48, 64))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            silence = np.zeros((1, 8000 * audio_seconds), np.float32)
            audio_frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            audio_frame.sample_rate, audio_frame.pts = 8000, 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode()])
    return str(path)


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_container_format_gives_correct_frame_times(tmp_path, suffix):
    path = write_test_video(tmp_path / f"clip{suffix}")
    assert is_video(path)
    frame_times = [frame.time for frame in read_frames(path)]
    assert frame_times == pytest.approx(np.arange(50) / 25, abs=1e-3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_audio_longer_than_video_is_not_reported_as_corruption(tmp_path, suffix):
    path = write_test_video(tmp_path / f"clip{suffix}", audio_seconds=5)
    assert len(list(read_frames(path))) == 50


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi"])
@pytest.mark.parametrize("size_fraction", [0.5, 0.92])
def test_truncated_file_is_reported_as_corrupt(tmp_path, suffix, size_fraction):
    path = tmp_path / f"clip{suffix}"
    write_test_video(path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match="corrupt after"):
        list(read_frames(str(path)))


def write_stream_copy(
    path,
    codec_name="libx264",
    frame_rate=10,
    b_frame_count=0,
    dropped_packet_count=0,
    is_seekable=True,
):
    """Encode an MPEG-TS file, and copy its packets to `path` without re-encoding (a stream copy).

    The source has 20 frames of rising brightness, and every fifth frame is a keyframe. The copy
    omits the first `dropped_packet_count` packets.

    Returns:
        The mean brightness of each frame of the source.
    """
    source_path = str(path.with_name("source.ts"))
    # "g" is the keyframe interval. "sc_threshold" disables extra keyframes at scene changes.
    options = {"g": "5", "bf": str(b_frame_count), "sc_threshold": "1000000000"}
    if codec_name == "libx264":
        options |= {"sc_threshold": "0", "x264-params": "b-adapt=0"}
    with av.open(source_path, "w") as container:
        stream = container.add_stream(codec_name, frame_rate, options=options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 64, 48, "yuv420p"
        for index in range(20):
            image = make_random_image("copy", 48, 64) // 8 + np.uint8(10 * index)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    with av.open(source_path) as source, path.open("wb") as file:
        pipe = types.SimpleNamespace(write=file.write, name=path.name)
        with av.open(file if is_seekable else pipe, "w") as destination:
            stream = destination.add_stream_from_template(source.streams.video[0])
            packets = [packet for packet in source.demux() if packet.size][dropped_packet_count:]
            first_dts = packets[0].dts
            for packet in packets:
                packet.pts -= first_dts
                packet.dts -= first_dts
                packet.stream = stream
                destination.mux(packet)
    return [frame.image.mean() for frame in read_frames(source_path)]


@pytest.mark.parametrize("suffix", [".avi", ".ts"])
@pytest.mark.parametrize(
    ("codec_name", "frame_rate", "b_frame_count", "dropped_packet_count"),
    [
        ("libx264", 10, 0, 0),
        ("libx264", 10, 0, 2),
        ("libx264", 2, 2, 0),
        ("libx264", 2, 2, 2),
        ("mpeg4", 10, 2, 0),
        ("mpeg2video", 25, 0, 2),
    ],
)
def test_stream_copy_gives_its_decodable_frames(
    tmp_path, suffix, codec_name, frame_rate, b_frame_count, dropped_packet_count
):
    path = tmp_path / f"copy{suffix}"
    source_brightnesses = write_stream_copy(
        path, codec_name, frame_rate, b_frame_count, dropped_packet_count
    )
    # After dropped packets, decoding starts at the next keyframe, which is frame 5.
    expected = source_brightnesses[5:] if dropped_packet_count else source_brightnesses
    frames = list(read_frames(str(path)))
    assert [frame.image.mean() for frame in frames] == expected
    assert [frame.time for frame in frames] == pytest.approx(np.arange(len(frames)) / frame_rate)


def test_avi_written_to_pipe_is_not_reported_as_corrupt(tmp_path):
    write_stream_copy(tmp_path / "copy.avi", is_seekable=False)
    assert len(list(read_frames(str(tmp_path / "copy.avi")))) == 20


def test_stream_copied_avi_truncated_between_frames_is_reported_as_corrupt(tmp_path):
    path = tmp_path / "copy.avi"
    write_stream_copy(path)
    with av.open(str(path)) as container:
        chunk_offset = container.streams.video[0].index_entries[16].pos
    path.write_bytes(path.read_bytes()[:chunk_offset])
    with pytest.raises(UserError, match="corrupt after 16 frames"):
        list(read_frames(str(path)))


def test_playlist_is_rejected(tmp_path):
    write_test_video(tmp_path / "clip.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    with pytest.raises(UserError, match="cannot be opened"):
        list(read_frames(str(tmp_path / "list.mp4")))


def test_anamorphic_video_is_resized_to_square_pixels(tmp_path):
    path = write_test_video(tmp_path / "a.mp4", pixel_aspect_ratio=2)
    assert next(read_frames(path)).image.shape == (48, 128, 3)


def test_display_matrix_rotation_is_applied(tmp_path):
    path = tmp_path / "phone.mp4"
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16, :16] = 255
    with open_video_writer(path) as write_frame:
        write_frame(Frame(image, 0))
    data = bytearray(path.read_bytes())
    matrix_offset = data.index(b"tkhd") + 44  # in the MP4 track header
    # The first five matrix elements for a 90-degree rotation, in 16.16 fixed point.
    clockwise_rotation = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4")
    data[matrix_offset : matrix_offset + 20] = clockwise_rotation.tobytes()
    path.write_bytes(data)
    (frame,) = read_frames(str(path))
    assert np.abs(frame.image.astype(int) - np.rot90(image, -1)).mean() < 2


def test_writer_preserves_frame_times_and_encodes_h264(tmp_path):
    times = [0, 0.1, 0.2, 3.0, 3.04]
    with open_video_writer(tmp_path / "a.mp4") as write_frame:
        for time in times:
            write_frame(Frame(make_random_image("odd size", 33, 47), time))
    assert [frame.time for frame in read_frames(str(tmp_path / "a.mp4"))] == pytest.approx(times)
    with av.open(str(tmp_path / "a.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert is_annotated_video(tmp_path / "a.mp4")
    assert not is_annotated_video(write_test_video(tmp_path / "b.mp4"))


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animation_uses_stored_frame_durations(tmp_path, suffix):
    path = str(tmp_path / f"a{suffix}")
    images = [Image.new("RGB", (8, 8), (red, 0, 0)) for red in (0, 80, 160)]
    images[0].save(path, save_all=True, append_images=images[1:], duration=[100, 500, 40])
    frames = list(read_frames(path))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.6])
    assert [int(frame.image[0, 0, 0]) for frame in frames] == pytest.approx([0, 80, 160], abs=4)

    # A suspended reader must not leave Pillow's process-wide pixel limit overridden.
    pixel_limit = Image.MAX_IMAGE_PIXELS
    suspended_reader = read_frames(path, start=0.6)
    assert next(suspended_reader).frame_index == 2
    assert pixel_limit == Image.MAX_IMAGE_PIXELS
