"""Opened cameras, through the real GStreamer. Its frames are held against OpenCV's and FFmpeg's."""

import json
import signal
import time
import traceback
from contextlib import closing
from itertools import islice

import av
import cv2
import numpy as np
import pytest

from support import toy, video
from support.cameras import PASSWORD, USER, RtspCamera, needs_gstreamer, needs_rtsp
from support.cli import assert_refused, tkdnn
from support.encodings import encode
from tkdnn_ros import capture
from tkdnn_ros.capture import GapCounter, describe_modes
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame_source import SourceContext, SourceError, SourceRequest
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.options import NodeOptions, parse_options
from tkdnn_ros.sources import claim_source

pytestmark = needs_gstreamer

PICTURE = toy.picture(("red", 1, 2), ("blue", 6, 5))
ORANGE = "videotestsrc pattern=solid-color foreground-color=0xffe08020 num-buffers=1"


def opened(source, topic="/front/image_raw", now_ns=None, **options):
    lost = []
    options = parse_options(NodeOptions, {"source": source, **options})
    camera = claim_source(SourceRequest(topic, Camera(topic, "front"), options, lost.append, now_ns))
    camera.lost = lost
    return camera


def frames_of(camera, count=None, **context):
    with closing(camera.frames(SourceContext(**context))) as frames:
        return list(islice(frames, count))


def fault_of(source, **options):
    with pytest.raises(SourceError) as caught:
        frames_of(opened(source, **options))
    return caught.value


def difference(frame, picture):
    return np.abs(frame.decoded().to_bgr().astype(int) - picture).mean()


@pytest.mark.parametrize(
    ("name", "width", "encoding"),
    [
        ("BGR", 322, "bgr8"),
        ("RGB", 321, "rgb8"),
        ("BGRx", 321, "bgra8"),
        ("RGBA", 321, "rgba8"),
        ("NV12", 322, "nv12"),
        ("NV12,colorimetry=bt709", 322, "nv12"),
        ("RGB ! videoconvert ! video/x-raw,format=NV12,colorimetry=bt2020", 322, "nv12"),
        ("RGB ! videoconvert ! video/x-raw,format=NV12,colorimetry=1:4:7:1", 322, "nv12"),
        ("NV12", 320, "nv12"),
        ("NV21", 322, "nv21"),
        ("YUY2", 322, "yuv422_yuy2"),
        ("UYVY", 322, "yuv422"),
        ("NV12", 321, "bgra8"),
        ("I420", 322, "bgra8"),
        ("I420,colorimetry=bt709", 322, "bgra8"),
        ("I420_10LE", 322, "bgra8"),
        ("Y444,interlace-mode=progressive", 321, "bgra8"),
    ],
)
def test_padded_rows_keep_their_encoding_and_other_formats_their_colours(name, width, encoding):
    (frame,) = frames_of(opened(f"gst:{ORANGE} ! video/x-raw,format={name},width={width},height=62"))
    assert (frame.image.encoding, frame.image.width, frame.image.height) == (encoding, width, 62)
    assert np.abs(frame.image.to_bgr().astype(int) - (0x20, 0x80, 0xE0)).max() <= 4


def test_strides_and_planes_are_where_the_buffer_says_and_the_one_copy_goes_into_the_given_memory(tmp_path):
    tight = np.frombuffer(encode(PICTURE, "nv12")["data"], np.uint8).reshape(360, 320)
    padded = np.full((256 + 120, 384), 77, np.uint8)
    padded[:240, :320] = tight[:240]
    padded[256:, :320] = tight[240:]
    (tmp_path / "frame").write_bytes(padded.tobytes())
    layout = f'format=nv12 width=320 height=240 plane-strides="<384,384>" plane-offsets="<0,{384 * 256}>"'
    memory = np.zeros(tight.size, np.uint8)
    camera = opened(f"gst:filesrc location={tmp_path}/frame ! rawvideoparse {layout}")
    (frame,) = frames_of(camera, allocate=lambda size: memory[:size])
    assert np.array_equal(frame.image.rows, tight) and np.shares_memory(frame.image.rows, memory)


