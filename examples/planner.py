"""Publishes `stop`: true while an obstacle is in the robot's way, and while the detector is silent.

python3 planner.py --ros-args -r obstacles:=/detector/obstacles -p robot_radius:=0.35 -p speed:=0.5 -p horizon_s:=2.0

`base_frame` must be the detector's `target_frame`, or its child on /tf.
With no geometry, it can stop while a person fills a tenth of the image instead:

python3 planner.py --ros-args -r detections:=/detector/front/detections -p width:=1280 -p height:=720
"""

import signal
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


def seconds(header):
    return header.stamp.sec + header.stamp.nanosec / 1e9


def seen_from(pose, points):
    """Points on the ground, as complex numbers, in the frame of a robot at this Transform."""
    q = pose.rotation
    heading = np.arctan2(2 * (q.w * q.z + q.x * q.y), 1 - 2 * (q.y**2 + q.z**2))
    return (points - complex(pose.translation.x, pose.translation.y)) * np.exp(-1j * heading)


class Planner(Node):
    """Decides 20 times a second, and logs why it stops."""

    def __init__(self):
        super().__init__("planner")
        self.base_frame = self.declare_parameter("base_frame", "base_link").value
        self.radius = self.declare_parameter("robot_radius", 0.35).value
        self.way_m = self.declare_parameter("speed", 0.5).value * self.declare_parameter("horizon_s", 2.0).value
        self.image_area = self.declare_parameter("width", 640).value * self.declare_parameter("height", 480).value
        self.inbox = {}  # the newest message of each kind, and when it came
        self.rules = []
        if boxes := self.remapped("detections"):
            self.follow(Detection2DArray, boxes, "detections")
            self.follow(DiagnosticArray, boxes.rpartition("/")[0] + "/timing", "timing")
            self.rules.append(self.check_boxes)
        beside_states = self.remapped("object_states").replace("/object_states", "/obstacles")
        if (obstacles := self.remapped("obstacles") or beside_states) or not boxes:
            self.follow(PointCloud2, obstacles or "detector/obstacles", "obstacles")
            self.create_subscription(TFMessage, "/tf", self.on_transforms, 100)
            self.rules.append(self.check_obstacles)
        self.reason = None
        self.stop = self.create_publisher(Bool, "stop", 1)
        self.create_timer(0.05, self.decide)

    def remapped(self, name):
        topic = self.resolve_topic_name(name)
        return "" if topic == self.resolve_topic_name(name, only_expand=True) else topic

    def follow(self, message_type, topic, kind):
        self.create_subscription(message_type, topic, lambda message: self.keep(kind, message), 1)

    def on_transforms(self, message):
        for each in message.transforms:
            self.keep((each.header.frame_id, each.child_frame_id), each)

    def keep(self, kind, message):
        self.inbox[kind] = (message, self.get_clock().now())

    def fresh(self, kind):
        """The newest message of a kind, or None if none has come of late."""
        now = self.get_clock().now()
        message, arrival = self.inbox.get(kind, (None, now))
        return message if abs((now - arrival).nanoseconds) <= STALE_S * 1e9 else None

    def check_obstacles(self):
        if not (cloud := self.fresh("obstacles")):
            return "no obstacles arrive: see /diagnostics"
        xyz = np.frombuffer(cloud.data, np.float32).reshape(-1, 3)
        points = xyz[:, 0] + 1j * xyz[:, 1]
        if cloud.header.frame_id != self.base_frame:
            if not (pose := self.fresh((cloud.header.frame_id, self.base_frame))):
                return f"/tf has no {self.base_frame} in {cloud.header.frame_id}"
            if abs(seconds(pose.header) - seconds(cloud.header)) > STALE_S:
                return "the stamps of the obstacles and of /tf are far apart"
            points = seen_from(pose.transform, points)
        nearest_on_way = points.real.clip(*sorted([0, self.way_m]))
        return "an obstacle is in the way" if (abs(points - nearest_on_way) < self.radius).any() else ""

    def check_boxes(self):
        if not (boxes := self.fresh("detections")) or not (timing := self.fresh("timing")):
            return "no detections arrive"
        if timing.status[0].level != DiagnosticStatus.OK:  # a black image has no boxes either
            return f"the image is {timing.status[0].message}"
        people = [found.bbox for found in boxes.detections if found.results[0].hypothesis.class_id == "person"]
        return "a person is near" if any(box.size_x * box.size_y >= 0.1 * self.image_area for box in people) else ""

    def decide(self):
        reason = "; ".join(filter(None, (rule() for rule in self.rules)))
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
