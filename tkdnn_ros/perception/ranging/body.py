"""Fits an upright cuboid to each box, to the ground, and to the surface that a sensor saw.

At a given heading, each cue is linear in the cuboid's centre and size. So a few headings are tried, and the results
are merged by how well they fit. The covariance is what the cues leave open.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.hypotheses import Hypotheses
from tkdnn_ros.perception.ranging.guess import class_spread
from tkdnn_ros.perception.ranging.sightings import Sightings
from tkdnn_ros.perception.ranging.surface import GROUND_NOISE_M, GROUND_TILT

# Six headings at the class's usual size, and two for an odd one out, such as a child or someone who sits.
_IS_ODD = np.arange(8) >= 6
_HEADING_COUNT = np.where(_IS_ODD, 2, 6)
_HEADINGS = np.pi * np.arange(8) / _HEADING_COUNT  # from square to the line of sight
_HEADING_NOISE = np.pi / _HEADING_COUNT / np.sqrt(12)
_ODD_CHANCE, _ODD_SPREAD = 0.01, 0.3
_CHANCES = np.where(_IS_ODD, _ODD_CHANCE, 1 - _ODD_CHANCE) / _HEADING_COUNT
_EDGE_NOISE_PX, _EDGE_NOISE_SHARE = 1.0, 0.02  # of a box's edge: pixels, and a share of the box
_SIDE_SPREAD = np.array([0.15, 0.15, 0.03])  # how much members of a class differ in each side alone
_UNKNOWN_SPREAD = 1.0
_HIDDEN_SHARE = 0.25  # of a body that the border cuts, give or take as much
_ROUND = 0.9  # the share of that ellipse at which most of a body's near side lies
_SURFACE_SPREAD = 0.25  # of the way from the surface to the centre: bodies are not cuboids
_GROUND_ROW = np.array([0, 0, 1, 0, 0, -0.5])[:, None, None]


@dataclass(frozen=True, eq=False)
class Located:
    """A row for each box, in metres, in the camera's optical frame."""

    position: Floats
    """N x 3: the centre of the body, or NaN where nothing can range it."""
    covariance: Floats
    """N x 3 x 3, of the position."""
    size: Floats
    """N x 3: length, width and height."""
    is_measured: NDArray[np.bool_]
    """Whether the sensor gave the range, rather than the ground and the class's size."""


def fit_bodies(boxes: Sightings, usual_size: Floats, distance: Floats, surface: Floats, noise: Floats) -> Located:
    """The bodies at roughly `distance`, whose near `surface`, unless NaN, was measured with this `noise`."""
    is_known = np.isfinite(usual_size[:, :1])
    height, width = boxes.openings.T * distance
    size = np.where(is_known, usual_size, np.array([width, np.minimum(width, height), height]).T)
    bodies = _prior(boxes.centre * distance[:, None], distance, size, is_known)

    # For the four edges and the axis of range: how far each of the three sides reaches along it, by heading.
    axes = np.concatenate([boxes.normals, boxes.away[:, None]], axis=1).transpose(1, 2, 0)[..., None]
    headings = np.arctan2(boxes.centre[:, :1], -boxes.centre[:, 1:2]) + _HEADINGS * is_known
    cos, sin, (x, y, z) = np.cos(headings), np.sin(headings), axes.transpose(1, 0, 2, 3)
    rows = np.empty((5, 6, *headings.shape))
    rows[:, :3], rows[:, 3], rows[:, 4], rows[:, 5] = axes, x * cos + y * sin, y * cos - x * sin, z
    rows[:, 3:] = abs(rows[:, 3:]) / -2
    length, breadth, tallness = size.T[..., None]
    footprint_reach = -rows[:, 3] * length - rows[:, 4] * breadth
    reach = footprint_reach - rows[:, 5] * tallness
    between_headings = (_HEADING_NOISE * (length - breadth) / 2) ** 2 * (x * x + y * y) * is_known

    is_cut = boxes.is_cut.T[..., None]
    hidden = 2 * _HIDDEN_SHARE * reach[:4] * is_cut
    # The corner that would touch an edge may be behind the border that cuts the next edge.
    lost_corner = 2 * _HIDDEN_SHARE * footprint_reach[:4] * (is_cut[[1, 2, 3, 0]] | is_cut[[3, 0, 1, 2]])
    blur = _EDGE_NOISE_PX * distance[:, None] / boxes.camera.matrix[0, 0] + 2 * _EDGE_NOISE_SHARE * reach[:4]
    variances = blur**2 + hidden**2 + lost_corner**2 + between_headings[:4]
    for edge in range(4):
        bodies.observe(rows[edge], -hidden[edge], variances[edge])
    if np.isfinite(surface).any():
        # A sensor sees a rounded body, whose footprint is nearer to an ellipse than to the rectangle around it.
        rows[4, 3:5] *= _ROUND * np.hypot(rows[4, 3] * length, rows[4, 4] * breadth) / (footprint_reach[4] + 1e-9)
        shape = _SURFACE_SPREAD * reach[4] * (1 + is_cut.any(axis=0))
        bodies.observe(rows[4], surface[:, None], noise[:, None] ** 2 + shape**2)
    ground_noise = GROUND_NOISE_M + GROUND_TILT * distance * np.hypot(boxes.centre[:, 0], boxes.centre[:, 1])
    bodies.observe(_GROUND_ROW, -boxes.camera_height, ground_noise[:, None] ** 2, is_lower_bound=True)

    mean, covariance = bodies.merged()
    rotation = boxes.camera_from_level
    return Located(
        mean[:, :3] @ rotation.T + boxes.camera.origin,
        rotation @ covariance[:, :3, :3] @ rotation.T,
        np.maximum(mean[:, 3:], size / 10),
        np.isfinite(surface),
    )


def _prior(centre: Floats, distance: Floats, size: Floats, is_known: NDArray[np.bool_]) -> Hypotheses:
    """What is known of the centre and the three sides before any cue: the first hardly, the others by class."""
    spreads = np.concatenate([[3 * distance] * 3, (size * np.where(is_known, _SIDE_SPREAD, _UNKNOWN_SPREAD)).T])
    scale_spread = np.where(_IS_ODD, _ODD_SPREAD, class_spread(size)[:, None])
    covariance = np.zeros((6, 6, *scale_spread.shape))
    np.einsum("iink->ink", covariance)[:] = spreads[..., None] ** 2
    covariance[3:, 3:] += (size.T[:, None] * size.T)[..., None] * scale_spread**2
    mean = np.concatenate([centre.T, size.T])[..., None].repeat(len(_HEADINGS), axis=-1)
    return Hypotheses(mean, covariance, _CHANCES)
