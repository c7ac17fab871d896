"""How far a sensor saw in each direction. It tells space that was seen to be free from space that was not seen."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.ground import Coordinates
from tkdnn_ros.perception.objects import Floats, Points

_BIN_ANGLE = 0.01  # radians. The bins are those of a stereographic projection about the camera's axis.
_OPEN = 1e6
_GROUND = 4096.0  # is added to a range of the ground, so that any other reading in its bin is the smaller
_GRAZING_M = 0.1  # a place just above the ground is free if a ray meets the ground beside it


class RangeImage(NamedTuple):
    """The nearest reading in each direction, or infinity where there was none."""

    ranges: NDArray[np.float32]
    from_target: Floats
    """The 4 x 4 matrix that takes points of the target frame to the sensor's origin and the camera's axes."""
    gap: int
    """How many rows apart its readings may lie."""


def shape_for(directions: Floats, margin: float) -> tuple[int, int]:
    """The rows and columns that hold N x 3 unit vectors of the optical frame, and a margin in radians."""
    across, down = np.nanmax(np.abs(2 * directions[:, :2] / (1 + directions[:, 2:].clip(0))), axis=0) + margin
    return 2 * math.ceil(down / _BIN_ANGLE) + 4, 2 * math.ceil(across / _BIN_ANGLE) + 4


@compiled
def nearest_ranges(points: Coordinates, is_ground: NDArray[np.bool_], shape: tuple[int, int]) -> NDArray[np.float32]:
    """The `ranges`, in so many rows and columns, of points that are given from the sensor along the camera's axes."""
    bins = np.empty(len(is_ground), np.uint32)
    distances = np.empty(len(is_ground), np.float32)
    for index in range(len(bins)):
        place, distance = _bin(points[0, index], points[1, index], points[2, index], shape)
        bins[index] = place
        distances[index] = distance + np.float32(_GROUND) * np.float32(is_ground[index])
    ranges = np.empty(shape[0] * shape[1], np.float32)
    for place in range(len(ranges)):
        ranges[place] = np.inf
    for index in range(len(bins)):
        ranges[bins[index]] = min(ranges[bins[index]], distances[index])
    ranges[0] = np.inf
    return ranges.reshape(shape)


@compiled
def clearance(image: RangeImage, points: Points, is_strict: bool) -> NDArray[np.float32]:
    """How far a sensor saw past each of N x 3 points of the target frame.

    That is about 0 for a point on a surface, negative for a hidden one, and NaN where the sensor had no reading.
    The ground hides nothing, unless `is_strict`. Then rays must also have passed both above and below a point.
    """
    ranges, to_sensor, gap = image
    past = np.empty(len(points), np.float32)
    for index in range(len(points)):
        past[index] = np.nan
        a = points[index, 0]
        b = points[index, 1]
        c = points[index, 2]
        x = np.float32(to_sensor[0, 0] * a + to_sensor[0, 1] * b + to_sensor[0, 2] * c + to_sensor[0, 3])
        y = np.float32(to_sensor[1, 0] * a + to_sensor[1, 1] * b + to_sensor[1, 2] * c + to_sensor[1, 3])
        z = np.float32(to_sensor[2, 0] * a + to_sensor[2, 1] * b + to_sensor[2, 2] * c + to_sensor[2, 3])
        place, distance = _bin(x, y, z, ranges.shape)
        if place == 0:
            continue
        row = place // ranges.shape[1]
        column = place - row * ranges.shape[1]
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
            past[index] = nearest - distance
    return past


@compiled_helper
def _nearest_in_row(ranges: NDArray[np.float32], row: int, column: int, is_strict: bool) -> float:
    nearest = np.inf
    inside = min(max(row, 0), len(ranges) - 1)  # the rim is empty
    for step in range(3):
        value = ranges[inside, column - 1 + step]
        past_ground = value - (_GROUND - _GRAZING_M) if is_strict else value + _OPEN
        nearest = min(nearest, value if value < _GROUND else past_ground)
    return nearest


@compiled_helper
def _bin(x: np.float32, y: np.float32, z: np.float32, shape: tuple[int, ...]) -> tuple[int, np.float32]:
    """A point's bin, counted row by row, and its distance. The bin is 0 outside the image, and on its rim."""
    distance = np.sqrt(x * x + y * y + z * z)
    scale = np.float32(2 / _BIN_ANGLE) / (distance + z)
    down = y * scale
    across = x * scale
    is_inside = (abs(down) < np.float32(shape[0] / 2 - 1)) & (abs(across) < np.float32(shape[1] / 2 - 1))
    row = np.int32(down + np.float32(shape[0] / 2))
    column = np.int32(across + np.float32(shape[1] / 2))
    return int(row * shape[1] + column) if is_inside else 0, distance
