"""The node's result messages, straight to CDR: Python message objects cost ten times as much."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.frame import Pixels
from tkdnn_ros.messages.cdr import PREAMBLE, CdrWriter, encode_string, encode_strings, padded

# What follows a detection's class name: score, 3-D pose (the identity, with a zero covariance), box centre,
# angle, box size, and an empty id with the padding that brings the next detection to an eight-byte boundary.
_AFTER_CLASS = struct.Struct("<d48xd288x5dI4x")
_PADDING_AFTER_ID = 3
_BEFORE_ID = struct.Struct("<d48xd288x5d")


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
        """NaN for a zero stamp, which says nothing of when the picture was taken."""
        return (now_ns - self.stamp_ns) / 1e6 if self.stamp_ns else math.nan

    def encode(self) -> bytes:
        return struct.pack("<iI", self.sec, self.nanosec) + encode_string(self.frame_id)


class Level(IntEnum):
    OK = 0
    WARN = 1
    ERROR = 2


@dataclass(frozen=True)
class Status:
    """A `diagnostic_msgs/DiagnosticStatus`."""

    name: str
    values: Mapping[str, str]
    level: Level = Level.OK
    message: str = ""
    hardware_id: str = ""


def encode_detections(header: Header, detections: Detections) -> bytes:
    """A `vision_msgs/Detection2DArray`. A box of a confirmed track has that track's id."""
    scores, boxes = detections.score.tolist(), _bounding_boxes(detections)
    if detections.track_id is not None:
        bodies = [_BEFORE_ID.pack(score, 1, *box) for score, box in zip(scores, boxes, strict=True)]
        return encode_identified(header, detections.class_name, bodies, detections.track_id.tolist())
    stamp, names = padded(header.encode(), 4), detections.class_name
    start = stamp + struct.pack("<I", len(names))
    if not names:
        return PREAMBLE + start
    opening = stamp + struct.pack("<I", 1)  # a header, then one result
    parts, offset = [PREAMBLE], len(opening) % 8
    for name, score, (x, y, theta, width, height) in zip(names, scores, boxes, strict=True):
        parts += (opening, _class_field(name, offset), _AFTER_CLASS.pack(score, 1, x, y, theta, width, height, 1))
    parts[1:3] = [padded(start + opening + encode_string(names[0]), 8)]  # only the first can start off that boundary
    parts[-1] = parts[-1][:-_PADDING_AFTER_ID]
    return b"".join(parts)


@lru_cache(maxsize=4096)
def _class_field(name: str, offset: int) -> bytes:
    """A class name that starts `offset` bytes after an eight-byte boundary, padded up to the next."""
    return padded(bytes(offset) + encode_string(name), 8)[offset:]


def _bounding_boxes(detections: Detections) -> list[tuple[float, ...]]:
    """The fields of each `BoundingBox2D`: x, y, theta, width and height."""
    if detections.xywhr is not None:
        return [(x, y, theta, width, height) for x, y, width, height, theta in detections.xywhr.tolist()]
    return [((x1 + x2) / 2, (y1 + y2) / 2, 0.0, x2 - x1, y2 - y1) for x1, y1, x2, y2 in detections.xyxy.tolist()]


def encode_identified(header: Header, names: Sequence[str], bodies: Sequence[bytes], ids: Sequence[int]) -> bytes:
    """A `Detection2DArray` or a `Detection3DArray`. A body runs from the score up to the id, which is empty for -1."""
    stamp = padded(header.encode(), 4)
    openings = {name: stamp + struct.pack("<I", 1) + encode_string(name) for name in set(names)}
    writer = CdrWriter()
    writer.raw(stamp + struct.pack("<I", len(names)), 4)
    for name, body, number in zip(names, bodies, ids, strict=True):
        writer.raw(openings[name], 4)
        writer.raw(body + encode_string(str(number) if number >= 0 else ""), 8)
    return writer.finish()


def encode_timing(
    header: Header,
    name: str,
    detections: Detections,
    *,
    queue_ms: float,
    total_ms: float,
    age_ms: float,
    dropped: int,
    condition: str = "",
) -> bytes:
    """A `diagnostic_msgs/DiagnosticArray` with one status, called `name`. With a `condition`, that is a warning."""
    values = _timing_values(detections.timing, queue_ms, total_ms, age_ms, dropped)
    return b"".join((PREAMBLE, padded(header.encode(), 4), _timing_status(name, condition), values))


@lru_cache(maxsize=256)
def _timing_status(name: str, condition: str) -> bytes:
    """From the header up to the values."""
    return padded(struct.pack("<IB", 1, Level.WARN if condition else Level.OK), 4) + padded(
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
    values = {key: f"{value:.3f}" for key, value in milliseconds.items()}
    values |= {"batch_size": str(stages.batch_size), "dropped": str(dropped)}
    return _key_values(values)


def encode_diagnostics(header: Header, statuses: Sequence[Status]) -> bytes:
    """A `diagnostic_msgs/DiagnosticArray`."""
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", len(statuses))
    for status in statuses:
        writer.pack("B", status.level)
        writer.raw(encode_strings((status.name, status.message, status.hardware_id)), 4)
        writer.raw(_key_values(status.values), 4)
    return writer.finish()


def _key_values(values: Mapping[str, str]) -> bytes:
    return struct.pack("<I", len(values)) + encode_strings([text for pair in values.items() for text in pair])


def encode_bgr_image(header: Header, pixels: Pixels) -> bytes:
    """A `sensor_msgs/Image`, from a (height, width, 3) picture."""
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
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", len(labels))
    for class_id, name in enumerate(labels):
        writer.pack("H", class_id)
        writer.string(name)
    writer.pack("f", threshold)
    return writer.finish()
