"""What the sensors and the transforms say at one frame's stamp. A pose is a 4 x 4 matrix into the target frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats


@dataclass(frozen=True, eq=False)
class DepthImage:
    """Depth along the optical axis. Only the pixels that are asked for are turned into metres."""

    frame_id: str
    pixels: NDArray[Any]
    """Rows by columns: floats are metres, and integers are millimetres unless `inverse` is given."""
    inverse: tuple[float, float] | None = None
    """A and B of compressedDepth's quantisation, where metres = A / (pixel - B)."""

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @property
    def is_float(self) -> bool:
        return self.pixels.dtype.kind == "f"

    def metres(self, rows: Any = slice(None), columns: Any = slice(None)) -> Floats:
        """The depth at these pixels, or else at all of them, with NaN where there is no reading."""
        if not (self.inverse or self.is_float):
            millimetres = self.pixels[rows, columns]
            return np.where(millimetres > 0, millimetres / 1000, np.nan)
        with np.errstate(all="ignore"):
            stored = self.pixels[rows, columns].astype(np.float64)
            depth = self.inverse[0] / (stored - self.inverse[1]) if self.inverse else stored
            return np.where((stored > 0) & (depth > 0) & (depth < np.inf), depth, np.nan)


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
