"""The objects around the robot at one moment, and the scene in which a planner is told of them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Points = NDArray[np.float32]
"""N x 3."""
Indices = NDArray[np.int32]
Records = NDArray[Any]
"""A structured array."""

UNKNOWN_NAME = "unknown"
UNKNOWN_CLASS = -1
"""The class id of what a sensor shows and no box explains. As a uint32, it is 4294967295."""


@dataclass(frozen=True, eq=False)
class Objects:
    """A row for each object, in metres and seconds, in a frame whose z axis points up."""

    id: NDArray[np.int64]
    class_id: NDArray[np.int32]
    score: Floats
    position: Floats
    """N x 3: the centre of the body."""
    velocity: Floats
    """N x 3."""
    size: Floats
    """N x 3: the length along the heading, the width and the height."""
    heading: Floats
    """Radians about z, from x towards y."""
    covariance: Floats
    """N x 3 x 3, of the position."""
    labels: tuple[str, ...]
    """All of the model's class names, by id."""
    speed_std: Floats = field(default_factory=lambda: np.zeros(0))
    """The standard deviation of the speed. Where the velocity is 0, it says how much motion could be hidden."""
    unseen_s: Floats = field(default_factory=lambda: np.zeros(0))
    """For how long it has been predicted, or 0 if its camera's last frame showed it."""

    def __post_init__(self) -> None:
        for name in ("speed_std", "unseen_s"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.zeros(len(self.id)))

    @property
    def class_name(self) -> list[str]:
        """The class of each object, by name."""
        names = (*self.labels, UNKNOWN_NAME)
        return [names[class_id] for class_id in self.class_id.tolist()]

    @property
    def orientation(self) -> Floats:
        """N x 4: each heading as a quaternion x, y, z, w."""
        half = self.heading / 2
        quaternions = np.zeros((len(half), 4))
        quaternions[:, 2] = np.sin(half)
        quaternions[:, 3] = np.cos(half)
        return quaternions

    def __len__(self) -> int:
        return len(self.id)

    def turned(self, turn: Floats) -> "Objects":
        """The same in a frame that a 3 x 3 rotation leads to. Sizes and headings stay those of the upright frame."""
        covariance = turn @ self.covariance @ turn.T
        return replace(self, position=self.position @ turn.T, velocity=self.velocity @ turn.T, covariance=covariance)

    def to_json(self) -> list[dict[str, Any]]:
        """The objects as `tkdnn detect --json` prints them."""
        names = ("score", "position", "velocity", "size", "heading", "speed_std", "unseen_s")
        columns = {"id": self.id.tolist(), "class_id": self.class_id.tolist(), "class_name": self.class_name}
        columns |= {name: getattr(self, name).round(3).tolist() for name in names}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True, eq=False)
class StampedObjects:
    """The objects of all cameras as of one stamp, in one frame."""

    stamp_ns: int
    frame_id: str
    objects: Objects


@dataclass(frozen=True, eq=False)
class Scene(StampedObjects):
    """The objects, with the cameras and the obstacles."""

    camera_poses: dict[str, Floats] = field(default_factory=dict)
    """By camera name, the newest 4 x 4 matrix that takes points from its optical frame to `frame_id`."""
    obstacles: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 3), np.float32))
    """N x 3 points of all that a robot must not touch."""


@dataclass(frozen=True, eq=False)
class LocatedBoxes:
    """Where the body of each of one frame's boxes is."""

    frame_id: str
    object_id: NDArray[np.int64]
    """-1 for a box whose object is not listed yet."""
    position: Floats
    """N x 3, or NaN for a box that cannot be ranged."""
    covariance: Floats
    range_m: NDArray[np.float32]
    """How far each body's centre is from the camera."""

    def of_rows(self, rows: NDArray[np.intp]) -> "LocatedBoxes":
        """Those of some boxes."""
        return LocatedBoxes(
            self.frame_id, self.object_id[rows], self.position[rows], self.covariance[rows], self.range_m[rows]
        )

    def turned(self, turn: Floats) -> "LocatedBoxes":
        """The same in a frame that a 3 x 3 rotation leads to."""
        return replace(self, position=self.position @ turn.T, covariance=turn @ self.covariance @ turn.T)
