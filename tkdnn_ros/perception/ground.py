"""Finds the ground in one scan, so that a mount that is askew, a robot that pitches or a ramp gives no obstacle.

A plane is fitted near the one that the transforms give. From the cells that lie on it, the ground spreads to each flat
neighbour that a robot could drive up to. A cell with something on it takes its ground from the cells around it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, counting_sort, lesser, norm
from tkdnn_ros.perception.objects import Floats, Indices, Records

Coordinates = NDArray[np.float32]
"""Points as three rows, of x, y and z, over which a loop runs several times faster than over N x 3."""

_STEEPEST = 0.2  # rise over run
_ROUGHNESS_M = 0.02
_BLUR = 0.003  # radians by which the rays of one scan may disagree
_MOST_TILT = math.tan(math.radians(4))  # between the transforms' plane and the true one
_MOST_ABOVE_M = 0.06
_MOST_BELOW_M = 0.35  # base_link is often at the height of the axles
_NEAR_M = 2.0  # further off, a tilt may put the top of a low thing level with the robot
_LOWEST_SENSOR_M = 0.04
_CLEARANCE_M = 0.5  # what is further above a cell's lowest point hangs over it
_ROUNDS = 4
_LONGEST_GAP = 8  # in cells
_LONGEST_REACH = 200  # in cells
# A lidar's rings lie metres apart on the ground, so there a ring is held to the last ground before it.
_STEEPEST_UNSEEN = 0.1
_MOST_UNSEEN_RISE_M = 0.8
_LEAST_RAISED_M = 2.5  # a smaller patch above the plane is the top of something, such as a pallet
_LEAST_SIGMAS = 4.0  # by which it must stand out from the noise

_CELL = np.dtype(
    [
        ("x", "f4"),
        ("y", "f4"),
        ("row", "i4"),  # from the sensor's cell
        ("column", "i4"),
        ("low", "f4"),
        ("top", "f4"),  # the highest of its points that do not hang over it
        ("mean", "f4"),
        ("count", "i4"),
        ("noise", "f4"),  # the standard deviation of a height
        ("plane", "f4"),  # the z of the fitted plane
        ("ground", "f4"),  # above the plane, or NaN
        ("before", "i4"),  # the next cell on the way to the sensor, or -1
        ("patch", "i4"),  # the first cell of the raised patch that it is a part of, or -1
        ("steps", "u1"),  # the larger of its row and column
        ("is_flat", "?"),
        ("is_start", "?"),  # the first that the sensor sees in its direction, and no higher than the robot
    ],
    align=True,
)


@compiled_helper
def fit_ground(
    points: Coordinates, origin: Floats, noise: tuple[float, float], cell_m: float, reach_m: float, has_rings: bool
) -> tuple[NDArray[np.float32], Floats]:
    """Each point's height above the ground, and a, b and c of the z = a x + b y + c that this follows by and large.

    The points are in the ground frame, and may be NaN. Beyond `reach_m` of the sensor, the ground is that plane.
    A reading's standard deviation is `noise[0]`, and `noise[1]` times the square of its range from `origin`.
    """
    reach = int(min(reach_m / cell_m, _LONGEST_REACH)) + 1
    side = 2 * (reach + _LONGEST_GAP) + 1
    grid = np.full((side, side), -1, np.int32)
    cell_of = np.empty(points.shape[1], np.int32)
    cells: Records = np.empty(min(len(cell_of), grid.size), _CELL)
    cells = cells[: _fill_cells(points, origin, noise[0], noise[1], cell_m, grid, cells, cell_of)]
    # The ground frame may be the sensor's own, as for a camera on a desk.
    level = _low_level(cells) if origin[2] < _LOWEST_SENSOR_M else 0.0
    plane = _fit_plane(cells, level)
    near_to_far, _ = counting_sort(cells["steps"])
    _find_ground(cells, near_to_far, grid, plane, level, cell_m, has_rings)
    return _heights(points, cell_of, cells, plane), plane


@compiled_helper
def _low_level(cells: Records) -> float:
    """The z, 0 at most, that a fifth of the cells reach under. A bisection compiles far sooner than a sort."""
    low = high = 0.0
    for cell in cells:
        low = min(low, cell.low)
    while high - low > _ROUGHNESS_M / 10:
        middle = (low + high) / 2
        under = 0
        for cell in cells:
            under += cell.low < middle
        if 5 * under > len(cells):
            high = middle
        else:
            low = middle
    return high


@compiled_helper
def _fill_cells(
    points: Coordinates,
    origin: Floats,
    noise_m: float,
    noise_per_m2: float,
    cell_m: float,
    grid: Indices,
    cells: Records,
    cell_of: Indices,
) -> int:
    """Sorts the points into cells about the sensor, and returns their number. The grid's rim stays empty."""
    side = len(grid)
    places = grid.reshape(-1)
    scale = np.float32(1 / cell_m)
    first_x = np.float32(origin[0] - side / 2 * cell_m)
    first_y = np.float32(origin[1] - side / 2 * cell_m)
    start = np.float32(_LONGEST_GAP)
    end = np.float32(side - _LONGEST_GAP)
    for index in range(len(cell_of)):
        x = (points[0, index] - first_x) * scale
        y = (points[1, index] - first_y) * scale
        is_inside = (start <= x) & (x < end) & (start <= y) & (y < end)
        cell_of[index] = np.int32(x) * side + np.int32(y) if is_inside else -1
    count = 0
    for index in range(len(cell_of)):
        if cell_of[index] < 0:
            continue
        place = np.uint32(cell_of[index])  # an unsigned index needs no test for wrapping around
        if places[place] < 0:
            places[place] = count
            cells[count].row = place // side - side // 2
            cells[count].column = place % side - side // 2
            cells[count].low = np.inf
            cells[count].top = -np.inf
            cells[count].mean = 0
            cells[count].count = 0
            count += 1
        cell_of[index] = places[place]
        cell = cells[np.uint32(places[place])]
        cell.low = lesser(points[2, index], cell.low)
    for index in range(len(cell_of)):
        if cell_of[index] >= 0:
            cell = cells[np.uint32(cell_of[index])]
            z = points[2, index]
            if z - cell.low <= np.float32(_CLEARANCE_M):
                cell.top = z if z > cell.top else cell.top
                cell.mean += z
                cell.count += 1
    sees_ground = False  # which a level scanner never does
    for number in range(count):
        sees_ground |= cells[number].low < origin[2] - _ROUGHNESS_M
    for number in range(count):
        cell = cells[number]
        cell.x = origin[0] + cell.row * cell_m
        cell.y = origin[1] + cell.column * cell_m
        cell.steps = max(abs(cell.row), abs(cell.column))
        cell.mean /= cell.count
        below = abs(origin[2]) + abs(cell.mean)  # a ray meets a ramp more steeply than level ground
        squared = (cell.row * cell.row + cell.column * cell.column) * cell_m * cell_m + below * below
        cell.noise = (noise_m + noise_per_m2 * squared) * below / math.sqrt(squared + 1e-6)
        slack = max(5 * cell.noise, _ROUGHNESS_M) + min(_BLUR * math.sqrt(squared), _ROUGHNESS_M)
        cell.is_flat = sees_ground and cell.top - cell.low < _STEEPEST * cell_m + slack
    return count


