"""Fuses the frames of all cameras into one scene: a list of objects, and the obstacles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.compiled import Handle, compiled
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
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, LocatedBoxes, Objects, Records, Scene, StampedObjects
from tkdnn_ros.perception.obstacle_field import MeasuredFrame, ObstacleField
from tkdnn_ros.perception.scans import CloudScan, DepthImage, DepthScan, FrameGeometry

_LEAST_INTERVALS = 3  # of its own camera, for which any measurement counts
_UPRIGHT = math.cos(math.radians(45))
_UNCONFIRMED_S = 0.35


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


class Fusion:
    """Takes usable frames, and gives the scene. It is for one thread.

    `ids` numbers the objects that take no track's id.
    """

    def __init__(self, cameras: Sequence[str], options: PipelineOptions, ids: Iterator[int]) -> None:
        self._options = options
        self._numbers = {name: number for number, name in enumerate(cameras)}
        self._filter = ObjectFilter(len(cameras), ids)
        self._labels: tuple[str, ...] = ()
        self._is_listed = np.ones((len(cameras), 1), bool)
        self.restart()

    def restart(self) -> None:
        """Forgets all, as when a bag loops."""
        self._scans = [ScanHistory() for _ in self._numbers]
        self._poses: dict[str, Floats] = {}
        self._obstacles = ObstacleField(len(self._numbers), self._options)
        self._odometry = Odometry()
        self._start_ns: int | None = None
        self._to_target: Floats | None = None
        self._knows_up = False
        self._filter.clear()

    def add(self, frame: CameraFrameInput) -> LocatedBoxes:
        """Takes one frame, and gives the places of its boxes. Call `scene` or `catch_up` after a batch of them."""
        camera = self._numbers[frame.camera]
        view = frame.view
        geometry = view.geometry
        if self._start_ns is None:
            self._start_ns = frame.stamp_ns
        time = self._seconds(frame.stamp_ns)
        timing = FrameTiming(camera, time, self._seconds((geometry.scan or frame).stamp_ns), _lifetimes(frame))
        self._follow_classes(frame.classes.labels)
        self._is_listed[camera] = True if frame.is_listed is None else frame.is_listed
        self._follow_robot(time, geometry.ground)
        self._poses[frame.camera] = geometry.pose

        bodies, frustums, assignment, snapshot = _update(
            self._filter.table,
            Boxes.of(frame.boxes, frame.classes.sizes),
            view.details,
            timing,
            self._odometry.speed,
            _is_among(self._labels, frame.classes.reidentified),
            *self._scans[camera].earlier(timing.scan_time, view.up),
        )
        if assignment.needs_ids:
            self._filter.number_objects(assignment)
        if geometry.scan:
            self._scans[camera].add(timing.scan_time, view.up, snapshot)
        highest_m = frame.options.obstacle_max_height
        self._obstacles.add(MeasuredFrame(camera, time, view, bodies, frustums, assignment.rows, highest_m))

        boxed = bodies[: len(frustums)]
        places = boxed["position"], boxed["covariance"], boxed["range_m"]
        located = LocatedBoxes(self._options.target_frame, assignment.object_ids[: len(boxed)], *places)
        return located if self._to_target is None else located.turned(self._to_target[:3, :3])

    def objects(self, stamp_ns: int) -> StampedObjects:
        """The objects as of a stamp. They are known sooner than the whole `scene`."""
        return StampedObjects(stamp_ns, self._options.target_frame, self._report(stamp_ns)[0])

    def scene(self, stamp_ns: int, cameras: Sequence[str]) -> Scene:
        """The scene as of a stamp. Only these cameras' last frames count as what is seen now."""
        objects, footprints = self._report(stamp_ns)
        points = self._obstacles.points(footprints, [self._numbers[name] for name in cameras])
        poses = {name: self._poses[name] for name in self._numbers if name in self._poses}
        if self._to_target is not None:
            points = (points @ self._to_target[:3, :3].T).astype(np.float32)
            poses = {name: self._to_target @ pose for name, pose in poses.items()}
        return Scene(stamp_ns, self._options.target_frame, objects, poses, points)

    def catch_up(self) -> None:
        """Finishes the work of the frames so far, where no `scene` is asked for."""
        self._obstacles.catch_up()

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

    def _report(self, stamp_ns: int) -> tuple[Objects, Floats]:
        """The objects in the target frame, and their footprints in the upright one."""
        objects, footprints = self._filter.objects(self._seconds(stamp_ns), self._labels, self._is_listed)
        return objects if self._to_target is None else objects.turned(self._to_target[:3, :3]), footprints

    def _seconds(self, stamp_ns: int) -> float:
        return (stamp_ns - (self._start_ns or 0)) / 1e9

    def _follow_classes(self, labels: tuple[str, ...]) -> None:
        """After a reload, an object keeps its class if the new model has one of that name."""
        if labels is not self._labels and labels != self._labels:
            numbers = {name: number for number, name in enumerate(labels)}
            self._filter.rename_classes(np.array([numbers.get(name, UNKNOWN_CLASS) for name in self._labels], np.int32))
            self._is_listed = np.ones((len(self._numbers), len(labels) + 1), bool)
            self._labels = labels

    def _follow_robot(self, time: float, pose: Floats) -> None:
        jump = self._odometry.follow(time, pose)
        if jump is None:
            return
        for scans in self._scans:
            scans.clear()
        motion = jump.motion
        if motion is None:
            self._filter.loosen(pose[:2, 3], jump.metres, jump.radians)
            return
        self._filter.move(motion)
        self._obstacles.move(motion)


@compiled
def _update(
    table: ObjectTable,
    boxes: Boxes,
    details: Handle,
    timing: FrameTiming,
    robot_speed: float,
    is_reidentified: NDArray[np.bool_],
    oldest: Handle,
    newest: Handle,
) -> tuple[Records, Records, Assignment, Handle]:
    """From a frame's boxes to the objects, in one call, since each call from Python costs as much as a step.

    `oldest` and `newest` are from `ScanHistory.earlier`.
    Returns its bodies, its boxes' frustums, what became of the bodies, and its `Snapshot`.
    """
    _, coverage, _, has_scan = details.value
    priors = priors_of(table, timing.camera, boxes.track_ids, timing.scan_time, coverage.eye)
    bodies, frustums = measure(boxes, priors, details)
    assignment = update_objects(table, bodies, timing, robot_speed, is_reidentified)
    now = Snapshot(coverage.ranges, coverage.field_of_view, bodies, assignment.serials)
    if has_scan:
        check_scan(table, now, assignment, timing, coverage, (oldest.value, newest.value))
    else:
        hold_too_near(table, timing.camera, bodies, frustums, assignment.rows, coverage.eye)
    return bodies, frustums, assignment, Handle(now)


def _lifetimes(frame: CameraFrameInput) -> Lifetimes:
    least_s = _LEAST_INTERVALS * frame.interval_s
    listed_s = max(frame.options.object_lifetime_s, least_s, 1e-3)
    unconfirmed_s = min(max(_UNCONFIRMED_S, least_s), listed_s)
    return Lifetimes(unconfirmed_s, listed_s, max(frame.options.track_lifetime_s, least_s) + least_s)


@lru_cache(maxsize=8)
def _is_among(labels: tuple[str, ...], names: tuple[str, ...]) -> NDArray[np.bool_]:
    return np.array([label in names for label in labels], bool)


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
