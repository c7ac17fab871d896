"""Fuses the frames of all cameras into one scene: a list of objects, and the obstacles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.compiled import Handle, compiled, compiled_helper
from tkdnn_ros.perception.frame_view import FrameView, HeightBand, ImageRegion, view_frame
from tkdnn_ros.perception.measurement import Boxes, measure
from tkdnn_ros.perception.motion import Odometry, ScanHistory, Snapshot
from tkdnn_ros.perception.object_filter import (
    Assignment,
    ObjectFilter,
    check_scan,
    hold_too_near,
    priors_of,
    update_objects,
)
from tkdnn_ros.perception.object_state import FrameTiming, Lifetimes, ObjectTable
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, LocatedBoxes, Points, Records, Scene
from tkdnn_ros.perception.obstacle_memory import ObstacleMemory, remember
from tkdnn_ros.perception.obstacles import (
    column_points,
    loose_points,
    measured_columns,
    outline_columns,
    outline_points,
)
from tkdnn_ros.perception.scans import CloudScan, DepthImage, DepthScan, FrameGeometry

_LEAST_INTERVALS = 3  # of its own camera, for which any measurement counts
_UPRIGHT = math.cos(math.radians(45))
_UNCONFIRMED_S = 0.35
_LEAST_MEMORY_M = 1.5
_MOST_MEMORY_M = 5.0
_NO_POINTS = np.zeros((0, 3), np.float32)


class Classes(NamedTuple):
    """A model's class names, and the length, width and height of each, or NaN."""

    labels: tuple[str, ...]
    sizes: Floats
    reidentified: tuple[str, ...] = ()
    """The classes whose tracks get their ids by appearance."""


class CameraFrameInput(NamedTuple):
    """What one usable frame brings."""

    camera: str
    stamp_ns: int
    interval_s: float
    """The usual time between its camera's frames."""
    boxes: Detections
    classes: Classes
    view: FrameView
    """From `look`."""
    options: PipelineOptions
    is_listed: NDArray[np.bool_] | None = None
    """Whether objects of each class are listed, and last whether those of no class are. By default all are."""


def look(geometry: FrameGeometry, region: ImageRegion, options: PipelineOptions) -> FrameView:
    """Does the part of a frame's work that needs no boxes, on any thread. Raises `GeometryError`.

    `geometry` is from `Fusion.upright`.
    """
    band = HeightBand(options.obstacle_min_height, options.obstacle_max_height, options.obstacle_range_m or 0.0)
    return view_frame(geometry, region, band)


@dataclass
class _LastFrame:
    """What a camera's last frame adds to the scene."""

    number: int
    scans: ScanHistory = field(default_factory=ScanHistory)
    pose: Floats | None = None
    points: Points = field(default_factory=lambda: _NO_POINTS)
    """Of its scan, and of the boxes that no object stands for."""
    is_released: bool = True
    """Whether the memory has taken over what it showed."""
    memory_m: float = _LEAST_MEMORY_M
    ground_z: float = 0.0


