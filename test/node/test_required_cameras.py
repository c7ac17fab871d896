"""The real node publishes objects and obstacles only while each required camera has just looked."""

from contextlib import contextmanager

import numpy as np
import pytest

from support.drive import Robot, stamp_of, states_of
from support.ros import NodeProcess, Probe, wait_for
from tkdnn_ros.tools.drive import START_NS, truth

pytestmark = pytest.mark.ros

RIGHT = ["/right/color/image_raw"]
OK = 0
ERROR = 2


@contextmanager
def running(drive, **parameters):
    from sensor_msgs.msg import PointCloud2
    from vision_msgs.msg import Detection2DArray

    with Probe() as probe:
        robot = Robot(probe, drive)
        robot.probe = probe
        robot.obstacles = probe.listen(PointCloud2, "/detector/obstacles")
        robot.located = probe.listen(Detection2DArray, "/detector/left/located")
        assert probe.diagnostics == []
        with NodeProcess("--params-file", drive / "params.yaml", backend="cpu", **parameters) as node:
            node.wait_for_log("Active.", 300)
            robot.connect(everything=parameters.get("locate") != "ground")
            yield robot
            assert node.stop()[0] == 0 and "Traceback" not in node.log


def play_to_a_scene(robot, start, end, without=()):
    robot.play(start, end, without)
    for messages in (robot.states, robot.obstacles):
        wait_for(lambda each=messages: each and stamp_of(each[-1]) > START_NS + (end - 0.2) * 1e9, "a scene")


def status(robot, level, since=None):
    return robot.probe.diagnostic("/detector: objects", lambda each: each["level"] == level, since=since)


def people_near(cloud):
    """How many of the people have an obstacle's point near them."""
    points = np.frombuffer(bytes(cloud.data), "<f4").reshape(-1, 3)[:, :2]
    places = [position[:2] for position, _ in truth(stamp_of(cloud)).values()]
    return sum(bool((np.linalg.norm(points - place, axis=1) < 0.7).any()) for place in places)


def test_a_silent_camera_stops_the_topics_and_is_named_until_it_is_paused_or_back(drive):
    with running(drive) as robot:
        robot.play(0, 0.5, without=RIGHT)
        found = robot.probe.diagnostic("/detector: objects", lambda each: "right" in each["missing"])
        assert (found["level"], found["required"]) == (ERROR, "left,right")
        assert "Camera right: no usable frame has come yet" in found["message"]
        wait_for(lambda: robot.located)
        assert not robot.states and not robot.obstacles

        since = len(robot.probe.diagnostics)
        play_to_a_scene(robot, 0.5, 1.5)
        assert status(robot, OK, since)["missing"] == ""

        robot.play(1.5, 2.5, without=RIGHT)
        wait_for(lambda: stamp_of(robot.located[-1]) > START_NS + 2.35e9, "the last frame")
        assert stamp_of(robot.states[-1]) < START_NS + 1.85e9 and stamp_of(robot.obstacles[-1]) < START_NS + 1.85e9

        assert robot.probe.set_parameter("camera.right.enabled", False).successful
        since = len(robot.probe.diagnostics)
        play_to_a_scene(robot, 2.5, 3, without=RIGHT)
        assert status(robot, OK, since)["required"] == "left"


def test_the_topics_go_on_without_a_camera_that_is_not_required_and_boxes_are_located(drive):
    with running(drive, **{"camera.right.required": "false"}) as robot:
        since = len(robot.probe.diagnostics)
        play_to_a_scene(robot, 0, 2.5, without=RIGHT)
        assert status(robot, OK, since)["required"] == "left"
        boxes = robot.boxes["left"][-1]
        (located,) = wait_for(lambda: [each for each in robot.located if stamp_of(each) == stamp_of(boxes)])
        assert located.header.frame_id == "odom" and located.detections
        assert [each.bbox for each in located.detections] == [each.bbox for each in boxes.detections]
        for each in located.detections:
            at = each.results[0].pose.pose.position
            offsets = [np.array([at.x, at.y, at.z]) - place for place, _ in truth(stamp_of(located)).values()]
            assert np.linalg.norm(offsets, axis=1).min() < 0.3
            assert int(each.id) in states_of(robot.states[-1])["id"]


@pytest.mark.parametrize("locate", ["depth", "ground"])
def test_classes_thins_boxes_and_objects_but_never_obstacles(drive, locate):
    with running(drive, locate=locate, classes="unknown") as robot:
        play_to_a_scene(robot, 0, 3)
        assert not any(each.detections for boxes in robot.boxes.values() for each in boxes)
        assert set(states_of(robot.states[-1])["class"].tolist()) <= {4294967295}
        assert people_near(robot.obstacles[-1]) == 2
