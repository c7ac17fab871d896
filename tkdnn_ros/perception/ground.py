"""Finds the ground in one scan, so that a mount that is askew, a robot that pitches or a ramp gives no obstacle.

A plane is fitted near the one that the transforms give. From the cells that lie on it, the ground spreads to each flat
neighbour that a robot could drive up to. A cell with something on it takes the height of the ground beside it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records

_STEEPEST = 0.2  # rise over run
_ROUGHNESS_M = 0.02
_MOST_TILT = math.tan(math.radians(4))  # between the transforms' plane and the true one
_MOST_ABOVE_M = 0.06
_MOST_BELOW_M = 0.35  # base_link is often at the height of the axles
_CLEARANCE_M = 0.5  # what is further above a cell's lowest point hangs over it
_ROUNDS = 4
_LONGEST_GAP = 8  # in cells
_STEPS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
# A lidar's rings lie metres apart on the ground, so there a ring is held to the last ground before it.
_STEEPEST_UNSEEN = 0.1
_MOST_UNSEEN_RISE = 0.07  # for each metre of range
_MOST_UNSEEN_RISE_M = 0.8
_LEAST_RAISED_M = 2.5  # a smaller patch above the plane is the top of something, such as a pallet

_CELL = np.dtype(
    [
        ("row", "i4"),
        ("column", "i4"),
        ("x", "f4"),
        ("y", "f4"),
        ("low", "f4"),
        ("top", "f4"),  # the highest of its points that do not hang over it
        ("mean", "f4"),
        ("count", "i4"),
        ("noise", "f4"),  # the standard deviation of a height
        ("ground", "f4"),  # above the plane, or NaN
        ("is_flat", "?"),
        ("is_visited", "?"),
    ],
    align=True,
)


class Ground(NamedTuple):
    """The ground of one scan."""

    heights: NDArray[np.float32]
    """Of each point above it."""
    plane: Floats
    """a, b and c of z = a x + b y + c, which it follows by and large."""


def fit_ground(
    points: Points, origin: Floats, noise: tuple[float, float], cell_m: float, reach_m: float, has_rings: bool
) -> Ground:
    """The ground under N x 3 points of the ground frame. Beyond `reach_m` of the sensor's `origin`, it is a plane.

    A reading's standard deviation is `noise[0]`, and `noise[1]` times the square of its range.
    """
    side = 2 * int(reach_m / cell_m) + 3
    cells = np.empty(min(len(points), side * side), _CELL)
    grid = np.full((side, side), -1, np.int32)
    count, cell_of = _fill_cells(points, origin, *noise, cell_m, grid, cells)
    plane = _fit_plane(cells[:count])
    _spread(cells[:count], grid, plane, cell_m, has_rings)
    return Ground(_heights(points, cell_of, cells, plane), plane)


@compiled
def _fill_cells(
    points: Points, origin: Floats, noise_m: float, noise_per_m2: float, cell_m: float, grid: Indices, cells: Records
) -> tuple[int, Indices]:
    """Sorts the points into cells about the sensor. Returns the number of cells, and each point's, or -1."""
    side = len(grid)
    scale = 1 / cell_m
    first_x = origin[0] - side / 2 * cell_m
    first_y = origin[1] - side / 2 * cell_m
    cell_of = np.full(len(points), -1, np.int32)
    count = 0
    for index in range(len(points)):
        x = (points[index, 0] - first_x) * scale
        y = (points[index, 1] - first_y) * scale
        if not (0 <= x < side and 0 <= y < side):
            continue
        number = grid[int(x), int(y)]
        if number < 0:
            number = grid[int(x), int(y)] = count
            count += 1
            cell = cells[number]
            cell.row = int(x)
            cell.column = int(y)
            cell.x = first_x + (int(x) + 0.5) * cell_m
            cell.y = first_y + (int(y) + 0.5) * cell_m
            cell.low = np.inf
            cell.top = -np.inf
            cell.mean = 0
            cell.count = 0
        cell_of[index] = number
        cells[number].low = min(cells[number].low, points[index, 2])
    for index in range(len(points)):
        if cell_of[index] >= 0:
            cell = cells[cell_of[index]]
            if points[index, 2] <= cell.low + _CLEARANCE_M:
                cell.top = max(cell.top, points[index, 2])
                cell.mean += points[index, 2]
                cell.count += 1
    for cell in cells[:count]:
        cell.mean /= cell.count
        below = abs(origin[2] - cell.mean)
        squared = (cell.x - origin[0]) ** 2 + (cell.y - origin[1]) ** 2 + below * below
        cell.noise = (noise_m + noise_per_m2 * squared) * below / math.sqrt(squared + 1e-6)
        cell.is_flat = cell.top - cell.low < _ROUGHNESS_M + _STEEPEST * cell_m + max(5 * cell.noise, _ROUGHNESS_M)
        cell.ground = np.nan
        cell.is_visited = False
    return count, cell_of


