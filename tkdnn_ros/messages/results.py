"""The messages of a frame's results and of a scene, straight to CDR: Python message objects cost ten times as much."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Attribute, Detections, Timing
from tkdnn_ros.drawing import box_colours, id_colour
from tkdnn_ros.frame import Pixels
from tkdnn_ros.messages.cdr import (
    PREAMBLE,
    CdrWriter,
    aligned_string,
    encode_message,
    encode_string,
    encode_strings,
    make_message,
    padded,
)
from tkdnn_ros.messages.topics import LABEL_INFO, TIMING
from tkdnn_ros.perception.matching import box_corners
from tkdnn_ros.perception.objects import LocatedBoxes, Scene, StampedObjects

# What follows a detection's class name, in doubles: the score, a 3-D pose (the identity, with a zero covariance), the
# box's centre, angle and size, and an empty id with the padding up to the next detection.
_SCORE = 0
_IDENTITY_W = 7
_BOX = slice(44, 49)
_ID = 49
_POSITION = slice(1, 4)
_ORIENTATION = slice(4, 8)
_COVARIANCE = slice(8, 44)
_CENTRE_3D = slice(44, 51)  # these two in place of `_BOX`
_SIZE_3D = slice(51, 54)
_PLACE = [1, 2, 3, *(8 + 6 * row + column for row in range(3) for column in range(3))]
_BLANK_BODY = np.zeros((1, _ID + 1), "<f8")
_BLANK_BODY[0, _IDENTITY_W] = _BLANK_BODY.view("<u8")[0, _ID] = 1
_PADDING_AFTER_ID = 3
_ONE = struct.pack("<I", 1)
_TWO = struct.pack("<I", 2)
_RESULT_BYTES = 8 * _BOX.start
_NO_POSE = _BLANK_BODY[0, _SCORE + 1 : _BOX.start].tobytes()
_CORNERS_TO_BOX = np.array([[0.5, 0, 0, -1, 0], [0, 0.5, 0, 0, -1], [0.5, 0, 0, 1, 0], [0, 0.5, 0, 0, 1]])

KEYPOINT = np.dtype([(name, "<f4") for name in ("x", "y", "z", "score")])
_POINT_FIELD_TYPES = {"u": 6, "f": 7}  # PointField's UINT32 and FLOAT32, by numpy's kind

_LINE_LIST = 2
_ADD = 0
_LINE_WIDTH = 3.0
_LINE_ENDS = [0, 1, 1, 2, 2, 3, 3, 0]  # of a box's corners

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


@dataclass(frozen=True)
class Header:
    """A `std_msgs/Header`."""

    sec: int
    nanosec: int
    frame_id: str

    @classmethod
    def at(cls, stamp_ns: int, frame_id: str = "") -> "Header":
        return cls(*divmod(stamp_ns, 1_000_000_000), frame_id)

    @property
    def stamp_ns(self) -> int:
        return self.sec * 1_000_000_000 + self.nanosec

    def age_ms(self, now_ns: int) -> float:
        """NaN for a zero stamp, which says nothing of when the image was taken."""
        return (now_ns - self.stamp_ns) / 1e6 if self.stamp_ns else math.nan

    def encode(self) -> bytes:
        """Its CDR, padded for a field that starts on a four-byte boundary."""
        return struct.pack("<iI", self.sec, self.nanosec) + aligned_string(self.frame_id)

    def as_message(self) -> Any:
        """It as a field for `encode_message`."""
        stamp = make_message("builtin_interfaces/msg/Time", sec=self.sec, nanosec=self.nanosec)
        return make_message("std_msgs/msg/Header", stamp=stamp, frame_id=self.frame_id)


class DiagnosticLevel(IntEnum):
    """The level of a `DiagnosticStatus`."""

    OK = 0
    WARN = 1
    ERROR = 2


@dataclass(frozen=True)
class DiagnosticStatus:
    """A `diagnostic_msgs/DiagnosticStatus`."""

    name: str
    values: Mapping[str, str]
    level: DiagnosticLevel = DiagnosticLevel.OK
    message: str = ""
    hardware_id: str = ""


def encode_detections(header: Header, detections: Detections) -> bytes:
    """A `vision_msgs/Detection2DArray`. A box of a confirmed track has that track's id.

    A box's first result is its class. One with an attribute has that as its second.
    """
    bodies = _bodies(detections)
    if detections.track_id is not None or detections.attribute is not None:
        ids = [-1] * len(detections) if detections.track_id is None else detections.track_id.tolist()
        before_ids = _rows_as_bytes(bodies[:, :_ID].copy())
        return encode_identified(header, detections.class_name, before_ids, ids, detections.attribute)
    stamp = header.encode()
    class_ids = detections.class_id.tolist()
    start = stamp + struct.pack("<I", len(class_ids))
    if not class_ids:
        return PREAMBLE + start
    opening = stamp + _ONE  # a header, then one result
    names = _class_fields(detections.labels, len(opening) % 8)
    parts = [opening] * (3 * len(class_ids))
    parts[1::3] = [names[class_id] for class_id in class_ids]
    parts[2::3] = _rows_as_bytes(bodies)
    # Only the first can start off an eight-byte boundary, and that puts its name on one.
    parts[0] = PREAMBLE + start + opening
    parts[1] = _class_fields(detections.labels, 0)[class_ids[0]]
    parts[-1] = parts[-1][:-_PADDING_AFTER_ID]
    return b"".join(parts)


def encode_placed(header: Header, detections: Detections, poses: NDArray[np.float64], ids: Sequence[int]) -> bytes:
    """A `Detection2DArray` whose results have poses. A row of `poses` is a position and its 3 x 3 covariance."""
    bodies = _bodies(detections)[:, :_ID].copy()
    bodies[:, _PLACE] = poses
    return encode_identified(header, detections.class_name, _rows_as_bytes(bodies), ids, detections.attribute)


@lru_cache(maxsize=16)
def _class_fields(labels: tuple[str, ...], offset: int) -> list[bytes]:
    """Each class name, as it starts `offset` bytes after an eight-byte boundary and is padded up to the next."""
    return [_opening(b"", name, offset) for name in labels]


def _bodies(detections: Detections) -> NDArray[np.float64]:
    """A row for each box, with all that follows its class name."""
    bodies = _BLANK_BODY.repeat(len(detections.score), 0)
    bodies[:, _SCORE] = detections.score
    xywhr = detections.xywhr
    bodies[:, _BOX] = detections.xyxy @ _CORNERS_TO_BOX if xywhr is None else xywhr[:, [0, 1, 4, 2, 3]]
    return bodies


def _rows_as_bytes(rows: NDArray[np.float64]) -> list[bytes]:
    values: list[bytes] = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()
    return values


def encode_identified(
    header: Header,
    names: Sequence[str],
    bodies: Sequence[bytes],
    ids: Sequence[int],
    attributes: Iterable[Attribute | None] | None = None,
) -> bytes:
    """A `Detection2DArray` or a `Detection3DArray`. A body runs from the score up to the id, which is empty for -1."""
    stamp = header.encode()
    start = stamp + struct.pack("<I", len(names))
    if not names:
        return PREAMBLE + start
    counts = [_ONE] * len(names)
    bodies = list(bodies)
    for row, attribute in enumerate(() if attributes is None else attributes):
        if attribute:
            second = _opening(b"", attribute.class_name, 0) + struct.pack("<d", attribute.score) + _NO_POSE
            bodies[row] = bodies[row][:_RESULT_BYTES] + second + bodies[row][_RESULT_BYTES:]
            counts[row] = _TWO
    id_fields = list(map(_id_field, ids))
    # A body ends on an eight-byte boundary, so only the id before it tells where a detection starts.
    offsets = [(len(before) + len(stamp)) % 8 for before in (start, *id_fields[:-1])]
    parts = [stamp] * (4 * len(names))
    parts[1::4] = map(_opening, counts, names, offsets)
    parts[2::4] = bodies
    parts[3::4] = id_fields
    parts[0] = PREAMBLE + start + stamp
    parts[-1] = encode_string(_id_text(ids[-1]))
    return b"".join(parts)


@lru_cache(maxsize=4096)
def _opening(count: bytes, name: str, offset: int) -> bytes:
    """A count of results and a class name, from `offset` bytes after an eight-byte boundary up to the next."""
    return padded(bytes(offset) + count + encode_string(name), 8)[offset:]


@lru_cache(maxsize=4096)
def _id_field(number: int) -> bytes:
    """An id, and the padding before the next detection."""
    return padded(encode_string(_id_text(number)), 4)


def _id_text(number: int) -> str:
    return str(number) if number >= 0 else ""


def encode_timing(
    header: Header,
    name: str,
    detections: Detections,
    total_ms: float,
    queue_ms: float,
    age_ms: float,
    dropped: int,
    condition: str = "",
) -> bytes:
    """A `diagnostic_msgs/DiagnosticArray` with one status, called `name`. With a `condition`, that is a warning."""
    values = _timing_values(detections.timing, queue_ms, total_ms, age_ms, dropped)
    return b"".join((PREAMBLE, header.encode(), _timing_status(name, condition), values))


@lru_cache(maxsize=256)
def _timing_status(name: str, condition: str) -> bytes:
    """From the header up to the values."""
    return padded(struct.pack("<IB", 1, DiagnosticLevel.WARN if condition else DiagnosticLevel.OK), 4) + padded(
        encode_strings((name, condition, "")), 4
    )


@lru_cache(maxsize=1)  # in a replay, the frames of a batch have the same
def _timing_values(stages: Timing, queue_ms: float, total_ms: float, age_ms: float, dropped: int) -> bytes:
    milliseconds = {
        "queue_ms": queue_ms,
        "upload_ms": stages.upload_ms,
        "preprocess_ms": stages.preprocess_ms,
        "inference_ms": stages.inference_ms,
        "postprocess_ms": stages.postprocess_ms,
        "total_ms": total_ms,
        "age_ms": age_ms,
    }
    parts = [struct.pack("<I", len(milliseconds) + 2)]
    for key, value in milliseconds.items():
        text = b"%.3f" % value
        before, after = _around_value(key, len(text))
        parts += before, text, after
    return b"".join(parts) + _timing_counts(stages.batch_size, dropped)


@lru_cache(maxsize=256)
def _around_value(key: str, length: int) -> tuple[bytes, bytes]:
    """What comes before and after a value of this length, in a `KeyValue` that another follows."""
    return aligned_string(key) + struct.pack("<I", length + 1), bytes(4 - length % 4)


@lru_cache(maxsize=256)
def _timing_counts(batch_size: int, dropped: int) -> bytes:
    return encode_strings(("batch_size", str(batch_size), "dropped", str(dropped)))


def encode_diagnostics(header: Header, statuses: Sequence[DiagnosticStatus]) -> bytes:
    """A `diagnostic_msgs/DiagnosticArray`."""
    return encode_message(TIMING, header=header.as_message(), status=list(map(_status_message, statuses)))


def _status_message(status: DiagnosticStatus) -> Any:
    values = [make_message("diagnostic_msgs/msg/KeyValue", key=key, value=text) for key, text in status.values.items()]
    return make_message(
        "diagnostic_msgs/msg/DiagnosticStatus",
        level=status.level,
        name=status.name,
        message=status.message,
        hardware_id=status.hardware_id,
        values=values,
    )


def encode_bgr_image(header: Header, pixels: Pixels) -> bytes:
    """A `sensor_msgs/Image`, from a (height, width, 3) image."""
    return encode_image(header, pixels, "bgr8")


def encode_image(header: Header, pixels: NDArray[Any], encoding: str) -> bytes:
    """A `sensor_msgs/Image` whose rows have no padding."""
    height, width = pixels.shape[:2]
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", height, width)
    writer.string(encoding)
    writer.pack("B", 0)
    writer.pack("I", pixels.nbytes // height, pixels.nbytes)
    return b"".join((writer.finish(), np.ascontiguousarray(pixels).data))


def encode_label_info(header: Header, labels: Sequence[str], threshold: float) -> bytes:
    """A `vision_msgs/LabelInfo`."""
    classes = [
        make_message("vision_msgs/msg/VisionClass", class_id=class_id, class_name=name)
        for class_id, name in enumerate(labels)
    ]
    return encode_message(LABEL_INFO, header=header.as_message(), class_map=classes, threshold=threshold)


def encode_cloud(header: Header, layout: "np.dtype[Any]", points: NDArray[np.generic]) -> bytes:
    """A cloud, from four-byte values of the shape (height, width, fields)."""
    names = layout.names or ()
    height, width = points.shape[:2]
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", height, width, len(names))
    for index, name in enumerate(names):
        writer.string(name)
        writer.pack("I", 4 * index)
        writer.pack("B", _POINT_FIELD_TYPES[layout[name].kind])
        writer.pack("I", 1)
    writer.pack("?", False)  # is_bigendian
    writer.pack("I", layout.itemsize, width * layout.itemsize, points.nbytes)  # the two steps, and the data's length
    return b"".join((writer.finish(), points.tobytes(), b"\1"))  # last is is_dense


def encode_keypoints(header: Header, keypoints: NDArray[np.float32]) -> bytes:
    """An organised cloud with a row for each detection. x and y are pixels, and z is 0."""
    return encode_cloud(header, KEYPOINT, np.insert(keypoints, 2, 0, axis=2).astype("<f4"))


def encode_jpeg_image(header: Header, data: bytes | memoryview, format: str = "bgr8; jpeg compressed bgr8") -> bytes:
    """A `sensor_msgs/CompressedImage`. The default `format` is image_transport's for the JPEG of a BGR image."""
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.string(format)
    writer.pack("I", len(data))
    return b"".join((writer.finish(), data))


