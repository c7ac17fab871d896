"""Ray-cast scenes, and the cameras and lidars that see them. The world has x forward, y left and z up."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.scans import CloudScan, DepthImage, DepthScan

OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
ROUND_AXES = {"cuboid": (), "upright": (0, 1), "lying": (1, 2)}


def pose_of(at=(0, 0, 0), yaw=0.0, pitch=0.0, roll=0.0):
    """A 4 x 4 matrix. The angles are degrees, and a positive pitch looks down."""
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("ZYX", [yaw, pitch, roll], degrees=True).as_matrix()
    pose[:3, 3] = at
    return pose


def moved(pose, points):
    return points @ pose[:3, :3].T + pose[:3, 3]


@dataclass(frozen=True)
class Body:
    """A cuboid, or an elliptic cylinder that is upright or lies along its heading.

    `lift` is the height of what it stands on, and `name` the class that a detector gives it, if any.
    """

    x: float
    y: float
    size: tuple = (0.5, 0.4, 1.7)
    heading: float = 0.0
    shape: str = "upright"
    lift: float = 0.0
    name: str | None = None
    is_glass: bool = False

    @property
    def centre(self):
        return np.array([self.x, self.y, self.lift + self.size[2] / 2])

    @property
    def axes(self):
        cos = math.cos(self.heading)
        sin = math.sin(self.heading)
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])

    @property
    def parts(self):
        return [self]

    def part(self, ahead, left, lift, size, shape="upright"):
        x, y, _ = self.centre + self.axes @ [ahead, left, 0]
        return Body(x, y, size, self.heading, shape, self.lift + lift)

    def at(self, x, y):
        return replace(self, x=x, y=y)

    def distance(self, points):
        """How far each point is from the rectangle of its footprint, seen from above."""
        local = (np.asarray(points)[:, :2] - self.centre[:2]) @ self.axes[:2, :2]
        return np.linalg.norm(np.maximum(abs(local) - np.array(self.size[:2]) / 2, 0), axis=1)

    def hit(self, origin, rays):
        """How far each of 3 x N unit rays goes to the surface, or infinity."""
        to_unit = self.axes / np.array(self.size) * 2
        start = (origin - self.centre) @ to_unit
        step = to_unit.T @ rays
        middle = -start[:, None] / step
        half = 1 / abs(step)
        enter = np.fmax.reduce(middle - half)
        leave = np.fmin.reduce(middle + half)
        if ROUND_AXES[self.shape]:
            i, j = ROUND_AXES[self.shape]
            a = step[i] ** 2 + step[j] ** 2
            b = step[i] * start[i] + step[j] * start[j]
            root = np.sqrt(b * b - a * (start[i] ** 2 + start[j] ** 2 - 1))
            enter = np.maximum(enter, (-b - root) / a)
            leave = np.minimum(leave, (-b + root) / a)
        return np.where((enter <= leave) & (enter > 0), enter, np.inf)

    def surface(self):
        """Points all over its sides."""
        return SURFACES[self.shape] * self.size / 2 @ self.axes.T + self.centre


def _unit_surface(shape):
    angle, along = np.meshgrid(np.radians(np.arange(0, 360, 15)), np.linspace(-1, 1, 11))
    ring = np.column_stack([np.cos(angle.ravel()), np.sin(angle.ravel())])
    if shape == "cuboid":
        ring /= abs(ring).max(axis=1, keepdims=True)
    return np.insert(ring, 0 if shape == "lying" else 2, along.ravel(), axis=1)


SURFACES = {shape: _unit_surface(shape) for shape in ROUND_AXES}


@dataclass(frozen=True)
class Person(Body):
    """A head, a trunk and two legs, which swing with the distance walked."""

    size: tuple = (0.3, 0.5, 1.7)
    name: str | None = "person"
    walked_m: float = 0.0

    @cached_property
    def parts(self):
        depth, width, height = self.size
        swing = 0.13 * height * math.sin(self.walked_m * 2 * math.pi / (0.8 * height))
        trunk = self.part(0, 0, 0.47 * height, (depth, width, 0.38 * height))
        head = self.part(0, 0, 0.85 * height, (0.2, 0.17, 0.15 * height))
        legs = [
            self.part(side * swing * reach, side * width / 5, lift * height, (thick, thick, 0.24 * height))
            for side in (-1, 1)
            for reach, lift, thick in ((1, 0, 0.12), (0.4, 0.24, 0.17))
        ]
        return [trunk, head, *legs]


@dataclass(frozen=True)
class Chair(Body):
    """A seat and a back on four thin legs."""

    size: tuple = (0.5, 0.5, 0.9)
    name: str | None = "chair"

    @cached_property
    def parts(self):
        legs = [self.part(x, y, 0, (0.04, 0.04, 0.42)) for x in (-0.22, 0.22) for y in (-0.22, 0.22)]
        seat = self.part(0, 0, 0.42, (0.5, 0.5, 0.06), "cuboid")
        return [*legs, seat, self.part(-0.225, 0, 0.48, (0.05, 0.5, 0.42), "cuboid")]


def cuboid(x, y, size, heading=0.0, **more):
    return Body(x, y, size, heading, "cuboid", **more)


@dataclass(frozen=True)
class Terrain:
    """Ground whose height is linear in x between some corners, each an x and a z."""

    corners: tuple = ((-1e4, 0.0), (1e4, 0.0))

    @classmethod
    def ramp(cls, start, slope, length=6.0):
        return cls(((-1e4, 0.0), (start, 0.0), (start + length, slope * length), (1e4, slope * length)))

    def height(self, x):
        return np.interp(x, *zip(*self.corners, strict=True))

    def hit(self, origin, rays):
        lengths = np.full(rays.shape[1], np.inf)
        for (start, low), (end, high) in pairwise(self.corners):
            slope = (high - low) / (end - start)
            length = (low + slope * (origin[0] - start) - origin[2]) / (rays[2] - slope * rays[0])
            x = origin[0] + length * rays[0]
            lengths = np.where((length > 0) & (length < lengths) & (start <= x) & (x <= end), length, lengths)
        return lengths


FLAT = Terrain()


def cast(bodies, origin, rays, terrain=FLAT):
    """The length of each of 3 x N unit rays, and the index of the body that it meets, or -1."""
    with np.errstate(all="ignore"):
        lengths = terrain.hit(origin, rays)
        owners = np.full(len(lengths), -1)
        for index, body in enumerate(bodies):
            offset = body.centre - origin
            squared = offset @ offset - (np.linalg.norm(body.size) / 2 + 0.15) ** 2
            near = np.flatnonzero(offset @ rays > (math.sqrt(squared) if squared > 0 else -np.inf))
            near_rays = rays.take(near, axis=1)
            length = np.min([part.hit(origin, near_rays) for part in body.parts], axis=0)
            is_first = length < lengths[near]
            lengths[near[is_first]] = length[is_first]
            owners[near[is_first]] = index
    return lengths, owners


def _echoes(bodies, pose, rays, terrain):
    lengths, owners = cast(bodies, pose[:3, 3], pose[:3, :3] @ rays, terrain)
    is_glass = np.array([body.is_glass for body in bodies] + [False])
    return np.where(is_glass[owners], np.inf, lengths)


class Camera:
    """A pinhole or an ideal fisheye, whose `pose` is that of its optical frame. As a sensor, it gives exact depth."""

    def __init__(self, at=(0, 0, 1.0), pitch=0, roll=0, yaw=0, size=(320, 240), focal=200.0, is_fisheye=False):
        self.pose = pose_of(at, yaw, pitch, roll)
        self.pose[:3, :3] = self.pose[:3, :3] @ OPTICAL
        self.size = size
        self.focal = focal
        self.is_fisheye = is_fisheye
        self.middle = (np.array(size) - 1) / 2
        matrix = (focal, 0, self.middle[0], 0, focal, self.middle[1], 0, 0, 1)
        lens = "equidistant" if is_fisheye else "plumb_bob"
        self.info = CameraInfo("eye", *size, lens, (0,) * 4, matrix, (0,) * 9, (0,) * 12)
        self.model = CameraModel.of(self.info, *size, False)

    @cached_property
    def rays(self):
        """3 x N, of unit length, in the optical frame."""
        y, x = (np.indices(self.size[::-1]).reshape(2, -1) - self.middle[::-1, None]) / self.focal
        z = np.hypot(x, y) / np.tan(np.hypot(x, y)) if self.is_fisheye else np.ones_like(x)
        return np.array([x, y, z]) / np.sqrt(x * x + y * y + z * z)

    def owners(self, bodies):
        """The index of the body that each pixel shows, or -1."""
        return cast(bodies, self.pose[:3, 3], self.pose[:3, :3] @ self.rays)[1].reshape(self.size[::-1])

    def boxes(self, bodies):
        """The box of each body's pixels, hidden parts included."""
        return np.array([box_of(self.owners([body]) == 0) for body in bodies]).reshape(-1, 4)

    def depth(self, bodies, pose, terrain=FLAT, random=None):
        """Metres, with infinity for no reading."""
        return (_echoes(bodies, pose, self.rays, terrain) * self.rays[2]).reshape(self.size[::-1])

    def scan(self, bodies, pose=None, terrain=FLAT, random=None, stamp_ns=0):
        pose = self.pose if pose is None else pose
        depth = self.depth(bodies, pose, terrain, random)
        millimetres = np.where(depth < 60, depth * 1000, 0).round().astype(np.uint16)
        return DepthScan(DepthImage("eye", millimetres), self.model, pose, stamp_ns)


