"""The video decoder, against the pixels that FFmpeg gives for the whole stream."""

from functools import cache

import av
import cv2
import numpy as np
import pytest

from support.video import KEY_FRAME_PERIOD, encode, picture, write_latin_1_video
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import DeviceFrame, Frame
from tkdnn_ros.images.bitstream import video_codec
from tkdnn_ros.images.video import TopicDecoder, read_video

COUNT = 48
SCENE = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 30, 3), np.uint8), (400, 152))
STREAMS = {
    "h264": ("libx264", ""),
    "h264 with B-frames": ("libx264", "bframes=3"),
    "h264 with open groups": ("libx264", "bframes=2:open-gop=1"),
    "h264 with slices and scaling lists": ("libx264", "bframes=0:slices=3:cqm=jvt"),
    "h264 with long groups": ("libx264", "bframes=0:keyint=40"),
    "h264 with gradual refresh": ("libx264", "bframes=0:intra-refresh=1:ref=1"),
    "h265": ("libx265", "bframes=0:open-gop=0"),
    "h265 with B-frames": ("libx265", "bframes=3"),
    "vp9": ("libvpx-vp9", ""),
}
WAYS = [
    pytest.param({}, id="recorded"),
    pytest.param({"is_live": True}, id="live"),
    pytest.param({"is_live": True, "device": 0}, id="gpu", marks=pytest.mark.gpu),
]


def moving(count=COUNT):
    return [av.VideoFrame.from_ndarray(SCENE[:, 3 * at : 3 * at + 200].copy(), "bgr24") for at in range(count)]


@cache
def stream(name):
    """Its format, each packet with its frame's number, and each frame's luma."""
    encoder, settings = STREAMS[name]
    packets = encode(encoder, moving(), settings)
    decoder = av.CodecContext.create(video_codec(encoder), "r")
    lumas = {each.pts: each.to_ndarray()[:152] for packet in (*packets, None) for each in decoder.decode(packet)}
    return encoder, [(packet.pts, bytes(packet)) for packet in packets], lumas


def decoded(image_format, packets, way):
    decoder = TopicDecoder(**way)
    results = []
    for number, data in packets:
        results += decoder.decode(image_format, memoryview(data), number, (number + 1) * 10**8)
    return results + decoder.finish()


def good_frames(name, packets, way):
    """The numbers of the frames that come out, each of which must be exact."""
    image_format, _, lumas = stream(name)
    results = decoded(image_format, packets, way)
    assert sorted(number for number, _ in results) == sorted(number for number, _ in packets if number >= 0)
    frames = {number: frame for number, frame in results if isinstance(frame, Frame)}
    for number, frame in frames.items():
        assert isinstance(frame, DeviceFrame) == ("device" in way)
        np.testing.assert_array_equal(frame._copy_rows(range(152), 200), lumas[number], f"frame {number}")
    return list(frames)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STREAMS)
def test_a_lost_packet_costs_the_frames_up_to_a_key_frame_and_spoils_none(name, way):
    _, packets, _ = stream(name)
    assert good_frames(name, packets, way) == list(range(COUNT))
    for start, count in [
        (0, 3),
        (3, 2),
        (8, 1),
        (9, 1),
        (14, 4),
        (14, 5),
        (21, 6),
        (3, KEY_FRAME_PERIOD),
        (18, KEY_FRAME_PERIOD),
        (11, 16),
    ]:
        if (start, count) == (3, KEY_FRAME_PERIOD) and "bframes=0" not in (STREAMS[name][1] or "bframes=0"):
            continue  # until two key frames have come, only steady stamps give away the loss of a whole group
        good = good_frames(name, packets[:start] + packets[start + count :], way)
        assert {number for number, _ in packets[:start]} | set(range(42, COUNT)) <= set(good), (start, count)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["h264", "h264 with B-frames", "h265"])
@pytest.mark.parametrize("damage", [b"", b"junk" * 9, b"\0\0\1\x41", b"\0\0\1\x02\1"])
def test_a_packet_that_is_no_video_costs_only_the_rest_of_its_group(name, way, damage):
    packets = list(stream(name)[1])
    packets[9] = (packets[9][0], damage)
    if (name, damage) in [("h265", b"\0\0\1\x41"), ("h264", b"\0\0\1\x02\1"), ("h264 with B-frames", b"\0\0\1\x02\1")]:
        packets[9] = (-1, damage)  # in this codec it holds no frame
    assert good_frames(name, packets, way) == [*range(9), *range(16, COUNT)]


