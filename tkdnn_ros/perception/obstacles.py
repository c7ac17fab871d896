"""The points that a robot must not touch: measured cells, outlines, lines of sight, and what it remembers near it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.frame_view import Coverage, FrameView
from tkdnn_ros.perception.measurement import Measurement
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.range_image import clearance
from tkdnn_ros.perception.readings import SensorModel

SPACING_M = 0.04
"""Along an outline: under Nav2's usual cell of 5 cm, so that its cells touch."""
MAX_OUTLINE_POINTS = 65_536
"""Shared equally by the objects. An object that needs more gets fewer copies of its outline, and then wider gaps."""
_COPY_SPACING_M = 0.5
_USUAL_HEIGHT_M = 0.3  # a point lies as near to this height as its thing allows, so that a low robot heeds a tall one
_ENOUGH_POINTS = 4  # for a zone of Nav2's collision monitor
_NEAREST_SIGHT_M = 0.3
_FARTHEST_SIGHT_M = 6.0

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

_MEMORY_CELL_M = 0.05
_PROBES = 6
_LEVEL = 3  # the probe that lies along the camera's axis, as far as the column reaches there
_AHEAD = 5  # the probe that is in view only if the column is well within the view's width
_FREE_M = 0.05  # by which a scan must see past a place, beside its noise
_OPEN_SPACE_S = 1.0
_LONGEST_STEP_S = 0.35
# A walker leaves a last sliver where they leave the view, which would strand the robot. By then the sliver may have no
# box and no speed, so it takes over from the columns about it that it was moving.
_STILL_AFTER_S = 3.0
_HANDOVER_CELLS = 2
_SETTLED_S = 1.0  # what has stood so long is no part of a walker who comes by
_BESIDE_VIEW_S = 1.5


def measured_columns(measurement: Measurement, only_boxed: bool) -> Records:
    """A `COLUMN` for each cell of a frame's scan."""
    view = measurement.view
    cells, _, sizes = view.in_ground.scan.clusters
    return _columns_of(cells, sizes, view.coverage.sensor.least_readings, only_boxed, measurement.bodies, view.ground)


@compiled
def _columns_of(cells: Records, sizes: Indices, least: int, only_boxed: bool, bodies: Records, pose: Floats) -> Records:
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
            reach = (body.size[0] ** 2 + body.size[1] ** 2) / 4 + _FREE_M**2
            for number in range(count):
                column = columns[number]
                if (column.x - body.position[0]) ** 2 + (column.y - body.position[1]) ** 2 < reach:
                    column.moved = np.inf
    return columns[:count]


def outline_columns(footprints: Floats) -> Records:
    """A `COLUMN` for each point of some outlines, which reaches from its body's foot to its head."""
    parts = [np.zeros(0, COLUMN)]
    for footprint in footprints:
        points = outline_points(footprint[None].copy(), 0.0)
        part = np.zeros(len(points), COLUMN)
        part["x"], part["y"], part["z"] = points.T
        part["low"] = footprint[2] - footprint[5] / 2
        part["high"] = footprint[2] + footprint[5] / 2
        part["copies"] = 1
        part["moved"] = -np.inf
        parts.append(part)
    return np.concatenate(parts)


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
        way = math.hypot(footprint[7], footprint[8]) * horizon_s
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
    steps = max(math.ceil(math.hypot(dx, dy) / spacing_m), 1)
    share = 1 / steps
    for step in range(steps):
        points[step, 0] = x + dx * share * step
        points[step, 1] = y + dy * share * step
        points[step, 2] = z
    return steps


def sight_lines(frustums: Records, view: FrameView, highest_m: float) -> Points:
    """Points along the lower edge of boxes that cannot be ranged, for as far as that is low enough to be hit."""
    normals = frustums["normals"]
    corners = np.stack([np.cross(normals[:, 0], normals[:, 1]), np.cross(normals[:, 3], normals[:, 0])])
    corners /= np.linalg.norm(corners, axis=2, keepdims=True)
    corners *= np.sign((corners * frustums["centre"]).sum(axis=2, keepdims=True))
    directions = np.concatenate([*corners, corners.mean(axis=0)])
    ground = view.ground
    distances = np.arange(_NEAREST_SIGHT_M, _FARTHEST_SIGHT_M, SPACING_M)[:, None, None]
    points = (view.coverage.eye + distances * (directions @ ground[:3, :3].T)).reshape(-1, 3)
    heights = (points - ground[:3, 3]) @ ground[:3, 2]
    return points[(heights > 0) & (heights < highest_m)].astype(np.float32)


