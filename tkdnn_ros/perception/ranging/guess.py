"""A first guess at each box's distance, which tells the object from what is before and behind it."""

from dataclasses import dataclass

import numpy as np

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.sightings import Sightings

# People and cars differ least in size. Smaller and larger classes, such as dogs, chairs and trucks, differ far more.
_HEIGHTS_M, _SPREADS = (0.8, 1.4, 1.9, 2.8), (0.2, 0.04, 0.04, 0.2)
_SPREAD_WHOLE, _SPREAD_CUT, _SPREAD_UNKNOWN = 0.1, 0.5, 0.7
_SHARE_IN_VIEW = 0.7  # of a body, for each edge that the border cuts
_LEAST_DROP = 0.02  # nearer to the horizon, a tilt of one degree hides where a foot stands


@dataclass(frozen=True, eq=False)
class Guess:
    """A row for each box."""

    distance: Floats
    """To the body's centre, or NaN."""
    spread: Floats
    """The standard deviation of the distance's logarithm."""
    depth: Floats
    """The body's extent along the axis of range, as a share of its distance."""


def guess(boxes: Sightings, usual_size: Floats) -> Guess:
    """Guesses from the class's size, or else from the ground."""
    diameter, normals, is_pair_cut = (usual_size[:, :1] + usual_size[:, 1:2]) / 2, boxes.normals, boxes.is_pair_cut
    reach = (usual_size[:, 2:] * abs(normals[..., 2]) + diameter * np.hypot(normals[..., 0], normals[..., 1])) / 2
    in_view = np.where(boxes.is_cut, _SHARE_IN_VIEW, 1)
    by_height, by_width = ((reach[:, :2] + reach[:, 2:]) * in_view[:, :2] * in_view[:, 2:] / boxes.openings).T
    # A width depends on heading and pose, so it only serves where the height is cut, and only so far.
    by_size = np.where(is_pair_cut[:, 0], np.minimum(by_height, np.maximum(by_width, by_height / 3)), by_height)
    by_ground = boxes.camera_height / np.where(boxes.drop > _LEAST_DROP, boxes.drop, np.nan)
    is_known = np.isfinite(by_size)
    extent = np.where(boxes.away[:, 2] == 0, diameter[:, 0], usual_size[:, 2])
    spread = class_spread(usual_size) + np.where(is_pair_cut[:, 0], _SPREAD_CUT, _SPREAD_WHOLE)
    return Guess(
        np.where(is_known, by_size, by_ground * in_view[:, 0]),
        np.where(is_known, spread, _SPREAD_UNKNOWN),
        np.where(is_known, extent / by_size, boxes.openings.min(axis=1)),
    )


def class_spread(size: Floats) -> Floats:
    """By what share the members of a class differ from its N x 3 usual size, in all sides at once."""
    return np.interp(size[:, 2], _HEIGHTS_M, _SPREADS)