@compiled_helper
def _fit_plane(cells: Records, level: float) -> Floats:
    """By least squares on the flat cells, in a band that narrows with each round. It starts as z = `level`."""
    a = b = c = 0.0
    share = 1.0
    for _ in range(_ROUNDS):
        count = xx = yy = 1.0  # where little ground is seen, the transforms' plane holds
        x = y = z = xy = xz = yz = 0.0
        for number in range(len(cells)):
            cell = cells[number]
            height = cell.mean - level
            above = height - (a * cell.x + b * cell.y + c)
            tilt = _MOST_TILT * math.sqrt(cell.x * cell.x + cell.y * cell.y) * share * share
            if cell.is_flat and -_MOST_BELOW_M * share - tilt < above < _MOST_ABOVE_M + tilt:
                count += 1
                x += cell.x
                y += cell.y
                z += height
                xx += cell.x * cell.x
                xy += cell.x * cell.y
                yy += cell.y * cell.y
                xz += cell.x * height
                yz += cell.y * height
        determinant = xx * yy - xy * xy
        # The slopes are those of a plane through the origin, less so much for each metre of c.
        free_a = (yy * xz - xy * yz) / determinant
        free_b = (xx * yz - xy * xz) / determinant
        a_per_m = (yy * x - xy * y) / determinant
        b_per_m = (xx * y - xy * x) / determinant
        c = (z - free_a * x - free_b * y) / (count - a_per_m * x - b_per_m * y)
        c = min(c, _MOST_ABOVE_M)  # the robot stands on the ground, so that does not pass over its wheels
        a = free_a - a_per_m * c
        b = free_b - b_per_m * c
        share /= 2
    plane = np.empty(3)
    plane[0] = a
    plane[1] = b
    plane[2] = c + level
    return plane


