"""The points that a robot must not touch: measured cells, outlines and lines of sight."""

import math
from typing import Any

import numpy as np

from tkdnn_ros.perception.clusters import Clusters
from tkdnn_ros.perception.compiled import compiled, compiled_helper, norm
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records

SPACING_M = 0.04
"""Along an outline: under Nav2's usual cell of 5 cm, so that its cells touch."""
MAX_OUTLINE_POINTS = 65_536
"""Shared equally by the objects. An object that needs more gets fewer copies of its outline, and then wider gaps."""
FREE_M = 0.05
"""By how much a scan must see past a place, beside its noise."""
_COPY_SPACING_M = 0.5
_USUAL_HEIGHT_M = 0.3  # a point lies as near to this height as its thing allows, so that a low robot heeds a tall one
_ENOUGH_POINTS = 4  # for a zone of Nav2's collision monitor
_NEAREST_SIGHT_M = 0.3
_FARTHEST_SIGHT_M = 6.0
_SIGHT_STEPS = math.ceil((_FARTHEST_SIGHT_M - _NEAREST_SIGHT_M) / SPACING_M)
_ABSURD_M = 1e8

COLUMN = np.dtype(
    [
        ("x", "f4"),
        ("y", "f4"),
        ("low", "f4"),
        ("high", "f4"),
        ("z", "f4"),  # at which it is published
        ("copies", "i4"),
        ("has_box", "?"),
        ("camera", "i4"),  # whose last frame showed it, or -1
        ("open_s", "f4"),  # for how long its direction has given no reading
        ("moved", "f8"),  # when its body last moved. Infinity is now, and minus infinity never
        ("since", "f8"),  # when it was first seen
        ("seen", "f8"),
        ("lapses", "f8"),  # when it is forgotten, if its body was moving
    ],
    align=True,
)
"""A place in the target frame where something stands."""


@compiled_helper
def measured_columns(clusters: Clusters, least: int, only_boxed: bool, bodies: Records, pose: Floats) -> Records:
    """A `COLUMN` for each cell of the clusters with so many readings. `pose` is that of the ground frame."""
    cells, _, sizes = clusters
    columns = np.empty(len(cells), COLUMN)
    widths = np.zeros(len(sizes), np.int32)
    for cell in cells:
        widths[cell.cluster] += 1
    count = 0
    for cell in cells:
        if sizes[cell.cluster] < least or (only_boxed and cell.body < 0):
            continue
        column = columns[count]
        count += 1
        z = min(max(cell.ground + _USUAL_HEIGHT_M, cell.low), cell.high)
        column.x = pose[0, 0] * cell.x + pose[0, 1] * cell.y + pose[0, 2] * z + pose[0, 3]
        column.y = pose[1, 0] * cell.x + pose[1, 1] * cell.y + pose[1, 2] * z + pose[1, 3]
        column.z = pose[2, 0] * cell.x + pose[2, 1] * cell.y + pose[2, 2] * z + pose[2, 3]
        column.low = column.z + cell.low - z
        column.high = column.z + cell.high - z
        column.copies = min(cell.readings, _ENOUGH_POINTS) if widths[cell.cluster] < 2 * _ENOUGH_POINTS else 1
        column.has_box = cell.body >= 0
        column.moved = -np.inf
        if column.has_box:  # a foot goes when its body does, even if it is out of view by then
            body = bodies[cell.body]
            column.low = min(column.low, body.position[2] - 0.4 * body.size[2])
            column.high = max(column.high, body.position[2] + 0.4 * body.size[2])
            column.moved = np.inf if body.is_moving else -np.inf
    for body in bodies:
        if body.is_moving and body.class_id < 0:  # no cell names it
            reach = (body.size[0] ** 2 + body.size[1] ** 2) / 4 + FREE_M**2
            for number in range(count):
                column = columns[number]
                if (column.x - body.position[0]) ** 2 + (column.y - body.position[1]) ** 2 < reach:
                    column.moved = np.inf
    return columns[:count]


