"""The sensors that measure range. Each gives a fixed number of its points for each box, or for its mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.depth_image import DepthImage
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.sightings import Sightings, cross

SAMPLES = 89
_LIDAR_NOISE_M = 0.03
_DEPTH_NOISE_M, _DEPTH_NOISE_PER_M2 = 0.01, 0.002  # stereo's error grows with the square of the range

# A Fibonacci lattice: no two samples share a row or a column, so thin things are hit too.
_ORDER = np.arange(SAMPLES)
_ACROSS, _DOWN = (_ORDER * 55 % SAMPLES + 0.5) / SAMPLES, (_ORDER + 0.5) / SAMPLES
# Where a box lies in another camera's picture depends on its range, so the samples try several.
_TRIES = np.resize([1, 0.5, 1, 2, 1, 0.25], SAMPLES)
_LATTICE = np.stack([np.ones(SAMPLES), _ACROSS, _DOWN, _ACROSS * _DOWN]) * _TRIES
_CORNER_SHARES = np.array([[1, -1, -1, 1], [0, 1, 0, -1], [0, 0, 0, 1], [0, 0, 1, -1]]) @ _LATTICE
# An even stride through a list could pick the same few beams from each turn of a lidar, or one column of a mask.
_PICKS = (_ORDER + _ACROSS) / SAMPLES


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
        """N x 3 x SAMPLES points of the level frame, NaN where there is none, and how many were sought in each box."""
        depth_axes, depth_origin = self.camera_from_depth[:3, :3], self.camera_from_depth[:3, 3]
        rotation = self.model.rotation @ depth_axes.T @ boxes.camera_from_level
        origin = (depth_axes @ self.model.origin + depth_origin - boxes.camera.origin) @ boxes.camera_from_level
        corners = cross(boxes.normals, boxes.normals.take([1, 2, 3, 0], axis=1))
        corners *= guess[:, None, None] / (corners @ boxes.centre[:, :, None])
        rays = corners.transpose(0, 2, 1) @ _CORNER_SHARES
        for box, silhouette in boxes.silhouettes.items():
            rays[box] = (boxes.camera.directions(silhouette.pick(_PICKS)) @ boxes.camera_from_level).T
            rays[box] *= guess[box] * _TRIES
        rays -= origin[:, None]
        x, y, z = (rotation @ rays).transpose(1, 0, 2)
        columns, rows = np.rint(self.model.columns_and_rows(x, y, z))
        is_seen = (columns >= 0) & (columns < self.image.width) & (rows >= 0) & (rows < self.image.height)
        depth = self.image.metres(rows.astype(int) * is_seen, columns.astype(int) * is_seen)
        stretch = np.where(is_seen, depth / z, np.nan)
        points, to_picture = rays * stretch[:, None] + origin[:, None], boxes.camera.rotation @ boxes.camera_from_level
        for box, silhouette in boxes.silhouettes.items():  # from another camera, a ray can end beside the object
            points[box, :, ~silhouette.covers(*boxes.camera.columns_and_rows(*to_picture @ points[box]))] = np.nan
        return points, np.full(len(boxes), float(SAMPLES))


@dataclass(frozen=True, eq=False)
class CloudSource:
    """The N x 3 points of a lidar, or of any other cloud."""

    points: NDArray[Any]
    camera_from_cloud: Floats

    def noise(self, distance: Floats) -> Floats:
        """The standard deviation of a reading at this distance."""
        return np.full_like(distance, _LIDAR_NOISE_M)

    def sample(self, boxes: Sightings, guess: Floats) -> tuple[Floats, Floats]:
        """N x 3 x SAMPLES points of the level frame, NaN where there is none, and how many were found in each box."""
        camera, cloud = boxes.camera, self.points.T
        rotation = (camera.rotation @ self.camera_from_cloud[:3, :3]).astype(np.float32)
        shift = (camera.rotation @ (self.camera_from_cloud[:3, 3] - camera.origin)).astype(np.float32)[:, None]
        # Some lidars put a beam with no echo at their own origin.
        points = rotation @ cloud.compress((rotation[2] @ cloud > -shift[2]) & cloud.any(axis=0), axis=1) + shift
        columns, rows = camera.columns_and_rows(*points)
        samples, counts = np.full((len(boxes), 3, SAMPLES), np.nan), np.zeros(len(boxes))
        for box, (left, top, right, bottom) in enumerate(boxes.xyxy.tolist()):
            inside = np.flatnonzero((columns >= left) & (columns <= right) & (rows >= top) & (rows <= bottom))
            if silhouette := boxes.silhouettes.get(box):
                inside = inside[silhouette.covers(columns[inside], rows[inside])]
            if len(inside) > SAMPLES:
                inside = inside[(_PICKS * len(inside)).astype(int)]
            samples[box, :, : len(inside)], counts[box] = points[:, inside], len(inside)
        return (camera.rotation @ boxes.camera_from_level).T @ samples, counts
