"""Calls `measure` on boxes of a ray-cast scene, whose world is the target frame."""

import numpy as np

from support.ray_cast import cuboid, pose_of
from tkdnn_ros import Detections
from tkdnn_ros.perception.frame_view import HeightBand, ImageRegion, view_frame
from tkdnn_ros.perception.measurement import Boxes, measure
from tkdnn_ros.perception.scans import FrameGeometry

FAR_WALL = cuboid(25.5, 0, (1, 400, 200))
_ORIGIN = pose_of()


def locate(xyxy, sizes, camera, scan=None, ground=_ORIGIN, view=None, masks=None):
    """The body of each box, whose class has the size of the same row."""
    count = len(xyxy)
    xyxy = np.array(xyxy, np.float32).reshape(-1, 4)
    boxes = Detections(xyxy, np.ones(count, np.float32), np.arange(count, dtype=np.int32), ("",) * count, mask=masks)
    geometry = FrameGeometry(camera.model, camera.pose, ground, scan)
    region = ImageRegion(view or (0, 0, *camera.size))
    sizes = np.array(sizes, float).reshape(-1, 3)
    seen = view_frame(geometry, region, HeightBand(0.1, 2.0, 0.0))
    bodies, _ = measure(Boxes.of(boxes, sizes), np.full((count, 3), np.nan), seen.details)
    return bodies[:count].view(np.recarray)


def errors(located, bodies):
    """Each position's distance from the truth: in metres, and in the standard deviations that it claims."""
    apart = located.position - [body.centre for body in bodies]
    squared = np.einsum("ni,nij,nj->n", apart, np.linalg.inv(located.covariance), apart)
    return np.linalg.norm(apart, axis=1), np.sqrt(squared)