@pytest.mark.parametrize("pattern", ["bggr", "rggb", "grbg", "gbrg"])
def test_bayer_stays_bayer(pattern):
    (frame,) = frames_of(opened(f"gst:{ORANGE} ! video/x-bayer,format={pattern},width=322,height=62"))
    assert frame.image.encoding == f"bayer_{pattern}8"
    assert (frame.image.to_bgr() == (0x20, 0x80, 0xE0)).all()


def test_the_size_may_change_within_a_stream(tmp_path):
    for number, width in enumerate((64, 96, 64)):
        cv2.imwrite(str(tmp_path / f"{number}.jpg"), np.full((48, width, 3), 128, np.uint8))
    frames = frames_of(opened(f"gst:multifilesrc location={tmp_path}/%d.jpg caps=image/jpeg ! jpegdec"))
    assert [each.image.to_bgr().shape for each in frames] == [(48, 64, 3), (48, 96, 3), (48, 64, 3)]


def test_a_frame_that_is_cut_off_is_bad(tmp_path):
    (tmp_path / "short").write_bytes(bytes(1000))
    caps = "video/x-raw,format=BGR,width=320,height=240,framerate=10/1"
    (frame,) = frames_of(opened(f"gst:multifilesrc location={tmp_path}/short num-buffers=1 caps={caps}"))
    assert isinstance(frame.image, BadFrameError) and "cut off" in str(frame.image)


def test_a_pipeline_is_asked_for_the_size_and_the_rate_and_may_end_as_for_opencv():
    camera = opened("gst:videotestsrc ! appsink drop=1", source_size="96x64", source_rate_hz=12.5, frame_id="eye")
    first, second = frames_of(camera, 2)
    assert (first.image.width, first.image.height, first.header.frame_id) == (96, 64, "eye")
    assert second.header.stamp_ns - first.header.stamp_ns == 80_000_000


@pytest.mark.parametrize(("name", "codec"), [("a b!c.mp4", "libx264"), ("jpeg.avi", "mjpeg")])
def test_a_file_gives_every_frame_as_ffmpeg_decodes_it(tmp_path, name, codec):
    path = video.write_video(tmp_path / name, 12, codec)
    frames = frames_of(opened(f"file://{path}"))
    with av.open(str(path)) as container:
        expected = [each.to_ndarray(format="bgr24") for each in container.decode(video=0)]
    assert [each.index for each in frames] == list(range(12))
    assert max(map(difference, frames, expected)) < 0.5


def test_jpeg_stays_as_it_is_and_a_compressed_topic_takes_nothing_else(tmp_path):
    path = video.write_video(tmp_path / "jpeg.avi", 2)
    with av.open(str(path)) as container:
        packets = [bytes(each) for each in container.demux(video=0) if each.size]
    frames = frames_of(opened(f"file://{path}", "/front/image_raw/compressed"))
    assert [bytes(each.image.data) for each in frames] == packets
    path = video.write_video(tmp_path / "h264.mp4", 2, "libx264")
    fault = fault_of(f"file://{path}", topic="/front/image_raw/compressed")
    assert fault.cause == "bad_format" and "must be JPEG" in str(fault)


def test_stamps_are_the_time_of_capture_on_the_given_clock_and_a_slow_taker_loses_the_older_frames():
    offset_ns = 10**15
    camera = opened(
        "gst:videotestsrc is-live=true ! video/x-raw,format=GRAY8,width=32,height=32,framerate=50/1",
        now_ns=lambda: time.monotonic_ns() + offset_ns,
    )
    with closing(camera.frames(SourceContext())) as frames:
        first = next(frames)
        lost_before = sum(camera.lost)
        time.sleep(0.3)
        second = next(frames)
    lost = sum(camera.lost) - lost_before
    assert lost == second.index - first.index - 1 >= 3
    assert second.header.stamp_ns - first.header.stamp_ns == pytest.approx((lost + 1) * 20e6, abs=9e6)
    assert first.header.stamp_ns - offset_ns <= first.time * 1e9 + 9e6