class ObstacleMemory:
    """What was last seen near the robot. A place is kept until a sensor sees it free, or the robot leaves it."""

    def __init__(self) -> None:
        self._columns: Records = np.zeros(0, COLUMN)
        self._times: dict[int, float] = {}
        """Of each camera's last frame."""

    def points(self) -> Points:
        """Those that no camera's last frame showed."""
        return column_points(self._columns, True)

    def clear(self) -> None:
        """Forgets all."""
        self._columns = self._columns[:0]

    def move(self, motion: Floats) -> None:
        """Moves all by a 4 x 4 matrix, as when the robot's pose has jumped."""
        move_columns(self._columns, motion)

    def release(self, camera: int) -> None:
        """Takes over what a camera's last frame showed, since that camera has stopped."""
        self._columns["camera"][self._columns["camera"] == camera] = -1

    def update(self, camera: int, time: float, seen: Records, view: FrameView, radius_m: float) -> None:
        """Takes the columns of one frame, and keeps all within a radius of the robot."""
        step_s = min(max(time - self._times.get(camera, time), 0.0), _LONGEST_STEP_S)
        self._times[camera] = time
        self._columns = _remember(
            self._columns, seen, camera, time, step_s, view.coverage, view.has_scan, view.ground, radius_m
        )


@compiled
def _remember(
    old: Records,
    seen: Records,
    camera: int,
    time: float,
    step_s: float,
    coverage: Coverage,
    has_scan: bool,
    robot: Floats,
    radius_m: float,
) -> Records:
    columns = np.empty(len(old) + len(seen), COLUMN)
    count, missed = _merge(old, seen, camera, time, robot, radius_m, columns)
    probes = _probes(columns, missed, coverage.origin, coverage.pose)
    in_view = clearance(coverage.field_of_view, probes, False)
    # With one camera alone, a place in view that has no box is free.
    past = clearance(coverage.ranges, probes, True) if has_scan else in_view
    return columns[: _drop_free(columns[:count], missed, past, in_view, time, step_s, coverage.origin, coverage.sensor)]


def in_view(columns: Records, coverage: Coverage) -> Records:
    """Those columns that the camera could see free from where it is."""
    past = _clearance_in_view(columns, coverage).reshape(-1, _PROBES)
    return columns[np.isfinite(past[:, :_AHEAD]).any(axis=1)]


@compiled
def _clearance_in_view(columns: Records, coverage: Coverage) -> NDArray[np.float32]:
    rows = np.empty(len(columns), np.int32)
    for row in range(len(rows)):
        rows[row] = row
    return clearance(coverage.field_of_view, _probes(columns, rows, coverage.eye, coverage.pose), False)


def move_columns(columns: Records, motion: Floats) -> None:
    """Moves columns by a 4 x 4 matrix."""
    places = np.column_stack([columns["x"], columns["y"], columns["z"]]) @ motion[:3, :3].T + motion[:3, 3]
    for name in ("low", "high", "z"):
        columns[name] += places[:, 2] - columns["z"]
    columns["x"] = places[:, 0]
    columns["y"] = places[:, 1]


@compiled_helper
def _merge(
    old: Records, seen: Records, camera: int, time: float, robot: Floats, radius_m: float, columns: Records
) -> tuple[int, Indices]:
    """Joins the old and the new columns near the robot. Returns their number, and those that no camera still shows."""
    half = int(radius_m / _MEMORY_CELL_M) + 2 + _HANDOVER_CELLS
    side = 2 * half + 1
    first_x = math.floor(robot[0, 3] / _MEMORY_CELL_M) - half
    first_y = math.floor(robot[1, 3] / _MEMORY_CELL_M) - half
    grid = np.zeros(side * side, np.int32)  # each column's number, from 1
    places = np.empty(len(columns), np.int32)
    is_fresh = np.zeros(len(columns), np.bool_)
    missed = np.empty(len(old), np.int32)
    count = 0
    missed_count = 0
    for number in range(len(columns)):
        is_new = number < len(seen)
        column = seen[number] if is_new else old[number - len(seen)]
        places[number] = -1
        if not (column.x - robot[0, 3]) ** 2 + (column.y - robot[1, 3]) ** 2 < radius_m * radius_m:
            continue
        place = int(column.x * (1 / _MEMORY_CELL_M) - first_x) * side + int(column.y * (1 / _MEMORY_CELL_M) - first_y)
        places[number] = place
        if grid[place]:
            _absorb(columns[grid[place] - 1], column, is_new, time)
            is_fresh[grid[place] - 1] &= is_new
            continue
        columns[count] = column
        kept = columns[count]
        if is_new:
            kept.camera = camera
            kept.open_s = 0
            kept.moved = min(kept.moved, time)
            kept.since = time
            kept.seen = time
            kept.lapses = time + _BESIDE_VIEW_S
            is_fresh[count] = True
        else:
            kept.camera = -1 if kept.camera == camera else kept.camera
            missed[missed_count] = count
            missed_count += kept.camera < 0
        count += 1
        grid[place] = count
    for number in range(len(old)):
        if places[len(seen) + number] >= 0 and time - old[number].moved < _STILL_AFTER_S:
            for down in range(-_HANDOVER_CELLS, _HANDOVER_CELLS + 1):
                for across in range(-_HANDOVER_CELLS, _HANDOVER_CELLS + 1):
                    other = grid[places[len(seen) + number] + down * side + across] - 1
                    if other >= 0 and is_fresh[other]:
                        columns[other].moved = max(columns[other].moved, old[number].moved)
    return count, missed[:missed_count]