@compiled_helper
def outline_columns(bodies: Records, rows: Indices, robot: Floats, radius_m: float) -> Records:
    """A `COLUMN` from foot to head for each point around the bodies near the robot that have a track and an object."""
    outlines = []
    total = 0
    for index, body in enumerate(bodies):
        is_near = norm(body.position[0] - robot[0, 3], body.position[1] - robot[1, 3]) < radius_m
        if is_near and rows[index] >= 0 and body.track_id >= 0:
            footprint = np.zeros((1, 9))
            _write_footprint(body, footprint[0])
            outlines.append((index, outline_points(footprint, 0.0)))
            total += len(outlines[-1][1])
    columns = np.zeros(total, COLUMN)
    count = 0
    for index, points in outlines:
        body = bodies[index]
        for point in points:
            column = columns[count]
            column.x, column.y, column.z = point
            column.low = body.position[2] - body.size[2] / 2
            column.high = body.position[2] + body.size[2] / 2
            column.copies = 1
            column.moved = -np.inf
            count += 1
    return columns


@compiled
def column_points(columns: Records, only_remembered: bool) -> Points:
    """The points to publish. A thin thing gets several, one above the other."""
    points = np.empty((_ENOUGH_POINTS * len(columns), 3), np.float32)
    count = 0
    for column in columns:
        if only_remembered and column.camera >= 0:
            continue
        for copy in range(column.copies):
            points[count, 0] = column.x
            points[count, 1] = column.y
            points[count, 2] = column.z + min(column.high - column.z, _USUAL_HEIGHT_M) * copy / _ENOUGH_POINTS
            count += 1
    return points[:count]


@compiled
def outline_points(footprints: Floats, horizon_s: float) -> Points:
    """Points around each footprint, and around all that it sweeps within the horizon.

    A footprint is a row that starts with position, size, heading, vx and vy. Its outline is repeated on its way, since
    a collision monitor would see nothing from inside a bare one.
    """
    budget = MAX_OUTLINE_POINTS // max(len(footprints), 1)
    plans = np.empty((len(footprints), 2))
    room = 0
    for row in range(len(footprints)):
        footprint = footprints[row]
        around = 2 * (footprint[3] + footprint[4])
        way = norm(footprint[7], footprint[8]) * horizon_s
        way = way if way < np.inf else 0.0
        affordable = (budget - 4 * (way / SPACING_M + 1)) // (around / SPACING_M + 4) - 1
        copies = min(math.ceil(way / _COPY_SPACING_M), max(affordable, 1))
        length = around * (copies + 1) + 4 * way
        lines = 4 * (copies + 1 + (way > 0))
        plans[row, 0] = copies
        plans[row, 1] = max(length / max(budget - lines, 1), SPACING_M)  # rounding up costs each line a point
        room += int(length / plans[row, 1] + lines) + 1
    points = np.empty((room, 3), np.float32)
    count = 0
    for row in range(len(footprints)):
        footprint = footprints[row]
        z = footprint[2] + min(_USUAL_HEIGHT_M - footprint[5] / 2, 0.0)
        copies = int(plans[row, 0])
        way_x = footprint[7] * horizon_s if copies else 0.0
        way_y = footprint[8] * horizon_s if copies else 0.0
        for corner in range(4):
            ax, ay = _corner(footprint[3], footprint[4], footprint[6], corner)
            bx, by = _corner(footprint[3], footprint[4], footprint[6], (corner + 1) % 4)
            x = footprint[0] + ax
            y = footprint[1] + ay
            for copy in range(copies + 1):
                share = copy / max(copies, 1)
                count += _line(points[count:], x + way_x * share, y + way_y * share, z, bx - ax, by - ay, plans[row, 1])
            if copies:
                count += _line(points[count:], x, y, z, way_x, way_y, plans[row, 1])
    return points[:count]