def test_a_file_plays_at_its_own_pace_for_the_node(tmp_path):
    camera = opened(f"file://{video.write_video(tmp_path / 'ten.avi', 4)}", now_ns=time.time_ns)
    started = time.monotonic()
    last = frames_of(camera)[-1]
    assert last.index == 3 and last.time - started >= 0.3


@pytest.mark.parametrize(
    ("times_ms", "missing"),
    [
        ([*range(0, 400, 40), 440, 480, 520], 1),
        ([*range(0, 400, 40), 800, 840, 880], 10),
        ([*range(0, 400, 40), 435, 440, 480, 520], 0),  # late, and not lost
        ([at + (9 if at % 80 else -9) for at in range(0, 2000, 40)], 0),
        ([*range(0, 400, 40), 0, 40, 80], 0),
    ],
)
def test_gaps_in_time_are_told_from_jitter(times_ms, missing):
    gaps = GapCounter()
    assert sum(gaps.by_time(each * 10**6) for each in times_ms) == missing


@pytest.mark.parametrize(
    ("source", "cause", "words"),
    [
        ("v4l2://{folder}/video7", "no_device", "Plug the camera in"),
        ("file://{folder}/absent.mp4", "no_file", "Check the path"),
        ("file://{folder}/text.mp4", "source_failed", "whole video file"),
        ("gst:videotestsrc ! nosuchfilter", "no_element", '"nosuchfilter".*apt install'),
        ("gst:videotestsrc ! vp8enc", "bad_format", "add decodebin"),
        ("gst:videotestsrc num-buffers=0", "ended", "no frames"),
        ("gst:videotestsrc is-live=true ! valve drop=true", "stalled", "no frame has come"),
    ],
)
def test_a_fault_is_named_with_its_fix(tmp_path, monkeypatch, source, cause, words):
    monkeypatch.setattr(capture, "FIRST_FRAME_TIMEOUT_S", 0.2 if cause == "stalled" else 15)
    (tmp_path / "text.mp4").write_bytes(bytes(range(256)) * 8)
    with pytest.raises(SourceError, match=words) as caught:
        frames_of(opened(source.format(folder=tmp_path)))
    assert caught.value.cause == cause


@pytest.mark.parametrize(
    "source",
    [
        "gst:filesrc location=/absent/${SECRET}",
        "gst:videotestsrc pattern=${SECRET}",
        "gst:videotestsrc ! ${SECRET}",
        "gst:videotestsrc password=hunter2",
        "gst:filesrc location=/absent/rtsp://me:hunter2@host/main",
        "gst:filesrc location=/absent/rtsp://me:${SECRET}@host/main",
        "gst:videotestsrc ! rtsp://me:open hunter2@host/main",
        "file:///absent/${SECRET}",
        "v4l2:///absent/${SECRET}",
        "${SECRET}",
        "rtsp://me:hunter2/@127.0.0.1/main",
    ],
)
def test_no_error_quotes_a_password(monkeypatch, capfd, source):
    monkeypatch.setenv("SECRET", 'hunter2 "hunter2"@/!')
    with pytest.raises(TkdnnError) as caught:
        frames_of(opened(source))
    error = caught.value
    assert "hunter2" not in "".join((*traceback.format_exception(type(error), error, None), *capfd.readouterr()))


def test_a_device_that_comes_back_under_another_number_is_followed_by_its_port(tmp_path):
    port = tmp_path / "v4l" / "by-path" / "usb-0:1"
    port.parent.mkdir(parents=True)
    camera = opened(f"v4l2://{tmp_path}/video0")
    for name, opens in (("video0", tmp_path / "video0"), ("video2", port)):
        (tmp_path / name).touch()
        port.symlink_to(f"../../{name}")
        with pytest.raises(SourceError, match=f"'{opens}'"):  # GStreamer finds that a plain file is none
            frames_of(camera)
        (tmp_path / name).unlink()
        port.unlink()
        with pytest.raises(SourceError, match="no such device"):
            frames_of(camera)