class Fusion:
    """Takes usable frames, and gives the scene. It is for one thread.

    `ids` numbers the objects that take no track's id.
    """

    def __init__(self, cameras: Sequence[str], options: PipelineOptions, ids: Iterator[int]) -> None:
        self._options = options
        self._names = list(cameras)
        self._filter = ObjectFilter(len(cameras), ids)
        self._memory = ObstacleMemory()
        self._labels: tuple[str, ...] = ()
        self._is_listed = np.ones((len(cameras), 1), bool)
        self.restart()

    def restart(self) -> None:
        """Forgets all, as when a bag loops."""
        self._cameras = {name: _LastFrame(number) for number, name in enumerate(self._names)}
        self._odometry = Odometry()
        self._start_ns: int | None = None
        self._to_target: Floats | None = None
        self._knows_up = False
        self._filter.clear()
        self._memory.clear()

    def add(self, frame: CameraFrameInput) -> LocatedBoxes:
        """Takes one frame, and gives the places of its boxes."""
        last = self._cameras[frame.camera]
        view = frame.view
        if self._start_ns is None:
            self._start_ns = frame.stamp_ns
        time = self._seconds(frame.stamp_ns)
        scan_time = self._seconds((view.geometry.scan or frame).stamp_ns)
        self._follow_classes(frame.classes.labels)
        self._is_listed[last.number] = True if frame.is_listed is None else frame.is_listed
        self._follow_robot(time, view.geometry.ground)
        last.pose = view.geometry.pose
        last.ground_z = view.geometry.ground.item(2, 3)
        last.memory_m = _memory_radius(view)
        last.is_released = view.geometry.scan is None

        settings = _Settings(
            timing=FrameTiming(last.number, time, scan_time, _lifetimes(frame)),
            is_reidentified=_is_among(self._labels, frame.classes.reidentified),
            robot_speed=self._odometry.speed,
            step_s=self._memory.advance(last.number, time),
            memory_m=max([each.memory_m for each in self._cameras.values()]),
            highest_m=frame.options.obstacle_max_height,
            only_boxed=self._options.obstacle_source == "objects",
        )
        boxes = Boxes.of(frame.boxes, frame.classes.sizes)
        earlier = last.scans.earlier(scan_time, view.up)
        fused = _fuse(boxes, view.details, settings, self._filter.table, *earlier, self._memory.columns)
        bodies, assignment, snapshot, last.points, self._memory.columns = fused
        if assignment.needs_ids:
            self._filter.number_objects(assignment)
        if view.geometry.scan:
            last.scans.add(scan_time, view.up, snapshot)

        boxed = bodies[: len(boxes.scores)]
        object_ids = assignment.object_ids[: len(boxed)]
        located = LocatedBoxes(
            self._options.target_frame, object_ids, boxed["position"], boxed["covariance"], boxed["range_m"]
        )
        return located if self._to_target is None else located.turned(self._to_target[:3, :3])

    def scene(self, stamp_ns: int, cameras: Sequence[str]) -> Scene:
        """The scene as of a stamp. Only these cameras' last frames count as what is seen now."""
        for name, last in self._cameras.items():
            if name not in cameras and not last.is_released:
                self._memory.release(last.number)
                last.is_released = True
                last.points = _NO_POINTS
        current = [self._cameras[name] for name in cameras]
        objects, footprints = self._filter.objects(self._seconds(stamp_ns), self._labels, self._is_listed)
        options = self._options
        is_low = footprints[:, 2] - footprints[:, 5] / 2 < current[0].ground_z + options.obstacle_max_height
        # What has no box is there as cells. Its footprint is only needed for its way ahead.
        sweeps_unknown = options.obstacle_horizon_s > 0 and options.obstacle_source == "all"
        is_drawn = is_low & ((footprints[:, 9] > 0) | sweeps_unknown)
        parts = [outline_points(footprints[is_drawn], options.obstacle_horizon_s), self._memory.points()]
        parts += [last.points for last in current]
        poses = {name: last.pose for name, last in self._cameras.items() if last.pose is not None}
        scene = Scene(stamp_ns, options.target_frame, objects, poses, np.concatenate(parts))
        return scene if self._to_target is None else scene.turned(self._to_target)

    def upright(self, geometry: FrameGeometry) -> FrameGeometry:
        """A frame's poses in a frame whose z axis points up, for a target frame such as an optical one."""
        if not self._knows_up and geometry.ground[2, 2] <= _UPRIGHT:
            self._to_target = geometry.ground * (1, 1, 1, 0) + np.diag([0, 0, 0, 1])
        self._knows_up = True
        if self._to_target is None:
            return geometry
        turn = self._to_target.T
        scan = geometry.scan and replace(geometry.scan, pose=turn @ geometry.scan.pose)
        return FrameGeometry(geometry.camera, turn @ geometry.pose, turn @ geometry.ground, scan)

    def _seconds(self, stamp_ns: int) -> float:
        return (stamp_ns - (self._start_ns or 0)) / 1e9

    def _follow_classes(self, labels: tuple[str, ...]) -> None:
        """After a reload, an object keeps its class if the new model has one of that name."""
        if labels is not self._labels and labels != self._labels:
            numbers = {name: number for number, name in enumerate(labels)}
            self._filter.rename_classes(np.array([numbers.get(name, UNKNOWN_CLASS) for name in self._labels], np.int32))
            self._is_listed = np.ones((len(self._names), len(labels) + 1), bool)
            self._labels = labels

    def _follow_robot(self, time: float, pose: Floats) -> None:
        jump = self._odometry.follow(time, pose)
        if jump is None:
            return
        for last in self._cameras.values():
            last.scans.clear()
        motion = jump.motion
        if motion is None:
            self._filter.loosen(pose[:2, 3], jump.metres, jump.radians)
            return
        self._filter.move(motion)
        self._memory.move(motion)
        for last in self._cameras.values():
            last.points = (last.points @ motion[:3, :3].T + motion[:3, 3]).astype(np.float32)