@pytest.mark.parametrize("name", ["h264", "h264 with B-frames", "h264 with slices and scaling lists"])
def test_the_frames_after_a_cut_off_packet_are_bad(name):
    packets = list(stream(name)[1])
    number, data = packets[9]
    packets[9] = (number, data[: len(data) // 2])
    assert good_frames(name, packets, {}) == [*range(9), *range(16, COUNT)]


@pytest.mark.parametrize("way", WAYS)
def test_parameter_sets_may_come_once_and_by_themselves(way):
    _, packets, _ = stream("h264")
    parts = [(number, *data.rpartition(b"\0\0\1")) for number, data in packets]
    bare = [(number, start + rest) for number, _, start, rest in parts]
    assert good_frames("h264", [(-1, parts[0][1]), *bare[:3], *bare[4:]], way) == [0, 1, 2, *range(8, COUNT)]


@pytest.mark.parametrize("name", ["h264 with B-frames", "vp9"])
def test_a_packet_that_comes_twice_spoils_no_frame(name):
    packets = stream(name)[1]
    assert good_frames(name, packets[:10] + packets[9:], {})[-32:] == list(range(16, COUNT))


def test_frames_that_a_camera_skips_before_encoding_are_no_loss():
    packets = [(number + number // 5, data) for number, data in stream("h264")[1]]
    assert all(isinstance(frame, Frame) for _, frame in decoded("h264", packets, {}))


def test_a_publisher_may_start_again_with_another_codec_and_size():
    decoder = TopicDecoder(is_live=True)
    widths = []
    for name, width in [("libx264", 200), ("libx264", 120), ("libx265", 160)]:
        for packet in encode(name, [each.reformat(width) for each in moving(3)]):
            widths += [frame.width for _, frame in decoder.decode(name, memoryview(packet), None, 0)]
    assert widths == [200] * 3 + [120] * 3 + [160] * 3


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize(
    ("pix_fmt", "colorspace", "color_range"),
    [
        ("yuv420p", 2, 0),
        ("yuv420p", 1, 1),
        ("yuv420p", 1, 2),
        ("yuv420p", 5, 2),
        ("yuv420p10le", 1, 1),
        ("yuv444p", 1, 1),
    ],
)
def test_colours_follow_what_the_stream_says(way, pix_fmt, colorspace, color_range):
    colour = (40, 200, 90)
    flat = av.VideoFrame.from_ndarray(np.full((152, 200, 3), colour, np.uint8), "bgr24")
    frame = flat.reformat(format=pix_fmt, dst_colorspace=colorspace, dst_color_range=color_range)
    (packet,) = encode("libx265", [frame], pix_fmt=pix_fmt, colorspace=colorspace, color_range=color_range)
    ((_, result),) = decoded("hevc", [(0, bytes(packet))], way)
    assert result.to_bgr()[70, 100].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("encoding", ["bayer_rggb8", "bayer_gbrg8", "mono8"])
def test_a_mosaic_or_grey_image_travels_in_the_luma(way, encoding):
    luma = SCENE[:, :200, 0].copy()
    planes = av.VideoFrame.from_ndarray(np.vstack([luma, np.full((76, 200), 128, np.uint8)]), "yuv420p")
    (packet,) = encode("libx264", [planes], "qp=1")
    ((_, frame),) = decoded(f"h264;yuv420p;{encoding};{encoding}", [(0, bytes(packet))], way)
    np.testing.assert_allclose(frame.to_bgr(), Frame(luma, 200, 152, encoding).to_bgr().astype(int), atol=2)
    ((_, converted),) = decoded(f"h264;yuv420p;bgr8;{encoding}", [(0, bytes(packet))], way)
    assert converted.encoding == "nv12"


def test_a_video_of_depth_is_refused():
    ((_, error),) = decoded("h264;yuv420p;16UC1;16UC1", stream("h264")[1][:1], {})
    assert isinstance(error, BadFrameError) and "depth" in str(error)


@pytest.mark.parametrize("name", ["drive.mp4", "drive.ts", "drive.h264"])
def test_a_file_that_lacks_a_packet_gives_no_spoilt_frame(tmp_path, caplog, name):
    with av.open(str(tmp_path / name), "w") as container:
        video = container.add_stream("libx264", 10, {"x264-params": "keyint=8:scenecut=0:bframes=0"})
        video.width, video.height = 200, 152
        packets = [packet for frame in (*moving(16), None) for packet in video.encode(frame)]
        container.mux(packets[:3] + packets[4:])
    frames = [frame.to_bgr() for _, _, frame in read_video(tmp_path / name, [])]
    for frame, number in zip(frames, [0, 1, 2, *range(8, 16)], strict=True):
        assert np.abs(frame - SCENE[:, 3 * number : 3 * number + 200].astype(int)).mean() < 5
    assert "4 of its 15 frames" in caplog.text


@pytest.mark.parametrize("name", ["drive.mp4", "drive.mkv", "drive.avi"])
def test_a_file_whose_title_is_not_utf_8_gives_every_frame(tmp_path, name):
    damage = []
    frames = [frame.to_bgr() for _, _, frame in read_video(write_latin_1_video(tmp_path / name, 4), damage)]
    assert len(frames) == 4 and not damage
    for number, frame in enumerate(frames):
        assert np.abs(frame - picture(number).astype(int)).mean() < 3
