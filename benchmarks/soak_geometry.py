"""What one of the soak's cameras sends for `locate:=depth`: its place on a robot that stands still, and a wall."""

import node_rig as rig
import numpy as np
from geometry_msgs.msg import TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage

from support.ros import image_message

_WALL_MM = 4000
_DEPTH_SHAPE = (120, 160)
_LOOKING_AHEAD = {"x": -0.5, "y": 0.5, "z": -0.5, "w": 0.5}


def depth_topic(number):
    return f"/cam{number}/depth/image_rect_raw"


class SoakGeometry:
    def __init__(self, probe, number):
        self._frame = f"cam{number}"
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        transforms = [_transform("odom", "base_link"), _transform("base_link", self._frame)]
        place = transforms[1].transform
        place.translation.y, place.translation.z = 10.0 * number, 1.0
        place.rotation = type(place.rotation)(**_LOOKING_AHEAD)
        probe.publisher(TFMessage, "/tf_static", latched).publish(TFMessage(transforms=transforms))
        self._info = probe.publisher(CameraInfo, f"/cam{number}/camera_info")
        self._depth_info = probe.publisher(CameraInfo, f"/cam{number}/depth/camera_info")
        self._depth = probe.publisher(Image, depth_topic(number))
        wall = image_message(np.full(_DEPTH_SHAPE, _WALL_MM, np.uint16), "16UC1")
        wall.header.frame_id = self._frame
        self._wall, self._wall_info = serialize_message(wall), self.info_for(*_DEPTH_SHAPE[::-1])

    def info_for(self, width, height):
        """The serialised CameraInfo of a image of this size."""
        matrix = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1.0]])
        info = CameraInfo(width=width, height=height, k=matrix.ravel(), r=np.eye(3).ravel())
        info.p, info.header.frame_id = np.pad(matrix, [(0, 0), (0, 1)]).ravel(), self._frame
        return serialize_message(info)

    def send(self, info, stamp_ns):
        for publisher, message in ((self._info, info), (self._depth_info, self._wall_info), (self._depth, self._wall)):
            publisher.publish(rig.stamped(message, stamp_ns))


def _transform(parent, child):
    transform = TransformStamped(child_frame_id=child)
    transform.header.frame_id = parent
    return transform
