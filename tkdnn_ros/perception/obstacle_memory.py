"""What was last seen near the robot, which stays an obstacle once it has left the view."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, norm
from tkdnn_ros.perception.frame_view import Coverage, ViewDetails
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.obstacles import COLUMN, FREE_M, column_points
from tkdnn_ros.perception.range_image import clearance
from tkdnn_ros.perception.readings import SensorModel

_MEMORY_CELL_M = 0.05
_PROBES = 6
_LEVEL = 3  # the probe that lies along the camera's axis, as far as the column reaches there
_AHEAD = 5  # the probe that is in view only if the column is well within the view's width
_OPEN_SPACE_S = 1.0
_LONGEST_STEP_S = 0.35
# A walker leaves a last sliver where they leave the view, which would strand the robot. By then the sliver may have no
# box and no speed, so it takes over from the columns about it that it was moving.
_STILL_AFTER_S = 3.0
_HANDOVER_CELLS = 2
_SETTLED_S = 1.0  # what has stood so long is no part of a walker who comes by
_BESIDE_VIEW_S = 1.5


class ObstacleMemory:
    """Columns near the robot. A place is kept until a sensor sees it free, or the robot leaves it."""

    def __init__(self) -> None:
        self.columns: Records = np.zeros(0, COLUMN)
        self._times: dict[int, float] = {}
        """Of each camera's last frame."""

    def points(self) -> Points:
        """Those that no camera's last frame showed."""
        return column_points(self.columns, True)

    def move(self, motion: Floats) -> None:
        """Moves all by a 4 x 4 matrix, as when the robot's pose has jumped."""
        columns = self.columns
        places = np.column_stack([columns["x"], columns["y"], columns["z"]]) @ motion[:3, :3].T + motion[:3, 3]
        for name in ("low", "high", "z"):
            columns[name] += places[:, 2] - columns["z"]
        columns["x"] = places[:, 0]
        columns["y"] = places[:, 1]

    def release(self, camera: int) -> None:
        """Takes over what a camera's last frame showed, since that camera has stopped."""
        self.columns["camera"][self.columns["camera"] == camera] = -1

    def advance(self, camera: int, time: float) -> float:
        """Notes the time of a camera's frame, and returns for how many seconds what it shows counts."""
        step_s = min(max(time - self._times.get(camera, time), 0.0), _LONGEST_STEP_S)
        self._times[camera] = time
        return step_s


@compiled_helper
def remember(
    old: Records, seen: Records, camera: int, time: float, step_s: float, view: ViewDetails, radius_m: float
) -> Records:
    """An `ObstacleMemory`'s columns after those of one frame. It keeps all within a radius of the robot."""
    coverage = view.coverage
    has_scan = view.has_scan
    if not has_scan:
        seen = _in_view(seen, coverage)
    columns = np.empty(len(old) + len(seen), COLUMN)
    count, missed = _merge(old, seen, camera, time, view.ground, radius_m, columns)
    probes = _probes(columns, missed, coverage.origin, coverage.pose)
    in_view = clearance(coverage.field_of_view, probes, False)
    # With one camera alone, a place in view that has no box is free.
    past = clearance(coverage.ranges, probes, True) if has_scan else in_view
    return columns[: _drop_free(columns[:count], missed, past, in_view, time, step_s, coverage.origin, coverage.sensor)]


@compiled_helper
def _in_view(columns: Records, coverage: Coverage) -> Records:
    """Those columns that the camera could see free from where it is."""
    rows = np.empty(len(columns), np.int32)
    for row in range(len(rows)):
        rows[row] = row
    past = clearance(coverage.field_of_view, _probes(columns, rows, coverage.eye, coverage.pose), False)
    kept = np.empty(len(columns), COLUMN)
    count = 0
    for row in range(len(columns)):
        is_seen = False
        for probe in range(_AHEAD):
            is_seen |= math.isfinite(past[_PROBES * row + probe])
        kept[count] = columns[row]
        count += is_seen
    return kept[:count]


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
    has_fresh = False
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
            is_fresh[count] = has_fresh = True
        else:
            kept.camera = -1 if kept.camera == camera else kept.camera
            missed[missed_count] = count
            missed_count += kept.camera < 0
        count += 1
        grid[place] = count
    for number in range(len(old) if has_fresh else 0):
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
    level = max(norm(pose[0, 2], pose[1, 2]), 0.1)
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
        margin = FREE_M + 2 * (sensor.noise_m + sensor.noise_per_m2 * squared)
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
