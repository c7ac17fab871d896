"""The sensors of the generated drive's robot, and where they are mounted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.tools.drive.world import ROBOT_FRAME, START_NS, pose

MOUNTS = {
    "left_link": (ROBOT_FRAME, pose((0.2, 0.08, 0.85), pitch=1, yaw=22)),
    "left_color_optical_frame": ("left_link", pose((0, 0, 0), roll=-90, yaw=-90)),
    "right_link": (ROBOT_FRAME, pose((0.2, -0.08, 0.8), pitch=-1, yaw=-22)),
    "right_color_optical_frame": ("right_link", pose((0, 0, 0), roll=-90, yaw=-90)),
    "right_depth_optical_frame": ("right_link", pose((0, -0.06, 0), roll=-90.3, yaw=-89.6)),
    "lidar": (ROBOT_FRAME, pose((0.05, 0, 1.1))),
}
"""Each frame's parent, and the matrix that takes its points there."""


@dataclass(frozen=True)
class Sensor:
    """Something that publishes at a steady rate."""

    topic: str
    frame_id: str
    rate_hz: float
    phase_ms: int
    """From the start of the drive to the first stamp."""
    latency_ms: int
    """The usual time from a stamp until its message is recorded."""

    def stamps(self, seconds: float) -> range:
        return range(START_NS + self.phase_ms * 10**6, START_NS + round(seconds * 1e9), round(1e9 / self.rate_hz))

    @cached_property
    def mount(self) -> Floats:
        """The matrix that takes points from the sensor's frame to base_link."""
        frame = self.frame_id
        matrix = np.eye(4)
        while frame != ROBOT_FRAME:
            frame, step = MOUNTS[frame]
            matrix = step @ matrix
        return matrix


@dataclass(frozen=True)
class Pinhole(Sensor):
    """A camera without distortion, for colour or for depth."""

    width: int = 424
    height: int = 240
    focal: float = 303.0

    @property
    def matrix(self) -> Floats:
        """CameraInfo's K. As on a real camera, the axis misses the middle of the image a little."""
        return np.array([[self.focal, 0, self.width / 2 + 1.5], [0, self.focal, self.height / 2 - 2], [0, 0, 1]])

    def rays(self) -> Floats:
        """The direction through each pixel's centre, row by row, with a z of 1."""
        rows, columns = np.indices((self.height, self.width)).reshape(2, -1)
        return np.column_stack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(self.matrix).T


class Lidar(Sensor):
    """A lidar of 16 rings that looks ahead, and takes each cloud in an instant."""

    def rays(self) -> Floats:
        """Each beam's direction, with a length of 1."""
        up, left = np.radians(np.mgrid[-15:16:2, -60:60:0.4]).reshape(2, -1)
        return np.column_stack([np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up)])


COLOUR = {
    "left": Pinhole("/left/color/image_raw", "left_color_optical_frame", 15, 30, 18),
    "right": Pinhole("/right/color/image_raw", "right_color_optical_frame", 12, 71, 24),
}
DEPTH = {
    "left": Pinhole("/left/depth/image_rect_raw", "left_color_optical_frame", 15, 33, 23),
    "right": Pinhole("/right/depth/image_rect_raw", "right_depth_optical_frame", 12, 67, 21, 320, 180, 195.0),
}
LIDAR = Lidar("/lidar/points", "lidar", 10, 12, 30)
ODOMETRY = Sensor("/tf", ROBOT_FRAME, 50, 0, 3)
