"""How far a sensor saw in each direction. It tells space that was seen to be free from space that was not seen."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats, Points

_BIN_ANGLE = 0.01  # radians. The bins are those of a stereographic projection about the camera's axis.
_OPEN = 1e6
_GRAZING_M = 0.1  # a place just above the ground is free if a ray meets the ground beside it


class RangeImage(NamedTuple):
    """The nearest reading in each direction, or infinity where there was none. That of the ground is negative."""

    ranges: NDArray[np.float32]
    from_target: Floats
    """The 4 x 4 matrix that takes points of the target frame to the sensor's origin and the camera's axes."""
    gap: int = 1
    """How many rows apart its readings may lie."""

    def clearance(self, points: Points, is_strict: bool = False) -> NDArray[np.float32]:
        """How far the sensor saw past each of N x 3 points of the target frame.

        That is about 0 for a point on a surface, negative for a hidden one, and NaN where the sensor had no reading.
        The ground hides nothing, unless `is_strict`. Then rays must also have passed both above and below a point.
        """
        return _clearance(self.ranges, self.from_target, self.gap, points, is_strict)


def shape_for(directions: Floats, margin: float) -> tuple[int, int]:
    """The rows and columns that hold N x 3 unit vectors of the optical frame, and a margin in radians."""
    across, down = np.nanmax(np.abs(2 * directions[:, :2] / (1 + directions[:, 2:].clip(0))), axis=0) + margin
    return 2 * math.ceil(down / _BIN_ANGLE) + 4, 2 * math.ceil(across / _BIN_ANGLE) + 4


@compiled
def nearest_ranges(
    points: Points, is_ground: NDArray[np.bool_], to_sensor: Floats, shape: tuple[int, int]
) -> NDArray[np.float32]:
    """The `ranges` of a scan's points, in so many rows and columns."""
    ranges = np.full(shape, np.inf, np.float32)
    for index in range(len(points)):
        row, column, distance = _bin(points[index, 0], points[index, 1], points[index, 2], to_sensor, shape)
        if row <= 0:
            continue
        known = ranges[row, column]
        if is_ground[index]:
            ranges[row, column] = -distance if known == np.inf else (max(known, -distance) if known < 0 else known)
        else:
            ranges[row, column] = distance if known < 0 else min(known, distance)
    return ranges


@compiled
def _clearance(
    ranges: NDArray[np.float32], to_sensor: Floats, gap: int, points: Points, is_strict: bool
) -> NDArray[np.float32]:
    clearance = np.full(len(points), np.nan, np.float32)
    for index in range(len(points)):
        row, column, distance = _bin(points[index, 0], points[index, 1], points[index, 2], to_sensor, ranges.shape)
        if row < 0:
            continue
        # The neighbours count too, since a small error of the pose moves a ray off the edge of a thing.
        level = _nearest_in_row(ranges, row, column, is_strict)
        above = below = np.inf
        for step in range(1, gap + 1):
            if step == 1 or (level == np.inf and above == np.inf):
                above = _nearest_in_row(ranges, row - step, column, is_strict)
            if step == 1 or (level == np.inf and below == np.inf):
                below = _nearest_in_row(ranges, row + step, column, is_strict)
        nearest = min(level, above, below)
        if nearest < np.inf and (level < np.inf or max(above, below) < np.inf or not is_strict):
            clearance[index] = nearest - distance
    return clearance


@compiled
def _nearest_in_row(ranges: NDArray[np.float32], row: int, column: int, is_strict: bool) -> float:
    nearest = np.inf
    for other in range(column - 1, column + 2 if 0 <= row < len(ranges) else 0):
        value = ranges[row, other]
        if value < 0:
            value = _GRAZING_M - value if is_strict else _OPEN
        nearest = min(nearest, value)
    return nearest


@compiled
def _bin(a: float, b: float, c: float, matrix: Floats, shape: tuple[int, ...]) -> tuple[int, int, float]:
    """A point's row and column, and its distance. The row is -1 outside the image, and on its rim."""
    x = matrix[0, 0] * a + matrix[0, 1] * b + matrix[0, 2] * c + matrix[0, 3]
    y = matrix[1, 0] * a + matrix[1, 1] * b + matrix[1, 2] * c + matrix[1, 3]
    z = matrix[2, 0] * a + matrix[2, 1] * b + matrix[2, 2] * c + matrix[2, 3]
    distance = math.sqrt(x * x + y * y + z * z)
    scale = 2 / _BIN_ANGLE / (distance + z)
    row = y * scale + shape[0] / 2
    column = x * scale + shape[1] / 2
    if 1 <= row < shape[0] - 1 and 1 <= column < shape[1] - 1:
        return int(row), int(column), distance
    return -1, -1, 0.0