@compiled
def _fit_plane(cells: Records) -> Floats:
    """By least squares on the flat cells, in a band that narrows with each round."""
    plane = np.zeros(3)
    sums = np.empty((3, 4))
    terms = np.ones(4)
    for attempt in range(_ROUNDS):
        for i in range(3):
            for j in range(4):
                sums[i, j] = 1.0 if i == j else 0.0  # where little ground is seen, the transforms' plane holds
        share = 0.5**attempt
        for cell in cells:
            above = cell.mean - (plane[0] * cell.x + plane[1] * cell.y + plane[2])
            tilt = _MOST_TILT * math.sqrt(cell.x**2 + cell.y**2) * share * share
            if cell.is_flat and -_MOST_BELOW_M * share - tilt < above < _MOST_ABOVE_M + tilt:
                terms[0] = cell.x
                terms[1] = cell.y
                terms[3] = cell.mean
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
def _spread(cells: Records, grid: Indices, plane: Floats, cell_m: float, has_rings: bool) -> None:
    """Gives each cell its ground. Its heights become heights above the plane."""
    queue = np.empty(len(cells), np.int32)
    end = 0
    for number in range(len(cells)):
        cell = cells[number]
        is_under_robot = abs(cell.mean) < 2 * _ROUGHNESS_M and cell.x**2 + cell.y**2 < 4
        level = plane[0] * cell.x + plane[1] * cell.y + plane[2]
        cell.low -= level
        cell.top -= level
        cell.mean -= level
        if cell.is_flat and (abs(cell.mean) < 2 * _ROUGHNESS_M or is_under_robot):
            cell.ground = cell.mean
            queue[end] = number
            end += 1
    _grow(cells, grid, cell_m, queue, end, False)
    if has_rings:
        _bridge_rings(cells, grid, cell_m, -plane[2], queue)
        _drop_small_patches(cells, grid, cell_m, queue)
    end = 0
    for number in range(len(cells)):
        if not math.isnan(cells[number].ground):
            queue[end] = number
            end += 1
    _grow(cells, grid, cell_m, queue, end, True)
    for cell in cells:
        if math.isnan(cell.ground):
            cell.ground = 0


@compiled
def _grow(cells: Records, grid: Indices, cell_m: float, queue: Indices, end: int, is_filling: bool) -> None:
    """Spreads the ground from the queued cells: to those that continue it, or else to all that are left."""
    start = 0
    while start < end:
        cell = cells[queue[start]]
        start += 1
        for step in range(len(_STEPS)):
            number, gap = _next_cell(grid, cell.row, cell.column, step)
            if number < 0 or not math.isnan(cells[number].ground):
                continue
            other = cells[number]
            rise = _ROUGHNESS_M + _STEEPEST * cell_m * min(gap, 1.5)
            if is_filling:
                # A cell's own foot counts where it is lower, so that the edge of a step stays an obstacle.
                foot = other.low + 2.5 * other.noise
                other.ground = foot if cell.ground - rise < foot < cell.ground else cell.ground
            elif other.is_flat and abs(other.mean - cell.ground) < rise:
                other.ground = other.mean
            else:
                continue
            queue[end] = number
            end += 1


