"""Settings for each camera, blind cameras, pictures for Wi-Fi and `~/reload`, through the real node."""

import time

import cv2
import numpy as np
import pytest

from support import toy
from support.ros import NodeProcess, Probe, squares_of, wait_for
from tkdnn_ros.models.load import load_model

pytestmark = pytest.mark.ros

SQUARES = [("green", 6, 5), ("red", 1, 2)]
PICTURE = toy.picture(*SQUARES)


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def probe(request, toy_model, gpu_options):
    options = {**gpu_options, "backend": request.param}
    options |= {"cameras": "/a/image,/b/image", "camera.b.tiles": "2x2", "camera.b.tile_overlap": 0, "frozen_s": 0}
    with Probe() as made, NodeProcess(model=toy_model, **options) as node:
        node.wait_for_log("Active.", 300)
        made.a, made.b = (made.camera(f"/{name}/image", f"/detector/{name}").connect() for name in "ab")
        yield made
        assert node.stop()[0] == 0 and "Traceback" not in node.log


@pytest.fixture
def override(probe):
    """Sets parameters of one camera, and deletes them afterwards."""
    names = set()

    def set_all(camera, **values):
        for name, value in values.items():
            result = probe.set_parameter(f"camera.{camera}.{name}", value)
            assert result.successful, result.reason
            names.add(f"camera.{camera}.{name}")

    yield set_all
    assert all(probe.set_parameter(name, None).successful for name in names)


def test_one_camera_has_tiles_and_the_engine_has_room_for_them(probe):
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[:240, :320] = PICTURE
    assert not probe.a.detect(frame).detections
    assert sorted(squares_of(probe.b.detect(frame))) == SQUARES
    assert probe.get_parameter("max_batch") == 6


def test_a_view_changes_live_and_a_misfit_costs_that_camera_alone(probe, override):
    frame = np.pad(PICTURE, ((0, 100), (0, 55), (0, 0)))
    override("a", crop="0,0,320,240", rotate=180, classes="red")
    assert squares_of(probe.a.detect(frame)) == [("red", 1, 2)]
    with probe.a.streaming(PICTURE[:100]):
        status = probe.diagnostic("/detector: camera a", lambda status: status["cause"] == "rejected")
        assert "the crop 0,0,320,240 is not inside the 320x100 frame" in status["message"]
        assert probe.b.detect(PICTURE).detections


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("camera.c.rotate", 90, "no such camera"),
        ("camera.a.rotat", 90, "Did you mean 'rotate'"),
        ("camera.a.precision", "fp32", "no parameter"),
        ("camera.a.classes", "pink", "camera a: classes"),
    ],
)
def test_a_bad_setting_is_refused(probe, name, value, words):
    result = probe.set_parameter(name, value)
    assert not result.successful and words in result.reason


def test_a_paused_camera_has_no_subscription_and_is_no_fault(probe, override):
    override("a", enabled=False)
    wait_for(lambda: probe.a.publisher.get_subscription_count() == 0, "the subscription to end")
    assert probe.diagnostic("/detector: camera a", lambda status: "paused" in status["message"])["level"] == 0
    override("a", enabled=True)
    assert probe.a.connect().detect(PICTURE).detections


@pytest.mark.parametrize(
    ("condition", "picture", "offset_s"),
    [
        ("dark", PICTURE * 0, 0),
        ("washed_out", PICTURE | 255, 0),
        ("covered", PICTURE * 0 + 90, 0),
        ("frozen", PICTURE, 0),
        ("late", PICTURE, -10),
        ("future", PICTURE, 30),
    ],
)
def test_a_blind_or_badly_stamped_camera_is_named_with_the_frame_and_in_diagnostics(
    probe, override, condition, picture, offset_s
):
    override("a", frozen_s=0.05 * (condition == "frozen"), late_ms=5000)
    since = len(probe.diagnostics)

    def is_named():
        probe.a.detect(picture, time.time_ns() + offset_s * 10**9)
        time.sleep(0.02)
        statuses = [status for message in probe.diagnostics[since:] for status in message.status]
        return any(pair.value == condition for status in statuses for pair in status.values if pair.key == "cause")

    wait_for(is_named, condition)
    assert (probe.a.timing[-1].status[0].message, probe.a.timing[-1].status[0].level) == (condition, b"\x01")