@compiled_helper
def _corner(length: float, width: float, heading: float, corner: int) -> tuple[float, float]:
    along = length / 2 if corner % 3 == 0 else -length / 2
    across = width / 2 if corner < 2 else -width / 2
    cos = math.cos(heading)
    sin = math.sin(heading)
    return along * cos - across * sin, along * sin + across * cos


@compiled_helper
def _line(points: Points, x: float, y: float, z: float, dx: float, dy: float, spacing_m: float) -> int:
    """Writes a line to the start of `points`, and returns their number."""
    steps = max(math.ceil(norm(dx, dy) / spacing_m), 1)
    share = 1 / steps
    for step in range(steps):
        points[step, 0] = x + dx * share * step
        points[step, 1] = y + dy * share * step
        points[step, 2] = z
    return steps


@compiled_helper
def loose_points(
    bodies: Records, frustums: Records, rows: Indices, eye: Floats, ground: Floats, highest_m: float
) -> tuple[Points, Points]:
    """The outlines of the boxes that no object stands for, whose row is -1, and the lines of sight of those unranged.

    `eye` is in the ground frame.
    """
    footprints = np.zeros((len(frustums), 9))
    unranged = np.empty(len(frustums), np.int32)
    placed = 0
    count = 0
    for index in range(len(frustums)):
        if rows[index] < 0 and _is_placed(bodies[index]):
            _write_footprint(bodies[index], footprints[placed])
            placed += 1
        elif rows[index] < 0:
            unranged[count] = index
            count += 1
    return outline_points(footprints[:placed], 0.0), _sight_lines(frustums, unranged[:count], eye, ground, highest_m)


@compiled_helper
def _is_placed(body: Any) -> bool:
    is_placed = True
    for axis in range(3):
        is_placed &= abs(body.position[axis]) < _ABSURD_M and abs(body.size[axis]) < _ABSURD_M
    return is_placed


@compiled_helper
def _write_footprint(body: Any, footprint: Floats) -> None:
    for axis in range(3):
        footprint[axis] = body.position[axis]
        footprint[3 + axis] = body.size[axis]
    footprint[6] = body.heading


@compiled_helper
def _sight_lines(frustums: Records, rows: Indices, eye: Floats, ground: Floats, highest_m: float) -> Points:
    """Points along the ends and the middle of some boxes' lower edges, for as far as that is low enough to be hit."""
    points = np.empty((len(rows) * 3 * _SIGHT_STEPS, 3), np.float32)
    count = 0
    for row in rows:
        one = _foot_corner(frustums[row], 1)
        other = _foot_corner(frustums[row], 3)
        for share in (0.0, 0.5, 1.0):
            for step in range(_SIGHT_STEPS):
                distance = _NEAREST_SIGHT_M + step * SPACING_M
                x = eye[0] + distance * (one[0] + share * (other[0] - one[0]))
                y = eye[1] + distance * (one[1] + share * (other[1] - one[1]))
                z = eye[2] + distance * (one[2] + share * (other[2] - one[2]))
                for axis in range(3):
                    points[count, axis] = (
                        ground[axis, 0] * x + ground[axis, 1] * y + ground[axis, 2] * z + ground[axis, 3]
                    )
                count += 0 < z < highest_m
    return points[:count]


@compiled_helper
def _foot_corner(frustum: Any, side: int) -> tuple[float, float, float]:
    """The direction in which a box's lower edge meets one of its sides."""
    a = frustum.normals[0]
    b = frustum.normals[side]
    x = a[1] * b[2] - a[2] * b[1]
    y = a[2] * b[0] - a[0] * b[2]
    z = a[0] * b[1] - a[1] * b[0]
    ahead = x * frustum.centre[0] + y * frustum.centre[1] + z * frustum.centre[2]
    scale = math.copysign(1 / math.sqrt(x * x + y * y + z * z), ahead)
    return x * scale, y * scale, z * scale
