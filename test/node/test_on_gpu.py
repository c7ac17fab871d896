"""The node on TensorRT, against the CPU backend."""

import signal
import time
from itertools import islice
from pathlib import Path

import cv2
import pytest

from support import encodings, toy
from support.boxes import assert_same_boxes
from support.data import coco_ap, coco_images
from support.ros import (
    NodeProcess,
    Probe,
    boxes_of,
    compressed_message,
    encoded_message,
    squares_of,
    values_of,
    wait_for,
)
from tkdnn_ros import Detector
from tkdnn_ros.messages.cameras import frame_of
from tkdnn_ros.sources import read_frames

pytestmark = [pytest.mark.ros, pytest.mark.gpu]

BUILD_S = 600
ERROR = 2

# Runs the node, and on SIGUSR1 a kernel that traps, which spoils the CUDA context of this process alone.
NODE_WITH_A_TRAP = """
import signal, sys
from tkdnn_ros.node.main import main

def trap(*_):
    import pycuda.driver as cuda
    cuda.Device(0).retain_primary_context().push()
    ptx = b".version 7.0\\n.target sm_70\\n.address_size 64\\n.visible .entry halt() { trap; }\\n"
    trap.module = cuda.module_from_buffer(ptx)
    trap.module.get_function("halt")(block=(1, 1, 1))
    try:
        cuda.Context.synchronize()
    except cuda.Error:
        print("trapped")

signal.signal(signal.SIGUSR1, trap)
sys.exit(main())
"""


@pytest.fixture
def cfg(data):
    return data / "models" / "yolo-fastest-1.1.cfg"


def two_camera_results(data, cfg, threshold, **options):
    """For the video and for the COCO images: the node's boxes and the CPU backend's."""
    stills = [cv2.imread(str(path)) for path in coco_images()]
    video = [source.frame.to_bgr() for source in islice(read_frames([data / "video" / "vtest.avi"]), len(stills))]
    topics = {"cameras": "/video/image_raw,/coco/image_raw", "batch_timeout_ms": 200}
    with Probe() as probe, NodeProcess(model=cfg, threshold=threshold, max_batch=4, **topics, **options) as node:
        node.wait_for_log("Active.", BUILD_S)
        engine = probe.diagnostic("/detector: engine")
        assert (engine["backend"], engine["precision"]) == (options["backend"], options["precision"])
        cameras = [probe.camera(f"/{name}/image_raw", f"/detector/{name}").connect() for name in ("video", "coco")]
        messages = []
        for pictures in zip(video, stills, strict=True):
            since = len(messages)
            headers = [camera.send(picture) for camera, picture in zip(cameras, pictures, strict=True)]
            messages.append([camera.result(header, since) for camera, header in zip(cameras, headers, strict=True)])
        assert "2" in {values_of(message.status[0])["batch_size"] for message in cameras[0].timing}
        assert node.stop()[0] == 0 and "Traceback" not in node.log
    with Detector(cfg, backend="cpu", threshold=threshold) as cpu:
        return [
            ([boxes_of(pair[side], cpu.labels) for pair in messages], cpu.detect(pictures))
            for side, pictures in enumerate((video, stills))
        ]


def test_two_cameras_in_fp32_give_the_boxes_of_the_cpu(data, cfg, gpu_options):
    for ours, expected in two_camera_results(data, cfg, 0.25, precision="fp32", **gpu_options):
        assert sum(map(len, expected)) > 100
        for boxes, reference in zip(ours, expected, strict=True):
            assert_same_boxes(boxes, reference, threshold=0.25)


def test_two_cameras_in_fp16_give_the_ap_of_the_cpu(data, cfg, gpu_options, record_property):
    _, (ours, expected) = two_camera_results(data, cfg, 0.001, precision="fp16", **gpu_options)
    record_property("AP", coco_ap(ours))
    assert coco_ap(ours) == pytest.approx(coco_ap(expected), abs=0.005)


