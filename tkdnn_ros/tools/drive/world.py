"""Where the robot and the two people of the generated drive are at each moment, in the frame odom."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from tkdnn_ros.perception.objects import Floats

START_NS = 1_700_000_000 * 10**9
WORLD_FRAME = "odom"
ROBOT_FRAME = "base_link"
_SPEED = 0.7
"""The robot's, in metres a second."""
_TURN_RATE = 0.12
"""Radians a second, to the left."""


@dataclass(frozen=True)
class Person:
    """An upright cylinder with round ends, which stands on the ground and moves in a straight line."""

    name: str
    rgb: tuple[int, int, int]
    height: float
    width: float
    start: tuple[float, float]
    velocity: tuple[float, float] = (0.0, 0.0)

    def centre(self, stamp_ns: int) -> Floats:
        x, y = np.add(self.start, np.multiply(self.velocity, (stamp_ns - START_NS) / 1e9))
        return np.array([x, y, self.height / 2])


PEOPLE = (
    Person("standing", (225, 45, 35), height=1.66, width=0.48, start=(7.7, 2.7)),
    Person("walking", (35, 60, 225), height=1.76, width=0.52, start=(6.0, -2.5), velocity=(-0.1, 1.2)),
)


def truth(stamp_ns: int) -> dict[str, tuple[Floats, Floats]]:
    """Each person's position, which is the centre of the body, and velocity."""
    return {person.name: (person.centre(stamp_ns), np.array([*person.velocity, 0.0])) for person in PEOPLE}


def distances_from_truth(positions: Floats, stamp_ns: int) -> Floats:
    """How far each of N x 3 positions is from the nearest person's centre."""
    return np.min([np.linalg.norm(positions - person.centre(stamp_ns), axis=1) for person in PEOPLE], axis=0)


def robot_pose(stamp_ns: int) -> Floats:
    """The 4 x 4 matrix that takes points from base_link to odom. The robot drives along a circle."""
    yaw = _TURN_RATE * (stamp_ns - START_NS) / 1e9
    radius = _SPEED / _TURN_RATE
    return pose((radius * np.sin(yaw), radius * (1 - np.cos(yaw)), 0), yaw=np.degrees(yaw))


def pose(position: tuple[float, float, float], roll: float = 0, pitch: float = 0, yaw: float = 0) -> Floats:
    """A 4 x 4 matrix from a position and from angles in degrees, which turn about the axes as a URDF's do."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", (roll, pitch, yaw), degrees=True).as_matrix()
    matrix[:3, 3] = position
    return matrix
