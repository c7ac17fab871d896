"""A scene's objects as markers for rviz and Foxglove, straight to CDR."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tkdnn_ros.drawing import id_colour
from tkdnn_ros.messages.cdr import CdrWriter, encode_string, padded
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.scene import Scene

LIFETIME_S = 1
"""How long a viewer keeps the last markers when no more come."""
MIN_ARROW_SPEED = 0.1
_ARROW, _CUBE, _TEXT = 0, 1, 9
_ADD, _DELETE_ALL = 0, 3
_UPRIGHT = (0.0, 0.0, 0.0, 1.0)
_TEXT_HEIGHT_M = 0.3
_MIN_SIDE_M = 0.01  # rviz warns of a scale of zero

_NO_TEXT = padded(encode_string(""), 4)
_NONE = bytes(4)
# The fields that stay empty. Their layout is the same from Humble on.
_BEFORE_TEXT = _NONE + _NO_TEXT + (bytes(8) + _NO_TEXT + _NO_TEXT + _NONE) + _NONE  # colors, texture, uv_coordinates
_AFTER_TEXT = _NO_TEXT + (_NO_TEXT + _NONE) + b"\0"  # the mesh
_STYLE = struct.Struct("<10d4fiI?3xI")  # pose, scale, colour, lifetime, frame_locked and the number of points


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
            pose, ends = (x, y, z, *_UPRIGHT), (0, 0, 0, *velocity)
            markers.append(_Marker("velocities", number, _ARROW, pose, (0.05, 0.12, 0), (*rgb, 1), ends))
    return markers
