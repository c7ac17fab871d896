"""Boxes as wedges of space, in a level frame: its origin is the camera's centre, and its z axis points up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats

_UPRIGHT = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])  # a camera is taken as level where the ground is unknown
_BORDER = 0.006  # of the picture's side, and a pixel more: detectors stop a little short of the border
_STEEP = np.sin(np.radians(60))
# Two places on each edge, clockwise from the left one, and then the centre, in shares of the box.
_PLACES = np.array([[0, 3], [0, 1], [1, 0], [3, 0], [4, 1], [4, 3], [3, 4], [1, 4], [2, 2]]) / 4


@dataclass(frozen=True, eq=False)
class Sightings:
    """A row for each box. Its edges are in the order left, top, right, bottom, as the picture has them."""

    xyxy: Floats
    camera: CameraModel
    camera_from_level: Floats
    """The 3 x 3 rotation."""
    camera_height: float
    """Above the ground, or NaN."""
    normals: Floats
    """N x 4 x 3: each edge is a plane through the camera, and this is its unit normal, towards the inside."""
    is_cut: NDArray[np.bool_]
    """N x 4: the edge is the picture's border, and the body may go on behind it."""
    centre: Floats
    """N x 3: the unit vector through the middle of the box."""
    away: Floats
    """N x 3: the axis along which range is measured. It is level, unless the camera looks steeply down or up."""
    foot: NDArray[np.intp]
    """Which edge is the lowest in the world."""

    @classmethod
    def of(cls, xyxy: Floats, camera: CameraModel, camera_from_ground: Floats | None, view: Floats) -> "Sightings":
        """The wedges of boxes that were found inside `view`, itself a box."""
        rotation, height = _UPRIGHT, np.nan
        if camera_from_ground is not None:
            rotation = camera_from_ground[:3, :3]
            height = float(rotation[:, 2] @ (camera.origin - camera_from_ground[:3, 3]))
        border = 1 + _BORDER * (view[2:] - view[:2])
        is_cut = np.hstack([xyxy[:, :2] <= view[:2] + border, xyxy[:, 2:] >= view[2:] - border])
        start = np.maximum(xyxy[:, :2], view[:2])
        extent = np.maximum(np.minimum(xyxy[:, 2:], view[2:]) - start, 1)
        start = start - 0.5  # boxes count from the first pixel's corner, and calibrations from its centre
        directions = camera.directions(start[:, None] + _PLACES * extent[:, None]) @ rotation
        normals = _unit(cross(directions[:, 0:8:2], directions[:, 1:8:2]))
        centre = directions[:, 8]
        away = _unit(centre * np.where(abs(centre[:, 2:]) > _STEEP, [0, 0, 1], [1, 1, 0]))
        foot = normals[..., 2].argmax(axis=1)
        boxes = np.hstack([start, start + extent])
        return cls(boxes, camera, rotation, height if height > 0 else np.nan, normals, is_cut, centre, away, foot)

    def __len__(self) -> int:
        return len(self.xyxy)

    def from_foot(self, by_edge: NDArray[np.generic]) -> NDArray[np.float64]:
        """Values for each edge, reordered as foot, one side, head and the other side."""
        return by_edge[np.arange(len(self))[:, None], (self.foot[:, None] + np.arange(4)) % 4]  # type: ignore[return-value]

    def openings(self) -> Floats:
        """N x 2: the box's height and width in the world, at one metre along `centre`."""
        inside = self.from_foot(np.einsum("nej,nj->ne", self.normals, self.centre))
        return inside[:, :2] + inside[:, 2:]

    def ground_distance(self) -> Floats:
        """How far along `centre` a thin body must be for its foot to touch the ground, or infinity."""
        normal = self.normals[np.arange(len(self)), self.foot]
        drop = (normal * self.centre).sum(axis=1) / np.maximum(normal[:, 2], 0.5) - self.centre[:, 2]
        distance = self.camera_height / drop
        return np.where(distance > 0, distance, np.inf)


def cross(a: Floats, b: Floats) -> Floats:
    """The cross product along the last axis, at a fifth of `np.cross`'s cost for small arrays."""
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def _unit(vectors: Floats) -> Floats:
    return vectors / np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
