"""Tells what really moves from what only seems to: the robot's own pose, and the evidence of earlier scans."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.frame_view import FrameView, inverse_pose
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.readings import RangeImage, clearance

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


class _Snapshot(NamedTuple):
    time: float
    up: tuple[float, ...]
    ranges: RangeImage
    field_of_view: RangeImage
    samples: NDArray[np.float32]
    serials: NDArray[np.int64]


class ScanHistory:
    """One sensor's last scans.

    A body has moved if its readings lie where an earlier scan saw free space, or its earlier readings where this one
    does. A better range, a new side in view or a swap of neighbours shows neither.
    """

    def __init__(self) -> None:
        self._snapshots: deque[_Snapshot] = deque()

    def clear(self) -> None:
        """Forgets all scans."""
        self._snapshots.clear()

    def add(self, time: float, view: FrameView, samples: NDArray[np.float32], serials: NDArray[np.int64]) -> None:
        """Keeps a scan, with the samples of each body and the serial number of its object."""
        snapshots = self._snapshots
        if not snapshots or time - snapshots[-1].time >= _SPACING_S:
            snapshots.append(_snapshot(time, view, samples.copy(), serials))
        while len(snapshots) > 2 and time - snapshots[0].time > _LONG_AGO_S:
            snapshots.popleft()

    def evidence(
        self, time: float, view: FrameView, samples: NDArray[np.float32], serials: NDArray[np.int64]
    ) -> Floats:
        """The share of each body's readings that show motion, or NaN where no scan tells."""
        assert view.scan is not None
        sensor = view.scan.sensor
        now = _snapshot(time, view, samples, serials)
        evidence = np.full(len(serials), np.nan)
        level = [each for each in self._snapshots if each.time < time and math.dist(each.up, now.up) < _MOST_TILT]
        usable = [each for each in level if time - each.time >= _SHORT_AGO_S] or level[:1]
        for then in usable[:1] + usable[1:][-1:]:
            _raise_evidence(evidence, then, now, view.eye, sensor.noise_m, sensor.noise_per_m2)
        return evidence


def _snapshot(time: float, view: FrameView, samples: NDArray[np.float32], serials: NDArray[np.int64]) -> _Snapshot:
    assert view.scan is not None
    return _Snapshot(time, tuple(view.scan.up.tolist()), view.scan.ranges, view.field_of_view, samples, serials)


@compiled
def _raise_evidence(
    evidence: Floats, then: _Snapshot, now: _Snapshot, eye: Floats, noise_m: float, noise_per_m2: float
) -> None:
    """Open space gives no reading, and neither does a hole. So that counts only if a body both came and went."""
    earlier, has_earlier = _earlier_samples(then.samples, then.serials, now.serials)
    arrived = _shares(then, now.samples, eye, noise_m, noise_per_m2)
    left = _shares(now, earlier, eye, noise_m, noise_per_m2)
    for number in range(len(evidence)):
        has_both = has_earlier[number] and not math.isnan(arrived[number, 1] + left[number, 1])
        both = min(arrived[number, 1], left[number, 1]) if has_both else np.nan
        for share in (arrived[number, 0], left[number, 0], both):
            if share > evidence[number] or math.isnan(evidence[number]):
                evidence[number] = share


@compiled_helper
def _earlier_samples(
    samples: NDArray[np.float32], serials: NDArray[np.int64], wanted: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    found = np.full((len(wanted), samples.shape[1], 3), np.nan, np.float32)
    is_found = np.zeros(len(wanted), np.bool_)
    for number in range(len(wanted)):
        for row in range(len(serials)):
            if serials[row] == wanted[number]:
                is_found[number] = True
                for sample in range(samples.shape[1]):
                    for axis in range(3):
                        found[number, sample, axis] = samples[row, sample, axis]
    return found, is_found


@compiled_helper
def _shares(scan: _Snapshot, samples: NDArray[np.float32], eye: Floats, noise_m: float, noise_per_m2: float) -> Floats:
    """For each body, the share of its samples that a scan saw free, and that with those in open space. NaN for few."""
    count = samples.shape[1]
    shares = np.full((len(samples), 2), np.nan)
    for number in range(len(samples)):
        points = samples[number]
        past = clearance(scan.ranges, points, False)
        read = 0
        free = 0
        for sample in range(count):
            squared = (points[sample, 0] - eye[0]) ** 2 + (points[sample, 1] - eye[1]) ** 2
            margin = _MARGIN_M + _MARGIN_SHARE * math.sqrt(squared) + 2 * (noise_m + noise_per_m2 * squared)
            read += not math.isnan(past[sample])
            free += past[sample] > margin
        unread = 0
        if read < count:
            in_view = clearance(scan.field_of_view, points, False)
            for sample in range(count):
                unread += math.isnan(past[sample]) and not math.isnan(in_view[sample])
        if 3 * read >= count:
            shares[number, 0] = free / read
        if 3 * (read + unread) >= count:
            shares[number, 1] = (free + unread) / (read + unread)
    return shares


class PoseJump(NamedTuple):
    """A step of the robot's pose that its driving does not explain."""

    motion: Floats | None
    """Takes all that was known along with it. None for a small step, which hard braking may also give."""
    metres: float
    radians: float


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
        step = inverse_pose(self._pose) @ pose
        # A second surprise in a row means that the velocity has changed.
        jump = None if self._has_jumped or seconds > 1 else self._jump(step, seconds, pose)
        if jump is None and seconds < _LEAST_STEP_S:
            return None
        self._has_jumped = jump is not None
        if jump is None and seconds < math.inf:
            self._rates = step[0, 3] / seconds, step[1, 3] / seconds, math.atan2(step[1, 0], step[0, 0]) / seconds
            self.speed = math.hypot(*self._rates[:2])
        self._time = time
        self._pose = pose
        return jump

    def _jump(self, step: Floats, seconds: float, pose: Floats) -> PoseJump | None:
        if self._rates is None:
            return None
        x, y, yaw = (rate * seconds for rate in self._rates)
        driven = math.hypot(x, y)
        metres = math.hypot(step[0, 3] - x, step[1, 3] - y, step[2, 3]) - (abs(yaw) + 0.05) * driven
        radians = abs(math.atan2(step[1, 0], step[0, 0]) - yaw)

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
