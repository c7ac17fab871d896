"""A scene's objects as the messages that planners take, straight to CDR."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.messages.clouds import encode_cloud
from tkdnn_ros.messages.results import Header, encode_identified, encode_placed
from tkdnn_ros.perception.scene import LocatedBoxes, Scene

_POINT = np.dtype([(name, "<f4") for name in ("x", "y", "z")])
_STATE = np.dtype(
    [(name, "<f4") for name in ("x", "y", "z", "vx", "vy", "vz", "size_x", "size_y", "size_z", "score")]
    + [("id", "<u4"), ("class_id", "<u4"), ("speed_std", "<f4"), ("unseen_s", "<f4")]
)


def encode_objects(scene: Scene) -> bytes:
    """A `vision_msgs/Detection3DArray`. The one result of each object has the box's pose, and its covariance."""
    objects = scene.objects
    count = len(objects)
    poses = np.column_stack([objects.position, objects.orientation])
    covariances = np.zeros((count, 6, 6))
    covariances[:, :3, :3] = objects.covariance
    rows = np.column_stack([objects.score, poses, covariances.reshape(count, 36), poses, objects.size]).astype("<f8")
    header = Header.at(scene.stamp_ns, scene.frame_id)
    return encode_identified(header, objects.class_name, [row.tobytes() for row in rows], objects.id.tolist())


def encode_object_states(scene: Scene) -> bytes:
    """A `sensor_msgs/PointCloud2` with a point for each object, in the order of `encode_objects`."""
    objects = scene.objects
    columns = objects.position, objects.velocity, objects.size, objects.score, objects.id, objects.class_id
    points = np.column_stack([*columns, objects.speed_std, objects.unseen_s]).astype("<f4")
    integers = points.view("<u4")
    integers[:, 10] = objects.id
    integers[:, 11] = objects.class_id
    return _encode_cloud(scene, _STATE, points)


def encode_located(stamp_ns: int, boxes: Detections, located: LocatedBoxes) -> bytes:
    """A `vision_msgs/Detection2DArray` in which each box has its object's id, and its body's position."""
    poses = np.column_stack([located.position, located.covariance.reshape(-1, 9)])
    return encode_placed(Header.at(stamp_ns, located.frame_id), boxes, poses, located.object_id.tolist())


def encode_obstacles(scene: Scene) -> bytes:
    """A `sensor_msgs/PointCloud2` of the scene's obstacles."""
    return _encode_cloud(scene, _POINT, scene.obstacles)


def _encode_cloud(scene: Scene, layout: np.dtype, points: NDArray[np.generic]) -> bytes:
    """An unordered cloud, from a row of four-byte values for each point."""
    return encode_cloud(Header.at(scene.stamp_ns, scene.frame_id), layout, points[None])
