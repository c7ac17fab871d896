"""How far a sensor saw in each direction. It tells space that was seen to be free from space that was not seen."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats, Points

BIN_ANGLE = 0.02
"""In radians. The bins are those of a stereographic projection of the half of space before the camera."""
_SIDE = 204
_OPEN = 1e6  # the range of a direction in which the sensor saw only ground


class RangeImage(NamedTuple):
    """The nearest reading in each direction, or infinity where there was none."""

    ranges: NDArray[np.float32]
    from_target: Floats
    """The 4 x 4 matrix that takes points of the target frame to the sensor's origin and the camera's axes."""

    def clearance(self, points: Points) -> NDArray[np.float32]:
        """How far the sensor saw past each of N x 3 points of the target frame.

        That is about 0 for a point on a surface, negative for a hidden one, and NaN where the sensor had no reading.
        """
        return _clearance(self.ranges, self.from_target, points)


@compiled
def nearest_ranges(points: Points, is_ground: NDArray[np.bool_], to_sensor: Floats) -> NDArray[np.float32]:
    """The `ranges` of a scan's points."""
    ranges = np.full(_SIDE * _SIDE, np.inf, np.float32)
    for index in range(len(points)):
        place, distance = _bin(points, index, to_sensor)
        if place >= 0:
            ranges[place] = min(ranges[place], _OPEN if is_ground[index] else distance)
    return ranges


@compiled
def _clearance(ranges: NDArray[np.float32], to_sensor: Floats, points: Points) -> NDArray[np.float32]:
    clearance = np.full(len(points), np.nan, np.float32)
    for index in range(len(points)):
        place, distance = _bin(points, index, to_sensor)
        if place >= 0 and ranges[place] < np.inf:
            # The neighbours count too, since a small error of the pose moves a ray off the edge of a thing.
            across = min(ranges[place - 1], ranges[place + 1])
            down = min(ranges[place - _SIDE], ranges[place + _SIDE])
            clearance[index] = min(ranges[place], across, down) - distance
    return clearance


@compiled
def _bin(points: Points, index: int, matrix: Floats) -> tuple[int, float]:
    """A point's bin, or -1 behind the camera, and its distance."""
    a = points[index, 0]
    b = points[index, 1]
    c = points[index, 2]
    z = matrix[2, 0] * a + matrix[2, 1] * b + matrix[2, 2] * c + matrix[2, 3]
    if not 0 < z < _OPEN:
        return -1, 0.0
    x = matrix[0, 0] * a + matrix[0, 1] * b + matrix[0, 2] * c + matrix[0, 3]
    y = matrix[1, 0] * a + matrix[1, 1] * b + matrix[1, 2] * c + matrix[1, 3]
    distance = math.sqrt(x * x + y * y + z * z)
    if not distance < _OPEN:
        return -1, 0.0
    scale = 2 / BIN_ANGLE / (distance + z)
    return int(y * scale + _SIDE / 2) * _SIDE + int(x * scale + _SIDE / 2), distance
