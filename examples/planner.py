"""Publishes `stop`: true while the robot would hit an object within 2 s, or while its inputs are stale or blind.

python3 planner.py --ros-args -r object_states:=/detector/object_states -p robot_radius:=0.4 -p horizon_s:=2.0

It takes the robot's motion from /tf, where `base_frame` must be a child of the detector's `target_frame`.
With no geometry, it can stop while a person fills a tenth of the picture instead. Remap both topics for both rules.

python3 planner.py --ros-args -r detections:=/detector/front/detections -p width:=1280 -p height:=720
"""

import signal
import time
from collections import deque
from functools import partial
from threading import Event

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Bool
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray

STALE_S = 0.5
MOTION_WINDOW_S = 0.2  # the robot's velocity is its mean over this time


def seconds(header):
    return header.stamp.sec + header.stamp.nanosec / 1e9


def times_to_collision(offsets, velocities, reaches):
    """When each object first comes within its reach of the robot, if both go straight on. Infinity is never."""
    closing = -(offsets * velocities).sum(axis=1)
    gaps = (offsets**2).sum(axis=1) - reaches**2
    discriminants = closing**2 - (velocities**2).sum(axis=1) * gaps
    with np.errstate(all="ignore"):
        times = gaps / (closing + np.sqrt(discriminants))
    return np.select([gaps <= 0, (closing <= 0) | (discriminants < 0)], [0, np.inf], times)


class ObjectRule:
    """Stops on time to collision. The robot and the objects are circles on the ground."""

    def __init__(self, node):
        self.base_frame = node.declare_parameter("base_frame", "base_link").value
        self.robot_radius = node.declare_parameter("robot_radius", 0.4).value
        self.horizon_s = node.declare_parameter("horizon_s", 2.0).value
        self.cloud = self.frame = None
        self.path = deque(maxlen=1000)  # the robot's last places, each as stamp, x and y
        self.cloud_arrival = self.pose_arrival = -np.inf
        node.create_subscription(PointCloud2, "object_states", self.on_objects, 1)
        node.create_subscription(TFMessage, "/tf", self.on_transforms, 100)

    def on_objects(self, cloud):
        if cloud.header.frame_id != self.frame:
            self.frame = cloud.header.frame_id
            self.path.clear()
        self.cloud, self.cloud_arrival = cloud, time.monotonic()

    def on_transforms(self, message):
        for each in message.transforms:
            if (each.header.frame_id, each.child_frame_id) == (self.frame, self.base_frame):
                stamp, place = seconds(each.header), each.transform.translation
                while self.path and stamp <= self.path[-1][0]:  # the clock stood still, or jumped back
                    self.path.pop()
                self.path.append(np.array([stamp, place.x, place.y]))
                while len(self.path) > 2 and stamp - self.path[1][0] >= MOTION_WINDOW_S:
                    self.path.popleft()
                self.pose_arrival = time.monotonic()

    def reason_to_stop(self):
        if time.monotonic() - self.cloud_arrival > STALE_S:
            return "no objects arrive: see /diagnostics"
        if time.monotonic() - self.pose_arrival > STALE_S or len(self.path) < 2:
            return f"/tf has no motion of {self.base_frame} in {self.frame}"
        robot, travelled = self.path[-1], self.path[-1] - self.path[0]
        age = robot[0] - seconds(self.cloud.header)
        if abs(age) > STALE_S:
            return "the stamps of the objects and of /tf are far apart"
        # A row is x y z vx vy vz size_x size_y size_z score, and then two integers.
        rows = np.frombuffer(self.cloud.data, np.float32).reshape(-1, self.cloud.point_step // 4)
        offsets = rows[:, :2] + rows[:, 3:5] * age - robot[1:]
        velocities = rows[:, 3:5] - travelled[1:] / travelled[0]
        reaches = self.robot_radius + np.hypot(rows[:, 6], rows[:, 7]) / 2
        is_clear = (times_to_collision(offsets, velocities, reaches) > self.horizon_s).all()
        return "" if is_clear else "a collision is near"


class BoxRule:
    """Stops while a person fills a tenth of the picture."""

    def __init__(self, node):
        self.picture_area = node.declare_parameter("width", 640).value * node.declare_parameter("height", 480).value
        self.is_near, self.arrival = False, -np.inf
        node.create_subscription(Detection2DArray, "detections", self.on_detections, 1)

    def on_detections(self, message):
        people = [found.bbox for found in message.detections if found.results[0].hypothesis.class_id == "person"]
        self.is_near = any(box.size_x * box.size_y >= 0.1 * self.picture_area for box in people)
        self.arrival = time.monotonic()

    def reason_to_stop(self):
        if time.monotonic() - self.arrival > STALE_S:
            return "no detections arrive"
        return "a person is near" if self.is_near else ""


class SightRule:
    """Stops while a camera's last frame was blind, since a black picture has no boxes either.

    It follows each `timing` topic that is beside `topic` or below it: one camera's for boxes, and all for objects.
    """

    def __init__(self, node, topic):
        self.node, self.folder = node, topic.rpartition("/")[0] + "/"
        self.faults = {}  # by topic
        node.create_timer(0.2, self.find_cameras)

    def find_cameras(self):
        for topic, _ in self.node.get_topic_names_and_types():
            if topic.startswith(self.folder) and topic.endswith("/timing") and topic not in self.faults:
                self.faults[topic] = None
                self.node.create_subscription(DiagnosticArray, topic, partial(self.on_timing, topic), 1)

    def on_timing(self, topic, message):
        (status,) = message.status
        self.faults[topic] = "" if status.level == DiagnosticStatus.OK else f"{topic} says {status.message}"

    def reason_to_stop(self):
        if all(fault is None for fault in self.faults.values()):
            return f"no timing arrives under {self.folder}"
        return "; ".join(filter(None, self.faults.values()))


class Planner(Node):
    """Follows the rule of each topic that is remapped, and logs why it stops."""

    def __init__(self):
        super().__init__("planner")
        rules = {"object_states": ObjectRule, "detections": BoxRule}
        remapped = [
            name for name in rules if self.resolve_topic_name(name) != self.resolve_topic_name(name, only_expand=True)
        ]
        self.rules = []
        for name in remapped or ["detections"]:
            self.rules += [rules[name](self), SightRule(self, self.resolve_topic_name(name))]
        self.reason = None
        self.stop = self.create_publisher(Bool, "stop", 1)
        self.create_timer(0.05, self.decide)

    def decide(self):
        reason = "; ".join(filter(None, (rule.reason_to_stop() for rule in self.rules)))
        self.stop.publish(Bool(data=bool(reason)))
        if reason != self.reason:
            self.get_logger().info(f"stop: {reason}" if reason else "go")
        self.reason = reason


if __name__ == "__main__":
    ended = Event()  # a KeyboardInterrupt inside rclpy can come out as a RuntimeError
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: ended.set())
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    executor = SingleThreadedExecutor()
    executor.add_node(Planner())
    while not ended.is_set():
        executor.spin_once(timeout_sec=0.1)
