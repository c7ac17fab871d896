import json
import os
import re
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from support import bags, cli, toy
from support.cameras import needs_gstreamer
from support.cli import assert_refused, flags
from support.cli import tkdnn_process as tkdnn
from support.processes import Process, wait_for
from tkdnn_ros.tools.drive import CART

pytestmark = pytest.mark.ros

SQUARES = [("red", 1, 2), ("green", 6, 3), ("blue", 4, 7)]


@pytest.fixture
def pictures(tmp_path):
    folder = tmp_path / "my pictures"
    folder.mkdir()
    for number, square in enumerate(SQUARES):
        cv2.imwrite(str(folder / f"{number}.png"), toy.picture(square))
    return folder


def demo(folder, *arguments):
    result = tkdnn("demo", *arguments, "--draw", folder / "out", "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def assert_found(lines, squares):
    for line, (colour, *cell) in zip(lines, squares, strict=True):
        [box] = line["detections"]
        assert box["class_name"] == colour
        assert box["xyxy"] == pytest.approx(toy.box(*cell), abs=0.5)
        assert 0 < line["timing"]["inference_ms"] < line["timing"]["total_ms"]


def assert_drawn(line, square):
    change = cv2.absdiff(cv2.imread(line["picture"]), toy.picture(square))
    x1, y1, x2, _ = map(round, toy.box(*square[1:]))
    assert change[y1 - 8 : y1, x1:x2].mean() > 50, "the caption stands above the box"
    assert change[:20].mean() < 2


def test_two_cameras_get_their_boxes_timing_and_pictures(toy_model, pictures, tmp_path):
    lines, _ = demo(tmp_path, toy_model, pictures, "--backend=cpu")
    assert [line["camera"] for line in lines] == ["camera1", "camera2", "camera1"]
    assert_found(lines, SQUARES)
    for line, square in zip(lines, SQUARES, strict=True):
        assert_drawn(line, square)


@pytest.mark.gpu
def test_it_runs_on_tensorrt(toy_model, pictures, tmp_path, gpu_options):
    lines, log = demo(tmp_path, toy_model, pictures, "--precision=fp16", "--max-batch=4", *flags(gpu_options))
    assert "backend tensorrt" in log
    assert_found(lines, SQUARES)


def test_each_topic_of_a_bag_keeps_its_camera(toy_model, tmp_path):
    entries = [*bags.toy_drive([0, 1], [bags.FRONT]), *bags.toy_drive(range(2, 9))]
    lines, _ = demo(tmp_path, toy_model, bags.write_bag(tmp_path / "drive", entries), "--backend=cpu", "--frames=6")
    sent = [(topic, (time_ns - bags.EPOCH_NS) // bags.PERIOD_NS) for topic, time_ns, _ in entries[:6]]
    assert [line["camera"] for line in lines] == ["camera1" if topic == bags.FRONT else "camera2" for topic, _ in sent]
    assert_found(lines, [bags.toy_square(*each) for each in sent])


@needs_gstreamer
def test_the_node_opens_a_camera_and_the_demo_saves_what_it_drew(toy_model, pictures, tmp_path):
    source = f'gst:filesrc location="{pictures}/0.png" ! pngdec ! imagefreeze is-live=true'
    lines, _ = demo(tmp_path, toy_model, source, "--backend=cpu", "--frames=3")
    assert [(line["source"], line["frame"]) for line in lines] == [(source, 0), (source, 1), (source, 2)]
    assert {line["camera"] for line in lines} == {"camera1"}
    assert_found(lines, SQUARES[:1] * 3)
    assert_drawn(lines[-1], SQUARES[0])


@pytest.mark.slow
@needs_gstreamer
def test_a_camera_that_is_not_there_ends_the_demo(toy_model, tmp_path):
    result = tkdnn("demo", toy_model, f"v4l2://{tmp_path}/video9", "--backend=cpu", "--draw", tmp_path / "out")
    assert_refused(result, f"{tmp_path}/video9")
    assert "keeps trying" not in result.stderr.splitlines()[-1]


def test_the_drive_gives_ids_and_metres_and_the_planner_stops_for_a_cart_and_a_dead_camera(drive, tmp_path):
    result = tkdnn("demo", "--objects", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "generated" in result.stdout and "toy model" in result.stdout
    lines = [line.split() for line in result.stdout.splitlines()]

    def rows(class_name):
        return [list(map(float, words[:2] + words[3:])) for words in lines if class_name in words]

    people = json.loads((drive / "truth.json").read_text())["people"].values()
    before_the_cart = rows("person")[:4]
    assert [row[:2] for row in before_the_cart] == [[1, 1], [1, 2], [2, 1], [2, 2]]
    for (seconds, _, x, y, speed, error), person in zip(before_the_cart, [*people] * 2, strict=True):
        true_x, true_y, _ = np.add(person["position"], np.multiply(person["velocity"], seconds))
        assert (x, y) == pytest.approx((true_x, true_y), abs=0.15)
        assert speed == pytest.approx(np.linalg.norm(person["velocity"]), abs=0.15)
        assert 0 < error == pytest.approx(np.hypot(x - true_x, y - true_y), abs=0.04)

    cart = rows("unknown")[:4]
    assert [row[0] for row in cart] == [1, 2, 3, 4] and len({row[1] for row in cart}) == 1
    for seconds, _, x, y, *_ in cart:
        assert (x, y) == pytest.approx(np.add(CART.start, np.multiply(CART.velocity, seconds)), abs=CART.width / 2)

    said = re.findall(r"([\d.]+) +the planner +says (.*?) *$", result.stdout, re.MULTILINE)
    *_, (stopped_s, for_the_cart), (went_s, go), (halted_s, for_the_camera) = said
    assert (for_the_cart, go) == ("stop: an obstacle is in the way", "go")
    assert float(stopped_s) < 3 < float(went_s) < 5, "the cart is straight ahead at 3 s"
    assert for_the_camera.startswith("stop: no obstacles arrive") and 5.5 < float(halted_s) < 6.5

    video = cv2.VideoCapture(str(tmp_path / "demo-output/objects.mp4"))
    assert video.read()[1].shape == (480, 848, 3), "two cameras, the planner, and the view from above"


def test_the_drive_takes_no_model_and_spares_a_video_that_is_not_ours(tmp_path):
    assert_refused(cli.tkdnn("demo", "--objects", "yolo4tiny", "--draw", tmp_path), "its own model")
    (tmp_path / "objects.mp4").write_text("mine")
    assert_refused(cli.tkdnn("demo", "--objects", "--draw", tmp_path), "not overwritten")
    assert (tmp_path / "objects.mp4").read_text() == "mine"


def test_bad_input_is_refused_before_the_node_starts(toy_model, tmp_path):
    (tmp_path / "broken.jpg").write_text("no picture")
    for argument, phrase in (("broken.jpg", "no image"), ("--threshold=7", "threshold"), ("--frames=0", "--frames")):
        result = tkdnn("demo", toy_model, argument, cwd=tmp_path)
        assert_refused(result, phrase)
        assert "Starting" not in result.stderr


def test_a_node_that_cannot_start_ends_the_demo_with_its_reason(toy_model, tmp_path):
    result = tkdnn("demo", toy_model, "--backend=cpu", "--classes=gren", "--draw", tmp_path)
    assert_refused(result, "Did you mean 'green'?", "the detector ended with status 2")


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("terminated", 130), ("node stopped", 2)])
def test_it_ends_cleanly_in_mid_run(toy_model, pictures, tmp_path, ending, status):
    # A shell's background job inherits an ignored SIGINT.
    main = "import signal; signal.signal(2, signal.default_int_handler); import tkdnn_ros.cli.__main__"
    arguments = ["demo", toy_model, *[pictures] * 3000, "--backend=cpu", "--draw", tmp_path / "out"]
    robot = {"ROS_DOMAIN_ID": "7"}
    with Process([sys.executable, "-c", main, *arguments], robot) as process:
        process.wait_for_log("camera2  1.jpg: 1 found in")
        pid = process.popen.pid
        [node] = [each.parent for each in Path("/proc").glob("[0-9]*/stat") if parent_of(each) == pid]
        environment = dict(each.split("=", 1) for each in (node / "environ").read_text().split("\0") if "=" in each)
        assert environment["ROS_DOMAIN_ID"] != "7" and environment["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "LOCALHOST"
        if ending == "ctrl-c":
            os.killpg(pid, signal.SIGINT)
        else:
            os.kill(pid if ending == "terminated" else int(node.name), signal.SIGTERM)
        assert process.wait() == status
        wait_for(lambda: not node.exists(), "the node to end")
    assert "Traceback" not in process.log


def parent_of(stat):
    try:
        return int(stat.read_text().rpartition(")")[2].split()[1])
    except OSError:  # it has just ended
        return None
