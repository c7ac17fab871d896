"""How far a sensor saw in each direction, which tells space that was seen to be free from space that was not seen."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper, lesser
from tkdnn_ros.perception.ground import Coordinates
from tkdnn_ros.perception.objects import Floats, Indices, Points
from tkdnn_ros.perception.poses import inverse_pose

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
    ahead = 1 + directions[:, 2].clip(0)
    across, down = (np.nanmax(np.abs(2 * directions[:, axis] / ahead)) + margin for axis in (0, 1))
    return 2 * math.ceil(down / _BIN_ANGLE) + 4, 2 * math.ceil(across / _BIN_ANGLE) + 4


@compiled
def nearest_ranges(points: Coordinates, is_ground: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """The `ranges`, in so many rows and columns, of points that are given from the sensor along the camera's axes."""
    places, distances = _bins(points, shape)
    ranges = np.empty(shape[0] * shape[1], np.float32)
    for place in range(len(ranges)):
        ranges[place] = np.inf
    for index in range(len(places)):
        at = np.uint32(places[index])
        ranges[at] = lesser(distances[index] + np.float32(_GROUND) * np.float32(is_ground[index]), ranges[at])
    ranges[0] = np.inf
    return ranges.reshape(shape)


@compiled_helper
def clearance(image: RangeImage, points: Points, is_strict: bool) -> NDArray[np.float32]:
    """How far a sensor saw past each of N x 3 points of the target frame.

    That is about 0 for a point on a surface, negative for a hidden one, and NaN where the sensor had no reading.
    The ground hides nothing, unless `is_strict`. Then rays must also have passed both above and below a point.
    """
    places, past = _bins_of(points, image.from_target, image.ranges.shape)
    ranges = image.ranges.reshape(-1)
    width = image.ranges.shape[1]
    last = len(ranges) - 2
    ground_shift = np.float32(_GROUND - _GRAZING_M if is_strict else 0)
    for index in range(len(points)):
        place = places[index]
        distance = past[index]
        past[index] = np.nan
        if place == 0:
            continue
        # The neighbours count too, since a small error of the pose moves a ray off the edge of a thing.
        level = _nearest_of_three(ranges, place, ground_shift)
        above = _nearest_of_three(ranges, place - width, ground_shift)
        below = _nearest_of_three(ranges, place + width, ground_shift)
        for step in range(2, image.gap + 1 if level == np.inf else 0):
            if above == np.inf:
                above = _nearest_of_three(ranges, max(place - step * width, 1), ground_shift)  # the rim is empty
            if below == np.inf:
                below = _nearest_of_three(ranges, min(place + step * width, last), ground_shift)
        nearest = lesser(level, lesser(above, below))
        if nearest < np.inf and (level < np.inf or max(above, below) < np.inf or not is_strict):
            past[index] = nearest - distance + (_OPEN if nearest >= _GROUND else 0.0)
    return past


@compiled_helper
def _bins_of(points: Points, to_sensor: Floats, shape: tuple[int, ...]) -> tuple[Indices, NDArray[np.float32]]:
    """The `_bins` of N x 3 points. They are turned about the sensor, so that float32 loses nothing far from home."""
    pose = inverse_pose(to_sensor)
    x0, y0, z0 = pose[:3, 3]
    (xx, xy, xz, _), (yx, yy, yz, _), (zx, zy, zz, _), _ = pose.astype(np.float32)
    turned = np.empty((3, len(points)), np.float32)
    for index in range(len(points)):
        x = np.float32(points[index, 0] - x0)
        y = np.float32(points[index, 1] - y0)
        z = np.float32(points[index, 2] - z0)
        turned[0, index] = xx * x + yx * y + zx * z
        turned[1, index] = xy * x + yy * y + zy * z
        turned[2, index] = xz * x + yz * y + zz * z
    return _bins(turned, shape)


@compiled_helper
def _bins(points: Coordinates, shape: tuple[int, ...]) -> tuple[Indices, NDArray[np.float32]]:
    """Each point's bin, counted row by row, and its distance. The bin is 0 outside the image, and on its rim."""
    places = np.empty(points.shape[1], np.int32)
    distances = np.empty(len(places), np.float32)
    middle_row = np.float32(shape[0] / 2)
    middle_column = np.float32(shape[1] / 2)
    last_row = np.float32(shape[0] - 1)
    last_column = np.float32(shape[1] - 1)
    for index in range(len(places)):
        x = points[0, index]
        y = points[1, index]
        z = points[2, index]
        distances[index] = np.sqrt(x * x + y * y + z * z)
        scale = np.float32(2 / _BIN_ANGLE) / (distances[index] + z)
        row = y * scale + middle_row
        column = x * scale + middle_column
        # The sums are judged, since they may round up onto the rim, whose neighbours lie outside the array.
        is_inside = (row >= np.float32(1)) & (row < last_row) & (column >= np.float32(1)) & (column < last_column)
        place = np.int32(row) * np.int32(shape[1]) + np.int32(column)
        places[index] = place if is_inside else 0
    return places, distances


@compiled_helper
def _nearest_of_three(ranges: NDArray[np.float32], middle: int, ground_shift: np.float32) -> np.float32:
    """The least range in a bin and those beside it. That of the ground is less by `ground_shift`."""
    nearest = np.float32(np.inf)
    for step in range(3):
        value = ranges[np.uint64(middle - 1 + step)]
        nearest = lesser(nearest, value - ground_shift * np.float32(value >= np.float32(_GROUND)))
    return nearest
