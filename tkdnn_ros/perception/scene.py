"""What a planner is told at one moment, and what a view from above draws."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats, Objects


@dataclass(frozen=True, eq=False)
class Scene:
    """The objects of all cameras as of one stamp, in one frame."""

    stamp_ns: int
    frame_id: str
    objects: Objects
    camera_poses: dict[str, Floats] = field(default_factory=dict)
    """By camera name, the newest 4 x 4 matrix that takes points from its optical frame to `frame_id`."""
    obstacles: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 3), np.float32))
    """N x 3 points of all that a robot must not touch."""

    def turned(self, motion: Floats) -> "Scene":
        """The scene in a frame that a 4 x 4 rotation leads to. Sizes and headings stay those of the upright frame."""
        turn = motion[:3, :3]
        objects = replace(
            self.objects,
            position=self.objects.position @ turn.T,
            velocity=self.objects.velocity @ turn.T,
            covariance=turn @ self.objects.covariance @ turn.T,
        )
        poses = {name: motion @ pose for name, pose in self.camera_poses.items()}
        return replace(
            self, objects=objects, camera_poses=poses, obstacles=(self.obstacles @ turn.T).astype(np.float32)
        )


@dataclass(frozen=True, eq=False)
class LocatedBoxes:
    """Where the body of each of one frame's boxes is."""

    frame_id: str
    object_id: NDArray[np.int64]
    """-1 for a box whose object is not listed yet."""
    position: Floats
    """N x 3, or NaN for a box that cannot be ranged."""
    covariance: Floats
    camera_position: Floats

    def of_rows(self, rows: NDArray[np.intp]) -> "LocatedBoxes":
        """Those of some boxes."""
        return replace(
            self, object_id=self.object_id[rows], position=self.position[rows], covariance=self.covariance[rows]
        )

    def turned(self, turn: Floats) -> "LocatedBoxes":
        """The same in a frame that a 3 x 3 rotation leads to."""
        covariance = turn @ self.covariance @ turn.T
        return replace(
            self, position=self.position @ turn.T, covariance=covariance, camera_position=turn @ self.camera_position
        )

    @property
    def range_m(self) -> NDArray[np.float32]:
        """How far each body's centre is from the camera."""
        offsets = self.position - self.camera_position
        return np.sqrt((offsets * offsets).sum(axis=1)).astype(np.float32)
