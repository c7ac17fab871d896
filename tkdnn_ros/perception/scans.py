"""What the sensors and the transforms say at one frame's stamp. A pose is a 4 x 4 matrix into the target frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.depth_image import DepthImage
from tkdnn_ros.perception.objects import Floats


@dataclass(frozen=True, eq=False)
class DepthScan:
    """A depth image of any size, from the camera itself or from one near it."""

    image: DepthImage
    model: CameraModel
    pose: Floats
    stamp_ns: int


@dataclass(frozen=True, eq=False)
class CloudScan:
    """The N x 3 finite points of a lidar, or of any other cloud, in the sensor's frame as it stood at the stamp."""

    points: NDArray[np.float32]
    pose: Floats
    stamp_ns: int


Scan = DepthScan | CloudScan


@dataclass(frozen=True, eq=False)
class FrameGeometry:
    """All that places one camera frame in metres."""

    camera: CameraModel
    pose: Floats
    """Of the camera's optical frame."""
    ground: Floats
    """The pose of a frame on the robot whose plane z = 0 is the ground, by the transforms."""
    scan: Scan | None
