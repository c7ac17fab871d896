"""Finds the ground in one scan, so that a mount that is askew, a robot that pitches or a ramp gives no obstacle.

A plane is fitted near the one that the transforms give. From the cells that lie on it, the ground spreads to each flat
neighbour that a robot could drive up to. A cell with something on it takes the height of the ground beside it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats, Points

_STEEPEST = 0.2  # rise over run
_ROUGHNESS_M = 0.02
_MOST_TILT = math.tan(math.radians(4))  # between the transforms' plane and the true one
_MOST_ABOVE_M = 0.06
_MOST_BELOW_M = 0.35  # base_link is often at the height of the axles
_CLEARANCE_M = 0.5  # what is further above a cell's lowest point hangs over it
_LONGEST_GAP = 8  # in cells: a lidar's rings lie far apart on the ground
_ROUNDS = 4
_STEPS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

Grid = NDArray[np.float32]


@compiled
def heights_above_ground(points: Points, cell_m: float, reach_m: float) -> NDArray[np.float32]:
    """The height of each of N x 3 points of the ground frame. Beyond `reach_m`, the ground is the fitted plane."""
    half = int(reach_m / cell_m) + 2
    side = 2 * half + 1
    low = np.full(side * side, np.inf, np.float32)
    top = np.full(side * side, -np.inf, np.float32)
    cells = np.full(len(points), -1, np.int32)
    occupied = np.empty(min(len(points), side * side), np.int32)
    count = 0
    for index in range(len(points)):
        x = points[index, 0] / cell_m + half + 0.5
        y = points[index, 1] / cell_m + half + 0.5
        if 1 <= x < side - 1 and 1 <= y < side - 1:
            cell = int(x) * side + int(y)
            cells[index] = cell
            if low[cell] == np.inf:
                occupied[count] = cell
                count += 1
            low[cell] = min(low[cell], points[index, 2])
    occupied = occupied[:count]
    for index in range(len(points)):
        cell = cells[index]
        if cell >= 0 and top[cell] < points[index, 2] < low[cell] + _CLEARANCE_M:
            top[cell] = points[index, 2]

    plane = _fit_plane(occupied, low, top, side, cell_m)
    ground = _spread(occupied, low, top, side, cell_m, plane)
    heights = np.empty(len(points), np.float32)
    for index in range(len(points)):
        heights[index] = points[index, 2] - (plane[0] * points[index, 0] + plane[1] * points[index, 1] + plane[2])
        if cells[index] >= 0:
            heights[index] -= ground[cells[index]]
    return heights


@compiled
def _is_flat(low: Grid, top: Grid, cell: int, cell_m: float) -> bool:
    return top[cell] - low[cell] < 2 * _ROUGHNESS_M + _STEEPEST * cell_m


@compiled
def _fit_plane(occupied: NDArray[np.int32], low: Grid, top: Grid, side: int, cell_m: float) -> Floats:
    """a, b and c of z = a x + b y + c, by least squares on the flat cells in a band that narrows with each round."""
    plane = np.zeros(3)
    sums = np.empty((3, 4))
    terms = np.ones(4)
    for attempt in range(_ROUNDS):
        for i in range(3):
            for j in range(4):
                sums[i, j] = 1.0 if i == j else 0.0  # where little ground is seen, the transforms' plane holds
        share = 0.5**attempt
        for cell in occupied:
            if not _is_flat(low, top, cell, cell_m):
                continue
            terms[0] = (cell // side - side // 2) * cell_m
            terms[1] = (cell % side - side // 2) * cell_m
            terms[3] = (low[cell] + top[cell]) / 2
            above = terms[3] - (plane[0] * terms[0] + plane[1] * terms[1] + plane[2])
            tilt = _MOST_TILT * math.sqrt(terms[0] ** 2 + terms[1] ** 2) * share * share
            if -_MOST_BELOW_M * share - tilt < above < _MOST_ABOVE_M + tilt:
                for i in range(3):
                    for j in range(4):
                        sums[i, j] += terms[i] * terms[j]
        for i in range(3):  # Gauss-Jordan: the matrix is positive definite
            for other in range(3):
                factor = sums[other, i] / sums[i, i] if other != i else 0.0
                for j in range(4):
                    sums[other, j] -= factor * sums[i, j]
        for i in range(3):
            plane[i] = sums[i, 3] / sums[i, i]
        # The robot stands on the ground. A plane that passes over its wheels is the top of something.
        plane[2] = min(plane[2], _MOST_ABOVE_M)
    return plane


@compiled
def _spread(occupied: NDArray[np.int32], low: Grid, top: Grid, side: int, cell_m: float, plane: Floats) -> Grid:
    """The ground's height above the plane, in each occupied cell. `low` and `top` become heights above it too."""
    ground = np.full(side * side, np.nan, np.float32)
    queue = np.empty(len(occupied), np.int32)
    end = 0
    for cell in occupied:
        x = (cell // side - side // 2) * cell_m
        y = (cell % side - side // 2) * cell_m
        is_under_robot = abs(low[cell]) < 2 * _ROUGHNESS_M and x * x + y * y < 4
        level = plane[0] * x + plane[1] * y + plane[2]
        low[cell] -= level
        top[cell] -= level
        middle = (low[cell] + top[cell]) / 2
        if _is_flat(low, top, cell, cell_m) and (abs(middle) < 2 * _ROUGHNESS_M or is_under_robot):
            ground[cell] = middle
            queue[end] = cell
            end += 1

    for is_filling in (False, True):
        start = 0
        while start < end:
            cell = queue[start]
            start += 1
            for step in range(len(_STEPS)):
                other, gap = _next_occupied(low, side, cell, step)
                if other < 0 or not math.isnan(ground[other]):
                    continue
                rise = _ROUGHNESS_M + _STEEPEST * cell_m * min(gap, 1.5)
                middle = (low[other] + top[other]) / 2
                if is_filling:
                    # A cell's own foot counts where it is lower, so that the edge of a step stays an obstacle.
                    has_foot = ground[cell] - rise < low[other] < ground[cell]
                    ground[other] = low[other] if has_foot else ground[cell]
                elif _is_flat(low, top, other, cell_m) and abs(middle - ground[cell]) < rise:
                    ground[other] = middle
                else:
                    continue
                queue[end] = other
                end += 1
    for cell in occupied:
        if math.isnan(ground[cell]):
            ground[cell] = 0
    return ground


@compiled
def _next_occupied(low: Grid, side: int, cell: int, step: int) -> tuple[int, int]:
    """The first cell with any point in one direction, or -1, and how many cells away it is."""
    row = cell // side
    column = cell % side
    for gap in range(1, _LONGEST_GAP + 1):
        row += _STEPS[step, 0]
        column += _STEPS[step, 1]
        if not (0 <= row < side and 0 <= column < side):
            break
        if low[row * side + column] < np.inf:
            return row * side + column, gap
    return -1, 0