def test_every_encoding_gives_the_boxes_of_the_cpu(data, cfg, gpu_options):
    picture = next(read_frames([data / "video" / "vtest.avi"])).frame.to_bgr()
    options = {"precision": "fp32", "max_batch": 4, "threshold": 0.2, **gpu_options}
    with (
        Probe() as probe,
        NodeProcess(model=cfg, cameras="/raw/image,/packed/image/compressed", **options) as node,
        Detector(cfg, backend="cpu", threshold=0.2) as cpu,
    ):
        node.wait_for_log("Active.", BUILD_S)
        raw = probe.camera("/raw/image", "/detector/raw")
        packed = probe.camera("/packed/image/compressed", "/detector/packed")
        cases = [(raw, encoded_message(picture, name, padding=pad)) for name in encodings.ALL for pad in (0, 7)]
        cases += [(raw, encoded_message(picture, "mono16", big_endian=True))]
        cases += [(packed, compressed_message(picture, kind)) for kind in ("jpeg", "png")]
        for camera, message in cases:
            (expected,) = cpu.detect([frame_of(message)])
            assert "person" in expected.class_name
            assert_same_boxes(boxes_of(camera.detect(message), cpu.labels), expected, threshold=0.2)


def descendants(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(stat.parent)
        except OSError:
            continue  # it has just ended
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_answers_during_a_build_and_a_signal_ends_both(cfg, gpu_options, tmp_path, number):
    with Probe() as probe, NodeProcess(model=cfg, max_batch=2, **{**gpu_options, "engine_dir": tmp_path}) as node:
        node.wait_for_log("Building the")
        (builder,) = wait_for(lambda: descendants(node.popen.pid), "the builder")
        assert probe.set_parameter("threshold", 0.5).successful
        assert not probe.set_parameter("classes", "unicorn").successful
        assert probe.diagnostic("/detector: engine")["state"] == probe.state() == "configuring"
        time.sleep(2)  # until TensorRT is at work
        status, seconds = node.stop(number)
    assert status == 0 and seconds < 2
    assert "Traceback" not in node.log
    assert not builder.exists()
    assert [path.name for path in tmp_path.iterdir() if path.suffix not in (".lock", ".cubin")] == []


def test_without_allow_build_a_missing_engine_ends_it_at_once(toy_model, gpu_options, tmp_path):
    with NodeProcess(model=toy_model, allow_build=False, **{**gpu_options, "engine_dir": tmp_path}) as node:
        assert node.wait() == 2
    assert "allow_build is false" in node.log and "Traceback" not in node.log and "Warning" not in node.log


def test_a_prebuilt_engine_serves_through_two_lifecycles(toy_model, gpu_options):
    Detector(toy_model, max_batch=4, **gpu_options).close()
    with Probe() as probe, NodeProcess(model=toy_model, max_batch=4, allow_build=False, **gpu_options) as node:
        node.wait_for_log("Active.")
        camera = probe.camera("/image_raw", "/detector/image_raw")
        assert squares_of(camera.detect(toy.picture(("red", 1, 2)))) == [("red", 1, 2)]
        assert all(probe.transition(label) for label in ("deactivate", "cleanup", "configure", "activate"))
        assert squares_of(camera.connect().detect(toy.picture(("blue", 6, 0)))) == [("blue", 6, 0)]
        status, seconds = node.stop(signal.SIGTERM)
    assert status == 0 and seconds < 2
    assert "Building" not in node.log and "ERROR" not in node.log and "Traceback" not in node.log


def test_a_fatal_gpu_error_is_published_and_ends_the_process(toy_model, gpu_options):
    entry = ("-c", NODE_WITH_A_TRAP)
    with Probe() as probe, NodeProcess(entry=entry, model=toy_model, max_batch=4, **gpu_options) as node:
        node.wait_for_log("Active.", BUILD_S)
        camera = probe.camera("/image_raw", "/detector/image_raw").connect()
        probe.diagnostic("/detector: engine")
        node.popen.send_signal(signal.SIGUSR1)
        node.wait_for_log("trapped")
        camera.send(toy.picture())
        assert node.wait() == 1
        engine = probe.diagnostic("/detector: engine", lambda status: status["level"] == ERROR, since=0)
    assert "GPU failed" in engine["message"]
    assert "Traceback" not in node.log