class _Settings(NamedTuple):
    """What `_fuse` needs to know of a frame, beside its boxes and its view."""

    timing: FrameTiming
    is_reidentified: NDArray[np.bool_]
    robot_speed: float
    step_s: float
    memory_m: float
    highest_m: float
    only_boxed: bool


@compiled
def _fuse(
    boxes: Boxes,
    details: Handle,
    settings: _Settings,
    table: ObjectTable,
    oldest: Handle,
    newest: Handle,
    remembered: Records,
) -> tuple[Records, Assignment, Handle, Points, Records]:
    """All that waits for a frame's boxes, in one call, since each call from Python costs as much as a step.

    `oldest` and `newest` are from `ScanHistory.earlier`.
    Returns its bodies, what became of them, its `Snapshot`, its obstacle points, and the columns to remember.
    """
    camera, time, scan_time, _ = settings.timing
    in_ground, coverage, ground, has_scan = details.value
    priors = priors_of(table, camera, boxes.track_ids, scan_time, coverage.eye)
    bodies, frustums = measure(boxes, priors, details)
    assignment = update_objects(table, bodies, settings.timing, settings.robot_speed, settings.is_reidentified)
    now = Snapshot(coverage.ranges, coverage.field_of_view, bodies, assignment.serials)
    if has_scan:
        check_scan(table, now, assignment, settings.timing, coverage, (oldest.value, newest.value))
        least = coverage.sensor.least_readings
        seen = measured_columns(in_ground.scan.clusters, least, settings.only_boxed, bodies, ground)
    else:
        hold_too_near(table, camera, bodies, frustums, assignment.rows, coverage.eye)
        seen = outline_columns(bodies, assignment.rows, ground, settings.memory_m)
    measured = column_points(seen if has_scan else seen[:0], False)
    outlines, lines = loose_points(bodies, frustums, assignment.rows, in_ground.eye, ground, settings.highest_m)
    remembered = remember(remembered, seen, camera, time, settings.step_s, details.value, settings.memory_m)
    return bodies, assignment, Handle(now), _joined((measured, outlines, lines)), remembered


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


def _lifetimes(frame: CameraFrameInput) -> Lifetimes:
    least_s = _LEAST_INTERVALS * frame.interval_s
    listed_s = max(frame.options.object_lifetime_s, least_s, 1e-3)
    unconfirmed_s = min(max(_UNCONFIRMED_S, least_s), listed_s)
    return Lifetimes(unconfirmed_s, listed_s, max(frame.options.track_lifetime_s, least_s) + least_s)


@lru_cache(maxsize=8)
def _is_among(labels: tuple[str, ...], names: tuple[str, ...]) -> NDArray[np.bool_]:
    return np.array([label in names for label in labels], bool)


def _memory_radius(view: FrameView) -> float:
    """How far from the robot what is low can have left a camera's view."""
    if view.sensor.has_rings:  # a lidar may lose it sooner than the camera
        return _MOST_MEMORY_M
    return min(max(view.blind_m + 0.5, _LEAST_MEMORY_M), _MOST_MEMORY_M)


@cache
def warm_up() -> None:
    """Compiles each loop, or loads it from the cache, so that no frame waits for that."""
    info = CameraInfo("eye", 64, 48, "plumb_bob", (0.01,), (40, 0, 32, 0, 40, 24, 0, 0, 1), (0,) * 9, (0,) * 12)
    camera = CameraModel.of(info, 64, 48, False)
    pose = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0.5], [0, 0, 0, 1]])
    classes = Classes(("thing",), np.ones((1, 3)))
    box = np.array([[20, 10, 40, 40]], np.float32)
    boxes = Detections(
        box, np.ones(1, np.float32), np.zeros(1, np.int32), classes.labels, track_id=np.ones(1, np.int64)
    )
    options = PipelineOptions()
    fusion = Fusion(["eye"], options, count())
    for step in range(4):
        stamp_ns = step * 10**8
        depth = np.full((48, 64), 1.0, np.float32)
        points = (camera.rays(np.indices((64, 48)).reshape(2, -1).T) * depth[0, 0]).astype(np.float32)
        scans = (
            DepthScan(DepthImage("eye", depth), camera, pose, stamp_ns),
            DepthScan(DepthImage("eye", (depth * 1000).astype(np.uint16)), camera, pose, stamp_ns),
            CloudScan(points, pose, stamp_ns),
            None,
        )
        view = look(FrameGeometry(camera, pose, np.eye(4), scans[step]), ImageRegion((0, 0, 64, 48)), options)
        fusion.add(CameraFrameInput("eye", stamp_ns, 0.1, boxes, classes, view, options))
        fusion.scene(stamp_ns, ["eye"])
