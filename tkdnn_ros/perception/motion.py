"""Tells what really moves from what only seems to: the robot's own pose, and the evidence of earlier scans."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import Handle, compiled, compiled_helper
from tkdnn_ros.perception.frame_view import Coverage
from tkdnn_ros.perception.measurement import BODY, SAMPLES
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.poses import inverse_pose, product
from tkdnn_ros.perception.range_image import RangeImage, clearance

LEAST_EVIDENCE = 0.25
"""The share of a body's readings that must show motion."""
_SHORT_AGO_S = 0.25
_LONG_AGO_S = 0.8
_SPACING_S = 0.09
_MARGIN_M = 0.05  # by which a scan must see past a reading: metres, and a share of the range
_MARGIN_SHARE = 0.01
_MOST_TILT = 0.012  # radians between two scans' grounds: more is a pitch that the transforms lack

_LEAST_STEP_S = 0.04
# How far a pose may be from the expected one, in metres and radians, and how hard a robot accelerates in those units.
_JUMP = 0.1, 0.1, 10.0
_SLIP = 0.06, 0.02, 5.0


class Snapshot(NamedTuple):
    """One scan, with its bodies and the serial number of each one's object."""

    ranges: RangeImage
    field_of_view: RangeImage
    bodies: Records
    serials: NDArray[np.int64]


class _KeptScan(NamedTuple):
    time: float
    up: tuple[float, float, float]
    snapshot: Handle


@compiled
def _empty_snapshot() -> Handle:
    nothing = RangeImage(np.empty((0, 0), np.float32), np.empty((4, 4)), 1)
    return Handle(Snapshot(nothing, nothing, np.empty(0, BODY), np.empty(0, np.int64)))


class ScanHistory:
    """One sensor's last scans.

    A body has moved if its readings lie where an earlier scan saw free space, or its earlier readings where this one
    does. A better range, a new side in view or a swap of neighbours shows neither.
    """

    def __init__(self) -> None:
        self._scans: deque[_KeptScan] = deque()
        self._empty = _empty_snapshot()

    def clear(self) -> None:
        """Forgets all scans."""
        self._scans.clear()

    def add(self, time: float, up: tuple[float, float, float], snapshot: Handle) -> None:
        """Keeps a scan. `up` is the normal of its ground."""
        scans = self._scans
        if not scans or time - scans[-1].time >= _SPACING_S:
            scans.append(_KeptScan(time, up, snapshot))
        while len(scans) > 2 and time - scans[0].time > _LONG_AGO_S:
            scans.popleft()

    def earlier(self, time: float, up: tuple[float, float, float]) -> tuple[Handle, Handle]:
        """The two snapshots to compare a scan with. Where there are fewer, the others have no ranges."""
        level = [each for each in self._scans if each.time < time and math.dist(each.up, up) < _MOST_TILT]
        usable = [each for each in level if time - each.time >= _SHORT_AGO_S] or level[:1]
        return usable[0].snapshot if usable else self._empty, usable[-1].snapshot if usable[1:] else self._empty


@compiled_helper
def evidence_of_motion(
    suspects: Indices, now: Snapshot, earlier: tuple[Snapshot, Snapshot], coverage: Coverage
) -> Floats:
    """The share of the readings of some of a scan's bodies that show motion, or NaN where no scan tells.

    Open space gives no reading, and neither does a hole. So that counts only if a body both came and went.
    """
    evidence = np.full(len(suspects), np.nan)
    samples = _samples_of(now.bodies, suspects)
    for then in earlier:
        if not len(then.ranges.ranges):
            continue
        rows = _rows_then(suspects, now.serials, then.serials)
        arrived = _shares(then, samples, coverage)
        left = _shares(now, _samples_of(then.bodies, rows), coverage)
        for number in range(len(suspects)):
            has_both = rows[number] >= 0 and not math.isnan(arrived[number, 1] + left[number, 1])
            both = min(arrived[number, 1], left[number, 1]) if has_both else np.nan
            for share in (arrived[number, 0], left[number, 0], both):
                if share > evidence[number] or math.isnan(evidence[number]):
                    evidence[number] = share
    return evidence


@compiled_helper
def _rows_then(suspects: Indices, serials_now: NDArray[np.int64], serials_then: NDArray[np.int64]) -> Indices:
    """The body that each suspect's object had in an earlier scan, or -1."""
    rows = np.full(len(suspects), -1, np.int32)
    for number, suspect in enumerate(suspects):
        for row in range(len(serials_then)):
            rows[number] = row if serials_then[row] == serials_now[suspect] else rows[number]
    return rows


