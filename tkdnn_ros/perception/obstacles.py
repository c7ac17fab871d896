"""The points that a robot must not touch: measured cells, outlines, lines of sight, and what it remembers near it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.measurement import Measurement
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.readings import DEPTH_CAMERA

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
        ("time", "f8"),  # when a reading last told of it
    ],
    align=True,
)
"""A place in the target frame where something stands."""

_MEMORY_CELL_M = 0.05
_PROBES = 5
_FREE_M = 0.05  # by which a scan must see past a place, beside its noise
_OPEN_SPACE_S = 1.0


def measured_columns(measurement: Measurement, only_boxed: bool) -> Records:
    """A `COLUMN` for each cell of a frame's scan."""
    assert measurement.view is not None
    cells, _, sizes = measurement.view.clusters
    columns = np.empty(len(cells), COLUMN)
    least = measurement.view.sensor.least_readings
    return columns[
        : _fill_columns(cells, sizes, least, only_boxed, measurement.bodies, measurement.geometry.ground, columns)
    ]


@compiled
def _fill_columns(
    cells: Records, sizes: Indices, least: int, only_boxed: bool, bodies: Records, pose: Floats, columns: Records
) -> int:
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
        if column.has_box:  # a foot goes when its body does, even if it is out of view by then
            body = bodies[cell.body]
            column.low = min(column.low, body.position[2] - 0.4 * body.size[2])
            column.high = max(column.high, body.position[2] + 0.4 * body.size[2])
    return count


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
        x, y, z, length, width, height, heading, vx, vy = footprints[row, :9]
        z += min(_USUAL_HEIGHT_M - height / 2, 0.0)
        copies = int(plans[row, 0])
        for corner in range(4):
            ax, ay = _corner(length, width, heading, corner)
            bx, by = _corner(length, width, heading, (corner + 1) % 4)
            for copy in range(copies + 1):
                seconds = horizon_s * copy / max(copies, 1)
                start_x = x + ax + vx * seconds
                start_y = y + ay + vy * seconds
                count = _add_line(points, count, start_x, start_y, z, bx - ax, by - ay, 0.0, plans[row, 1])
            if copies:
                count = _add_line(points, count, x + ax, y + ay, z, vx * horizon_s, vy * horizon_s, 0.0, plans[row, 1])
    return points[:count]


@compiled
def _corner(length: float, width: float, heading: float, corner: int) -> tuple[float, float]:
    along = length / 2 if corner in (0, 3) else -length / 2
    across = width / 2 if corner < 2 else -width / 2
    return along * math.cos(heading) - across * math.sin(heading), along * math.sin(heading) + across * math.cos(
        heading
    )


@compiled
def _add_line(
    points: Points, count: int, x: float, y: float, z: float, dx: float, dy: float, dz: float, spacing_m: float
) -> int:
    steps = max(math.ceil(math.hypot(dx, dy) / spacing_m), 1)
    for step in range(steps):
        points[count + step, 0] = x + dx * step / steps
        points[count + step, 1] = y + dy * step / steps
        points[count + step, 2] = z + dz * step / steps
    return count + steps


def sight_lines(frustums: Records, measurement: Measurement, highest_m: float) -> Points:
    """Points along the lower edge of boxes that cannot be ranged, for as far as that is low enough to be hit."""
    normals = frustums["normals"]
    corners = np.stack([np.cross(normals[:, 0], normals[:, 1]), np.cross(normals[:, 3], normals[:, 0])])
    corners /= np.linalg.norm(corners, axis=2, keepdims=True)
    corners *= np.sign((corners * frustums["centre"]).sum(axis=2, keepdims=True))
    directions = np.concatenate([*corners, corners.mean(axis=0)])
    ground = measurement.geometry.ground
    distances = np.arange(_NEAREST_SIGHT_M, _FARTHEST_SIGHT_M, SPACING_M)[:, None, None]
    points = (measurement.eye + distances * (directions @ ground[:3, :3].T)).reshape(-1, 3)
    heights = (points - ground[:3, 3]) @ ground[:3, 2]
    return points[(heights > 0) & (heights < highest_m)].astype(np.float32)


class ObstacleMemory:
    """What was last seen near the robot. A place is kept until a sensor sees it free, or the robot leaves it."""

    def __init__(self) -> None:
        self._columns: Records = np.zeros(0, COLUMN)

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

    def update(self, camera: int, time: float, seen: Records, measurement: Measurement, radius_m: float) -> None:
        """Takes the columns of one frame, and keeps all within a radius of the robot."""
        geometry = measurement.geometry
        columns = np.empty(len(self._columns) + len(seen), COLUMN)
        count, missed = _merge(self._columns, seen, camera, time, geometry.ground, radius_m, columns)
        probes = _probes(columns, missed, measurement.eye, geometry.pose)
        in_view = measurement.field_of_view.clearance(probes)
        view = measurement.view
        # With one camera alone, a place in view that has no box is free.
        clearance = in_view if view is None else view.ranges.clearance(probes, is_strict=True)
        sensor = DEPTH_CAMERA if view is None else view.sensor
        limits = sensor.noise_m, sensor.noise_per_m2, sensor.blind_m
        count = _drop_free(columns[:count], missed, clearance, in_view, time, measurement.eye, limits)
        self._columns = columns[:count]


