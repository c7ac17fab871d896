"""What cameras send, good and bad, through one node process."""

import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from support import encodings, toy
from support.ros import (
    NodeProcess,
    Probe,
    compressed_message,
    encoded_message,
    image_message,
    squares_of,
    values_of,
    wait_for,
)
from tkdnn_ros.node import fast_dds

pytestmark = pytest.mark.ros

SQUARES = [("blue", 6, 1), ("green", 3, 5), ("red", 0, 7)]
PICTURE = toy.picture(*SQUARES)
TOPICS = {"front": "/front/image_raw", "rear": "/rear/image_raw", "side": "/side/image_raw/compressed"}


@pytest.fixture(scope="module")
def rig(toy_model):
    """With `qos:=auto`, one test's flood could leave the node on best effort for the next."""
    parameters = {"model": toy_model, "backend": "cpu", "cameras": ",".join(TOPICS.values()), "qos": "reliable"}
    with Probe() as probe, NodeProcess(**parameters) as node:
        cameras = {name: probe.camera(topic, f"/detector/{name}").connect() for name, topic in TOPICS.items()}
        yield SimpleNamespace(probe=probe, node=node, **cameras)
        assert node.stop()[0] == 0 and "Traceback" not in node.log


def counts(rig, name, **expected):
    """The camera's counts, once no frame is on its way and those that are named have reached their values."""

    def is_settled(status):
        ended = sum(int(status[key]) for key in ("processed", "dropped", "rejected"))
        return int(status["received"]) == ended and all(int(status[key]) >= low for key, low in expected.items())

    status = rig.probe.diagnostic(f"/detector: camera {name}", is_settled)
    return {key: int(value) if str(value).isdigit() else value for key, value in status.items()}


def timing_of(camera, header):
    return values_of(wait_for(lambda: [m for m in camera.timing if m.header == header])[-1].status[0])


@pytest.mark.parametrize("encoding", [name for name in encodings.ALL if name not in encodings.GREY])
def test_each_colour_encoding_and_row_padding_gives_the_same_boxes(rig, encoding):
    for padding in (0, 10):
        assert squares_of(rig.front.detect(encoded_message(PICTURE, encoding, padding=padding))) == SQUARES


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_compressed_topics_give_the_same_boxes(rig, kind):
    assert squares_of(rig.side.detect(compressed_message(PICTURE, kind))) == SQUARES


def test_the_size_may_change_in_mid_stream_and_differ_within_a_batch(rig):
    sizes = [(1280, 720), (240, 424), (333, 177), (64, 64)]
    for pair in zip(sizes, sizes[::-1], strict=True):
        cameras = dict(zip((rig.front, rig.rear), pair, strict=True))
        headers = {camera: camera.send(toy.picture(*SQUARES, width=w, height=h)) for camera, (w, h) in cameras.items()}
        for camera, size in cameras.items():
            assert squares_of(camera.result(headers[camera]), *size) == SQUARES


def test_an_object_that_has_gone_gives_an_empty_array(rig):
    assert len(rig.front.detect(PICTURE).detections) == 3
    assert rig.front.detect(toy.picture()).detections == []


def test_each_frame_gives_one_result_whatever_its_stamp(rig):
    since = len(rig.rear.detections)
    stamps = [50 * 10**9, 51 * 10**9, 50 * 10**9, 50 * 10**9, 0]  # a bag loops, a driver repeats, one has no clock
    for stamp in stamps:
        header = rig.rear.detect(PICTURE, stamp).header
    assert timing_of(rig.rear, header)["age_ms"] == "nan"
    counts(rig, "rear")
    results = [message.header.stamp for message in rig.rear.detections[since:]]
    assert [stamp.sec * 10**9 + stamp.nanosec for stamp in results] == stamps


def test_live_cameras_share_a_batch_and_a_dead_one_holds_up_nobody(rig):
    assert rig.probe.set_parameter("batch_timeout_ms", 10_000).successful
    try:
        with rig.front.streaming(PICTURE), rig.rear.streaming(PICTURE):
            since = len(rig.rear.timing)
            wait_for(lambda: "2" in [values_of(m.status[0])["batch_size"] for m in rig.rear.timing[since:]])
        waits = [float(timing_of(rig.front, rig.front.send(PICTURE))["queue_ms"]) for _ in range(4)]
        assert max(waits) < 5000 and min(waits) < 200
    finally:
        rig.probe.set_parameter("batch_timeout_ms", 5)


def test_a_flood_keeps_frames_on_their_cameras_ends_on_the_newest_and_is_accounted_for(rig):
    cameras = {"red": ("front", rig.front), "green": ("rear", rig.rear), "blue": ("side", rig.side)}
    before = {name: counts(rig, name) for name, _ in cameras.values()}
    since = {camera: len(camera.detections) for _, camera in cameras.values()}

    def square(colour, number):
        return colour, number % 8, number // 8 % 8

    last = {}
    for number in range(1, 301):
        for colour, (_, camera) in cameras.items():
            last[camera] = camera.send(toy.picture(square(colour, number), width=64, height=64), stamp_ns=number)
    dropped = 0
    for colour, (name, camera) in cameras.items():
        camera.result(last[camera], since[camera])
        after = counts(rig, name)
        results = camera.detections[since[camera] :]
        numbers = [message.header.stamp.nanosec for message in results]
        assert numbers == sorted(set(numbers))
        assert [squares_of(message, 64, 64) for message in results] == [[square(colour, n)] for n in numbers]
        assert len(results) <= after["processed"] - before[name]["processed"]
        assert after["received"] - before[name]["received"] <= 300
        assert int(timing_of(camera, last[camera])["dropped"]) == after["dropped"]
        dropped += after["dropped_busy"] - before[name]["dropped_busy"]
    assert dropped > 0


