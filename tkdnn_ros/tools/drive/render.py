"""Casts a sensor's rays at the ground and the people, and makes images, depth and clouds of what they hit."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.tools.drive.rig import Lidar, Pinhole
from tkdnn_ros.tools.drive.world import PEOPLE, Person, robot_pose

_SKY = (205, 212, 220)
_TILE_GREYS = (112, 132)
_DEPTH_REACH = 12.0
_LIDAR_REACH = 30.0
_DEPTH_NOISE = 0.003
"""Stereo depth errs by this many metres times the square of the distance: 7.5 cm at 5 m."""
_HOLE_SHARE = 0.05
_HOLE_PIXELS = 4
_LIDAR_NOISE = 0.02


class Renderer:
    """What one sensor sees. It works in base_link, where the rays and the ground never move."""

    def __init__(self, sensor: Pinhole | Lidar) -> None:
        self._own_rays = sensor.rays()
        self._origin = sensor.mount[:3, 3]
        self._rays = self._own_rays @ sensor.mount[:3, :3].T
        level = self._rays[:, :2]
        self._bearings = (level / np.linalg.norm(level, axis=1)[:, None]).T.astype(np.float32)
        self._to_ground = np.where(self._rays[:, 2] < 0, self._origin[2] / np.abs(self._rays[:, 2]).clip(1e-9), np.inf)
        self._floor = np.flatnonzero(np.isfinite(self._to_ground))
        on_floor = self._origin + self._rays[self._floor] * self._to_ground[self._floor, None]
        self._floor_xy = on_floor[:, :2].T.copy()
        self._shape = (sensor.height, sensor.width) if isinstance(sensor, Pinhole) else (1, len(self._rays))
        self._sky = np.full((len(self._rays), 3), _SKY, np.uint8)

    def colour(self, stamp_ns: int) -> NDArray[np.uint8]:
        """An RGB image of shaded people on a floor of one-metre tiles."""
        robot = robot_pose(stamp_ns)
        image = self._sky.copy()
        tiles = np.floor(robot[:2, :2] @ self._floor_xy + robot[:2, 3:]).astype(np.int64).sum(axis=0) & 1
        image[self._floor] = np.array(_TILE_GREYS, np.uint8)[tiles, None]
        for person, hits, facing in self._cast(stamp_ns)[1]:
            image[hits] = np.outer(0.55 + 0.45 * facing, person.rgb)
        return image.reshape(*self._shape, 3)

    def depth(self, stamp_ns: int, random: np.random.Generator) -> NDArray[np.uint16]:
        """Millimetres along the optical axis, with 0 in holes and out of reach."""
        metres = self._cast(stamp_ns)[0].reshape(self._shape).astype(np.float32)
        holes = random.random([side // _HOLE_PIXELS for side in self._shape]) < _HOLE_SHARE
        metres[(metres > _DEPTH_REACH) | holes.repeat(_HOLE_PIXELS, 0).repeat(_HOLE_PIXELS, 1)] = 0
        metres += _DEPTH_NOISE * metres**2 * random.standard_normal(self._shape, np.float32)
        return np.rint(metres * 1000).astype("<u2")

    def cloud(self, stamp_ns: int, random: np.random.Generator) -> NDArray[np.float32]:
        """The x, y and z of each return, in the sensor's frame."""
        metres = self._cast(stamp_ns)[0]
        returns = metres < _LIDAR_REACH
        return (self._own_rays[returns] * random.normal(metres[returns], _LIDAR_NOISE)[:, None]).astype("<f4")

    def _cast(self, stamp_ns: int) -> tuple[Floats, list[tuple[Person, NDArray[np.intp], Floats]]]:
        """How many of its own lengths each ray travels, and each person's rays with how squarely they hit.

        A later person's rays cover an earlier one's.
        """
        to_robot = np.linalg.inv(robot_pose(stamp_ns))
        reach = self._to_ground.copy()
        seen = []
        for person in PEOPLE:
            centre = (to_robot @ [*person.centre(stamp_ns), 1])[:3] - self._origin
            tangent = np.sqrt(centre[:2] @ centre[:2] - (person.width / 2) ** 2)
            towards = np.flatnonzero(centre[:2].astype(np.float32) @ self._bearings > tangent)
            lengths, facing = _meet_body(self._rays[towards], centre, person)
            nearest = lengths < reach[towards]
            reach[towards[nearest]] = lengths[nearest]
            seen.append((person, towards[nearest], facing[nearest]))
        return reach, seen


def _meet_body(rays: Floats, centre: Floats, person: Person) -> tuple[Floats, Floats]:
    """Where rays from the origin meet a body, or NaN, and the cosine of their angle with its surface's normal."""
    radius = person.width / 2
    half_axis = (person.height - person.width) / 2
    # The ray enters the ball about that point of the axis which is nearest to where it enters the endless cylinder.
    height = _meet_ball(rays[:, :2], centre[None, :2], radius) * rays[:, 2]
    balls = np.tile(centre, (len(rays), 1))
    balls[:, 2] = height.clip(centre[2] - half_axis, centre[2] + half_axis)
    lengths = _meet_ball(rays, balls, radius)
    normals = (rays * lengths[:, None] - balls) / radius
    return lengths, -(normals * rays).sum(axis=1) / np.linalg.norm(rays, axis=1)


def _meet_ball(rays: Floats, centres: Floats, radius: float) -> Floats:
    square = (rays**2).sum(axis=1)
    along = (rays * centres).sum(axis=1)
    discriminant = along**2 - square * ((centres**2).sum(axis=1) - radius**2)
    with np.errstate(invalid="ignore"):
        return (along - np.sqrt(discriminant)) / square