@compiled_helper
def _find_ground(
    cells: Records,
    order: NDArray[np.uint32],
    grid: Indices,
    plane: Floats,
    level: float,
    cell_m: float,
    has_rings: bool,
) -> None:
    """Gives each cell its ground. `order` lists them from near to far. Their heights become those above the plane."""
    links = _link_cells(cells, grid)
    queue = np.empty(len(cells), np.int32)
    for number in range(len(cells)):
        cell = cells[number]
        is_first = cell.is_flat and cell.before < 0
        is_level = is_first and abs(cell.mean - level) < 2 * _ROUGHNESS_M and norm(cell.x, cell.y) < _NEAR_M
        cell.is_start = is_level or (is_first and cell.mean < level - _MOST_BELOW_M / 2)
        cell.patch = -1
        cell.plane = plane[0] * cell.x + plane[1] * cell.y + plane[2]
        cell.low -= cell.plane
        cell.mean -= cell.plane
        cell.ground = cell.mean if is_level or (cell.is_flat and abs(cell.mean) < 2 * _ROUGHNESS_M) else np.nan
    for number in range(len(cells)):
        if not math.isnan(cells[number].ground):
            _spread(cells, links, cell_m, queue, number)
    if has_rings:
        _bridge_rings(cells, order, links, level, plane[2], cell_m, queue)
    _drop_tops(cells, links, cell_m, has_rings, queue)
    _fill_in(cells, order, links, cell_m)


@compiled_helper
def _link_cells(cells: Records, grid: Indices) -> Indices:
    """For each cell, itself and the next one in each of eight directions, or -1. Four of them may lie past a gap."""
    middle = len(grid) // 2
    links = np.empty((len(cells), 9), np.int32)
    for number in range(len(cells)):
        cell = cells[number]
        for way in range(9):
            down = way // 3 - 1
            across = way % 3 - 1
            other = -1
            gap = 0
            while other < 0 and gap < (_LONGEST_GAP if way % 2 else 1):
                gap += 1
                other = grid[middle + cell.row + gap * down, middle + cell.column + gap * across]
            links[number, way] = other
        cell.before = -1
        for step in range(1, cell.steps + 1):
            share = 1 - step / cell.steps
            cell.before = grid[int(middle + 0.5 + cell.row * share), int(middle + 0.5 + cell.column * share)]
            if cell.before >= 0:
                break
    return links


@compiled_helper
def _spread(cells: Records, links: Indices, cell_m: float, queue: Indices, seed: int) -> None:
    """Spreads the ground from one cell to all that continue it."""
    queue[0] = seed
    start = 0
    end = 1
    while start < end:
        cell = cells[queue[start]]
        for way in range(9):
            number = links[queue[start], way]
            if number < 0 or not (cells[number].is_flat and math.isnan(cells[number].ground)):
                continue
            other = cells[number]
            run = cell_m * min(max(abs(other.row - cell.row), abs(other.column - cell.column)), 1.5)
            if abs(other.mean - cell.ground) < _ROUGHNESS_M + _STEEPEST * run:
                other.ground = other.mean
                queue[end] = number
                end += 1
        start += 1


@compiled_helper
def _bridge_rings(
    cells: Records,
    order: NDArray[np.uint32],
    links: Indices,
    level: float,
    plane_z: float,
    cell_m: float,
    queue: Indices,
) -> None:
    """From near to far, takes each flat cell for ground that a gentle slope joins to the last ground before it."""
    for number in order:
        cell = cells[number]
        if not (cell.is_flat and math.isnan(cell.ground)):
            continue
        before = cell.before
        while before >= 0 and math.isnan(cells[before].ground):
            before = cells[before].before
        run = distance = norm(cell.x, cell.y)
        rise = cell.mean + cell.plane - level
        plane_rise = cell.plane - plane_z
        if before >= 0:
            run = norm(cell.x - cells[before].x, cell.y - cells[before].y)
            plane_rise = cell.plane - cells[before].plane
            rise = cell.mean - cells[before].ground + plane_rise
        most = _ROUGHNESS_M + min(_STEEPEST_UNSEEN * run, _MOST_TILT * distance, _MOST_UNSEEN_RISE_M)
        # A fall hides no obstacle, so it may be steeper than a rise.
        if -_STEEPEST * run < rise < most + max(plane_rise, 0.0):
            cell.ground = cell.mean
            _spread(cells, links, cell_m, queue, number)