def test_bad_frames_are_counted_logged_at_a_limited_rate_and_cost_only_themselves(rig):
    small = np.zeros((24, 32, 3), np.uint8)
    faults = [{"height": 480}, {"width": 0}, {"step": 10}, {"encoding": "jpeg"}, {"width": 9000}, {"encoding": "16UC1"}]
    before, started = counts(rig, "front"), time.monotonic()
    for fault in faults * 3:
        rig.front.send(image_message(small, **fault))
        assert squares_of(rig.front.detect(PICTURE)) == SQUARES
    assert 1 <= rig.node.log.count("Camera front: rejected") <= 1 + (time.monotonic() - started) / 5
    after = counts(rig, "front", received=before["received"] + 36)
    assert (after["rejected"] - before["rejected"], after["processed"] - before["processed"]) == (18, 18)
    assert (after["level"], after["cause"]) == (1, "rejected") and "depth image" in after["message"]


def test_a_corrupt_jpeg_costs_only_itself(rig):
    message = compressed_message(PICTURE, "jpeg")
    message.data = message.data[: len(message.data) * 3 // 4]
    rig.side.send(message)
    assert "cut off" in counts(rig, "side", rejected=1)["message"]
    assert squares_of(rig.side.detect(PICTURE)) == SQUARES


def test_frames_that_are_too_old_are_dropped_but_not_those_of_unknown_age(rig):
    assert rig.probe.set_parameter("max_frame_age_ms", 20_000).successful
    try:
        old = rig.rear.send(PICTURE, time.time_ns() - 60 * 10**9)
        status = counts(rig, "rear", dropped_age=1)
        assert status["cause"] == "too_old" and "use_sim_time" in status["message"]
        young = rig.rear.detect(PICTURE, time.time_ns() - 2 * 10**9)
        assert 2000 < float(timing_of(rig.rear, young.header)["age_ms"]) < 20_000
        rig.rear.detect(PICTURE, stamp_ns=0)
        assert old not in [message.header for message in rig.rear.detections]
    finally:
        rig.probe.set_parameter("max_frame_age_ms", 0)


def test_max_rate_hz_caps_each_camera_by_itself(rig):
    assert rig.probe.set_parameter("max_rate_hz", 4).successful
    try:
        since, started = {camera: len(camera.timing) for camera in (rig.front, rig.rear)}, time.monotonic()
        while min(len(camera.timing) - count for camera, count in since.items()) < 5:
            for camera in since:
                camera.send(PICTURE)
            time.sleep(0.02)
        seconds = time.monotonic() - started
        assert all(len(camera.timing) - count <= 4 * seconds + 1.5 for camera, count in since.items())
        assert counts(rig, "front")["dropped_rate"] > 0
    finally:
        rig.probe.set_parameter("max_rate_hz", 0)


def test_frames_that_never_reach_the_node_are_counted_as_lost(rig):
    if not fast_dds.version():
        pytest.skip("this middleware may not number its messages")
    small = toy.picture(width=32, height=24)
    before = counts(rig, "rear")
    rig.node.popen.send_signal(signal.SIGSTOP)
    try:
        last = [rig.rear.send(small) for _ in range(200)][-1]
    finally:
        rig.node.popen.send_signal(signal.SIGCONT)
    rig.rear.result(last)
    after = counts(rig, "rear")
    lost, received = (after[key] - before[key] for key in ("lost", "received"))
    assert lost > 0 and lost + received == 200


def test_diagnostics_carry_rates_latencies_and_the_engine(rig):
    with rig.front.streaming(PICTURE):
        status = rig.probe.diagnostic("/detector: camera front", lambda status: float(status["output_hz"]) > 1)
    assert (status["topic"], status["picture"], status["qos"]) == (TOPICS["front"], "320x240 bgr8", "reliable")
    assert float(status["input_hz"]) > 1
    assert 0 < float(status["total_ms_p50"]) <= float(status["total_ms_p90"]) <= float(status["total_ms_p99"])
    engine = rig.probe.diagnostic("/detector: engine")
    expected = {"level": 0, "state": "active", "model": "toy", "backend": "cpu", "precision": "fp32", "max_batch": "3"}
    assert expected.items() <= engine.items()


@pytest.mark.parametrize(("width", "height"), [(160, 120), (1920, 1080)])
def test_the_annotated_image_has_boxes_that_grow_with_it(rig, width, height):
    from sensor_msgs.msg import Image

    images = rig.probe.listen(Image, "/detector/rear/annotated")
    picture = toy.picture(("green", 3, 5), width=width, height=height)
    headers = []
    wait_for(lambda: headers.append(rig.rear.detect(picture).header) or images, "an annotated image")
    image = images[0]
    assert image.header in headers and (image.width, image.height, image.encoding) == (width, height, "bgr8")
    changed = (np.frombuffer(image.data, np.uint8).reshape(picture.shape) != picture).any(axis=2)
    x1, y1, x2, y2 = map(round, toy.box(3, 5, width, height))
    assert changed[y2 - 2 : y2 + 2, x1:x2].any(axis=0).all() and not changed[y2 + 8 :].any()
    caption_height = y1 - changed.any(axis=1).argmax()
    assert max(10, height / 40) <= caption_height <= max(16, height / 15)
