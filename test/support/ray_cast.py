"""Ray-cast scenes of upright bodies on flat ground before a wall. The world has x forward, y left and z up."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.depth_image import DepthImage
from tkdnn_ros.perception.ranging import CloudSource, DepthSource

WALL_X = 25.0
OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


@dataclass
class Body:
    """A cuboid, or a cylinder with an ellipse for its footprint. `lift` is the height of what it stands on."""

    x: float
    y: float
    size: tuple = (0.5, 0.4, 1.7)
    heading: float = 0.0
    is_round: bool = True
    lift: float = 0.0

    @property
    def centre(self):
        return np.array([self.x, self.y, self.lift + self.size[2] / 2])

    def hit(self, origin, rays):
        """How many times its length each ray goes to the surface, or infinity."""
        to_unit = Rotation.from_euler("z", self.heading).as_matrix() / np.array(self.size) * 2
        start, step = (origin - self.centre) @ to_unit, np.tensordot(to_unit.T, rays, (1, -1))
        enter, leave = -np.inf, np.inf
        for offset, pace in zip(start, step, strict=True):
            middle, half = -offset / pace, 1 / abs(pace)
            enter, leave = np.maximum(enter, middle - half), np.minimum(leave, middle + half)
        if self.is_round:
            a, b = step[0] ** 2 + step[1] ** 2, step[0] * start[0] + step[1] * start[1]
            root = np.sqrt(b * b - a * (start[:2] @ start[:2] - 1))
            enter, leave = np.maximum(enter, (-b - root) / a), np.minimum(leave, (-b + root) / a)
        return np.where((enter <= leave) & (enter > 0), enter, np.inf)


def cast(bodies, origin, rays):
    """The length of each ray, and the index of the body that it meets: past the last for the ground and the wall."""
    with np.errstate(all="ignore"):
        planes = np.array([-origin[2] / rays[..., 2], (WALL_X - origin[0]) / rays[..., 0]])
        lengths = np.array([*(body.hit(origin, rays) for body in bodies), *np.where(planes > 0, planes, np.inf)])
    return lengths.min(axis=0), lengths.argmin(axis=0)


class Camera:
    """A pinhole or an ideal fisheye. The angles are degrees, and a positive pitch looks down."""

    def __init__(self, at=(0, 0, 1.0), pitch=0, roll=0, size=(320, 240), focal=200.0, is_fisheye=False):
        self.pose = np.eye(4)
        self.pose[:3, :3] = Rotation.from_euler("YX", [pitch, roll], degrees=True).as_matrix() @ OPTICAL
        self.pose[:3, 3] = at
        self.from_world = np.linalg.inv(self.pose)
        cx, cy = (np.array(size) - 1) / 2
        lens, k = "equidistant" if is_fisheye else "plumb_bob", (focal, 0, cx, 0, focal, cy, 0, 0, 1)
        self.model = CameraModel.of(CameraInfo("eye", *size, lens, (0,) * 4, k, (0,) * 9, (0,) * 12), *size, False)
        x, y = np.meshgrid((np.arange(size[0]) - cx) / focal, (np.arange(size[1]) - cy) / focal)
        z = np.hypot(x, y) / np.tan(np.hypot(x, y)) if is_fisheye else np.ones_like(x)
        self._rays = np.stack([x, y, z], axis=-1) @ self.pose[:3, :3].T

    def boxes(self, bodies):
        """The box of each body, hidden parts included, as far as it is in the picture."""
        places = [np.nonzero(cast([body], self.pose[:3, 3], self._rays)[1] == 0) for body in bodies]
        return np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] for rows, columns in places])

    def depth_for(self, colour, bodies, glass=None):
        """This camera's depth, as the source of the camera `colour`. The body of index `glass` gives no reading."""
        depth, index = cast(bodies, self.pose[:3, 3], self._rays)
        millimetres = np.where((depth < 60) & (index != glass), depth * 1000, 0).round().astype(np.uint16)
        return DepthSource(DepthImage("eye", millimetres), self.model, colour.from_world @ self.pose)

    def lidar(self, bodies, at=(-0.2, 0.1, 1.3)):
        """One turn of a lidar of 32 beams."""
        turn, tilt = np.meshgrid(np.radians(np.arange(0, 360, 0.4)), np.radians(np.linspace(-25, 15, 32)))
        rays = np.stack([np.cos(turn), np.sin(turn), np.tan(tilt)], axis=-1).reshape(-1, 3)
        lengths, pose = cast(bodies, np.array(at), rays)[0], np.eye(4)
        pose[:3, 3] = at
        return CloudSource((rays[lengths < 100] * lengths[lengths < 100, None]).astype("f4"), self.from_world @ pose)

    def errors(self, located, bodies):
        """Each position's distance from the truth: in metres, and in the standard deviations that it claims."""
        apart = located.position - np.array([self.from_world[:3] @ [*body.centre, 1] for body in bodies])
        squared = np.einsum("ni,nij,nj->n", apart, np.linalg.inv(located.covariance), apart)
        return np.linalg.norm(apart, axis=1), np.sqrt(squared)