def encode_overlay(header: Header, detections: Detections) -> bytes:
    """A `visualization_msgs/ImageMarker` with four lines for each box, in pixels of the source image."""
    points = np.zeros((len(detections), len(_LINE_ENDS), 3), "<f8")
    points[..., :2] = box_corners(detections)[:, _LINE_ENDS]
    colours = np.ones((len(detections), len(_LINE_ENDS), 4), "<f4")
    colours[..., :3] = np.reshape(box_colours(detections), (-1, 1, 3))[..., ::-1] / 255
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.string("boxes")
    writer.pack("i", 0, _LINE_LIST, _ADD)
    writer.pack("d", 0, 0, 0)  # position
    writer.pack("f", _LINE_WIDTH, 1, 1, 1, 1)  # and the outline's colour, which the list of colours beats
    writer.pack("B", 0)  # not filled
    writer.pack("f", 0, 0, 0, 0)
    writer.pack("i", 0, 0)  # no lifetime
    for rows in (points, colours):
        writer.pack("I", len(detections) * len(_LINE_ENDS))
        writer.raw(rows.tobytes(), rows.itemsize if rows.size else 1)
    return writer.finish()


def encode_objects(scene: StampedObjects) -> bytes:
    """A `vision_msgs/Detection3DArray`. The one result of each object has the box's pose, and its covariance."""
    objects = scene.objects
    rows = np.zeros((len(objects), _SIZE_3D.stop), "<f8")
    rows[:, _SCORE] = objects.score
    rows[:, _POSITION] = objects.position
    rows[:, _ORIENTATION] = objects.orientation
    rows[:, _COVARIANCE].reshape(-1, 6, 6)[:, :3, :3] = objects.covariance
    rows[:, _CENTRE_3D] = rows[:, _POSITION.start : _ORIENTATION.stop]
    rows[:, _SIZE_3D] = objects.size
    header = Header.at(scene.stamp_ns, scene.frame_id)
    return encode_identified(header, objects.class_name, _rows_as_bytes(rows), objects.id.tolist())


def encode_object_states(scene: StampedObjects) -> bytes:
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


def _encode_cloud(scene: StampedObjects, layout: "np.dtype[Any]", points: NDArray[np.generic]) -> bytes:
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