@compiled
def _next_cell(grid: Indices, row: int, column: int, step: int) -> tuple[int, int]:
    """The first cell with any point in one direction, or -1, and how many cells away it is."""
    for gap in range(1, _LONGEST_GAP + 1):
        row += _STEPS[step, 0]
        column += _STEPS[step, 1]
        if not (0 <= row < len(grid) and 0 <= column < len(grid)):
            break
        if grid[row, column] >= 0:
            return grid[row, column], gap
    return -1, 0


@compiled
def _bridge_rings(cells: Records, grid: Indices, cell_m: float, under_robot: float, queue: Indices) -> None:
    """From near to far, takes each flat cell for ground that a gentle slope joins to the last ground before it."""
    middle = len(grid) // 2
    first = np.full(2 * middle + 1, -1, np.int32)  # a linked list for each distance
    following = np.empty(len(cells), np.int32)
    for number in range(len(cells)):
        steps = max(abs(cells[number].row - middle), abs(cells[number].column - middle))
        following[number] = first[steps]
        first[steps] = number
    for steps in range(1, len(first)):
        number = first[steps]
        while number >= 0:
            cell = cells[number]
            if cell.is_flat and math.isnan(cell.ground):
                before = under_robot
                step = 1
                while step < steps:
                    row = cell.row + round((middle - cell.row) * step / steps)
                    column = cell.column + round((middle - cell.column) * step / steps)
                    if grid[row, column] >= 0 and not math.isnan(cells[grid[row, column]].ground):
                        before = cells[grid[row, column]].ground
                        break
                    step += 1
                distance = math.hypot(cell.row - middle, cell.column - middle) * cell_m
                rise = min(
                    _STEEPEST_UNSEEN * distance * step / steps, _MOST_UNSEEN_RISE * distance, _MOST_UNSEEN_RISE_M
                )
                if abs(cell.mean - before) < _ROUGHNESS_M + rise:
                    cell.ground = cell.mean
                    queue[0] = number
                    _grow(cells, grid, cell_m, queue, 1, False)
            number = following[number]


@compiled
def _drop_small_patches(cells: Records, grid: Indices, cell_m: float, queue: Indices) -> None:
    for seed in range(len(cells)):
        if cells[seed].is_visited or not cells[seed].ground > _MOST_ABOVE_M:
            continue
        cells[seed].is_visited = True
        queue[0] = seed
        start = 0
        end = 1
        top = bottom = cells[seed].row
        left = right = cells[seed].column
        while start < end:
            cell = cells[queue[start]]
            start += 1
            top = min(top, cell.row)
            bottom = max(bottom, cell.row)
            left = min(left, cell.column)
            right = max(right, cell.column)
            for step in range(len(_STEPS)):
                number, _ = _next_cell(grid, cell.row, cell.column, step)
                if number >= 0 and not cells[number].is_visited and cells[number].ground > _MOST_ABOVE_M:
                    cells[number].is_visited = True
                    queue[end] = number
                    end += 1
        for number in queue[: end if math.hypot(bottom - top, right - left) * cell_m < _LEAST_RAISED_M else 0]:
            cells[number].ground = np.nan


@compiled
def _heights(points: Points, cell_of: Indices, cells: Records, plane: Floats) -> NDArray[np.float32]:
    heights = np.empty(len(points), np.float32)
    a, b, c = plane
    for index in range(len(points)):
        ground = cells[cell_of[index]].ground if cell_of[index] >= 0 else 0.0
        heights[index] = points[index, 2] - (a * points[index, 0] + b * points[index, 1] + c) - ground
    return heights
