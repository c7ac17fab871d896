"""CDR, the wire format of ROS 2: by hand for the messages that come with each frame, and else by rosbags."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

PREAMBLE = b"\x00\x01\x00\x00"  # little-endian CDR
_LENGTHS = {order: struct.Struct(f"{order}I") for order in "<>"}

# The wire layout of vision_msgs 4, which rosbags does not ship.
_VISION_MSGS = {
    "Detection2DArray": ("std_msgs/Header header", "Detection2D[] detections"),
    "Detection2D": ("std_msgs/Header header", "ObjectHypothesisWithPose[] results", "BoundingBox2D bbox", "string id"),
    "ObjectHypothesisWithPose": ("ObjectHypothesis hypothesis", "geometry_msgs/PoseWithCovariance pose"),
    "ObjectHypothesis": ("string class_id", "float64 score"),
    "BoundingBox2D": ("Pose2D center", "float64 size_x", "float64 size_y"),
    "Pose2D": ("Point2D position", "float64 theta"),
    "Point2D": ("float64 x", "float64 y"),
    "Detection3DArray": ("std_msgs/Header header", "Detection3D[] detections"),
    "Detection3D": ("std_msgs/Header header", "ObjectHypothesisWithPose[] results", "BoundingBox3D bbox", "string id"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size"),
    "LabelInfo": ("std_msgs/Header header", "VisionClass[] class_map", "float32 threshold"),
    "VisionClass": ("uint16 class_id", "string class_name"),
}


class CdrWriter:
    """Each value is aligned to its own size, counted from the end of the four-byte preamble."""

    def __init__(self) -> None:
        self._body = bytearray()

    def pack(self, code: str, *values: float) -> None:
        """Appends values of one `struct` type."""
        self.raw(struct.pack(f"<{len(values)}{code}", *values), struct.calcsize(code))

    def string(self, text: str) -> None:
        self.raw(encode_string(text), 4)

    def raw(self, data: bytes, alignment: int) -> None:
        self._body += bytes(-len(self._body) % alignment) + data

    def finish(self) -> bytes:
        return PREAMBLE + self._body


class CdrReader:
    """Raises `struct.error` where the data ends too soon."""

    def __init__(self, data: memoryview) -> None:
        (is_little_endian,) = struct.unpack_from("xB", data)
        self._order = "<" if is_little_endian & 1 else ">"
        self._length = _LENGTHS[self._order]
        self._body = data[len(PREAMBLE) :]
        self._position = 0

    def number(self, code: str) -> int:
        """One integer of a `struct` type."""
        size = struct.calcsize(code)
        start = self._position + -self._position % size
        self._position = start + size
        return struct.unpack_from(self._order + code, self._body, start)[0]

    def doubles(self, count: int) -> tuple[float, ...]:
        """So many `float64` in a row."""
        start = self._position + -self._position % 8
        self._position = start + 8 * count
        return struct.unpack_from(f"{self._order}{count}d", self._body, start)

    def octets(self) -> memoryview:
        """A `uint8[]`, without a copy."""
        start = self._position + -self._position % 4 + 4
        self._position = start + self._length.unpack_from(self._body, start - 4)[0]
        if self._position > len(self._body):
            raise struct.error
        return self._body[start : self._position]

    def string(self) -> str:
        return str(self.octets()[:-1], "utf-8", "replace")

    def skip(self, count: int, size: int) -> None:
        """Passes over so many numbers of this size."""
        self._position += -self._position % size + count * size

    def finish(self) -> None:
        """Raises `struct.error` if more than padding is left, as in a message of another type."""
        if len(self._body) - self._position > 3:
            raise struct.error


def encode_string(text: str) -> bytes:
    encoded = text.encode(errors="replace")  # a path in a message need not be UTF-8
    return struct.pack("<I", len(encoded) + 1) + encoded + b"\0"


def encode_strings(texts: Sequence[str]) -> bytes:
    """One after the other, from a four-byte boundary."""
    return b"".join(map(aligned_string, texts[:-1])) + encode_string(texts[-1]) if texts else b""


def padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


@lru_cache(maxsize=256)  # the same keys and frame ids come again and again
def aligned_string(text: str) -> bytes:
    """A string, padded up to a four-byte boundary."""
    return padded(encode_string(text), 4)


@cache
def typestore() -> Any:
    """The message types that we can read and write, as a typestore of rosbags."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS2_HUMBLE)
    definitions: dict[str, Any] = {}
    for name, fields in _VISION_MSGS.items():
        definitions |= get_types_from_msg("\n".join(fields), f"vision_msgs/msg/{name}")
    store.register(definitions)
    return store


def make_message(type_name: str, **fields: Any) -> Any:
    """A message of rosbags, of a type such as `std_msgs/msg/Header`. Texts need not be UTF-8, as paths need not."""
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = value.encode(errors="replace").decode()
    return typestore().types[type_name](**fields)


def encode_message(type_name: str, **fields: Any) -> bytes:
    """The CDR of such a message. It takes several times as long as packing by hand."""
    return bytes(typestore().serialize_cdr(make_message(type_name, **fields), type_name, little_endian=True))
