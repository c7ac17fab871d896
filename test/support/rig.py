"""A simulated robot whose cameras feed `Fusion`, with an ideal detector and the real tracker."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from support.ray_cast import FLAT, Camera, Lidar, Person, StereoCamera, cast, moved, pose_of
from tkdnn_ros import Detections, Tracker
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.frame_view import ImageRegion
from tkdnn_ros.perception.fusion import CameraFrameInput, Classes, Fusion, look
from tkdnn_ros.perception.objects import Scene
from tkdnn_ros.perception.scans import FrameGeometry

START_NS = 1_700_000_000 * 10**9
LABELS = ("person", "chair", "car", "dog", "gadget")
"""The last has no known size."""
CLASSES = Classes(LABELS, class_sizes(None, LABELS))
_LEAST_VISIBLE = 0.3
_EDGE_NOISE = 0.01


@dataclass
class Mount:
    """A camera and its sensor, if any, on the robot. `error` is what the transforms do not know of their pose."""

    camera: Camera
    sensor: Camera | Lidar | None
    error: np.ndarray = field(default_factory=lambda: np.eye(4))
    region: ImageRegion = field(default_factory=lambda: ImageRegion((0, 0, 1280, 720)))


def mount(kind, height=None, pitch=0, yaw=0, **more):
    """A 720p camera with "depth", "full depth", "lidar16", "lidar64" or only the "ground"."""
    return Mount(*_sensors(kind, height, pitch, yaw), **more)


@cache  # the product caches tables for each camera's model
def _sensors(kind, height, pitch, yaw):
    at = (0, 0, height or {"lidar16": 0.8, "lidar64": 1.6, "ground": 1.0}.get(kind, 0.6))
    above = np.add(at, (0, 0, 0.1))
    sensor = {
        "depth": lambda: StereoCamera(at, pitch, yaw=yaw),
        "full depth": lambda: StereoCamera(at, pitch, yaw=yaw, size=(848, 480)),
        "lidar16": lambda: Lidar(above, 16, (-15, 15), 0.2, 50, 0.015),
        "lidar64": lambda: Lidar(above, 64, (-24.8, 2), 0.25, 50, 0.015),
        "ground": lambda: None,
    }[kind]()
    return Camera(at, pitch, yaw=yaw, size=(1280, 720), focal=680.0), sensor


def driving(speed=0.0, turn_rate=0.0):
    """The robot's pose at each time, on a straight line or a circle. The turn rate is in radians a second."""

    def pose_at(time):
        yaw = turn_rate * time
        if not turn_rate:
            return pose_of((speed * time, 0, 0))
        radius = speed / turn_rate
        return pose_of((radius * math.sin(yaw), radius * (1 - math.cos(yaw)), 0), math.degrees(yaw))

    return pose_at


STANDING = driving()


def moving(body, velocity, start=0.0, stop=math.inf):
    """The body at each time, which moves between two times. A person walks, and faces that way."""

    def body_at(time):
        seconds = min(max(time, start), stop) - start
        there = body.at(body.x + velocity[0] * seconds, body.y + velocity[1] * seconds)
        if not isinstance(body, Person):
            return there
        return replace(there, heading=math.atan2(velocity[1], velocity[0]), walked_m=math.hypot(*velocity) * seconds)

    return body_at


class RigFrame(NamedTuple):
    """As `CameraFrameInput`, with what its view is made from, which a test may change."""

    camera: str
    stamp_ns: int
    interval_s: float
    boxes: Detections
    classes: Classes
    geometry: FrameGeometry
    region: ImageRegion
    options: PipelineOptions
    is_listed: np.ndarray | None = None


def fuse(fusion, frame):
    """Views a `RigFrame`, and adds it."""
    view = look(fusion.upright(frame.geometry), frame.region, frame.options)
    return fusion.add(CameraFrameInput(*frame[:5], view, frame.options, frame.is_listed))


class Step(NamedTuple):
    """The truth at one time, and what the planner was told."""

    time: float
    bodies: list
    scene: Scene

    def row_of(self, index=0, within=0.7):
        """The row of the object that is nearest to a body, or None."""
        apart = np.linalg.norm(self.scene.objects.position[:, :2] - self.bodies[index].centre[:2], axis=1)
        return int(apart.argmin()) if (apart < within).any() else None

    def of(self, name, index=0, within=0.7):
        """A field of the object at a body, which must be listed."""
        row = self.row_of(index, within)
        assert row is not None, f"at {self.time:.2f} s, no object is at {self.bodies[index]}"
        return getattr(self.scene.objects, name)[row]

    def points_on(self, index=0, within=0.1):
        points = self.scene.obstacles
        return points[self.bodies[index].distance(points) < within]

    def phantoms(self, beyond=0.3):
        """The obstacle points that are far from each body."""
        points = self.scene.obstacles
        distances = [body.distance(points) for body in self.bodies]
        return points[np.min([np.full(len(points), np.inf), *distances], axis=0) > beyond]


