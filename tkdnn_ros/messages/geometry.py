"""Reads CameraInfo, transforms and clouds from CDR. Whatever is wrong with a message is a `GeometryError`."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cdr import CdrReader, CdrWriter
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.camera_model import CameraInfo
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.sweep import Sweep, gather_returns
from tkdnn_ros.perception.transforms import Transform

MAX_COEFFICIENTS = 64

MAX_POINTS = 1 << 23
MAX_FIELDS = 256
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # PointField's datatypes
_TIME_FIELDS = ("t", "time", "timestamp", "offset_time", "time_stamp")
_TIME_UNITS_S = (1.0, 1e-3, 1e-6, 1e-9)
_SWEEP_S = (0.001, 0.6)
"""How long a sweep may last. The two are less than a thousand times apart, so only one unit can fit."""


def read_header(cdr: bytes | memoryview) -> Header:
    """The header of any stamped message. The rest is not read."""
    with reading(cdr, "stamped message", "bad_header") as (header, _):
        return header


@contextmanager
def reading(cdr: bytes | memoryview, kind: str, cause: str) -> Iterator[tuple[Header, CdrReader]]:
    """Gives a message's header and a reader of what follows it, and reports data that ends too soon."""
    try:
        reader = CdrReader(memoryview(cdr))
        yield Header(reader.number("i"), reader.number("I"), reader.string()), reader
    except struct.error as error:
        raise GeometryError(
            cause, f"the message is cut off, or is no {kind}. Check the topic, and fix its publisher."
        ) from error


def read_camera_info(cdr: bytes | memoryview) -> CameraInfo:
    """The calibration in a message. `CameraModel.of` judges whether it can be used."""
    with reading(cdr, "CameraInfo", "bad_camera_info") as (header, reader):
        height = reader.number("I")
        width = reader.number("I")
        model = reader.string()
        count = reader.number("I")
        if count > MAX_COEFFICIENTS:
            raise GeometryError(
                "bad_camera_info",
                f"the CameraInfo has {count} distortion coefficients, and the limit is {MAX_COEFFICIENTS}. "
                "Check the topic, and fix its publisher.",
            )
        d, k, r, p = (_doubles(reader, length) for length in (count, 9, 9, 12))
        bin_x, bin_y, left, top, roi_height, roi_width = (reader.number("I") for _ in range(6))
    roi = left, top, roi_width, roi_height
    return CameraInfo(header.frame_id, width, height, model, d, k, r, p, (bin_x, bin_y), roi)


def encode_camera_info(header: Header, info: CameraInfo) -> bytes:
    """A message with this calibration."""
    left, top, width, height = info.roi
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", info.height, info.width)
    writer.string(info.distortion_model)
    writer.pack("I", len(info.d))
    writer.pack("d", *info.d, *info.k, *info.r, *info.p)
    writer.pack("I", *info.binning, left, top, height, width)
    writer.pack("?", False)  # do_rectify
    return writer.finish()


def _doubles(reader: CdrReader, count: int) -> tuple[float, ...]:
    # Tuples that hold the very same NaN object are equal, so a broken calibration is cached like any other.
    return tuple(math.nan if math.isnan(number) else number for number in reader.doubles(count))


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


def read_cloud(cdr: bytes | memoryview) -> Sweep:
    """The returns of a cloud, organised or not."""
    with reading(cdr, "PointCloud2", "bad_cloud") as (header, reader):
        height = reader.number("I")
        width = reader.number("I")
        count = reader.number("I")
        if height * width > MAX_POINTS or count > MAX_FIELDS:
            raise GeometryError(
                "bad_cloud",
                f"the cloud has {height * width} points of {count} fields, and the limits are {MAX_POINTS} and "
                f"{MAX_FIELDS}. Thin it out first, for example with a voxel filter.",
            )
        fields = {}
        for _field in range(count):
            name = reader.string()
            offset = reader.number("I")
            datatype = reader.number("B")
            reader.number("I")  # its count
            if datatype in _TYPES:
                fields[name] = offset, _TYPES[datatype]
        order = ">" if reader.number("B") else "<"
        point_step = reader.number("I")
        row_step = max(reader.number("I"), width * point_step)  # some drivers leave it zero
        data = reader.octets().toreadonly()
    if height * width == 0:
        return Sweep(np.empty((0, 3), np.float32))
    if not all(axis in fields for axis in "xyz"):
        raise GeometryError(
            "bad_cloud",
            f"the cloud needs numbers named x, y and z, but its fields are {str(list(fields))[:200]}. "
            "Use the lidar driver's Cartesian cloud.",
        )

    def column(name: str) -> NDArray[Any]:
        offset, kind = fields[name]
        dtype = np.dtype(order + kind)
        if offset + dtype.itemsize > point_step or len(data) < (height - 1) * row_step + width * point_step:
            raise GeometryError(
                "bad_cloud",
                f"the cloud's {len(data)} bytes do not hold the fields of {width} x {height} points of "
                f"{point_step} bytes. Fix its publisher.",
            )
        return np.ndarray((height, width), dtype, data, offset, (row_step, point_step))

    time_field = next((name for name in _TIME_FIELDS if name in fields), None)
    with np.errstate(all="ignore"):
        x, y, z = (column(axis).astype(np.float32, copy=False) for axis in "xyz")
        times = column(time_field).astype(np.float64, order="C").ravel() if time_field else np.empty(0)
        points = np.empty((height * width, 3), np.float32)
        kept = gather_returns(x, y, z, points, times)
        return Sweep(points[:kept], _seconds_after(header.stamp_ns / 1e9, times[:kept]))


def _seconds_after(stamp_s: float, times: Floats) -> Floats | None:
    """Turns a time field, in place, into seconds after the stamp. None if it cannot be the times of a sweep.

    No message states the unit or the origin, and each driver has its own, so both are taken from the values.
    """
    if not len(times):
        return None
    first = float(times.min())
    last = float(times.max())
    unit = next((unit for unit in _TIME_UNITS_S if _SWEEP_S[0] <= (last - first) * unit <= _SWEEP_S[1]), None)
    if unit is None:
        return None
    # They count from the stamp, from the epoch, or else by the lidar's own clock, and then the stamp is the start.
    start = first * unit
    origin = min(0.0, stamp_s, key=lambda origin: abs(start - origin))
    times -= origin / unit if abs(start - origin) <= _SWEEP_S[1] else first
    times *= unit
    return times
