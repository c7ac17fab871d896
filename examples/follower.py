"""Locks on to one person, publishes their pose on `detected_dynamic_pose`, and is silent while it has lost them.

python3 follower.py --ros-args -p detector:=/detector

The detector needs `locate`, and `reid_model` to know the person again. Nav2's following server takes the pose.
The follower chooses the nearest person, and then never another by itself. To choose again, or to name an id:

ros2 param set /follower person_id -1

`base_frame` must be the detector's `target_frame`, or its child on /tf.
"""

import math
import signal
from threading import Event

import numpy as np
import rclpy
from geometry_msgs.msg import PoseStamped
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from sensor_msgs.msg import PointCloud2
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray

NOBODY = -1
SETTLED_S = 1.0
"""How long someone is listed before they can be chosen. Until then, their id may give way to the one that they had."""
LOST_S = 0.3
"""For how long a predicted place is still good."""


def seconds(header):
    return header.stamp.sec + header.stamp.nanosec / 1e9


def people_in_view(objects, states):
    """The pose of each person by id, without those whom the detector only predicts. Both messages are of one moment."""
    offset = next(field.offset for field in states.fields if field.name == "unseen_s")
    unseen_s = np.frombuffer(states.data, np.float32)[offset // 4 :: states.point_step // 4]
    return {
        int(each.id): each.bbox.center
        for each, age in zip(objects.detections, unseen_s, strict=True)
        if each.results[0].hypothesis.class_id == "person" and age <= LOST_S
    }


class Follower(Node):
    """Publishes a pose for each list of objects that has its person in view, and logs when that changes."""

    def __init__(self):
        super().__init__("follower")
        detector = self.declare_parameter("detector", "/detector").value
        self.base_frame = self.declare_parameter("base_frame", "base_link").value
        self.declare_parameter("person_id", NOBODY)
        self.inbox = {}  # the newest message of each of the two topics
        self.robot = {}  # its place in each parent frame
        self.listed_since = {}
        self.status = None
        self.create_subscription(Detection3DArray, f"{detector}/objects", self.on_message, 1)
        self.create_subscription(PointCloud2, f"{detector}/object_states", self.on_message, 1)
        self.create_subscription(TFMessage, "/tf", self.on_transforms, 100)
        self.poses = self.create_publisher(PoseStamped, "detected_dynamic_pose", 1)

    def on_transforms(self, message):
        for each in message.transforms:
            if each.child_frame_id == self.base_frame:
                self.robot[each.header.frame_id] = (each.transform.translation.x, each.transform.translation.y)

    def on_message(self, message):
        self.inbox[type(message)] = message
        if len(self.inbox) == 2 and self.inbox[Detection3DArray].header == self.inbox[PointCloud2].header:
            self.follow(message.header, people_in_view(self.inbox.pop(Detection3DArray), self.inbox.pop(PointCloud2)))

    def follow(self, header, people):
        now = seconds(header)
        self.listed_since = {person: min(self.listed_since.get(person, now), now) for person in people}
        person = self.get_parameter("person_id").value
        if person == NOBODY:
            person = self.choose(header, people)
        if person in people:
            self.poses.publish(PoseStamped(header=header, pose=people[person]))
        if person != NOBODY:
            self.report(f"{'following' if person in people else 'lost'} {person}")

    def choose(self, header, people):
        """Locks on to the nearest person, once they have been listed for a while."""
        robot = (0, 0) if header.frame_id == self.base_frame else self.robot.get(header.frame_id)
        if robot is None:
            self.report(f"/tf has no {self.base_frame} in {header.frame_id}")
            return NOBODY
        distances = {person: math.dist(robot, (pose.position.x, pose.position.y)) for person, pose in people.items()}
        nearest = min(distances, key=distances.get, default=NOBODY)
        if nearest == NOBODY or seconds(header) - self.listed_since[nearest] < SETTLED_S:
            self.report("waiting for a person")
            return NOBODY
        self.set_parameters([Parameter("person_id", value=nearest)])
        return nearest

    def report(self, status):
        if status != self.status:
            self.get_logger().info(status)
        self.status = status


if __name__ == "__main__":
    ended = Event()  # a KeyboardInterrupt inside rclpy can come out as a RuntimeError
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: ended.set())
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    executor = SingleThreadedExecutor()
    executor.add_node(Follower())
    while not ended.is_set():
        executor.spin_once(timeout_sec=0.1)