def in_view(columns: Records, measurement: Measurement) -> Records:
    """Those columns that the camera could see free from where it is."""
    probes = _probes(columns, np.arange(len(columns), dtype=np.int32), measurement.eye, measurement.geometry.pose)
    return columns[np.isfinite(measurement.field_of_view.clearance(probes)).reshape(-1, _PROBES).any(axis=1)]


def move_columns(columns: Records, motion: Floats) -> None:
    """Moves columns by a 4 x 4 matrix."""
    places = np.column_stack([columns["x"], columns["y"], columns["z"]]) @ motion[:3, :3].T + motion[:3, 3]
    for name in ("low", "high", "z"):
        columns[name] += places[:, 2] - columns["z"]
    columns["x"] = places[:, 0]
    columns["y"] = places[:, 1]


@compiled
def _merge(
    old: Records, seen: Records, camera: int, time: float, robot: Floats, radius_m: float, columns: Records
) -> tuple[int, Indices]:
    """Joins the old and the new columns near the robot. Returns their number, and those that were not seen again."""
    side = int(2 * radius_m / _MEMORY_CELL_M) + 3
    grid = np.full(side * side, -1, np.int32)
    missed = np.empty(len(old), np.int32)
    count = 0
    missed_count = 0
    for is_new in (True, False):
        for column in seen if is_new else old:
            if not (column.x - robot[0, 3]) ** 2 + (column.y - robot[1, 3]) ** 2 < radius_m**2:
                continue
            place = int(column.x // _MEMORY_CELL_M % side) * side + int(column.y // _MEMORY_CELL_M % side)
            if grid[place] >= 0:
                # A post that sinks out of view keeps its whole height, or a ray that grazes its top would clear it.
                kept = columns[grid[place]]
                kept.low = min(kept.low, column.low)
                kept.high = max(kept.high, column.high)
                continue
            grid[place] = count
            columns[count] = column
            if is_new:
                columns[count].camera = camera
                columns[count].time = time
            else:
                missed[missed_count] = count
                missed_count += 1
                if column.camera == camera:
                    columns[count].camera = -1
            count += 1
    return count, missed[:missed_count]


@compiled
def _probes(columns: Records, rows: Indices, eye: Floats, pose: Floats) -> Points:
    """Places inside each column: three by its height, and two where a near camera looks."""
    probes = np.empty((_PROBES * len(rows), 3), np.float32)
    slope = pose[2, 2] / max(math.hypot(pose[0, 2], pose[1, 2]), 0.1)
    for number in range(len(rows)):
        column = columns[rows[number]]
        distance = math.sqrt((column.x - eye[0]) ** 2 + (column.y - eye[1]) ** 2)
        height = column.high - column.low
        for probe in range(_PROBES):
            z = column.low + (0.1 + 0.3 * probe) * height
            if probe >= 3:
                z = eye[2] + distance * (slope - 0.22 * (probe - 3))
            probes[_PROBES * number + probe, 0] = column.x
            probes[_PROBES * number + probe, 1] = column.y
            probes[_PROBES * number + probe, 2] = min(max(z, column.low), column.low + 0.85 * height)
    return probes


@compiled
def _drop_free(
    columns: Records,
    missed: Indices,
    clearance: NDArray[np.float32],
    in_view: NDArray[np.float32],
    time: float,
    eye: Floats,
    limits: tuple[float, float, float],
) -> int:
    """Drops those of the missed columns that were seen free. Returns how many columns are left."""
    for number in range(len(missed)):
        column = columns[missed[number]]
        probes = slice(_PROBES * number, _PROBES * (number + 1))
        if column.camera < 0 and _is_gone(column, clearance[probes], in_view[probes], time, eye, limits):
            column.copies = 0
    count = 0
    for column in columns:
        if column.copies:
            columns[count] = column
            count += 1
    return count


@compiled
def _is_gone(
    column: Any,
    clearance: NDArray[np.float32],
    in_view: NDArray[np.float32],
    time: float,
    eye: Floats,
    limits: tuple[float, float, float],
) -> bool:
    noise_m, noise_per_m2, blind_m = limits
    squared = (column.x - eye[0]) ** 2 + (column.y - eye[1]) ** 2
    margin = _FREE_M + 2 * (noise_m + noise_per_m2 * squared)
    is_free = False
    is_hidden = False
    for value in clearance:
        if abs(value) <= margin:
            column.time = time
            return False
        is_free |= value > margin
        is_hidden |= value < -margin
    # An object's filter keeps it while it is hidden. Its cells would be the trail of someone who comes nearer.
    if is_free or (is_hidden and column.has_box):
        return True
    # Open space gives no reading. That is believed of a level ray, in plain view, that is long enough.
    if is_hidden or math.isnan(in_view[3]) or column.high < eye[2] or squared < blind_m**2:
        column.time = time
    return time - column.time > _OPEN_SPACE_S
