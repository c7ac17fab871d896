"""Thins a scan's standing readings to a grid of cells, and joins the cells that touch into clusters."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper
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

_MAX_BLOCKS_A_SIDE = 600
_HALF_SIDE = 1 << 15  # in cells: further than any reading lies
_GAP_PER_M = 0.02  # readings of one surface lie further apart with range


class Clusters(NamedTuple):
    """The occupied cells of one scan, in the ground frame."""

    cells: Records
    cell_of: Indices
    """For each reading, its cell or -1."""
    sizes: Indices
    """The number of readings in each cluster."""


@compiled_helper
def find_clusters(
    points: Points,
    heights: NDArray[np.float32],
    is_in_band: NDArray[np.bool_],
    columns: NDArray[np.float32],
    origin: Floats,
    cell_m: float,
) -> Clusters:
    """The clusters of the readings that are in the band, and whose column in the image is not NaN."""
    counts = np.empty(len(points), np.bool_)
    total = 0
    for index in range(len(points)):
        counts[index] = is_in_band[index] and not math.isnan(columns[index])
        total += counts[index]
    slots = 2
    while slots <= 2 * total:
        slots *= 2
    cells = np.empty(total, CELL)
    table = np.zeros(slots, np.uint32)
    count, cell_of = _fill_cells(points, heights, counts, origin.astype(np.float32), cell_m, table, cells)
    return Clusters(cells[:count], cell_of, _join_cells(cells[:count], origin, 2 * cell_m))


@compiled_helper
def _fill_cells(
    points: Points,
    heights: NDArray[np.float32],
    counts: NDArray[np.bool_],
    origin: NDArray[np.float32],
    cell_m: float,
    table: NDArray[np.uint32],
    cells: Records,
) -> tuple[int, Indices]:
    """`table` is a hash table of the cells' numbers, from 1, since a whole grid would grow with the range."""
    scale = 1 / cell_m
    keys = np.empty(len(cells), np.int64)
    cell_of = np.empty(len(points), np.int32)
    count = 0
    for index in range(len(points)):
        cell_of[index] = -1
        if not counts[index]:
            continue
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        key = int(x * scale + _HALF_SIDE) * 2 * _HALF_SIDE + int(y * scale + _HALF_SIDE)
        slot = np.uint64(key * 0x61C8864680B583EB >> 40 & len(table) - 1)
        while table[slot] and keys[table[slot] - 1] != key:
            slot = np.uint64(int(slot) + 1 & len(table) - 1)
        if not table[slot]:
            keys[count] = key
            cell = cells[count]
            cell.x = x
            cell.y = y
            cell.low = z
            cell.high = z
            cell.ground = z - heights[index]
            cell.readings = 0
            cell.body = -1
            count += 1
            table[slot] = count
        number = np.uint64(table[slot] - 1)
        cell = cells[number]
        is_nearer = (x - cell.x) * (x - origin[0]) + (y - cell.y) * (y - origin[1]) < 0
        cell.x = x if is_nearer else cell.x
        cell.y = y if is_nearer else cell.y
        cell.low = min(cell.low, z)
        cell.high = max(cell.high, z)
        cell.readings += 1
        cell_of[index] = number
    return count, cell_of


@compiled_helper
def _join_cells(cells: Records, origin: Floats, block_m: float) -> Indices:
    """Numbers each cell's cluster, by union-find on a coarser grid of blocks. Returns each cluster's readings."""
    left = right = origin[0]
    near = far = origin[1]
    for cell in cells:
        left = min(left, cell.x)
        right = max(right, cell.x)
        near = min(near, cell.y)
        far = max(far, cell.y)
    block_m = max(block_m, max(right - left, far - near) / _MAX_BLOCKS_A_SIDE)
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
        ours = parent[index]
        for other_row in range(max(row - reach, 0), min(row + reach + 1, rows)):
            for other_column in range(max(column - reach, 0), min(column + reach + 1, columns)):
                other = first[other_row * columns + other_column]
                if other >= 0:
                    theirs = _root(parent, other)
                    parent[max(ours, theirs)] = min(ours, theirs)
                    ours = min(ours, theirs)
        first[row * columns + column] = index
    sizes = np.zeros(len(cells), np.int32)
    count = 0
    for index in range(len(cells)):
        root = _root(parent, parent[index])
        if root == index:
            cells[index].cluster = count
            count += 1
        cells[index].cluster = cells[root].cluster
        sizes[cells[index].cluster] += cells[index].readings
    return sizes[:count]


@compiled_helper
def _root(parent: Indices, index: int) -> int:
    while parent[index] != index:
        parent[index] = parent[parent[index]]
        index = parent[index]
    return index
