"""Tells what really moves from what only seems to: the robot's own pose, and the evidence of earlier scans."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.measurement import SensorView, inverse_pose
from tkdnn_ros.perception.objects import Floats, Indices, Points
from tkdnn_ros.perception.range_image import RangeImage

LEAST_EVIDENCE = 0.25
"""The share of a body's readings that must show motion."""
_SHORT_AGO_S = 0.25
_LONG_AGO_S = 0.8
_SPACING_S = 0.09
_MARGIN_M = 0.05  # by which a scan must see past a reading: metres, and a share of the range
_MARGIN_SHARE = 0.01

_LEAST_STEP_S = 0.04
_JUMP_M = 0.1
_JUMP_RAD = 0.1
_MOST_ACCELERATION = 10.0  # in metres, and half of that in radians, per second squared


class _Snapshot(NamedTuple):
    time: float
    ranges: RangeImage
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

    def add(self, time: float, view: SensorView, samples: NDArray[np.float32], serials: NDArray[np.int64]) -> None:
        """Keeps a scan, with the samples of each body and the serial number of its object."""
        snapshots = self._snapshots
        if not snapshots or time - snapshots[-1].time >= _SPACING_S:
            snapshots.append(_Snapshot(time, view.ranges, samples.copy(), serials))
        while len(snapshots) > 2 and time - snapshots[0].time > _LONG_AGO_S:
            snapshots.popleft()

    def evidence(
        self, time: float, view: SensorView, eye: Floats, samples: NDArray[np.float32], serials: NDArray[np.int64]
    ) -> Floats:
        """The share of each body's readings that show motion, or NaN where no scan tells."""
        evidence = np.full(len(serials), np.nan)
        old_enough = [each for each in self._snapshots if time - each.time >= _SHORT_AGO_S]
        noise = view.sensor.noise_m, view.sensor.noise_per_m2
        owners = np.arange(len(serials), dtype=np.int32)
        for snapshot in old_enough[:1] + old_enough[1:][-1:]:
            points = samples.reshape(-1, 3)
            _raise_to_share(evidence, owners, points, snapshot.ranges.clearance(points), eye, *noise)
            earlier, now = np.nonzero(snapshot.serials[:, None] == serials)
            points = snapshot.samples[earlier].reshape(-1, 3)
            _raise_to_share(evidence, now.astype(np.int32), points, view.ranges.clearance(points), eye, *noise)
        return evidence


@compiled
def _raise_to_share(
    evidence: Floats,
    owners: Indices,
    points: Points,
    clearance: NDArray[np.float32],
    eye: Floats,
    noise_m: float,
    noise_per_m2: float,
) -> None:
    """Raises each owner's evidence to the share of its points that were seen free, if enough were in view."""
    each = len(points) // max(len(owners), 1)
    for number in range(len(owners)):
        in_view = 0
        free = 0
        for index in range(number * each, (number + 1) * each):
            squared = (points[index, 0] - eye[0]) ** 2 + (points[index, 1] - eye[1]) ** 2
            margin = _MARGIN_M + _MARGIN_SHARE * math.sqrt(squared) + 2 * (noise_m + noise_per_m2 * squared)
            in_view += not math.isnan(clearance[index])
            free += clearance[index] > margin
        if 3 * in_view >= each and not free / in_view <= evidence[owners[number]]:
            evidence[owners[number]] = free / in_view


class Odometry:
    """Follows the robot's pose, and tells a jump of it, as at a relocalisation, from driving."""

    def __init__(self) -> None:
        self.speed = 0.0
        self._time = -math.inf
        self._pose = np.eye(4)
        self._rates: tuple[float, float, float] | None = None
        """The velocity along the robot's x and y, and its turn rate."""
        self._has_jumped = False

    def follow(self, time: float, pose: Floats) -> Floats | None:
        """Takes the robot's pose. After a jump, returns the motion that takes all that was known along with it."""
        seconds = time - self._time
        if seconds <= 0:
            return None
        step = inverse_pose(self._pose) @ pose
        change = step[0, 3], step[1, 3], math.atan2(step[1, 0], step[0, 0])
        jump = None
        # A second surprise in a row means that the velocity has changed.
        if self._rates and not self._has_jumped and seconds < 1:
            x, y, yaw = (rate * seconds for rate in self._rates)
            slack = _MOST_ACCELERATION * seconds**2 / 2
            is_far = math.hypot(change[0] - x, change[1] - y) > _JUMP_M + slack + abs(yaw) * math.hypot(x, y)
            if is_far or abs(change[2] - yaw) > _JUMP_RAD + slack:
                cos = math.cos(yaw)
                sin = math.sin(yaw)
                driven = np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, 0], [0, 0, 0, 1]])
                jump = pose @ inverse_pose(self._pose @ driven)
        if jump is None and seconds < _LEAST_STEP_S:
            return None
        self._has_jumped = jump is not None
        if jump is None and seconds < math.inf:
            self._rates = change[0] / seconds, change[1] / seconds, change[2] / seconds
            self.speed = math.hypot(*self._rates[:2])
        self._time = time
        self._pose = pose
        return jump
