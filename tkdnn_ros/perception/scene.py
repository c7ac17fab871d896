"""What a planner is told at one moment, and what a view from above draws."""

from dataclasses import dataclass, field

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