def test_the_status_says_why_there_are_no_boxes(probe, override):
    override("a", threshold=0.9)
    with probe.a.streaming(toy.picture(("red", 1, 2)) // 255 * 190):
        status = probe.diagnostic(
            "/detector: camera a",
            lambda status: status["boxes_a_frame"] == "0.00" and status["best_under_threshold"].startswith("red 0."),
        )
    sigmoid = lambda value: 1 / (1 + np.exp(8 - value))  # noqa: E731
    assert float(status["best_under_threshold"].split()[1]) == pytest.approx(sigmoid(12 * 190 / 255) ** 2, abs=0.02)


def test_a_small_jpeg_and_an_overlay(probe, override):
    from sensor_msgs.msg import CompressedImage
    from visualization_msgs.msg import ImageMarker

    override("a", annotated_width=160, annotated_rate_hz=2.0)
    jpegs = probe.listen(CompressedImage, "/detector/a/annotated/compressed")
    overlays = probe.listen(ImageMarker, "/detector/a/overlay")
    with probe.a.streaming(toy.picture(("red", 1, 2)), period_s=0.02):
        wait_for(lambda: len(jpegs) > 3 and overlays, "pictures")
    assert cv2.imdecode(np.asarray(jpegs[-1].data), cv2.IMREAD_COLOR).shape == (120, 160, 3)
    assert {(round(point.x), round(point.y)) for point in overlays[-1].points} == {
        (40, 60),
        (80, 60),
        (80, 90),
        (40, 90),
    }
    first, last = (each.header.stamp.sec + each.header.stamp.nanosec / 1e9 for each in (jpegs[0], jpegs[3]))
    assert last - first > 0.7 and len(overlays[-1].outline_colors) == 8
    probe.a.detect(toy.picture())
    with probe.a.streaming(toy.picture()):
        wait_for(lambda: not overlays[-1].points, "an empty overlay")


def test_reload_swaps_the_model_with_no_frame_lost_and_a_bad_one_leaves_the_old(probe, toy_model, tmp_path):
    from std_srvs.srv import Trigger

    def reload(**parameters):
        assert all(probe.set_parameter(name, str(value)).successful for name, value in parameters.items())
        return probe.call(Trigger, "/detector/reload", timeout=300)

    other = toy.write_model(tmp_path, "other")
    other.with_suffix(".names").write_text("rot\ngruen\nblau\n")
    digest = load_model({"model": other})[0].network.digest
    failed = reload(model="missing.onnx", family="yolox")
    assert not failed.success and "missing.onnx" in failed.message
    assert "missing.onnx" in probe.diagnostic("/detector: engine", lambda status: status["level"] == 2)["message"]
    assert sorted(squares_of(probe.a.detect(PICTURE))) == SQUARES
    assert [probe.get_parameter(name) for name in ("model", "family")] == [str(toy_model), "none"]
    failed = reload(device=1)
    assert not failed.success and "cannot change device" in failed.message and probe.get_parameter("device") == 0

    with probe.b.streaming(PICTURE, period_s=0.01):
        done = reload(model=other)
        assert done.success and "model other" in done.message
        assert f"model_digest {digest}" in done.message
        assert {each.results[0].hypothesis.class_id for each in probe.a.detect(PICTURE).detections} == {"rot", "gruen"}
        assert reload(model=toy_model).success
    assert sorted(squares_of(probe.a.detect(PICTURE))) == SQUARES
    engine = probe.diagnostic("/detector: engine", lambda status: status["level"] == 0)
    assert engine["model"] == "toy" and engine["model_digest"] == load_model({"model": toy_model})[0].network.digest
    assert probe.diagnostic("/detector: camera b")["dropped_inactive"] == "0"


def test_the_last_models_labels_name_only_a_model_that_has_no_names(probe, toy_model, tmp_path):
    from std_srvs.srv import Trigger

    def red_after_reload(**parameters):
        assert all(probe.set_parameter(name, str(value)).successful for name, value in parameters.items())
        assert probe.call(Trigger, "/detector/reload", timeout=300).success
        return probe.a.detect(toy.picture(("red", 1, 2))).detections[0].results[0].hypothesis.class_id

    labels = tmp_path / "mine.names"
    labels.write_text("tomato\nleaf\nsky\n")
    named = toy.write_model(tmp_path, "named")
    nameless = toy.write_model(tmp_path, "nameless")
    nameless.with_suffix(".names").unlink()
    assert red_after_reload(labels=labels) == "tomato"
    assert red_after_reload(model=nameless) == "tomato"
    assert red_after_reload(model=named, labels=labels) == "tomato"
    assert red_after_reload() == "tomato"
    assert red_after_reload(model=toy_model) == "red"
    assert probe.get_parameter("labels") == "none"
    assert red_after_reload() == "red"


def test_a_mask_thresholds_by_class_and_agnostic_nms_change_live(probe, override, tmp_path):
    def names(picture):
        return sorted(each.results[0].hypothesis.class_id for each in probe.a.detect(picture).detections)

    cv2.imwrite(str(tmp_path / "mask.png"), toy.picture(("red", 1, 2))[..., 2])
    override("a", ignore=str(tmp_path / "mask.png"))
    assert names(PICTURE) == ["green"]
    yellow = toy.picture()
    yellow[:30, :40] = (0, 250, 255)
    override("a", class_thresholds="red=0.0002,green=0.0001")
    assert names(yellow) == ["green", "red"]
    assert probe.set_parameter("agnostic_nms", True).successful
    assert names(yellow) == ["red"]
    assert probe.set_parameter("agnostic_nms", False).successful
