"""A simulated robot that drives straight on for as long as a planner lets it, with the real detector between them.

The simulation owns /clock, and waits for both at each step. So a busy machine causes no hit.
"""

import sys
import time

import numpy as np
from scipy.spatial.transform import Rotation

from support import room
from support.data import REPOSITORY
from support.ros import Process, image_message, wait_for

SPEED = 0.5
STEP_S = 0.1
RADIUS = 0.25
_HEIGHT = 0.6
_ACCELERATION = 1.0
_MOUNT = np.array([0.2, 0.0, 0.3])
_MOUNT_ERROR_DEGREES = 1.0
_ROOM_IN_ODOM = Rotation.from_euler("z", 30, degrees=True)
_TOPICS = {
    "picture": "/front/image_raw",
    "depth": "/front/depth/image_rect_raw",
    "info": "/front/camera_info",
    "depth_info": "/front/depth/camera_info",
    "tf": "/tf",
}
NODE_OPTIONS = {"cameras": _TOPICS["picture"], "depth": _TOPICS["depth"], "locate": "depth", "use_sim_time": True}


class Planner(Process):
    """`examples/planner.py`, with its default settings."""

    def __init__(self, probe):
        from std_msgs.msg import Bool

        super().__init__([sys.executable, REPOSITORY / "examples/planner.py", "--ros-args", "-p", "use_sim_time:=true"])
        self._stops = probe.listen(Bool, "/stop")

    def command(self, tick):
        """The speed that it allows once `tick` has moved the clock."""
        self._stops.clear()
        return 0.0 if wait_for(lambda: tick() or self._stops[-1:], "the planner")[0].data else SPEED


