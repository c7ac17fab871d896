"""The node as a process, with two cameras over real DDS."""

import signal

import numpy as np
import pytest

from support import toy
from support.ros import NodeProcess, Probe, squares_of, values_of, wait_for

pytestmark = pytest.mark.ros

TIMING_KEYS = [
    "queue_ms",
    "upload_ms",
    "preprocess_ms",
    "inference_ms",
    "postprocess_ms",
    "total_ms",
    "age_ms",
    "batch_size",
    "dropped",
]


def test_two_cameras_get_their_own_boxes_headers_and_timing(toy_model):
    cameras = "/front/image_raw, /rear/image_raw"
    with Probe() as probe, NodeProcess(model=toy_model, backend="cpu", cameras=cameras) as node:
        front = probe.camera("/front/image_raw", "/detector/front").connect()
        rear = probe.camera("/rear/image_raw", "/detector/rear").connect()
        scenes = {
            front: [[("red", 1, 2)], [], [("green", 7, 7), ("red", 0, 0)]],
            rear: [[("blue", 5, 3)], [("green", 4, 4)], []],
        }
        sent = {front: [], rear: []}
        for step in range(3):
            for camera in (front, rear):
                sent[camera].append(camera.send(toy.picture(*scenes[camera][step])))
            wait_for(lambda count=step + 1: len(front.timing) == len(rear.timing) == count)

        for camera in (front, rear):
            camera.result(sent[camera][-1])
            assert [squares_of(message) for message in camera.detections] == scenes[camera]
            assert [message.header for message in camera.detections] == sent[camera]
            assert [message.header for message in camera.timing] == sent[camera]
            for message in camera.detections:
                assert all(entry.header == message.header and len(entry.results) == 1 for entry in message.detections)
            for message in camera.timing:
                (status,) = message.status
                assert [pair.key for pair in status.values] == TIMING_KEYS
                ms = {key: float(values_of(status)[key]) for key in TIMING_KEYS}
                assert 0 < ms["queue_ms"] + ms["inference_ms"] < ms["total_ms"] < ms["age_ms"]

        status, seconds = node.stop(signal.SIGINT)
        assert status == 0 and seconds < 2
        assert "Traceback" not in node.log


def test_predictions_that_overflow_are_dropped_and_counted(tmp_path):
    cfg = toy.write_model(tmp_path)
    weights = np.fromfile(cfg.with_suffix(".weights"), "<f4")
    kernel = weights[-8 * 3 * toy.CELL**2 :].reshape(8, 3, -1)
    kernel[2, 2] = 3e38  # the width of a blue cell's box
    weights.tofile(cfg.with_suffix(".weights"))
    with Probe() as probe, NodeProcess(model=cfg, backend="cpu"):
        camera = probe.camera("/image_raw", "/detector/image_raw")
        assert squares_of(camera.detect(toy.picture(("red", 1, 1), ("blue", 5, 5)))) == [("red", 1, 1)]
        status = probe.diagnostic("/detector: camera image_raw", lambda status: status["non_finite"] != "0")
    assert (status["non_finite"], status["cause"], status["level"]) == ("1", "non_finite", 1)
