"""Reads the messages of /tf and /tf_static, straight from CDR."""

import struct

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.perception.transforms import Transform


def read_transforms(cdr: bytes | memoryview) -> list[Transform]:
    """The transforms of a `tf2_msgs/TFMessage`. Raises `GeometryError` for any other bytes."""
    try:
        reader = CdrReader(memoryview(cdr))
        return [_read_transform(reader) for _ in range(reader.number("I"))]
    except struct.error as error:
        message = "a message of transforms is no valid tf2_msgs/msg/TFMessage. Check what published or recorded it."
        raise GeometryError("bad_transform", message) from error


def _read_transform(reader: CdrReader) -> Transform:
    stamp_ns = reader.number("i") * 1_000_000_000 + reader.number("I")
    parent = reader.string()
    child = reader.string()
    x, y, z, i, j, k, w = reader.doubles(7)
    return Transform(parent, child, stamp_ns, (x, y, z), (i, j, k, w))
