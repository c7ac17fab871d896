"""A scene's messages, straight to CDR: objects and obstacles for planners, and markers for viewers."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.drawing import id_colour
from tkdnn_ros.messages.cdr import CdrWriter, encode_string, padded
from tkdnn_ros.messages.results import Header, encode_cloud, encode_identified, encode_placed
from tkdnn_ros.perception.objects import LocatedBoxes, Scene

_POINT = np.dtype([(name, "<f4") for name in ("x", "y", "z")])
_STATE = np.dtype(
    [(name, "<f4") for name in ("x", "y", "z", "vx", "vy", "vz", "size_x", "size_y", "size_z", "score")]
    + [("id", "<u4"), ("class_id", "<u4"), ("speed_std", "<f4"), ("unseen_s", "<f4")]
)

LIFETIME_S = 1
"""How long a viewer keeps the last markers when no more come."""
MIN_ARROW_SPEED = 0.1
_ARROW = 0
_CUBE = 1
_TEXT = 9
_ADD = 0
_DELETE_ALL = 3
_UPRIGHT = (0.0, 0.0, 0.0, 1.0)
_TEXT_HEIGHT_M = 0.3
_MIN_SIDE_M = 0.01  # rviz warns of a scale of zero

_NO_TEXT = padded(encode_string(""), 4)
_NONE = bytes(4)
# The fields that stay empty. Their layout is the same from Humble on.
_BEFORE_TEXT = _NONE + _NO_TEXT + (bytes(8) + _NO_TEXT + _NO_TEXT + _NONE) + _NONE  # colors, texture, uv_coordinates
_AFTER_TEXT = _NO_TEXT + (_NO_TEXT + _NONE) + b"\0"  # the mesh
_STYLE = struct.Struct("<10d4fiI?3xI")  # pose, scale, colour, lifetime, frame_locked and the number of points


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


class _Marker(NamedTuple):
    namespace: str
    id: int
    type: int
    pose: Sequence[float]
    scale: Sequence[float]
    rgba: Sequence[float]
    points: Sequence[float] = ()
    text: str = ""
    action: int = _ADD


_CLEAR = _Marker("", 0, _ARROW, (0, 0, 0, *_UPRIGHT), (0, 0, 0), (0, 0, 0, 0), action=_DELETE_ALL)


def encode_markers(scene: Scene) -> bytes:
    """A `visualization_msgs/MarkerArray` that clears the last one, and shows each object's box, label and velocity."""
    markers = [_CLEAR, *_markers_of(scene)]
    header = Header.at(scene.stamp_ns, scene.frame_id).encode()
    writer = CdrWriter()
    writer.pack("I", len(markers))
    for marker in markers:
        writer.raw(header, 4)
        writer.string(marker.namespace)
        writer.pack("i", marker.id % 2**31, marker.type, marker.action)
        writer.raw(_STYLE.pack(*marker.pose, *marker.scale, *marker.rgba, LIFETIME_S, 0, 0, len(marker.points) // 3), 8)
        if marker.points:
            writer.pack("d", *marker.points)
        writer.raw(_BEFORE_TEXT + padded(encode_string(marker.text), 4) + _AFTER_TEXT, 4)
    return writer.finish()


def _markers_of(scene: Scene) -> list[_Marker]:
    objects = scene.objects
    markers: list[_Marker] = []
    columns = (objects.id, objects.position, objects.orientation, objects.size.clip(_MIN_SIDE_M), objects.velocity)
    for name, number, (x, y, z), orientation, size, velocity in zip(
        objects.class_name, *(column.tolist() for column in columns), strict=True
    ):
        rgb = [part / 255 for part in reversed(id_colour(number))]
        above = (x, y, z + size[2] / 2 + _TEXT_HEIGHT_M, *_UPRIGHT)
        markers += (
            _Marker("boxes", number, _CUBE, (x, y, z, *orientation), size, (*rgb, 0.5)),
            _Marker("labels", number, _TEXT, above, (0, 0, _TEXT_HEIGHT_M), (*rgb, 1), text=f"{name} #{number}"),
        )
        if math.hypot(*velocity) >= MIN_ARROW_SPEED:  # the arrow ends where the object will be in a second
            pose = (x, y, z, *_UPRIGHT)
            ends = (0, 0, 0, *velocity)
            markers.append(_Marker("velocities", number, _ARROW, pose, (0.05, 0.12, 0), (*rgb, 1), ends))
    return markers