class Rig:
    """Its cameras are named "0", "1" and so on. Other keywords are `PipelineOptions`."""

    def __init__(self, *mounts, rate_hz=10, terrain=FLAT, seed=0, **options):
        self.mounts = {str(n): mount(each) if isinstance(each, str) else each for n, each in enumerate(mounts)}
        self.rate_hz = rate_hz
        self.terrain = terrain
        self.options = PipelineOptions(**options)
        self.classes = CLASSES
        self.frames = 0
        self.boxes_hidden_bodies = False
        self.located = {}
        self._random = np.random.default_rng(seed)
        self._ids = count(1)
        self.fusion = Fusion(list(self.mounts), self.options, self._ids)
        self.reload(CLASSES)

    def reload(self, classes):
        """As when the node loads another model."""
        self.classes = classes
        self._trackers = {name: Tracker(ids=self._ids) for name in self.mounts}
        self._last_poses = {}

    def run(self, seconds, bodies=(), robot=STANDING, believed=None):
        """Goes on for some seconds, and returns the steps.

        A body may be a function of the time. `robot` gives the true pose, and `believed` that of the transforms.
        """
        steps = []
        for _ in range(round(seconds * self.rate_hz)):
            time = self.frames / self.rate_hz
            now = [body(time) if callable(body) else body for body in bodies]
            pose = robot(time)
            for name in self.mounts:
                frame = self.frame(name, time, now, pose, believed(time) if believed else pose)
                self.located[name] = fuse(self.fusion, frame)
            steps.append(Step(time, now, self.fusion.scene(frame.stamp_ns, list(self.mounts))))
            self.frames += 1
        return steps

    def frame(self, name, time, bodies, true_pose, believed):
        each = self.mounts[name]
        stamp_ns = START_NS + round(time * 1e9)
        scan = None
        if each.sensor:
            true_sensor = _askew(true_pose, each.sensor.pose, each.error)
            scan = each.sensor.scan(bodies, true_sensor, self.terrain, self._random, stamp_ns)
            scan = replace(scan, pose=believed @ each.sensor.pose)
        pose = believed @ each.camera.pose
        matrix = each.camera.model.matrix
        warp = matrix @ pose[:3, :3].T @ self._last_poses.get(name, pose)[:3, :3] @ np.linalg.inv(matrix)
        self._last_poses[name] = pose
        boxes = self._detect(each, _askew(true_pose, each.camera.pose, each.error), bodies)
        boxes = self._trackers[name].update(boxes, 1 + time, warp)
        geometry = FrameGeometry(each.camera.model, pose, believed, scan)
        interval_s = 1 / self.rate_hz
        return RigFrame(name, stamp_ns, interval_s, boxes, self.classes, geometry, each.region, self.options)

    def _detect(self, each, pose, bodies):
        found = [
            (box, self.classes.labels.index(body.name))
            for index, body in enumerate(bodies)
            if body.name in self.classes.labels and (box := self._box(each, pose, bodies, index)) is not None
        ]
        xyxy = np.array([box for box, _ in found], np.float32).reshape(-1, 4)
        class_ids = np.array([class_id for _, class_id in found], np.int32)
        return Detections(xyxy, np.full(len(found), 0.9, np.float32), class_ids, self.classes.labels)

    def _box(self, each, pose, bodies, index):
        """The box of what is in the picture of a body, unless most of that is hidden."""
        points = np.concatenate([part.surface() for part in bodies[index].parts])
        local = moved(np.linalg.inv(pose), points)
        pixels = local[:, :2] / np.maximum(local[:, 2:], 1e-3) * each.camera.focal + each.camera.middle + 0.5
        view = np.reshape(each.region.box, (2, 2))
        is_in_view = ((pixels >= view[0]) & (pixels <= view[1])).all(axis=1)
        if is_in_view.mean() < 0.15:
            return None
        others = bodies[:index] + bodies[index + 1 :]
        if others and not self.boxes_hidden_bodies:
            rays = (points[is_in_view][::7] - pose[:3, 3]).T
            distances = np.linalg.norm(rays, axis=0)
            lengths, owners = cast(others, pose[:3, 3], rays / distances)
            if ((owners < 0) | (lengths > distances)).mean() < _LEAST_VISIBLE:
                return None
        box = np.array([pixels.min(axis=0), pixels.max(axis=0)])
        inside = np.array([pixels[is_in_view].min(axis=0), pixels[is_in_view].max(axis=0)])
        box = np.where((box < view[0]) | (box > view[1]), box, inside).clip(*view)
        return (
            (box + self._random.normal(0, _EDGE_NOISE, (2, 2)) * (box[1] - box[0]) * (box != view)).clip(*view).ravel()
        )


def _askew(robot, pose, error):
    """A sensor's pose in the world, turned about its own origin."""
    turned = pose.copy()
    turned[:3, :3] = error[:3, :3] @ pose[:3, :3]
    return robot @ turned
