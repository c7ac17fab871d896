"""Fits an upright cuboid to each box, to the ground, and to the surface that a sensor saw.

At a given heading, each cue is linear in the cuboid's centre and size. So a few headings are tried, and the results
are merged by how well they fit. The covariance is what the cues leave open.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.cuboid import HEADING_NOISE, apparent_size, prior, starts_along
from tkdnn_ros.perception.ranging.sightings import Sightings
from tkdnn_ros.perception.ranging.surface import GROUND_NOISE_M, GROUND_TILT

_EDGE_NOISE_PX, _EDGE_NOISE_SHARE = 1.0, 0.02  # of a box's edge: pixels, and a share of the box
_LEAST_HIDDEN, _HIDDEN_SPREAD = 0.1, 0.3  # shares of a body that the border cuts
_ROUND = 0.9  # a body's near side lies at this share of the ellipse in its footprint
_SURFACE_SPREAD = 0.25  # of the way from there to the centre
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
    size = np.where(is_known, usual_size, apparent_size(boxes, distance))
    bodies = prior(boxes.centre * distance[:, None], distance, size, is_known)
    rows = starts_along(np.concatenate([boxes.normals, boxes.away[:, None]], axis=1), boxes, is_known)
    length, width, height = size.T[..., None]
    footprint_reach = -rows[:, 3] * length - rows[:, 4] * width
    reach = footprint_reach - rows[:, 5] * height

    # The body touches each edge's plane, or goes through it by as much as the box lacks.
    is_cut, seen = boxes.is_cut.T[..., None], (boxes.openings.T * distance)[[0, 1, 0, 1], :, None]
    extent = 2 * reach[:4]
    hidden = np.maximum(1 - seen / extent, _LEAST_HIDDEN) * is_cut / (1 + is_cut[[2, 3, 0, 1]])
    # What would touch an edge may be behind the next edge's border: a corner, or in a sliver even the head.
    beside = np.maximum(hidden[[1, 2, 3, 0]], hidden[[3, 0, 1, 2]])
    lost = beside * footprint_reach[:4] + beside**4 * reach[:4] / 2
    blur = _EDGE_NOISE_PX * distance[:, None] / boxes.camera.matrix[0, 0] + _EDGE_NOISE_SHARE * extent
    between_headings = (HEADING_NOISE * (length - width) * is_known / 2) ** 2 * (1 - rows[:4, 2] ** 2)
    variances = blur**2 + (_HIDDEN_SPREAD * extent * is_cut) ** 2 + lost**2 + between_headings
    for row, value, variance in zip(rows, -hidden * extent, variances, strict=False):
        bodies.observe(row, value, variance)

    if np.isfinite(surface).any():
        rows[4, 3:5] *= _ROUND * np.hypot(rows[4, 3] * length, rows[4, 4] * width) / (footprint_reach[4] + 1e-9)
        shape = (_SURFACE_SPREAD + hidden.max(axis=0) / 2) * reach[4]
        bodies.observe(rows[4], surface[:, None], noise[:, None] ** 2 + shape**2)

    ground_noise = GROUND_NOISE_M + GROUND_TILT * distance * np.hypot(boxes.centre[:, 0], boxes.centre[:, 1])
    bodies.observe(_GROUND_ROW, -boxes.camera_height, ground_noise[:, None] ** 2, is_lower_bound=True)

    mean, covariance = bodies.merged()
    # Cues that contradict each other must not put a body behind the camera, or the camera inside it.
    shortfall = np.maximum(size.min(axis=1) / 2 - (mean[:, :3] * boxes.centre).sum(axis=1), 0)
    rotation = boxes.camera_from_level
    return Located(
        (mean[:, :3] + shortfall[:, None] * boxes.centre) @ rotation.T + boxes.camera.origin,
        rotation @ covariance[:, :3, :3] @ rotation.T,
        np.maximum(mean[:, 3:], size / 10),
        np.isfinite(surface + distance),
    )
