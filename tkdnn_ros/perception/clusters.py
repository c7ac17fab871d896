"""Thins the readings that are obstacles to a grid, and joins the cells that touch into clusters."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records

CELL = np.dtype(
    [
        ("x", "f4"),  # of its reading that is nearest to the sensor
        ("y", "f4"),
        ("low", "f4"),  # the z of its lowest and highest readings
        ("high", "f4"),
        ("ground", "f4"),
        ("readings", "i4"),
        ("cluster", "i4"),
        ("body", "i4"),  # the box that explains it, or -1
    ]
)
"""A column of the grid in which something stands."""

_MAX_CELLS_A_SIDE = 800
_GAP_PER_M = 0.02  # readings of one surface lie further apart with range


class Clusters(NamedTuple):
    """The occupied cells of one scan, in the ground frame."""

    cells: Records
    cell_of: Indices
    """For each reading, its cell or -1."""
    sizes: Indices
    """The number of readings in each cluster."""


def find_clusters(
    points: Points,
    heights: NDArray[np.float32],
    counts: NDArray[np.bool_],
    origin: Floats,
    cell_m: float,
    reach_m: float,
) -> Clusters:
    """The clusters of those points for which `counts` is true. They lie within `reach_m` of the sensor's `origin`."""
    cell_m = max(cell_m, 2 * reach_m / _MAX_CELLS_A_SIDE)
    cells = np.empty(len(points), CELL)
    count, cell_of = _fill_cells(points, heights, counts, origin, cell_m, cells)
    cells = cells[:count]
    return Clusters(cells, cell_of, _join_cells(cells, origin, 2 * cell_m))


@compiled
def _fill_cells(
    points: Points,
    heights: NDArray[np.float32],
    counts: NDArray[np.bool_],
    origin: Floats,
    cell_m: float,
    cells: Records,
) -> tuple[int, Indices]:
    left = right = origin[0]
    near = far = origin[1]
    for index in range(len(points)):
        if counts[index]:
            left = min(left, points[index, 0])
            right = max(right, points[index, 0])
            near = min(near, points[index, 1])
            far = max(far, points[index, 1])
    scale = 1 / cell_m
    columns = int((far - near) * scale) + 1
    grid = np.zeros((int((right - left) * scale) + 1) * columns, np.int32)  # each cell's number, from 1
    cell_of = np.full(len(points), -1, np.int32)
    count = 0
    for index in range(len(points)):
        if not counts[index]:
            continue
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        place = int((x - left) * scale) * columns + int((y - near) * scale)
        is_new = grid[place] == 0
        if is_new:
            count += 1
            grid[place] = count
        cell = cells[grid[place] - 1]
        if is_new:
            cell.low = z
            cell.high = z
            cell.ground = z - heights[index]
            cell.readings = 0
            cell.body = -1
        if is_new or (x - cell.x) * (x - origin[0]) + (y - cell.y) * (y - origin[1]) < 0:
            cell.x = x
            cell.y = y
        cell.low = min(cell.low, z)
        cell.high = max(cell.high, z)
        cell.readings += 1
        cell_of[index] = grid[place] - 1
    return count, cell_of


@compiled
def _join_cells(cells: Records, origin: Floats, block_m: float) -> Indices:
    """Numbers each cell's cluster, by union-find on a coarser grid of blocks. Returns each cluster's readings."""
    left = right = origin[0]
    near = far = origin[1]
    for cell in cells:
        left = min(left, cell.x)
        right = max(right, cell.x)
        near = min(near, cell.y)
        far = max(far, cell.y)
    rows = int((right - left) / block_m) + 1
    columns = int((far - near) / block_m) + 1
    first = np.full(rows * columns, -1, np.int32)
    parent = np.empty(len(cells), np.int32)
    for index in range(len(cells)):
        cell = cells[index]
        row = int((cell.x - left) / block_m)
        column = int((cell.y - near) / block_m)
        parent[index] = first[row * columns + column]
        if parent[index] >= 0:
            continue
        parent[index] = index
        distance = math.sqrt((cell.x - origin[0]) ** 2 + (cell.y - origin[1]) ** 2)
        reach = int(_GAP_PER_M * distance / block_m) + 1
        for other_row in range(max(row - reach, 0), min(row + reach + 1, rows)):
            for other_column in range(max(column - reach, 0), min(column + reach + 1, columns)):
                other = first[other_row * columns + other_column]
                if other >= 0:
                    ours = _root(parent, index)
                    theirs = _root(parent, other)
                    parent[max(ours, theirs)] = min(ours, theirs)
        first[row * columns + column] = index
    sizes = np.zeros(len(cells), np.int32)
    count = 0
    for index in range(len(cells)):
        root = _root(parent, index)
        if root == index:
            cells[index].cluster = count
            count += 1
        cells[index].cluster = cells[root].cluster
        sizes[cells[index].cluster] += cells[index].readings
    return sizes[:count]


@compiled
def _root(parent: Indices, index: int) -> int:
    while parent[index] != index:
        parent[index] = parent[parent[index]]
        index = parent[index]
    return index
