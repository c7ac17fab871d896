"""Tells what really moves from what only seems to: the robot's own pose, and the evidence of earlier scans."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.measurement import Measurement, inverse_pose
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.range_image import RangeImage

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
    ranges: RangeImage
    field_of_view: RangeImage
    up: Floats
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

    def add(
        self, time: float, measurement: Measurement, samples: NDArray[np.float32], serials: NDArray[np.int64]
    ) -> None:
        """Keeps a scan, with the samples of each body and the serial number of its object."""
        view = measurement.view
        assert view is not None
        snapshots = self._snapshots
        if not snapshots or time - snapshots[-1].time >= _SPACING_S:
            snapshots.append(_Snapshot(time, view.ranges, measurement.field_of_view, view.up, samples.copy(), serials))
        while len(snapshots) > 2 and time - snapshots[0].time > _LONG_AGO_S:
            snapshots.popleft()

    def evidence(
        self, time: float, measurement: Measurement, samples: NDArray[np.float32], serials: NDArray[np.int64]
    ) -> Floats:
        """The share of each body's readings that show motion, or NaN where no scan tells."""
        view = measurement.view
        assert view is not None
        evidence = np.full(len(serials), np.nan)
        up = view.up.tolist()
        level = [each for each in self._snapshots if each.time < time and math.dist(each.up.tolist(), up) < _MOST_TILT]
        usable = [each for each in level if time - each.time >= _SHORT_AGO_S] or level[:1]
        noise = view.sensor.noise_m, view.sensor.noise_per_m2
        points = samples.reshape(-1, 3)
        for snapshot in usable[:1] + usable[1:][-1:]:
            earlier, has_earlier = _earlier_samples(snapshot.samples, snapshot.serials, serials)
            arrived = _shares(
                snapshot.ranges.clearance(points),
                snapshot.field_of_view.clearance(points),
                samples,
                measurement.eye,
                *noise,
            )
            points_then = earlier.reshape(-1, 3)
            left = _shares(
                view.ranges.clearance(points_then),
                measurement.field_of_view.clearance(points_then),
                earlier,
                measurement.eye,
                *noise,
            )
            _raise_evidence(evidence, arrived, left, has_earlier)
        return evidence


@compiled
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


@compiled
def _shares(
    clearance: NDArray[np.float32],
    in_view: NDArray[np.float32],
    samples: NDArray[np.float32],
    eye: Floats,
    noise_m: float,
    noise_per_m2: float,
) -> Floats:
    """For each body, the share of its samples that a scan saw free, and that with those in open space. NaN for few."""
    count = samples.shape[1]
    shares = np.full((len(samples), 2), np.nan)
    for number in range(len(samples)):
        read = 0
        free = 0
        unread = 0
        for sample in range(count):
            index = number * count + sample
            squared = (samples[number, sample, 0] - eye[0]) ** 2 + (samples[number, sample, 1] - eye[1]) ** 2
            margin = _MARGIN_M + _MARGIN_SHARE * math.sqrt(squared) + 2 * (noise_m + noise_per_m2 * squared)
            read += not math.isnan(clearance[index])
            free += clearance[index] > margin
            unread += math.isnan(clearance[index]) and not math.isnan(in_view[index])
        if 3 * read >= count:
            shares[number, 0] = free / read
        if 3 * (read + unread) >= count:
            shares[number, 1] = (free + unread) / (read + unread)
    return shares


@compiled
def _raise_evidence(evidence: Floats, arrived: Floats, left: Floats, has_earlier: NDArray[np.bool_]) -> None:
    """Open space gives no reading, and neither does a hole. So that counts only if a body both came and went."""
    for number in range(len(evidence)):
        has_both = has_earlier[number] and not math.isnan(arrived[number, 1] + left[number, 1])
        both = min(arrived[number, 1], left[number, 1]) if has_both else np.nan
        for share in (arrived[number, 0], left[number, 0], both):
            if share > evidence[number] or math.isnan(evidence[number]):
                evidence[number] = share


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