@compiled_helper
def _drop_tops(cells: Records, links: Indices, cell_m: float, has_rings: bool, queue: Indices) -> None:
    """Takes the ground from each patch above the plane that is the top of something."""
    for seed in range(len(cells)):
        if cells[seed].patch >= 0 or not cells[seed].ground > 2 * _ROUGHNESS_M:
            continue
        cells[seed].patch = seed
        queue[0] = seed
        start = 0
        end = 1
        while start < end:
            for way in range(9):
                number = links[queue[start], way]
                if number >= 0 and cells[number].patch < 0 and cells[number].ground > _MOST_ABOVE_M:
                    cells[number].patch = seed
                    queue[end] = number
                    end += 1
            start += 1
        if _is_top(cells, queue[:end], links, cell_m, has_rings):
            for place in range(end):
                for way in range(9):  # a cell on its rim shows some of it too
                    number = links[queue[place], way]
                    if number >= 0 and cells[number].ground > _ROUGHNESS_M:
                        cells[number].ground = np.nan


@compiled_helper
def _is_top(cells: Records, patch: Indices, links: Indices, cell_m: float, has_rings: bool) -> bool:
    """Whether a patch is small, is no noise, and has lower ground behind it, as the start of a ramp has not."""
    back = right = np.inf
    front = left = -np.inf
    sigmas = 0.0
    furthest = 0.0
    behind = np.inf if has_rings else 0.0  # the next ring may be too far off to tell
    for place in range(len(patch)):
        cell = cells[patch[place]]
        back = min(back, cell.x)
        front = max(front, cell.x)
        right = min(right, cell.y)
        left = max(left, cell.y)
        furthest = max(furthest, norm(cell.x, cell.y))
        sigmas += max(cell.ground / cell.noise, (cell.top - cell.plane) / cell.noise - 1.5)
        for way in range(9):
            if links[patch[place], way] < 0:
                continue
            other = cells[links[patch[place], way]]
            if cell.is_start or (other.patch != cell.patch and other.ground > _MOST_ABOVE_M):
                return False  # it is the robot's own floor, or the foot of a larger patch
            if other.ground < cell.ground - 2 * _ROUGHNESS_M:
                behind = max(behind, norm(other.x, other.y))
    is_small = (front - back) ** 2 + (left - right) ** 2 < _LEAST_RAISED_M**2
    return is_small and behind > furthest + cell_m / 4 and sigmas > 1 + _LEAST_SIGMAS * math.sqrt(len(patch))


@compiled_helper
def _fill_in(cells: Records, order: NDArray[np.uint32], links: Indices, cell_m: float) -> None:
    """Gives each cell that is left its own foot as its ground, as far as the ground before and beside it allows.

    So the edge of a step stands on the lower side, and a reflection under a shiny floor does not lower that.
    """
    for number in range(len(cells)):
        cells[number].is_flat = not math.isnan(cells[number].ground)
    for number in order:
        cell = cells[number]
        if cell.is_flat:
            continue
        highest = 0.0
        run = norm(cell.x, cell.y)
        if cell.before >= 0:
            highest = cells[cell.before].ground
            run = norm(cell.x - cells[cell.before].x, cell.y - cells[cell.before].y)
        lowest = highest - min(_STEEPEST_UNSEEN * max(run - 1.5 * cell_m, 0.0), _STEEPEST * cell_m)
        limit = highest + _STEEPEST_UNSEEN * run
        for way in range(9):
            if links[number, way] < 0:
                continue
            other = cells[links[number, way]]
            if other.is_flat and abs(other.row - cell.row) <= 1 and abs(other.column - cell.column) <= 1:
                lowest = min(lowest, other.ground)
                highest = max(highest, other.ground)
                limit = min(limit, other.ground + _STEEPEST_UNSEEN * cell_m)
        cell.ground = min(max(cell.low + 2.5 * cell.noise, lowest), highest, limit)


@compiled_helper
def _heights(points: Coordinates, cell_of: Indices, cells: Records, plane: Floats) -> NDArray[np.float32]:
    a = np.float32(plane[0])
    b = np.float32(plane[1])
    c = np.float32(plane[2])
    heights = np.empty(len(cell_of), np.float32)
    for index in range(len(cell_of)):
        heights[index] = points[2, index] - (a * points[0, index] + b * points[1, index] + c)
    for index in range(len(cell_of)):
        if cell_of[index] >= 0:
            heights[index] -= cells[np.uint32(cell_of[index])].ground
    return heights
