"""The sensors that measure range. Each gives a fixed number of its points for each box."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.depth_image import DepthImage
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.sightings import Sightings, cross

SAMPLES = 144
_LIDAR_NOISE_M = 0.03
_DEPTH_NOISE_M, _DEPTH_NOISE_PER_M2 = 0.01, 0.002  # stereo's error grows with the square of the range

# A lattice in which no two samples share a row or a column, so that thin things are hit too.
_ORDER = np.arange(SAMPLES)
_ACROSS, _DOWN = (_ORDER * 89 % SAMPLES + 0.5) / SAMPLES, (_ORDER + 0.5) / SAMPLES
_CORNER_SHARES = np.stack(
    [(1 - _ACROSS) * (1 - _DOWN), _ACROSS * (1 - _DOWN), _ACROSS * _DOWN, (1 - _ACROSS) * _DOWN], 1
)
# Where a box lies in another camera's picture depends on its range, so the samples try several.
_RANGE_FACTORS = np.resize([1, 0.5, 1, 2, 1, 0.25, 1], SAMPLES)[:, None]


@dataclass(frozen=True, eq=False)
class DepthSource:
    """A depth picture of any size, from the camera itself or from one near it."""

    image: DepthImage
    model: CameraModel
    camera_from_depth: Floats

    def noise(self, distance: Floats) -> Floats:
        """The standard deviation of a reading at this distance."""
        return _DEPTH_NOISE_M + _DEPTH_NOISE_PER_M2 * distance**2

    def sample(self, boxes: Sightings, guess: Floats) -> tuple[Floats, Floats]:
        """N x SAMPLES x 3 points of the level frame, NaN where there is none, and how many were sought in each box."""
        rotation = boxes.camera_from_level.T @ self.camera_from_depth[:3, :3]
        shift = (self.camera_from_depth[:3, 3] - boxes.camera.origin) @ boxes.camera_from_level
        corners = cross(boxes.normals, boxes.normals[:, [1, 2, 3, 0]])
        corners *= guess[:, None, None] / (corners @ boxes.centre[:, :, None])
        pixels = np.rint(self.model.project(((_CORNER_SHARES * _RANGE_FACTORS) @ corners - shift) @ rotation))
        columns, rows = pixels[..., 0], pixels[..., 1]
        is_seen = (columns >= 0) & (columns < self.image.width) & (rows >= 0) & (rows < self.image.height)
        depth = self.image.metres(np.where(is_seen, rows, 0).astype(int), np.where(is_seen, columns, 0).astype(int))
        depth[~is_seen] = np.nan
        return self.model.points(pixels, depth) @ rotation.T + shift, np.full(len(boxes), float(SAMPLES))


@dataclass(frozen=True, eq=False)
class CloudSource:
    """The N x 3 points of a lidar, or of any other cloud."""

    points: NDArray[np.floating[Any]]
    camera_from_cloud: Floats

    def noise(self, distance: Floats) -> Floats:
        """The standard deviation of a reading at this distance."""
        return np.full_like(distance, _LIDAR_NOISE_M)

    def sample(self, boxes: Sightings, guess: Floats) -> tuple[Floats, Floats]:
        """N x SAMPLES x 3 points of the level frame, NaN where there is none, and how many were found in each box."""
        points = self.camera_from_cloud[:3, :3] @ self.points.T + self.camera_from_cloud[:3, 3:]
        # Some lidars put a beam with no echo at their own origin.
        points = points.compress((points[2] > 0) & self.points.T.any(axis=0), axis=1).T
        columns, rows = np.ascontiguousarray(boxes.camera.project(points).T, np.float32)
        samples, counts = np.full((len(boxes), SAMPLES, 3), np.nan), np.zeros(len(boxes))
        for box, (left, top, right, bottom) in enumerate(boxes.xyxy.tolist()):
            inside = np.flatnonzero((columns >= left) & (columns <= right) & (rows >= top) & (rows <= bottom))
            if len(inside) > SAMPLES:
                # An even stride could pick the same few beams from each turn of a lidar.
                inside = inside[((_ORDER + _ACROSS) * (len(inside) / SAMPLES)).astype(int)]
            samples[box, : len(inside)], counts[box] = points[inside], len(inside)
        return (samples - boxes.camera.origin) @ boxes.camera_from_level, counts
