"""The upright cuboid that stands for a body: what is believed of it before any cue, and how far it reaches.

Its six unknowns are the centre in the level frame, and its length, width and height.
"""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.guess import class_spread
from tkdnn_ros.perception.ranging.hypotheses import Hypotheses
from tkdnn_ros.perception.ranging.sightings import Sightings

# Six headings at the class's usual size, and two for an odd one out, such as a child or someone who sits.
_IS_ODD = np.arange(8) >= 6
_HEADING_COUNT = np.where(_IS_ODD, 2, 6)
_HEADINGS = np.pi * np.arange(8) / _HEADING_COUNT  # from square to the line of sight
HEADING_NOISE = np.pi / _HEADING_COUNT / np.sqrt(12)
_ODD_CHANCE, _ODD_SPREAD = 0.01, 0.3
_CHANCES = np.where(_IS_ODD, _ODD_CHANCE, 1 - _ODD_CHANCE) / _HEADING_COUNT
_SIDE_SPREAD = np.array([0.15, 0.15, 0.03])  # how much members of a class differ in each side alone
_UNKNOWN_SPREAD, _CENTRE_SPREAD = 1.0, 3.0  # as shares of the size and of the distance: next to nothing is known


def apparent_size(boxes: Sightings, distance: Floats) -> Floats:
    """N x 3 sizes from the boxes alone. A body is taken to be as deep as it is wide or tall, whichever is less."""
    seen = boxes.openings * distance[:, None]
    # Where the border cuts a body, the other side is the only hint of how far it goes on.
    height, width = np.maximum(seen, seen[:, ::-1] * boxes.is_pair_cut * [1, 0.5]).T
    return np.array([width, np.minimum(width, height), height]).T


def prior(centre: Floats, distance: Floats, size: Floats, is_known: NDArray[np.bool_]) -> Hypotheses:
    """The hypotheses for bodies of about this N x 3 size, which is their class's where `is_known`, N x 1."""
    sides = size * np.where(is_known, _SIDE_SPREAD, _UNKNOWN_SPREAD)
    scale_spread = np.where(_IS_ODD, _ODD_SPREAD, class_spread(size)[:, None])
    covariance = np.zeros((6, 6, *scale_spread.shape))
    diagonal = np.einsum("iink->ink", covariance)
    diagonal[:3], diagonal[3:] = (_CENTRE_SPREAD * distance[:, None]) ** 2, sides.T[..., None] ** 2
    covariance[3:, 3:] += (size.T[:, None] * size.T)[..., None] * scale_spread**2
    mean = np.concatenate([centre.T, size.T])[..., None].repeat(len(_HEADINGS), axis=-1)
    return Hypotheses(mean, covariance, _CHANCES)


def starts_along(axes: Floats, boxes: Sightings, is_known: NDArray[np.bool_]) -> Floats:
    """The A x 6 x N x K factors of the unknowns that give where a body starts along each of N x A x 3 axes."""
    headings = np.arctan2(boxes.centre[:, :1], -boxes.centre[:, 1:2]) + _HEADINGS * is_known
    cos, sin = np.cos(headings), np.sin(headings)
    rows = np.empty((6, axes.shape[1], *headings.shape))
    rows[:3] = axes.T[..., None]
    x, y, z = rows[:3]
    rows[3], rows[4], rows[5] = x * cos + y * sin, y * cos - x * sin, z
    rows[3:] = abs(rows[3:]) / -2
    return rows.swapaxes(0, 1)