def box_of(pixels):
    rows, columns = np.nonzero(pixels)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


class StereoCamera(Camera):
    """Depth like a RealSense D435's, which is off by 2% at 4 m. By default it has a fifth of the 848 x 480 pixels."""

    NEAREST_M = 0.28
    FARTHEST_M = 12.0
    NOISE_PER_M2 = 0.004

    def __init__(self, at=(0, 0, 1.0), pitch=0, roll=0, yaw=0, size=(170, 96)):
        super().__init__(at, pitch, roll, yaw, size, focal=size[0] / 2)

    def depth(self, bodies, pose, terrain=FLAT, random=None):
        depth = np.minimum(super().depth(bodies, pose, terrain), 100)
        beside = np.roll(depth, 1, axis=1)
        edges = np.flatnonzero((abs(depth - beside) > 0.3) & (np.maximum(depth, beside) < self.FARTHEST_M))
        flying = random.choice(edges, len(edges) // 4)
        depth.flat[flying] += random.random(len(flying)) * (beside - depth).flat[flying]
        # Block matching makes neighbours err together, and leaves holes in patches.
        waves = self._patches(random.standard_normal, 42)
        error = 0.9 * waves + 0.4 * random.standard_normal(depth.shape, np.float32)
        has_reading = (depth > self.NEAREST_M) & (depth < self.FARTHEST_M) & (self._patches(random.random, 56) > 0.05)
        return np.where(has_reading, depth + error * (0.001 + self.NOISE_PER_M2 * depth**2), np.inf)

    def _patches(self, draw, across):
        width, height = self.size
        side = width // across
        return draw((height // side + 1, width // side + 1)).repeat(side, 0).repeat(side, 1)[:height, :width]


class Lidar:
    """A spinning lidar, of which only the turn within `half_angle` degrees of its x axis is cast."""

    def __init__(self, at=(0, 0, 1.3), beams=32, tilts=(-25, 15), step=0.4, half_angle=180, noise_m=0.0):
        self.pose = pose_of(at)
        self.noise_m = noise_m
        turns = np.radians(np.arange(-half_angle, half_angle, step))
        tilt, turn = (each.ravel() for each in np.meshgrid(np.radians(np.linspace(*tilts, beams)), turns))
        self.rays = np.array([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)])

    def scan(self, bodies, pose=None, terrain=FLAT, random=None, stamp_ns=0):
        pose = self.pose if pose is None else pose
        lengths = _echoes(bodies, pose, self.rays, terrain)
        if self.noise_m:
            lengths += random.normal(0, self.noise_m, len(lengths))
        has_echo = lengths < 100
        points = (self.rays[:, has_echo] * lengths[has_echo]).T
        return CloudScan(np.ascontiguousarray(points, np.float32), pose, stamp_ns)