@compiled_helper
def _samples_of(bodies: Records, rows: Indices) -> Points:
    """The samples of some bodies, end to end. Those of row -1 are NaN."""
    points = np.empty((len(rows) * SAMPLES, 3), np.float32)
    for number, row in enumerate(rows):
        for sample in range(SAMPLES):
            for axis in range(3):
                points[number * SAMPLES + sample, axis] = bodies[row].samples[sample, axis] if row >= 0 else np.nan
    return points


@compiled_helper
def _shares(scan: Snapshot, points: Points, coverage: Coverage) -> Floats:
    """For each body, the share of its samples that a scan saw free, and that with those in open space. NaN for few."""
    eye_x, eye_y, _ = coverage.eye
    sensor = coverage.sensor
    past = clearance(scan.ranges, points, False)
    shares = np.full((len(points) // SAMPLES, 2), np.nan)
    for number in range(len(shares)):
        first = number * SAMPLES
        read = 0
        free = 0
        for sample in range(first, first + SAMPLES):
            squared = (points[sample, 0] - eye_x) ** 2 + (points[sample, 1] - eye_y) ** 2
            noise = sensor.noise_m + sensor.noise_per_m2 * squared
            read += not math.isnan(past[sample])
            free += past[sample] > _MARGIN_M + _MARGIN_SHARE * math.sqrt(squared) + 2 * noise
        unread = 0
        if read < SAMPLES:
            in_view = clearance(scan.field_of_view, points[first : first + SAMPLES], False)
            for sample in range(SAMPLES):
                unread += math.isnan(past[first + sample]) and not math.isnan(in_view[sample])
        if 3 * read >= SAMPLES:
            shares[number, 0] = free / read
        if 3 * (read + unread) >= SAMPLES:
            shares[number, 1] = (free + unread) / (read + unread)
    return shares


class PoseJump(NamedTuple):
    """A step of the robot's pose that its driving does not explain."""

    motion: Floats | None
    """Takes all that was known along with it. None for a small step, which hard braking may also give."""
    metres: float
    radians: float


@compiled
def _step(before: Floats, now: Floats) -> tuple[float, float, float, float]:
    """The x, y, z and yaw of a pose in an earlier one."""
    step = product(inverse_pose(before), now)
    return step[0, 3], step[1, 3], step[2, 3], math.atan2(step[1, 0], step[0, 0])


class Odometry:
    """Follows the robot's pose, and tells a jump of it, as at a relocalisation, from driving."""

    def __init__(self) -> None:
        self.speed = 0.0
        self._time = -math.inf
        self._pose = np.eye(4)
        self._rates: tuple[float, float, float] | None = None
        """The velocity along the robot's x and y, and its turn rate."""
        self._has_jumped = False

    def follow(self, time: float, pose: Floats) -> PoseJump | None:
        """Takes the robot's pose."""
        seconds = time - self._time
        if seconds <= 0:
            return None
        step = _step(self._pose, pose)
        # A second surprise in a row means that the velocity has changed.
        jump = None if self._has_jumped or seconds > 1 else self._jump(step, seconds, pose)
        if jump is None and seconds < _LEAST_STEP_S:
            return None
        self._has_jumped = jump is not None
        if jump is None and seconds < math.inf:
            x, y, _, yaw = step
            self._rates = x / seconds, y / seconds, yaw / seconds
            self.speed = math.hypot(*self._rates[:2])
        self._time = time
        self._pose = pose
        return jump

    def _jump(self, step: Sequence[float], seconds: float, pose: Floats) -> PoseJump | None:
        if self._rates is None:
            return None
        x, y, yaw = (rate * seconds for rate in self._rates)
        driven = math.hypot(x, y)
        metres = math.dist(step[:3], (x, y, 0)) - (abs(yaw) + 0.05) * driven
        radians = abs(step[3] - yaw)

        def exceeds(limit_m: float, limit_rad: float, acceleration: float) -> bool:
            slack = acceleration * seconds**2 / 2
            return metres > limit_m + slack or radians > limit_rad + slack

        if not exceeds(*_SLIP):
            return None
        if not exceeds(*_JUMP):
            return PoseJump(None, metres, radians)
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        expected = self._pose @ [[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, 0], [0, 0, 0, 1]]
        return PoseJump(pose @ inverse_pose(expected), metres, radians)
