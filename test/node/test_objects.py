"""The real node on the generated drive, with real messages on /tf and /tf_static."""

import time

import numpy as np
import pytest

from support import bags
from support.cli import tkdnn
from support.drive import entries, stamp_of, states_of, worst_errors
from support.ros import NodeProcess, Probe, wait_for
from tkdnn_ros.tools.drive import START_NS

pytestmark = pytest.mark.ros


class Robot:
    """Publishes the drive's messages, each frame once the one before has been answered, so that none is dropped."""

    def __init__(self, probe, drive):
        from rclpy.qos import DurabilityPolicy, QoSProfile
        from sensor_msgs.msg import PointCloud2
        from vision_msgs.msg import Detection2DArray

        from tkdnn_ros.node.endpoints import message_class

        self._entries = [each for each in entries(drive / "bag") if "lidar" not in each[0]]
        self._publishers = {}
        for topic, message_type in {each[:2] for each in self._entries}:
            durability = DurabilityPolicy.TRANSIENT_LOCAL if topic == "/tf_static" else DurabilityPolicy.VOLATILE
            self._publishers[topic] = probe.publisher(
                message_class(message_type), topic, QoSProfile(depth=100, durability=durability)
            )
        self._publishers["/tf_static"].publish(next(each[3] for each in self._entries if each[0] == "/tf_static"))
        self.boxes = {
            name: probe.listen(Detection2DArray, f"/detector/{name}/detections") for name in ("left", "right")
        }
        self.states = probe.listen(PointCloud2, "/detector/object_states")

    def connect(self):
        wait_for(lambda: all(each.get_subscription_count() for each in self._publishers.values()), "the subscriptions")
        time.sleep(0.5)  # for the node to discover this side too

    def play(self, start, end, without=()):
        for topic, _, time_ns, data in self._entries:
            if start <= (time_ns - START_NS) / 1e9 < end and topic != "/tf_static" and topic not in without:
                boxes = self.boxes[topic.split("/")[1]] if topic.endswith("color/image_raw") else None
                before = len(boxes or ())
                self._publishers[topic].publish(data)
                if boxes is not None:
                    wait_for(lambda boxes=boxes, before=before: len(boxes) > before, "boxes")
                    time.sleep(0.01)


@pytest.fixture(params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def robot(drive, request, tmp_path):
    with Probe() as probe:
        made = Robot(probe, drive)  # before the node, which must get the static transforms all the same
        options = {"backend": request.param, "optimization_level": 0, "engine_dir": tmp_path, "batch_timeout_ms": 0}
        with NodeProcess("--params-file", drive / "params.yaml", **options) as node:
            node.wait_for_log("Active.", 300)
            made.connect()
            made.probe = probe
            yield made
            assert node.stop()[0] == 0 and "Traceback" not in node.log


def test_it_finds_both_people_as_replay_does(robot, drive, tmp_path):
    robot.play(0, 7)
    flags = ("--params-file", drive / "params.yaml", "--backend=cpu", "-o", tmp_path / "out")
    tkdnn("replay", drive / "model.yaml", drive / "bag", *flags)
    offline = [each for _, each in bags.decode_with_mcap(tmp_path / "out")["/detector/object_states"]]
    wait_for(lambda: stamp_of(robot.states[-1]) == stamp_of(offline[-1]), "the last frame's objects")
    assert (worst_errors(robot.states) < (0.3, 0.25)).all()
    live, replayed = states_of(robot.states[-1]), states_of(offline[-1])
    assert live["id"].tolist() == replayed["id"].tolist()
    assert all(np.allclose(live[name], replayed[name], atol=0.03) for name in ("position", "velocity", "size"))


def test_without_geometry_the_boxes_go_on_and_the_cause_is_named_until_it_is_back(robot):
    def expect(cause, words):
        status = robot.probe.diagnostic("/detector: camera left", lambda status: status["cause"] == cause, since=since)
        assert words in status["message"]

    depth = ["/left/depth/image_rect_raw", "/right/depth/image_rect_raw"]
    since = len(robot.probe.diagnostics)
    robot.play(0, 0.5, without=["/left/color/camera_info", "/right/color/camera_info"])
    expect("no_camera_info", "/left/color/camera_info")
    robot.play(0.5, 1, without=depth)
    expect("out_of_step", "/left/depth/image_rect_raw")
    assert robot.boxes["left"][-1].detections[0].id and all(stamp_of(each) < START_NS + 0.7e9 for each in robot.states)
    robot.play(1, 2)
    wait_for(lambda: robot.states and stamp_of(robot.states[-1]) > START_NS + 1.8e9, "objects again")
    first_ids = set(states_of(robot.states[-1])["id"])
    robot.play(0, 0.9)  # the bag loops
    wait_for(lambda: START_NS + 0.7e9 < stamp_of(robot.states[-1]) < START_NS + 1e9, "objects after the jump")
    again = set(states_of(robot.states[-1])["id"])
    assert len(first_ids) == len(again) == 2 and not first_ids & again