class Robot:
    """A disc with an RGB-D camera near its front edge. It starts each trip at the room's origin.

    `commands` are the speeds that the planner has allowed on this trip, and `gap` is the nearest that the robot has
    come to anything while it moved. `failures` says how inputs fail, by their names in `_TOPICS`: `silent`, `zero`,
    `frozen` (the last content with new stamps) or `stuck` (the last message, stamp and all).
    """

    def __init__(self, probe, node, planner):
        from rclpy.qos import DurabilityPolicy, QoSProfile
        from rosgraph_msgs.msg import Clock
        from sensor_msgs.msg import CameraInfo, Image, PointCloud2
        from tf2_msgs.msg import TFMessage
        from vision_msgs.msg import Detection2DArray

        self._planner = planner
        self._camera = room.Camera(_MOUNT_ERROR_DEGREES)
        types = (Image, Image, CameraInfo, CameraInfo, TFMessage)
        self._inputs = {name: probe.publisher(kind, _TOPICS[name]) for name, kind in zip(_TOPICS, types, strict=True)}
        self._clock = probe.publisher(Clock, "/clock")
        self._boxes = probe.listen(Detection2DArray, "/detector/front/detections")
        self._clouds = probe.listen(PointCloud2, "/detector/obstacles")
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        mount = _transform("base_link", "front", _MOUNT, room.OPTICAL)
        probe.publisher(TFMessage, "/tf_static", latched).publish(mount)
        self._now_ns = 1000 * 10**9
        self._room_place = np.array([0.0, 0.0, 1.6])
        self._sent = {}
        is_heard = self._inputs["picture"].get_subscription_count
        wait_for(lambda: is_heard() or node.popen.poll() is not None, "the detector", 600)  # it may build an engine
        assert is_heard(), node.log

    def start(self, *bodies):
        """Begins a trip a minute later and in a new room, and waits there until the planner says go."""
        self._now_ns += (
            60 * 10**9
        )  # or the detector would take the move for a jump of odom, and bring the old room along
        self._room_place[1] += 20
        self.bodies = list(bodies)
        self.failures = {}
        self.x = self.speed = self.seconds = 0.0
        self.gap = np.inf
        self.commands = []
        self.classes = set()  # of all that the model has boxed
        for _ in range(50):
            has_answered = self._sense()
            if self._command() and has_answered:
                return
        raise AssertionError("the robot never sets off")

    def drive(self, seconds, until=lambda: False):
        """Goes on for `seconds` at most. Fails on touching anything."""
        for _ in range(round(seconds / STEP_S)):
            if until():
                return
            self._sense()
            self.commands.append(self._command())
            self.speed += np.clip(self.commands[-1] - self.speed, -_ACCELERATION * STEP_S, _ACCELERATION * STEP_S)
            self.x += self.speed * STEP_S
            self.seconds += STEP_S
            if self.speed > 1e-6:
                self.gap = min([self.gap, *map(self._gap_to, self.bodies)])
            assert self.gap > 0, f"a hit after {self.seconds:.1f} s, at x = {self.x:.2f} m and {self.speed:.2f} m/s"

    def has_stood(self, seconds):
        steps = round(seconds / STEP_S)
        return self.commands[-steps:] == [0] * steps

    def _gap_to(self, body):
        centre = np.array([self.x, 0])
        return np.linalg.norm(centre.clip(*body.footprint(self.seconds, _HEIGHT)) - centre) - RADIUS

    def _stamp(self):
        from builtin_interfaces.msg import Time

        return Time(sec=self._now_ns // 10**9, nanosec=self._now_ns % 10**9)

    def _command(self):
        from rosgraph_msgs.msg import Clock

        self._now_ns += round(STEP_S * 1e9)
        return self._planner.command(lambda: self._clock.publish(Clock(clock=self._stamp())))

    def _messages(self):
        from sensor_msgs.msg import CameraInfo

        image, depth = self._camera.capture(self.bodies, self.seconds, np.add(_MOUNT, [self.x, 0, 0]))
        k = np.array([[room.FOCAL, 0, (room.WIDTH - 1) / 2], [0, room.FOCAL, (room.HEIGHT - 1) / 2], [0, 0, 1]])
        works = {name: self.failures.get(name) != "zero" for name in _TOPICS}
        place = self._room_place + _ROOM_IN_ODOM.apply([self.x, 0, 0])
        messages = {"tf": _transform("odom", "base_link", place, _ROOM_IN_ODOM)}
        for name in ("info", "depth_info"):
            messages[name] = CameraInfo(width=room.WIDTH, height=room.HEIGHT, k=k.ravel() * works[name])
        messages["depth"] = image_message(depth * works["depth"], "16UC1")
        messages["picture"] = image_message(image * works["picture"])
        return messages

    def _sense(self):
        """Publishes the inputs, and returns whether the detector answered with obstacles."""
        stamp = self._stamp()
        self._boxes.clear()
        self._clouds.clear()
        for name, message in self._messages().items():
            failure = self.failures.get(name)
            if failure in ("frozen", "stuck"):
                message = self._sent[name]
            if failure != "stuck":
                header = message.transforms[0].header if name == "tf" else message.header
                header.stamp = stamp
                header.frame_id = header.frame_id or "front"
            if failure != "silent":
                self._inputs[name].publish(message)
            self._sent[name] = message
        if self.failures.get("picture") not in ("silent", "stuck"):
            _arrives(self._boxes, stamp, 10 if self.commands else 1)  # the first frames are lost to discovery
            self.classes |= {box.results[0].hypothesis.class_id for each in self._boxes for box in each.detections}
        may_be_silent = self.failures or not self.commands
        return _arrives(self._clouds, stamp, 0.1 if may_be_silent else 3)


def _arrives(messages, stamp, timeout):
    deadline = time.monotonic() + timeout
    while not (has_come := any(each.header.stamp == stamp for each in messages)) and time.monotonic() < deadline:
        time.sleep(0.003)
    return has_come


def _transform(parent, child, place, turn):
    from geometry_msgs.msg import Quaternion, TransformStamped, Vector3
    from tf2_msgs.msg import TFMessage

    message = TransformStamped(child_frame_id=child)
    message.header.frame_id = parent
    message.transform.translation = Vector3(**dict(zip("xyz", place, strict=True)))
    message.transform.rotation = Quaternion(**dict(zip("xyzw", turn.as_quat(), strict=True)))
    return TFMessage(transforms=[message])
