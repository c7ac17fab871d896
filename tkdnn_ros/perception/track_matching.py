"""Decides which box continues which track."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from tkdnn_ros.perception.track_motion import VALUE, VALUE_VARIANCE, Floats, detector_variance

Indices = NDArray[np.intp]


def match(
    state: Floats, track_class: Indices, boxes: Floats, box_class: Indices, allowed: NDArray[np.bool_]
) -> tuple[Indices, Indices]:
    """The tracks that are continued, and the box of each."""
    a, b = state[VALUE][:, :, None], boxes[:, None]
    spread = (state[VALUE_VARIANCE] + detector_variance(state[VALUE]))[:, :, None]
    distance = ((a - b) ** 2 / spread).sum(0)
    sides = np.minimum((a[2:] + b[2:]) / 2 - np.abs(a[:2] - b[:2]), np.minimum(a[2:], b[2:])).clip(0)
    overlap = sides[0] * sides[1]
    worth = (
        overlap / (a[2] * a[3] + b[2] * b[3] - overlap)
        + 0.5
        - distance / 25
        - 0.8 * (track_class[:, None] != box_class)
    )
    worth = worth.clip(0) * allowed
    rows, columns = linear_sum_assignment(worth, maximize=True)
    good = worth[rows, columns] > 0
    return rows[good], columns[good]