@compiled_helper
def _absorb(kept: Any, other: Any, is_new: bool, time: float) -> None:
    """Joins two columns at one place."""
    # A post that sinks out of view keeps its whole height, or a ray that grazes its top would clear it. That of someone
    # who stood by it would let rays clear it that pass over it.
    if is_new or kept.has_box or not other.has_box:
        kept.low = min(kept.low, other.low)
        kept.high = max(kept.high, other.high)
    kept.moved = max(kept.moved, min(other.moved, time))
    if not is_new:
        kept.since = min(kept.since, other.since)
        if other.moved == -np.inf and other.seen - other.since > _SETTLED_S:
            kept.moved = -np.inf


@compiled_helper
def _probes(columns: Records, rows: Indices, origin: Floats, pose: Floats) -> Points:
    """Places for each column: three by its height, two where a near sensor looks, and `_AHEAD`."""
    probes = np.empty((_PROBES * len(rows), 3), np.float32)
    level = max(math.hypot(pose[0, 2], pose[1, 2]), 0.1)
    ahead_x = pose[0, 2] / level
    ahead_y = pose[1, 2] / level
    slope = pose[2, 2] / level
    for number in range(len(rows)):
        column = columns[rows[number]]
        x = column.x - origin[0]
        y = column.y - origin[1]
        distance = math.sqrt(x * x + y * y)
        height = column.high - column.low
        for probe in range(_AHEAD):
            z = column.low + (0.1 + 0.3 * probe) * height
            if probe >= _LEVEL:
                z = origin[2] + distance * (slope - 0.22 * (probe - _LEVEL))
            probes[_PROBES * number + probe, 0] = column.x
            probes[_PROBES * number + probe, 1] = column.y
            probes[_PROBES * number + probe, 2] = min(max(z, column.low), column.low + 0.85 * height)
        further_out = 0.3 * (y * ahead_x - x * ahead_y)
        probes[_PROBES * number + _AHEAD, 0] = pose[0, 3] + x - further_out * ahead_y
        probes[_PROBES * number + _AHEAD, 1] = pose[1, 3] + y + further_out * ahead_x
        probes[_PROBES * number + _AHEAD, 2] = pose[2, 3] + (x * ahead_x + y * ahead_y) * slope
    return probes


@compiled_helper
def _drop_free(
    columns: Records,
    missed: Indices,
    past: NDArray[np.float32],
    in_view: NDArray[np.float32],
    time: float,
    step_s: float,
    origin: Floats,
    sensor: SensorModel,
) -> int:
    """Drops those of the missed columns that were seen free, or have walked off. Returns how many columns are left."""
    for number in range(len(missed)):
        column = columns[missed[number]]
        first = _PROBES * number
        squared = (column.x - origin[0]) ** 2 + (column.y - origin[1]) ** 2
        margin = _FREE_M + 2 * (sensor.noise_m + sensor.noise_per_m2 * squared)
        is_there = is_free = is_hidden = False
        for probe in range(first, first + _AHEAD):
            is_there |= abs(past[probe]) <= margin
            is_free |= past[probe] > margin
            is_hidden |= past[probe] < -margin
        is_ahead = not math.isnan(in_view[first + _AHEAD])
        if is_there or is_hidden:
            column.open_s = 0
        elif not math.isnan(in_view[first + _LEVEL]) and column.high >= origin[2] and squared >= sensor.blind_m**2:
            column.open_s += step_s  # open space gives no reading. That is believed of a level ray that is long enough
        if is_there or is_ahead:  # a dog that has gone under the view may well be in the way
            column.lapses = time + _BESIDE_VIEW_S
        has_left = column.seen - column.moved < _STILL_AFTER_S and time > column.lapses
        # An object's filter keeps it while it is hidden. Its cells would be the trail of someone who comes nearer.
        if not is_there and (is_free or (is_hidden and column.has_box) or column.open_s > _OPEN_SPACE_S or has_left):
            column.copies = 0
    count = 0
    for number in range(len(columns)):
        if columns[number].copies:
            columns[count] = columns[number]
            count += 1
    return count
