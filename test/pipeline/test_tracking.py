"""The tracking stage on a robot that jerks round, with real transforms and a real calibration."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from tkdnn_ros import Detections
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import TF, TF_STATIC, Camera, CameraTopics
from tkdnn_ros.messages.geometry import encode_camera_info
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_model import CameraInfo
from tkdnn_ros.pipeline.batch import Batch, FrameResult
from tkdnn_ros.pipeline.geometry import Geometry
from tkdnn_ros.pipeline.tracking import Tracking

STORE = get_typestore(Stores.ROS2_HUMBLE)
CAMERA = Camera(topic="/front/image_raw", name="front")
K = np.array([[600.0, 0, 640], [0, 600, 360], [0, 0, 1]])
START_NS = 1_700_000_000 * 10**9
FRAME_NS = 100_000_000
YAWS = [0, 0, 0, 0, 0, 15, 15, 0, -15, 0, 0]
"""Degrees in each frame. Each jerk puts every person where a neighbour was."""


def make(kind, *fields):
    return STORE.types[kind.replace("/", "/msg/")](*fields)


class Robot:
    """Three people stand 15 degrees apart before it."""

    def __init__(self, frame="optical", **settings):
        inputs = CameraTopics.of(CAMERA, PipelineOptions(), str)
        self.frame = frame
        self.geometry = Geometry({CAMERA.name: inputs})
        self.tracking = Tracking(self.geometry, "odom", itertools.count(1), **settings)
        info = CameraInfo(frame, 1280, 720, "plumb_bob", (0.0,) * 5, (*K.flat,), (0.0,) * 9, (0.0,) * 12)
        self.geometry.add(inputs.info, memoryview(encode_camera_info(Header.at(0, frame), info)))
        self.link(TF_STATIC, "base_link", "camera_link", 0, (0, 0, 0))
        self.link(TF_STATIC, "camera_link", "optical", 0, (-90, 0, -90))

    def link(self, topic, parent, child, stamp_ns, degrees, place=(0, 0, 0)):
        header = make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), parent)
        turn = make("geometry_msgs/Quaternion", *Rotation.from_euler("xyz", degrees, degrees=True).as_quat())
        motion = make("geometry_msgs/Transform", make("geometry_msgs/Vector3", *place), turn)
        message = make("tf2_msgs/TFMessage", [make("geometry_msgs/TransformStamped", header, child, motion)])
        self.geometry.add(topic, memoryview(bytes(STORE.serialize_cdr(message, message.__msgtype__))))

    def turn(self, stamp_ns, yaw):
        self.link(TF, "odom", "base_link", stamp_ns, (0, 0, yaw))

    def ids(self, stamp_ns, yaw):
        x = 640 + 600 * np.tan(np.radians(yaw + np.array([[-15], [0], [15]])))
        boxes = np.float32(x * [1, 0, 1, 0] + [-20, 310, 20, 410])
        return self.track(stamp_ns, boxes)

    def track(self, stamp_ns, boxes):
        found = Detections(boxes, np.full(3, 0.9, np.float32), np.zeros(3, np.int32), ("person",))
        config = SimpleNamespace(inference=SimpleNamespace(thresholds=np.float32([0.3])))
        result = FrameResult(InputFrame(CAMERA, Header.at(stamp_ns, self.frame), None), config, found, (1280, 720))
        self.tracking.process(Batch([result], float))
        return result.detections.track_id.tolist()


@pytest.mark.parametrize("frame", ["optical", "camera_link"])
@pytest.mark.parametrize("late_ns", [0, 50_000_000], ids=["in time", "late"])
def test_the_robots_turn_is_taken_out(frame, late_ns):
    robot = Robot(frame)
    for step, yaw in enumerate(YAWS):
        stamp_ns = START_NS + step * FRAME_NS
        robot.turn(stamp_ns - late_ns, yaw)
        assert robot.ids(stamp_ns, yaw) == ([1, 2, 3] if step else [-1] * 3)


def people(ahead, lefts):
    """The boxes of people who are 1.7 m tall, before a camera at half that height."""
    x = 640 - 600 * np.array(lefts)[:, None] / ahead
    return np.float32(x * [1, 0, 1, 0] + [0, 360, 0, 360] + np.array([-0.25, -0.85, 0.25, 0.85]) * 600 / ahead)


@pytest.mark.parametrize(("is_told", "expected"), [(True, [1, 2, 3]), (False, [2, 3, -1])])
def test_the_robots_travel_is_taken_out(is_told, expected):
    """It faces along y, and steps 1 m to its right, which puts each person where a neighbour was."""
    robot = Robot()
    for step, aside in enumerate([0, 0, 0, 0, 0, 1]):
        stamp_ns = START_NS + 5 * step * FRAME_NS
        robot.link(TF, "odom", "base_link", stamp_ns, (0, 0, 90), (5 + aside * is_told, 7, 0))
        found = robot.track(stamp_ns, people(6, np.array([-1, 0, 1]) + aside))
    assert found == expected


def test_a_jump_of_the_robots_pose_moves_no_track():
    robot = Robot()
    for step in range(12):
        stamp_ns = START_NS + step * FRAME_NS
        robot.link(TF, "odom", "base_link", stamp_ns, (0, 0, 0), (0, int(step > 6), 0))
        assert robot.track(stamp_ns, people(6, [-1, 0, 1])) == ([1, 2, 3] if step else [-1] * 3)


def test_without_transforms_the_same_turn_passes_ids_on():
    robot = Robot()
    found = [robot.ids(START_NS + step * FRAME_NS, yaw) for step, yaw in enumerate(YAWS)]
    assert found[4:6] == [[1, 2, 3], [2, 3, -1]]


@pytest.mark.parametrize("error_ns", [-400_000_000, 100 * 10**9])
def test_the_turn_across_a_stray_stamp_is_taken_out_once(error_ns):
    robot = Robot()
    for step, yaw in enumerate(YAWS):
        stamp_ns = START_NS + step * FRAME_NS
        robot.turn(stamp_ns, yaw)
        found = robot.ids(stamp_ns + error_ns * (step == 5), yaw)
        assert found == ([-1] * 3 if step in (0, 5) else [1, 2, 3])


@pytest.mark.parametrize(("lifetime_s", "expected"), [(1, [-1] * 3), (8, [1, 2, 3])])
def test_the_lifetime_reaches_each_tracker(lifetime_s, expected):
    robot = Robot(lifetime_s=lifetime_s)
    for step in range(5):
        robot.ids(START_NS + step * FRAME_NS, 0)
    assert robot.ids(START_NS + 5 * 10**9, 0) == expected
