"""The steps from a frame's boxes to bodies in metres."""

import numpy as np
from numpy.typing import ArrayLike

from tkdnn_ros.images.masks import Masks
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.body import Located, fit_bodies
from tkdnn_ros.perception.ranging.guess import guess
from tkdnn_ros.perception.ranging.sightings import Sightings
from tkdnn_ros.perception.ranging.sources import CloudSource, DepthSource
from tkdnn_ros.perception.ranging.surface import near_surface


def locate(
    xyxy: ArrayLike,
    usual_size: ArrayLike,
    camera: CameraModel,
    camera_from_ground: Floats | None,
    source: DepthSource | CloudSource | None,
    view: ArrayLike | None = None,
    masks: Masks | None = None,
) -> Located:
    """Places N x 4 boxes, whose classes have these N x 3 usual sizes or NaN, in the camera's optical frame.

    `camera_from_ground` takes points from a frame whose plane z = 0 is the ground. `view` is the part of the picture
    that the detector saw, as left, top, right and bottom, if that was not the whole. With `masks`, only the
    source's readings on an object's own pixels range it.
    """
    corners, sizes = np.asarray(xyxy, np.float64).reshape(-1, 4), np.asarray(usual_size, np.float64).reshape(-1, 3)
    seen = np.array([0, 0, camera.width, camera.height] if view is None else view, np.float64)
    with np.errstate(all="ignore"):  # NaN stands for what is unknown, and stays within its own box's row
        boxes = Sightings.of(corners, camera, camera_from_ground, seen, masks if source else None)
        first = guess(boxes, sizes)
        surface = noise = np.full(len(boxes), np.nan)
        if source is not None and len(boxes):
            surface, noise = near_surface(boxes, first, source)
        measured = surface * (1 + first.depth / 2) * boxes.slant
        return fit_bodies(boxes, sizes, np.where(np.isfinite(surface), measured, first.distance), surface, noise)
