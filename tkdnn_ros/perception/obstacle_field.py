"""Gathers the obstacles of all cameras: what each one's last frame showed, and what is remembered near the robot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.compiled import Handle, compiled, compiled_helper
from tkdnn_ros.perception.frame_view import FrameView
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.obstacle_memory import ObstacleMemory, remember
from tkdnn_ros.perception.obstacles import (
    column_points,
    loose_points,
    measured_columns,
    outline_columns,
    outline_points,
)

_LEAST_MEMORY_M = 1.5
_MOST_MEMORY_M = 5.0
_NO_POINTS = np.zeros((0, 3), np.float32)


class MeasuredFrame(NamedTuple):
    """A frame whose bodies have been joined to the objects."""

    camera: int
    time: float
    view: FrameView
    bodies: Records
    frustums: Records
    rows: Indices
    """That of each body's object, or -1."""
    highest_m: float


@dataclass
class _LastFrame:
    points: Points = field(default_factory=lambda: _NO_POINTS)
    """Of its scan, and of the boxes that no object stands for."""
    is_released: bool = True
    """Whether the memory has taken over what it showed."""
    memory_m: float = _LEAST_MEMORY_M
    ground_z: float = 0.0


class ObstacleField:
    """Takes the frames of so many cameras. Their work waits until it is needed, since no object depends on it."""

    def __init__(self, cameras: int, options: PipelineOptions) -> None:
        self._options = options
        self._cameras = [_LastFrame() for _ in range(cameras)]
        self._memory = ObstacleMemory()
        self._waiting: list[MeasuredFrame] = []

    def add(self, frame: MeasuredFrame) -> None:
        """Takes a frame."""
        self._waiting.append(frame)

    def catch_up(self) -> None:
        """Does the work of the frames that wait."""
        only_boxed = self._options.obstacle_source == "objects"
        for camera, time, view, bodies, frustums, rows, highest_m in self._waiting:
            last = self._cameras[camera]
            last.ground_z = view.geometry.ground.item(2, 3)
            last.memory_m = _memory_radius(view)
            last.is_released = view.geometry.scan is None
            radius_m = max(each.memory_m for each in self._cameras)
            settings = _Settings(camera, time, self._memory.advance(camera, time), radius_m, highest_m, only_boxed)
            last.points, self._memory.columns = _add(
                view.details, bodies, frustums, rows, settings, self._memory.columns
            )
        self._waiting.clear()

    def move(self, motion: Floats) -> None:
        """Moves all by a 4 x 4 matrix, as when the robot's pose has jumped."""
        self.catch_up()
        self._memory.move(motion)
        for last in self._cameras:
            last.points = (last.points @ motion[:3, :3].T + motion[:3, 3]).astype(np.float32)

    def points(self, footprints: Floats, current: Sequence[int]) -> Points:
        """All obstacles, with the objects' footprints. Only the `current` cameras' last frames count as seen now."""
        self.catch_up()
        for camera, last in enumerate(self._cameras):
            if camera not in current and not last.is_released:
                self._memory.release(camera)
                last.is_released = True
                last.points = _NO_POINTS
        options = self._options
        highest_z = self._cameras[current[0]].ground_z + options.obstacle_max_height
        is_low = footprints[:, 2] - footprints[:, 5] / 2 < highest_z
        # What has no box is there as cells. Its footprint is only needed for its way ahead.
        sweeps_unknown = options.obstacle_horizon_s > 0 and options.obstacle_source == "all"
        is_drawn = is_low & ((footprints[:, 9] > 0) | sweeps_unknown)
        outlines = outline_points(footprints[is_drawn], options.obstacle_horizon_s)
        return np.concatenate([outlines, self._memory.points(), *(self._cameras[camera].points for camera in current)])


def _memory_radius(view: FrameView) -> float:
    """How far from the robot what is low can have left a camera's view."""
    if view.sensor.has_rings:  # a lidar may lose it sooner than the camera
        return _MOST_MEMORY_M
    return min(max(view.blind_m + 0.5, _LEAST_MEMORY_M), _MOST_MEMORY_M)


class _Settings(NamedTuple):
    camera: int
    time: float
    step_s: float
    radius_m: float
    highest_m: float
    only_boxed: bool


@compiled
def _add(
    details: Handle, bodies: Records, frustums: Records, rows: Indices, settings: _Settings, remembered: Records
) -> tuple[Points, Records]:
    """A frame's own points, and the columns to remember after it."""
    camera, time, step_s, radius_m, highest_m, only_boxed = settings
    in_ground, coverage, ground, has_scan = details.value
    if has_scan:
        seen = measured_columns(in_ground.scan.clusters, coverage.sensor.least_readings, only_boxed, bodies, ground)
    else:
        seen = outline_columns(bodies, rows, ground, radius_m)
    measured = column_points(seen if has_scan else seen[:0], False)
    outlines, lines = loose_points(bodies, frustums, rows, in_ground.eye, ground, highest_m)
    remembered = remember(remembered, seen, camera, time, step_s, details.value, radius_m)
    return _joined((measured, outlines, lines)), remembered


@compiled_helper
def _joined(parts: tuple[Points, Points, Points]) -> Points:
    """As `np.concatenate`, which takes Numba seconds to compile."""
    points = np.empty((len(parts[0]) + len(parts[1]) + len(parts[2]), 3), np.float32)
    count = 0
    for part in parts:
        for row in range(len(part)):
            for axis in range(3):
                points[count + row, axis] = part[row, axis]
        count += len(part)
    return points
