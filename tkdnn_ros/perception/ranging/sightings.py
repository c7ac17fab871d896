"""Boxes as wedges of space, in a level frame: its origin is the camera's centre, and its z axis points up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.images.masks import Masks
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.silhouette import Silhouette, silhouettes_of

_UPRIGHT = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])  # a camera is taken as level where the ground is unknown
_BORDER = 0.006  # of the picture's side, and a pixel more: detectors stop a little short of the border
_STEEP = np.sin(np.radians(60))
# Two places on each edge, clockwise from the left one, and then the centre, in shares of the box.
_PLACES = np.array([[0, 3], [0, 1], [1, 0], [3, 0], [4, 1], [4, 3], [3, 4], [1, 4], [2, 2]]) / 4
_CROSS = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(9, 3)


@dataclass(frozen=True, eq=False)
class Sightings:
    """A row for each box. Its edges go clockwise from the lowest in the world: foot, side, head and side."""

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
    slant: Floats
    """The distance along `centre` for each metre along `away`."""
    openings: Floats
    """N x 2: the box's height and width, at one metre along `centre`."""
    drop: Floats
    """How far the foot's edge is below the camera, at one metre along `centre`."""
    silhouettes: dict[int, Silhouette]
    """By row, for the boxes that have a mask with any pixel in it."""

    @classmethod
    def of(
        cls, xyxy: Floats, camera: CameraModel, camera_from_ground: Floats | None, view: Floats, masks: Masks | None
    ) -> "Sightings":
        """The wedges of boxes that were found inside `view`, itself a box."""
        rotation, height = _UPRIGHT, np.nan
        if camera_from_ground is not None:
            rotation = camera_from_ground[:3, :3]
            height = float(rotation[:, 2] @ (camera.origin - camera_from_ground[:3, 3]))
        border = 1 + _BORDER * (view[2:] - view[:2])
        is_cut = np.concatenate([xyxy[:, :2] <= view[:2] + border, xyxy[:, 2:] >= view[2:] - border], axis=1)
        start = np.maximum(xyxy[:, :2], view[:2])
        extent = np.maximum(np.minimum(xyxy[:, 2:], view[2:]) - start, 1)
        start -= 0.5  # boxes count from the first pixel's corner, and calibrations from its centre
        directions = camera.directions(start[:, None] + _PLACES * extent[:, None]) @ rotation
        normals, centre = _unit(cross(directions[:, 0:8:2], directions[:, 1:8:2])), directions[:, 8]
        from_foot = np.arange(len(xyxy))[:, None], (normals[..., 2].argmax(axis=1)[:, None] + np.arange(4)) % 4
        normals = normals[from_foot]
        away = _unit(centre * np.where(abs(centre[:, 2:]) > _STEEP, [0, 0, 1], [1, 1, 0]))
        inside = (normals @ centre[..., None])[..., 0]
        return cls(
            xyxy=np.concatenate([start, start + extent], axis=1),
            camera=camera,
            camera_from_level=rotation,
            camera_height=height if height > 0 else np.nan,
            normals=normals,
            is_cut=is_cut[from_foot],
            centre=centre,
            away=away,
            slant=1 / (away * centre).sum(axis=1),
            openings=inside[:, :2] + inside[:, 2:],
            drop=inside[:, 0] * normals[:, 0, 2] - centre[:, 2],
            silhouettes=silhouettes_of(masks),
        )

    def __len__(self) -> int:
        return len(self.xyxy)

    @property
    def is_pair_cut(self) -> NDArray[np.bool_]:
        """N x 2: whether the border cuts the box's height, and its width."""
        return self.is_cut[:, :2] | self.is_cut[:, 2:]


def cross(a: Floats, b: Floats) -> Floats:
    """The cross product along the last axis, at a fraction of `np.cross`'s cost for small arrays."""
    return (a[..., None] * b[..., None, :]).reshape(*a.shape[:-1], 9) @ _CROSS


def _unit(vectors: Floats) -> Floats:
    return vectors / np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
