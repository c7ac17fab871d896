"""What the sensors and the transforms say at one frame's stamp. A pose is a 4 x 4 matrix into the target frame.

A lidar's sweep is first deskewed, which takes the sensor's own motion out of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats

Points = NDArray[np.float32]

_KNOTS = 6
"""Poses looked up in one sweep. At 2 rad/s, a straight line between them is off by 2 mm at 10 m."""
_STEPS = 512
_BLEND = np.maximum(1 - abs(np.linspace(0, _KNOTS - 1, _STEPS)[:, None] - np.arange(_KNOTS)), 0)
"""Each knot's share in each step of the sweep."""
_STILL = 1e-5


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


class Sweep(NamedTuple):
    """The returns of one cloud."""

    points: Points
    """N x 3 and C-contiguous, each in the sensor's frame as it stood when the point was measured."""
    times: Floats | None = None
    """Each point's seconds after the stamp, if the driver gives them."""


def deskew(sweep: Sweep, stamp_ns: int, pose_at: Callable[[int], Floats], may_wait: bool) -> Points:
    """A sweep's points in the sensor's frame as it stood at the stamp.

    Args:
        sweep: It is left as it is.
        stamp_ns: The cloud's stamp.
        pose_at: Gives the sensor's pose in a fixed frame at a stamp, or raises `GeometryError`.
        may_wait: Whether to raise the pending error of odometry that has not reached the sweep's end. If not, the
            sensor is taken to have gone on as it moved just before the stamp.
    """
    if sweep.times is None:
        return sweep.points
    knots = np.linspace(sweep.times.min(), sweep.times.max(), _KNOTS)
    offsets_ns = [round(knot * 1e9) for knot in knots.tolist()]
    try:
        pose_at(stamp_ns + offsets_ns[-1])
    except GeometryError as error:
        if may_wait or not error.is_pending:
            raise
        stamp_ns -= offsets_ns[-1]
    motions = np.linalg.inv(pose_at(stamp_ns)) @ np.array([pose_at(stamp_ns + offset) for offset in offsets_ns])
    if abs(motions - np.eye(4)).max() < _STILL:
        return sweep.points
    moved = np.empty_like(sweep.points)
    table = (_BLEND @ motions.reshape(_KNOTS, 16)).astype(np.float32).reshape(_STEPS, 4, 4)
    _move(sweep.points, sweep.times, knots[0], (knots[-1] - knots[0]) / (_STEPS - 1), table, moved)
    return moved


def compile_kernels() -> None:
    """Compiles or loads the loops now, so that the first cloud does not wait for that."""
    column = np.ones((2, 4), np.float32)[:, ::2]
    column.flags.writeable = False
    points = np.empty((4, 3), np.float32)
    times = np.zeros(4)
    gather_returns(column, column, column, points, times)
    _move(points, times, 0.0, 1.0, np.zeros((2, 4, 4), np.float32), points)


@compiled
def gather_returns(x: Points, y: Points, z: Points, points: Points, times: Floats) -> int:
    """Copies the returns in three grids to the start of `points`, moves their `times` likewise, and counts them.

    Drivers mark a beam with no return by NaN, by infinity, or by a point at the origin. `times` may be empty.
    """
    height, width = x.shape
    has_times = len(times) > 0
    kept = np.uint64(0)  # an unsigned index needs no test for wrapping around
    for row in range(height):
        for column in range(width):
            forward = x[row, column]
            left = y[row, column]
            up = z[row, column]
            points[kept, 0] = forward
            points[kept, 1] = left
            points[kept, 2] = up
            if has_times:
                times[kept] = times[row * width + column]
            size = abs(forward) + abs(left) + abs(up)
            kept += np.uint64((size > 0) & (size < np.inf))
    return int(kept)


@compiled
def _move(points: Points, times: Floats, start: float, step: float, motions: Points, moved: Points) -> None:
    """Moves each point by the one of the evenly spaced `motions` that is nearest to its time."""
    rate = 1 / step
    for index in range(len(points)):
        at = np.uint64(min(max(int((times[index] - start) * rate + 0.5), 0), len(motions) - 1))
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        for axis in range(3):
            turned = motions[at, axis, 0] * x + motions[at, axis, 1] * y + motions[at, axis, 2] * z
            moved[index, axis] = turned + motions[at, axis, 3]
