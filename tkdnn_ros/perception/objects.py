"""The objects around the robot at one moment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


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

    def __len__(self) -> int:
        return len(self.id)