def test_a_camera_s_modes_are_put_into_words():
    def mode(kind, size, rates):
        return f"{kind}, width=(int){size[0]}, height=(int){size[1]}, framerate=(fraction){rates}"

    caps = [
        mode("video/x-raw, format=(string)YUY2", (640, 480), "{ (fraction)30000/1001, (fraction)15/2 }"),
        mode("video/x-raw, format=(string)NV12", (640, 480), "{ (fraction)30000/1001, (fraction)15/2 }"),
        mode("video/x-raw(memory:DMABuf), format=(string)DMA_DRM", (640, 480), "30/1"),
        mode("image/jpeg", ("[ 16, 1920, 2 ]", "[ 16, 1080 ]"), "[ 1/1, 60/1 ]"),
    ]
    expected = "YUY2/NV12 640x480 at 29.97 or 7.5 Hz; JPEG 16..1920x16..1080 at 1 to 60 Hz"
    assert describe_modes("; ".join(caps)) == expected


@needs_rtsp
def test_rtsp_with_a_gap_a_stall_and_a_wrong_password(tmp_path, monkeypatch):
    with RtspCamera(tmp_path, PICTURE) as server:
        fault = fault_of(f"rtsp://{USER}:not{PASSWORD}@{server.place}")
        assert fault.cause == "unauthorized" and "hunter2" not in str(fault)
        camera = opened(f"rtsp://{USER}:{PASSWORD}@{server.place}", now_ns=time.time_ns)
        with closing(camera.frames(SourceContext())) as frames:
            assert max(difference(each, PICTURE) for each in islice(frames, 8)) < 0.5
            lost_before = sum(camera.lost)
            server.skipped = 10
            next(each for each in frames if sum(camera.lost) >= lost_before + 7 or each.index > 200)
            assert sum(camera.lost) >= lost_before + 7  # it is estimated from times, which a busy machine bends
        monkeypatch.setattr(capture, "STALL_TIMEOUT_S", 0.5)
        with closing(camera.frames(SourceContext())) as frames:
            next(frames)
            server.server.send_signal(signal.SIGSTOP)
            with pytest.raises(SourceError, match="no frame has come"):
                list(frames)


def test_detect_takes_a_source_with_the_settings_of_its_camera(toy_model, tmp_path):
    source = f"file://{video.write_video(tmp_path / 'clip.avi', 3)}"
    given = {"cameras": ["/a/image", "/b/image"], "camera.b.source": source, "camera.b.crop": "40,0,280,240"}
    (tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": given}}))

    def lines(*flags):
        run = tkdnn("detect", toy_model, source, "--backend", "cpu", "--json", *flags)
        assert run.returncode == 0, run.stderr
        return list(map(json.loads, run.stdout.splitlines()))

    boxes = [each["detections"][0]["xyxy"] for each in lines("--draw", tmp_path / "drawn")]
    np.testing.assert_allclose(boxes, [toy.box(column, 0) for column in range(3)], atol=1)
    assert len(list((tmp_path / "drawn").iterdir())) == 3
    first = lines("--params-file", tmp_path / "robot.yaml")[0]
    assert (first["camera"], first["detections"]) == ("b", [])
    assert_refused(tkdnn("detect", toy_model, source, tmp_path / "clip.avi"), "only input")
    assert_refused(tkdnn("detect", toy_model, "tape://me:hunter2@deck/a.mp4"), "tape://me:***@deck", "give v4l2://")
    assert_refused(tkdnn("detect", toy_model, f"v4l2://{tmp_path}/video0", "--backend", "cpu"), "no such device")
